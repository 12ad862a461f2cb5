"""The verdict layer by layer: compare at each module, and then let the reference go on from the candidate's value."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from parity.compare.pair import Pair
from parity.compare.pairing import Pairing, is_private, pair_boundaries
from parity.compare.sharding import same_values
from parity.dtypes import rounding_unit
from parity.errors import RunError, as_run_error
from parity.examples.variations import CALL_BETWEEN, TWO_PASSES, without
from parity.execution.observation import Observation
from parity.execution.shards import Shard
from parity.execution.tracing import Boundary, is_boundary
from parity.paths import AFTER_CALL, grad_of, is_grad
from parity.reference.adoption import Adoption
from parity.reference.expected import Expected
from parity.reference.norms import size_of
from parity.reference.oracle import Oracle
from parity.reference.padding import token_mask
from parity.results.model import Comparison
from parity.results.text import listing
from parity.running.checks import run_checks
from parity.running.dump import narrowest
from parity.running.moved_boundaries import moved_boundaries
from parity.running.realignment import realigned
from parity.running.runner import Runner
from parity.suite.budgets import Noise
from parity.suite.case import PASSES, Case

# Layers are worth their cost if the plain floor is above this.
_LOW_FLOOR = 0.005
# A model of this few modules cannot hide much behind a floor of a few rounding units. A residual stream can.
_FEW_MODULES, _LOW_FLOOR_UNITS = 8, 6
_MOST_LOSSES = 5
NO_LAYERS = "the candidate showed no module and no intermediate value"


@dataclass
class LayerVerdict:
    """With no `pairs`, `why_not` says what kept the layers from being judged."""

    why_not: str = ""
    pairs: list[Pair] = field(default_factory=list)
    owners: dict[str, str] = field(default_factory=dict)
    """For each pair's tensor, the module whose own code computed it. The top-level module has the empty name."""
    spans: dict[str, list[str]] = field(default_factory=dict)
    """For each pair's tensor, the modules that were judged as one with that code."""
    boundaries: dict[str, Boundary] = field(default_factory=dict)
    paired: int = 0
    modules: int = 0
    same_program: bool = True
    """The hooks left the candidate's outputs as they were, bit for bit, so this verdict holds for the plain run too."""
    gaps: dict[str, float] = field(default_factory=dict)
    """How far each output of the plain run is from that of the run with hooks, as a share of its size."""
    oracle: Oracle | None = None
    their_names: dict[str, str] = field(default_factory=dict)
    """For each paired tensor, in the order of the reference, its name in a runtime that handed it in."""

    def place(self, path: str) -> str:
        """Where a tensor was computed, in words."""
        owner, span = self.owners[path] or "the top-level module", self.spans.get(path)
        return f"{owner} (with {listing(span, 3)})" if span else owner


def would_help(runner: Runner, comparisons: Sequence[Comparison]) -> bool:
    """Whether a pass with these `comparisons` would have a lower floor layer by layer."""
    if runner.job.case.tolerance is not None or len(runner.reference.modules) < 2:
        return False
    floors = [
        c.allowed for c in comparisons if c.check in PASSES and c.allowed and (c.allowed < 100 or not is_grad(c.tensor))
    ]
    quantized = runner.noise.weights or runner.noise.activations
    # A candidate that needed rounding samples to pass is one to look at more closely, whatever floor they gave.
    is_simple = len(runner.reference.modules) <= _FEW_MODULES and not runner.oracle.samples
    low = max(_LOW_FLOOR, is_simple * _LOW_FLOOR_UNITS * rounding_unit(runner.dtype))
    return bool(quantized) or max(floors, default=0.0) > low


def judge_layers(plain: Runner, unhooked: Sequence[Observation], passed: bool) -> LayerVerdict:
    """`passed` says that the run without hooks did. Then ranks that differ widely at a boundary do so by design."""
    runner = copy.copy(plain)
    runner.job = replace(
        plain.job, trace=True, checks=tuple(check for check in plain.job.checks if check in PASSES) or ("forward",)
    )
    # The hooks would take the modules' calls in between for further calls of the pass that is judged.
    runner.job = replace(runner.job, variation=without(runner.job.variation, [CALL_BETWEEN]))
    runner.job = runner.job if "backward" in runner.job.checks else replace(runner.job, output_grads={})
    if passed:
        # Only the last pass has hooks, so the reference could not follow the rounding of a gradient that two add up to.
        runner.job = replace(runner.job, variation=without(runner.job.variation, [TWO_PASSES]))
    runner.notes, runner.gaps, weights = [], [], plain.adoption.weights if plain.adoption else {}
    try:
        observed = runner.observe()
    except RunError as error:
        if not error.shrinkable:
            raise
        return LayerVerdict(f"the candidate does not run with hooks on its modules ({error.reason})")
    if not any(observation.trace for observation in observed):
        return LayerVerdict(NO_LAYERS)
    if plain.backend.lists_layers and (saved := narrowest(observed[0].trace.values(), plain.dtype)) != plain.dtype:
        # The reference goes on from values that were rounded to be saved, which the engine itself did not.
        runner.noise |= Noise(arithmetic=saved, output_dtype=saved)
    try:
        ours, callers = plain.oracle.boundaries(Adoption(weights))
    except Exception as error:
        return LayerVerdict(
            f"the reference does not run with hooks on its modules ({as_run_error(error, 'It').args[0]})"
        )

    def pair(values: Mapping[str, torch.Tensor]) -> Pairing:
        return pair_boundaries(values, observed, module_names(plain.job.case), plain.expected.padding_masks)

    # Values that no hook recorded may pair only by value, which a large fault before them spoils.
    is_handed_in = len(observed) == 1 and not observed[0].callers
    pairing = realigned(plain, observed[0], ours, pair) if is_handed_in and not passed else pair(ours)
    pairing = {key: replicas for key, replicas in pairing.items() if not (passed and is_private(replicas))}
    if not pairing:
        return LayerVerdict("no module of the candidate pairs with one of the reference, by name or by value")

    def judge() -> list[Pair]:
        proposals = runner.expected.choices.proposals or None
        runner.adoption = Adoption(
            weights, {key: _adopted(replicas[0].value, replicas[0].dtype) for key, replicas in pairing.items()}
        )
        runner.oracle = runner.consult(proposals)
        return run_checks(runner, observed, pairing).pairs

    pairs = judge()
    for backward in (False, True):
        if moved := moved_boundaries(runner, pairs, list(pairing), backward):
            pairing = {
                key: found
                for key, found in pairing.items()
                if key not in moved and not (is_grad(key) and key[5:-1] in moved)
            }
            if not pairing:
                return LayerVerdict("no module's boundary means the same on both sides")
            pairs = judge()
    if (plain.noise.weights or plain.noise.activations) and not plain.reference.is_streamed:
        plain.quantization["layers_that_lose_most"] = _losses(runner)
    verdict = _placed(pairs, pairing, list(ours), {(module, call): caller for module, call, caller in callers}, runner)
    verdict.same_program = all(same_outputs(*runs) for runs in zip(unhooked, observed, strict=True))
    verdict.gaps = _gaps(plain, unhooked[0], observed[0]) if len(observed) == 1 and not verdict.same_program else {}
    if is_handed_in:
        verdict.their_names = {str(Boundary.of(key)): _own_name(found[0].name) for key, found in pairing.items()}
    return verdict


def _gaps(plain: Runner, unhooked: Observation, hooked: Observation) -> dict[str, float]:
    gaps = {}
    for path, expected in plain.expected.outputs.items():
        one, other = unhooked.outputs.get(path), hooked.outputs.get(path)
        if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and isinstance(expected, Expected)):
            continue
        if one.shape == other.shape and expected.size.rms:
            gaps[path] = size_of(one, [other], expected.weight).rms / expected.size.rms
    return gaps


def _own_name(key: str) -> str:
    """What the runtime itself calls a value that it handed in."""
    boundary = Boundary.of(key)
    return boundary.tensor.removeprefix("output.") if boundary.tensor.startswith("output.") else boundary.module


def module_names(case: Case) -> Mapping[str, str]:
    """The candidate's names for the reference's modules, where the case gives any."""
    return case.modules or (case.weights if isinstance(case.weights, Mapping) else {})


def _adopted(value: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A sum over ranks was taken in float64. The ranks' own sum will be in their dtype."""
    return value.to(dtype or value.dtype)


def same_outputs(one: Observation, other: Observation) -> bool:
    values = [
        [value.local if isinstance(value, Shard) else value for value in o.outputs.values()] for o in (one, other)
    ]
    return all(
        same_values(a, b)
        for a, b in zip(*values, strict=False)
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    )


def _placed(
    pairs: list[Pair], pairing: Pairing, order: list[str], callers: Mapping[tuple[str, int], str], runner: Runner
) -> LayerVerdict:
    """The verdict, with the code that each tensor answers for."""
    called = {Boundary.of(key).module for key in order}
    judged = {b.module for b in map(Boundary.of, pairing) if b.is_leaving and not b.is_gradient}
    verdict = LayerVerdict(paired=len(judged), modules=len(called), oracle=runner.oracle)
    leaving = {(b.module, b.call, b.is_gradient) for b in map(Boundary.of, pairing) if b.is_leaving}
    # A module whose parts were judged adds only its own code to a span.
    parents = {name.rsplit(".", up)[0] for name in judged for up in range(1, name.count(".") + 1)}
    spans: dict[str, list[str]] = {}
    # The gradients of a module's weights also depend on the modules that its incoming gradient came through unjudged.
    behind: dict[str, list[str]] = {}
    pending: dict[bool, dict[str, None]] = {False: {}, True: {}}
    for key, boundary in zip(order, map(Boundary.of, order), strict=True):
        waiting = pending[boundary.is_gradient]
        if key in pairing and key in runner.expected.trace:
            spans[key] = list(waiting)
            waiting.clear()
        elif (
            boundary.is_leaving
            and (boundary.module, boundary.call, boundary.is_gradient) not in leaving
            and boundary.module not in parents
        ):
            waiting[boundary.module] = None
        elif boundary.is_gradient and not boundary.is_leaving:
            behind[boundary.module] = list(waiting)

    def owner_of(boundary: Boundary) -> str:
        return boundary.module if boundary.is_leaving else callers[boundary[:2]]

    # The weights and buffers of a module that was not paired answer to the span that it is part of.
    within = {module: owner_of(Boundary.of(key)) for key, span in reversed(spans.items()) for module in span}
    within |= dict.fromkeys(pending[False], "")
    holders = {grad_of(name): name.rpartition(".")[0] for name in runner.reference.parameters}
    state = {name + AFTER_CALL: name.rpartition(".")[0] for name in runner.reference.lasting_state()}
    holders |= {path: module for path, module in state.items() if module in runner.reference.modules}
    for pair in pairs:
        key, owner, span = pair.path, "", list(pending[is_grad(pair.path)])
        if is_boundary(key):
            boundary = Boundary.of(key)
            owner, span = owner_of(boundary), spans[key]
            pair.path = str(boundary)
            verdict.boundaries[pair.path] = boundary
        elif key in holders:
            module = holders[key]
            # The weights of a module that is never called, such as an attention's out_proj, are used by one above it.
            while module and module not in called:
                module = module.rpartition(".")[0]
            own = behind.get(module, []) if is_grad(key) else []
            owner, span = (module, own) if module in judged or module not in within else (within[module], [module])
        pair.check = "layers"
        verdict.pairs.append(pair)
        verdict.owners[pair.path], verdict.spans[pair.path] = owner, span
    return verdict


def _losses(runner: Runner) -> dict[str, float]:
    """The relative errors of the modules whose outputs move most from those that the original weights would give."""
    assert runner.adoption is not None
    values = {key: value for key, value in runner.adoption.values.items() if not is_grad(key)}
    original, losses = runner.oracle.boundaries(Adoption({}, values))[0], dict[str, float]()
    for key, real in original.items():
        if (boundary := Boundary.of(key)).is_leaving:
            valid = token_mask(real.shape, runner.expected.padding_masks)
            weight = None if valid is None else valid.double()
            if size := size_of(real, weight=weight).rms:
                loss = size_of(values[key], [real], weight).rms / size
                losses[boundary.module] = max(loss, losses.get(boundary.module, 0.0))
    return dict(sorted(losses.items(), key=lambda item: -item[1])[:_MOST_LOSSES])
