"""The checks `training` and `resume`: the candidate trains first, and then the reference follows it step by step."""

import math
from collections.abc import Sequence

from parity.compare.pair import Found
from parity.compare.sharding import same_values
from parity.compare.training.gathering import Gathered, gather
from parity.compare.training.resuming import lost_state, lost_weights
from parity.compare.training.settings import judge_settings
from parity.compare.training.steps import StepJudge, disagreeing_replicas
from parity.errors import RunError
from parity.execution.observation import Observation
from parity.execution.training.steps import AFTER, GRADIENT, Quantity, Step
from parity.reference.adoption import Adoption
from parity.results.model import Comparison
from parity.results.text import listing
from parity.running.runner import Runner

# Gradients that shrink by more than this on their way to the optimizer came from a scaled loss.
_UNSCALING = 1 / 128
_PLAIN = ("training",)


def steps_of(runner: Runner, observed: Sequence[Observation]) -> list[Gathered]:
    return gather(observed, runner.expected, runner.job.case.weights)


def follow_steps(runner: Runner, observed: Sequence[Observation]) -> None:
    """Run the reference on the candidate's gradients and weights."""
    steps = steps_of(runner, observed)
    # Without a scaler, a gradient that is not finite is a fault, even if the loop then skips its step.
    scales = any(part.scales_loss or 0 < part.shrinkage < _UNSCALING for step in steps for part in step.parts)
    skipped = frozenset(step.number for step in steps if scales and step.overflowed and not step.stepped)
    adopted = {step.number: step.as_one_rank() for step in steps}
    for number, step in adopted.items():
        for kind in [kind for kind in step.tables if kind.startswith(GRADIENT)]:
            ignored = [name for name in step.tables[kind] if runner.rules.ignores(str(Quantity(number, kind, name)))]
            step.tables[kind] = {name: grad for name, grad in step.tables[kind].items() if name not in ignored}
    runner.adoption = Adoption(steps=adopted, skipped=skipped)
    runner.oracle = runner.consult()


def training(runner: Runner, observed: Sequence[Observation]) -> Found:
    (check,), expected, rules = runner.job.checks, runner.expected, runner.rules
    steps = steps_of(runner, observed)
    first = runner.job.steps_before_saving if check == "resume" else 0
    if first:
        yield from lost_weights(check, steps[first - 1], steps[first], rules)
        yield from lost_state(
            check, steps[first - 1], steps[first:], rules, lambda: steps_of(runner, runner.observe(checks=_PLAIN))[-1]
        )
    skipped = sorted(runner.adoption.skipped) if runner.adoption else []
    for step in steps:
        ours = expected.steps[step.number]
        if ours.overflowed and not ours.stepped and step.stepped and not step.overflowed:
            yield (
                f"Only the reference's gradients overflowed in step {step.number}, so that and later steps were not "
                "compared. Lower its loss scale, or train it without one."
            )
            steps = steps[: step.number - 1]
            break
        if step.number > first:
            yield from _hidden_by_scaler(runner, step.number) if step.number in skipped else ()
            yield from StepJudge(check, step, expected, rules).judge()
            yield from _replicas(runner, step)
    yield from judge_settings(check, steps, expected, rules, skipped)
    if skipped:
        yield f"The candidate's gradient scaler skipped step {listing([*map(str, skipped)])}, and so did the reference."
    if (taken := [step for step in expected.steps.values() if step.stepped]) and all(map(was_clipped, taken)):
        yield (
            "The gradients were clipped in every step, which hides a factor that is common to them all. Check with a "
            "higher limit too."
        )


def _hidden_by_scaler(runner: Runner, number: int) -> Found:
    """A scaler skips a step for any gradient that is not finite. Only an overflow goes away with a scale of zero."""
    try:
        parts = steps_of(runner, runner.observe(zeroed_step=number))[-1].parts
        names = dict.fromkeys(name for part in parts for name in part.nonfinite)
        ours = runner.expected.steps[number]
        if names and ours.overflowed:
            ours = runner.consult(zeroed_step=number).expected.steps[number]
    except RunError as error:
        yield f"Step {number} is taken to have overflowed, since it does not run with a scale of zero. ({error.reason})"
        return
    detail = (
        "the candidate has NaN or infinity at any loss scale, and the reference does not. That is no overflow, but "
        "the gradient scaler takes it for one and skips the step."
    )
    for name in () if ours.overflowed else names:
        path = str(Quantity(number, GRADIENT, name))
        yield Comparison(check=runner.job.checks[0], tensor=path, problem="nonfinite", detail=detail)


def was_clipped(step: Step) -> bool:
    """Whether the gradients shrank on their way to the optimizer, and not just by a loss scale or a whole number."""
    if not (step.shrinks_evenly and 0 < step.shrinkage < 0.999):
        return False
    divisor = 1 / step.shrinkage
    whole = 2.0 ** round(math.log2(divisor)) if step.scales_loss else round(divisor)
    return abs(divisor / whole - 1) > 1e-5


def _replicas(runner: Runner, step: Gathered) -> Found:
    """Kernels that use atomics do not even agree with themselves, so replicas that vary by run are excused."""
    if not (results := list(disagreeing_replicas(runner.job.checks[0], step, runner.rules))):
        return
    again = steps_of(runner, runner.observe())[step.number - 1]
    for result in results:
        name = Quantity.of(result.tensor).name
        runs = zip(step.replicas(AFTER, name), again.replicas(AFTER, name), strict=False)
        if all(same_values(one.value, other.value) for one, other in runs):
            yield result
        else:
            yield f"The replicas of {name} were not compared with each other: it differs from run to run."
