"""Compares the optimizers' hyperparameters and schedules, which may part by less than a few updates can show."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from parity.compare.pair import Found
from parity.compare.rules import Rules
from parity.compare.training.gathering import Gathered
from parity.execution.training.steps import CLASS, GRADIENT, RATE, UPDATE, Quantity
from parity.reference.expected import Expected
from parity.reference.record import Expectations
from parity.results.model import Comparison

_HOW_IT_RUNS = {"foreach", "fused", "capturable", "differentiable", "initial_lr", CLASS}
# A schedule that is computed in float32 may lose this share of its highest rate in each step.
_ROUNDING = 4 * torch.finfo(torch.float32).eps
# An update shows for certain an error that is so many times its budget.
_PLAIN_TO_SEE = 10


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], number: int) -> dict[str, str]:
    """In words, each setting that both sides have in step `number`, and that differs by more than rounding."""
    found = {}
    for key in [key for key in ours if key in theirs and key not in _HOW_IT_RUNS]:
        due, got = (torch.tensor(side[key], dtype=torch.float64) for side in (ours, theirs))
        size = due.abs().clamp(min=ours.get(f"initial_{key}", 0.0))
        if got.shape != due.shape or ((got - due).abs() > _ROUNDING * number * size).any():
            found[key] = f"{key}={_short(theirs[key])} (expected {_short(ours[key])})"
    return found


def judge_settings(
    check: str, steps: Sequence[Gathered], expected: Expectations, rules: Rules, skipped: Collection[int]
) -> Found:
    """A schedule that leaves the reference's fails. A rewrite may make up for any other difference, which is noted."""
    agreed: set[str] = set()
    notes: dict[str, str] = {}
    for step in steps:
        ours, parted = expected.steps[step.number].settings, {}
        for name in [name for name in ours if name in step.settings]:
            theirs = step.settings[name]
            found = differences(ours[name], theirs, step.number)
            if RATE not in found and ours[name].get(RATE) and RATE in theirs and ours[name][CLASS] == theirs[CLASS]:
                agreed.add(name)
            elif RATE in found and name in agreed:
                parted[name] = found[RATE]
            for key, text in found.items():
                start = f"In step {step.number}, the candidate's optimizer has {text} for {name}."
                notes.setdefault(key, f"{start} Only the effect of that on these few steps was judged.")
        # Some loops advance their scheduler in a step that the scaler skips, and some do not.
        if parted and min(skipped, default=step.number) == step.number and _rate_decides(step, parted, expected, rules):
            for name, text in parted.items():
                if not (rules.ignores(path := str(Quantity(step.number, RATE, name))) or rules.ignores(name)):
                    yield Comparison(check=check, tensor=path, problem="schedule", detail=f"the optimizer has {text}.")
    yield from notes.values()
    for step in steps[-1:]:
        counts = {name: count for part in step.parts for name, count in part.schedulers.items()}
        for name, due in expected.steps[step.number].schedulers.items():
            if counts.get(name, due) != due:
                yield (
                    f"After step {step.number}, the candidate's {name} has taken {counts[name]} step(s) and the "
                    f"reference's {due}, so their learning rates may part later."
                )


def _rate_decides(step: Gathered, names: Collection[str], expected: Expectations, rules: Rules) -> bool:
    """Whether the updates are too coarse to tell, and the gradients are held to a scale that makes up for nothing."""
    judged = False
    for name in names:
        paths = [str(Quantity(step.number, kind, name)) for kind in (GRADIENT, UPDATE)]
        gradient, update = (expected.outputs.get(path) for path in paths)
        if isinstance(gradient, Expected) and isinstance(update, Expected):
            due, got = (side.settings[name][RATE] for side in (expected.steps[step.number], step))
            if abs(got - due) * update.size.rms > _PLAIN_TO_SEE * update.allowed().rms * abs(due):
                return False
            judged |= not any(rules.ignores(path) or rules.tolerance(path) for path in paths)
    return judged


def _short(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
