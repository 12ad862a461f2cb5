"""Reads the reference's choices as routing decisions, each of which sends every token to a fixed number of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from parity.reference.choices import Choice, Difference


@dataclass(eq=False)
class Decision:
    """The first `width` picks of the joined `choices`. With `last`, the picks come from the end of a sort instead."""

    choices: Sequence[Choice]
    width: int
    last: bool = False

    def _taken(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        picks = torch.cat(list(parts), 1).cpu()
        return (picks.flip(1) if self.last else picks)[:, : self.width]

    @cached_property
    def rows(self) -> torch.Tensor:
        return self._taken([choice.rows for choice in self.choices])

    @cached_property
    def own(self) -> torch.Tensor:
        """The picks before the reference followed the candidate."""
        return self._taken([choice.ranked.mine if choice.ranked else choice.rows for choice in self.choices])

    @property
    def options(self) -> int:
        return self.choices[0].options

    @property
    def exact(self) -> bool:
        """False if these are only the first picks of a longer top-k, since the reference probably uses all of that."""
        return self.choices[0].op == "sort" or self.choices[0].rows.shape[1] <= self.width

    def difference(self, experts: torch.Tensor, row: int) -> Difference | None:
        """How `experts` differ from the reference's own in this row, or None if the scores were not kept."""
        own, theirs = self.own[row].tolist(), experts[row].tolist()
        choice = next((c for c in self.choices if c.ranked and {*c.ranked.mine[row].tolist()} - {*theirs}), None)
        if (ranked := (choice or self.choices[0]).ranked) is None:
            return None
        if len(self.choices) > 1:
            # Find the margin in the op whose pick the candidate lacks, against the experts that it took instead.
            unexpected = [expert for expert in theirs if expert >= 0 and expert not in own] or theirs
            experts = torch.tensor(unexpected[: ranked.mine.shape[1]]).expand(len(experts), -1)
        found = (ranked.reversed() if self.last else ranked).difference(experts, row)
        return replace(found, reference=own, candidate=theirs)


def decisions(made: Sequence[Choice], width: int) -> Iterator[Decision]:
    for position, choice in enumerate(made):
        if choice.rows.shape[1] >= width:
            if choice.op == "sort" and not choice.descending and choice.options > width:
                yield Decision([choice], width, last=True)
            yield Decision([choice], width)
        elif group := _one_by_one(made[position:], width):
            yield Decision(group, width)


def _one_by_one(made: Sequence[Choice], width: int) -> list[Choice] | None:
    """Group the first choice with those that continue it, as when GShard masks the best expert and repeats argmax."""
    group, picks = [made[0]], made[0].rows
    for choice in made[1:]:
        alike = (len(choice.rows), choice.options) == (len(picks), made[0].options)
        if alike and picks.shape[1] + choice.rows.shape[1] <= width and not among(choice.rows, picks).any():
            group.append(choice)
            picks = torch.cat([picks, choice.rows], 1)
            if picks.shape[1] == width:
                return group
    return None


def among(picks: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Whether each pick is in the same row of `others`."""
    return (picks[:, :, None] == others[:, None]).any(2)
