"""The verdict on one tensor: structure first, then values against the measured budget or a fixed tolerance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from parity.dtypes import name_of
from parity.execution.observation import Opaque, Replica
from parity.paths import is_grad
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.norms import Size, as_real, size_of
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.results.text import percent
from parity.suite.budgets import Tolerance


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
    path: str
    replica: Replica
    expected: Any
    tolerance: Tolerance | None = None
    dtypes: tuple[torch.dtype | None, ...] = ()
    """The dtypes that the candidate has declared it may return in place of the reference's."""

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

    def comparison(self) -> Comparison:
        result = Comparison(check=self.check, tensor=self.path, ranks=list(self.replica.ranks))
        if self.structure is not None:
            result.problem, result.detail = self.structure
        elif isinstance(self.expected, ExpectedExactly):
            self._judge_exactly(self.expected, result)
        elif isinstance(self.expected, Expected) and self.tolerance is not None:
            judge_by_tolerance(self.actual, self.expected.real, self.expected.valid, self.tolerance, result)
        elif isinstance(self.expected, Expected):
            self._judge_by_budget(self.expected, result)
        return result

    def _judge_exactly(self, expected: ExpectedExactly, result: Comparison) -> None:
        result.informative = bool(expected.wrong(torch.zeros_like(expected.real)).any())
        wrong = expected.wrong(self.actual)
        if wrong.any():
            at = first_of(wrong)
            result.problem = "values"
            result.detail = (
                f"{int(wrong.sum())} of {wrong.numel()} elements differ, first at {at}: got {self.actual[at].item()}, "
                f"expected {expected.real[at].item()}. Integers must be equal, except at a near-tie."
            )

    def _judge_by_budget(self, expected: Expected, result: Comparison) -> None:
        error, allowed, size = self.error, expected.allowed(), expected.size
        result.usage = expected.excess(error)
        result.informative = size / allowed > 1 and expected.mostly_finite(self.actual)
        if size.rms:
            result.error, result.allowed = error.rms / size.rms, expected.floor() / size.rms
        if result.usage <= 1:
            if not result.informative and (rounding := expected.rounding_of_real(self.actual)) is not None:
                result.informative = True
                # A gradient that is further off would still pass, so it keeps its floor.
                result.allowed = result.allowed if is_grad(self.path) else 2 * rounding
            return
        result.problem = "values"
        if error / allowed <= 1 and expected.lines is not None and error.lines is not None:
            name, own_size, own_error, noise = expected.lines.worst(error.lines)
            result.detail = (
                f"The tensor as a whole is within its budget, but its small rows or channels are not. The worst is "
                f"{name}, whose RMS is {own_size:.3g} beside the tensor's {size.rms:.3g}. It is off by "
                f"{percent(own_error / own_size)}, where rounding accounts for {percent(noise / own_size)}."
            )
            return
        actual, gap = as_real(self.actual), expected.gaps(self.actual).abs()
        at = index_of(int(gap.argmax()), gap.shape)
        sizes = [percent(rms / size.rms) if size.rms else f"{rms:.3g}" for rms in (error.rms, allowed.rms)]
        result.detail = (
            f"Its RMS error is {sizes[0]}, where {sizes[1]} is allowed ({expected.why()}).\n"
            f"Worst element at {at} of {tuple(gap.shape)}: got {actual[at].item():.7g}, expected "
            f"{expected.truth[at].item():.7g}. That is off by {error.peak:.3g}, where {allowed.peak:.3g} is allowed, "
            f"and {int((gap > allowed.peak).sum())} of {gap.numel()} elements exceed that."
        )


def judge_by_tolerance(
    actual: torch.Tensor, wanted: torch.Tensor, valid: torch.Tensor | None, tolerance: Tolerance, result: Comparison
) -> None:
    """Fill in `result` for tensors of one shape. NaN equals NaN, and only `valid` elements count."""
    actual, wanted = as_real(actual), as_real(wanted)
    if valid is not None:
        actual, wanted = actual.where(valid, 0), wanted.where(valid, 0)
    if tolerance == Tolerance() and actual.dtype == wanted.dtype and torch.equal(actual, wanted):
        result.informative = bool(wanted.any())
        result.error = result.allowed = result.usage = 0.0
        return
    actual, wanted = actual.double(), wanted.double()
    finite = wanted.nan_to_num(0.0, 0.0, 0.0)
    limit = tolerance.atol + tolerance.rtol * finite.abs()
    gap = (
        (actual - wanted)
        .abs()
        .where((actual != wanted) & ~(actual.isnan() & wanted.isnan()), 0.0)
        .nan_to_num(math.inf, math.inf)
    )
    result.informative = bool((finite.abs() > limit).any())
    result.usage = float((gap / limit).nan_to_num(0.0, math.inf).max()) if gap.numel() else 0.0
    if scale := size_of(finite).rms:
        result.error, result.allowed = size_of(gap).rms / scale, size_of(limit).rms / scale
    if (gap > limit).any():
        at = index_of(int((gap - limit).argmax()), gap.shape)
        result.problem = "values"
        result.detail = (
            f"{int((gap > limit).sum())} of {gap.numel()} elements break {tolerance}. Worst at {at}: "
            f"got {actual[at].item():.9g}, expected {wanted[at].item():.9g}. That is off by {gap[at].item():.3g}, "
            f"where {limit[at].item():.3g} is allowed."
        )


Found = Iterator[Pair | Comparison | Gap | str]
"""What a check gives: pairs whose budgets may still widen, final comparisons, what it could not compare, and notes."""
