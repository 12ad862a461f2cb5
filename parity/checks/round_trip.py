"""The `round_trip` check: the weights that the candidate gives back must rebuild a model that gives its outputs."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from parity.checks.first_run import start_runner
from parity.checks.passes import forward
from parity.checks.runner import Runner
from parity.checks.widening import widen_budgets
from parity.common.arrays import same_values
from parity.common.errors import RunError, as_run_error
from parity.common.keys import RESULTS, Key
from parity.examples.variations import REPEATED_CALLS
from parity.examples.weights import to_candidate, to_reference
from parity.matching.match import Found, match
from parity.matching.pair import Pair
from parity.matching.seen import Seen
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.results.text import listing
from parity.suite.case import StateDict
from parity.verdict.equality import weights_read_back
from parity.verdict.judge import judge


def round_trip(runner: Runner, seen: Seen) -> Found:
    job = runner.job
    if runner.noise.weights:
        return
    loaded = {name: value.detach().cpu() for name, value in to_candidate(job.weights, job.case.weights).items()}
    comparisons, gathered = weights_read_back(loaded, runner.expected, seen, runner.rules)
    yield from comparisons
    if not gathered:
        return
    try:
        exported = runner.backend.export(gathered, job)
    except Exception as error:
        raise as_run_error(error, "The export") from None
    yield from _exported(runner, seen, *exported) if exported else _rebuilt(runner, seen, loaded | gathered)


def _exported(runner: Runner, seen: Seen, model: torch.nn.Module | None, state: StateDict) -> Found:
    """The candidate's own conversion must load strictly, and the model must then give the candidate's outputs."""
    job, result = runner.job, Comparison.of("round_trip", Key("other", "exported state dict"))
    with contextlib.ExitStack() as cleanup:
        if model is None:
            blank = runner.backend.load_reference(replace(job, weights={}, seed=job.seed + 1))
            cleanup.enter_context(blank.cleanup)
            if not isinstance(blank.target, torch.nn.Module):
                raise RunError("The reference is no nn.Module, so the export must return (model, state_dict).")
            model = blank.target
        try:
            model.load_state_dict(state, strict=True)
        except RuntimeError as error:
            yield replace(result, problem="structure", detail=" ".join(str(error).split()))
            return
        yield result
        case = replace(job.case, reference=lambda: model, redraw=False, weights=None, layout={})
        try:
            found = list(_agreement(runner, seen, case=case, weights={}))
        except RunError as error:
            reason = error.reason.replace("The reference", "The exported model", 1)
            raise RunError(reason, error.detail, error.shrinkable) from None
    other = [
        name for name, value in state.items() if name not in job.weights or not same_values(value, job.weights[name])
    ]
    hint = f"differs from the reference in {listing(other)}" if other else "has the right weights, so check its config"
    for item in found:
        if isinstance(item, Comparison) and not item.passed:
            item.detail = f"the exported model does not give this. It {hint}. {item.detail}".strip()
        yield item


def _rebuilt(runner: Runner, seen: Seen, gathered: StateDict) -> Found:
    """A fresh reference with the gathered weights must give the candidate's outputs."""
    job, mapping = runner.job, runner.job.case.weights
    weights = to_reference(gathered, job.weights, mapping)
    if callable(mapping):
        # Differentiating a mapping that only rearranges inverts it, up to how often it uses each element.
        uses = to_reference({name: torch.ones_like(value) for name, value in gathered.items()}, job.weights, mapping)
        weights = {name: value / uses[name] for name, value in weights.items()}
        again = to_candidate(job.weights | weights, mapping)
        if not all(same_values(again[name].detach().cpu(), value) for name, value in gathered.items()):
            yield Gap.unavailable(
                "a fresh reference with the weights read back", "the weight mapping cannot be inverted"
            )
            return
    yield from _agreement(runner, seen, weights=job.weights | weights)


def _agreement(runner: Runner, seen: Seen, **changes: Any) -> Found:
    """Compare the candidate's outputs with those of the reference of a job with these `changes`."""
    # A reference with state must make all the calls again, and some of them belong to the backward pass.
    if runner.assumes_no_state or not REPEATED_CALLS & {*runner.job.variation}:
        changes |= {"checks": ("forward",), "output_grads": {}}
    job = runner.with_job(**changes).reference_job()
    fresh = start_runner(runner.backend, job, runner.cache if job.case is runner.job.case else None)
    fresh.close()
    results = fresh.expected.tensors(*RESULTS)
    unchanged = all(same_values(results.get(key), real) for key, real in runner.expected.tensors(*RESULTS).items())
    if unchanged or runner.expected.choices.followed:
        # The example's own record then stands for the fresh one, and `forward` may already have covered it.
        found = [] if "forward" in runner.job.checks else list(forward(runner, seen))
    else:
        found = list(match(fresh.expected, seen, runner.rules, *RESULTS))
        widen_budgets([item for item in found if isinstance(item, Pair)], fresh.oracle)
        found = [judge(item) if isinstance(item, Pair) else item for item in found]
    yield from (replace(item, check="round_trip") if isinstance(item, Pair | Comparison) else item for item in found)
