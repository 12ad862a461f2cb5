"""Questions about a failure that take another run to answer."""

import math
from dataclasses import replace
from typing import Any

import torch

from parity.checks.example import CHECKS
from parity.checks.runner import Runner
from parity.checks.trial import Trial
from parity.common.dtypes import name_of, rounding_unit
from parity.diagnosis.modules import usage
from parity.diagnosis.patterns import Mismatch
from parity.examples.seeds import generator
from parity.matching.pair import Pair
from parity.reference.expected import Expected
from parity.reference.norms import as_real
from parity.results.parts import Finding
from parity.results.text import listing
from parity.suite.budgets import Noise
from parity.suite.case import PASSES

_NUDGE = 0.01
_FEWEST = 16
_FEW_UNITS = 4
# To declare a dtype whose rounding is this much coarser than the error would hide too much.
_FAR_FINER = 1 / 30


def wrong_values(trial: Trial) -> list[Pair]:
    return [pair for pair in trial.failing_pairs() if pair.structure is None and isinstance(pair.expected, Expected)]


def _rerun(runner: Runner, **changes: Any) -> dict[tuple[str, tuple[int, ...]], Pair]:
    """The outputs and gradients of another run of the candidate, by path and ranks. They are not judged."""
    observed = runner.observe(checks=(checks := tuple(c for c in runner.job.checks if c in PASSES)), **changes)
    seen = runner.gather(observed)
    pairs = [item for name in checks for item in CHECKS[name](runner, seen) if isinstance(item, Pair)]
    return {(pair.path, pair.replica.ranks): pair for pair in pairs if pair.structure is None}


def unrepeatable_candidate(trial: Trial) -> Finding | None:
    # Other random streams would show nothing amiss where the reference draws from them too.
    again = _rerun(trial.runner, attempt=0 if trial.runner.oracle.random else 1)
    moved = [
        pair.path
        for pair in wrong_values(trial)
        if (other := again.get((pair.path, pair.replica.ranks)))
        and pair.expected.error_of(other.actual, as_real(pair.actual).double()) / pair.expected.allowed() > 1
    ]
    if not moved:
        return None
    return Finding(
        "nondeterministic",
        f"{listing(list(dict.fromkeys(moved)))} differs between two runs of the candidate on the same values. Look for "
        "dropout left on, uninitialized memory, or a race.",
    )


def lower_precision(trial: Trial) -> Finding | None:
    """Whether the candidate rounds more coarsely than was asked.

    An error of the right size is not enough, since a slightly wrong formula has one too. The candidate must be seen to
    compute in that dtype, or its error must be rounding by nature: unrelated to the error at a nearby input.
    """
    pairs = wrong_values(trial)
    if len(pairs) != len(trial.failing_pairs()) or any(
        pair.error.rms > 0.3 * pair.expected.size.rms > pair.expected.allowed().rms for pair in pairs
    ):
        return None
    coarser = ([torch.float32] if trial.runner.dtype == torch.float64 else []) + [torch.float16, torch.bfloat16]
    seen = [
        dtype for dtype in coarser if any(dtype in o.dtypes for o in trial.runner.observe(probe=True, output_grads={}))
    ]
    is_stored = trial.runner.backend.builds_once
    if not pairs or not (seen or (_is_scattered(trial, pairs) if is_stored else _is_rounding(trial, pairs))):
        return None
    for dtype in seen or coarser:
        case = replace(trial.job.case, noise=trial.job.case.noise | Noise(arithmetic=dtype))
        coarse = trial.variant(case=case)
        if all(comparison.passed for comparison in coarse.judge(trial.observations)) and not _hides_a_fault(
            coarse, dtype
        ):
            could_be_tf32 = dtype == torch.float16 and not seen and _may_use_tf32(trial)
            largest = max(pair.error.rms / (pair.expected.size.rms or math.inf) for pair in pairs)
            if not (seen or could_be_tf32) and largest < _FAR_FINER * rounding_unit(dtype):
                return Finding(
                    "lower_precision",
                    "The error behaves like rounding, as from a less exact formula, and is far smaller than that of "
                    f"{name_of(dtype)}. If it is intended, bound it with "
                    "tolerance=parity.Tolerance(atol=..., rtol=...).",
                )
            name = name_of(dtype) + (" or TF32" if could_be_tf32 else "")
            cause = "autocast or TF32" if could_be_tf32 else "autocast" if seen else "a cast, or a less exact formula"
            declared = (
                "tf32=True"
                if could_be_tf32
                else f"{'autocast' if seen and dtype.itemsize == 2 else 'arithmetic'}={dtype}"
            )
            option = f"noise=parity.Noise({declared})"
            if is_stored:
                has_layers = trial.layers is not None and trial.layers.pairs
                cause = "an engine that multiplies in that" + (
                    "" if has_layers else ", or a slightly different formula"
                )
                option += f", or --noise {declared.replace('torch.', '')} in the command"
            if trial.runner.backend.lists_layers and all(_holds_only(pair.actual, dtype) for pair in pairs):
                option = f"dtype={dtype}, or --dtype {name_of(dtype)} in the command"
            return Finding(
                "lower_precision",
                f"The candidate is right to {name} accuracy, where {name_of(trial.runner.dtype)} was asked, as from "
                f"{cause}. If that is intended, declare it with {option}.",
            )
    return None


def _holds_only(values: torch.Tensor, dtype: torch.dtype) -> bool:
    return values.is_floating_point() and torch.equal(values.to(dtype).to(values.dtype), values)


def _is_scattered(trial: Trial, pairs: list[Pair]) -> bool:
    """A stored candidate cannot run again. Its error is rounding if it has no pattern and arises everywhere."""
    if any(Mismatch(pair.replica, pair.expected, [], 1).pattern() for pair in pairs):
        return False
    if trial.job.case.layers is False or len(trial.reference.modules) < 2 or not (layers := trial.judge_layers()).pairs:
        return True
    parameters = trial.reference.parameters
    matrices = {name.rpartition(".")[0] for name, weight in parameters.items() if weight.ndim > 1}
    spans = {key: {owner, *layers.spans[key]} for key, owner in layers.owners.items()}
    products = [pair for pair in layers.pairs if matrices & spans[pair.key]]
    return 2 * sum(usage(pair) > 1 for pair in products) > len(products)


def _hides_a_fault(coarse: Trial, dtype: torch.dtype) -> bool:
    """A module that is plainly wrong may move the model's output no more than rounding to `dtype` would."""
    if coarse.job.case.layers is False or len(coarse.reference.modules) < 2:
        return False
    coarse.judge_layers()
    return any((comparison.error or 0) > _FEW_UNITS * rounding_unit(dtype) for comparison in coarse.mismatches)


def _may_use_tf32(trial: Trial) -> bool:
    """Only matrix products and convolutions of float32 tensors on a GPU can."""
    devices = [trial.runner.backend.details().get("device"), *(t.device for t in trial.job.inputs.tensors().values())]
    on_gpu = any(str(device).startswith(("cuda", "xpu")) for device in devices)
    return on_gpu and trial.runner.dtype == torch.float32 and trial.runner.oracle.has_products


def _is_rounding(trial: Trial, pairs: list[Pair]) -> bool:
    def nudged(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        factor = 1 - _NUDGE * torch.rand(tensor.shape, generator=generator(trial.job.seed, f"nudge {name}"))
        return tensor.detach() * factor.to(tensor)

    first = {id(tensor): name for name, tensor in trial.job.weights.items()}
    weights = {name: nudged(first[id(tensor)], tensor) for name, tensor in trial.job.weights.items()}
    nearby = _rerun(trial.variant(inputs=trial.job.inputs.map(nudged), weights=weights).runner)
    pair = max(pairs, key=lambda pair: (pair.check == "forward", pair.actual.numel()))
    other = nearby.get((pair.path, pair.replica.ranks))
    if other is None or pair.actual.numel() < _FEWEST:
        return False
    here, there = (p.expected.gaps(p.actual).flatten() for p in (pair, other))
    alike_in_size = 0.3 < float(here.norm() / there.norm()) < 3
    return alike_in_size and float(here @ there) < 0.7 * float(here.norm() * there.norm())
