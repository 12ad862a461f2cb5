"""Judges the hyperparameters and schedules of training, whose effect a few steps may be too short to show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from parity.compare.training.gathering import Gathered, gather
from parity.compare.training.settings import differences, parting
from parity.execution.training.steps import RATE, UPDATE, Quantity
from parity.reference.cache import OracleCache
from parity.reference.expected import Expected
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.running.runner import Runner

# An update shows for certain an error that is so many times its budget.
_PLAIN_TO_SEE = 10
Judged = Iterator[Comparison | Gap | str]


def hyperparameters(runner: Runner, steps: Sequence[Gathered]) -> Judged:
    """A setting that differs fails, unless the candidate makes up for it elsewhere, as by decaying weights itself.

    The updates agree. So it does that if the reference's updates would plainly be others under the same setting.
    """
    assert runner.adoption is not None
    found: dict[str, dict[Quantity, str]] = {}
    for step in steps:
        for name, ours in runner.expected.steps[step.number].settings.items():
            for key, text in differences(ours, step.settings.get(name, {}), step.number).items():
                # Some loops advance their scheduler in a step that the scaler skips, and some do not.
                may_lag = key == RATE and min(runner.adoption.skipped, default=step.number) < step.number
                if not (may_lag or _is_waived(runner, Quantity(step.number, key, name))):
                    found.setdefault(key, {})[Quantity(step.number, key, name)] = text
    for key, texts in found.items():
        first = next(iter(texts))
        effect = _effect_of(runner, {q: steps[q.step - 1].settings[q.name][key] for q in texts})
        if effect > _PLAIN_TO_SEE:
            yield f"The candidate's optimizer has {texts[first]} for {first.name}, and makes up for that elsewhere."
        elif not effect:
            yield Gap.unavailable(f"{key}({first.name})", f"the candidate has {texts[first]}, to no effect here")
        else:
            for quantity in [quantity for quantity in texts if quantity.step == first.step]:
                detail = f"the optimizer has {texts[quantity]}. If that is by design, say ignore=['{key}(*)']."
                yield Comparison(check=runner.job.checks[0], tensor=str(quantity), problem="setting", detail=detail)


def _is_waived(runner: Runner, setting: Quantity) -> bool:
    """Whoever leaves a weight's updates out, or holds them to a tolerance, has said the same of their causes."""
    rules, update = runner.rules, str(setting._replace(kind=UPDATE))
    return any(map(rules.ignores, (str(setting), setting.name, update))) or rules.tolerance(update) is not None


def _effect_of(runner: Runner, settings: Mapping[Quantity, Any]) -> float:
    """How far the reference's updates move if it takes these `settings`, as a multiple of their budget."""
    assert runner.adoption is not None
    table: dict[int, dict[str, dict[str, Any]]] = {}
    for quantity, value in settings.items():
        table.setdefault(quantity.step, {})[quantity.name] = {quantity.kind: value}
    adoption = replace(runner.adoption, settings=table)
    other = OracleCache().oracle(runner.reference, runner.job, runner.noise, None, (), adoption).expected.outputs
    effects = [0.0]
    for path in (str(quantity._replace(kind=UPDATE)) for quantity in settings):
        due, moved = runner.expected.outputs.get(path), other.get(path)
        if isinstance(due, Expected) and isinstance(moved, Expected):
            effects.append(due.error_of(moved.truth, due.truth).rms / due.allowed().rms)
    return max(effects)


def schedules(runner: Runner, steps: Sequence[Gathered]) -> Judged:
    """Both sides train once more, and then step their schedulers on their own."""
    assert runner.adoption is not None
    number, parts = steps[-1].number, steps[-1].parts
    horizon = max(step.horizon for step in (runner.expected.steps[number], *parts))
    own = runner.expected.steps.values()
    moves = any(len({step.settings.get(name, {}).get(RATE) for step in own}) > 1 for name in steps[-1].settings)
    if not horizon and (moves or any(step.has_unknown_scheduler for step in (*own, *parts))):
        yield Gap.unavailable("the later learning rates", "the rate is set by no scheduler that can be stepped alone")
    if not (horizon and runner.job.forecasts):
        return
    theirs = gather(runner.observe(forecast=horizon), runner.expected, runner.job.case.weights)[-1]
    ours = runner.consult(forecast=horizon).expected.steps[number]
    for name in [name for name in ours.settings if name in theirs.settings]:
        quantity, due, got = Quantity(number, RATE, name), ours.forecast.get(name), theirs.forecast.get(name)
        if runner.rules.ignores(str(quantity)) or runner.rules.ignores(name) or (due is None and got is None):
            continue
        if due is None or got is None:
            yield from _one_schedule(name, got if due is None else due, due is not None, steps)
            continue
        # A scheduler that only one of the two step functions advances stays where it is on the other side.
        if ours.steps_schedulers != any(part.steps_schedulers for part in parts):
            due, got = (due, got[:1].expand_as(got)) if ours.steps_schedulers else (due[:1].expand_as(due), got)
        rates = ours.settings[name][RATE], theirs.settings[name][RATE]
        # A rate that differs in the steps that were taken has been judged there. What is left is the shape.
        if all(rates) and not runner.adoption.skipped:
            got = got * rates[0] / rates[1]
        if where := parting(due, got, number + 1, len(runner.adoption.skipped)):
            detail = f"{where}, if the scheduler is stepped as it was so far."
            yield Comparison(check=runner.job.checks[0], tensor=str(quantity), problem="schedule", detail=detail)


def _one_schedule(name: str, rates: Any, is_the_references: bool, steps: Sequence[Gathered]) -> Iterator[Gap]:
    """Only one side has a scheduler. The other may set its rate by hand, which shows if that has moved so far."""
    so_far = {step.settings[name][RATE] for step in steps if name in step.settings}
    side = "reference" if is_the_references else "candidate"
    subject, why = f"{RATE}({name})", f"only the {side} has a scheduler, so the later steps could not be foreseen"
    if len(so_far) > 1:
        yield Gap.unavailable(subject, why)
    elif len(rates.unique()) > 1:
        yield Gap.undecided(subject, why, f"Have both optimizer functions return one, or say ignore=['{RATE}(*)'].")
