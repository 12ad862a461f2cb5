"""A candidate's routes against the reference's top-k choices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from parity.observations.observation import Observation
from parity.reference.baseline import Baseline
from parity.reference.choices import Choice, Difference, differ_as_sets
from parity.results.model import Comparison


def over_ranks(by_rank: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """The first rank's tensors, then all ranks' joined, for when they split the rows between them."""
    steps = [parts for parts in zip(*by_rank, strict=False) if len(parts) > 1 and parts[0].ndim]
    return [*by_rank[0], *(torch.cat(parts) for parts in steps if len({part.shape[1:] for part in parts}) == 1)]


@dataclass
class Routing:
    """One routing step of the candidate, as some `ranks` made it, beside the reference's `choice` for it."""

    step: int
    ranks: tuple[int, ...]
    experts: torch.Tensor
    """The experts of each token."""
    choice: Choice | None
    tokens: torch.Tensor
    """False at padding."""

    def _differing(self, rows: torch.Tensor) -> list[int]:
        return (
            (differ_as_sets(self.experts, rows[:, : self.experts.shape[1]].cpu()) & self.tokens)
            .nonzero()[:, 0]
            .tolist()
        )

    @property
    def differs(self) -> bool:
        return self.choice is not None and bool(self._differing(self.choice.rows))

    def tokens_per_expert(self) -> list[int]:
        chosen = self.experts[self.tokens]
        return torch.bincount(chosen[chosen >= 0], minlength=self.choice.options if self.choice else 0).tolist()

    def excused(self) -> list[Difference]:
        """The near-ties at which the reference followed the candidate."""
        if self.choice is None or (contest := self.choice.contest) is None:
            return []
        followed = set(self._differing(contest.mine)) - set(self._differing(self.choice.rows))
        return [contest.difference(self.experts, row) for row in sorted(followed)]

    def comparison(self, check: str) -> Comparison:
        result = Comparison(check=check, tensor=f"routes[{self.step}]", ranks=list(self.ranks))
        if self.choice is None:
            result.problem = "structure"
            result.detail = (
                f"{len(self.experts)} tokens go to {self.experts.shape[1]} experts each, but the reference makes no "
                "such choice with topk, argmax or sort. If this is no router, name the real ones with routers=."
            )
        elif (wrong := self._differing(self.choice.rows)) and self.choice.contest is not None:
            first = self.choice.contest.difference(self.experts, wrong[0])
            result.problem = "route"
            result.detail = (
                f"{len(wrong)} of {len(self.experts)} tokens go to other experts. Token {first.row} goes to "
                f"{sorted(first.candidate)} for {sorted(first.reference)}, against a margin of {first.margin:.3g} "
                "where "
                f"noise explains {first.allowed:.3g}."
            )
        elif wrong:
            result.problem, result.detail = "route", f"{len(wrong)} tokens go to other experts, first token {wrong[0]}."
        return result


def match_routes(observations: Sequence[Observation], baseline: Baseline) -> list[Routing]:
    """Pair each routing step with the first choice of the reference that is left and fits it."""
    routings, left = [], list(baseline.choices.made)
    ranks = [() if observation.rank is None else (observation.rank,) for observation in observations]
    for step in range(max(len(observation.routes) for observation in observations)):
        held = [
            (r, o.routes[step].flatten(0, -2).long())
            for r, o in zip(ranks, observations, strict=True)
            if step < len(o.routes)
        ]
        # Either each rank routes all the tokens, or each routes the next share of them.
        readings = [held]
        if len(held) > 1 and len({experts.shape[1] for _, experts in held}) == 1:
            readings.append([(sum((r for r, _ in held), ()), torch.cat([experts for _, experts in held]))])
        fits = [
            (choice, reading) for choice in left for reading in readings if all(_fits(choice, e) for _, e in reading)
        ]
        alike = (
            fit
            for fit in fits
            if differ_as_sets(fit[1][0][1], fit[0].rows[:, : held[0][1].shape[1]].cpu()).float().mean() < 0.5
        )
        choice, reading = next(alike, fits[0] if fits else (None, held))
        left = [other for other in left if other is not choice]
        for holders, experts in reading:
            tokens = next(
                (m.flatten() for m in baseline.masks if m.numel() == len(experts)),
                torch.ones(len(experts), dtype=torch.bool),
            )
            routings.append(Routing(step, holders, experts, choice, tokens))
    return routings


def _fits(choice: Choice, experts: torch.Tensor) -> bool:
    rows, width = choice.rows.shape
    return rows == len(experts) and (width == experts.shape[1] or (choice.op == "sort" and width > experts.shape[1]))
