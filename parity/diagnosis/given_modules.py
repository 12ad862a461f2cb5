"""Causes that lie in what `check` was given: its two modules come with their own weights and dtypes."""

from collections.abc import Iterator, Sequence

import torch

from parity.checks.backend import Backend
from parity.common.arrays import same_values
from parity.common.dtypes import name_of, rounding_unit
from parity.results.parts import Failure, Finding
from parity.results.text import listing
from parity.suite.case import Case
from parity.trace.loading import Prebuilt
from parity.trace.model import Model, is_plain

_QUANTIZING = ("torchao.", "torch.ao.nn.quantized")


def given_findings(case: Case, backend: Backend, dtype: torch.dtype | None, failure: Failure) -> Iterator[Finding]:
    """`dtype` is the one that both sides were to be cast to, if any."""
    if not (isinstance(case.reference, Prebuilt) and isinstance(case.candidate, Prebuilt)):
        return
    reference, candidate = case.reference.model, case.candidate.model
    if dtype is None and any(words in failure.traceback for words in ("dtype", "scalar type", "Input type")):
        yield from _mixed_dtypes(case, reference, candidate)
    if backend.runs_modules and "/jax/_src/" in failure.traceback:
        yield Finding("backend", "JAX was handed torch's tensors. For a JAX candidate, give backend=parity_jax.Jax().")
    problems = {comparison.problem for comparison in failure.comparisons}
    if not problems or case.noise.weights or reference.is_streamed:
        return
    if _is_quantized(candidate) and not _is_quantized(reference):
        yield Finding(
            "weights",
            "The candidate has quantized weights. Declare their format, as in noise=parity.Noise(weights='int8'), "
            "with activations='int8' if it quantizes those too.",
        )
    elif case.weights is None and problems & {"values", "nonfinite", "token"}:
        yield from _other_weights(reference, candidate, failure.modules)


def _mixed_dtypes(case: Case, reference: Model, candidate: Model) -> Iterator[Finding]:
    parts = {
        "the reference's weights": reference.parameters.values(),
        "the candidate's weights": candidate.parameters.values(),
        "the inputs": case.inputs.tensors().values(),
    }
    found = {part: name_of(t.dtype) for part, held in parts.items() for t in reversed([*held]) if t.is_floating_point()}
    if len({*found.values()}) > 1:
        told = ", ".join(f"{name} in {part}" for part, name in found.items())
        yield Finding("dtype", f"The dtypes differ: {told}. Give dtype= to have them all cast to one.")


def _is_quantized(model: Model) -> bool:
    parts = (*model.modules.values(), *model.parameters.values())
    return any(type(part).__module__.startswith(_QUANTIZING) for part in parts)


def _other_weights(reference: Model, candidate: Model, wrong_modules: Sequence[str]) -> Iterator[Finding]:
    """A right port may fold a scale into a weight, so where the wrong modules are known, only theirs are named."""
    ours, theirs = reference.weights(), candidate.weights()
    names = [name for name in ours if name in theirs and _differ(ours[name], theirs[name])]
    if wrong_modules:
        within = tuple(f"{module}." for module in wrong_modules if module)
        names = [name for name in names if name.startswith(within) or "." not in name]
    if names:
        yield Finding(
            "weights",
            f"The two sides were given different values of {listing(names)}. If those should be the same, copy them "
            "first, as candidate.load_state_dict(reference.state_dict()) does.",
        )


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Either may be the other, rounded to a narrower dtype."""
    if not all(is_plain(t) and t.is_floating_point() and t.shape == one.shape for t in (one, other)):
        return False
    narrow = max(one.dtype, other.dtype, key=rounding_unit)
    return not same_values(one.detach().to("cpu", narrow), other.detach().to("cpu", narrow))
