"""What the examples of an item tell about how they were judged, in sentences for its result."""

import inspect
from collections.abc import Mapping

from torch import nn

from parity.execution.execution import wants_gradient
from parity.execution.loading import Prebuilt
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
        notes = [*_eval_mode(trial), *trial.notes, *oracle.notes]
        for observation in trial.observations[:1]:
            notes += observation.notes
        if trial.runner.noise:
            notes.append(f"Declared noise widened the budget: {trial.runner.noise}.")
        if oracle.random:
            notes.append("The reference draws random numbers. Both sides started from the same seed.")
        floating = {
            path: tensor
            for path, tensor in job.inputs.tensors().items()
            if tensor.is_floating_point() and path not in job.constants and not job.case.ignores(grad_of(path))
        }
        if "backward" in job.checks and (
            unasked := [grad_of(p) for p, t in floating.items() if not wants_gradient(job, p, t)]
        ):
            notes.append(f"No gradient is due for a mask: {listing(unasked)}.")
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
            *(gap.subject for gap in trial.runner.gaps),
            *(gap.subject for observation in trial.observations for gap in observation.gaps),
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


def _eval_mode(trial: Trial) -> list[str]:
    """A note if training mode would have computed something else, on either side as far as that is at hand."""
    candidate, modules = trial.job.case.candidate, trial.reference.modules
    both = [*modules.items(), *(candidate.model.modules.items() if isinstance(candidate, Prebuilt) else ())]
    names = list(dict.fromkeys(name or "the top-level module" for name, module in both if _depends_on_mode(module)))
    if trial.job.mode is not False or not names:
        return []
    return [
        f"Checked in eval mode, which leaves out the dropout or the batch statistics of {listing(names, 3)}. "
        "In a suite or in parity.check, train=True checks training mode."
    ]


def _depends_on_mode(module: nn.Module) -> bool:
    is_dropout = "drop" in type(module).__name__.lower()
    rates = [v for name, v in vars(module).items() if type(v) is float and ("drop" in name or is_dropout)]
    if rates or getattr(module, "track_running_stats", False):
        return any(rates) or not rates
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "training" in code.co_names


def _is_against_itself(trial: Trial) -> bool:
    """One module may well be both sides, if they call it, train it or place it in different ways."""
    case, module = trial.job.case, trial.reference.target
    is_same = isinstance(module, nn.Module) and isinstance(case.candidate, Prebuilt) and case.candidate() is module
    is_alike = case.training is None and case.step is None and not isinstance(case.call, Mapping)
    return is_same and is_alike and trial.runner.backend.name == "local" and trial.job.reference_device is None
