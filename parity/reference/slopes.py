"""Rounding scatters, and a fault leans. So a wrong factor shows under the noise, in the error's slope on the truth.

A rounding that always goes towards zero leans too, and shows in that every element is the truth with its bits cut off.
"""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.suite.budgets import Noise

# Rows and columns are skipped evenly until about so many elements are left.
_MOST_ROWS, _MOST_ELEMENTS = 256, 2**14
_CASTS_IN_A_KERNEL = 4


@dataclass(frozen=True)
class Slope:
    value: float
    """The tensor is, on average, 1 + `value` times the truth."""
    chance: float
    """How large a slope independent errors could give."""
    shrinkage: float
    """How large a slope the remaining error could give, as a quantizer's does by rounding small values to zero."""

    @property
    def shared(self) -> float:
        """The part that comes from an error which all the rows share, such as that of a common factor."""
        return math.sqrt(max(self.value**2 - (margins.SHARED_SLOPE * self.chance) ** 2, 0.0))


@dataclass(frozen=True)
class Leaning:
    """How far the error of a correct program may lean, in a tensor of `dtype`."""

    dtype: torch.dtype
    coarsest: torch.dtype
    """The narrowest dtype on the way to the tensor."""
    constants: float
    """How many constants lie on that way which a kernel might round."""
    noise: Noise = field(default_factory=Noise)

    @cached_property
    def unit(self) -> float:
        noise = self.noise
        unit = max(map(rounding_unit, filter(None, (self.dtype, self.coarsest, noise.arithmetic, noise.autocast))))
        if noise.tf32 or noise.weights or noise.activations or noise.wire:
            # Kernels may cut operands off to make TF32, keep scales in half precision, and clip outliers.
            return max(unit, rounding_unit(torch.bfloat16), noise.wire / 2)
        return unit

    @cached_property
    def slope(self) -> float:
        if self.noise.accumulate:
            return math.inf  # A running sum in a narrow dtype stalls.
        constants = self.constants + _CASTS_IN_A_KERNEL * self._is_interpreted
        return max(self.unit * max(margins.SLOPE_UNITS, margins.UNITS_PER_CONSTANT * constants), margins.LEAST_SLOPE)

    @property
    def must_round(self) -> bool:
        """Whether cutting bits off is a fault."""
        return self.dtype.itemsize == 2 and not (self.noise.arithmetic or self._is_interpreted)

    @property
    def least_error(self) -> float:
        """A smaller relative error cannot lean too far, and is no larger than that of one rounding."""
        return self.unit / 2 if self.must_round else self.slope / 2

    @property
    def _is_interpreted(self) -> bool:
        """Triton's interpreter cuts bits off wherever it casts to bfloat16, which the kernel on a GPU would not."""
        is_on = "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") == "1"
        return is_on and torch.bfloat16 in (self.dtype, self.coarsest)


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix with a row for each token. An odd step does not keep to a few heads or channels."""
    plane = tensor.detach().reshape(-1, tensor.shape[-1])
    plane = plane[:: (len(plane) // _MOST_ROWS) | 1]
    return plane[:, :: (plane.numel() // _MOST_ELEMENTS) | 1].double()


def slope_of(
    actual: torch.Tensor, terms: Sequence[torch.Tensor], weight: torch.Tensor | None, unit: float
) -> Slope | None:
    """The truth is the sum of the `terms`, and `unit` is one rounding. None if too few rows or channels count."""
    if actual.ndim < 2 or actual.numel() < margins.STEADY_ELEMENTS:
        return None
    truth = sum(map(_thinned, terms[1:]), _thinned(terms[0]))
    error = _thinned(actual) - truth
    if weight is not None:
        truth, error = (values.where(_thinned(weight) == 1, 0.0) for values in (truth, error))
    # Each row and channel counts by how exact it is, so that neither an outlier nor a row of mere noise decides.
    products, squares, variance = error * truth, truth.square(), error.square() + (unit * truth).square()
    weights = variance.sum(1, True).reciprocal().nan_to_num_(0.0, 0.0)
    weights = weights * (variance * weights).sum(0, True).reciprocal().nan_to_num_(0.0, 0.0)
    squares *= weights
    if not 1 < (total := float(squares.sum())) < math.inf:
        return None
    value = float((products * weights).sum()) / total
    residuals, chance = products * weights - value * squares, 0.0
    for dim in (0, 1):
        count = total**2 / float(squares.sum(dim).square().sum())
        if not (count >= margins.FEWEST_SLOPES and math.isfinite(value)):
            return None
        sigmas = margins.SLOPE_SIGMAS * (1 + margins.FEWEST_SLOPES / count)
        chance = max(chance, sigmas * float(residuals.sum(dim).norm()) / total)
    scatter = float(((error - value * truth).square() * weights).sum()) / total
    return Slope(value, chance, margins.SHRINKAGE * scatter)


def is_truncated(actual: torch.Tensor, terms: Sequence[torch.Tensor], dtype: torch.dtype) -> bool:
    """Whether nearly every element is the truth, rounded to `dtype` towards zero."""
    if not actual.ndim:
        return False
    truth, sizes = sum(map(_thinned, terms[1:]), _thinned(terms[0])).abs(), _thinned(actual).abs()
    nearest = truth.to(dtype)
    is_inexact, goes_up = (nearest != truth) & (truth >= torch.finfo(dtype).tiny), nearest > truth
    cut = nearest.where(~goes_up, nearest.nextafter(torch.zeros_like(nearest)))
    # Equal values are rounded alike, and so are evidence only once.
    is_telling = len(truth[is_inexact & goes_up].unique()) >= margins.FEWEST_TRUNCATED
    return is_telling and float((sizes == cut)[is_inexact].double().mean()) >= margins.TRUNCATED_SHARE
