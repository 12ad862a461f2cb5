"""Where half precision's rounding hides too much, the same example runs in float32, which shows the logic at least."""

import contextlib
from dataclasses import dataclass, replace

import torch

from parity.checks.trial import Trial
from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.errors import RunError, Skip
from parity.examples.example import Example, Space
from parity.results.parts import Comparison
from parity.search.example_runs import ExampleRuns
from parity.search.floors import Floors
from parity.search.item import Item, Settings
from parity.suite.case import ON_REQUEST
from parity.trace.loading import Prebuilt


@dataclass
class FullPrecision:
    """With neither `floors` nor a `failure`, the run in float32 showed nothing."""

    least_floor: float
    floors: Floors | None = None
    failure: Trial | None = None


def in_full_precision(
    item: Item, settings: Settings, space: Space, example: Example, half: dict[tuple[str, str], Comparison]
) -> FullPrecision:
    """`half` has each tensor's floor in the tested dtype."""
    tested, backend = item.dtype or item.native_dtype, item.backend
    runs = ExampleRuns(replace(item, dtype=torch.float32, rounded_to=tested), replace(settings, shared=None), space)
    found, floors = FullPrecision(margins.ROUNDED_CONSTANTS * rounding_unit(tested)), Floors(with_layers=True)
    is_streamed = isinstance(item.case.reference, Prebuilt) and item.case.reference.model.is_streamed
    if backend.builds_once or is_streamed or torch.float32 not in backend.dtypes:
        return found
    with contextlib.suppress(RunError, Skip), contextlib.closing(runs):
        for trial in runs.of(example, [()]):
            if not trial.mismatches:
                floors.add(trial)
            elif _is_beyond_rounding(trial, half, found.least_floor):
                return replace(found, failure=trial)
            else:
                return found
        floors.measure()
        found.floors = floors
    return found


def _is_beyond_rounding(trial: Trial, half: dict[tuple[str, str], Comparison], least: float) -> bool:
    """Whether a mismatch is more than weights and constants that were kept in the tested dtype can explain."""
    wrong = [comparison for comparison in trial.mismatches if comparison.check not in ON_REQUEST]
    if trial.may_be_chance or not wrong or any(comparison.problem != "values" for comparison in wrong):
        return False
    probed = trial.runner.observe(probe=True, output_grads={})
    if any(dtype.itemsize == 2 for observation in probed for dtype in observation.dtypes):
        return False  # The candidate goes on computing in half precision.
    # Outputs that agree show that the constants do. Otherwise those may do as much as one run of rounding does.
    outputs_agree = not any(comparison.key.role in ("output", "boundary", "loss") for comparison in wrong)

    def explained(comparison: Comparison) -> float:
        floor = getattr(half.get((comparison.check, comparison.tensor)), "allowed", None) or 0.0
        return max(least, 0.0 if outputs_agree else floor / margins.OVER_WORST_SAMPLE)

    return any((comparison.error or 0) > explained(comparison) for comparison in wrong)
