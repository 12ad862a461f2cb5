"""The one comparator: structure first, and then values against the measured budget or a fixed tolerance."""

import math

import torch

from parity.common.dtypes import name_of
from parity.matching.pair import Pair, first_of, index_of
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.norms import as_real, size_of
from parity.results.parts import Comparison
from parity.results.text import percent
from parity.suite.budgets import Tolerance


def judge(pair: Pair) -> Comparison:
    result = Comparison.of(pair.check, pair.key, pair.replica.ranks)
    if pair.structure is not None:
        result.problem, result.detail = pair.structure
    elif isinstance(pair.expected, ExpectedExactly):
        _judge_exactly(pair, pair.expected, result)
    elif isinstance(pair.expected, Expected) and pair.tolerance is not None:
        judge_by_tolerance(pair.actual, pair.expected.real, pair.expected.valid, pair.tolerance, result)
    elif isinstance(pair.expected, Expected):
        _judge_by_budget(pair, pair.expected, result)
    return result


def _judge_exactly(pair: Pair, expected: ExpectedExactly, result: Comparison) -> None:
    result.informative = bool(expected.wrong(torch.zeros_like(expected.real)).any())
    wrong = expected.wrong(pair.actual)
    if wrong.any():
        at = first_of(wrong)
        result.problem = "values"
        result.detail = (
            f"{int(wrong.sum())} of {wrong.numel()} elements differ, first at {at}: got {pair.actual[at].item()}, "
            f"expected {expected.real[at].item()}. Integers must be equal, except at a near-tie."
        )


def _judge_by_budget(pair: Pair, expected: Expected, result: Comparison) -> None:
    error, allowed, size = pair.error, expected.allowed(), expected.size
    result.usage = expected.excess(error)
    result.informative = size / allowed > 1 and expected.mostly_finite(pair.actual)
    if size.rms:
        result.error, result.allowed = error.rms / size.rms, expected.floor() / size.rms
        result.allowed_scale = expected.scale_floor(pair.actual, error)
    if result.usage <= 1:
        if not result.informative and (rounding := expected.rounding_of_real(pair.actual)) is not None:
            result.informative = True
            # A gradient that is further off would still pass, so it keeps its floor.
            result.allowed = result.allowed if pair.key.is_gradient else 2 * rounding
        return
    result.problem = "values"
    test = expected.failed_test(error)
    if test == "truncation":
        result.detail = (
            f"Each element is the true value with its last bits cut off, and not rounded to {name_of(expected.dtype)}. "
            f"If that is by design, declare it with noise=parity.Noise(arithmetic={expected.dtype})."
        )
        return
    if test == "slope" and error.slope is not None:
        result.detail = (
            f"Its error is no larger than rounding, but leans: on average it is {1 + error.slope.value:.4f} times the "
            f"reference, where rounding accounts for {percent(expected.allowed_slope(error.slope))}."
        )
        return
    if test == "slices" and expected.slices is not None and error.slices is not None:
        name, own_size, own_error, noise = expected.slices.worst(error.slices, allowed.rms)
        result.detail = (
            f"The tensor as a whole is within its budget, but its small rows or channels are not. The worst is "
            f"{name}, whose RMS is {own_size:.3g} beside the tensor's {size.rms:.3g}. It is off by "
            f"{percent(own_error / own_size)}, where rounding accounts for {percent(noise / own_size)}."
        )
        return
    actual, gap = as_real(pair.actual), expected.gaps(pair.actual).abs()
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
