"""From rollouts to the verdict on them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from parity.common import margins
from parity.common.errors import InvalidArgument
from parity.logprobs.causes import causes
from parity.logprobs.figures import Figures
from parity.logprobs.gaps import gaps_of
from parity.logprobs.rollouts import Rollout
from parity.logprobs.runs import Runs
from parity.logprobs.tally import Tally
from parity.results.parts import Failure, Finding, LogprobGaps
from parity.results.result import Result
from parity.results.text import listing, percent


def judge_rollouts(
    result: Result,
    rollouts: Iterable[Rollout],
    runs: Runs,
    tokenizer: Any,
    max_floor: float | None,
    on_rollout: Callable[[int], None],
) -> None:
    """Fill in `result`. Without a `tokenizer`, tokens are shown as their ids."""
    tally, figures = Tally(runs.dtype), Figures()
    for gaps in gaps_of(rollouts, runs):
        tally.add(gaps)
        figures.add(gaps)
        on_rollout(tally.rollouts)
    if not tally.rollouts:
        raise InvalidArgument("No rollout has a token with a log-probability, so there is nothing to judge.")

    def decode(ids: list[int]) -> str:
        return (tokenizer is not None and tokenizer.decode(ids)) or "".join(f"<{one}>" for one in ids)

    found = result.logprobs = figures.summed(tally.rollouts, tally.worst_tokens, decode)
    usages = tally.usages()
    result.checks, result.examples, result.budget_used = ["logprobs"], tally.rollouts, max(usages.values())
    gap = (
        f"The mean gap over {found.tokens:,} tokens is {found.mean_gap:.2g} nats, where rounding to {result.dtype} "
        f"{'with quantization ' if runs.noise else ''}gives {found.rounding_gap:.2g}."
    )
    result.notes += _in_the_fields_units(found)
    if over := [f"{test} ({usage:.3g} times)" for test, usage in usages.items() if usage > 1]:
        bos = getattr(getattr(runs.model, "config", tokenizer), "bos_token_id", None)
        result.status, result.reason = "failed", f"{gap} Beyond the budget: {listing(over, 5)}."
        result.failure = Failure(findings=[*causes(tally, runs, bos), _worst_token(found)])
    else:
        result.status = "passed"
        result.notes[:0] = [f"{gap} Precision alone accounts for it."]
        _state_floors(result, tally, figures, max_floor)


def _in_the_fields_units(found: LogprobGaps) -> list[str]:
    tail = ", ".join(f"{percent(share)} beyond {factor}" for factor, share in found.ratio_tail.items())
    return [
        f"KL(sampler || model) per token is {found.k3:.2g} by the estimator k3, and {found.k1:.2g} by k1.",
        f"The importance ratio runs from {found.lowest_ratio:.4g} to {found.highest_ratio:.4g}. As a factor either way "
        f"it is {found.mean_factor:.4g} on average, with {tail}.",
    ]


def _worst_token(found: LogprobGaps) -> Finding:
    worst = found.worst[0]
    return Finding(
        "worst_token",
        f"The worst token is {worst.text!r}, at index {worst.position} of {worst.rollout}: the sampler gives "
        f"{worst.reported:.5g}, and the model {worst.truth:.5g}.",
    )


def _state_floors(result: Result, tally: Tally, figures: Figures, max_floor: float | None) -> None:
    whole, (lasting, by_chance) = tally.whole, tally.allowed_slope
    room = float(whole.limit(margins.OVER_IN_ALL) ** 2 - whole.own_squares / whole.tokens)
    nats = figures.noise * math.sqrt(room) + figures.slack
    # The slack is taken off each error, and so off the slope, in the same proportion as it stands to the noise.
    lasting += figures.slack / figures.noise * float(whole.tokens / whole.levers.clamp(min=1e-30)) ** 0.5
    factor = lasting + by_chance
    result.detection_floor, result.floor_at = min(math.expm1(min(nats, 1)), 1.0), "a token's probability"
    result.scale_floor = min(factor, 1.0)
    halving = "More tokens cannot halve that, since much of it is rounding that they all share."
    if (left := factor / 2 - lasting) > by_chance / 30:
        halving = f"About {float(f'{whole.tokens * (by_chance / left) ** 2:.2g}'):,.0f} tokens would halve that."
    result.notes.insert(
        1,
        f"Errors of {nats:.2g} nats in every token could have hidden, and so could a temperature that is "
        f"{percent(result.scale_floor)} off. {halving}",
    )
    result.unreached = [f"No token came after position {tally.by_position.shape[1] - 1}."]
    result.notes += result.unreached
    if max_floor is not None and result.detection_floor > max_floor:
        why = f"an error of {percent(result.detection_floor)} in {result.floor_at} could have gone unnoticed"
        why += f", and the most that was asked for is {percent(max_floor)}"
    elif max_floor is None and factor > margins.HALF_PRECISION_FLOOR:
        why = f"these tokens show little: logits that are {percent(result.scale_floor)} off could have gone unnoticed"
    else:
        return
    result.status, result.reason = (
        "inconclusive",
        f"No mismatch was found, but {why}. Give more rollouts, or raise --tokens.",
    )
