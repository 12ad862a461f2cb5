"""Runs one item over its examples, down to a `Result`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from parity.checks.trial import Trial
from parity.common import margins
from parity.common.dtypes import name_of
from parity.common.errors import ExpectedFailure, RunError, Skip
from parity.common.paths import Inputs
from parity.diagnosis.given_modules import given_findings
from parity.examples.example import Example, Space
from parity.examples.inputs import has_specs
from parity.examples.shrinking import Next
from parity.examples.variations import OF_GIVEN_INPUTS, RARE_BRANCHES, Variation, of_drawn_example, of_replayed_example
from parity.results.result import Result
from parity.results.text import example_text
from parity.search import replay
from parity.search.device_log import Devices
from parity.search.example_runs import ExampleRuns
from parity.search.failure import Counterexample, apply_known_fault, report, state_verdict, why_no_verdict
from parity.search.full_precision import in_full_precision
from parity.search.item import Item, Settings
from parity.search.summary import Summary
from parity.suite.case import PASSES
from parity.trace.loading import Prebuilt
from parity.trace.scope import current_scope
from parity.workers.deadline import under_timeout

_MOST_SHAPES = 100
_MOST_FIRST_SKIPS = 5
_MOST_LARGE_SHRINKS = 2
_UNDIAGNOSED = "The run was cut short before the example had been shrunk and the cause looked for."
Attempt = Callable[..., Next]
"""Judges an example, with the replay bundle that it comes from if there is one."""


class Search:
    """Judges examples of one item as they are drawn, and keeps the smallest that did not pass."""

    def __init__(self, item: Item, settings: Settings, space: Space) -> None:
        self._item, self._settings, self._space = item, settings, space
        self._backend, self._case = item.backend, item.case
        self._result = item.blank_result()
        self.summary = Summary(
            self._case, item.checks, settings.max_floor, item.always_tries_layers, item.is_half_precision
        )
        self._smallest: Counterexample | None = None
        self._largest: Example | None = None
        self._skips: list[Skip] = []
        self._started, self._shrinks = time.monotonic(), 0
        self._runs = ExampleRuns(item, settings, space)
        self._devices = Devices()
        self._variations: list[Variation] = []
        self._failing: list[Variation] | None = None
        """While a failure is shrunk, the variations that showed it."""

    def run(self, explore: Callable[[Attempt], object]) -> Result:
        """The outcome, which `summary` is still to complete."""
        result = self._result
        try:
            with under_timeout(self._settings.timeout):
                self._require_runnable()
                explore(self._attempt)
                self._conclude()
        except Skip as skip:
            result.status, result.reason = "known_fault" if isinstance(skip, ExpectedFailure) else "skipped", str(skip)
        finally:
            self._devices.describe(result, dict(self._backend.details()))
            self._smallest = None
            self.summary.forget_trials()
            self._runs.close()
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
        self._shrinks += best is not None
        if len(result.shapes) < _MOST_SHAPES and example.dims and dict(example.dims) not in result.shapes:
            result.shapes.append(dict(example.dims))
        # Each run of a large model takes long, and its smallest example says little more than a small one.
        is_spent = self._runs.is_large and self._shrinks >= _MOST_LARGE_SHRINKS
        if outcome is None:
            self._largest = max(self._largest or example, example, key=lambda one: one.size)
            return Next.STOP if is_spent else Next.GO_ON
        stop = not outcome.shrinkable if isinstance(outcome, RunError) else why_no_verdict(outcome) is not None
        # Shrinking must not slip from wrong numbers to a crash, or the other way.
        if best is not None and type(outcome) is not type(best.outcome):
            return Next.STOP if stop or is_spent else Next.GO_ON
        if best is None or example.size < best.example.size:
            self._smallest = Counterexample(example, outcome, self._backend.findings(), self._backend.logs())
            self._failing = [outcome.job.variation] if isinstance(outcome, Trial) else self._variations
            if best is None:
                self._announce(self._smallest)
        return Next.STOP if stop or is_spent else Next.SHRINK

    def _announce(self, found: Counterexample) -> None:
        """The verdict stands from here on, however long shrinking and the diagnosis take, or if they are cut short."""
        so_far = replace(self._result, seconds=time.monotonic() - self._started, notes=[])
        state_verdict(so_far, found)
        apply_known_fault(so_far, self._case.known_fault)
        news = f"{so_far.status.replace('_', ' ')}. {so_far.reason}"
        self._settings.on_progress(self._item, news, replace(so_far, reason=f"{so_far.reason}\n{_UNDIAGNOSED}"))

    def _first_mismatch(self, example: Example, stored: replay.Replay | None) -> Trial | None:
        if self._failing is not None or stored is not None:
            self._variations = [stored.variation] if stored else self._failing or []
        elif self._backend.variations:
            self._variations = list(self._backend.variations)
        elif isinstance(self._case.reference, Prebuilt) and not self._draws_its_inputs:
            self._variations = list(OF_GIVEN_INPUTS if "backward" in self._item.checks else OF_GIVEN_INPUTS[:2])
        elif self._settings.replay is not None:
            self._variations = of_replayed_example(example.seed)
        else:
            self._variations = of_drawn_example(example.seed, self._result.examples)
            if not self.summary.reach.has_rare_branches:
                self._variations = [variation for variation in self._variations if RARE_BRANCHES not in variation]
        self._tell(example, 0)
        runs = 0
        for trial in self._runs.of(example, self._variations, stored):
            self.summary.add(trial)
            self._devices.note(trial)
            if trial.mismatches:
                return trial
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
        result.notes += self._runs.notes.values()
        self.summary.gaps.extend([*self._runs.gaps.values(), *self._backend.gaps(), *current_scope().gaps])
        if self._skips and smallest is None:
            result.notes.append(f"{len(self._skips)} example(s) were skipped: {self._skips[0]}")
        if smallest is None and not result.examples:
            result.status, result.reason = "inconclusive", "No example ran. Pin one, or raise --parity-examples."
        elif smallest is None:
            self.summary.measure_floors()
            result.status = "passed"
            if self._item.is_half_precision and self.summary.floor > margins.HALF_PRECISION_FLOOR:
                self._try_full_precision()
        else:
            self._settings.on_step(self._item.label, "looking for the cause of the failure", None)
            enlarged = self._space.enlarged(smallest.example)
            if isinstance(smallest.outcome, Trial) and not isinstance(self._settings.replay, Path):
                smallest.outcome = self._runs.simplest(smallest.example, smallest.outcome)
            variation = smallest.outcome.job.variation if isinstance(smallest.outcome, Trial) else ()
            larger = functools.partial(self._runs.judged, enlarged, variation)
            trains = isinstance(smallest.outcome, Trial) and smallest.outcome.job.is_training
            report(
                result,
                smallest,
                self._backend,
                self._settings,
                None if trains or enlarged == smallest.example else larger,
            )
            assert result.failure is not None
            result.failure.findings += given_findings(self._case, self._backend, self._item.dtype, result.failure)

    def _try_full_precision(self) -> None:
        assert self._largest is not None
        result, tested = self._result, self._result.dtype
        self._settings.on_step(self._item.label, f"{tested} shows too little, so trying float32", None)
        found = in_full_precision(self._item, self._settings, self._space, self._largest, self.summary.tensors)
        if found.floors is not None:
            self.summary.sharpen(found.floors, found.least_floor)
        elif found.failure is not None:
            failure = Counterexample(self._largest, found.failure, self._backend.findings(), self._backend.logs())
            # A bundle would be replayed in the tested dtype, so the example's sizes and seed stand in for it.
            report(result, failure, self._backend, replace(self._settings, replay_folder=None), None)
            result.reason += f" The rounding of {tested} hides that, so it was found in float32."
