"""The names of the dtypes that can be tested. Options are parsed with these before torch is imported."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from parity.common.errors import InvalidArgument, suggest

if TYPE_CHECKING:
    import torch

_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
TESTABLE = tuple(_SPELLINGS)


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def canonical_name(dtype: object) -> str:
    """ "bfloat16" for `torch.bfloat16`, "BF16" and the other usual spellings."""
    spelled = name_of(str(dtype).strip().lower())
    for name, others in _SPELLINGS.items():
        if spelled == name or spelled in others:
            return name
    raise InvalidArgument(f"{dtype!r} is not a dtype that can be tested. {suggest(spelled, TESTABLE)}")


def resolve(dtype: object) -> torch.dtype:
    import torch

    resolved: torch.dtype = getattr(torch, canonical_name(dtype))
    return resolved


@functools.cache
def rounding_unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding to `dtype`."""
    import torch

    return torch.finfo(dtype).eps / 2


def narrowest(tensors: Iterable[Any], widest: torch.dtype) -> torch.dtype:
    return max([widest, *(t.dtype for t in tensors if name_of(getattr(t, "dtype", "")) in TESTABLE)], key=rounding_unit)
