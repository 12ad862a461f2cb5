"""Input values that real models produce, and on which careless kernels break."""

import math

import torch

from parity.examples.seeds import generator
from parity.examples.strides import strided_like
from parity.examples.variations import LARGE, UNEVEN_ROWS, ZERO_ROWS, Variation

_LARGEST_STD, _SMALLEST_STD = 100.0, 1e-3


def hardened(values: torch.Tensor, variation: Variation, stream: torch.Generator) -> torch.Tensor:
    rows = values.reshape(-1, values.shape[-1]) if values.ndim and values.numel() else values.reshape(1, -1)
    order = torch.randperm(len(rows), generator=stream)
    if LARGE in variation:
        rows = _LARGEST_STD * torch.randn(rows.shape, generator=stream, dtype=rows.dtype)
        # A running maximum that starts at zero is wrong only in a row that lies far below zero throughout.
        rows = rows.where((order % 4 != 1)[:, None], -rows.abs() - 1.5 * _LARGEST_STD)
    if UNEVEN_ROWS in variation and len(rows) > 1:
        scales = torch.logspace(math.log10(_LARGEST_STD), math.log10(_SMALLEST_STD), len(rows), dtype=rows.dtype)
        rows = scales[order, None] * torch.randn(rows.shape, generator=stream, dtype=rows.dtype)
    if ZERO_ROWS in variation and len(rows) > 1:
        rows = rows.masked_fill((order % 4 == 1)[:, None], 0.0)
    return rows.reshape(values.shape)


def with_minus_infinity(scores: torch.Tensor, dim: int, seed: int, path: str) -> torch.Tensor:
    """`scores` as a mask leaves them: along `dim`, some start with a block of minus infinity and some have it here and
    there. One always stays finite."""
    rows, stream = scores.movedim(dim, -1), generator(seed, f"masked {path}")
    position, length = torch.arange(rows.shape[-1]), rows.shape[-1]
    kept = torch.randint(length // 2, length, (*rows.shape[:-1], 1), generator=stream)
    in_block = torch.arange(kept.numel()).view(kept.shape) % 3 != 2
    masked = torch.where(
        in_block, position < kept, (torch.rand(rows.shape, generator=stream) < 0.5) & (position != kept)
    )
    return strided_like(rows.masked_fill(masked, -math.inf).movedim(-1, dim).contiguous(), scores)


def moved_padding(mask: torch.Tensor, holes: bool, seed: int, path: str) -> torch.Tensor:
    """A (batch, seq) mask with as many tokens in each row, which stand at its end or else anywhere in it."""
    places = torch.arange(mask.shape[1]).flip(0).expand(mask.shape)
    if holes:
        places = torch.rand(mask.shape, generator=generator(seed, f"holes {path}")).argsort(1)
    return (places < mask.bool().sum(1, keepdim=True)).to(mask.dtype)
