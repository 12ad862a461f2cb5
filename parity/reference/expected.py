"""One tensor of the reference: its true value, and the error that rounding accounts for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.reference.deferred import Deferred, whole
from parity.reference.norms import CHUNK, Size, as_real, size_of, size_of_pieces, slice_sizes
from parity.reference.slices import SmallSlices
from parity.reference.slopes import Leaning, Slope, is_truncated, slope_of
from parity.suite.budgets import Noise
from parity.trace.model import is_large

Test = Literal["whole", "slices", "truncation", "slope"]
# The excess of an error that no rounding sample could ever cover.
_PLAINLY = 2.0


def _has_fill_values(values: torch.Tensor, weight: torch.Tensor | None) -> bool:
    """Whether the huge `values` stand far apart from all others, as the fill values of an additive mask do."""
    rest, least = 0.0, math.inf
    for start in range(0, values.numel(), CHUNK):
        magnitude = values.view(-1)[start : start + CHUNK].abs()
        if weight is not None:
            magnitude = magnitude.where(weight.reshape(-1)[start : start + CHUNK] != 0, 0.0)
        fill = magnitude >= margins.FILL_SIZE
        rest = max(rest, float(magnitude.where(~fill, 0.0).max()))
        least = min(least, float(magnitude.where(fill, math.inf).min()))
        if rest * margins.FILL_GAP >= least:
            return False
    return rest > 0 and least < math.inf


class Expected:
    """A floating tensor. `real` is what the reference gave at the tested dtype, and `truth` what it gave in float64.

    `valid` is False at padded positions. `dtype` is the one whose rounding is the least that must be allowed.
    `number` says that the reference returned a Python float. `by_slices` judges small rows and channels at their own
    scale. `finite_only` leaves out every element at which the reference has NaN or infinity. `weight` says how
    much the error of each element counts. `leaning` says how far a sound error may lean, if that is to be judged.
    """

    def __init__(
        self,
        real: torch.Tensor,
        truth: torch.Tensor | Deferred,
        valid: torch.Tensor | None,
        dtype: torch.dtype | None = None,
        number: bool = False,
        by_slices: bool = True,
        finite_only: bool = False,
        weight: torch.Tensor | None = None,
        leaning: Leaning | None = None,
    ) -> None:
        self.slack = 0.0
        """A relative error that is always allowed."""
        self._saturation, self._presumed = 0.0, 1.0
        self.number, self._finite_only = number, finite_only
        self.spans_one_module = False
        """The reference computed it from values that it had adopted from the candidate."""
        self.constant = False
        """No op of the reference computed it."""
        self.real, self.dtype = real, dtype or real.dtype
        self.valid = valid if valid is None or not real.is_complex() else valid[..., None].expand(*real.shape, 2)
        self.weight: torch.Tensor | None = None
        if not (valid is None and weight is None and self._hold_compactly(truth)):
            self._hold(whole(truth), weight if self.valid is None else self.valid.double())
        self.slices = SmallSlices.of(self.truth, self.weight, self.size.rms, self.dtype) if by_slices else None
        self._leaning, self._shared_slope = leaning, 0.0
        self._has_few_values = real.numel() < margins.STEADY_ELEMENTS and len(self.truth.unique()) <= margins.FEW_VALUES
        self.own = self.error_of(real)
        self._allow_slope(self.own)
        self._allow_in_slices(self.own, margins.OVER_OWN_ERROR)
        self.samples: tuple[Size, ...] = ()
        self.coarsened = False
        """Some of the samples rounded every op to `dtype`."""

    @property
    def truth(self) -> torch.Tensor:
        first, *rest = self._terms
        return first.double().add_(rest[0]) if rest else first

    def _hold(self, truth: torch.Tensor, weight: torch.Tensor | None) -> None:
        self._terms: tuple[torch.Tensor, ...] = (as_real(truth).contiguous(),)
        self._weigh(weight)
        if math.isinf(self.size.peak):
            self._weigh(self.truth.isfinite().double() * (1 if self.weight is None else self.weight))
        if self._finite_only and math.isinf(size_of(as_real(self.real)).peak):
            self._weigh(as_real(self.real).isfinite().double() * (1 if self.weight is None else self.weight))
        if self.size.peak >= margins.FILL_SIZE and _has_fill_values(self.truth, self.weight):
            # Fill values are scaled down to the size of the other elements, which they would otherwise drown.
            weight = torch.ones_like(self.truth) if self.weight is None else self.weight
            magnitude = self.truth.abs().nan_to_num(0.0, 0.0, 0.0) * weight
            fill = magnitude >= margins.FILL_SIZE
            self._weigh(weight.where(~fill, size_of(magnitude[~fill]).rms / magnitude))

    def _hold_compactly(self, truth: torch.Tensor | Deferred) -> bool:
        """Keep a large truth as `real` and a correction in bfloat16. That is right to 0.4% of `real`'s own error."""
        real = self.real
        if not (is_large(real) and real.is_contiguous() and real.dtype in (torch.half, torch.bfloat16, torch.float32)):
            return False
        correction = torch.empty(real.shape, dtype=torch.bfloat16)
        truth = truth if isinstance(truth, Deferred) else Deferred.of(truth.reshape(-1))

        def pieces() -> Iterator[torch.Tensor]:
            for rows, piece in truth.pieces():
                correction.view(truth.shape)[rows] = piece - real.view(truth.shape)[rows]
                yield piece

        self._terms, self.size = (real, correction), size_of_pieces(pieces(), real.numel())
        if not (self.size.rms > 1e-20 and self.size.peak < 1e30 and correction.sum().isfinite()):
            return False
        return self.size.peak < margins.FILL_SIZE or not _has_fill_values(real, None)

    def _weigh(self, weight: torch.Tensor | None) -> None:
        self.weight, self.size = weight, size_of(self.truth, weight=weight)

    def error_of(self, actual: torch.Tensor, truth: torch.Tensor | None = None) -> Size:
        """How far `actual` is from the truth where both are finite. `misplaced` judges the other elements."""
        actual, terms = as_real(actual), self._terms if truth is None else (as_real(truth),)
        error = size_of(actual, terms, self.weight)
        if math.isinf(error.peak):
            finite = (actual.isfinite() & terms[0].isfinite()).double()
            error = size_of(actual, terms, finite if self.weight is None else finite * self.weight)
        slices = None if self.slices is None else slice_sizes(actual, terms, self.weight)[self.slices.indices]
        share = error.rms / self.size.rms if self.size.rms else 0.0
        if (leaning := self._leaning) is None or share < leaning.least_error:
            return Size(error.rms, error.peak, slices)
        slope = slope_of(actual, terms, self.weight, leaning.unit)
        looks_cut = (
            leaning.must_round and share < 2 * leaning.unit and (slope is None or slope.value < -leaning.unit / 2)
        )
        return Size(error.rms, error.peak, slices, slope, looks_cut and is_truncated(actual, terms, self.dtype))

    def error_of_sample(self, sample: torch.Tensor | Deferred, truth: torch.Tensor | Deferred) -> Size:
        if isinstance(sample, Deferred) and isinstance(truth, Deferred) and self.weight is None:
            error = size_of_pieces((piece for _, piece in sample.map(torch.sub, truth).pieces()), self.real.numel())
            if math.isfinite(error.peak):
                return error
        return self.error_of(whole(sample), whole(truth))

    def gaps(self, actual: torch.Tensor) -> torch.Tensor:
        """The error of each element, and 0 where it is not judged by size."""
        gaps = (as_real(actual).double() - self.truth).nan_to_num(0.0, 0.0, 0.0)
        return gaps if self.weight is None else gaps * self.weight

    def mostly_finite(self, actual: torch.Tensor) -> bool:
        """False when both sides overflow nearly everywhere, which agrees but shows nothing."""
        if math.isfinite(float(as_real(actual).sum())):
            return True
        wanted = self.truth.isfinite() if self.weight is None else self.weight != 0
        return 2 * int((as_real(actual).isfinite() & wanted).sum()) >= int(wanted.sum())

    def misplaced(self, actual: torch.Tensor) -> torch.Tensor | None:
        """Where `actual` has a NaN or infinity that the reference lacks, or lacks one that it has. None if nowhere."""
        actual = as_real(actual)
        if self.weight is None and math.isfinite(
            float(actual.detach().sum(dtype=torch.promote_types(actual.dtype, torch.float32)))
        ):
            return None
        real = as_real(self.real)

        def like(other: torch.Tensor) -> torch.Tensor:
            return (actual == other) | (actual.isnan() & other.isnan())

        # Where the reference itself overflows at this dtype the candidate may too, and a NaN that only the truth has
        # was made by the float64 twin.
        wrong = ~actual.isfinite() & real.isfinite() & ~like(self.truth)
        if not self._finite_only:
            wrong |= ~self.truth.isfinite() & ~real.isfinite() & ~(like(self.truth) | like(real))
        wrong = wrong if self.valid is None else wrong & self.valid
        return wrong if wrong.any() else None

    def budgets(self) -> dict[str, Size]:
        """Each account of how large an honest error can be, by the words that a message uses for it."""
        info = torch.finfo(self.dtype)
        ulp = (self.size | Size(info.tiny, info.tiny)) * rounding_unit(self.dtype)
        if info.tiny < 1e-30:
            # Many kernels flush subnormal numbers to zero. Only those of float16 are large enough to matter.
            ulp |= Size(info.tiny, info.tiny)
        units, over_own = margins.ROUNDING_UNITS * self._presumed, margins.OVER_OWN_ERROR * self._presumed
        budgets = {
            f"{units:g} rounding units": ulp * units,
            f"{over_own:g}x the reference's own error against float64": self.own * over_own,
        }
        if self._saturation:
            budgets["the rounding of the incoming gradient"] = Size(self._saturation, self._saturation)
        if self.slack:
            budgets["the rounding of the optimizer's constants to float32"] = self.size * self.slack
        if self.samples:
            worst = Size(max(sample.rms for sample in self.samples), max(sample.peak for sample in self.samples))
            budgets[f"{margins.OVER_WORST_SAMPLE:g}x the worst of {len(self.samples)} runs with simulated rounding"] = (
                worst * margins.OVER_WORST_SAMPLE
            )
        return budgets

    def allowed(self) -> Size:
        budgets = self.budgets().values()
        rms, peak = max(budget.rms for budget in budgets), max(budget.peak for budget in budgets)
        return Size(rms * (margins.PEAK if self._has_few_values else 1), peak * margins.PEAK)

    def floor(self) -> float:
        """The RMS error that would have gone unnoticed.

        A larger error would have led to more rounding samples, whose effect on the budget is estimated.
        """
        if not self.samples:
            usual = self.allowed().rms * (
                margins.UNSAMPLED_HALF if self.dtype.itemsize <= 2 else margins.UNSAMPLED_FULL / self._presumed
            )
            return (
                max(usual, self.own.rms * margins.SPAN_SAMPLE_OVER_OWN * margins.OVER_WORST_SAMPLE)
                if self.spans_one_module
                else usual
            )
        unsteady = self.real.numel() < margins.STEADY_ELEMENTS and len(self.samples) < margins.MOST_SAMPLES
        return self.allowed().rms * (margins.UNSTEADY_FLOOR if unsteady else 1)

    def why(self) -> str:
        return max(self.budgets().items(), key=lambda item: item[1].rms)[0]

    def add_sample(self, error: Size, coarse: bool = False) -> None:
        """A `coarse` sample widens the budget only where there is nothing but cancellation to judge."""
        if not coarse or self.is_zero_in_theory():
            self.samples += (Size(error.rms, error.peak),)
            self._allow_slope(error)
        self._allow_in_slices(error, margins.OVER_WORST_SAMPLE)

    def declare(self, noise: Noise) -> None:
        self._leaning = self._leaning and replace(self._leaning, noise=noise)

    def presume_samples(self) -> None:
        """Allow a part of what rounding samples would. That is still well below the floor, which counts on them."""
        self._presumed = margins.PRESUMED_FULL
        self._allow_in_slices(self.own, margins.OVER_OWN_ERROR * self._presumed)

    def allow_saturation(self, throughout: bool) -> None:
        """Where a function saturates, its gradient is often computed as a difference of nearly equal terms.

        They are kept in float32 at the least, and are as large as the rest of the gradient. If it may have saturated
        `throughout`, they have the size of the incoming gradient, which is drawn at 1.
        """
        error = margins.SATURATION_UNITS * min(rounding_unit(self.dtype), rounding_unit(torch.float32))
        self._saturation = error if throughout else 0.0
        if self.slices is not None:
            error *= 1 if throughout else min(self.size.rms, 1)
            self.slices = self.slices.allowing(torch.full_like(self.slices.noise, error))

    def _allow_in_slices(self, error: Size, margin: float) -> None:
        if self.slices is not None and error.slices is not None:
            self.slices = self.slices.allowing(error.slices * margin)

    def _allow_slope(self, error: Size) -> None:
        self._shared_slope = max(self._shared_slope, error.slope.shared if error.slope else 0.0)

    def allowed_slope(self, slope: Slope | None) -> float:
        # A truth that is lost in the noise may also come out as zeros, which have the steepest slope of all.
        is_lost = max(error.rms for error in (self.own, *self.samples)) > margins.NEAR * self.size.rms
        if slope is None or self._leaning is None or is_lost:
            return math.inf
        shared = margins.OVER_WORST_SAMPLE * self._shared_slope
        return math.hypot(self._leaning.slope, slope.chance, shared) + slope.shrinkage

    def scale_floor(self, actual: torch.Tensor, error: Size) -> float | None:
        """How wrong a factor could have gone unnoticed, if that is less than the floor."""
        floor, leaning = self.floor() / self.size.rms, self._leaning
        if leaning is None or floor <= leaning.slope:
            return None
        slope = error.slope or slope_of(as_real(actual), self._terms, self.weight, leaning.unit)
        return allowed if (allowed := self.allowed_slope(slope)) < floor else None

    def excesses(self, error: Size) -> dict[Test, float]:
        """The error as a multiple of the budget, by each test."""
        allowed, slices = self.allowed(), self.slices
        return {
            "whole": error / allowed,
            "slices": 0.0 if slices is None or error.slices is None else slices.excess(error.slices, allowed.rms),
            "truncation": _PLAINLY if error.is_truncated and not self.own.is_truncated else 0.0,
            "slope": abs(error.slope.value) / self.allowed_slope(error.slope) if error.slope else 0.0,
        }

    def excess(self, error: Size) -> float:
        return max(self.excesses(error).values())

    def failed_test(self, error: Size) -> Test | None:
        return next((test for test, excess in self.excesses(error).items() if excess > 1), None)

    def exceeds(self, error: Size) -> bool:
        return self.excess(error) > 1

    def rounding_of_real(self, actual: torch.Tensor) -> float | None:
        """The relative error that a few roundings make, if `actual` is that close to the reference's own result.

        That shows something even where the truth is no guide, as for eigenvectors or a chaotic network.
        """
        allowed = rounding_unit(self.dtype) * (
            margins.FEW_ROUNDINGS_HALF if self.dtype.itemsize <= 2 else margins.FEW_ROUNDINGS_FULL
        )
        real = as_real(self.real)
        size, error = size_of(real, weight=self.weight), size_of(as_real(actual), [real], self.weight)
        return allowed if 0 < size.rms < math.inf and error / size <= allowed else None

    def is_zero_in_theory(self) -> bool:
        """Whether the tensor is of half precision and zero in theory: its truth is lost in its noise."""
        return self.dtype.itemsize == 2 and self.size.rms * margins.ZERO_IN_THEORY < self.allowed().rms

    def is_resolved(self) -> bool:
        """Whether the reference's own run shows that the tensor is not zero, however wide its budget."""
        return self.dtype.to_real() != torch.float64 and self.own.rms * margins.RESOLVED < self.size.rms

    def may_yet_allow(self, error: Size) -> bool:
        """Whether more samples could plausibly cover this error."""
        sizes, excess = [sample.rms for sample in self.samples], self.excesses(error)
        steady = max(sizes, default=0.0) < margins.STEADY_SAMPLES * min(sizes, default=0.0)
        steady &= len(sizes) >= 4 or self.real.numel() >= margins.STEADY_ELEMENTS
        most = margins.STEADY_EXCESS if steady else margins.UNSTEADY_EXCESS
        most_slope = margins.UNSTEADY_EXCESS if self._shared_slope else 1
        return (
            max(excess["whole"], excess["slices"]) < most and excess["slope"] <= most_slope and not excess["truncation"]
        )


class ExpectedExactly:
    """An integer or boolean tensor. An element that rounding can tip to another value has a range of values."""

    def __init__(self, real: torch.Tensor, valid: torch.Tensor | None) -> None:
        self.real, self.valid = real, valid
        self.low = self.high = real.long()

    def add_sample(self, twin: torch.Tensor, coarse: bool = False) -> None:
        self.low, self.high = torch.minimum(self.low, twin.long()), torch.maximum(self.high, twin.long())

    def exceeds(self, actual: torch.Tensor) -> bool:
        return bool(self.wrong(actual).any())

    def wrong(self, actual: torch.Tensor) -> torch.Tensor:
        outside = (actual.long() < self.low) | (actual.long() > self.high)
        return outside if self.valid is None else outside & self.valid

    def may_yet_allow(self) -> bool:
        return not torch.equal(self.low, self.high)
