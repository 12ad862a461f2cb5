"""Clipping, gradient scalers and slow averages hide faults from a few steps. Further runs bring those out."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from parity.compare.pair import Pair
from parity.compare.training.gathering import Gathered, gather
from parity.errors import RunError
from parity.execution.observation import Observation
from parity.execution.training.steps import AVERAGE, GRADIENT, Quantity, Step
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.running.runner import Runner

Judge = Callable[[Runner, Sequence[Observation]], Sequence[Pair]]
Judged = Iterator[Comparison | Gap]
# Each try lowers the loss scale by this factor. A larger step could go from overflow straight to underflow.
_BACKOFF, _MOST_TRIES = 2.0**-6, 10
# The damped gradients stay this far below the limit at which they were clipped.
_HEADROOM = 4
# Factors on the loss that take its gradients past any usual limit. The second is for those that overflow at the first.
_AMPLIFICATIONS = (2.0**14, 2.0**7)
# The change of an average shows too little if so large a share of it could go unnoticed.
_FAINT = 0.01
_WAIVER = f"say ignore=['{GRADIENT}(*)']"


def was_clipped(step: Step) -> bool:
    """Whether the gradients shrank on their way to the optimizer, and not just by a loss scale or a whole number."""
    kept = step.least_kept * (step.loss_scale or 1)
    if not 0 < kept < 0.999:
        return False
    return not step.shrinks_evenly or abs(round(1 / kept) * kept - 1) > 1e-5


def behind_clipping(runner: Runner, judge: Judge) -> Judged:
    """Gradients are linear in the loss, so a small enough factor on that lets them through as they are."""
    clipped = [step for step in runner.expected.steps.values() if step.stepped and was_clipped(step)]
    if not clipped or runner.job.damping is not None:
        return
    damping = 2.0 ** math.floor(math.log2(min(s.least_kept * (s.loss_scale or 1) for s in clipped) / _HEADROOM))
    numbers = [step.number for step in clipped]
    try:
        again = _up_to(runner, max(numbers), damping=damping)
        pairs = _gradients(judge(again, again.observe()), numbers)
        # A term that is added by hand, as for an auxiliary loss, is not damped along with the loss.
        is_linear = all(pair.comparison().passed for pair in pairs) or _vanishes(runner, max(numbers))
    except RunError as error:
        why, remedy = f"training does not run on a damped loss ({error.reason})", f"Raise the limit, or {_WAIVER}."
        yield Gap.undecided("the gradients before clipping", why, remedy)
        return
    if is_linear:
        yield from (_described(pair, " before clipping") for pair in pairs)
    else:
        yield Gap.unavailable("the gradients before clipping", "a part of them does not come from the loss")


def beyond_clipping(runner: Runner, judge: Judge) -> Judged:
    """A limit that none of the steps reaches shows in one step on a far larger loss."""
    if not runner.job.forecasts or any(map(was_clipped, runner.expected.steps.values())):
        return
    for factor in _AMPLIFICATIONS:
        with contextlib.suppress(RunError):
            again = _up_to(runner, 1, damping=factor)
            (step,) = _steps(again, observed := again.observe())
            if step.overflowed:
                continue
            pairs = _gradients(judge(again, observed), [1])
            clips = any(map(was_clipped, (again.expected.steps[1], *step.parts)))
            if clips and (all(pair.comparison().passed for pair in pairs) or _vanishes(runner, 1)):
                yield from (_described(pair, f" for {factor:,.0f} times the loss") for pair in pairs)
            return


def slow_averages(runner: Runner, pairs: Sequence[Pair], judge: Judge) -> Judged:
    """An average may move by less than its rounding, as in a warm-up. From half its value it has far to go."""

    def averages(found: Sequence[Pair]) -> list[Pair]:
        return [pair for pair in found if Quantity.of(pair.path).stage == AVERAGE]

    is_faint = any((pair.comparison().allowed or 1.0) > _FAINT for pair in averages(pairs))
    if is_faint and runner.job.forecasts:
        again = _up_to(runner, len(runner.job.later_inputs) + 1, displaces_averages=True)
        yield from (_described(pair, " from half its value") for pair in averages(judge(again, again.observe())))


def _vanishes(runner: Runner, number: int) -> bool:
    """Whether neither side has any gradient for a loss of zero."""
    again = _up_to(runner, number, damping=0.0)
    theirs = [r.value for step in _steps(again, again.observe()) for rs in step.tables[GRADIENT].values() for r in rs]
    ours = [real for path, real in again.consult().expected.output_tensors().items() if path.startswith(GRADIENT)]
    return not any(grad is not None and grad.nan_to_num(0).any() for grad in (*theirs, *ours))


def in_skipped_steps(runner: Runner, steps: Sequence[Gathered], judge: Judge) -> Judged:
    """A scaler skips a step for any gradient that is not finite. Only an overflow goes away at a lower scale."""
    assert runner.adoption is not None
    if runner.job.damping is not None or runner.job.loss_scale is not None:
        return
    waiting = sorted(runner.adoption.skipped)
    scales = [part.loss_scale for number in waiting for part in steps[number - 1].parts if part.loss_scale]
    for tries in range(1, _MOST_TRIES + 1):
        if not waiting:
            return
        lowered = {"loss_scale": max(scales) * _BACKOFF**tries} if scales else {"damping": _BACKOFF**tries}
        again = _up_to(runner, waiting[-1], **lowered)
        steps = _steps(again, observed := again.observe())
        if taken := [number for number in waiting if not steps[number - 1].overflowed]:
            pairs = _gradients(judge(again, observed), taken)
            yield from (_described(pair, " at a lower loss scale") for pair in pairs)
            waiting = [number for number in waiting if number not in taken]
    ours = again.consult().expected.steps if waiting else {}
    detail = (
        "the candidate has NaN or infinity at any loss scale, and the reference does not. That is no overflow, but "
        "the gradient scaler takes it for one and skips the step."
    )
    for number in [number for number in waiting if not ours[number].overflowed]:
        for name in dict.fromkeys(name for part in steps[number - 1].parts for name in part.nonfinite):
            path = str(Quantity(number, GRADIENT, name))
            yield Comparison(check=runner.job.checks[0], tensor=path, problem="nonfinite", detail=detail)


def _up_to(runner: Runner, number: int, **changes: Any) -> Runner:
    """A runner for plain training that ends with this step."""
    again = copy.copy(runner)
    again.notes, again.gaps, again.adoption = [], [], None
    again.job = replace(runner.job, later_inputs=runner.job.later_inputs[: number - 1], forecasts=False, **changes)
    return again


def _steps(runner: Runner, observed: Sequence[Observation]) -> list[Gathered]:
    return gather(observed, runner.expected, runner.job.case.weights)


def _gradients(pairs: Sequence[Pair], numbers: Sequence[int]) -> list[Pair]:
    return [p for p in pairs if (quantity := Quantity.of(p.path)).stage == GRADIENT and quantity.step in numbers]


def _described(pair: Pair, when: str) -> Comparison:
    quantity, result = Quantity.of(pair.path), pair.comparison()
    result.tensor = str(quantity._replace(kind=quantity.kind + when))
    if result.problem == "values" and pair.expected.size.rms:
        size = float(pair.actual.double().square().mean().sqrt()) / pair.expected.size.rms
        result.detail = f"{when.strip()}, its RMS is {size:.4g} times the reference's. {result.detail.splitlines()[0]}"
    return result
