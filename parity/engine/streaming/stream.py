"""Runs one item whose reference is lazy, stage by stage, down to a `Result`."""

import contextlib
import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity.dtypes import rounding_unit
from parity.engine.item import Item, Settings
from parity.engine.search import Attempt, Search, apply_known_fault
from parity.engine.streaming.candidates import Candidate, StreamedCandidate, WholeCandidate, plain_run
from parity.engine.streaming.merging import merged
from parity.errors import RunError, Skip, TooLarge, as_run_error
from parity.examples.example import Example, Space
from parity.examples.search import Next
from parity.examples.variations import Variation
from parity.examples.weights import to_candidate
from parity.execution.devices import CPU
from parity.execution.job import Job
from parity.execution.lazy import LazyWeights
from parity.execution.loading import Prebuilt, lazy_candidate, require_room_for
from parity.execution.model import Model
from parity.execution.observation import Opaque, output_leaves
from parity.execution.stages import Stage, StagedModel
from parity.results.model import Failure, Result
from parity.results.text import duration
from parity.running.local import Local
from parity.running.placement import reference_device
from parity.suite.case import PASSES, STEPPING
from parity.suite.factories import asks_for

# A fault in code that all blocks share would otherwise be diagnosed in each of them.
_MOST_FAILING_STAGES = 8
_FAR_OFF = 0.3


@dataclass
class _StageItem(Item):
    jobs: Mapping[int, Job] = field(default_factory=dict)
    """By the seed of their example."""

    @property
    def checks(self) -> tuple[str, ...]:
        return next(iter(self.jobs.values())).checks

    def job(self, example: Example, timeout: float, variation: Variation = (), space: Space | None = None) -> Job:
        return self.jobs[example.seed]


class _GivenExamples(Space):
    def roomy(self, example: Example) -> Example:
        """Another example would have to be taken through all the earlier stages."""
        return example


class Stream:
    """`reference` is the item's reference, as its factory built it."""

    def __init__(self, item: Item, settings: Settings, reference: Model) -> None:
        self._item, self._settings, self._reference = item, settings, reference
        self._examples: list[Example] = []
        self._done: list[tuple[Stage, Result]] = []
        self._notes: list[str] = []
        self._started = time.monotonic()

    def run(self, explore: Callable[[Attempt], object]) -> Result:
        """All examples are drawn first, so that each block is read once for all of them. A failure is not shrunk."""
        explore(self._add_example)
        stage, ending = Stage(), None
        with contextlib.ExitStack() as stack:
            stack.callback(self._item.backend.finish)
            try:
                candidate = self._prepare(stack)
                plan = self._plan(candidate)
                if not gc.get_freeze_count():
                    # Each stage collects its garbage, and would otherwise go through all that the libraries hold.
                    gc.collect()
                    gc.freeze()
                    stack.callback(gc.unfreeze)
                for number, (stage, checks) in enumerate(plan):
                    if not self._judge(candidate, stage, checks, [later for later, _ in plan[number + 1 :]]):
                        break
                self._excuse_moved_boundaries(candidate)
            except Skip as skip:
                ending = replace(self._item.blank_result(), status="skipped", reason=str(skip))
            except RunError as error:
                ending = replace(
                    self._item.blank_result(), reason=error.reason, failure=Failure(traceback=error.detail)
                )
        self._done += [] if ending is None else [(stage, ending)]
        result = self._result()
        apply_known_fault(result, self._item.case.known_fault)
        return result

    def _add_example(self, example: Example, stored: object = None) -> Next:
        # The stages know an example by its seed, and a suite may pin the same one twice.
        while any(example.seed == other.seed for other in self._examples):
            example = replace(example, seed=example.seed + 1)
        self._examples.append(example)
        return Next.GO_ON

    def _prepare(self, stack: contextlib.ExitStack) -> Candidate:
        item, backend = self._item, self._item.backend
        if built_in := [name for name in self._examples[0].dims if asks_for(item.case.reference, name)]:
            raise RunError(
                f"A lazy reference is built once for all examples, so it cannot ask for the dim {built_in[0]}."
            )
        stack.enter_context(self._reference.cleanup)
        jobs = [item.job(example, self._settings.timeout) for example in self._examples]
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

    def _staged(self, stack: contextlib.ExitStack, side: Any, model: Model, jobs: Sequence[Job]) -> StagedModel:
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
            raise as_run_error(error, f"The {side}") from None
        return staged

    def _plan(self, candidate: Candidate) -> list[tuple[Stage, tuple[str, ...]]]:
        """Each stage with its checks. What cannot be judged a block at a time comes last, on the whole model."""
        checks = self._item.checks
        passes = tuple(check for check in checks if check in PASSES)
        stages = candidate.stages() if passes else []
        plan = [(stage, ("forward",) if candidate.forward_only else passes) for stage in stages]
        whole = tuple(check for check in checks if check in STEPPING)
        if candidate.needs_whole_run:
            whole = (*self._passes_that_fit(candidate), *whole)
        self._notes = candidate.notes
        if not (plan or whole):
            raise Skip(f"with a lazy reference, there is no check {checks[0]}")
        return plan + [(Stage(), whole)] * bool(whole)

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
        staged = [result for stage, result in self._done if not stage.is_whole]
        errors = [max((c.error or 0 for c in r.failure.comparisons), default=0) if r.failure else 0 for r in staged]
        if len(errors) < 2 or (least := min(errors)) < _FAR_OFF:
            return
        failures, self._done = self._done, []
        self._judge(candidate, Stage(), self._passes_that_fit(candidate), [])
        if self._done[0][1].passed and (self._done[0][1].detection_floor or 0) < least / 2:
            self._done += [pair for pair in failures if pair[0].is_whole]
            self._notes = [
                "The candidate's hidden states mean something else than the reference's, so it was judged whole."
            ]
        else:
            self._done = failures

    def _judge(self, candidate: Candidate, stage: Stage, checks: tuple[str, ...], later: Sequence[Stage]) -> bool:
        """Judge one stage, and say whether to go on."""
        failed = sum(result.status == "failed" for _, result in self._done)
        settings = replace(self._settings, shared=None, replay=None, on_example=lambda item, example: None)
        with candidate.in_stage(stage, "backward" in checks) as (reference, backend, changes):
            item = self._item_of(candidate, stage, checks, reference, changes)
            search = Search(
                replace(item, backend=backend),
                replace(settings, replay_folder=None) if failed else settings,
                _GivenExamples({}, {}),
            )
            result = search.run(lambda attempt: all(attempt(example) is Next.GO_ON for example in self._examples))
            self._done.append((stage, result))
            failed += result.status == "failed"
            if failed == _MOST_FAILING_STAGES and later:
                self._notes.append(f"After {failed} failing stages, the remaining {len(later)} were not checked.")
            self._tell(candidate.reference, later)
            if result.status in ("error", "skipped", "known_fault") or failed == _MOST_FAILING_STAGES:
                return False
        del item, search, reference, changes
        gc.collect()
        return True

    def _item_of(
        self, candidate: Candidate, stage: Stage, checks: tuple[str, ...], reference: Model, changes: dict[str, Any]
    ) -> Item:
        item, uncompared = (
            self._item,
            [] if stage.is_whole else [*candidate.uncompared, *candidate.reference.judged_earlier(stage)],
        )
        layers = False if item.case.layers is False or (stage.is_whole and self._done) else None
        case = replace(
            item.case, reference=Prebuilt(reference), checks=None, layers=layers, known_fault=None, **changes
        )
        case = case if stage.is_whole else replace(case, call=None)
        values = [candidate.values_for(stage, number) for number in range(len(self._examples))]
        if stage.after and not stage.until:
            # What the model returns of earlier blocks, such as their hidden states or caches, is not known here.
            outputs = output_leaves(plain_run("reference", reference, stage, candidate.jobs[0], 0, values[0][0]))
            uncompared += [path for path, value in outputs.items() if _is_unknown(value)]
        shared: dict[str, Any] = {"case": case, "checks": checks, "weights": {}, "uncompared": tuple(uncompared)}
        jobs = {
            job.seed: replace(job, inputs=stage.inputs(job.inputs, number, hidden), output_grads=grads, **shared)
            for number, (job, (hidden, grads)) in enumerate(zip(candidate.jobs, values, strict=True))
        }
        # The residual stream hides a module's error from the block's output, though that has a low floor.
        coarse = rounding_unit(item.dtype or item.native_dtype) >= rounding_unit(torch.float16)
        tries_layers = coarse or bool(item.case.layers)
        return _StageItem(
            item.id, item.suite_name, case, item.backend, item.dtype, item.point, item.native_dtype, tries_layers, jobs
        )

    def _tell(self, reference: StagedModel, later: Sequence[Stage]) -> None:
        (stage, latest), count, so_far = self._done[-1], len(self._done), self._result()
        # A failing stage takes far longer than the others will.
        usual = [pair for pair in self._done if pair[1].passed] or self._done
        pace = sum(result.seconds for _, result in usual) / sum(reference.size_of(done) for done, _ in usual)
        left = f", about {duration(pace * sum(map(reference.size_of, later)))} left" if later else ""
        news = f"stage {count} of {count + len(later)}, {stage}: {latest.status}{left}. {latest.reason}"
        if so_far.passed and later:
            so_far.status = "inconclusive"
            so_far.reason = f"The run ended after {count} of {count + len(later)} stages. Those had no mismatch."
        self._settings.on_progress(self._item, news.strip(), so_far)

    def _result(self) -> Result:
        result = merged(self._done)
        for check in self._item.checks:
            if check not in (*PASSES, *STEPPING) or (result.passed and check not in result.checks):
                result.not_checked.setdefault(check, "it needs the whole reference in memory")
        result.not_checked |= self._item.backend.not_checked()
        note = f"Streamed in {len(self._done)} stage(s). No hard values, strides or second calls were tried."
        result.notes[:0] = [note, *self._notes]
        result.details = {**result.details, "streamed": True}
        result.seconds = time.monotonic() - self._started
        return result


def _is_unknown(output: object) -> bool:
    return isinstance(output, Opaque) or (isinstance(output, torch.Tensor) and bool(output.isnan().all()))
