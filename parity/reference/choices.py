"""The reference's discrete choices: top-k, argmax and sort. At a near-tie, the reference follows the candidate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit


@dataclass(frozen=True)
class Difference:
    """A row in which the candidate's choice differs from the one that the reference made by itself."""

    row: int
    reference: list[int]
    candidate: list[int]
    margin: float
    """How much worse the candidate's choice is, by the true scores."""
    allowed: float
    """The largest margin that rounding noise can explain."""


@dataclass
class Choice:
    """The `indices` that one op returned. `rows` holds them as a matrix, where each row picks among `options`."""

    op: str
    indices: torch.Tensor
    rows: torch.Tensor
    options: int
    descending: bool
    ranked: Scores | None = None
    """The scores and their noise. They are kept only in a run that judges the candidate's choices."""
    dispute: tuple[int, Difference] | None = None
    """If the candidate chose differently beyond a near-tie: the number of such rows, and the first of them."""


@dataclass
class _Offer:
    """One way to read a proposal as the result of an op. `rows` is what the op would return with these `picks`.

    `fair` marks the rows where the picks are the best up to noise, according to the scores in `ranked`.
    """

    ranked: Scores
    picks: torch.Tensor
    rows: torch.Tensor
    fair: torch.Tensor


class Choices:
    """The choices of the reference's ops, in order. Every later run of the reference repeats them."""

    def __init__(self, proposals: Sequence[torch.Tensor] = ()) -> None:
        """`proposals` are integer tensors that the candidate produced. The reference follows one only in the rows where
        it is as good a choice as its own, so we need not know which op a proposal belongs to. A row with a negative
        index proposes nothing."""
        self.proposals = list(proposals)
        self._untaken = [torch.ones(proposal.numel(), dtype=torch.bool) for proposal in self.proposals]
        self._position = 0
        self.made: list[Choice] = []
        self.followed = 0
        self.unseen_ties = 0

    @property
    def disputes(self) -> list[tuple[str, int, Difference]]:
        return [(choice.op, *choice.dispute) for choice in self.made if choice.dispute]

    def rewind(self) -> None:
        self._position = 0

    def settle(self, op: str, bound: dict[str, Any], own: torch.Tensor, twins: list[torch.Tensor]) -> torch.Tensor:
        """Return the indices for the op to use. `own` are the real run's, and `twins` are the twins of its scores."""
        if not (own.numel() and bound["self"].ndim):
            return own
        position, self._position = self._position, self._position + 1
        if position == len(self.made):
            self.made.append(self._decide(op, bound, own.clone(), twins))
        indices = self.made[position].indices
        return indices.clone() if indices.shape == own.shape else own

    def _decide(self, op: str, bound: dict[str, Any], own: torch.Tensor, twins: list[torch.Tensor]) -> Choice:
        scores, dim = bound["self"], bound["dim"]
        options = scores.numel() if dim is None else scores.shape[dim]
        moved = dim is not None and own.ndim == scores.ndim
        mine = (own.movedim(dim, -1) if moved else own).reshape(scores.numel() // options, -1)
        descending = bound.get("largest", bound.get("descending", op.endswith("max")))
        choice = Choice(op, own, mine, options, descending)
        if len(twins) == 1:
            return choice

        def as_rows(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor if dim is None else tensor.movedim(dim, -1)).reshape(-1, options).double()

        truth = as_rows(twins[0])
        errors = torch.stack([(as_rows(twin) - truth).abs() for twin in (scores, *twins[1:])]).amax(0)
        stable = bool(bound.get("stable"))
        # Scores that no op has rounded leave a stable sort only one right answer.
        unit = 0.0 if stable and not errors.nan_to_num().any() else rounding_unit(scores.dtype)
        noise = torch.maximum(errors, unit * truth.abs()).nan_to_num(0.0, 0.0, 0.0)
        choice.ranked = Scores(truth if descending else -truth, noise, mine, bound.get("sorted", True), stable)
        proposals = [p.movedim(dim, -1) if moved and p.shape == own.shape else p for p in self.proposals]
        rows = choice.rows = self._follow(choice, choice.ranked, [proposal.to(own.device) for proposal in proposals])
        indices = rows.view(own.movedim(dim, -1).shape if moved else own.shape)
        choice.indices = indices.movedim(-1, dim).contiguous() if moved else indices
        return choice

    def _follow(self, choice: Choice, ranked: Scores, proposals: list[torch.Tensor]) -> torch.Tensor:
        """Return the reference's own rows, replaced by those of the best-fitting proposal where these are as good."""
        mine = ranked.mine
        shaped = {
            number: proposal.reshape(len(mine), -1).long()
            for number, proposal in enumerate(proposals)
            if proposal.numel() and not proposal.numel() % len(mine) and 0 <= proposal.max() < choice.options
        }

        def fit(entry: tuple[int, _Offer]) -> tuple[int, bool, int, int]:
            """Prefer more fair picks, then a proposal that no earlier op has used up, then the nearest width."""
            number, offer = entry
            given, covered = shaped[number].shape[1], offer.picks.shape[1]
            # Most of a sort's result goes unused, so for a sort a few right picks count as much as all of them.
            fair = int(offer.fair.sum()) * (1 if choice.op == "sort" else covered)
            return fair, 2 * int(self._untaken[number].sum()) >= int((offer.picks[:, 0] >= 0).sum()), covered, -given

        offers = ((number, offer) for number, theirs in shaped.items() for offer in _offers(choice, ranked, theirs))
        number, best = max(offers, key=fit, default=(0, None))
        if best is None:
            self.unseen_ties += ranked.near_ties()
            return mine
        taken = torch.zeros_like(ranked.scores, dtype=torch.bool).scatter_(1, best.picks.clamp(min=0), True)
        theirs = shaped[number]
        self._untaken[number] &= ((theirs >= 0) & ~taken.gather(1, theirs.clamp(min=0))).flatten().cpu()
        wrong = (~best.fair & (best.picks >= 0).all(1)).nonzero()[:, 0]
        if len(wrong) > int(best.fair.sum()) + 1:
            self.unseen_ties += ranked.near_ties()
        # A proposal that lists all the options may be unsorted, so it cannot show a wrong choice.
        elif len(wrong) and theirs.shape[1] < choice.options:
            choice.dispute = len(wrong), best.ranked.difference(best.picks, int(wrong[0]))
        rows = torch.where(best.fair[:, None], best.rows, mine)
        self.followed += int((differ_as_sets(rows, mine) if choice.op == "topk" else (rows != mine).any(1)).sum())
        return rows


def _offers(choice: Choice, ranked: Scores, theirs: torch.Tensor) -> Iterator[_Offer]:
    """Yield each reading of a proposal. The sides may use different ops: a top-k, part of a sort, repeated argmax."""
    width, given = ranked.mine.shape[1], theirs.shape[1]
    if given == choice.options:
        for picks in (theirs[:, :width], theirs.flip(1)[:, :width]):
            yield _Offer(ranked, picks, *ranked.judge(picks, in_order=choice.op == "sort"))
    elif given >= width:
        picks = theirs if given == width else ranked.best_of(theirs)
        yield _Offer(ranked, picks, *ranked.judge(picks))
    elif choice.op == "sort" or (choice.op == "topk" and ranked.ordered):
        if choice.op == "sort" and not choice.descending:
            rows, fair = (last := ranked.reversed()).judge(theirs)
            yield _Offer(last, theirs, last.completed(rows).flip(1), fair)
        rows, fair = ranked.judge(theirs)
        yield _Offer(ranked, theirs, ranked.completed(rows), fair)


def differ_as_sets(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one.sort(1).values != other.sort(1).values).any(1)


@dataclass
class Scores:
    """The `scores` that one op chose from (larger is better), and their `noise`. `mine` holds the real run's picks."""

    scores: torch.Tensor
    noise: torch.Tensor
    mine: torch.Tensor
    ordered: bool
    stable: bool = False
    """Equal scores must keep the order of their indices."""

    def reversed(self) -> Scores:
        """Return the same scores in reverse order, for picks that are taken from the end of a sort."""
        return replace(self, scores=-self.scores, mine=self.mine.flip(1), stable=False)

    def completed(self, first: torch.Tensor) -> torch.Tensor:
        """Extend each row of `first` to the width of `mine`, with the remaining picks in the reference's order."""
        repeated = torch.zeros_like(self.scores, dtype=torch.bool).scatter_(1, first, True).gather(1, self.mine)
        rest = self.mine.gather(1, repeated.byte().argsort(dim=1, stable=True))
        return torch.cat([first, rest], 1)[:, : self.mine.shape[1]]

    def best_of(self, theirs: torch.Tensor) -> torch.Tensor:
        """Keep as many of the candidate's best picks as this op takes. In a tie, the earlier picks win."""
        width, known = self.mine.shape[1], theirs.clamp(min=0)
        best = self._by_score(known)[:, :width]
        for start in reversed(range(theirs.shape[1] - width + 1)):
            run = known[:, start : start + width]
            best = torch.where(torch.le(*self._gaps(run)).all(1, keepdim=True), run, best)
        return best.where((theirs >= 0).all(1, keepdim=True), -1)

    def _by_score(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.gather(1, self.scores.gather(1, indices).argsort(dim=1, descending=True, stable=True))

    def _gaps(self, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return how far each pick's score is from the true score in that place, and the gap that noise allows."""
        best = self.scores.topk(theirs.shape[1], dim=1)
        picked = self.scores.gather(1, theirs)
        gap = (picked - best.values).abs().where(picked != best.values, 0.0)
        return gap, margins.NEAR_TIE * (self.noise.gather(1, theirs) + self.noise.gather(1, best.indices))

    def judge(self, theirs: torch.Tensor, in_order: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the candidate's picks, sorted if the op needs that, and the rows where they are best up to noise."""
        valid = (theirs >= 0).all(1) & (theirs.sort(1).values.diff(dim=1) != 0).all(1)
        theirs = theirs.clamp(min=0)
        ordered = theirs if in_order else self._by_score(theirs)
        as_given, as_set = (torch.le(*self._gaps(indices)).all(1) for indices in (theirs, ordered))
        rows = torch.where(as_given[:, None], theirs, ordered) if self.ordered else theirs
        if self.stable:
            best = self.scores.sort(dim=1, descending=True, stable=True)
            width = theirs.shape[1]
            tied = (self.scores.gather(1, rows) == best.values[:, :width]) & (rows != best.indices[:, :width])
            valid &= ~tied.any(1)
        return rows, (as_given | as_set) & valid

    def near_ties(self) -> int:
        """Count the rows in which the best score that was left out is within noise of the last one that was picked."""
        width = self.mine.shape[1]
        if width >= self.scores.shape[1]:
            return 0
        top = self.scores.topk(width + 1, dim=1).indices
        return int(torch.le(*self._gaps(torch.cat([top[:, : width - 1], top[:, width:]], 1))).all(1).sum())

    def difference(self, theirs: torch.Tensor, row: int) -> Difference:
        one = Scores(self.scores[row, None], self.noise[row, None], self.mine[row, None, : theirs.shape[1]], False)
        picks = theirs[row, None].to(self.mine.device)
        gap, allowed = one._gaps(one._by_score(picks.clamp(0, self.scores.shape[1] - 1)))
        place = int((gap - allowed).where(gap > 0, -torch.inf).argmax())
        return Difference(
            row, one.mine[0].tolist()[:16], picks[0].tolist()[:16], float(gap[0, place]), float(allowed[0, place])
        )
