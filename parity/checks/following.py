"""Takes from a run of the candidate what the reference is to follow. See `Pins` for why it does."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from parity.checks.quantized import pinned_weights
from parity.checks.runner import Runner
from parity.common.errors import RunError
from parity.common.keys import BOUNDARIES
from parity.matching.routes import Routing, over_ranks, proposed
from parity.matching.seen import Seen
from parity.trace.pins import Pins
from parity.trace.trace import Trace
from parity.trace.training.steps import RATE

# Gradients that shrink by more than this on their way to the optimizer came from a scaled loss.
_UNSCALING = 1 / 128


def follow(runner: Runner, seen: Seen) -> Runner:
    """Pin what is known before anything is compared. If that is nothing, the reference's first run stands."""
    job, pins = runner.job, runner.pins
    # A sum over ranks was taken in float64, and the ranks' own sum will be in their dtype.
    firsts = {key: found[0] for key, found in seen.trace.having(*BOUNDARIES).items()}
    values = Trace({key: first.value.to(first.dtype or first.value.dtype) for key, first in firsts.items()})
    if job.is_training:
        values.update(_trained_values(runner, seen))
        return runner.following(Pins(values=values, skipped_steps=_skipped_steps(seen)))
    pins = replace(pins, roundings=seen.ranks[0].roundings)
    if job.hooked:
        return runner.following(replace(pins, values=values, choices=pins.choices or None))
    weights, incoming = pinned_weights(runner, seen), seen.ranks[0].output_grads
    if incoming is not None:  # The candidate has run already, on gradients of its own.
        runner = runner.with_job(output_grads=incoming, checks=job.checks if incoming else ("forward",))
    is_pinned = weights or pins.roundings or incoming is not None
    return runner.following(replace(pins, weights=weights)) if is_pinned else runner


def _trained_values(runner: Runner, seen: Seen) -> Trace:
    values = seen.first_values("grad", "after", "average", "state", "buffer")
    values = Trace({key: value for key, value in values.items() if not (key.is_gradient and runner.rules.ignores(key))})
    for number, step in seen.steps.items():
        values.add("setting", {name: held.get(RATE) for name, held in step.settings.items()}, step=number, part=RATE)
    return values


def _skipped_steps(seen: Seen) -> dict[int, frozenset[str]]:
    """Without a scaler, a gradient that is not finite is a fault, even if the loop then skips its step."""
    steps = seen.steps.values()
    has_scaler = any(part.loss_scale or 0 < part.shrinkage < _UNSCALING for step in steps for part in step.parts)
    return {step.number: frozenset(step.settings) for step in steps if has_scaler and step.skipped}


def choices_of(runner: Runner, seen: Seen, routings: Sequence[Sequence[Routing]]) -> list[torch.Tensor]:
    """Whatever shows what the candidate chose: its routes, its integer outputs, and its calls of top-k."""
    calls: list[torch.Tensor] = []
    with contextlib.suppress(RunError):
        calls = over_ranks([run.choices for run in runner.observe(probe=True, output_grads={})])
    integers = [[t for t in own.local_results() if t.dtype in (torch.int32, torch.int64)] for own in seen.ranks]
    # The calls are in the order of the reference's own, so they are kept where they show the same.
    direct = proposed(routings[0]) + over_ranks(integers)
    direct = [one for one in direct if not any(torch.equal(one.flatten(), call.flatten()) for call in calls)]
    # Where many tokens flip at once, the right pairing looks best only after the reference has followed it.
    return [*direct, *calls, *(routes for pairing in routings[1:] for routes in proposed(pairing))]
