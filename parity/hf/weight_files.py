"""The safetensors files of a checkpoint: whether they are sound, and which weight is where."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from parity.common.errors import InvalidArgument
from parity.results.text import listing

_INDEX, _ONLY_FILE = "model.safetensors.index.json", "model.safetensors"
_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_AGAIN = "Download or save the model again."


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None unless it is one that models compute in."""


def stored_in(folder: Path) -> dict[str, Stored]:
    """Each weight of the checkpoint, from the files' headers alone. A missing, cut or foreign file is an error."""
    if (folder / _ONLY_FILE).exists() or not (folder / _INDEX).exists():
        return _header(folder / _ONLY_FILE) if (folder / _ONLY_FILE).exists() else {}
    try:
        files = {name: folder / file for name, file in json.loads((folder / _INDEX).read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"{folder / _INDEX} is damaged ({type(error).__name__}: {error}). {_AGAIN}") from None
    stored: dict[str, Stored] = {}
    for file in dict.fromkeys(files.values()):
        if not file.is_file():
            raise InvalidArgument(f"{file} is missing, though {_INDEX} lists it. {_AGAIN}")
        stored |= (found := _header(file))
        if lacking := [name for name, listed in files.items() if listed == file and name not in found]:
            raise InvalidArgument(
                f"{file} does not hold {listing(lacking)}, though {_INDEX} says so. It may belong to another "
                f"checkpoint. {_AGAIN}"
            )
    return stored


def _header(file: Path) -> dict[str, Stored]:
    try:
        opened: Any = safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise InvalidArgument(f"{file} is cut short or damaged ({error}). {_AGAIN}") from None
    slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    return {name: Stored(file, tuple(s.get_shape()), _DTYPES.get(s.get_dtype())) for name, s in slices.items()}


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
