"""What the examples of an item tell about how they were judged, in sentences for its result."""

from collections.abc import Mapping

from torch import nn

from parity.execution.execution import wants_gradient
from parity.execution.loading import Prebuilt
from parity.execution.observation import Opaque
from parity.paths import grad_of, matches
from parity.results.model import Result
from parity.results.text import listing
from parity.running.trial import Trial
from parity.suite.budgets import as_tolerances
from parity.suite.case import Case

_MOST_NOTES = 12


class Notes:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._notes: dict[str, None] = {}
        self._names: set[str] = set()
        self._followed = 0

    def add(self, trial: Trial) -> None:
        """Keep what any example, passing or not, tells about how it was judged."""
        job, oracle, expected = trial.job, trial.runner.oracle, trial.runner.expected
        notes = [*trial.notes, *oracle.notes]
        uncompared: dict[str, list[str]] = {}
        for observation in trial.observations[:1]:
            notes += observation.notes
            for path, why in observation.uncompared.items():
                uncompared.setdefault(why, []).append(path)
        notes += [f"Not compared, since {why}: {listing(paths)}." for why, paths in uncompared.items()]
        if trial.layers is not None and trial.layers.unmatched:
            notes.append(f"These intermediate values match no module's output: {listing(trial.layers.unmatched)}.")
        if trial.runner.noise:
            notes.append(f"Declared noise widened the budget: {trial.runner.noise}.")
        if oracle.random:
            notes.append("The reference draws random numbers. Both sides started from the same seed.")
        notes += [
            f"{path} was not compared: it is a {e.kind}, which holds no tensor."
            for path, e in expected.by_path.items()
            if isinstance(e, Opaque)
        ]
        if ignored := [path for path in expected.by_path if self._case.ignores(path)]:
            notes.append(f"Ignored, as the case asks: {listing(ignored)}.")
        floating = {
            path: tensor
            for path, tensor in job.inputs.tensors().items()
            if tensor.is_floating_point() and path not in job.constants
        }
        if "backward" in job.checks and (
            unasked := [grad_of(p) for p, t in floating.items() if not wants_gradient(job, p, t)]
        ):
            notes.append(f"Not compared, as a mask's or an ignored input's: {listing(unasked)}.")
        if padded := [path for path, e in expected.by_path.items() if getattr(e, "valid", None) is not None]:
            notes.append(f"Padded positions were not compared in {listing(padded)}.")
        if "backward" in job.checks and (
            frozen := [n for n, p in trial.reference.parameters.items() if not p.requires_grad]
        ):
            notes.append(f"Frozen in the reference, so with no gradient to compare: {listing(frozen)}.")
        if job.constants:
            notes.append(
                f"torch cannot differentiate the reference by {listing(job.constants)}, so no gradient is due there."
            )
        if _is_against_itself(trial):
            notes.append(
                "Both sides are one and the same module, so this shows only that it repeats itself. If a conversion "
                "changed it in place, convert a copy.deepcopy of it."
            )
        self._notes |= dict.fromkeys(notes)
        weights = [*job.weights, *(name for o in trial.observations for name in o.parameters or ())]
        self._names |= {
            *expected.by_path,
            *(name for n in (*expected.lasting, *weights, *job.output_grads) for name in (n, grad_of(n))),
        }
        self._followed += expected.choices.followed

    def write(self, result: Result) -> None:
        case, notes = self._case, list(self._notes)
        if self._followed:
            notes.append(f"The reference followed the candidate's choice at {self._followed} near-tie(s).")
        tolerances = [pattern for pattern in as_tolerances(case.tolerance) if pattern not in ("*", "grad(*)")]
        for option, patterns in (
            ("layout", case.layout),
            ("ignore", case.ignore),
            ("overwrites", case.overwrites),
            ("tolerance", tolerances),
        ):
            unused = [p for p in patterns if self._names and not any(matches(p, name) for name in self._names)]
            notes[:0] = [f"{option}= names {pattern!r}, which matches no tensor here." for pattern in unused]
        result.notes += notes[:_MOST_NOTES] + [f"And {len(notes) - _MOST_NOTES} more notes."] * (
            len(notes) > _MOST_NOTES
        )


def _is_against_itself(trial: Trial) -> bool:
    """One module may well be both sides, if they call it, train it or place it in different ways."""
    case, module = trial.job.case, trial.reference.target
    is_same = isinstance(module, nn.Module) and isinstance(case.candidate, Prebuilt) and case.candidate() is module
    is_alike = case.training is None and case.step is None and not isinstance(case.call, Mapping)
    return is_same and is_alike and trial.runner.backend.name == "local" and trial.job.reference_device is None
