"""Judges the gaps of any number of rollouts, and keeps only sums, the worst rollouts and the worst tokens."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.logprobs.gaps import Gaps

_KEPT_ROLLOUTS, _KEPT_TOKENS, _CONTEXT = 16, 10, 12
_REMEMBERED, _PRIME = 2**20, 2**31 - 1


class Sums(NamedTuple):
    """Over some tokens, or for each of several groups of them. Errors and levers are in units of the noise."""

    tokens: torch.Tensor
    squares: torch.Tensor
    own_squares: torch.Tensor
    """Those of the reference's rounded run."""
    leaning: torch.Tensor
    own_leaning: torch.Tensor
    levers: torch.Tensor

    def usage(self, over: float) -> torch.Tensor:
        """The share of the budget that the errors' RMS takes."""
        return (self.squares / self.tokens.clamp(min=1)).sqrt() / self.limit(over)

    def limit(self, over: float) -> torch.Tensor:
        """This is Laurent and Massart's bound on a mean of squared normal values."""
        chance = margins.RARITY / self.tokens.clamp(min=1)
        return over * self.scale * (1 + 2 * chance.sqrt() + 2 * chance).sqrt()

    @property
    def scale(self) -> torch.Tensor:
        return (self.own_squares / self.tokens.clamp(min=1)).sqrt().clamp(min=1)

    @property
    def slope(self) -> float:
        """The share by which the logits seem to be scaled."""
        return float(self.leaning / self.levers.clamp(min=1e-30))

    def allowed_slope(self, shared: float) -> tuple[float, float]:
        """What rounding can give however many tokens there are, and what chance adds to that with these."""
        error = float(self.scale / self.levers.clamp(min=1e-30).sqrt())
        own = abs(float(self.own_leaning)) * error**2 / float(self.scale) ** 2
        return shared * error * math.sqrt(self.tokens), margins.TOKEN_SLOPE_SIGMAS * error + own


def terms_of(gaps: Gaps) -> torch.Tensor:
    """The fields of `Sums`, with one column for each token. No single token counts for much."""
    errors, own = (gaps.in_sigmas(e).clamp(-margins.CLIPPED, margins.CLIPPED) for e in (gaps.errors, gaps.rounding))
    lever = gaps.lever / gaps.noise
    return torch.stack([torch.ones_like(own), errors**2, own**2, errors * lever, own * lever, lever**2])


@dataclass(frozen=True)
class Token:
    rollout: str
    position: int
    ids: list[int]
    """The token comes last, after a few of those before it."""
    reported: float
    truth: float
    size: float
    """Its error, in units of what rounding does to a logit there."""


class Tally:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.rollouts = self.wrong_rollouts = 0
        self.worst_rollouts: list[tuple[float, Gaps]] = []
        """Each with the share of its budget that it used."""
        self.worst_tokens: list[Token] = []
        self.by_position = torch.zeros(len(Sums._fields), 0, dtype=torch.double)
        self.temperature_rounding = self._own_worst = 0.0
        self._seen = torch.zeros(_REMEMBERED, dtype=torch.long)

    def add(self, gaps: Gaps) -> None:
        rollout, terms = gaps.rollout, terms_of(gaps)
        # A sampler may keep its temperature in its own dtype.
        rounding = rounding_unit(self._dtype) * (math.frexp(rollout.temperature)[0] != 0.5)
        self.temperature_rounding = max(self.temperature_rounding, rounding)
        sums = Sums(*terms.sum(1))
        slope = abs(sums.slope) / (sum(sums.allowed_slope(margins.SHARED_IN_A_ROLLOUT)) + rounding)
        usage = max(float(sums.usage(margins.OVER_IN_A_PART)), slope)
        self.rollouts += 1
        self.wrong_rollouts += usage > 1
        self.worst_rollouts = heapq.nlargest(
            _KEPT_ROLLOUTS, [*self.worst_rollouts, (usage, gaps)], key=lambda pair: pair[0]
        )
        self.by_position = added_at(self.by_position, rollout.positions, terms * self._is_new(gaps))
        sizes = gaps.in_spreads(gaps.errors).abs()
        self._own_worst = max(self._own_worst, float(gaps.in_spreads(gaps.rounding).abs().max()))
        for n in sizes.topk(min(_KEPT_TOKENS, len(sizes))).indices.tolist():
            at = int(rollout.positions[n])
            values = (float(column[n]) for column in (rollout.logprobs, gaps.truth, sizes))
            self.worst_tokens.append(
                Token(rollout.name, at, rollout.ids[max(at - _CONTEXT, 0) : at + 1].tolist(), *values)
            )
        self.worst_tokens = heapq.nlargest(_KEPT_TOKENS, self.worst_tokens, key=lambda token: token.size)

    def _is_new(self, gaps: Gaps) -> torch.Tensor:
        """Rollouts of one prompt begin alike and then round alike, so such tokens count once towards the whole."""
        rollout, stream = gaps.rollout, torch.Generator().manual_seed(0)
        factors = torch.randint(_PRIME, rollout.ids.shape, generator=stream)
        marks = ((rollout.ids + 1) * factors % _PRIME).cumsum(0)[rollout.positions] + hash(rollout.temperature) % _PRIME
        is_new = self._seen[marks % _REMEMBERED] != marks
        self._seen[marks % _REMEMBERED] = marks
        return is_new

    @property
    def whole(self) -> Sums:
        return Sums(*self.by_position.sum(1))

    @property
    def allowed_slope(self) -> tuple[float, float]:
        lasting, by_chance = self.whole.allowed_slope(margins.SHARED_BY_ALL)
        return lasting + self.temperature_rounding, by_chance

    @property
    def allowed_size(self) -> float:
        """That of a single token's error."""
        return max(margins.ONE_TOKEN, margins.OVER_WORST_SAMPLE * self._own_worst)

    def usages(self) -> dict[str, float]:
        """The share of its budget that each test takes. Above 1 fails."""
        parts = torch.cat([self.by_position, self.by_position.flip(1).cumsum(1)], 1)
        return {
            "all tokens": float(self.whole.usage(margins.OVER_IN_ALL)),
            "the slope": abs(self.whole.slope) / sum(self.allowed_slope),
            "the worst rollout": self.worst_rollouts[0][0],
            "the worst positions": float(Sums(*parts).usage(margins.OVER_IN_A_PART).max()),
            "the worst token": self.worst_tokens[0].size / self.allowed_size,
        }


def added_at(table: torch.Tensor, positions: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """`table` has a column for each position, and grows as needed."""
    if (more := int(positions.max()) + 1 - table.shape[1]) > 0:
        table = torch.nn.functional.pad(table, (0, more))
    return table.index_add_(1, positions, terms)
