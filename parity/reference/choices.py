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
class Difference:
    """A row in which the candidate chose otherwise than the reference did by itself."""

    row: int
    reference: list[int]
    candidate: list[int]
    margin: float
    """How much worse the candidate's choice is, by the true scores."""
    allowed: float
    """How large a margin noise explains."""


@dataclass
class Choice:
    """What one op returned: its `indices`, and the same as `rows` of picks among so many `options`."""

    op: str
    indices: torch.Tensor
    rows: torch.Tensor
    options: int
    contest: Contest | None = None
    """The scores and their noise, where the candidate's choices were there to be judged."""


class Choices:
    """The choices of the reference's ops, in order. Every later run of the reference repeats them."""

    def __init__(self, proposals: Sequence[torch.Tensor] = ()) -> None:
        """`proposals` are integer tensors that the candidate produced. One is followed only in the rows where it is
        as good a choice as the reference's own, so it need not be known which op each belongs to."""
        self.proposals = list(proposals)
        self._used: set[int] = set()
        self._position = 0
        self.made: list[Choice] = []
        self.followed = 0
        self.unseen_ties = 0
        self.disputes: list[tuple[str, int, Difference]] = []
        """Per op that the candidate plainly differs from: its name, the number of such rows, and the first."""

    def rewind(self) -> None:
        self._position = 0

    def settle(self, op: str, bound: dict[str, Any], own: torch.Tensor, lanes: list[torch.Tensor]) -> torch.Tensor:
        """The indices that the op is to return. `own` are the real run's, and `lanes` those of its scores."""
        if not (own.numel() and bound["self"].ndim):
            return own
        position, self._position = self._position, self._position + 1
        if position == len(self.made):
            self.made.append(self._decide(op, bound, own.clone(), lanes))
        indices = self.made[position].indices
        return indices.clone() if indices.shape == own.shape else own

    def _decide(self, op: str, bound: dict[str, Any], own: torch.Tensor, lanes: list[torch.Tensor]) -> Choice:
        scores, dim = bound["self"], bound["dim"]
        options = scores.numel() if dim is None else scores.shape[dim]
        moved = dim is not None and own.ndim == scores.ndim
        mine = (own.movedim(dim, -1) if moved else own).reshape(scores.numel() // options, -1)
        if len(lanes) == 1:
            return Choice(op, own, mine, options)

        def as_rows(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor if dim is None else tensor.movedim(dim, -1)).reshape(-1, options).double()

        truth = as_rows(lanes[0])
        errors = torch.stack([(as_rows(lane) - truth).abs() for lane in (scores, *lanes[1:])]).amax(0)
        noise = torch.maximum(errors, rounding_unit(scores.dtype) * truth.abs()).nan_to_num(0.0, 0.0, 0.0)
        descending = bound.get("largest", bound.get("descending", op.endswith("max")))
        contest = Contest(truth if descending else -truth, noise, mine, bound.get("sorted", True))
        proposals = [p.movedim(dim, -1) if moved and p.shape == own.shape else p for p in self.proposals]
        rows = self._follow(op, contest, [proposal.to(own.device) for proposal in proposals])
        indices = rows.view(own.movedim(dim, -1).shape).movedim(-1, dim).contiguous() if moved else rows.view(own.shape)
        return Choice(op, indices, rows, options, contest)

    def _follow(self, op: str, contest: Contest, proposals: list[torch.Tensor]) -> torch.Tensor:
        """The reference's own rows, but those of the best-fitting proposal where they are as good."""
        aligned = {n: theirs for n, p in enumerate(proposals) if (theirs := contest.align(p, op == "sort")) is not None}
        judged = {number: contest.judge(theirs) for number, theirs in aligned.items()}
        best = max(judged, key=lambda number: (int(judged[number][1].sum()), number not in self._used), default=None)
        if best is None or 2 * int(judged[best][1].sum()) < len(contest.mine) - 1:
            self.unseen_ties += contest.near_ties()
        elif not judged[best][1].all():
            wrong = (~judged[best][1]).nonzero()[:, 0]
            self.disputes.append((op, len(wrong), contest.difference(judged[best][0], int(wrong[0]))))
        if best is None:
            return contest.mine
        self._used.add(best)
        theirs, fair = judged[best]
        rows = torch.where(fair[:, None], theirs, contest.mine)
        self.followed += int(
            (differ_as_sets(rows, contest.mine) if op == "topk" else (rows != contest.mine).any(1)).sum()
        )
        return rows


def differ_as_sets(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one.sort(1).values != other.sort(1).values).any(1)


@dataclass
class Contest:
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

    def difference(self, theirs: torch.Tensor, row: int) -> Difference:
        one = Contest(self.scores[row, None], self.noise[row, None], self.mine[row, None, : theirs.shape[1]], False)
        picks = theirs[row, None].to(self.mine.device)
        gap, allowed = one._gaps(one._by_score(picks.clamp(0, self.scores.shape[1] - 1)))
        place = int((gap - allowed).where(gap > 0, -torch.inf).argmax())
        return Difference(
            row, one.mine[0].tolist()[:16], picks[0].tolist()[:16], float(gap[0, place]), float(allowed[0, place])
        )
