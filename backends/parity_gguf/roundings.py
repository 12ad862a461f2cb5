"""How ggml rounds the input of a product. That depends on the weight's type, the batch's size and the build."""

from collections.abc import Iterator

import torch

from parity.adapter import margins
from parity_gguf.files import Stored

_SAMPLED_ROWS = 32


def possible_roundings(given: torch.Tensor, weight: Stored) -> Iterator[torch.Tensor]:
    """Each form in which a sound kernel may take these rows for a `weight` of this type, the coarsest last."""
    yield given
    if weight.kind.name != "F32":
        yield given.to(torch.bfloat16 if weight.kind.name == "BF16" else torch.float16).float()
    if weight.block_size == 1:
        return
    # Q8_0, as the kernels for x86, those for ARM and the portable ones compute it. They differ only at ties.
    blocks = given.unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, True)
    steps, by_peak, by_step = (peak / 127).half().float(), torch.tensor(127.0) / peak, (peak / 127).reciprocal()
    away_from_zero = ((blocks * by_step).double().abs() + 0.5).floor().copysign(blocks).float()
    for codes in ((blocks * by_peak).round(), (blocks * by_step).round(), away_from_zero):
        yield (codes.nan_to_num(0.0) * steps).flatten(-2)
    if weight.block_size == 256:  # Q8_K
        blocks = given.unflatten(-1, (-1, 256))
        by_peak = torch.tensor(127.0) / blocks.abs().amax(-1, True)
        yield ((blocks * by_peak).round().nan_to_num(0.0) * by_peak.reciprocal()).flatten(-2)


def rounding_used(
    given: torch.Tensor, result: torch.Tensor, weight: Stored, first_rows: list[int]
) -> tuple[torch.Tensor, bool]:
    """For each row, the possible rounding that explains its `result` best, and whether they all do so exactly.

    A row's matrix begins at its place in `first_rows`, as that of its expert does.
    """
    count, options = min(_SAMPLED_ROWS, result.shape[1]), torch.stack(list(possible_roundings(given, weight)))
    starts, products = torch.tensor(first_rows), torch.empty(*options.shape[:2], count, dtype=torch.float64)
    scales = torch.empty(len(given), dtype=torch.float64)
    for start in set(first_rows):
        matrix, chosen = weight.values(slice(start, start + count)).double(), starts == start
        products[:, chosen] = options[:, chosen].double() @ matrix.T
        scales[chosen] = (given[chosen].double().square() @ matrix.T.square()).sum(1).sqrt()
    errors, best = (products - result[:, :count]).norm(dim=2).nan_to_num(torch.inf).min(0)
    scales = torch.maximum(scales, result[:, :count].norm(dim=1))
    return options[best, torch.arange(len(given))], bool((errors <= margins.SAME_PRODUCT * scales).all())
