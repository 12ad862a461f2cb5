"""The gradients of a run that is over: those that were saved are judged, and those that were not are listed."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from parity.common.errors import suggest
from parity.common.keys import GRADIENTS, Key
from parity.common.paths import grad_of
from parity.examples.weights import renamed, to_candidate
from parity.matching.output_pairing import like
from parity.matching.rules import Rules
from parity.reference.expectations import Expectations
from parity.results.coverage import Gap
from parity.trace.observation import Observation

_WAIVER = "leave gradients out with checks=['forward'] (--checks forward for the command)"


def with_saved_gradients(
    observation: Observation, partners: Mapping[str, str], expected: Expectations, rules: Rules
) -> Observation:
    """`partners` has the runtime's name for each of the reference's outputs."""
    incoming, gaps = _incoming(observation.output_grads or {}, partners, expected, rules)
    saved = {**observation.input_grads, **observation.weight_grads}
    if not incoming:
        why, remedy = "the gradient that went into the outputs is unknown", f"Save that as grad(output), or {_WAIVER}."
        gaps += [Gap.undecided(grad_of(name), why, remedy) for name in saved]
    mapping = rules.weights or {}
    weights = to_candidate(expected.weights, mapping)
    of_inputs, of_weights = expected.trace.having("input_grad"), expected.trace.having("grad")
    wanted = {key.path: real for key, real in expected.tensors("input_grad").items()} | weights
    gaps += [
        Gap.undecided(
            grad_of(name), "the reference has no such gradient", f"{suggest(name, wanted)} Rename it, or {_WAIVER}."
        )
        for name in saved
        if name not in wanted
    ]
    if callable(mapping):
        lacking = [] if weights.keys() <= saved.keys() else list(of_weights)
    else:
        lacking = [k for k in of_weights if not any(renamed(n, mapping) in saved for n in expected.aliases_of(k.path))]
    lacking += [key for key in of_inputs if key.path not in saved]
    trace = observation.trace.without(*GRADIENTS)
    for name in [name for name in saved if name in wanted]:
        trace[Key("grad" if name in weights else "input_grad", name)] = like(wanted[name], saved[name], rules)
    return replace(
        observation,
        trace=trace,
        output_grads=incoming,
        uncompared=observation.uncompared | dict.fromkeys(lacking, "it was not saved"),
        gaps=[*observation.gaps, *gaps],
    )


def _incoming(
    saved: Mapping[str, torch.Tensor], partners: Mapping[str, str], expected: Expectations, rules: Rules
) -> tuple[dict[str, torch.Tensor], list[Gap]]:
    """The gradient to feed into each output of the reference. Without any, that of a lone scalar loss is 1."""
    reals = {key.path: real for key, real in expected.tensors("output").items() if key.path in partners}
    losses = [path for path, real in reals.items() if real.numel() == 1 and real.is_floating_point()]
    if not saved and len(losses) == 1:
        return {losses[0]: torch.ones_like(reals[losses[0]])}, []
    found = {path: like(real, saved[partners[path]], rules) for path, real in reals.items() if partners[path] in saved}
    found = {path: grad.to(reals[path].dtype) for path, grad in found.items() if grad.shape == reals[path].shape}
    remedy = f"Save it under its output's name and in that shape, or {_WAIVER}."
    unused = [name for name in saved if name not in {partners[path] for path in found}]
    return found, [Gap.undecided(grad_of(name), "it fits no output", remedy) for name in unused]
