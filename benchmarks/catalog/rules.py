"""The rules that people use today, applied to the tensors of one of our trials."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.utils import same

from parity.checks.trial import Trial
from parity.reference.expected import Expected, ExpectedExactly

Rule = Callable[[Tensor, Tensor, Tensor], bool]
"""Whether the candidate's tensor passes, given the reference's and the float64 truth."""


def _assert_close(actual: Tensor, reference: Tensor, truth: Tensor) -> bool:
    try:
        torch.testing.assert_close(actual, reference)
    except AssertionError:
        return False
    return True


def _twice_the_error(actual: Tensor, reference: Tensor, truth: Tensor) -> bool:
    return not actual.numel() or bool((actual - truth).abs().max() <= 2 * (reference - truth).abs().max())


def _dynamo(actual: Tensor, reference: Tensor, truth: Tensor) -> bool:
    logging.getLogger("torch._dynamo.utils").disabled = True
    return bool(same(reference, actual, fp64_ref=truth))


RIVALS: dict[str, Rule] = {
    "`assert_close` defaults": _assert_close,
    "`atol=1e-3`": lambda actual, reference, _: torch.allclose(actual, reference, atol=1e-3),
    "`atol=1e-5`": lambda actual, reference, _: torch.allclose(actual, reference, atol=1e-5),
    "2x max error": _twice_the_error,
    "`torch._dynamo.utils.same`": _dynamo,
}


def verdicts(trial: Trial) -> dict[str, bool]:
    """Whether each rival passes. They get our structure checks, padding masks and near-tie handling for free."""
    sound = all(
        comparison.problem in (None, "values", "replicas")
        for comparison in trial.verdict.comparisons
        if comparison.check != "layers"
    )
    triples = []
    for pair in (pair for pair in trial.verdict.pairs if pair.check != "layers"):
        expected = pair.expected
        if sound and isinstance(expected, Expected | ExpectedExactly):
            truth = expected.truth if isinstance(expected, Expected) else expected.real.double()
            tensors = pair.actual.to(expected.real.dtype), expected.real, truth
            triples.append([tensor if expected.valid is None else tensor[expected.valid] for tensor in tensors])
    return {name: sound and all(rule(*triple) for triple in triples) for name, rule in RIVALS.items()}
