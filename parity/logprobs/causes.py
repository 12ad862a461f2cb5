"""Names the usual cause of a gap, if one accounts for it. Each guess predicts the log-probabilities anew."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from parity.common import margins
from parity.common.dtypes import name_of, rounding_unit
from parity.logprobs.gaps import Gaps, gaps_of
from parity.logprobs.rollouts import Rollout
from parity.logprobs.runs import Runs
from parity.logprobs.tally import Sums, Tally, added_at, terms_of
from parity.results.parts import Finding
from parity.results.text import listing
from parity.suite.budgets import Noise

_MOST_TOKENS, _MOST_OF_ONE, _LIKELIEST = 256, 96, 1024
# A guess must leave at most this share of the misfit that rounding does not account for.
_LEFT_OVER, _MISFIT_CLIP = 0.25, 9.0
_TOP_K = (0, *range(1, 11), *range(15, 101, 5), 16, 32, 64, 128, 150, 200, 250, 256, 300, 500, 1000)
_PENALTIES = (1.01, 1.02, 1.03, 1.05, 1.08, 1.1, 1.15, 1.18, 1.2, 1.25, 1.3, 1.5)
_TOP_P = (1.0, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.97, 0.98, 0.99)
_MIN_P = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2)
_TEMPERATURES = (1.0, 0.6, 0.7, 0.8, 0.9)
_ROUNDED_FREQUENCIES = "rotary frequencies were rounded by a call of .to(dtype). Load it with dtype= instead."


class _Guess(NamedTuple):
    finding: Finding
    logprobs: torch.Tensor
    noise: torch.Tensor | float = 1.0
    """How many times as much as the declared one this sampler would round."""


def causes(tally: Tally, runs: Runs, bos: int | None) -> list[Finding]:
    """`bos` is the token that the model's tokenizer puts first, if there is one."""
    wrong = [gaps for usage, gaps in tally.worst_rollouts if usage > 1]
    findings = []
    if wrong and 4 * tally.wrong_rollouts <= tally.rollouts:
        more = " and others" if tally.wrong_rollouts > len(wrong) else ""
        names = listing([gaps.rollout.name for gaps in wrong], len(wrong) if more else 8)
        text = f"Of the {tally.rollouts:,} rollouts, these fail on their own: {names}{more}."
        findings.append(Finding("rollouts", text))
    if not wrong and [test for test, usage in tally.usages().items() if usage > 1] == ["the worst token"]:
        return [Finding("tokens", "Single tokens are far off, and all the others are within rounding.")]
    worst = wrong if findings else [gaps for _, gaps in tally.worst_rollouts]
    sample = _Sample(worst, runs)
    cause = (
        sample.best_of(sample.other_readings())
        or sample.best_of(sample.truncations())
        or sample.best_of(sample.penalties())
        or sample.best_of(sample.rounded_frequencies())
        or _later_positions(worst)
        or _slight_temperature(tally, worst[0].rollout.temperature)
        or sample.best_of(sample.other_first_tokens(bos))
        or _coarser_dtype(sample.rollouts, runs)
    )
    text = (
        "No setting of the sampler accounts for the gap, so it computes with other weights or other code. Look for "
        "weights that are stale or were not all loaded, a missing adapter, or quantization that was not declared. "
        "Also see that the rollouts have just the prompts which it saw."
    )
    if (cause is None or cause.kind == "position") and any(table.element_size() == 2 for table in _frequencies(runs)):
        findings.append(Finding("dtype", f"The fault may be the reference's, whose {_ROUNDED_FREQUENCIES}"))
    return [cause or Finding("weights", text), *findings]


class _Sample:
    """Some tokens of the worst rollouts, with their true logits."""

    def __init__(self, worst: Sequence[Gaps], runs: Runs) -> None:
        counts = itertools.accumulate((min(len(gaps.truth), _MOST_OF_ONE) for gaps in worst), initial=0)
        self._parts = [gaps.ends(_MOST_OF_ONE) for gaps, before in zip(worst, counts) if before < _MOST_TOKENS]  # noqa: B905
        self._runs, self.rollouts = runs, [gaps.rollout for gaps in self._parts]
        self._tokens = torch.cat([r.ids[r.positions] for r in self.rollouts])[:, None]
        self._reported = torch.cat([r.logprobs for r in self.rollouts])
        self._declared = torch.cat([torch.full_like(r.logprobs, r.temperature) for r in self.rollouts])
        self._logits = self._logits_of(self.rollouts)

    def _logits_of(self, rollouts: Sequence[Rollout]) -> torch.Tensor:
        return torch.cat([piece.cpu() for one in rollouts for piece in self._runs.logits([one])]).clamp_(min=-1e4)

    def _every(self, logits: torch.Tensor, temperature: torch.Tensor | None = None) -> torch.Tensor:
        return (logits / (self._declared if temperature is None else temperature)[:, None].to(logits)).log_softmax(1)

    def _own(self, every: torch.Tensor) -> torch.Tensor:
        return every.gather(1, self._tokens)[:, 0].double()

    def _misfit(self, errors: torch.Tensor) -> float:
        parts = errors.split([len(gaps.truth) for gaps in self._parts])
        sizes = torch.cat([gaps.in_spreads(own) for gaps, own in zip(self._parts, parts, strict=True)])
        return float(sizes.square().clamp(max=_MISFIT_CLIP).mean())

    def best_of(self, guesses: Iterator[_Guess]) -> Finding | None:
        """Of guesses that fit about as well, the earliest is the simplest."""
        truth, rounding = (torch.cat([getattr(gaps, name) for gaps in self._parts]) for name in ("truth", "rounding"))
        own, now = self._misfit(rounding), self._misfit(self._reported - truth)
        fits = [(self._misfit((self._reported - guess.logprobs) / guess.noise), guess.finding) for guess in guesses]
        least = min((misfit for misfit, _ in fits), default=now)
        if least - own > _LEFT_OVER * (now - own) or (now - least) * len(truth) < _MISFIT_CLIP / 2:
            return None
        return next(finding for misfit, finding in fits if misfit <= 1.02 * least)

    def other_readings(self) -> Iterator[_Guess]:
        every = self._every(self._logits)
        truth, fitted = self._own(every), self._fitted_temperature()
        if len({r.temperature for r in self.rollouts}) > 1:
            yield self._at(torch.ones_like(fitted))
        if (fitted > 0.1 * self._declared).all():  # Any lower, and it is only a way to say top-k 1.
            yield self._at(fitted)
        for step, neighbour in ((1, "before"), (-1, "after")):
            # The token at one end of each rollout has no such neighbour here, and is taken to fit.
            inner = torch.cat([r.positions - r.positions.roll(step) == step for r in self.rollouts])
            opening = "The log-probabilities are shifted by one: each"
            text = f"{opening} is that of the token {neighbour} its own. Align them with the token ids."
            yield _Guess(Finding("shift", text), truth.roll(step).where(inner, self._reported))
            text = f"{opening} token was looked up in the logits for the token {neighbour} it. "
            text += "Pair logits[t] with ids[t + 1]."
            yield _Guess(Finding("shift", text), self._own(every.roll(step, 0)).where(inner, self._reported))
        others = {"logits": self._own(self._logits), "probabilities": truth.exp(), "negated log-probabilities": -truth}
        others |= {f"log-probabilities to base {base}": truth / math.log(base) for base in (2, 10)}
        for name, values in others.items():
            yield _Guess(
                Finding("units", f"The numbers are the model's {name}. Give log-probabilities, in nats."), values
            )

    def _at(self, temperatures: torch.Tensor) -> _Guess:
        noise = (self._declared / temperatures).clamp(min=1)
        return _Guess(
            _temperature(float(temperatures[0]), float(self._declared[0])),
            self._own(self._every(self._logits, temperatures)),
            noise,
        )

    def _fitted_temperature(self) -> torch.Tensor:
        """By least squares, in Gauss-Newton steps, as a factor on the declared ones."""
        temperatures = self._declared
        for _ in range(10):
            every = self._every(self._logits, temperatures)
            truth = self._own(every)
            lever = truth - (every.exp() * every).sum(1)
            step = float((lever * (self._reported - truth)).nan_to_num(0, 0, 0).sum() / (lever.square().sum() + 1e-30))
            temperatures = temperatures / min(max(1 + step, 0.5), 2)
            if abs(step) < 1e-6:
                break
        return temperatures

    def truncations(self) -> Iterator[_Guess]:
        """Samplers apply top-k, top-p and min-p in that order, and then make what is left add up to one."""
        declared = float(self._declared[0])
        for other in (None, *(one for one in _TEMPERATURES if one != declared)):
            every = self._every(self._logits, None if other is None else torch.full_like(self._declared, other))
            truth, chances = self._own(every), every.topk(min(_LIKELIEST, every.shape[1])).values.double().exp()
            totals = chances.cumsum(1)
            for min_p, top_p, top_k in _truncations(totals.shape[1]):
                mass = totals[:, top_k - 1] if top_k else torch.ones_like(truth)
                if top_p < 1:
                    last = torch.searchsorted(totals, (top_p * mass)[:, None]).clamp(max=totals.shape[1] - 1)
                    mass = totals.gather(1, last)[:, 0].maximum(top_p * mass)
                if min_p:
                    mass = mass.minimum(chances.where(chances >= min_p * chances[:, :1], 0).sum(1))
                settings = {"top-k": top_k, "top-p": top_p % 1, "min-p": min_p, "the temperature": other}
                used = " and ".join(f"{name} {value:g}" for name, value in settings.items() if value)
                text = (
                    f"The log-probabilities are those after {used}, where the likeliest tokens share all the "
                    "probability. Turn that off, or have the sampler report them from before it."
                )
                yield _Guess(Finding("truncation", text), truth - mass.log())

    def penalties(self) -> Iterator[_Guess]:
        is_seen = torch.zeros_like(self._logits, dtype=torch.bool)
        for row, before in enumerate(r.ids[:at] for r in self.rollouts for at in r.positions.tolist()):
            is_seen[row, before] = True
        for penalty in _PENALTIES:
            lowered = (self._logits / penalty).minimum(self._logits * penalty).where(is_seen, self._logits)
            text = f"The log-probabilities are those after a repetition penalty of about {penalty}. Turn that off."
            yield _Guess(Finding("penalty", text), self._own(self._every(lowered)))

    def rounded_frequencies(self) -> Iterator[_Guess]:
        if self._runs.dtype.itemsize == 2 and (tables := _frequencies(self._runs)):
            with contextlib.ExitStack() as undo:
                for table in tables:
                    undo.callback(setattr, table, "data", table.data)
                    table.data = table.to(self._runs.dtype).to(table)
                logits = self._logits_of(self.rollouts)
            text = f"The gap grows with the position, as the sampler's {_ROUNDED_FREQUENCIES}"
            yield _Guess(Finding("position", text), self._own(self._every(logits)))

    def other_first_tokens(self, bos: int | None) -> Iterator[_Guess]:
        starts: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
            "lost the first token of each prompt": lambda ids: ids[1:],
            "doubled the first token of each prompt": lambda ids: torch.cat([ids[:1], ids]),
        }
        if bos is not None and any(r.ids[0] != bos for r in self.rollouts):
            starts[f"saw a first token, {bos}, that the prompts have lost"] = lambda ids: torch.cat(
                [torch.tensor([bos]), ids]
            )
        for what, start in starts.items():
            changed = [replace(r, ids=start(r.ids)) for r in self.rollouts]
            moved = len(changed[0].ids) - len(self.rollouts[0].ids)
            changed = [replace(r, positions=(r.positions + moved).clamp(min=1)) for r in changed]
            text = f"The sampler {what}. Look at which side adds the token that begins a sequence (BOS)."
            if max(int(r.positions[-1]) for r in changed) <= self._runs.most_positions:
                yield _Guess(Finding("first_token", text), self._own(self._every(self._logits_of(changed))))


def _frequencies(runs: Runs) -> list[torch.Tensor]:
    return [table for name, table in runs.model.named_buffers() if name.endswith("inv_freq")]


def _temperature(found: float, declared: float) -> Finding:
    fix = "Give the temperature that the sampler divided its logits by."
    if abs(found - 1) < min(0.02, abs(declared - 1) / 4):
        found = 1.0
        fix = "Many servers report them from before the temperature. Have them reported from after it, or give 1."
    text = f"The log-probabilities are those at the temperature {found:#.3g}, and not at {declared:.3g}. {fix}"
    return Finding("temperature", text)


def _slight_temperature(tally: Tally, declared: float) -> Finding | None:
    """One that takes all the tokens to show."""
    whole = tally.whole
    is_all = whole.squares - whole.leaning * whole.slope <= margins.OVER_IN_ALL * whole.own_squares
    return _temperature(declared / (1 + whole.slope), declared) if is_all and tally.usages()["the slope"] > 1 else None


def _truncations(most: int) -> list[tuple[float, float, int]]:
    """Those with the fewest settings come first."""
    found = [(m, p, k) for m, p, k in itertools.product(_MIN_P, _TOP_P, _TOP_K) if k <= most]
    found = [(m, p, k) for m, p, k in found if not m or (k in (0, 20, 40, 50) and p in (1, 0.9, 0.95))]
    return sorted(found, key=lambda one: bool(one[0]) + (one[1] < 1) + bool(one[2]))[1:]


def _later_positions(worst: Sequence[Gaps]) -> Finding | None:
    """The likeliest place for the errors to change their size, counted in the sequence or among its judged tokens."""
    found = []
    for is_absolute in (True, False):
        table = torch.zeros(len(Sums._fields), 0, dtype=torch.double)
        for gaps in worst:
            places = gaps.rollout.positions if is_absolute else torch.arange(len(gaps.truth))
            table = added_at(table, places, terms_of(gaps))
        before = Sums(*table.cumsum(1))
        after = Sums(*(table.sum(1, keepdim=True) - table.cumsum(1)))
        early, late = ((side.squares / side.tokens.clamp(min=1)).clamp(min=0.25) for side in (before, after))
        costs = before.tokens * early.log() + after.tokens * late.log()
        at = int(costs.where(before.tokens > 0, torch.inf).argmin())
        is_sound_before = before.tokens[at] >= 8 and early[at] <= margins.OVER_IN_A_PART**2
        # A few tokens may have small errors by chance. This is Chernoff's bound on how rare that is.
        share = early[at] / late[at]
        is_step = share < 1 / 3 and before.tokens[at] * (share - 1 - share.log()) / 2 > margins.RARITY
        if is_sound_before and is_step and after.usage(margins.OVER_IN_A_PART)[at] > 1:
            place = f"position {at + 1}" + (" of the sequence" if is_absolute else " of the response")
            found.append((float(costs[at]) - 8 * is_absolute, place, float(late[at] / early[at]) ** 0.5))
    if not found:
        return None
    _, place, factor = min(found)
    return Finding(
        "position",
        f"The gap is within rounding at first, and at least {factor:.0f} times as wide from {place} on. Look at the "
        "cache, a sliding window and the rotary settings, whose frequencies must stay in float32.",
    )


def _coarser_dtype(rollouts: Sequence[Rollout], runs: Runs) -> Finding | None:
    for dtype in (torch.float16, torch.bfloat16):
        if rounding_unit(dtype) > rounding_unit(runs.dtype):
            sums = Sums(*sum(terms_of(gaps).sum(1) for gaps in gaps_of(rollouts, Runs(runs.model, dtype, Noise()))))  # type: ignore[misc]
            if sums.usage(margins.OVER_IN_ALL) <= 1 and sums.squares >= 0.02 * sums.own_squares:
                name = name_of(dtype)
                return Finding(
                    "precision",
                    f"Precision alone can account for the gap, since rounding to {name} makes one as wide. If the "
                    f"sampler runs in that, say so with --dtype {name} or dtype=.",
                )
    return None
