"""Runs one item whose reference is lazy, stage by stage, down to a `Result`."""

import contextlib
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from parity.checks.local import Local
from parity.checks.placement import reference_device
from parity.common import margins
from parity.common.errors import RunError, Skip, TooLarge, as_run_error
from parity.common.garbage import quick_collections
from parity.common.progress import duration
from parity.examples.example import Example
from parity.examples.shrinking import Next
from parity.examples.variations import Variation
from parity.examples.weights import to_candidate
from parity.results.coverage import Gap
from parity.results.parts import Failure
from parity.results.result import Result
from parity.search.item import Item, Settings
from parity.search.search import Attempt, Search
from parity.search.streaming.candidates import Candidate, StreamedCandidate, WholeCandidate
from parity.search.streaming.faults import gravest
from parity.search.streaming.stage_items import GivenExamples, stage_item
from parity.search.summary import Summary
from parity.suite.case import ON_REQUEST, PASSES
from parity.suite.factories import asks_for
from parity.suite.training import Side
from parity.trace.devices import CPU
from parity.trace.job import Job
from parity.trace.lazy import LazyWeights
from parity.trace.loading import lazy_candidate, require_room_for
from parity.trace.model import Model
from parity.trace.stages import Stage, StagedModel

# A fault in code that all blocks share would otherwise be diagnosed in each of them.
_MOST_FAILING_STAGES = 8


class _Judged(NamedTuple):
    stage: Stage
    outcome: Result
    summary: Summary | None = None
    seconds: float = 0.0


class Stream:
    """`reference` is the item's reference, as its factory built it."""

    def __init__(self, item: Item, settings: Settings, reference: Model) -> None:
        self._item, self._settings, self._reference = item, settings, reference
        self._examples: list[Example] = []
        self._variations: list[Variation] = []
        self._done: list[_Judged] = []
        self._notes: list[str] = []
        self._gaps: list[Gap] = []
        self._started = time.monotonic()

    def run(self, explore: Callable[[Attempt], object]) -> Result:
        """All examples are drawn first, so that each block is read once for all of them. A failure is not shrunk."""
        explore(self._add_example)
        stage, blank = Stage(), self._item.blank_result()
        with contextlib.ExitStack() as stack:
            try:
                candidate = self._prepare(stack)
                plan = self._plan(candidate)
                stack.enter_context(quick_collections())
                for number, (stage, checks) in enumerate(plan):
                    if not self._judge(candidate, stage, checks, [later for later, _ in plan[number + 1 :]]):
                        break
                self._excuse_moved_boundaries(candidate)
            except Skip as skip:
                self._done.append(_Judged(stage, replace(blank, status="skipped", reason=str(skip))))
            except RunError as error:
                outcome = replace(blank, reason=error.reason, failure=Failure(traceback=error.detail))
                self._done.append(_Judged(stage, outcome))
        return self._result(self._done)

    def _add_example(self, example: Example, stored: object = None) -> Next:
        for variation in self._item.backend.variations or [()]:
            # The stages know a run by its seed, and a suite may pin the same example twice.
            while any(example.seed == other.seed for other in self._examples):
                example = replace(example, seed=example.seed + 1)
            self._examples.append(example)
            self._variations.append(variation)
        return Next.GO_ON

    def _prepare(self, stack: contextlib.ExitStack) -> Candidate:
        item, backend = self._item, self._item.backend
        if built_in := [name for name in self._examples[0].dims if asks_for(item.case.reference, name)]:
            raise RunError(
                f"A lazy reference is built once for all examples, so it cannot ask for the dim {built_in[0]}."
            )
        stack.enter_context(self._reference.cleanup)
        runs = zip(self._examples, self._variations, strict=True)
        jobs = [item.job(example, self._settings.timeout, variation) for example, variation in runs]
        jobs = [replace(job, reference_device=reference_device(backend, job)) for job in jobs]
        reference = self._staged(stack, "reference", self._reference, jobs)
        here = type(backend) is Local and not backend.isolated and (backend.device or CPU).type == "cpu"
        try:
            own = lazy_candidate(jobs[0]) if here else None
        except Exception as error:
            raise as_run_error(error, "Loading the candidate") from None
        if own is not None:
            stack.enter_context(own.cleanup)
            staged = self._staged(stack, "candidate", own, jobs)
            if staged.weights.blocks and staged.weights.blocks.keys() == reference.weights.blocks.keys():
                return StreamedCandidate(reference, backend, jobs, staged)
        weights = reference.weights.state()
        shapes = (
            {name: tuple(w.shape) for name, w in to_candidate(weights, item.case.weights).items()}
            if item.case.layout
            else {}
        )
        return WholeCandidate(reference, backend, [replace(job, weights=weights, shapes=shapes) for job in jobs])

    def _staged(self, stack: contextlib.ExitStack, side: Side, model: Model, jobs: Sequence[Job]) -> StagedModel:
        weights, job = LazyWeights.of(model.modules), jobs[0]
        assert weights is not None
        device = torch.device(job.reference_device or CPU) if side == "reference" else CPU
        stack.enter_context(weights.computing_in(job.dtype, device))
        stack.enter_context(model.borrowed())
        model.set_mode(job.case.train)
        staged = StagedModel(model, weights, job.case.caller(side))
        try:
            staged.find_leading_modules([job.inputs for job in jobs])
        except Exception as error:
            raise as_run_error(error, f"The {side}", of_reference=side == "reference") from None
        return staged

    def _plan(self, candidate: Candidate) -> list[tuple[Stage, tuple[str, ...]]]:
        """Each stage with its checks. What cannot be judged a block at a time comes last, on the whole model."""
        checks = self._item.checks
        passes = tuple(check for check in checks if check in PASSES)
        stages = candidate.stages() if passes else []
        plan = [(stage, ("forward",) if candidate.forward_only else passes) for stage in stages]
        whole = tuple(check for check in checks if check in ON_REQUEST)
        if candidate.needs_whole_run:
            whole = (*self._passes_that_fit(candidate), *whole)
        self._notes = candidate.notes
        self._gaps = [Gap.unavailable(path, "no single stage can judge that") for path in candidate.uncompared]
        if not (plan or whole):
            raise Skip(f"with a lazy reference, there is no check {checks[0]}")
        return plan + ([(Stage(), whole)] if whole else [])

    def _passes_that_fit(self, candidate: Candidate) -> tuple[str, ...]:
        """Those that the whole model has room for."""
        try:
            require_room_for(candidate.reference.weights.state().values(), backward=True)
        except TooLarge:
            return ("forward",)
        return tuple(check for check in self._item.checks if check in PASSES)

    def _excuse_moved_boundaries(self, candidate: Candidate) -> None:
        """A port may permute or rotate the channels of all its hidden states, and then every stage is far off.

        That is no fault if the whole model passes, and could have shown a far smaller error.
        """
        staged = [done.outcome for done in self._done if not done.stage.is_whole]
        errors = [max((c.error or 0 for c in r.failure.comparisons), default=0) if r.failure else 0 for r in staged]
        if len(errors) < 2 or (least := min(errors)) < margins.NEAR:
            return
        self._judge(candidate, Stage(), self._passes_that_fit(candidate), [])
        if (whole := self._result(self._done[-1:])).passed and (whole.detection_floor or 0) < least / 2:
            self._done = [done for done in self._done if done.stage.is_whole]
            self._notes = [
                "The candidate's hidden states mean something else than the reference's, so it was judged whole."
            ]
            self._gaps = []
        else:
            self._done.pop()

    def _judge(self, candidate: Candidate, stage: Stage, checks: tuple[str, ...], later: Sequence[Stage]) -> bool:
        """Judge one stage, and say whether to go on."""
        failed = sum(done.outcome.status == "failed" for done in self._done)
        settings = replace(
            self._settings, shared=None, replay=None, on_step=lambda *_: None, on_progress=lambda *_: None
        )
        settings = replace(settings, replay_folder=None) if failed else settings
        started = time.monotonic()
        with candidate.in_stage(stage, "backward" in checks) as sides:
            if stage.is_whole and self._done:
                sides = sides._replace(case=replace(sides.case, layers=False))
            search = Search(stage_item(self._item, candidate, stage, sides, checks), settings, GivenExamples({}, {}))
            result = search.run(lambda attempt: all(attempt(example) is Next.GO_ON for example in self._examples))
            self._done.append(_Judged(stage, result, search.summary, time.monotonic() - started))
            failed += result.status == "failed"
            if failed == _MOST_FAILING_STAGES and later:
                self._notes.append(f"After {failed} failing stages, the remaining {len(later)} were not checked.")
            self._tell(candidate.reference, later)
            if result.status in ("error", "skipped", "known_fault") or failed == _MOST_FAILING_STAGES:
                return False
        del search, sides
        gc.collect()
        return True

    def _tell(self, reference: StagedModel, later: Sequence[Stage]) -> None:
        (stage, latest, *_), count, so_far = self._done[-1], len(self._done), self._result(self._done)
        # A failing stage takes far longer than the others will.
        usual = [done for done in self._done if done.outcome.passed] or self._done
        pace = sum(done.seconds for done in usual) / sum(reference.size_of(done.stage) for done in usual)
        left = f", about {duration(pace * sum(map(reference.size_of, later)))} left" if later else ""
        news = f"stage {count} of {count + len(later)}, {stage}: {latest.status}{left}. {latest.reason}"
        if so_far.passed and later:
            so_far.status = "inconclusive"
            so_far.reason = f"The run ended after {count} of {count + len(later)} stages. Those had no mismatch."
        self._settings.on_progress(self._item, news.strip(), so_far)

    def _result(self, stages: Sequence[_Judged]) -> Result:
        item, summaries = self._item, [done.summary for done in stages if done.summary]
        checks = tuple(check for check in item.checks if any(check in summary.checks for summary in summaries))
        # The blocks have been paired, which is as much as `layers=True` insists on.
        case = item.case if all(done.stage.is_whole for done in stages) else replace(item.case, layers=None)
        summary = Summary(replace(case, checks=None), checks, self._settings.max_floor, False, item.is_half_precision)
        for other in summaries:
            summary.absorb(other)
        summary.gaps.extend([*item.backend.gaps(), *self._gaps])
        result = summary.completed(gravest([(done.stage, done.outcome) for done in stages]))
        for check in item.checks:
            if check not in (*PASSES, *ON_REQUEST) or (result.passed and check not in checks):
                result.not_checked.setdefault(check, "it needs the whole reference in memory")
        no_gap = {*result.checks, *(check for check in PASSES if check not in (item.case.checks or PASSES))}
        result.not_checked = {name: why for name, why in result.not_checked.items() if name not in no_gap}
        note = f"Streamed in {len(self._done)} stage(s). No hard values, strides or second calls were tried."
        result.notes[:0] = [note, *self._notes]
        result.details = {**result.details, "streamed": True}
        result.seconds = time.monotonic() - self._started
        return result
