"""What the examples of an item tell about how they were judged, in sentences for its result."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from torch import nn

from parity.checks.trial import Trial
from parity.common.paths import grad_of, matches
from parity.examples.inputs import is_mask
from parity.results.notes import Note, worded
from parity.suite.budgets import as_tolerances
from parity.suite.case import Case
from parity.trace.loading import Prebuilt

_MOST_NOTES = 12


class Remarks:
    def __init__(self, case: Case) -> None:
        tolerances = [pattern for pattern in as_tolerances(case.tolerance) if pattern not in ("*", "grad(*)")]
        self._patterns = {
            "layout": case.layout,
            "ignore": case.ignore,
            "overwrites": case.overwrites,
            "keep_dtype": case.keep_dtype or (),
            "tolerance": tolerances,
        }
        self._notes: dict[Note | str, None] = {}
        self._names: set[str] = set()
        """Every name that one of the case's patterns could have meant."""
        self._followed = 0

    def add(self, trial: Trial) -> None:
        """Keep what any example, passing or not, tells about how it was judged."""
        job, expected = trial.job, trial.runner.expected
        self.extend(_notes_on(trial))
        weights = [*job.weights, *(name for o in trial.observations for name in o.parameters or ())]
        self._names |= {
            *map(str, expected.compared),
            *(gap.subject for part in (trial, trial.verdict) for gap in part.gaps),
            *(gap.subject for observation in trial.observations for gap in observation.gaps),
            *(name for n in (*expected.visible, *weights, *job.output_grads) for name in (n, grad_of(n))),
        }
        self._followed += expected.choices.followed

    def extend(self, notes: Iterable[Note | str]) -> None:
        self._notes |= dict.fromkeys(notes)

    def absorb(self, other: Self) -> None:
        self._notes |= other._notes
        self._names |= other._names
        self._followed += other._followed

    def sentences(self) -> list[str]:
        notes = worded(self._notes)
        if self._followed:
            notes.append(f"The reference followed the candidate's choice at {self._followed} near-tie(s).")
        for option, patterns in self._patterns.items():
            unused = [p for p in patterns if self._names and not any(matches(p, name) for name in self._names)]
            notes[:0] = [f"{option}= names {pattern!r}, which matches no tensor here." for pattern in unused]
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"And {len(notes) - _MOST_NOTES} more notes."]
        return notes


def _notes_on(trial: Trial) -> Iterator[Note | str]:
    job, runner = trial.job, trial.runner
    yield from (*_eval_mode(trial), *runner.notes, *trial.notes, *trial.verdict.notes, *runner.oracle.notes)
    yield from trial.observations[0].notes
    if job.case.noise or (runner.noise and not runner.backend.shows_layers):
        yield f"Declared noise widened the budget: {runner.noise}."
    if runner.oracle.random:
        yield "The reference draws random numbers. Both sides started from the same seed."
    padded = [
        str(key) for key, wanted in runner.expected.compared.items() if getattr(wanted, "valid", None) is not None
    ]
    yield Note("Padded positions were not compared in {}.", tuple(padded))
    if "backward" in job.checks:
        floating = {path: tensor for path, tensor in job.inputs.tensors().items() if tensor.is_floating_point()}
        masks = [
            grad_of(path) for path, tensor in floating.items() if is_mask(path, tensor) and path not in job.constants
        ]
        yield Note("No gradient is due for a mask: {}.", tuple(path for path in masks if not job.case.ignores(path)))
        frozen = [name for name, weight in trial.reference.parameters.items() if not weight.requires_grad]
        yield Note("Frozen in the reference, so with no gradient to compare: {}.", tuple(frozen))
    yield Note("torch cannot differentiate the reference by {}, so no gradient is due there.", job.constants)
    if _is_against_itself(trial):
        yield (
            "Both sides are one and the same module, so this shows only that it repeats itself. If a conversion "
            "changed it in place, convert a copy.deepcopy of it."
        )


def _eval_mode(trial: Trial) -> Iterator[Note]:
    """A note if training mode would have computed something else, on either side as far as that is at hand."""
    candidate, modules = trial.job.case.candidate, trial.reference.modules
    both = [*modules.items(), *(candidate.model.modules.items() if isinstance(candidate, Prebuilt) else ())]
    if trial.job.mode is False and not trial.runner.backend.inspects:
        yield eval_mode_note(both)


def eval_mode_note(modules: Iterable[tuple[str, nn.Module]]) -> Note:
    return Note(
        "Checked in eval mode, which leaves out the dropout or the batch statistics of {}. "
        "In a suite or in parity.check, train=True checks training mode.",
        tuple(name or "the top-level module" for name, module in modules if _depends_on_mode(module)),
    )


def _depends_on_mode(module: nn.Module) -> bool:
    is_dropout = "drop" in type(module).__name__.lower()
    rates = [v for name, v in vars(module).items() if type(v) is float and ("drop" in name or is_dropout)]
    if rates or getattr(module, "track_running_stats", False):
        return any(rates) or not rates
    code = getattr(inspect.unwrap(inspect.getattr_static(module, "forward")), "__code__", None)
    return code is not None and "training" in code.co_names


def _is_against_itself(trial: Trial) -> bool:
    """One module may well be both sides, if they call it, train it or place it in different ways."""
    case, module = trial.job.case, trial.reference.target
    is_same = isinstance(module, nn.Module) and isinstance(case.candidate, Prebuilt) and case.candidate() is module
    is_alike = case.training is None and case.step is None and not isinstance(case.call, Mapping)
    return is_same and is_alike and trial.runner.backend.name == "local" and trial.job.reference_device is None
