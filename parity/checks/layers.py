"""The verdict layer by layer: compare at each module, and then let the reference go on from the candidate's value."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from parity.checks.example import Matches, match_example
from parity.checks.moved_boundaries import moved_boundaries
from parity.checks.quantized import is_quantized
from parity.checks.realignment import realigned
from parity.checks.runner import Runner
from parity.common import margins
from parity.common.dtypes import narrowest, rounding_unit
from parity.common.errors import RunError, as_run_error
from parity.common.keys import BOUNDARIES, RESULTS, Key
from parity.examples.variations import CALL_BETWEEN, TWO_PASSES, without
from parity.matching.boundaries import Pairing, is_private, pair_boundaries, within_a_step
from parity.matching.pair import Pair
from parity.matching.saved_values import Orders, in_the_references_order, with_inputs
from parity.reference.expectations import Expectations
from parity.reference.expected import Expected
from parity.reference.norms import size_of
from parity.reference.oracle import Oracle
from parity.reference.padding import token_mask
from parity.results.parts import Comparison
from parity.results.text import listing
from parity.suite.budgets import Noise
from parity.suite.case import PASSES, TRAINING, Case
from parity.trace.observation import Observation, keys_in
from parity.trace.trace import Trace

_MOST_LOSSES = 5
ATTENTION = re.compile(r"att(n|ention)\w*$")
"""The names that models give their modules of attention."""
NO_LAYERS = "the candidate showed no module and no intermediate value"


@dataclass
class LayerVerdict:
    """With no `pairs`, `why_not` says what kept the layers from being judged."""

    why_not: str = ""
    pairs: list[Pair] = field(default_factory=list)
    owners: dict[Key, str] = field(default_factory=dict)
    """For each pair, the module whose own code computed it. The top-level module has the empty name."""
    spans: dict[Key, list[str]] = field(default_factory=dict)
    """For each pair, the modules that were judged as one with that code."""
    paired: int = 0
    modules: int = 0
    same_program: bool = True
    """The hooks left the candidate's outputs as they were, bit for bit, so this verdict holds for the plain run too."""
    shifts: dict[Key, float] = field(default_factory=dict)
    """Otherwise, how far each output of the plain run is from that of the run with hooks, as a share of its size."""
    oracle: Oracle | None = None
    their_names: dict[Key, str] = field(default_factory=dict)
    """For each paired tensor, in the order of the reference, its name in a runtime that handed it in."""
    orders: Orders = field(default_factory=dict)
    """The outputs whose channels the runtime keeps in another order."""
    losses: dict[str, float] = field(default_factory=dict)
    """The modules whose outputs lose most to quantization."""

    def place(self, key: Key) -> str:
        """Where a tensor was computed, in words."""
        owner, span = self.owners[key] or "the top-level module", self.spans.get(key)
        return f"{owner} (with {listing(span, 3)})" if span else owner


def has_layers(comparison: Comparison) -> bool:
    """Whether the tensor comes out of the model's passes, so that its floor can be lowered layer by layer."""
    return comparison.check in PASSES or (comparison.check in TRAINING and comparison.key.role in ("loss", "grad"))


def would_help(runner: Runner, comparisons: Sequence[Comparison]) -> bool:
    """Whether a pass with these `comparisons` would have a lower floor layer by layer."""
    if runner.job.case.tolerance is not None or len(runner.reference.modules) < 2:
        return False
    floors = [
        c.allowed
        for c in comparisons
        if has_layers(c) and c.allowed and (c.allowed < margins.ZERO_IN_THEORY or not c.key.is_gradient)
    ]
    quantized = runner.noise.weights or runner.noise.activations
    # A candidate that needed rounding samples to pass is one to look at more closely, whatever floor they gave.
    is_simple = len(runner.reference.modules) <= margins.FEW_MODULES and not runner.oracle.samples
    low = max(margins.LOW_FLOOR, is_simple * margins.LOW_FLOOR_UNITS * rounding_unit(runner.dtype))
    return bool(quantized) or max(floors, default=0.0) > low


def judge_layers(plain: Runner, unhooked: Sequence[Observation], passed: bool) -> LayerVerdict:
    """`passed` says that the run without hooks did. Then ranks that differ widely at a boundary do so by design."""
    runner = _with_hooks(plain, passed)
    try:
        observed = runner.observe()
    except RunError as error:
        if not error.shrinkable:
            raise
        return LayerVerdict(f"the candidate does not run with hooks on its modules ({error.reason})")
    if not keys_in(observed, *BOUNDARIES):
        return LayerVerdict(NO_LAYERS)
    saved = narrowest(observed[0].trace.having(*BOUNDARIES).values(), plain.dtype)
    if plain.backend.lists_layers and saved != plain.dtype:
        # The reference goes on from values that were rounded to be saved, which the engine itself did not.
        runner = replace(runner, noise=runner.noise | Noise(arithmetic=saved, output_dtype=saved))
    try:
        ours = plain.oracle.boundaries()
    except Exception as error:
        why = as_run_error(error, "It").args[0]
        return LayerVerdict(f"the reference does not run with hooks on its modules ({why})")

    orders = Orders()
    if plain.backend.lists_layers:
        observed[0].trace, orders = in_the_references_order(observed[0].trace, ours.trace)

    def pair(values: Trace) -> Pairing:
        return pair_boundaries(values, observed, module_names(plain.job.case), plain.expected.padding_masks)

    # Values that no hook recorded may pair only by value, which a large fault before them spoils.
    is_handed_in = len(observed) == 1 and not observed[0].callers
    pairing = realigned(plain, observed[0], ours.trace, pair) if is_handed_in and not passed else pair(ours.trace)
    if plain.backend.lists_layers:
        pairing = with_inputs(pairing, observed[0].trace, ours.trace, margins.SAME if passed else margins.NEAR)
    pairing = {key: replicas for key, replicas in pairing.items() if not (passed and is_private(replicas))}
    seen = runner.gather(observed)
    if seen.steps:
        steps = [
            {k: pairing[k] for k in pairing if k.step == n} for n, step in seen.steps.items() if not step.overflowed
        ]
        pairing = {key: found for step in steps for key, found in within_a_step(step, ours.trace).items()}
    if not pairing:
        return LayerVerdict("no module of the candidate pairs with one of the reference, by name or by value")
    matches = match_example(runner, replace(seen, trace=Trace(seen.trace | pairing)))
    for backward in (False, True):
        if moved := moved_boundaries(matches.runner, matches.pairs, list(pairing), backward):
            pairing = {key: found for key, found in pairing.items() if moved.isdisjoint({key, key.to("boundary")})}
            if not pairing:
                return LayerVerdict("no module's boundary means the same on both sides")
            matches = match_example(matches.runner, replace(seen, trace=Trace(seen.trace | pairing)))
    verdict = _placed(matches, pairing, ours)
    verdict.orders = orders
    verdict.same_program = all(map(Observation.has_results_of, unhooked, observed))
    if len(observed) == 1 and not verdict.same_program:
        verdict.shifts = _shifts(plain.expected, unhooked[0].trace, observed[0].trace)
    if is_quantized(plain) and not plain.reference.is_streamed:
        verdict.losses = _losses(matches.runner)
    if is_handed_in:
        verdict.their_names = {key: _own_name(found[0].key or key) for key, found in pairing.items()}
    return verdict


def _with_hooks(plain: Runner, passed: bool) -> Runner:
    job = plain.job
    checks = tuple(check for check in job.checks if check in (*PASSES, *TRAINING)) or ("forward",)
    # The hooks would take the modules' calls in between for further calls of the pass that is judged.
    variation = without(job.variation, [CALL_BETWEEN])
    if passed:
        # Only the last pass has hooks, so the reference could not follow the rounding of a gradient that two add up to.
        variation = without(variation, [TWO_PASSES])
    grads = job.output_grads if "backward" in checks else {}
    return plain.with_job(hooked=True, checks=checks, variation=variation, output_grads=grads)


def _shifts(expected: Expectations, unhooked: Trace, hooked: Trace) -> dict[Key, float]:
    shifts = {}
    for key, wanted in expected.trace.having(*RESULTS).items():
        one, other = unhooked.get(key), hooked.get(key)
        if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and isinstance(wanted, Expected)):
            continue
        if one.shape == other.shape and wanted.size.rms:
            shifts[key] = size_of(one, [other], wanted.weight).rms / wanted.size.rms
    return shifts


def _own_name(key: Key) -> str:
    """What the runtime itself calls a value that it handed in."""
    return key.path.removeprefix("output.") if key.path.startswith("output.") else key.module


def module_names(case: Case) -> Mapping[str, str]:
    """The candidate's names for the reference's modules, where the case gives any."""
    return case.modules or (case.weights if isinstance(case.weights, Mapping) else {})


def _placed(matches: Matches, pairing: Pairing, ours: Observation) -> LayerVerdict:
    """The verdict, with the code that each tensor answers for. `ours` has every boundary of the reference."""
    runner, callers = matches.runner, {(module, call): caller for module, call, caller in ours.callers}
    called = {key.module for key in ours.trace}
    judged = {key.module for key in pairing if key.is_leaving and not key.is_gradient}
    verdict = LayerVerdict(paired=len(judged), modules=len(called), oracle=runner.oracle)
    leaving = {(key.module, key.call, key.is_gradient) for key in pairing if key.is_leaving}
    # A module whose parts were judged adds only its own code to a span.
    parents = {name.rsplit(".", up)[0] for name in judged for up in range(1, name.count(".") + 1)}
    spans: dict[Key, list[str]] = {}
    # The gradients of a module's weights also depend on the modules that its incoming gradient came through unjudged.
    behind: dict[str, list[str]] = {}
    # The modules that have run since the last paired boundary, going forward and going backward.
    unjudged: dict[bool, dict[str, None]] = {False: {}, True: {}}
    for key in ours.trace:
        waiting = unjudged[key.is_gradient]
        if key in pairing and key in runner.expected.trace:
            spans[key] = list(waiting)
            waiting.clear()
        elif key.is_leaving and (key.module, key.call, key.is_gradient) not in leaving and key.module not in parents:
            waiting[key.module] = None
        elif key.is_gradient and not key.is_leaving:
            behind[key.module] = list(waiting)

    def owner_of(key: Key) -> str:
        return key.module if key.is_leaving else callers[key.module, key.call]

    # The weights and buffers of a module that was not paired answer to the span that it is part of.
    within = {module: owner_of(key) for key, span in reversed(spans.items()) for module in span}
    within |= dict.fromkeys(unjudged[False], "")
    state = runner.reference.persistent_state()
    for pair in matches.pairs:
        if pair.key.step and pair.key.role not in (*BOUNDARIES, "loss", "grad"):
            continue
        key, module = pair.key, pair.key.path.rpartition(".")[0]
        owner, span = "", list(unjudged[key.is_gradient])
        if key.is_boundary:
            owner, span = owner_of(key), spans[key]
            if key.is_leaving and _follows_unseen_attention(
                key, caller := callers[key.module, key.call], pairing, ours
            ):
                owner, span = caller, [*span, key.module]
        elif key.role == "grad" or (
            key.role == "after_call" and key.path in state and module in runner.reference.modules
        ):
            # The weights of a module that is never called, such as an attention's out_proj, are used by one above it.
            while module and module not in called:
                module = module.rpartition(".")[0]
            own = behind.get(module, []) if key.is_gradient else []
            owner, span = (module, own) if module in judged or module not in within else (within[module], [module])
        pair.check = "layers"
        verdict.pairs.append(pair)
        verdict.owners[key], verdict.spans[key] = owner, span
    return verdict


def _follows_unseen_attention(key: Key, caller: str, pairing: Pairing, ours: Observation) -> bool:
    """Whether this is an output projection whose input was not paired, so that it answers for the attention too."""
    given = replace(key, path="input")
    if key.is_gradient or given in pairing or given not in ours.trace or not ATTENTION.search(caller):
        return False
    # What a module was handed as it came from another one has gone through no code of the caller's.
    earlier = itertools.takewhile(given.__ne__, ours.trace)
    value = ours.trace[given].flatten()
    return not any(torch.equal(ours.trace[other].flatten(), value) for other in earlier)


def _losses(runner: Runner) -> dict[str, float]:
    """The relative errors of the modules whose outputs move most from those that the original weights would give."""
    values, losses = runner.pins.values.having("boundary"), dict[str, float]()
    for key, real in runner.oracle.boundaries(weights={}, roundings={}, values=values).trace.items():
        if key in values and key.is_leaving:
            valid = token_mask(real.shape, runner.expected.padding_masks)
            weight = None if valid is None else valid.double()
            if size := size_of(real, weight=weight).rms:
                loss = size_of(values[key], [real], weight).rms / size
                losses[key.module] = max(loss, losses.get(key.module, 0.0))
    return dict(sorted(losses.items(), key=lambda item: -item[1])[:_MOST_LOSSES])
