"""How a converted checkpoint's weights differ from those of the original."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from parity.dtypes import name_of
from parity.hf.checkpoint import EAGER, Checkpoint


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


def _is_transposed(value: torch.Tensor, due: torch.Tensor) -> bool:
    """Whether each matrix that differs, of one or of a stack of them, is the transpose in the memory of the other."""
    pairs = zip(value.reshape(-1, *value.shape[-2:]), due.reshape(-1, *due.shape[-2:]), strict=True)
    return all(torch.equal(one, other) or torch.equal(one.flatten(), other.T.flatten()) for one, other in pairs)
