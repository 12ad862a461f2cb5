"""The checks `training` and `resume`: the candidate trains first, and then the reference follows it step by step."""

from parity.checks.runner import Runner
from parity.common.keys import IN_A_STEP, Key
from parity.matching.counterparts import changes
from parity.matching.match import Found, match
from parity.matching.seen import Seen
from parity.reference.expectations import Expectations
from parity.results.coverage import Gap
from parity.results.notes import Note
from parity.results.parts import Comparison
from parity.trace.trace import Trace
from parity.verdict.equality import judge_replicas
from parity.verdict.master_weights import judge_copies
from parity.verdict.resuming import lost_random_streams, lost_state, lost_weights

UNBROKEN = ("training",)
"""The checks of a job that trains without saving and loading."""


def training(runner: Runner, seen: Seen) -> Found:
    expected, rules, first = runner.expected, runner.rules, 1
    if "resume" in runner.job.checks:
        first = runner.job.steps_before_saving + 1
        yield from lost_weights(seen, first, rules)
        yield from lost_state(seen, first, rules, lambda: runner.gather(runner.observe(checks=UNBROKEN)))
        yield from lost_random_streams(
            seen, first, rules, lambda: runner.gather(runner.observe(checks=UNBROKEN, attempt=1))
        )
    end = end_of_comparable_steps(expected, seen)
    for number in range(first, end):
        updates = (one for key in seen.trace.having("after", step=number) for one in changes(key.to("update"), seen))
        if expected.steps[number].stepped and not (seen.steps[number].stepped or any(u.value.any() for u in updates)):
            detail = "no optimizer took a step and no weight changed, where the reference's optimizer stepped"
            yield Comparison.of(rules.training_check, Key("other", "the optimizer", step=number), (), "no_step", detail)
        yield from match(expected, seen, rules, *IN_A_STEP, step=number)
        yield from judge_copies(expected, seen, rules, number)
        yield from _replicas(runner, seen, number)
    why = f"only the reference's gradients overflowed in step {end}"
    for key in [key for key in seen.trace.having("after") if key.step >= end]:
        yield Gap.undecided(str(key.to("update")), why, "Lower its loss scale, or train it without one.")
    skipped = tuple(map(str, sorted(runner.pins.skipped_steps)))
    yield Note("The candidate's gradient scaler skipped step {}, and so did the reference.", skipped)


def end_of_comparable_steps(expected: Expectations, seen: Seen) -> int:
    """The first step that only the reference's scaler has skipped, or else the one after the last."""
    for number, step in seen.steps.items():
        ours = expected.steps[number]
        if ours.skipped and step.stepped and not step.overflowed:
            return number
    return len(seen.steps) + 1


def _replicas(runner: Runner, seen: Seen, number: int) -> Found:
    """That the ranks agree shows nothing about the reference, so only a disagreement is told."""

    def weights(run: Seen) -> Trace:
        return Trace({key.to("weight"): found for key, found in run.trace.having("after", step=number).items()})

    rules = runner.rules
    found = judge_replicas(
        rules.training_check, weights(seen), lambda: weights(runner.gather(runner.observe())), runner.expected, rules
    )
    return (item for item in found if not (isinstance(item, Comparison) and item.passed))
