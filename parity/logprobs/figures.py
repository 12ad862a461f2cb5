"""The gaps of any number of rollouts in the units of reinforcement learning, for the message and the page."""

import math
from collections.abc import Callable, Sequence

import torch

from parity.logprobs.gaps import Gaps
from parity.logprobs.tally import Token, added_at
from parity.results.parts import LogprobGaps, PositionGap, WorstToken

_BINS_EACH_WAY, _MOST_SPANS = 20, 48
_TAIL = (1.05, 1.2, 2.0)
# A log-probability that is no number counts as this far off, in nats.
_FAR = 100.0


class Figures:
    def __init__(self) -> None:
        self._sums = torch.zeros(5 + len(_TAIL), dtype=torch.double)
        self._by_position = torch.zeros(3, 0, dtype=torch.double)
        self._counts = torch.zeros(2, 2 * _BINS_EACH_WAY + 1, dtype=torch.long)
        self._width = self._lowest = self._highest = self._sequence = 0.0

    def add(self, gaps: Gaps) -> None:
        log_ratio = -gaps.errors.nan_to_num(_FAR).clamp(-_FAR, _FAR)
        size = log_ratio.abs()
        terms = [
            -log_ratio,
            log_ratio.expm1() - log_ratio,
            size.exp(),
            1 / gaps.noise.maximum(gaps.noise.median()) ** 2,
            gaps.slack,
        ]
        self._sums += torch.stack([*terms, *(size > math.log(factor) for factor in _TAIL)]).sum(1)
        sizes = torch.stack([torch.ones_like(size), size, gaps.rounding.abs()])
        self._by_position = added_at(self._by_position, gaps.rollout.positions, sizes)
        self._lowest, self._highest = (
            min(self._lowest, float(log_ratio.min())),
            max(self._highest, float(log_ratio.max())),
        )
        self._sequence = max(self._sequence, abs(float(log_ratio.sum())))
        self._width = self._width or float(f"{(gaps.spread / 3 + gaps.slack / 8).median():.1g}")
        for counts, values in zip(self._counts, (log_ratio, -gaps.rounding), strict=True):
            bins = (values / self._width).round().clamp(-_BINS_EACH_WAY, _BINS_EACH_WAY).long() + _BINS_EACH_WAY
            counts += bins.bincount(minlength=len(counts))

    @property
    def _means(self) -> list[float]:
        return (self._sums / self._by_position[0].sum()).tolist()

    @property
    def noise(self) -> float:
        """An error of this size in every token is about as large as the noise."""
        return 1 / math.sqrt(self._means[3])

    @property
    def slack(self) -> float:
        return self._means[4]

    def summed(self, rollouts: int, worst: Sequence[Token], decode: Callable[[list[int]], str]) -> LogprobGaps:
        tokens, gap, rounding = self._by_position.sum(1).tolist()
        k1, k3, factor, _, _, *tail = self._means
        first = int(self._by_position[0].nonzero()[0])
        width = math.ceil((self._by_position.shape[1] - first) / _MOST_SPANS)
        spans = [
            PositionGap(first + n * width, first + n * width + part.shape[1] - 1, *(part[1:].sum(1) / count).tolist())
            for n, part in enumerate(self._by_position[:, first:].split(width, 1))
            if (count := part[0].sum())
        ]
        return LogprobGaps(
            tokens=int(tokens),
            rollouts=rollouts,
            mean_gap=gap / tokens,
            rounding_gap=rounding / tokens,
            k1=k1,
            k3=k3,
            mean_factor=factor,
            lowest_ratio=math.exp(self._lowest),
            highest_ratio=math.exp(self._highest),
            ratio_tail={f"{factor:g}": share for factor, share in zip(_TAIL, tail, strict=True)},
            sequence_gap=self._sequence,
            bin_width=self._width,
            counts=self._counts[0].tolist(),
            rounding_counts=self._counts[1].tolist(),
            by_position=spans,
            worst=[
                WorstToken(t.rollout, t.position, decode(t.ids[:-1]), decode(t.ids[-1:]), t.truth, t.reported)
                for t in worst
            ],
        )
