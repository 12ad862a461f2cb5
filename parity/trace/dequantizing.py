"""The values that a quantized candidate's weight matrices stand for."""

from collections.abc import Mapping

import torch

from parity.common.arrays import as_tensor, is_foreign_array
from parity.common.errors import RunError
from parity.examples.weights import renamed
from parity.suite.case import Case, StateDict
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.model import Model, is_plain
from parity.trace.shards import is_dtensor


def dequantized_weights(candidate: Model, job: Job) -> StateDict:
    """By the reference's names. Weights that are stored in a form that is not known here are left out."""
    case, known = job.case, _known_weights(candidate, job.case)
    if case.dequantize is None:
        return known
    found = declared_weights(case, candidate.target)
    # The function need not return what was left unquantized, such as an embedding or a head.
    originals = case.reference.model.weights() if isinstance(case.reference, Prebuilt) else job.weights
    return {name: w for name, w in known.items() if name in originals and w.shape == originals[name].shape} | found


def declared_weights(case: Case, candidate: object) -> StateDict:
    """What the case's `dequantize` makes of the candidate."""
    assert case.dequantize is not None
    with torch.no_grad():
        found = case.dequantize(candidate)
    if isinstance(found, Mapping):
        found = {name: as_tensor(value) if is_foreign_array(value) else value for name, value in found.items()}
    if not (isinstance(found, dict) and all(isinstance(value, torch.Tensor) for value in found.values())):
        raise RunError(
            f"dequantize returned a {type(found).__name__}. Return a dict from the reference's names to tensors."
        )
    return found


def _known_weights(candidate: Model, case: Case) -> StateDict:
    if callable(case.weights):
        return {}
    weights: dict[str, torch.Tensor | None] = {}
    for name, weight in candidate.parameters.items():
        if weight.ndim > 1 and weight.is_floating_point() and weight.element_size() > 1:
            # torchao's weights are subclasses of Tensor. A plain one may have been rounded to the format's values.
            weights[name] = weight if is_plain(weight) or is_dtensor(weight) else _dequantized(weight)
    for name, module in candidate.modules.items():
        # torch's own quantized modules unpack their weight when it is called for.
        if type(module).__module__.startswith("torch.ao.") and callable(unpack := getattr(module, "weight", None)):
            weights[f"{name}.weight".lstrip(".")] = _dequantized(unpack())
    back = {theirs: ours for ours, theirs in (case.weights or {}).items()}
    return {renamed(name, back): weight for name, weight in weights.items() if weight is not None}


def _dequantized(weight: torch.Tensor) -> torch.Tensor | None:
    try:
        with torch.no_grad():
            values = weight.dequantize()
    except (NotImplementedError, RuntimeError):  # Some packed formats can only be multiplied with.
        return None
    return values if is_plain(values) else None
