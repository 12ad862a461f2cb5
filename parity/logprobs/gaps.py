"""For each token of some rollouts: how far the sampler is from the truth, and how far rounding can take it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from parity.common import margins
from parity.common.dtypes import name_of, rounding_unit
from parity.common.errors import InvalidArgument
from parity.logprobs.rollouts import Rollout
from parity.logprobs.runs import Runs

_BATCH_TOKENS, _SORTED_TOGETHER, _ROWS_AT_A_TIME = 1024, 64, 16
_RIVALS = 32
_FLOAT32_UNIT = 2.0**-24


@dataclass(frozen=True)
class Gaps:
    """Each tensor has one value for each judged token of the `rollout`, in nats."""

    rollout: Rollout
    truth: torch.Tensor
    rounding: torch.Tensor
    """The error of the reference when that runs in the sampler's precision."""
    noise: torch.Tensor
    """The standard deviation of such errors."""
    spread: torch.Tensor
    """The same, but no less than that of one logit. The errors of a token that is all but certain have long tails."""
    slack: torch.Tensor
    """What a sum over the vocabulary may lose. This error leans, so it is allowed on top of the noise."""
    lever: torch.Tensor
    """How far the log-probability moves for each share by which the logits are scaled."""

    @property
    def errors(self) -> torch.Tensor:
        return self.rollout.logprobs - self.truth

    def in_sigmas(self, errors: torch.Tensor) -> torch.Tensor:
        return self._beyond_slack(errors) / self.noise

    def in_spreads(self, errors: torch.Tensor) -> torch.Tensor:
        return self._beyond_slack(errors) / self.spread

    def _beyond_slack(self, errors: torch.Tensor) -> torch.Tensor:
        """An error that is no number is a huge one."""
        errors = errors.nan_to_num(1e9).clamp(-1e9, 1e9)
        return errors - errors.clamp(-self.slack, self.slack)

    def ends(self, count: int) -> "Gaps":
        """With at most so many tokens, from its beginning and its end."""
        rollout, *columns = vars(self).values()
        places = torch.arange(len(self.truth))
        kept = (places < count // 2) | (places >= len(places) - count // 2)
        rollout = replace(rollout, positions=rollout.positions[kept], logprobs=rollout.logprobs[kept])
        return Gaps(rollout, *(column[kept] for column in columns))


def gaps_of(rollouts: Iterable[Rollout], runs: Runs) -> Iterator[Gaps]:
    for batch in _batches(rollouts):
        tokens = torch.cat([r.ids[r.positions] for r in batch])
        temperatures = torch.cat([torch.full_like(r.logprobs, r.temperature) for r in batch])
        columns, done = [], 0
        for logits in runs.all_logits(batch):
            # A few rows at a time stay in a CPU's cache.
            size = _ROWS_AT_A_TIME if logits[0].is_cpu else len(logits[0])
            for own in zip(*(one.split(size) for one in logits), strict=True):
                rows = slice(done, done := done + len(own[0]))
                columns.append(_measured(own, tokens[rows], temperatures[rows], runs.dtype).cpu().double())
        table = torch.cat(columns)
        if not table[:, 2:].isfinite().all():
            raise InvalidArgument(
                f"The model's own logits are not finite in {name_of(runs.dtype)}, so there is nothing to hold the "
                "sampler to. If the sampler runs in another dtype, name that."
            )
        # One run shows the scatter of a token's logits only roughly, so none is taken for far below the usual one.
        least = margins.LEAST_SCATTER * table[:, -1].median()
        for rollout, part in zip(batch, table.split([len(r.positions) for r in batch]), strict=True):
            truth, rounding, lever, slack, normalizer, of_logits, weight, tipped, scatter = part.T
            # Rotary angles are computed in float32, in whatever way, and grow with the position.
            scatter = (
                scatter.clamp(min=least).maximum(margins.TIPPING * tipped)
                + (margins.ANGLE_UNITS * _FLOAT32_UNIT * rollout.positions) ** 2
            )
            variance = of_logits + weight * scatter + _of_storage(rollout.logprobs, truth, normalizer)
            yield Gaps(
                rollout,
                truth,
                rounding.nan_to_num(0.0),
                variance.sqrt(),
                (variance + scatter.maximum(tipped)).sqrt(),
                slack,
                lever,
            )


def _batches(rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    """Rollouts of about one length go together, so that little time is spent on padding."""
    rest = (rollout for rollout in rollouts if len(rollout.positions))
    while some := sorted(itertools.islice(rest, _SORTED_TOGETHER), key=lambda r: -int(r.positions[-1])):
        while some:
            longest = int(some[0].positions[-1])
            alike = sum(4 * int(r.positions[-1]) >= 3 * longest for r in some)
            count = min(max(_BATCH_TOKENS // longest, 1), max(alike, _BATCH_TOKENS // 8 // longest))
            yield some[:count]
            del some[:count]


def _measured(
    runs: Sequence[torch.Tensor], tokens: torch.Tensor, temperatures: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """One row of the columns that `gaps_of` unpacks for each row of logits.

    To first order, a log-probability errs by the sum of the logits' errors, weighted by 1 - p for its own token and by
    -p for the others. The rounded run shows how the errors of the likeliest logits scatter.
    """
    exact, rounded, _ = runs
    tokens, temperatures = tokens.to(exact.device)[:, None], temperatures.to(exact)[:, None]
    if int(tokens.max()) >= exact.shape[1]:
        raise InvalidArgument(f"The token id {int(tokens.max())} is beyond the model's {exact.shape[1]:,} tokens.")
    every = (exact / temperatures).log_softmax(1).clamp_(min=-1e4)
    truth, chances = every.gather(1, tokens), every.exp()
    rounding = (rounded.to(exact) / temperatures).log_softmax(1).gather(1, tokens) - truth
    lever = truth - (chances * every).sum(1, keepdim=True)
    likeliest = chances.topk(min(_RIVALS, exact.shape[1]), 1)
    # A sum that goes from the largest term down loses those below its own last digit.
    lost = chances.where(chances < _FLOAT32_UNIT, 0).sum(1, keepdim=True)
    slack = lost + _FLOAT32_UNIT * exact.shape[1] ** 0.5
    rivals = torch.cat([tokens, likeliest.indices], 1)
    weights = torch.cat([1 - truth.exp(), likeliest.values.where(likeliest.indices != tokens, 0)], 1).square()
    logits = exact.gather(1, rivals)
    errors = [
        ((run.gather(1, rivals) - logits) / temperatures).where(logits > -margins.FILL_SIZE, 0) for run in runs[1:]
    ]
    scatter, tipped = (one.var(1, keepdim=True) for one in errors)
    scatter *= 1 if dtype.itemsize == 2 else margins.OTHER_ORDER**2
    of_logits = (weights * _variance_of_rounding(logits, dtype)).sum(1, keepdim=True) / temperatures**2
    normalizer = (logits[:, :1] / temperatures).clamp(min=-1e4) - truth
    return torch.cat([truth, rounding, lever, slack, normalizer, of_logits, weights.sum(1, True), tipped, scatter], 1)


def _variance_of_rounding(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    step = 2 * rounding_unit(dtype) * values.abs().clamp(1e-30, margins.FILL_SIZE).log2().floor().exp2()
    return step.square() / 12


def _of_storage(reported: torch.Tensor, truth: torch.Tensor, normalizer: torch.Tensor) -> torch.Tensor:
    """The variance that comes after the logits. The digits of the `reported` values show how much that can be."""
    dtypes = torch.bfloat16, torch.float16
    kept = next((one for one in dtypes if torch.equal(reported.to(one).double(), reported)), torch.float32)
    variance = _variance_of_rounding(truth, kept) + rounding_unit(kept) ** 2
    # A logit less its row's logsumexp errs at the size of those. A logit that dwarfs the others gives exactly zero.
    of_difference = _variance_of_rounding(normalizer, kept)
    variance += of_difference if kept == torch.float32 else of_difference.minimum(truth.square())
    digits = [n for n in range(3, 8) if torch.allclose(reported.round(decimals=n), reported, rtol=0, atol=1e-13)]
    return variance + (100.0 ** -digits[0] / 12 if digits else 0.0)
