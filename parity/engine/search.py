"""Runs one item over its examples, down to a `Result`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from pathlib import Path

from parity.diagnosis.given import given_findings
from parity.dtypes import name_of
from parity.engine import replay
from parity.engine.devices import Devices
from parity.engine.failure import Counterexample, report, why_no_verdict
from parity.engine.gaps import Gaps
from parity.engine.item import Item, Settings
from parity.engine.notes import Notes
from parity.engine.scope import current_scope
from parity.engine.summary import Summary
from parity.engine.trials import Trials
from parity.errors import ExpectedFailure, RunError, Skip
from parity.examples.example import Example, Space
from parity.examples.inputs import has_specs
from parity.examples.search import Next
from parity.examples.variations import OF_GIVEN_INPUTS, Variation, of_drawn_example, of_replayed_example
from parity.execution.loading import Prebuilt
from parity.paths import Inputs
from parity.results.coverage import account_for
from parity.results.model import Failure, Result
from parity.results.text import example_text
from parity.running.backend import Backend
from parity.running.trial import Trial
from parity.suite.case import PASSES
from parity.workers.deadline import under_timeout

_MOST_SHAPES = 100
_MOST_FIRST_SKIPS = 5
Attempt = Callable[..., Next]
"""Judges an example, with the replay bundle that it comes from if there is one."""


class Search:
    """Judges examples of one item as they are drawn, and keeps the smallest that did not pass."""

    def __init__(self, item: Item, settings: Settings, space: Space) -> None:
        self._item, self._settings, self._space = item, settings, space
        self._backend, self._case = item.backend, item.case
        self._result = item.blank_result()
        self._summary = Summary(self._case, item.checks, settings.max_floor, item.always_tries_layers)
        self._notes, self._gaps = Notes(self._case), Gaps()
        self._smallest: Counterexample | None = None
        self._skips: list[Skip] = []
        self._trials = Trials(item, settings, space)
        self._devices = Devices()
        self._variations: list[Variation] = []
        self._failing: list[Variation] | None = None
        """While a failure is shrunk, the variations that showed it."""

    def run(self, explore: Callable[[Attempt], object]) -> Result:
        result, started = self._result, time.monotonic()
        try:
            with under_timeout(self._settings.timeout):
                self._require_runnable()
                explore(self._attempt)
                self._conclude()
        except Skip as skip:
            result.status, result.reason = "known_fault" if isinstance(skip, ExpectedFailure) else "skipped", str(skip)
        finally:
            self._devices.describe(result, dict(self._backend.details()))
            finish(self._backend, result)
            self._smallest = None
            del self._summary
            self._trials.free()
        result.seconds = time.monotonic() - started
        return result

    def _require_runnable(self) -> None:
        backend, dtype = self._backend, self._item.dtype
        missing = [check for check in self._case.checks or PASSES if check not in self._item.checks]
        self._result.not_checked = dict.fromkeys(missing, f"the backend {backend.name} cannot do it")
        if why := backend.unavailable():
            raise Skip(why)
        if dtype is not None and dtype not in backend.dtypes:
            raise Skip(f"the backend {backend.name} has no {name_of(dtype)}")
        if not self._item.checks:
            raise Skip(f"the backend {backend.name} can do none of the checks {', '.join(missing)}")

    def _attempt(self, example: Example, stored: replay.Replay | None = None) -> Next:
        result, best = self._result, self._smallest
        outcome: Trial | RunError | None
        try:
            outcome = self._first_mismatch(example, stored)
        except RunError as error:
            outcome = self._devices.explained(error)
        except Skip as skip:
            # A factory may refuse some shapes and not others.
            self._skips.append(skip)
            if len(self._skips) == _MOST_FIRST_SKIPS and not result.examples:
                raise
            return Next.GO_ON
        result.examples += 1
        if len(result.shapes) < _MOST_SHAPES and example.dims and dict(example.dims) not in result.shapes:
            result.shapes.append(dict(example.dims))
        if outcome is None:
            return Next.GO_ON
        stop = not outcome.shrinkable if isinstance(outcome, RunError) else why_no_verdict(outcome) is not None
        # Shrinking must not slip from wrong numbers to a crash, or the other way.
        if best is not None and type(outcome) is not type(best.outcome):
            return Next.STOP if stop else Next.GO_ON
        if best is None or example.size < best.example.size:
            self._smallest = Counterexample(example, outcome, self._backend.findings(), self._backend.logs())
            self._failing = [outcome.job.variation] if isinstance(outcome, Trial) else self._variations
        return Next.STOP if stop else Next.SHRINK

    def _first_mismatch(self, example: Example, stored: replay.Replay | None) -> Trial | None:
        if self._failing is not None or stored is not None:
            self._variations = [stored.variation] if stored else self._failing or []
        elif isinstance(self._case.reference, Prebuilt) and not self._draws_its_inputs:
            self._variations = list(OF_GIVEN_INPUTS if "backward" in self._item.checks else OF_GIVEN_INPUTS[:2])
        elif self._settings.replay is not None:
            self._variations = of_replayed_example(example.seed)
        else:
            self._variations = of_drawn_example(example.seed, self._result.examples)
        self._tell(example, 0)
        runs = 0
        for trial in self._trials.of(example, self._variations, stored):
            self._notes.add(trial)
            self._gaps.add(trial)
            self._devices.note(trial)
            if trial.mismatches:
                return trial
            self._summary.add(trial)
            del trial
            if (runs := runs + 1) < len(self._variations):
                self._tell(example, runs)
        return None

    def _tell(self, example: Example, runs: int) -> None:
        """Say what begins now, after so many `runs` of this example."""
        count, total, sizes = self._result.examples, self._settings.total, example_text(example.dims)
        if self._failing is not None:
            what, done = f"a mismatch was found, and is being shrunk ({sizes})", None
        elif total == 1 and not sizes:
            what, done = f"run {runs + 1} of {len(self._variations)}", runs / len(self._variations)
        else:
            total = max(total, count + 1)
            what, done = f"example {count + 1} of {total} ({sizes})", (count + runs / len(self._variations)) / total
        self._settings.on_step(self._item.label, what, done)

    @property
    def _draws_its_inputs(self) -> bool:
        return isinstance(self._case.inputs, Inputs) and has_specs(self._case.inputs)

    def _conclude(self) -> None:
        result, smallest = self._result, self._smallest
        if self._skips and not result.examples:
            raise self._skips[0]
        self._notes.write(result)
        result.notes += self._trials.notes.values()
        gaps = [*self._gaps, *self._trials.gaps.values(), *self._backend.gaps(), *current_scope().gaps]
        if self._skips and smallest is None:
            result.notes.append(f"{len(self._skips)} example(s) were skipped: {self._skips[0]}")
        if smallest is None and not result.examples:
            result.status, result.reason = "inconclusive", "No example ran. Pin one, or raise --parity-examples."
        elif smallest is None:
            self._summary.conclude(result)
        else:
            self._settings.on_step(self._item.label, "looking for the cause of the failure", None)
            roomy = self._space.roomy(smallest.example)
            if isinstance(smallest.outcome, Trial) and not isinstance(self._settings.replay, Path):
                smallest.outcome = self._trials.simplest(smallest.example, smallest.outcome)
            variation = smallest.outcome.job.variation if isinstance(smallest.outcome, Trial) else ()
            larger = functools.partial(self._trials.judged, roomy, variation)
            trains = isinstance(smallest.outcome, Trial) and smallest.outcome.job.is_training
            report(result, smallest, self._settings, None if trains or roomy == smallest.example else larger)
            assert result.failure is not None
            result.failure.findings += given_findings(self._case, self._backend, self._item.dtype, result.failure)
        account_for(result, gaps)
        apply_known_fault(result, self._case.known_fault)


def finish(backend: Backend, result: Result) -> None:
    try:
        backend.finish()
    except RunError as error:
        if result.status in ("passed", "known_fault"):
            result.status, result.reason, result.failure = "error", error.reason, Failure(traceback=error.detail)
        else:
            result.notes.append(f"Afterwards: {error.reason}")


def apply_known_fault(result: Result, known_fault: str | None) -> None:
    if known_fault and result.status == "failed":
        result.status, result.reason = "known_fault", f"{known_fault.rstrip('.')}. {result.reason}"
    elif known_fault and result.status == "passed":
        result.status = "failed"
        result.reason = f"The case passed, but is marked known_fault={known_fault!r}. If it is mended, remove the mark."
