"""The gradients of a run that is over: those that were saved are judged, and those that were not are listed."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from parity.compare.output_pairing import like
from parity.compare.rules import Rules
from parity.errors import suggest
from parity.examples.weights import renamed, to_candidate
from parity.execution.observation import Observation
from parity.paths import grad_of
from parity.reference.record import Expectations
from parity.results.coverage import Gap

_WAIVER = "leave gradients out with checks=['forward'] (--checks forward for the command)"


def with_saved_gradients(
    observation: Observation, partners: Mapping[str, str], expected: Expectations, rules: Rules
) -> Observation:
    """`partners` has the runtime's name for each of the reference's outputs."""
    incoming, gaps = _incoming(observation.output_grads or {}, partners, expected, rules)
    saved = observation.input_grads | observation.weight_grads
    if not incoming:
        why, remedy = "the gradient that went into the outputs is unknown", f"Save that as grad(output), or {_WAIVER}."
        gaps += [Gap.undecided(grad_of(name), why, remedy) for name in saved]
    mapping = rules.weights or {}
    weights = to_candidate(expected.weights, mapping)
    due = {name: grad.real for name, grad in expected.input_grads.items() if grad is not None} | weights
    gaps += [
        Gap.undecided(
            grad_of(name), "the reference has no such gradient", f"{suggest(name, due)} Rename it, or {_WAIVER}."
        )
        for name in saved
        if name not in due
    ]
    if callable(mapping):
        lacking = [] if weights.keys() <= saved.keys() else list(expected.weight_grads)
    else:
        aliases = {name: names for names in expected.ties for name in names}
        lacking = [
            n for n in expected.weight_grads if not any(renamed(a, mapping) in saved for a in aliases.get(n, [n]))
        ]
    lacking += [name for name in expected.input_grads if name not in saved]
    grads = {name: like(due[name], grad, rules) for name, grad in saved.items() if name in due}
    return replace(
        observation,
        output_grads=incoming,
        input_grads={name: grad for name, grad in grads.items() if name not in weights},
        weight_grads={name: grad for name, grad in grads.items() if name in weights},
        uncompared=observation.uncompared | dict.fromkeys(map(grad_of, lacking), "it was not saved"),
        gaps=[*observation.gaps, *gaps],
    )


def _incoming(
    saved: Mapping[str, torch.Tensor], partners: Mapping[str, str], expected: Expectations, rules: Rules
) -> tuple[dict[str, torch.Tensor], list[Gap]]:
    """The gradient to feed into each output of the reference. Without any, that of a lone scalar loss is 1."""
    reals = {path: real for path, real in expected.output_tensors().items() if path in partners}
    losses = [path for path, real in reals.items() if real.numel() == 1 and real.is_floating_point()]
    if not saved and len(losses) == 1:
        return {losses[0]: torch.ones_like(reals[losses[0]])}, []
    found = {path: like(real, saved[partners[path]], rules) for path, real in reals.items() if partners[path] in saved}
    found = {path: grad.to(reals[path].dtype) for path, grad in found.items() if grad.shape == reals[path].shape}
    remedy = f"Save it under its output's name and in that shape, or {_WAIVER}."
    unused = [name for name in saved if name not in {partners[path] for path in found}]
    return found, [Gap.undecided(grad_of(name), "it fits no output", remedy) for name in unused]
