"""A quantized candidate raises two questions: whether its kernels are right, and what its format costs."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from parity.compare.quantization import cost_at_logits, judge_weight
from parity.errors import RunError, as_run_error, suggest
from parity.examples.inputs import rounded
from parity.execution.loading import build_candidate
from parity.execution.observation import Observation, names_in, replicas_of
from parity.execution.quantized import declared_weights
from parity.reference.adoption import Adoption
from parity.results.model import Comparison
from parity.results.text import listing
from parity.running.runner import Runner


def adopt_weights(runner: Runner, observed: Sequence[Observation]) -> list[Comparison]:
    """Judge the candidate's dequantized weights against the originals, and have the reference go on from them."""
    job, parameters = runner.job, runner.reference.parameters
    # A stage starts from the candidate's hidden state, and so shows only its own share of the loss.
    if runner.adoption is None and not runner.reference.is_streamed:
        of_tokens = not any(tensor.is_floating_point() for tensor in job.inputs.tensors().values())
        runner.quantization = next(cost_at_logits(runner.expected.outputs, observed[0].outputs, of_tokens), {})
    if job.case.dequantize is not None and not observed[0].ran_in_torch:
        try:
            declared = declared_weights(job.case, build_candidate(job))
        except Exception as error:
            raise as_run_error(error, "dequantize") from None
        observed = [replace(observed[0], dequantized=observed[0].dequantized | declared)]
    comparisons, weights = [], {}
    for name in names_in(observed, "dequantized"):
        replicas = [r for r in replicas_of(observed, "dequantized", name) if r.value is not None]
        if name not in parameters or any(replica.value.shape != parameters[name].shape for replica in replicas):
            if job.case.dequantize is not None:
                fix = (
                    f"The reference's has the shape {tuple(parameters[name].shape)}."
                    if name in parameters
                    else suggest(name, parameters)
                )
                raise RunError(f"dequantize returned {name!r}, which fits no parameter of the reference. {fix}")
            continue
        original = rounded(parameters[name].detach().cpu(), job.dtype)
        for replica in replicas if original.ndim > 1 else ():
            weights[name] = replica.value
            if not (torch.equal(replica.value.to(original), original) or runner.rules.ignores(name)):
                comparisons.append(judge_weight(name, original, replica.value, list(replica.ranks), runner.noise))
    # If all are as they were, the candidate quantizes them as it runs, and that has to be simulated.
    weights = {name: weights[name] for name in parameters if name in weights and comparisons}
    if weights and runner.adoption is None:
        runner.adoption = Adoption(weights=weights)
        runner.oracle = runner.consult()
        runner.notes.append(
            "The reference went on from the candidate's dequantized weights, so the floor is that of the kernels. "
            "The weights were judged by what their format must lose, and a smaller error in them cannot be seen."
        )
    if runner.noise.weights and (
        hidden := [n for n, weight in parameters.items() if weight.ndim > 1 and n not in weights]
    ):
        runner.notes.append(
            f"The stored values of {listing(hidden)} could not be read, so their rounding was simulated. "
            "With dequantize= the verdict is much sharper."
        )
    return comparisons
