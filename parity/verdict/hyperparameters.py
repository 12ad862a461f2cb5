"""Compares the optimizers' hyperparameters and schedules, which may part by less than a few updates can show."""

from collections.abc import Mapping
from typing import Any

import torch

from parity.common import margins
from parity.trace.training.steps import CLASS

_HOW_IT_RUNS = {"foreach", "fused", "capturable", "differentiable", "initial_lr", CLASS}


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], number: int) -> dict[str, str]:
    """In words, each setting that both sides have in step `number`, and that differs by more than rounding."""
    found = {}
    for key in [key for key in ours if key in theirs and key not in _HOW_IT_RUNS]:
        wanted, got = (torch.tensor(side[key], dtype=torch.float64) for side in (ours, theirs))
        size = wanted.abs().clamp(min=ours.get(f"initial_{key}", 0.0))
        if got.shape != wanted.shape or ((got - wanted).abs() > margins.SCHEDULE_ROUNDING * number * size).any():
            found[key] = f"{key}={_short(theirs[key])} (expected {_short(ours[key])})"
    return found


def parting(wanted: torch.Tensor, got: torch.Tensor, first_step: int, skips: int) -> str | None:
    """In words, where two forecasts of a learning rate part.

    Some loops advance their scheduler in a step that the scaler skips, and some do not. So one may be ahead of the
    other by the number of `skips`.
    """
    ends = ((wanted[1:] <= 0) & (wanted[:-1] > 0)).nonzero()
    wanted = (
        wanted[: int(ends[0]) + 2] if len(ends) else wanted
    )  # Training is over once the rate has come down to zero.
    first = None
    for shift in sorted(range(-skips, skips + 1), key=abs):
        shifted = [wanted[max(shift, 0) :], got[max(-shift, 0) :]]
        one, other = (rates[: min(map(len, shifted))] for rates in shifted)
        steps = torch.arange(len(one)) + first_step
        allowed = margins.SCHEDULE_ROUNDING * steps.clamp(max=margins.MOST_SCHEDULE_ROUNDINGS) * one.cummax(0).values
        if not len(wrong := (~((one - other).abs() <= allowed)).nonzero()):
            return None
        at = int(wrong[0])
        first = first or f"in step {int(steps[at]):,} it will be {float(other[at]):.8g} (expected {float(one[at]):.8g})"
    return first


def _short(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
