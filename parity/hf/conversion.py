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
    """True if no conversion would do this on purpose. Others may be intended, such as a norm folded into a matrix."""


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
    """Compare only the shapes in the files' headers, for a checkpoint that one odd expert keeps from loading."""
    try:
        due, stored = _stored_shapes(original.name), _stored_shapes(converted.name)
    except (OSError, SafetensorError):
        return []
    # If the conversion renamed weights, we cannot tell which ones to compare.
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
    """Whether each matrix of `value` either equals that of `due` or holds its elements in transposed order."""
    pairs = zip(value.reshape(-1, *value.shape[-2:]), due.reshape(-1, *due.shape[-2:]), strict=True)
    return all(torch.equal(one, other) or torch.equal(one.flatten(), other.T.flatten()) for one, other in pairs)
