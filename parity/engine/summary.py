"""Sums up the passing examples of one item, and decides whether they showed anything."""

import contextlib
from dataclasses import replace

from parity.compare.pair import Pair
from parity.errors import RunError
from parity.examples.variations import FEATURES
from parity.execution.execution import wants_gradient
from parity.execution.observation import Opaque
from parity.paths import AFTER_CALL, grad_of, matches
from parity.reference.expected import Expected
from parity.results.model import Comparison, Result
from parity.results.text import listing, percent
from parity.running.trial import Trial
from parity.suite.budgets import as_tolerances
from parity.suite.case import Case

_AGAINST_THE_REFERENCE = ("forward", "backward", "decode", "generate")
_NOTHING_SHOWN = {
    "forward": "the reference's outputs hold no tensor that differs from zero by more than its noise",
    "backward": "no input or parameter of the reference gets a gradient that differs from zero by more than its noise",
    "replicas": "no tensor that several ranks hold is both other than zeros and the same from run to run",
    "round_trip": "the reference has no weights to read back",
    "decode": "no example had two or more tokens and an output other than zeros",
    "generate": "no token was generated",
}
_MOST_NOTES = 12
# A budget this many times a tensor's size means that the tensor is zero in theory, unless the reference resolves it.
_ZERO_IN_THEORY = 100.0


class Summary:
    def __init__(self, case: Case, checks: tuple[str, ...], max_floor: float | None) -> None:
        self._max_floor = min(filter(None, (case.max_floor, max_floor)), default=None)
        self._case, self._checks = case, checks
        self._tensors: dict[tuple[str, str], Comparison] = {}
        self._notes: dict[str, None] = {}
        self._names: set[str] = set()
        self._resolved: set[str] = set()
        self._computed: set[str] = set()
        self._examples: set[object] = set()
        self._features: set[str] = set()
        self._best: tuple[tuple[int, float], Trial] | None = None
        self._followed = 0

    def note(self, trial: Trial) -> None:
        """Keep what any example, passing or not, tells about how it was judged."""
        job, oracle, expected = trial.job, trial.runner.oracle, trial.runner.expected
        notes = [*trial.notes, *oracle.notes]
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
        self._notes |= dict.fromkeys(notes)
        weights = [*job.weights, *(name for o in trial.observations for name in o.parameters or ())]
        self._names |= {
            *expected.by_path,
            *(name for n in (*expected.lasting, *weights, *job.output_grads) for name in (n, grad_of(n))),
        }
        self._followed += expected.choices.followed

    def add(self, trial: Trial) -> None:
        """Keep each tensor's worst use of its budget, and the smallest error that some example would have caught."""
        self._resolved |= {
            p.path for p in trial.verdict.pairs if isinstance(p.expected, Expected) and p.expected.is_resolved()
        }
        self._computed |= {pair.path for pair in trial.verdict.pairs if _must_be_seen(pair)}
        self._features |= {*trial.job.variation}
        for new in trial.verdict.comparisons:
            old = self._tensors.setdefault((new.check, new.tensor), replace(new, ranks=[]))
            if (new.usage or 0) > (old.usage or 0):
                old.usage, old.error = new.usage, new.error
            old.allowed = min((a for a in (old.allowed, new.allowed) if a is not None), default=None)
            old.informative |= new.informative
        self._examples.add((trial.job.seed, repr(trial.job.options)))
        floors = [c.allowed for c in trial.verdict.comparisons if c.informative and c.allowed]
        sharpness = len(floors), -max(floors, default=0.0)
        if floors and trial.runner.oracle.is_small and (self._best is None or sharpness > self._best[0]):
            self._best = sharpness, trial

    def _measure_floors(self) -> None:
        """Replace the estimated floors by measured ones, from the example that showed most."""
        if self._best is None:
            return
        trial, self._best = self._best[1], None
        with contextlib.suppress(RunError):
            trial.runner.oracle.measure_floor()
        seen = {(c.check, c.tensor) for c in trial.verdict.comparisons if c.informative and c.allowed}
        for pair in trial.verdict.pairs:
            if pair.tolerance is None and (pair.check, pair.path) in seen:
                kept, measured = self._tensors[pair.check, pair.path], pair.comparison()
                kept.allowed, kept.informative = measured.allowed, measured.informative or len(self._examples) > 1

    def write_notes(self, result: Result) -> None:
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

    def conclude(self, result: Result) -> None:
        """Every example passed: that is a pass only if an all-zero candidate would not have passed too."""
        self._measure_floors()
        tensors = list(self._tensors.values())
        result.checks = [check for check in self._checks if any(t.informative for t in tensors if t.check == check)]
        result.not_checked |= {check: _NOTHING_SHOWN[check] for check in self._checks if check not in result.checks}
        core = [check for check in self._checks if check in _AGAINST_THE_REFERENCE] or list(self._checks)
        empty = [check for check in core if check not in result.checks]
        if len(empty) == len(core) or any(
            check in (self._case.checks or ()) and check in _AGAINST_THE_REFERENCE for check in empty
        ):
            result.status = "inconclusive"
            result.reason = (
                f"Nothing was shown by {empty[0]}: {_NOTHING_SHOWN[empty[0]]}, so a candidate that gives zeros would "
                "pass too."
            )
            return
        if unseen := [t.tensor for t in tensors if t.tensor in self._computed and not t.informative]:
            result.status = "inconclusive"
            result.reason = (
                f"Nothing was shown of {listing(unseen)}: in every example it was zero or no larger than its noise, so "
                "a candidate that gives zeros there would pass too. Test a wider dtype or other inputs, or leave it "
                "out with ignore=."
            )
            return
        result.status = "passed"
        result.variations = [feature for feature in FEATURES if feature in self._features]
        result.tensors = [tensor for tensor in tensors if tensor.check in core]
        floors = [
            (t.allowed, t.tensor)
            for t in result.tensors
            if t.allowed is not None and (t.allowed < _ZERO_IN_THEORY or t.tensor in self._resolved)
        ]
        floor, tensor = max(floors, default=(0.0, ""))
        result.detection_floor, result.floor_at = min(floor, 1.0), tensor if floor else ""
        result.budget_used = max((tensor.usage or 0.0 for tensor in tensors), default=0.0)
        if silent := [
            t.tensor for t in result.tensors if not t.informative and t.usage is not None and t.check in result.checks
        ]:
            result.notes.append(f"Zero, or no larger than its noise, in every example: {listing(silent)}.")
        # A gradient that is zero in theory, such as that of a key's bias, has been shown to be as small as it should.
        result.unseen = [t.tensor for t in result.tensors if t.tensor in silent and (t.allowed, t.tensor) in floors]
        if self._max_floor is not None and result.detection_floor > self._max_floor:
            result.status = "inconclusive"
            result.reason = (
                f"No mismatch was found, but an error of {percent(result.detection_floor)} in {tensor} could have gone "
                f"unnoticed, and the most that was asked for is {percent(self._max_floor)}. Test a wider dtype, or "
                "raise the maximum floor."
            )


def _must_be_seen(pair: Pair) -> bool:
    """Whether it is an output that the reference computes. A constant, and a mask of zeros and infinities, are not."""
    expected = pair.expected
    if pair.check != "forward" or pair.path.endswith(AFTER_CALL) or not isinstance(expected, Expected):
        return False
    return (
        bool(expected.real.numel())
        and not expected.constant
        and not (expected.weight is not None and not expected.size.peak and expected.truth.isinf().any())
    )
