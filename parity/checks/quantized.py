"""A quantized candidate raises two questions: whether its kernels are right, and what its format costs."""

from collections.abc import Iterator
from typing import Any

import torch

from parity.checks.runner import Runner
from parity.common.errors import RunError, as_run_error, suggest
from parity.examples.inputs import rounded
from parity.matching.match import Found
from parity.matching.seen import Seen
from parity.results.notes import Note
from parity.trace.dequantizing import declared_weights
from parity.trace.job import Job
from parity.trace.loading import build_candidate
from parity.trace.observation import Replica
from parity.verdict.quantization import cost_at_logits, judge_weight


def is_quantized(runner: Runner) -> bool:
    return bool(runner.noise.weights or runner.noise.activations) and not runner.job.is_training


def with_declared_weights(job: Job, seen: Seen) -> Seen:
    """An `Execution` calls the case's `dequantize` by itself. For any other runtime, that is done here."""
    if job.case.dequantize is None or seen.ranks[0].ran_in_torch:
        return seen
    try:
        declared = declared_weights(job.case, build_candidate(job))
    except Exception as error:
        raise as_run_error(error, "dequantize") from None
    seen.trace.add("dequantized", {name: [Replica(value)] for name, value in declared.items()})
    return seen


def _matrices(runner: Runner, seen: Seen) -> Iterator[tuple[str, Replica, torch.Tensor | None]]:
    """Each dequantized matrix of the candidate. One that is to be judged comes with its original."""
    job, parameters = runner.job, runner.reference.parameters
    for name, found in seen.trace.named("dequantized").items() if is_quantized(runner) else ():
        replicas = [replica for replica in found if replica.value is not None]
        if name not in parameters or any(replica.value.shape != parameters[name].shape for replica in replicas):
            if job.case.dequantize is None:
                continue
            shape = tuple(parameters[name].shape) if name in parameters else None
            fix = suggest(name, parameters) if shape is None else f"The reference's has the shape {shape}."
            raise RunError(f"dequantize returned {name!r}, which fits no parameter of the reference. {fix}")
        original = rounded(parameters[name].detach().cpu(), job.dtype)
        for replica in replicas if original.ndim > 1 else ():
            is_settled = torch.equal(replica.value.to(original), original) or runner.rules.ignores(name)
            yield name, replica, None if is_settled else original


def pinned_weights(runner: Runner, seen: Seen) -> dict[str, torch.Tensor]:
    """If all matrices are as they were, the candidate quantizes them as it runs, and that has to be simulated."""
    if all(original is None for _, _, original in _matrices(runner, seen)):
        return {}
    stored = {name: replica.value for name, replica, _ in _matrices(runner, seen)}
    return {name: stored[name] for name in runner.reference.parameters if name in stored}


def stored_weights(runner: Runner, seen: Seen) -> Found:
    """Judge the candidate's dequantized weights against the originals."""
    for name, replica, original in _matrices(runner, seen):
        if original is not None:
            stored_as = seen.ranks[0].formats.get(name, runner.noise)
            yield judge_weight(name, original, replica.value, list(replica.ranks), stored_as)
    if pinned := runner.pins.weights:
        yield (
            "The reference went on from the candidate's dequantized weights, so the floor is that of the kernels. "
            "The weights were judged by what their format must lose, and a smaller error in them cannot be seen."
        )
    if runner.noise.weights and is_quantized(runner):
        yield Note(
            "The stored values of {} could not be read, so their rounding was simulated. "
            "With dequantize= the verdict is much sharper.",
            tuple(
                name for name, weight in runner.reference.parameters.items() if weight.ndim > 1 and name not in pinned
            ),
        )


def cost_of_format(runner: Runner, seen: Seen) -> dict[str, Any]:
    """What the candidate loses at its logits. The `runner` must still have the original weights."""
    # A stage starts from the candidate's hidden state, and so shows only its own share of the loss.
    if not is_quantized(runner) or runner.reference.is_streamed:
        return {}
    of_tokens = not any(tensor.is_floating_point() for tensor in runner.job.inputs.tensors().values())
    return next(cost_at_logits(runner.expected.outputs, seen.ranks[0].outputs, of_tokens), {})
