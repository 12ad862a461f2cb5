"""Whether two modules that were given with their own weights had the same ones to begin with."""

from collections.abc import Sequence

import torch

from parity.dtypes import rounding_unit
from parity.execution.loading import Prebuilt
from parity.execution.model import is_plain
from parity.results.model import Finding
from parity.results.text import listing
from parity.suite.case import Case


def other_weights(case: Case, wrong_modules: Sequence[str]) -> list[Finding]:
    """A right port may fold a scale into a weight, so where the wrong modules are known, only theirs are named."""
    if not (isinstance(case.reference, Prebuilt) and isinstance(case.candidate, Prebuilt)):
        return []
    if case.weights is not None or case.noise.weights or case.reference.model.is_streamed:
        return []
    ours, theirs = case.reference.model.weights(), case.candidate.model.weights()
    names = [name for name in ours if name in theirs and _differ(ours[name], theirs[name])]
    if wrong_modules:
        within = tuple(f"{module}." for module in wrong_modules if module)
        names = [name for name in names if name.startswith(within) or "." not in name]
    if not names:
        return []
    text = (
        f"The two sides were given different values of {listing(names)}. If those should be the same, copy them first, "
        "as candidate.load_state_dict(reference.state_dict()) does."
    )
    return [Finding("weights", text)]


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Either may be the other, rounded to a narrower dtype."""
    if not all(is_plain(t) and t.is_floating_point() and t.shape == one.shape for t in (one, other)):
        return False
    narrow = max(one.dtype, other.dtype, key=rounding_unit)
    one, other = (tensor.detach().to("cpu", narrow) for tensor in (one, other))
    return bool(((one != other) & ~(one.isnan() & other.isnan())).any())
