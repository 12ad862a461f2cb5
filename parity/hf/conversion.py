"""How a converted checkpoint's weights differ from those of the original."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from parity.dtypes import name_of
from parity.hf.checkpoint import EAGER, Checkpoint, wrong_shape
from parity.hf.loading import import_transformers


@dataclass(frozen=True)
class Difference:
    weight: str
    how: str
    fault: bool
    """No conversion has a reason for it. Other differences may be meant, such as a norm folded into a matrix."""


def differences(original: Checkpoint, converted: Checkpoint) -> list[Difference]:
    before, (after, faults) = original.load(torch.float32, **EAGER)[0], converted.load(torch.float32, **EAGER)
    found = [Difference(name, how, fault=True) for name, how in faults.items()]
    # Another architecture has its own names and layouts.
    weights = before.state_dict() if type(before) is type(after) else {}
    for name, value in after.state_dict().items():
        due = weights.get(name)
        if name in faults or due is None or due.shape != value.shape or torch.equal(value, due):
            continue
        if value.ndim > 1 and _is_transposed(value, due):
            found.append(Difference(name, "is transposed", fault=True))
        elif dtype := next((d for d in (torch.bfloat16, torch.float16) if torch.equal(value, due.to(d).to(due))), None):
            found.append(Difference(name, f"is rounded to {name_of(dtype)}", fault=False))
        else:
            found.append(Difference(name, "has other values", fault=False))
    return found


def misfits(original: Checkpoint, converted: Checkpoint) -> list[Difference]:
    """By the files' headers alone, for a checkpoint that does not load because it has one odd expert."""
    try:
        due, stored = _stored_shapes(original.name), _stored_shapes(converted.name)
    except (OSError, SafetensorError):
        return []
    # Under other names, nothing says which weight should be which.
    if not stored.keys() <= due.keys():
        return []
    return [
        Difference(name, wrong_shape(stored[name], shape) if name in stored else "is missing", fault=True)
        for name, shape in due.items()
        if stored.get(name) != shape
    ]


def _stored_shapes(name: str) -> dict[str, tuple[int, ...]]:
    config = import_transformers().utils.cached_file(name, "config.json", local_files_only=True)
    shapes: dict[str, tuple[int, ...]] = {}
    for path in sorted(Path(config).parent.glob("*.safetensors")):
        file: Any = safe_open(path, "pt")
        shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return shapes


def _is_transposed(value: torch.Tensor, due: torch.Tensor) -> bool:
    """Whether each matrix that differs, of one or of a stack of them, is the transpose in the memory of the other."""
    pairs = zip(value.reshape(-1, *value.shape[-2:]), due.reshape(-1, *due.shape[-2:]), strict=True)
    return all(torch.equal(one, other) or torch.equal(one.flatten(), other.T.flatten()) for one, other in pairs)
