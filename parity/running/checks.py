"""Runs a job's checks: each gets what it needs from the two sides, and hands that to `compare`."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from parity.compare import passes, sharding
from parity.compare.effects import side_effects
from parity.compare.pair import Found, Pair
from parity.compare.pairing import Pairing
from parity.compare.routes import Routing, match_routes, over_ranks, proposed, sift
from parity.errors import RunError
from parity.execution.observation import Observation
from parity.execution.shards import Shard
from parity.paths import covers
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.running.batching import batch
from parity.running.budgets import widen_budgets
from parity.running.decoding import decode, generate
from parity.running.kinks import conventions_of
from parity.running.quantized import adopt_weights
from parity.running.round_trip import round_trip
from parity.running.runner import Runner
from parity.running.training import beyond_the_steps, follow_steps, training
from parity.suite.case import PASSES


def _forward(runner: Runner, observed: Sequence[Observation]) -> Found:
    return passes.outputs(runner.expected, observed, runner.rules)


def _backward(runner: Runner, observed: Sequence[Observation]) -> Found:
    expected, rules = runner.expected, runner.rules
    yield from (detached := passes.detached_outputs(observed))
    if detached or not runner.job.output_grads:
        return
    if not any(own.input_grads or own.weight_grads for own in observed):
        # Outputs of the wrong shape kept the backward pass from running, so they are the fault to report.
        outputs = passes.outputs(expected, observed, rules, "backward")
        if broken := [item for item in outputs if isinstance(item, Pair) and item.structure]:
            yield from () if "forward" in runner.job.checks else broken
            return
    yield from passes.gradients(expected, observed, rules)


def _replicas(runner: Runner, observed: Sequence[Observation]) -> Found:
    results = list(sharding.replicas(runner.expected, observed, runner.rules))
    agree = all(result.passed for result in results)
    yield from results if agree else sharding.repeatable_only(results, observed, runner.observe(), runner.rules)


CHECKS: dict[str, Callable[[Runner, Sequence[Observation]], Found]] = {
    "forward": _forward,
    "backward": _backward,
    "replicas": _replicas,
    "round_trip": round_trip,
    "decode": decode,
    "generate": generate,
    "training": training,
    "resume": training,
}


@dataclass
class Verdict:
    """How one run of the candidate compares. The `pairs` hold the tensors behind the `comparisons`."""

    pairs: list[Pair] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    routings: list[Routing] = field(default_factory=list)


def run_checks(runner: Runner, observed: Sequence[Observation], pairing: Pairing | None = None) -> Verdict:
    """With a `pairing`, the tensors at the boundaries of modules are compared too."""

    def collect() -> tuple[list[Pair | Comparison | Gap | str], list[Pair], list[list[Routing]]]:
        found: list[Pair | Comparison | Gap | str] = [
            pair
            for pair in passes.boundaries(runner.expected, pairing or {})
            if not covers(runner.job.uncompared, pair.path)
        ]
        found += [item for name in runner.job.checks if name in CHECKS for item in CHECKS[name](runner, observed)]
        for name in [name for name in runner.job.checks if name in PASSES][:1]:
            found += side_effects(runner.expected, observed, runner.rules, name)
        pairs = [item for item in found if isinstance(item, Pair)]
        return found, pairs, match_routes(observed, runner.expected, runner.job.inputs)

    quantized = (runner.noise.weights or runner.noise.activations) and not (runner.job.trace or runner.job.is_training)
    if runner.job.is_training:
        follow_steps(runner, observed)
    if (incoming := observed[0].output_grads) is not None and not runner.job.trace:
        checks = runner.job.checks if incoming else ("forward",)
        runner.job = replace(runner.job, output_grads=incoming, checks=checks)
        runner.oracle = runner.consult()
    weights = adopt_weights(runner, observed) if quantized else []
    found, pairs, pairings = collect()
    differs = any(routing.wrong for routing in pairings[0]) or any(pair.excess() > 1 for pair in pairs)
    if differs and runner.expected.choices.made:
        runner.oracle = runner.consult(_proposals(runner, observed, pairings))
        found, pairs, pairings = collect()
    widen_budgets(pairs, runner.oracle)
    if (
        runner.job.conventions is None
        and _only_gradients_differ(pairs)
        and (taken := conventions_of(pairs, runner.oracle))
    ):
        runner.job = replace(runner.job, conventions=taken)
        runner.oracle = runner.consult(runner.expected.choices.proposals or None)
        runner.notes.append(
            "At a kink or a tied maximum, the reference took the valid gradient that the candidate took."
        )
        found, pairs, pairings = collect()
        widen_budgets(pairs, runner.oracle)
    if any(pair.tolerance is None for pair in pairs):
        runner.oracle.measure_jumps()
    judged = [item for item in found if isinstance(item, Pair | Comparison)]
    comparisons = [item.comparison() if isinstance(item, Pair) else item for item in judged]
    # This one has runs and budgets of its own.
    comparisons += batch(runner, observed, run_checks) if "batch" in runner.job.checks else ()
    if runner.job.is_training and all(comparison.passed for comparison in comparisons):
        further = list(beyond_the_steps(runner, observed, pairs, lambda *run: run_checks(*run).pairs))
        found, comparisons = found + further, comparisons + [item for item in further if isinstance(item, Comparison)]
    routings, unpaired = sift(pairings[0], failing=not all(comparison.passed for comparison in comparisons))
    runner.gaps += [*(item for item in found if isinstance(item, Gap)), *unpaired]
    runner.notes += [item for item in found if isinstance(item, str)]
    return Verdict(
        pairs, [*weights, *(routing.comparison(runner.job.checks[0]) for routing in routings), *comparisons], routings
    )


def _only_gradients_differ(pairs: Sequence[Pair]) -> bool:
    return {
        pair.check for pair in pairs if (pair.excess() > 1 if pair.tolerance is None else not pair.comparison().passed)
    } == {"backward"}


def _proposals(
    runner: Runner, observed: Sequence[Observation], pairings: Sequence[Sequence[Routing]]
) -> list[torch.Tensor]:
    """Whatever shows what the candidate chose: its routes, its integer outputs, and its calls of top-k."""
    calls: list[torch.Tensor] = []
    with contextlib.suppress(RunError):
        calls = over_ranks([run.choices for run in runner.observe(probe=True, output_grads={})])
    outputs = [[o.local if isinstance(o, Shard) else o for o in run.outputs.values()] for run in observed]
    integers = [[o for o in run if getattr(o, "dtype", None) in (torch.int32, torch.int64)] for run in outputs]
    # The calls are in the order of the reference's own, so they are kept where they show the same.
    direct = proposed(pairings[0]) + over_ranks(integers)
    direct = [one for one in direct if not any(torch.equal(one.flatten(), call.flatten()) for call in calls)]
    # Where many tokens flip at once, the right pairing looks best only after the reference has followed it.
    return [*direct, *calls, *(routes for pairing in pairings[1:] for routes in proposed(pairing))]
