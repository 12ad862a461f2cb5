"""Whether dequantized weights lose no more than their format must, and what quantization costs at the logits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.keys import Key
from parity.reference.expected import Expected
from parity.results.parts import Comparison
from parity.results.text import percent
from parity.suite.budgets import CODEBOOKS, INTEGER_LEVELS, Noise

_GROUP_SIZES = (1024, 512, 256, 128, 64, 32)
_SAMPLED_ROWS, _TOKENS_AT_ONCE = 64, 16
# A group with fewer elements or distinct codes than these cannot show its scale.
_FEWEST, _FEWEST_CODES = 32, 8


def _groups(matrix: torch.Tensor, size: int | None) -> torch.Tensor:
    """One row for each set of elements that share a scale."""
    return matrix.reshape(-1, matrix.shape[1] if size is None or matrix.shape[1] % size else size)


def _fits(groups: torch.Tensor, codes: int) -> bool:
    rows = groups[:: max(len(groups) // _SAMPLED_ROWS, 1)]
    return bool(((rows.sort(1).values.diff(dim=1) != 0).sum(1) < codes).all())


def _sharing(stored: torch.Tensor, codes: int) -> tuple[bool, int | None] | None:
    """The largest sets of elements that have no more distinct values than the format has codes.

    That is whether they run down the columns, and their size, with None for a whole line. None stands for the whole
    matrix, which is also the answer where the values show nothing.
    """
    if _fits(stored.reshape(1, -1)[:, : 2**18], codes):
        return None
    for size in (None, *_GROUP_SIZES):
        for by_column, matrix in ((False, stored), (True, stored.T)):
            telling = not matrix.shape[1] % (size or 1) and (size or matrix.shape[1]) > codes
            if telling and _fits(_groups(matrix, size), codes):
                return by_column, size
    return None


def _plainly_rounded(
    original: torch.Tensor, stored: torch.Tensor, noise: Noise
) -> tuple[torch.Tensor, str, int | None]:
    """`original` rounded to the format as the candidate shares its scales, with that in words and as a group size."""
    name = str(noise.weights)
    if name not in INTEGER_LEVELS:
        dtype = getattr(torch, name)
        scale = original.abs().max().clamp(min=1e-30) / torch.finfo(dtype).max
        options = [
            (original / s).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float() * s
            for s in (scale, 1.0)
        ]
        return max(options, key=lambda option: float((option - original).norm())), name, None
    codes = 2 ** math.ceil(math.log2(2 * INTEGER_LEVELS[name] + 1))
    sharing = _sharing(stored, codes)
    by_column, size = sharing or (False, noise.group_size)
    matrix = original.T if by_column else original
    groups = _groups(matrix, size) if sharing or size else matrix.reshape(1, -1)
    rounded = _on_codes(groups, name).view(matrix.shape)
    if size and not sharing:
        # The values do not show which way the groups run, so the worse way counts.
        across = _on_codes(_groups(matrix.T, size), name).view(matrix.T.shape).T
        rounded = max(rounded, across, key=lambda option: float((option - original).norm()))
    words = "one scale" if len(groups) == 1 else f"a scale for every {groups.shape[1]} elements"
    seen = groups.shape[1] if sharing else original.numel() if _fits(stored.reshape(1, -1), codes) else None
    return rounded.T if by_column else rounded, f"{name} with {words}", seen if codes <= 16 else None


def _on_codes(groups: torch.Tensor, name: str) -> torch.Tensor:
    """Each row, rounded with a scale of its own."""
    peak = groups.abs().amax(1, True).clamp(min=1e-30)
    if name in CODEBOOKS:
        values = torch.tensor(sorted(CODEBOOKS[name]))
        return values[torch.bucketize((groups / peak).contiguous(), (values[1:] + values[:-1]) / 2)] * peak
    # The levels of two bits lie halfway between whole steps, since a code for zero would waste one of the four.
    step, offset = peak / INTEGER_LEVELS[name], INTEGER_LEVELS[name] % 1
    return ((groups / step - offset).round() + offset) * step


def _factors(original: torch.Tensor, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, the factor that best turns `original` into `stored`, and the relative error that is left."""
    energy = original.square().sum(1).clamp(min=1e-30)
    factors = (stored * original).sum(1) / energy
    return factors, ((stored - factors[:, None] * original).square().sum(1) / energy).sqrt()


def _has_scaled_columns(original: torch.Tensor, stored: torch.Tensor) -> bool:
    factors = _factors(original.T, stored.T)[0]
    left, by_one_factor = (float((stored - f * original).norm()) for f in (factors, factors.mean()))
    return len(original) >= _FEWEST and bool((factors > 0.01).all()) and 1.5 * left < by_one_factor


def _scaled_part(original: torch.Tensor, stored: torch.Tensor, noise: Noise) -> str | None:
    """A row or a group that is a multiple of the original's, by far more than its own rounding explains."""
    width = original.shape[1]
    for length in dict.fromkeys([None, noise.group_size or _GROUP_SIZES[-1]]):
        parts, theirs = _groups(original, length), _groups(stored, length)
        factors, left = _factors(parts, theirs)
        # Scales are often stored in half precision, after the codes were computed.
        slack = left * (0.5 + margins.GROUP_SIGMAS / parts.count_nonzero(1).sqrt()) + 2 * rounding_unit(torch.bfloat16)
        slack += 1 / INTEGER_LEVELS[str(noise.weights)]  # The largest values may be clipped by one code.
        suspects = (((factors - 1).abs() > slack) & (parts.count_nonzero(1) >= _FEWEST)).nonzero()[:, 0]
        # Values that fall on only a few codes may all be rounded the same way.
        codes = 1 + theirs[suspects].sort(1).values.diff(dim=1).count_nonzero(1)
        for index in suspects[codes >= _FEWEST_CODES][:1].tolist():
            row, column = divmod(index * parts.shape[1], width)
            return f"{float(factors[index]):.3g} times the original in row {row}" + (
                f" from column {column}" if length else ""
            )
    return None


def _lost_columns(original: torch.Tensor, stored: torch.Tensor, rounded: torch.Tensor) -> list[int]:
    """The columns of zeros that plain rounding keeps well."""
    kept = (rounded - original).norm(dim=0) < margins.WELL_KEPT * original.norm(dim=0)
    lost: list[int] = (kept & ~stored.any(0)).nonzero()[:, 0].tolist()
    return lost if len(original) >= _FEWEST else []


def judge_weight(name: str, original: torch.Tensor, stored: torch.Tensor, ranks: list[int], noise: Noise) -> Comparison:
    result = replace(Comparison.of("weights", Key("dequantized", name), ranks), informative=True)
    unit = rounding_unit(stored.dtype)
    original, stored = (tensor.detach().cpu().flatten(1).float() for tensor in (original, stored))
    rounded, words, group = _plainly_rounded(original, stored, noise)
    size, count = float(original.norm()) or 1.0, original.numel()
    wanted, errors = (rounded - original).square().sum(1) + (unit * original).square().sum(1), stored - original
    lost, result.error = math.sqrt(float(wanted.sum())) / size, float(errors.norm()) / size
    # Rounding a few elements can happen to be nearly exact.
    luck = 1 + 8 / math.sqrt(count)
    result.usage = (
        result.error / (margins.OVER_PLAIN_ROUNDING * luck * lost) if lost else math.inf if result.error else 0.0
    )
    factor, plain_factor = (float((tensor * original).sum()) / size**2 for tensor in (stored, rounded))
    slack = 5 * lost / math.sqrt(count) + lost / 2
    # Clipping can shrink a matrix by much, but only the rounding of its scales can make it grow.
    growth = slack - max(lost / 2 - margins.OVER_SQUARED_LOSS * lost**2 - 2 * rounding_unit(torch.bfloat16), 0)
    rows = errors.square().sum(1) / wanted.clamp(min=float(wanted.mean()) + 1e-30)
    offset = float(errors.mean()) * math.sqrt(count) / size
    if not math.isfinite(result.error):
        result.detail = "has NaN or infinity"
    elif result.usage > 1 and _has_scaled_columns(original, stored):
        result.detail = (
            "has another scale in each column. If that was folded in on purpose, as in SmoothQuant or AWQ, divide it "
            "out in dequantize="
        )
    elif not min(plain_factor, 1) - slack <= factor <= max(plain_factor, 1) + growth:
        result.detail = (
            "is all zeros" if not stored.any() else f"is {factor:.3g} times the original, as from a wrong scale"
        )
    elif abs(offset) > lost * (0.75 + 5 / math.sqrt(count)):
        result.detail = f"is shifted by {percent(abs(offset))} of its RMS, as from a wrong zero point"
    elif result.usage > 1:
        result.detail = f"is off by {percent(result.error)}, as from a wrong scale, group size or packing order"
    elif float(rows.max()) > (margins.OVER_PLAIN_ROUNDING_IN_A_ROW * (1 + 4 / math.sqrt(original.shape[1]))) ** 2:
        result.detail = f"is wrong in row {int(rows.argmax())}, as from a wrong scale there"
    elif noise.weights in INTEGER_LEVELS and (part := _scaled_part(original, stored, noise)):
        result.detail = f"is {part}, as from a wrong scale there"
    elif columns := _lost_columns(original, stored, rounded):
        result.detail = f"is all zeros in column {columns[0]}"
    elif noise.group_size and group and group > noise.group_size and original.shape[1] > noise.group_size:
        result.detail = f"shares its scales over more elements than group_size={noise.group_size} declares"
    if result.detail:
        result.problem = "weight"
        result.detail = f"dequantized, it {result.detail}. Plain rounding to {words} loses {percent(lost)}."
    return result


def cost_at_logits(
    original: Mapping[str, object], outputs: Mapping[str, object], of_tokens: bool
) -> Iterator[dict[str, float]]:
    """How far the candidate's distributions are from the unquantized reference's, if it returns logits.

    Those are an output of that name, or the only output of a model that takes tokens.
    """
    for path, expected in original.items():
        actual = outputs.get(path)
        if not (
            isinstance(expected, Expected) and isinstance(actual, torch.Tensor) and actual.shape == expected.real.shape
        ):
            continue
        if (
            actual.ndim > 1
            and actual.numel()
            and (path.endswith("logits") or (of_tokens and len(original) == 1 and actual.ndim == 3))
        ):
            kept = slice(None) if expected.valid is None else expected.valid.flatten(0, -2).all(1)
            yield divergence(expected.truth.flatten(0, -2)[kept], actual.flatten(0, -2)[kept])


def divergence(original: torch.Tensor, logits: torch.Tensor) -> dict[str, float]:
    """Both have a row of logits for each token."""
    total = 0.0
    for pieces in zip(original.split(_TOKENS_AT_ONCE), logits.split(_TOKENS_AT_ONCE), strict=True):
        ours, theirs = (piece.double().log_softmax(1) for piece in pieces)
        total += float((ours.exp() * (ours - theirs)).nan_to_num(0.0, math.inf).sum())
    return {
        "tokens": len(logits),
        "kl_divergence": total / max(len(logits), 1),
        "top_token_agreement": float((original.argmax(1) == logits.argmax(1)).double().mean()),
    }
