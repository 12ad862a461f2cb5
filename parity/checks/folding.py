"""A port may fold a scale or a batch norm into a matrix. It then has the same outputs, and other gradients there."""

import contextlib

from parity.checks.runner import Runner
from parity.checks.verdicts import Verdict
from parity.common import margins
from parity.common.errors import RunError
from parity.results.coverage import Gap
from parity.results.parts import Comparison

_OTHER_VALUES = "the candidate gives the same outputs from other values of those weights, as when a scale is folded in"
_FOLDED_AWAY = "the candidate has no such weights, and gives the same outputs from other values of those that it has"


def folded_gradients(runner: Runner, verdict: Verdict) -> list[Gap]:
    """If all else agrees, the gradients that cannot. This runs the candidate again."""
    wrong = [comparison for comparison in verdict.comparisons if not comparison.passed]
    if not wrong or "forward" not in runner.job.checks or any(comparison.key.role != "grad" for comparison in wrong):
        return []
    distances: dict[str, float | None] = {}
    with contextlib.suppress(RunError):
        distances = runner.observe(probe=True, output_grads={})[0].other_weights
    if not any(distances.values()):
        return []

    def why(gradient: Comparison) -> str | None:
        name = gradient.key.path
        if (distance := distances.get(name, 0.0)) is None:
            is_vector = runner.reference.parameters[name].squeeze().ndim < 2
            return _FOLDED_AWAY if is_vector and gradient.problem == "no_gradient" else None
        is_explained = gradient.problem == "values" and (gradient.error or 0) <= margins.FOLDED_GRADIENT * distance
        return _OTHER_VALUES if distance and is_explained else None

    return [Gap.unavailable(gradient.tensor, reason) for gradient in wrong if (reason := why(gradient))]
