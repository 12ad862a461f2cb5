"""One test item: a case on a backend at a dtype, over many examples, down to a `Result`."""

from __future__ import annotations

import contextlib
import gc
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parity.comparisons.checks import CHECKS
from parity.diagnosis.explain import explain
from parity.dtypes import name_of
from parity.errors import ExpectedFailure, RunError, Skip, as_run_error
from parity.examples.example import Example, Space
from parity.examples.search import Next, profile_examples, search
from parity.limits import require_within
from parity.observations.job import Job
from parity.observations.loading import CPU, Given
from parity.reference.sharing import SharedBaselines
from parity.reports.files import write_bundle
from parity.results.model import Failure, Finding, Result
from parity.results.text import example_text, listing
from parity.running import replay
from parity.running.backend import Backend
from parity.running.tally import Tally
from parity.running.trial import Trial
from parity.suite.case import STEPPING, Case
from parity.suite.suite import Suite
from parity.values.inputs import draw_inputs, rounded

_MOST_SHAPES = 100
_MOST_FIRST_SKIPS = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    timeout: float
    seed: int = 0
    examples: int | None = None
    replay: Mapping[str, int] | Path | None = None
    """Run only this example, or the one in this bundle."""
    replay_folder: Path | None = None
    save_bundle: Callable[[Path, dict[str, bytes]], None] = write_bundle
    command: str | None = None
    """The command that runs this item alone."""
    shared: SharedBaselines | None = None
    """The reference's runs for the same case on the suite's other backends."""


@dataclass
class _Setback:
    """An example that did not pass, with what the backend knew right then."""

    example: Example
    outcome: Trial | RunError
    findings: list[Finding]
    logs: dict[str, str]


@dataclass
class Experiment:
    id: str
    suite_name: str
    case: Case
    backend: Backend
    dtype: torch.dtype | None
    point: Mapping[str, Any] = field(default_factory=dict)
    native_dtype: torch.dtype = torch.float32
    """What the subjects compute in when `dtype` is None."""

    @property
    def checks(self) -> tuple[str, ...]:
        default = (
            ("forward", "backward") if isinstance(self.case.reference, Given) else set(self.backend.checks) - STEPPING
        )
        asked = default if self.case.checks is None else self.case.checks
        return tuple(check for check in CHECKS if check in asked and check in self.backend.checks)

    def blank_result(self) -> Result:
        backend = self.backend
        details = dict(backend.details())
        return Result(
            id=self.id,
            suite=self.suite_name,
            case=self.case.name,
            backend=backend.name,
            backend_label=backend.label,
            dtype=name_of(self.dtype or self.native_dtype),
            device=details.pop("device", "cpu"),
            emulated=backend.emulated or self.case.emulated,
            options={name: option_text(value) for name, value in self.point.items()},
            details=details,
        )

    def job(self, example: Example, timeout: float) -> Job:
        options = {**self.backend.sizes, **self.point, **example.dims}
        alike = self.backend.crowds_tokens and example.seed % 4 == 3
        try:
            inputs, padding = draw_inputs(
                self.case.inputs, {**options, "dtype": self.dtype, "device": CPU}, example.seed, alike
            )
        except BaseException as error:
            raise as_run_error(error, "Drawing the inputs") from None
        return Job(
            case=self.case,
            options=options,
            seed=example.seed,
            dtype=self.dtype,
            checks=self.checks,
            timeout=timeout,
            inputs=inputs.map(lambda _, tensor: rounded(tensor.detach(), self.dtype)),
            padding=tuple(padding),
        )

    def run_suite(self, suite: Suite, settings: Settings) -> Result:
        world_sizes = sorted({backend.sizes.get("world_size", 1) for backend in (*suite.backends, self.backend)})
        space = Space(suite.dims, {**self.backend.sizes, **self.point}, world_sizes)
        count = next(n for n in (settings.examples, suite.max_examples, profile_examples()) if n is not None)

        def explore(run: _Run) -> None:
            if settings.replay is None:
                search(space, suite.examples, count, settings.seed, run.attempt)
            else:
                run.attempt(*replay.resume(settings.replay, space, self.id))

        return _Run(self, settings, space).run(explore)

    def run_once(self, settings: Settings) -> Result:
        return _Run(self, settings, Space({}, {})).run(lambda run: run.attempt(Example({}, settings.seed)))


def option_text(value: object) -> str:
    """A grid value in test ids, which must be the same in every process."""
    text = getattr(value, "__name__", None) or name_of(value)
    return type(value).__name__ if " at 0x" in text else text


class _Run:
    def __init__(self, experiment: Experiment, settings: Settings, space: Space) -> None:
        self._experiment, self._settings, self._space = experiment, settings, space
        self._backend, self._case = experiment.backend, experiment.case
        self._result = experiment.blank_result()
        self._tally = Tally(self._case, experiment.checks)
        self._setback: _Setback | None = None
        self._skips: list[Skip] = []
        self._large = False

    def run(self, explore: Callable[[_Run], object]) -> Result:
        result, started = self._result, time.monotonic()
        try:
            self._require_runnable()
            explore(self)
            self._conclude()
            result.not_checked |= self._backend.not_checked()
        except Skip as skip:
            result.status, result.reason = "known_fault" if isinstance(skip, ExpectedFailure) else "skipped", str(skip)
        finally:
            details = dict(self._backend.details())
            result.device = details.pop("device", result.device)
            result.details = details
            self._finish()
            self._setback = None
            self._free()
        result.seconds = time.monotonic() - started
        return result

    def _require_runnable(self) -> None:
        backend, dtype = self._backend, self._experiment.dtype
        missing = [check for check in self._case.checks or () if check not in self._experiment.checks]
        self._result.not_checked = dict.fromkeys(missing, f"the backend {backend.name} cannot do it")
        if why := backend.unavailable():
            raise Skip(why)
        if dtype is not None and dtype not in backend.dtypes:
            raise Skip(f"the backend {backend.name} has no {name_of(dtype)}")
        if not self._experiment.checks:
            raise Skip(f"the backend {backend.name} can do none of the checks {', '.join(missing)}")

    def _finish(self) -> None:
        try:
            self._backend.finish()
        except RunError as error:
            if self._result.status in ("passed", "known_fault"):
                self._result.status, self._result.reason = "error", error.reason
                self._result.failure = Failure(traceback=error.detail)
            else:
                self._result.notes.append(f"Afterwards: {error.reason}")

    def _free(self) -> None:
        if self._large:
            gc.collect()
        self._large = False

    def _judged(self, example: Example, stored: replay.Replay | None = None) -> Trial:
        size = self._backend.sizes.get("world_size", 1)
        require_within("ranks", size, f"The backend {self._backend.label} has {size:,} ranks", "Use fewer")
        self._free()
        job = self._experiment.job(example, self._settings.timeout)
        if stored is None:
            trial = Trial(self._backend, job, self._settings.shared)
        else:
            trial = Trial(self._backend, stored.applied_to(job))
        self._large = trial.is_large
        with contextlib.closing(trial):
            trial.judge()
        return trial

    def attempt(self, example: Example, stored: replay.Replay | None = None) -> Next:
        result, best = self._result, self._setback
        outcome: Trial | RunError
        try:
            outcome = self._judged(example, stored)
        except RunError as error:
            outcome = error
        except Skip as skip:
            # A factory may refuse some shapes and not others.
            self._skips.append(skip)
            if len(self._skips) == _MOST_FIRST_SKIPS and not result.examples:
                raise
            return Next.GO_ON
        result.examples += 1
        if len(result.shapes) < _MOST_SHAPES and example.dims and dict(example.dims) not in result.shapes:
            result.shapes.append(dict(example.dims))
        if isinstance(outcome, Trial):
            self._tally.note(outcome)
            if result.device == "cpu":
                result.device = str(next((t.device for t in outcome.job.inputs.tensors().values()), CPU))
            if not outcome.mismatches:
                self._tally.add(outcome)
                return Next.GO_ON
        stop = not outcome.shrinkable if isinstance(outcome, RunError) else _no_verdict(outcome) is not None
        # Shrinking must not slip from wrong numbers to a crash, or the other way.
        if best is not None and type(outcome) is not type(best.outcome):
            return Next.STOP if stop else Next.GO_ON
        if best is None or example.size < best.example.size:
            self._setback = _Setback(example, outcome, self._backend.findings(), self._backend.logs())
        return Next.STOP if stop else Next.SHRINK

    def _conclude(self) -> None:
        result, setback, known_fault = self._result, self._setback, self._case.known_fault
        if self._skips and not result.examples:
            raise self._skips[0]
        self._tally.write_notes(result)
        if self._skips and setback is None:
            result.notes.append(f"{len(self._skips)} example(s) were skipped: {self._skips[0]}")
        if setback is None and not result.examples:
            result.status, result.reason = "inconclusive", "No example ran. Pin one, or raise --parity-examples."
        elif setback is None:
            self._tally.conclude(result)
        else:
            self._report(setback)
        if known_fault and result.status == "failed":
            result.status, result.reason = "known_fault", f"{known_fault.rstrip('.')}. {result.reason}"
        elif known_fault and result.status == "passed":
            result.status = "failed"
            result.reason = (
                f"The case passed, but is marked known_fault={known_fault!r}. If it is mended, remove the mark."
            )

    def _report(self, setback: _Setback) -> None:
        result, settings, outcome = self._result, self._settings, setback.outcome
        failure = result.failure = Failure(example=setback.example.as_dict(), findings=setback.findings)
        result.logs = setback.logs
        if isinstance(outcome, RunError):
            result.status, result.reason, failure.traceback = "error", outcome.reason, outcome.detail
        else:
            failure.comparisons = outcome.mismatches
            result.checks = list(dict.fromkeys(comparison.check for comparison in outcome.comparisons))
            if why := _no_verdict(outcome):
                result.status, result.reason = "inconclusive", why
            else:
                names = list(dict.fromkeys(comparison.tensor for comparison in failure.comparisons))
                total = len({comparison.tensor for comparison in outcome.comparisons})
                result.status, result.reason = (
                    "failed",
                    f"Mismatch in {len(names)} of {total} tensors: {listing(names)}.",
                )
                roomy = self._space.roomy(setback.example)
                explain(failure, outcome, (lambda: self._judged(roomy)) if roomy != setback.example else None)
            if settings.replay_folder is not None:
                name, files = replay.bundle(result, outcome)
                try:
                    settings.save_bundle(settings.replay_folder / name, files)
                    failure.replay = str(settings.replay_folder / name)
                except OSError as error:
                    result.notes.append(f"No replay bundle could be saved in {settings.replay_folder}: {error}")
        failure.command = settings.command
        if settings.command and not isinstance(self._case.reference, Given):
            failure.command = (
                f"{settings.command} --parity-replay={shlex.quote(failure.replay or example_text(failure.example))}"
            )


def _no_verdict(trial: Trial) -> str | None:
    """Why a mismatch says nothing about the candidate, if it does not."""
    baseline = trial.baseline
    if not any(comparison.problem == "values" for comparison in trial.mismatches):
        return None
    if baseline.unrepeatable:
        return (
            "The reference is not repeatable: two runs with the same inputs and seeds differ in "
            f"{baseline.unrepeatable}. Remove its source of chance or of state, such as an unseeded generator or a "
            "global counter."
        )
    if trial.drew_otherwise:
        return (
            f"The reference is not repeatable: it draws random numbers ({listing(sorted(baseline.random))}), and from "
            "the same seed the candidate gives other values. It may be wrong, or only draw them otherwise. Turn the "
            "randomness off, or pass the noise in as an input."
        )
    return None
