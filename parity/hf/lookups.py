"""Compares the weights of which an example reads only a few rows: embeddings, and a layer's experts."""

import re
from typing import Any

import torch

from parity.checks.inspection import Difference
from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.results.coverage import Gap
from parity.results.text import listing

_SAMPLED_ROWS, _ANCHOR_ROWS, _PIECE = 2048, 64, 2**22
# If even the usual row is this far off, the conversion has mixed the channels, and rows cannot be held side by side.
_UNRECOGNIZABLE = 0.25


def lookup_tables(model: Any) -> set[str]:
    embeddings = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    return embeddings | {name for name, _ in model.named_parameters() if re.search(r"\bexperts\b", name)}


def wrong_rows(name: str, value: torch.Tensor, wanted: torch.Tensor) -> Difference | Gap | None:
    """A conversion may round all rows, or fold a scale into each channel. It may not single out a few rows."""
    is_one_expert = bool(re.search(r"\bexperts\.(expert_)?\d", name))
    if value.ndim != wanted.ndim or value.shape[1:] != wanted.shape[1:] or wanted.ndim < 2:
        return _undecided(name)
    if len(value) < len(wanted):
        return Difference(name, f"has {len(value):,} rows, and the original has {len(wanted):,}")
    count, (value, wanted) = (
        len(wanted),
        (tensor[: len(wanted)].reshape(-1, wanted.shape[-1]) for tensor in (value, wanted)),
    )
    # A conversion that has kept a row to the bit has not changed all rows in one way.
    has_kept_rows = not is_one_expert and bool(((value == wanted).all(1) & (wanted != 0).any(1)).any())
    errors = _row_errors(value, wanted, may_scale=not (is_one_expert or has_kept_rows))
    if count == len(wanted) and not (is_one_expert or has_kept_rows or errors.median() < _UNRECOGNIZABLE):
        errors = _row_errors(*_in_a_common_basis(value, wanted), may_scale=True)
    usual = 0.0 if has_kept_rows else float(errors.median())
    if not usual < (rounding_unit(torch.bfloat16) if is_one_expert else _UNRECOGNIZABLE):
        return _undecided(name)
    wrong = (
        (errors > max(margins.OVER_USUAL_ROW * usual, rounding_unit(torch.bfloat16)))
        .view(count, -1)
        .any(1)
        .nonzero()[:, 0]
    )
    kind = "row" if count == len(wanted) else "expert"
    where = f"{kind}{'s' * (len(wrong) > 1)} {listing([str(row) for row in wrong.tolist()])}"
    return Difference(name, f"differs from the original in {where}, and agrees in the rest") if len(wrong) else None


def _in_a_common_basis(value: torch.Tensor, wanted: torch.Tensor) -> list[torch.Tensor]:
    """Each row as its products with a few rows of its own table, which permuting or rotating the channels keeps."""
    rows = max(_PIECE // wanted.shape[-1], 1)
    own, original = (torch.cat([part.float().norm(dim=1) for part in table.split(rows)]) for table in (value, wanted))
    # Rows that have kept their length are the least likely to be wrong themselves.
    anchors = (own / original - 1).abs().nan_to_num(torch.inf).argsort()[:_ANCHOR_ROWS]
    return [
        torch.cat([part.float() @ table[anchors].float().T for part in table.split(rows)]) for table in (value, wanted)
    ]


def _row_errors(value: torch.Tensor, wanted: torch.Tensor, *, may_scale: bool) -> torch.Tensor:
    """The relative error of each row. With `may_scale`, each channel is first given the factor that fits it."""
    sample = slice(None, None, max(len(wanted) // _SAMPLED_ROWS, 1))
    ratios = (value[sample].float() / wanted[sample].float()).where(wanted[sample] != 0, torch.nan)
    scales = ratios.nanmedian(0).values.nan_to_num(1.0) if may_scale else 1.0
    rows = max(_PIECE // wanted.shape[-1], 1)
    norms = [
        torch.stack([(own.float() - scales * original.float()).norm(dim=1), (scales * original.float()).norm(dim=1)])
        for own, original in zip(value.split(rows), wanted.split(rows), strict=True)
    ]
    gaps, sizes = torch.cat(norms, 1)
    # The least that a row may err is what storing it in half precision does, subnormal numbers included.
    return torch.div(gaps, sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-30))


def _undecided(name: str) -> Gap:
    why = "it has been rearranged or changed throughout, and the examples read only a part of it"
    return Gap.undecided(name, why, "If that is meant, leave it out with --ignore.")
