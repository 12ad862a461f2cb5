"""The RMS and the peak of a tensor or of a difference, taken in float64 without a full-size temporary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

CHUNK = 2**16


@dataclass(frozen=True)
class Size:
    """How large a tensor, or a difference of two, is."""

    rms: float = 0.0
    peak: float = 0.0
    slices: torch.Tensor | None = None
    """The RMS of each of those rows and channels that are judged at their own scale."""

    def __or__(self, other: Size) -> Size:
        return Size(max(self.rms, other.rms), max(self.peak, other.peak))

    def __mul__(self, factor: float) -> Size:
        return Size(self.rms * factor, self.peak * factor)

    def __truediv__(self, other: Size) -> float:
        pairs = ((self.rms, other.rms), (self.peak, other.peak))
        return max(mine / theirs if theirs else math.inf if mine else 0.0 for mine, theirs in pairs)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A floating tensor that torch can do arithmetic on: complex values become pairs, and float8 is widened."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def size_of(values: torch.Tensor, minus: Sequence[torch.Tensor] = (), weight: torch.Tensor | None = None) -> Size:
    """The size of `(values - sum(minus)) * weight`, taken in float64 a cache-sized chunk at a time.

    Elements of weight 0 count for nothing. Any other element that is not finite makes the size infinite.
    """
    flat, others = values.detach().reshape(-1), [tensor.detach().reshape(-1) for tensor in minus]
    factors = None if weight is None else weight.reshape(-1)
    norm = peak = 0.0
    for start in range(0, values.numel(), CHUNK):
        part = slice(start, start + CHUNK)
        chunk = flat[part].to(torch.float64, copy=bool(others))
        for other in others:
            chunk -= other[part]
        if factors is not None:
            chunk = (chunk * factors[part]).where(factors[part] != 0, 0.0)
        low, high = (float(end) for end in chunk.aminmax())
        if not math.isfinite(high - low) and not chunk.isfinite().all():
            return Size(math.inf, math.inf)
        largest = max(-low, high)
        # Squares of extreme values would overflow or vanish.
        scale = largest if largest and not 1e-100 < largest < 1e100 else 1.0
        chunk = chunk if scale == 1.0 else chunk / scale
        norm, peak = math.hypot(norm, scale * math.sqrt(float(chunk @ chunk))), max(peak, largest)
    count = values.numel() if weight is None else int(weight.count_nonzero())
    return Size(norm / math.sqrt(max(count, 1)), peak)


def slice_sizes(
    values: torch.Tensor, minus: Sequence[torch.Tensor] = (), weight: torch.Tensor | None = None
) -> torch.Tensor:
    """As `size_of`, the RMS of each row along the last dim, followed by that of each index of that dim.

    Elements that are not finite count as zeros.
    """
    width = values.shape[-1]
    plane, *others = (tensor.reshape(-1, width) for tensor in (values, *minus))
    factors = None if weight is None else weight.reshape(-1, width)
    rows, columns, step = [], torch.zeros(width, dtype=torch.float64), max(CHUNK // width, 1)
    for start in range(0, len(plane), step):
        chunk = plane[start : start + step].to(torch.float64, copy=True)
        for other in others:
            chunk -= other[start : start + step]
        if factors is not None:
            chunk *= factors[start : start + step]
        squares = chunk.square_().nan_to_num_(0.0, 0.0, 0.0)
        rows.append(squares.mean(1))
        columns += squares.sum(0)
    return torch.cat([*rows, columns / len(plane)]).sqrt_()
