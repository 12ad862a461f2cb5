"""The checks `training` and `resume`: the candidate trains first, and then the reference follows it step by step."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from parity.compare.pair import Found, Pair
from parity.compare.sharding import same_values
from parity.compare.training.gathering import Gathered, gather
from parity.compare.training.resuming import lost_random_streams, lost_state, lost_weights
from parity.compare.training.steps import StepJudge, disagreeing_replicas
from parity.execution.observation import Observation
from parity.execution.training.steps import AFTER, GRADIENT, UPDATE, Quantity
from parity.reference.adoption import Adoption
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.results.text import listing
from parity.running.hidden_gradients import Judge, behind_clipping, beyond_clipping, in_skipped_steps, slow_averages
from parity.running.runner import Runner
from parity.running.training_settings import Judged, hyperparameters, schedules

# Gradients that shrink by more than this on their way to the optimizer came from a scaled loss.
_UNSCALING = 1 / 128
_PLAIN = ("training",)


def steps_of(runner: Runner, observed: Sequence[Observation]) -> list[Gathered]:
    return gather(observed, runner.expected, runner.job.case.weights)


def follow_steps(runner: Runner, observed: Sequence[Observation]) -> None:
    """Run the reference on the candidate's gradients and weights."""
    steps = steps_of(runner, observed)
    # Without a scaler, a gradient that is not finite is a fault, even if the loop then skips its step.
    scales = any(part.loss_scale or 0 < part.shrinkage < _UNSCALING for step in steps for part in step.parts)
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
        yield from lost_random_streams(
            check, steps[first:], rules, lambda: steps_of(runner, runner.observe(checks=_PLAIN, attempt=1))[first:]
        )
    compared = _while_the_reference_keeps_up(runner, steps)
    for step in compared[first:]:
        yield from StepJudge(check, step, expected, rules).judge()
        yield from _replicas(runner, step)
    why = f"only the reference's gradients overflowed in step {len(compared) + 1}"
    for step in steps[len(compared) :]:
        for name in step.tables[AFTER]:
            update = str(Quantity(step.number, UPDATE, name))
            yield Gap.undecided(update, why, "Lower its loss scale, or train it without one.")
    if skipped := sorted(runner.adoption.skipped) if runner.adoption else []:
        yield f"The candidate's gradient scaler skipped step {listing([*map(str, skipped)])}, and so did the reference."


def _while_the_reference_keeps_up(runner: Runner, steps: list[Gathered]) -> list[Gathered]:
    """The steps before the first that only the reference's scaler has skipped."""
    for step in steps:
        ours = runner.expected.steps[step.number]
        if ours.overflowed and not ours.stepped and step.stepped and not step.overflowed:
            return steps[: step.number - 1]
    return steps


def beyond_the_steps(runner: Runner, observed: Sequence[Observation], pairs: Sequence[Pair], judge: Judge) -> Judged:
    """What a few steps that agree cannot show. Each part runs both sides again, and `judge` compares such a run."""
    steps, job = steps_of(runner, observed), runner.job
    if job.displaces_averages or (job.checks != _PLAIN and "training" in (job.case.checks or ())):
        return
    runner = copy.copy(runner)
    runner.job = replace(job, checks=_PLAIN)
    found: Iterator[Comparison | Gap | str] = chain(
        in_skipped_steps(runner, steps, judge), behind_clipping(runner, judge)
    )
    if job.damping is None and job.loss_scale is None and _while_the_reference_keeps_up(runner, steps) is steps:
        found = chain(found, beyond_clipping(runner, judge), slow_averages(runner, pairs, judge))
        found = chain(found, hyperparameters(runner, steps), schedules(runner, steps))
    yield from (replace(item, check=job.checks[0]) if isinstance(item, Comparison) else item for item in found)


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
            yield Gap.unavailable(f"the replicas of {name}", "it differs from run to run")
