"""Clipping, gradient scalers and slow averages hide faults from a few steps. Further runs bring those out."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parity.checks.example import Matches, match_example
from parity.checks.runner import Runner
from parity.checks.training import UNBROKEN, end_of_comparable_steps
from parity.checks.training_settings import hyperparameters, schedules
from parity.common import margins
from parity.common.errors import RunError
from parity.common.keys import Key
from parity.matching.match import Found
from parity.matching.pair import Pair
from parity.matching.seen import Seen
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.trace.pins import NO_PINS
from parity.trace.training.steps import IDLE_STEP, Step
from parity.verdict.hyperparameters import differences
from parity.verdict.judge import judge

_OF_ONE_EXPERT = re.compile(r"experts?[._]\w*\d+\.")
# Each try lowers the loss scale by this factor. A larger step could go from overflow straight to underflow.
_BACKOFF, _MOST_TRIES = 2.0**-6, 10
# The damped gradients stay this far below the limit at which they were clipped.
_HEADROOM = 4
# Factors on the loss that take its gradients past any usual limit. The second is for those that overflow at the first.
_AMPLIFICATIONS = (2.0**14, 2.0**7)
_WAIVER = "say ignore=['grad(*)']"


def was_clipped(step: Step) -> bool:
    """Whether the gradients shrank on their way to the optimizer, and not just by a loss scale or a whole number."""
    kept = step.least_kept * (step.loss_scale or 1)
    if not 0 < kept < 0.999:
        return False
    return not step.shrinks_evenly or abs(round(1 / kept) * kept - 1) > 1e-5


def beyond_the_steps(matches: Matches) -> Found:
    """What a few steps that agree cannot show. Each part runs both sides again."""
    runner, seen, job = matches.runner.with_job(checks=UNBROKEN), matches.seen, matches.runner.job
    if job.checks != UNBROKEN and "training" in (job.case.checks or ()):
        return  # `resume` leaves this to `training`, where the case has both.
    found = [*_in_skipped_steps(runner, seen), *_behind_clipping(runner)]
    if end_of_comparable_steps(runner.expected, seen) > len(seen.steps):
        found += [*_beyond_clipping(runner), *_slow_averages(runner, matches.pairs)]
        found += [*hyperparameters(runner, seen), *schedules(runner, seen), *_without_a_gradient(runner, seen)]
    yield from (replace(item, check=job.checks[0]) if isinstance(item, Comparison) else item for item in found)


def _behind_clipping(runner: Runner) -> Found:
    """Gradients are linear in the loss, so a small enough factor on that lets them through as they are."""
    clipped = [step for step in runner.expected.steps.values() if step.stepped and was_clipped(step)]
    if not clipped:
        return
    damping = 2.0 ** math.floor(math.log2(min(s.least_kept * (s.loss_scale or 1) for s in clipped) / _HEADROOM))
    numbers = [step.number for step in clipped]
    try:
        pairs = _gradients(match_example(*_train(runner, max(numbers), damping=damping)), numbers)
        # A term that is added by hand, as for an auxiliary loss, is not damped along with the loss.
        is_linear = all(judge(pair).passed for pair in pairs) or _vanishes(runner, max(numbers))
    except RunError as error:
        why, remedy = f"training does not run on a damped loss ({error.reason})", f"Raise the limit, or {_WAIVER}."
        yield Gap.undecided("the gradients before clipping", why, remedy)
        return
    if is_linear:
        yield from (_described(pair, " before clipping") for pair in pairs)
    else:
        yield Gap.unavailable("the gradients before clipping", "a part of them does not come from the loss")


def _beyond_clipping(runner: Runner) -> Found:
    """A limit that none of the steps reaches shows in one step on a far larger loss."""
    if not runner.job.looks_beyond or any(map(was_clipped, runner.expected.steps.values())):
        return
    for factor in _AMPLIFICATIONS:
        with contextlib.suppress(RunError):
            again, seen = _train(runner, 1, damping=factor)
            if seen.steps[1].overflowed:
                continue
            pairs = _gradients(matches := match_example(again, seen), [1])
            clips = any(map(was_clipped, (matches.runner.expected.steps[1], *seen.steps[1].parts)))
            if clips and (all(judge(pair).passed for pair in pairs) or _vanishes(runner, 1)):
                yield from (_described(pair, f" for {factor:,.0f} times the loss") for pair in pairs)
            return


def _slow_averages(runner: Runner, pairs: Sequence[Pair]) -> Found:
    """An average may move by less than its rounding, as in a warm-up. From half its value it has far to go."""
    is_faint = any((judge(pair).allowed or 1.0) > margins.FAINT_AVERAGE for pair in pairs if pair.key.role == "average")
    if is_faint and runner.job.looks_beyond:
        pairs = match_example(*_train(runner, len(runner.job.later_inputs) + 1, displaces_averages=True)).pairs
        yield from (_described(pair, " from half its value") for pair in pairs if pair.key.role == "average")


def _without_a_gradient(runner: Runner, seen: Seen) -> Found:
    """torch's optimizers leave a weight alone in a step that gives it no gradient, and do not count that step."""
    job = runner.job
    trained = [key.path for key, grad in runner.expected.tensors("grad").items() if key.step == IDLE_STEP]
    if not (job.looks_beyond and "weights" in job.case.vary and len(trained) > 1):
        return
    experts = [name for name in trained if _OF_ONE_EXPERT.search(name)]
    ours, theirs = (side.steps[IDLE_STEP].settings for side in (runner.expected, seen))
    if not experts and any(differences(ours[name], theirs.get(name, {}), IDLE_STEP) for name in ours):
        return  # The loop does part of the optimizer's work, and may count on a model that trains every weight.
    idle = tuple(experts[-1:] or dict.fromkeys([trained[0], *trained[2:][-1:]]))
    try:
        again, seen = _train(runner, IDLE_STEP + 1, idle_weights=idle, may_be_idle=bool(experts))
        pairs = match_example(again, seen).pairs
    except RunError as error:
        yield f"No step was tried in which a weight gets no gradient. {error.reason}"
        return
    grads = [
        r.value for key, found in seen.trace.having("grad", step=IDLE_STEP).items() if key.path in idle for r in found
    ]
    if not grads or any(grad is not None and grad.any() for grad in grads):
        yield "No step was tried in which a weight gets no gradient, since the candidate keeps its gradients elsewhere."
        return
    cause = (
        f"in step {IDLE_STEP} this weight was given no gradient, as an expert without tokens gets none. The reference "
        "then leaves it alone, and does not count that step for it. Look for a gradient of zeros in place of None, or "
        "for one step count for all weights."
    )
    for pair in [pair for pair in pairs if pair.key.role == "update" and pair.key.path in idle]:
        if not (result := judge(replace(pair, key=replace(pair.key, part=" with an idle step")))).passed:
            yield replace(result, problem="idle", detail=f"{cause} {result.detail.splitlines()[0]}")


def _vanishes(runner: Runner, number: int) -> bool:
    """Whether neither side has any gradient for a loss of zero."""
    again, seen = _train(runner, number, damping=0.0)
    theirs = [replica.value for found in seen.trace.having("grad").values() for replica in found]
    ours = again.following(NO_PINS).expected.tensors("grad").values()
    return not any(grad is not None and grad.nan_to_num(0).any() for grad in (*theirs, *ours))


def _in_skipped_steps(runner: Runner, seen: Seen) -> Found:
    """A scaler skips a step for any gradient that is not finite. Only an overflow goes away at a lower scale."""
    waiting = sorted(runner.pins.skipped_steps)
    scales = [part.loss_scale for number in waiting for part in seen.steps[number].parts if part.loss_scale]
    for tries in range(1, _MOST_TRIES + 1):
        if not waiting:
            return
        lowered = {"loss_scale": max(scales) * _BACKOFF**tries} if scales else {"damping": _BACKOFF**tries}
        again, seen = _train(runner, waiting[-1], **lowered)
        if taken := [number for number in waiting if not seen.steps[number].overflowed]:
            pairs = _gradients(match_example(again, seen), taken)
            yield from (_described(pair, " at a lower loss scale") for pair in pairs)
            waiting = [number for number in waiting if number not in taken]
    ours = again.following(NO_PINS).expected.steps if waiting else {}
    detail = (
        "the candidate has NaN or infinity at any loss scale, and the reference does not. That is no overflow, but "
        "the gradient scaler takes it for one and skips the step."
    )
    for number in [number for number in waiting if not ours[number].overflowed]:
        for name in dict.fromkeys(name for part in seen.steps[number].parts for name in part.nonfinite):
            yield Comparison.of("training", Key("grad", name, step=number), (), "nonfinite", detail)


def _train(runner: Runner, last_step: int, **changes: Any) -> tuple[Runner, Seen]:
    """Have the candidate train again, with these `changes` to the job."""
    again = runner.with_job(later_inputs=runner.job.later_inputs[: last_step - 1], **changes)
    return again, again.gather(again.observe())


def _gradients(matches: Matches, steps: Sequence[int]) -> list[Pair]:
    return [pair for pair in matches.pairs if pair.key.is_gradient and pair.key.step in steps]


def _described(pair: Pair, when: str) -> Comparison:
    result = judge(replace(pair, key=replace(pair.key, part=when)))
    if result.problem == "values" and pair.expected.size.rms:
        size = float(pair.actual.double().square().mean().sqrt()) / pair.expected.size.rms
        result.detail = f"{when.strip()}, its RMS is {size:.4g} times the reference's. {result.detail.splitlines()[0]}"
    return result
