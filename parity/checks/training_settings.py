"""Judges the hyperparameters and schedules of training, whose effect a few steps may be too short to show."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from parity.checks.runner import Runner
from parity.common import margins
from parity.common.keys import Key
from parity.matching.match import Found
from parity.matching.rules import Rules
from parity.matching.seen import Seen
from parity.reference.expected import Expected
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.trace.training.steps import RATE
from parity.verdict.hyperparameters import differences, parting


def hyperparameters(runner: Runner, seen: Seen) -> Found:
    """A setting that differs fails, unless the candidate makes up for it elsewhere, as by decaying weights itself.

    The updates agree. So it does that if the reference's updates would plainly be others under the same setting.
    """
    found: dict[str, dict[Key, str]] = {}
    for number, step in seen.steps.items():
        for name, ours in runner.expected.steps[number].settings.items():
            for setting, text in differences(ours, step.settings.get(name, {}), number).items():
                # Some loops advance their scheduler in a step that the scaler skips, and some do not.
                may_lag = setting == RATE and min(runner.pins.skipped_steps, default=number) < number
                if not (may_lag or _is_waived(runner.rules, key := Key("setting", name, step=number, part=setting))):
                    found.setdefault(setting, {})[key] = text
    for setting, texts in found.items():
        first = next(iter(texts))
        effect = _effect_of(runner, {key: seen.steps[key.step].settings[key.path][setting] for key in texts})
        if effect > margins.PLAIN_TO_SEE:
            yield f"The candidate's optimizer has {texts[first]} for {first.path}, and makes up for that elsewhere."
        elif not effect:
            yield Gap.unavailable(f"{setting}({first.path})", f"the candidate has {texts[first]}, to no effect here")
        else:
            for key in [key for key in texts if key.step == first.step]:
                detail = f"the optimizer has {texts[key]}. If that is by design, say ignore=['{setting}(*)']."
                yield Comparison.of("training", key, (), "setting", detail)


def _update_under(setting: Key) -> Key:
    return Key("update", setting.path, step=setting.step)


def _is_waived(rules: Rules, setting: Key) -> bool:
    """Whoever leaves a weight's updates out, or holds them to a tolerance, has said the same of their causes."""
    update = _update_under(setting)
    return rules.ignores(setting) or rules.ignores(update) or rules.tolerance(update) is not None


def _effect_of(runner: Runner, settings: Mapping[Key, Any]) -> float:
    """How far the reference's updates move if it takes these `settings`, as a multiple of their budget."""
    other, effects = runner.following(replace(runner.pins, settings=settings)).expected, [0.0]
    for key in map(_update_under, settings):
        wanted, moved = runner.expected.trace.get(key), other.trace.get(key)
        if isinstance(wanted, Expected) and isinstance(moved, Expected):
            effects.append(wanted.error_of(moved.truth, wanted.truth).rms / wanted.allowed().rms)
    return max(effects)


def schedules(runner: Runner, seen: Seen) -> Found:
    """Both sides train once more, and then step their schedulers on their own."""
    last, own, skips = seen.steps[max(seen.steps)], runner.expected.steps.values(), len(runner.pins.skipped_steps)
    horizon = max(step.horizon for step in (runner.expected.steps[last.number], *last.parts))
    moves = any(len({step.settings.get(name, {}).get(RATE) for step in own}) > 1 for name in last.settings)
    if not horizon and (moves or any(step.has_unknown_scheduler for step in (*own, *last.parts))):
        yield Gap.unavailable("the later learning rates", "the rate is set by no scheduler that can be stepped alone")
    if not (horizon and runner.job.looks_beyond):
        return
    theirs = runner.gather(runner.observe(forecast=horizon)).steps[last.number]
    ours = runner.run_reference(forecast=horizon).expected.steps[last.number]
    for name in [name for name in ours.settings if name in theirs.settings]:
        key = Key("setting", name, step=last.number, part=RATE)
        wanted, got = ours.forecast.get(name), theirs.forecast.get(name)
        if runner.rules.ignores(key) or (wanted is None and got is None):
            continue
        if wanted is None or got is None:
            yield from _one_schedule(name, got if wanted is None else wanted, wanted is not None, seen)
            continue
        # A scheduler that only one of the two step functions advances stays where it is on the other side.
        if ours.steps_schedulers != any(part.steps_schedulers for part in last.parts):
            wanted, got = (
                (wanted, got[:1].expand_as(got)) if ours.steps_schedulers else (wanted[:1].expand_as(wanted), got)
            )
        rates = ours.settings[name][RATE], theirs.settings[name][RATE]
        # A rate that differs in the steps that were taken has been judged there. What is left is the shape.
        if all(rates) and not skips:
            got = got * rates[0] / rates[1]
        if where := parting(wanted, got, last.number + 1, skips):
            yield Comparison.of(
                "training", key, (), "schedule", f"{where}, if the scheduler is stepped as it was so far."
            )


def _one_schedule(name: str, rates: Any, is_the_references: bool, seen: Seen) -> Iterator[Gap]:
    """Only one side has a scheduler. The other may set its rate by hand, which shows if that has moved so far."""
    so_far = {step.settings[name][RATE] for step in seen.steps.values() if name in step.settings}
    side = "reference" if is_the_references else "candidate"
    subject, why = f"{RATE}({name})", f"only the {side} has a scheduler, so the later steps could not be foreseen"
    if len(so_far) > 1:
        yield Gap.unavailable(subject, why)
    elif len(rates.unique()) > 1:
        yield Gap.undecided(subject, why, f"Have both optimizer functions return one, or say ignore=['{RATE}(*)'].")
