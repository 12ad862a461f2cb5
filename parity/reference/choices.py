"""The reference's discrete choices: top-k, argmax and sort. It follows the candidate's where they are near-ties."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parity.dtypes import rounding_unit

# Two scores are a near-tie when their gap is at most this many times the sum of their largest observed errors.
_MARGIN = 2.5


@dataclass(frozen=True)
class Dispute:
    """A row in which the candidate chose otherwise, and the scores leave no doubt."""

    op: str
    row: int
    rows: int
    reference: list[int]
    candidate: list[int]
    margin: float
    allowed: float


class Choices:
    """The indices that each choosing op returned, in order. Every later run of the reference repeats them."""

    def __init__(self, proposals: Sequence[torch.Tensor] = ()) -> None:
        """`proposals` are integer tensors that the candidate produced. One is followed only in the rows where it is
        as good a choice as the reference's own, so it need not be known which op each belongs to."""
        self.proposals = list(proposals)
        self._used: set[int] = set()
        self.made: list[torch.Tensor] = []
        self._position = 0
        self.followed = 0
        self.unseen_ties = 0
        self.disputes: list[Dispute] = []

    def forget(self) -> None:
        """Decide anew in the next run."""
        self.made, self.disputes, self._used, self.followed, self.unseen_ties = [], [], set(), 0, 0

    def rewind(self) -> None:
        self._position = 0

    def settle(self, op: str, bound: dict[str, Any], own: torch.Tensor, lanes: list[torch.Tensor]) -> torch.Tensor:
        """The indices that the op is to return. `own` are the real run's, and `lanes` those of its scores."""
        position, self._position = self._position, self._position + 1
        if position == len(self.made):
            judged = len(lanes) > 1 and own.numel() > 0 and bound["self"].ndim > 0
            self.made.append((self._decide(op, bound, own, lanes) if judged else own).clone())
        return self.made[position].clone() if self.made[position].shape == own.shape else own

    def _decide(self, op: str, bound: dict[str, Any], own: torch.Tensor, lanes: list[torch.Tensor]) -> torch.Tensor:
        scores, dim = bound["self"], bound["dim"]
        length = scores.numel() if dim is None else scores.shape[dim]
        moved = dim is not None and own.ndim == scores.ndim

        def as_rows(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor if dim is None else tensor.movedim(dim, -1)).reshape(-1, length).double()

        truth = as_rows(lanes[0])
        errors = torch.stack([(as_rows(lane) - truth).abs() for lane in (scores, *lanes[1:])]).amax(0)
        noise = torch.maximum(errors, rounding_unit(scores.dtype) * truth.abs()).nan_to_num(0.0, 0.0, 0.0)
        descending = bound.get("largest", bound.get("descending", op.endswith("max")))
        mine = (own.movedim(dim, -1) if moved else own).reshape(len(truth), -1)
        contest = _Contest(truth if descending else -truth, noise, mine, bound.get("sorted", True))

        best: tuple[tuple[int, bool], int, torch.Tensor, torch.Tensor] | None = None
        for number, proposal in enumerate(self.proposals):
            proposal = proposal.movedim(dim, -1) if moved and proposal.shape == own.shape else proposal
            theirs = contest.align(proposal.to(own.device), complete=op == "sort")
            if theirs is not None:
                theirs, fair = contest.judge(theirs)
                rank = (int(fair.sum()), number not in self._used)
                if best is None or rank > best[0]:
                    best = rank, number, theirs, fair
        if best is None or 2 * best[0][0] < len(truth) - 1:
            self.unseen_ties += contest.near_ties()
            return own
        _, number, theirs, fair = best
        self._used.add(number)
        self.followed += int(
            (fair & (theirs.sort().values != mine.sort().values if op == "topk" else theirs != mine).any(1)).sum()
        )
        if not fair.all():
            self.disputes.append(contest.dispute(op, theirs, fair))
        chosen = torch.where(fair[:, None], theirs, mine)
        return (
            chosen.view(own.movedim(dim, -1).shape).movedim(-1, dim).contiguous() if moved else chosen.view(own.shape)
        )


@dataclass
class _Contest:
    """One op's choice, a row at a time: `scores` (larger is better), their `noise`, and the real run's indices."""

    scores: torch.Tensor
    noise: torch.Tensor
    mine: torch.Tensor
    ordered: bool

    def align(self, proposal: torch.Tensor, complete: bool) -> torch.Tensor | None:
        """`proposal` in the shape of `mine`, or None if it cannot be a choice among these scores."""
        (rows, width), length = self.mine.shape, self.scores.shape[1]
        if not proposal.numel() or proposal.numel() % rows or proposal.min() < 0 or proposal.max() >= length:
            return None
        theirs = proposal.reshape(rows, -1).long()[:, :width]
        if theirs.shape[1] == width:
            return theirs
        if not complete:
            return None
        # The candidate took the top few where the reference sorts all, so the rest keep the reference's order.
        place = self.mine.argsort(1) + width
        return place.scatter_(1, theirs, torch.arange(theirs.shape[1], device=place.device).expand(rows, -1)).argsort(1)

    def _by_score(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.gather(1, self.scores.gather(1, indices).argsort(dim=1, descending=True, stable=True))

    def _gaps(self, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How far each of their picks is from the truth's pick in that place, and how far noise lets it be."""
        best = self.scores.topk(theirs.shape[1], dim=1)
        picked = self.scores.gather(1, theirs)
        gap = (picked - best.values).abs().where(picked != best.values, 0.0)
        return gap, _MARGIN * (self.noise.gather(1, theirs) + self.noise.gather(1, best.indices))

    def judge(self, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Their indices, put in order where the reference's op needs that, and the rows in which they are fair."""
        ordered = self._by_score(theirs)
        as_given, as_set = (torch.le(*self._gaps(indices)).all(1) for indices in (theirs, ordered))
        distinct = (theirs.sort(1).values.diff(dim=1) != 0).all(1)
        return torch.where(as_given[:, None], theirs, ordered) if self.ordered else theirs, (
            as_given | as_set
        ) & distinct

    def near_ties(self) -> int:
        """The rows in which the best index left out is within noise of the last one taken."""
        width = self.mine.shape[1]
        if width >= self.scores.shape[1]:
            return 0
        top = self.scores.topk(width + 1, dim=1).indices
        return int(torch.le(*self._gaps(torch.cat([top[:, : width - 1], top[:, width:]], 1))).all(1).sum())

    def dispute(self, op: str, theirs: torch.Tensor, fair: torch.Tensor) -> Dispute:
        gap, allowed = self._gaps(self._by_score(theirs))
        row = int((~fair).nonzero()[0])
        place = int((gap[row] - allowed[row]).argmax())
        mine, margin, limit = self.mine[row].tolist(), float(gap[row, place]), float(allowed[row, place])
        return Dispute(op, row, int((~fair).sum()), mine[:16], theirs[row].tolist()[:16], margin, limit)
