"""Patterns that an error can follow. One is reported only if it explains the whole error, on enough elements."""

import itertools
import math
from collections.abc import Sequence

import torch

from parity.reference.expected import Expected
from parity.reference.norms import as_real, size_of
from parity.results.parts import Finding
from parity.results.text import listing, ranks_text
from parity.trace.observation import Replica

# What a pattern leaves unexplained must be within the budget, and at most this share of the error.
_LEFT_OVER = 1 / 3
_FEWEST = 4
_OVER_OWN = 1.25


class Mismatch:
    """A replica of the candidate's tensor whose values are wrong. Findings say "it" for the tensor."""

    def __init__(self, replica: Replica, expected: Expected, others: Sequence[Replica], world_size: int) -> None:
        if isinstance(replica.value, float):
            replica = Replica(torch.tensor(replica.value, dtype=torch.float64), replica.ranks)
        self.replica, self.expected, self.others, self.world_size = replica, expected, others, world_size
        self.allowed = expected.allowed()
        self.gaps = expected.gaps(replica.value)
        self.truth = expected.gaps(torch.zeros_like(replica.value)).neg()
        self.actual = self.truth + self.gaps
        self.error = size_of(self.gaps)

    def pattern(self) -> Finding | None:
        tests = self._zeros, self._scaled, self._unsummed, self._offset, self._permuted, self._one_shard, self._confined
        return next(filter(None, (test() for test in (*tests, self._leaning))), None)

    def _leaning(self) -> Finding | None:
        """A factor under the noise is named if the rest of the error is no more than rounding gives."""
        expected, error = self.expected, self.expected.error_of(self.replica.value)
        excess = expected.excesses(error)
        if excess["truncation"]:
            return Finding("truncated", "rounded towards zero, by cutting bits off, and not to the nearest value")
        if error.slope is None or excess["slope"] <= 1:
            return None
        rounding = max([_OVER_OWN * expected.own.rms, *(sample.rms for sample in expected.samples)])
        left = size_of(self.gaps - error.slope.value * self.truth).rms
        text = f"the reference scaled by a constant, about {1 + error.slope.value:.3f}"
        return Finding("scaled", text) if left <= rounding else None

    def _explains(self, residual: torch.Tensor, slack: float = 1.0) -> bool:
        left = size_of(residual)
        return left / (self.allowed * slack) <= 1 and left.rms <= _LEFT_OVER * self.error.rms

    def _zeros(self) -> Finding | None:
        return None if as_real(self.replica.value).any() else Finding("zeros", "all zeros")

    def _scaled(self) -> Finding | None:
        if not self.truth.any():
            return None
        factor = float((self.actual * self.truth).sum() / self.truth.square().sum())
        for exact, words in ((self.world_size, "the world size"), (1 / self.world_size, "1 over the world size")):
            if self.world_size > 1 and self._explains(self.actual - exact * self.truth, max(exact, 1)):
                return Finding(
                    "scaled",
                    f"the reference scaled by {exact:.4g}, which is {words}: a sum or mean over ranks is applied once "
                    "too often or too seldom",
                )
        # A single element is always some multiple of the truth, so with few elements only an integer ratio counts.
        ratio = max(abs(factor), 1 / abs(factor)) if factor else 0.0
        whole = 2 <= round(ratio) <= 8 and abs(ratio - round(ratio)) < 1e-4
        varied = self.truth.count_nonzero() >= _FEWEST and not self._explains(self.gaps - self.gaps.mean())
        if (whole or varied) and self._explains(self.actual - factor * self.truth, max(abs(factor), 1)):
            digits = 4 if abs(factor - 1) >= 1e-3 else 9
            return Finding("scaled", f"the reference scaled by a constant, {factor:.{digits}g}")
        return None

    def _unsummed(self) -> Finding | None:
        parts = [as_real(replica.value).double() for replica in self.others if isinstance(replica.value, torch.Tensor)]
        if len(parts) > 1 and self._explains(self.expected.gaps(torch.stack(parts).sum(0))):
            return Finding(
                "partial",
                "only a partial sum on each rank: the ranks' values add up to the reference, so an all-reduce is "
                "missing",
            )
        return None

    def _offset(self) -> Finding | None:
        gaps = self.gaps
        if gaps.numel() >= _FEWEST and self._explains(gaps - gaps.mean()):
            return Finding("offset", f"off by a constant offset, {float(gaps.mean()):.4g}")
        rows = gaps.reshape(-1, gaps.shape[-1]) if gaps.ndim > 1 else gaps[:0].reshape(0, 1) if gaps.ndim else None
        if rows is not None and len(rows) >= _FEWEST and self._explains(rows - rows.mean(0)):
            # If the rows of the truth were all alike, any error would look like an offset.
            truth = self.truth.reshape(rows.shape)
            if size_of(truth - truth.mean(0)).rms > 0.3 * size_of(truth).rms:
                return Finding(
                    "offset", "off by the same offset in every row, as from a bias that is missing or added twice"
                )
        return None

    def _permuted(self) -> Finding | None:
        if self.truth.numel() < _FEWEST or self.error.rms < 0.05 * size_of(self.truth).rms:
            return None
        for first, second in itertools.combinations(range(self.truth.ndim), 2):
            swapped = self.truth.transpose(first, second)
            unswapped = self.truth.reshape(swapped.shape).transpose(first, second)
            if any(self._explains(self.actual - option.reshape(self.truth.shape)) for option in (swapped, unswapped)):
                return Finding("permuted", f"the reference with dims {first} and {second} transposed")
        residual = self.actual.flatten().sort().values - self.truth.flatten().sort().values
        # Two unrelated samples of one distribution also agree once sorted, to about 1/sqrt(n).
        by_chance = self.error.rms / math.sqrt(self.truth.numel())
        if self._explains(residual) and size_of(residual).rms < 0.3 * by_chance:
            return Finding("permuted", "the right values in the wrong order: a permutation of the reference")
        return None

    def _only(self, dim: int, wrong: torch.Tensor) -> bool:
        """Whether the slices that `wrong` marks along `dim` are plainly wrong, and all the others plainly right."""
        bad, good = (self.gaps.index_select(dim, mask.nonzero()[:, 0]) for mask in (wrong, ~wrong))
        truth = self.truth.index_select(dim, (~wrong).nonzero()[:, 0])
        if not bad.numel() or truth.count_nonzero() < _FEWEST:
            return False
        return size_of(good) / self.allowed <= 1 and size_of(bad).rms > 5 * max(size_of(good).rms, self.allowed.rms / 2)

    def _one_shard(self) -> Finding | None:
        for rank, shard in zip(self.replica.ranks, self.replica.shards, strict=False):
            if len(shard.positions) == 1 and shard.share is None:
                ((dim, positions),) = shard.positions.items()
                if self._only(dim, torch.isin(torch.arange(self.gaps.shape[dim]), positions)):
                    return Finding("confined", f"wrong only in the shard of {ranks_text([rank])}")
        return None

    def _confined(self) -> Finding | None:
        beyond = self.gaps.abs() > self.allowed.peak
        if not beyond.any() or not beyond.ndim:
            return None
        if beyond.sum() == 1 and beyond.numel() >= 4 * _FEWEST and self._explains(self.gaps * ~beyond):
            return Finding("confined", f"wrong only in the element {tuple(beyond.nonzero()[0].tolist())}")
        places = []
        for dim, size in enumerate(beyond.shape):
            wrong = beyond.movedim(dim, 0).reshape(size, -1).any(1)
            # The first row of a causal model is right under many faults, which says nothing about the others.
            telling = 4 * int((~wrong).sum()) >= size and wrong.tolist() != [False] + [True] * (size - 1)
            if telling and self._only(dim, wrong):
                places.append(f"{listing(_runs(wrong.nonzero()[:, 0].tolist()), 6)} of the {size} along dim {dim}")
        return Finding("confined", f"wrong only at index {' and at '.join(places)}") if places else None


def _runs(indices: list[int]) -> list[str]:
    runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
