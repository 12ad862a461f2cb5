"""Top-k by a threshold: `scores < scores.topk(k).values[:, -1:]`.

Such a comparison repeats a choice that the top-k has already made. If each twin compared for itself, a near-tie would
swap an expert in some twins, and the budget would grow enough to hide any fault. So all twins and runs share one mask.
A threshold on what follows from a ranking, such as the running sum of top-p, is a choice with near-ties of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from parity.common import margins

COMPARISONS = frozenset({"lt", "le", "gt", "ge"})


@dataclass(frozen=True)
class Ranking:
    """What a top-k, sort or max returned for `scores`, with `dim` moved last in each tensor."""

    scores: torch.Tensor
    values: torch.Tensor
    indices: torch.Tensor
    dim: int
    descending: bool

    def count_above(self, scores: torch.Tensor, threshold: torch.Tensor) -> int | None:
        """Count the picks up to `threshold`. Return None unless `scores` were ranked here and it is one of `values`."""
        if scores.ndim != self.scores.ndim or threshold.ndim > scores.ndim:
            return None
        threshold = threshold[(None,) * (scores.ndim - threshold.ndim)].movedim(self.dim, -1)
        scores = scores.movedim(self.dim, -1)
        fits = threshold.shape == (*scores.shape[:-1], 1) and scores.shape == self.scores.shape
        if not (fits and torch.equal(scores.to(self.scores), self.scores)):
            return None
        worst = (self.values.cummin if self.descending else self.values.cummax)(-1).values
        same = (self.values == threshold) | (worst == threshold)
        places = same.reshape(-1, same.shape[-1]).all(0).nonzero()
        return int(places[-1]) + 1 if len(places) else None


class Thresholds:
    """The masks of the reference's thresholds, in order. Every later run of the reference repeats them."""

    def __init__(self, proposals: Sequence[torch.Tensor] | None) -> None:
        """`proposals` include the candidate's masks, as +1 and -1. If it is None, the real run keeps its own masks."""
        self._masks = None if proposals is None else [p > 0 for p in proposals if p.dtype == torch.int8]
        self._made: list[torch.Tensor] = []
        self._position = 0

    def rewind(self) -> None:
        self._position = 0

    @property
    def has_proposals(self) -> bool:
        return self._masks is not None

    def settle(self, threshold: Threshold | Cutoff) -> torch.Tensor:
        """The mask that the comparison is to return."""
        position, self._position = self._position, self._position + 1
        own = threshold.own
        if self._masks is None:
            return own
        if position == len(self._made):
            self._made.append(threshold.following(self._masks))
        return self._made[position].clone() if self._made[position].shape == own.shape else own


@dataclass(frozen=True)
class Threshold:
    """A comparison of scores with `threshold`, the last of the `count` best. `twins` are the twins of the scores."""

    compare: Callable[[torch.Tensor], torch.Tensor]
    ranking: Ranking
    count: int
    threshold: torch.Tensor
    twins: list[torch.Tensor]

    @property
    def own(self) -> torch.Tensor:
        return self.compare(self.ranking.scores.movedim(-1, self.ranking.dim))

    def following(self, masks: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the mask of exactly the picks, or one of the candidate's `masks` if it differs only at near-ties."""
        ranking, count, threshold, twins = self.ranking, self.count, self.threshold, self.twins
        dim, scores = ranking.dim, ranking.scores.movedim(-1, ranking.dim)
        inside, last = (
            torch.zeros_like(ranking.scores, dtype=torch.bool).scatter_(-1, picks, True).movedim(-1, dim)
            for picks in (ranking.indices[..., :count], ranking.indices[..., count - 1 : count])
        )
        best = torch.inf if ranking.descending else -torch.inf
        exactly = self.compare(torch.where(last, threshold, torch.where(inside, best, -best).to(threshold)))
        # A candidate that also uses a threshold keeps all that ties with its last pick, and its ties may not be ours.
        errors = torch.stack([(twin - twins[0]).abs() for twin in (scores, *twins[1:])]).nan_to_num(0, 0, 0).amax(0)
        noise = errors + (errors * last).sum(dim, keepdim=True)
        close = (scores == threshold) | ((scores.double() - threshold).abs() <= margins.NEAR_TIE * noise)
        return _first_that_fits(masks, exactly, certain=last | ~close)


@dataclass(frozen=True)
class Cutoff:
    """Any other comparison. `gaps` are the values less their limit: in the real run, the truth and each sample."""

    own: torch.Tensor
    gaps: list[torch.Tensor]
    rounding_of_limit: torch.Tensor | float

    def following(self, masks: Sequence[torch.Tensor]) -> torch.Tensor:
        truth = self.gaps[1]
        noise = torch.stack([(gap - truth).abs() for gap in self.gaps]).nan_to_num(0, 0, 0).amax(0)
        return _first_that_fits(masks, self.own, truth.abs() > margins.NEAR_TIE * (noise + self.rounding_of_limit))


def _first_that_fits(masks: Sequence[torch.Tensor], own: torch.Tensor, certain: torch.Tensor) -> torch.Tensor:
    """One of the candidate's `masks` that differs from our `own` only at near-ties, or else our own."""
    for mask in masks:
        for reading in (mask, ~mask) if mask.numel() == own.numel() else ():
            if torch.equal((theirs := reading.to(own).view(own.shape))[certain], own[certain]):
                return theirs
    return own
