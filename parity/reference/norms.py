"""The RMS and the peak of a tensor or of a difference, taken without a full-size temporary."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from parity.reference.slopes import Slope

CHUNK = 2**16


@dataclass(frozen=True)
class Size:
    """How large a tensor, or a difference of two, is."""

    rms: float = 0.0
    peak: float = 0.0
    slices: torch.Tensor | None = None
    """The RMS of each of those rows and channels that are judged at their own scale."""
    slope: Slope | None = None
    is_truncated: bool = False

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
    """The size of `(values - sum(minus)) * weight`, taken a cache-sized chunk at a time.

    Elements of weight 0 count for nothing. Any other element that is not finite makes the size infinite.
    """
    flat, others = values.detach().reshape(-1), [tensor.detach().reshape(-1) for tensor in minus]
    factors = None if weight is None else weight.reshape(-1)
    # The difference of two close numbers is exact in their own dtype, so large ones need not be widened further.
    is_narrow = len(flat) > CHUNK and factors is None and all(t.element_size() <= 4 for t in (flat, *others))

    def chunks() -> Iterator[torch.Tensor]:
        for start in range(0, len(flat), CHUNK):
            part = slice(start, start + CHUNK)
            chunk = flat[part].to(torch.float32 if is_narrow else torch.float64)
            for other in others:
                chunk = chunk - other[part]
            yield chunk if factors is None else (chunk * factors[part]).where(factors[part] != 0, 0.0)

    return size_of_pieces(chunks(), len(flat) if weight is None else int(weight.count_nonzero()))


def size_of_pieces(pieces: Iterable[torch.Tensor], count: int) -> Size:
    """That of a tensor of `count` elements, which comes in `pieces`."""
    norm = peak = 0.0
    for piece in pieces:
        low, high = (float(end) for end in piece.aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            return Size(math.inf, math.inf)
        if largest := max(-low, high):
            # Squares of extreme values would overflow or vanish.
            scale = 1.0 if 1e-15 < largest < 1e15 else largest
            piece = piece.reshape(-1) if scale == 1.0 else piece.reshape(-1).double() / scale
            norm, peak = math.hypot(norm, scale * math.sqrt(float(piece @ piece))), max(peak, largest)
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
