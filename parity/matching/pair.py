"""One tensor of the candidate beside the reference's, and how far apart they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from parity.common.dtypes import name_of
from parity.common.keys import Key
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.norms import Size, as_real
from parity.suite.budgets import Tolerance
from parity.trace.observation import Opaque, Replica


def index_of(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape))


def first_of(mask: torch.Tensor) -> tuple[int, ...]:
    return index_of(int(mask.flatten().byte().argmax()), mask.shape)


def _what(value: Any) -> str:
    if isinstance(value, Expected | ExpectedExactly):
        value = value.real
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


@dataclass
class Pair:
    """One replica of the candidate's value beside what is expected of it."""

    check: str
    key: Key
    replica: Replica
    expected: Any
    tolerance: Tolerance | None = None
    dtypes: tuple[torch.dtype | None, ...] = ()
    """The dtypes that the candidate has declared it may return in place of the reference's."""

    @property
    def path(self) -> str:
        return str(self.key)

    @cached_property
    def actual(self) -> Any:
        value = self.replica.value
        if isinstance(self.expected, Expected) and self.expected.number and isinstance(value, float):
            return torch.tensor(value, dtype=torch.float64)
        return value

    @cached_property
    def error(self) -> Size:
        return Expected.error_of(self.expected, self.actual)

    @cached_property
    def structure(self) -> tuple[str, str] | None:
        """What is wrong before any values are looked at."""
        actual, expected = self.actual, self.expected
        if self.replica.absent:
            return "structure", f"missing from the candidate's result, where the reference has {_what(expected)}"
        if not (isinstance(expected, Expected | ExpectedExactly) and isinstance(actual, torch.Tensor)):
            plain = not isinstance(actual, torch.Tensor) and not isinstance(expected, Expected | ExpectedExactly)
            if plain and (actual == expected or (isinstance(actual, Opaque) and isinstance(expected, Opaque))):
                return None
            return "structure", f"{_what(actual)}, where the reference has {_what(expected)}"
        if actual.shape != expected.real.shape:
            hint = (
                " If each rank holds a shard, declare it with layout=."
                if self.replica.ranks and actual.numel() < expected.real.numel()
                else ""
            )
            return "shape", f"shape {tuple(actual.shape)}, where the reference has {tuple(expected.real.shape)}.{hint}"
        dtype = self.replica.dtype or actual.dtype
        if dtype != expected.real.dtype and not (expected.real.is_floating_point() and dtype in self.dtypes):
            return "dtype", f"dtype {name_of(dtype)}, where the reference has {name_of(expected.real.dtype)}"
        if isinstance(expected, Expected) and (wrong := expected.misplaced(actual)) is not None:
            at = first_of(wrong)
            return "nonfinite", (
                f"NaN or infinity differs at {int(wrong.sum())} of {wrong.numel()} elements, first at {at}: "
                f"got {as_real(actual)[at].item():.6g}, expected {as_real(expected.real)[at].item():.6g}"
            )
        return None

    def excess(self) -> float:
        """The error as a multiple of the measured budget, or 0 where that budget does not decide."""
        if self.structure is not None or self.tolerance is not None:
            return 0.0
        if isinstance(self.expected, Expected):
            return self.expected.excess(self.error)
        return (
            math.inf if isinstance(self.expected, ExpectedExactly) and self.expected.wrong(self.actual).any() else 0.0
        )
