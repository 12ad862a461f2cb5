"""The rows and channels of a tensor that are far smaller than the rest, whose loss a single budget would hide."""

import copy
import math
from typing import Self

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.reference.norms import slice_sizes


class SmallSlices:
    """`indices` count the rows first, and then the channels. `noise` is what rounding accounts for in each."""

    def __init__(self, indices: torch.Tensor, sizes: torch.Tensor, rows: int, rms: float, dtype: torch.dtype) -> None:
        self.indices, self.sizes, self._rows, self._rms = indices, sizes, rows, rms
        share = max(2 * rounding_unit(dtype), margins.LEAST_SLICE_SHARE / margins.OVER_SLICE_NOISE)
        self.noise = (sizes * share).clamp(min=torch.finfo(dtype).tiny / margins.OVER_SLICE_NOISE)

    @classmethod
    def of(cls, truth: torch.Tensor, weight: torch.Tensor | None, rms: float, dtype: torch.dtype) -> Self | None:
        if truth.ndim < 2 or not 1e-100 < rms < 1e100:
            return None
        sizes, rows = slice_sizes(truth, weight=weight), truth.numel() // truth.shape[-1]
        lengths = torch.tensor([truth.shape[-1], rows]).repeat_interleave(torch.tensor([rows, truth.shape[-1]]))
        indices = ((sizes > 0) & (sizes < margins.SMALL_SLICE * rms) & (lengths >= margins.SHORTEST_SLICE)).nonzero()[
            :, 0
        ]
        return cls(indices, sizes[indices], rows, rms, dtype) if len(indices) else None

    def allowing(self, noise: torch.Tensor) -> Self:
        wider = copy.copy(self)
        wider.noise = torch.maximum(self.noise, noise)
        return wider

    def _noise(self, whole: float) -> torch.Tensor:
        """A slice that is small only by cancellation errs as the others do. `whole` is the whole tensor's budget."""
        usual = max(whole / self._rms, margins.LEAST_SLICE_SHARE)
        cancels = self.noise > margins.CANCELLING_SLICE * usual * self.sizes
        return self.noise.where(~cancels, self.noise.clamp(min=whole))

    def excess(self, errors: torch.Tensor, whole: float) -> float:
        """A slice that is lost in its own noise cannot be judged by itself."""
        noise = self._noise(whole)
        ratios, count = (errors / noise).where(self.sizes > noise, 0.0), max(int((self.sizes > noise).sum()), 1)
        together = float(ratios.norm()) / math.sqrt(count) / (1 + (margins.OVER_SLICE_NOISE - 1) / math.sqrt(count))
        return max(float(ratios.max()) / margins.OVER_SLICE_NOISE, together)

    def worst(self, errors: torch.Tensor, whole: float) -> tuple[str, float, float, float]:
        """The name of the slice that is furthest off, with its RMS, its error and its noise."""
        noise = self._noise(whole)
        at = int((errors / noise).where(self.sizes > noise, 0.0).argmax())
        index = int(self.indices[at])
        name = f"row {index}" if index < self._rows else f"channel {index - self._rows}"
        return name, float(self.sizes[at]), float(errors[at]), float(noise[at])
