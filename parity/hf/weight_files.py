"""The safetensors files of a checkpoint: whether they are sound, and which weight is where."""

import contextlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from parity.common.errors import InvalidArgument
from parity.common.readers import require_no_pointer
from parity.results.text import listing

USUAL_FILES = "model.safetensors", "model.safetensors.index.json"
"""The names of the one file of weights, and of the index if there are several."""
_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_AGAIN = "Download or save the model again."


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None unless it is one that models compute in."""
    is_fp8: bool = False


def stored_in(folder: Path, names: tuple[str, str] = USUAL_FILES) -> dict[str, Stored]:
    """Each weight of the checkpoint, from the files' headers alone. A missing, cut or foreign file is an error."""
    only, index = (folder / name for name in names)
    if only.exists() or not index.exists():
        return _header(only) if only.exists() else {}
    require_no_pointer(index)
    try:
        files = {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"{index} is damaged ({type(error).__name__}: {error}). {_AGAIN}") from None
    stored: dict[str, Stored] = {}
    for file in dict.fromkeys(files.values()):
        if not file.is_file():
            raise InvalidArgument(f"{file} is missing, though {index.name} lists it. {_AGAIN}")
        stored |= (found := _header(file))
        if lacking := [name for name, listed in files.items() if listed == file and name not in found]:
            raise InvalidArgument(
                f"{file} does not hold {listing(lacking)}, though {index.name} says so. It may belong to another "
                f"checkpoint. {_AGAIN}"
            )
    return stored


def _header(file: Path) -> dict[str, Stored]:
    require_no_pointer(file)
    try:
        opened: Any = safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise InvalidArgument(f"{file} is cut short or damaged ({error}). {_AGAIN}") from None
    slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    return {
        name: Stored(file, tuple(s.get_shape()), _DTYPES.get(s.get_dtype()), s.get_dtype() == "F8_E4M3")
        for name, s in slices.items()
    }


def pickled_in(folder: Path) -> dict[str, Stored]:
    """The same for the files that `torch.save` wrote, as far as they can be read without running their code."""
    stored = {}
    for file in sorted(folder.glob("*pytorch_model*.bin")):
        with contextlib.suppress(Exception):
            for name, weight in torch.load(file, "meta", weights_only=True, mmap=True).items():
                stored[name] = Stored(
                    file, tuple(weight.shape), weight.dtype if weight.dtype in _DTYPES.values() else None
                )
    return stored


def wrong_shape(stored: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    transposed = ", so it is transposed" if stored == (*wanted[:-2], *wanted[:-3:-1]) else ""
    return f"has the shape {stored} where the model needs {wanted}{transposed}"


@dataclass(eq=False)
class ShardReader:
    """Reads weights by the model's names. `index` is the one that transformers makes for weights on disk."""

    index: Mapping[str, Mapping[str, str]]

    def __call__(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Each call maps the files anew and privately, so a write to a tensor reaches neither them nor another call."""
        if lacking := [name for name in names if name not in self.index]:
            raise InvalidArgument(f"The checkpoint has no {listing(lacking)}. {_AGAIN}")
        entries = {name: self.index[name] for name in names}
        files: dict[str, Any] = {
            file: safe_open(file, "pt") for file in {e["safetensors_file"] for e in entries.values()}
        }
        return {name: files[e["safetensors_file"]].get_tensor(e["weight_name"]) for name, e in entries.items()}
