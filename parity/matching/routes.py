"""Compares a candidate's routes with the reference's choices."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from parity.common.keys import Key
from parity.common.paths import Inputs
from parity.matching.token_orders import Layer, Tokens, layerings
from parity.reference.choices import Choice, Difference
from parity.reference.decisions import Decision, among, decisions
from parity.reference.expectations import Expectations
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.trace.observation import Observation


def over_ranks(by_rank: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """Return the first rank's tensors, then each one joined over all ranks, in case the ranks split the rows."""
    calls = [parts for parts in zip(*by_rank, strict=False) if len(parts) > 1 and parts[0].ndim]
    return [*by_rank[0], *(torch.cat(parts) for parts in calls if len({part.shape[1:] for part in parts}) == 1)]


@dataclass
class Routing:
    """One router call of the candidate on some `ranks`, paired with the reference's `decision` for the same tokens."""

    step: int
    """Which of the candidate's router calls this is, counted from 0."""
    ranks: tuple[int, ...]
    experts: torch.Tensor
    """The experts of each of the reference's tokens. A negative one is a slot that was dropped."""
    tokens: torch.Tensor
    """False for a token that is padding or was not routed."""
    decision: Decision | None
    exact: bool = False
    """Whether the sizes of both sides fit, with no rows left over."""
    certain: bool = False
    """Whether the sizes fit exactly and no other pairing of router calls with decisions is possible."""

    @property
    def name(self) -> str:
        return f"routes[{self.step}]"

    @functools.cached_property
    def wrong(self) -> list[int]:
        if self.decision is None:
            return []
        experts = self.experts.sort(1).values
        unexpected = ((experts >= 0) & ~among(experts, self.decision.rows)).any(1)
        repeated = ((experts[:, 1:] >= 0) & (experts.diff(dim=1) == 0)).any(1)
        return ((unexpected | repeated) & self.tokens).nonzero()[:, 0].tolist()

    @property
    def right(self) -> int:
        return int(self.tokens.sum()) - len(self.wrong)

    def stands(self, failing: bool) -> bool:
        """Whether to judge this routing. A guessed pairing may explain a failure, but never fails an example alone."""
        if self.decision is None or not self.tokens.any():
            return False
        if not self.wrong:
            return True
        theirs, ours = (Counter(map(frozenset, r[self.tokens].tolist())) for r in (self.experts, self.decision.rows))
        # Equal counts mean the same routes in an unknown order. If tokens were really mixed up, the outputs show it.
        return theirs != ours and (self.certain or (failing and (self.exact or self.right > len(self.wrong))))

    def tokens_per_expert(self) -> list[int]:
        chosen = self.experts[self.tokens]
        return torch.bincount(chosen[chosen >= 0], minlength=self.decision.options if self.decision else 0).tolist()

    def excused(self) -> list[Difference]:
        """The near-ties at which the reference followed the candidate."""
        if (decision := self.decision) is None:
            return []
        followed = (~among(decision.own, decision.rows).all(1) & self.tokens).nonzero()[:, 0].tolist()
        return list(filter(None, (decision.difference(self.experts, row) for row in followed if row not in self.wrong)))

    def comparison(self, check: str) -> Comparison:
        result = Comparison.of(check, Key("other", self.name), self.ranks)
        if self.decision is not None and self.wrong:
            row = self.wrong[0]
            first = self.decision.difference(self.experts, row)
            margin = first and f", against a margin of {first.margin:.3g} where noise explains {first.allowed:.3g}"
            result.problem = "route"
            result.detail = (
                f"{len(self.wrong)} of {int(self.tokens.sum())} tokens go to other experts. Token {row} goes to "
                f"{sorted(self.experts[row].tolist())}, expected {sorted(self.decision.rows[row].tolist())}"
                f"{margin or ''}."
            )
        return result


def sift(routings: Sequence[Routing], failing: bool) -> tuple[list[Routing], list[Gap]]:
    """The routings to judge, and the others as gaps. `failing` says that some other comparison has failed."""
    judged = [routing for routing in routings if routing.stands(failing)]
    for routing in judged:
        # The routing now reports on these ops and leaves out the padding, so they need no dispute of their own.
        for choice in routing.decision.choices if routing.decision else ():
            choice.dispute = None
    why = (
        "in some examples they could not be paired, token for token, with a topk, argmax, max or sort of the "
        "reference (if that is no router, name the real ones with routers=)"
    )
    others = [routing for routing in routings if not any(routing is one for one in judged)]
    return judged, [Gap.unavailable(f"the routes of {routing.name}", why) for routing in others]


def match_routes(observations: Sequence[Observation], expected: Expectations, inputs: Inputs) -> list[list[Routing]]:
    """List the ways to pair router calls with the reference's decisions. The one that most tokens fit comes first."""
    matcher, found = _Matcher(observations, expected, inputs), []
    for layers in layerings([observation.routes for observation in observations]):
        routings = matcher.match(layers)
        if all(routing.exact and not routing.wrong for routing in routings):
            return [routings]
        found.append(routings)
    return sorted(found, key=_merit, reverse=True)


def proposed(routings: Sequence[Routing]) -> list[torch.Tensor]:
    """Each router call's routes in the reference's order of tokens, as the first rank has them."""
    first = {routing.step: routing.experts for routing in reversed(routings) if routing.decision}
    return list(reversed(first.values()))


def _explains(routings: Sequence[Routing]) -> bool:
    return all(routing.right and not routing.wrong for routing in routings)


def _merit(routings: Sequence[Routing]) -> tuple[int, int, int]:
    right = sum(r.right for r in routings if r.exact or r.right > len(r.wrong))
    return right, _explains(routings), sum(routing.exact for routing in routings)


class _Matcher:
    def __init__(self, observations: Sequence[Observation], expected: Expectations, inputs: Inputs) -> None:
        self._ranks = [tuple(observation.ranks) for observation in observations]
        self._made, self._masks = expected.choices.made, expected.padding_masks
        shapes = (tuple(tensor.shape[:2]) for tensor in inputs.tensors().values() if tensor.ndim > 1)
        self._grids = list(dict.fromkeys(shapes))
        self._decisions = functools.cache(lambda width: list(decisions(self._made, width)))

    def match(self, layers: Sequence[Layer]) -> list[Routing]:
        paired: dict[int, list[Routing]] = {}
        used: list[Choice] = []

        def is_free(routings: list[Routing]) -> bool:
            assert routings[0].decision is not None
            return not any(choice is other for choice in routings[0].decision.choices for other in used)

        def take(routings: list[Routing]) -> None:
            assert routings[0].decision is not None
            paired[routings[0].step] = routings
            used.extend(routings[0].decision.choices)

        doubtful: list[list[Routing]] = []
        for call, layer in enumerate(layers):
            for routings in filter(is_free, self._pairings(call, layer)):
                if all(routing.exact and not routing.wrong for routing in routings):
                    take(routings)
                    break
                doubtful.append(routings)
        doubtful = [routings for routings in doubtful if routings[0].step not in paired]
        for routings in sorted(doubtful, key=_merit, reverse=True):
            if routings[0].step not in paired and is_free(routings):
                take(routings)
        # A router may well repeat an op, as with max for the weight and argmax for the expert.
        used += [c for c in self._made if doubtful and any(torch.equal(c.rows, other.rows) for other in used)]
        settled = len(paired) == len(layers) and not any(r[0].exact and is_free(r) for r in doubtful)
        for call, routings in paired.items():
            rivals = (r for r in doubtful if (r[0].step, r[0].decision) == (call, routings[0].decision))
            rivalled = any(_explains(rival) for rival in rivals)
            for routing in routings:
                routing.certain = routing.exact and settled and not rivalled
        nothing = torch.empty(0, dtype=torch.bool)
        return [r for call in range(len(layers)) for r in paired.get(call, [Routing(call, (), nothing, nothing, None)])]

    def _pairings(self, call: int, layer: Layer) -> Iterator[list[Routing]]:
        """Read the last axis of a record as a token's experts. If no decision fits that, read one expert per token."""
        records = [record for chunks in layer for record in chunks]
        widths, fitted = {record.shape[-1] if record.ndim > 1 else 1 for record in records}, False
        if len(widths) == 1 and 0 not in widths:
            for routings in self._of_width(call, layer, min(widths), exact=True):
                fitted = True
                yield routings
        if not fitted and widths != {1}:
            batched = all(r.ndim == 2 and any(len(r) in grid for grid in self._grids) for r in records)
            yield from self._of_width(call, layer, 1, exact=batched)

    def _of_width(self, call: int, layer: Layer, width: int, exact: bool) -> Iterator[list[Routing]]:
        chunks = [[r.long() if r.shape[1:][-1:] == (width,) else r.long()[..., None] for r in own] for own in layer]
        # Either each rank routes all the tokens, or each routes its own shard of them, in the order of the ranks.
        holdings = [[(ranks, own) for ranks, own in zip(self._ranks, chunks, strict=True) if own]]
        if len({tuple(chunk.shape for chunk in own) for _, own in holdings[0]}) > 1:
            holdings.clear()
        if len(chunks) > 1:
            holdings.append([(sum(self._ranks, ()), [chunk for own in chunks for chunk in own])])
        for decision in self._decisions(width):
            tokens = Tokens(len(decision.rows), self._grids, self._masks)
            for holding in holdings:
                for readings in zip(*(tokens.readings(own) for _, own in holding), strict=True):
                    routings = []
                    for (ranks, _), (experts, whole) in zip(holding, readings, strict=True):
                        # Padding is often sent to an expert that does not exist.
                        experts = experts.where(tokens.real[:, None] | (experts < decision.options), -1)
                        routed = tokens.real & (experts >= 0).any(1)
                        fits = exact and whole and decision.exact
                        routings.append(Routing(call, ranks, experts, routed, decision, fits))
                    yield routings
