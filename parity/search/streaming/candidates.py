"""The two kinds of candidate in a streamed check: one that is lazy too, and one that runs whole."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from parity.checks.backend import Backend
from parity.checks.layers import module_names
from parity.common.errors import RunError, as_run_error
from parity.common.paths import grad_of
from parity.search.streaming.recording import Playback, Recording
from parity.suite.case import Case
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.model import Model
from parity.trace.observation import output_leaves
from parity.trace.stages import Stage, StagedModel, hidden_state

# One piece of the output head has at most so many weights, and gives at most so many logits.
HEAD_WEIGHTS, HEAD_LOGITS = 2**26, 2**24


def plain_run(side: str, part: Model, stage: Stage, job: Job, number: int, hidden: torch.Tensor | None) -> Any:
    inputs = stage.inputs(job.inputs, number, hidden)
    try:
        with torch.no_grad():
            return part.target(*inputs.args, **inputs.kwargs)
    except Exception as error:
        raise as_run_error(error, f"The {side}", of_reference=side == "reference") from None


def stages_between(cuts: Sequence[str]) -> list[Stage]:
    return [Stage(after, until) for after, until in zip([None, *cuts], [*cuts, None], strict=True)]


class Sides(NamedTuple):
    """The reference's part for one stage, with the backend and the case that run the candidate's."""

    reference: Model
    backend: Backend
    case: Case


class Candidate(ABC):
    def __init__(self, reference: StagedModel, backend: Backend, jobs: Sequence[Job]) -> None:
        self.reference, self.backend, self.jobs = reference, backend, jobs
        self.notes: list[str] = []
        self.uncompared: list[str] = []
        """The tensors that no single stage can judge."""
        self.forward_only = False
        self.needs_whole_run = False
        """The stages do not speak for the candidate as it really runs."""

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def in_stage(self, stage: Stage, backward: bool) -> contextlib.AbstractContextManager[Sides]:
        """Hold the weights of `stage`, and afterwards go on to the next."""

    @abstractmethod
    def values_for(self, stage: Stage, number: int) -> tuple[torch.Tensor | None, dict[str, torch.Tensor]]:
        """The hidden state that a stage of this example starts from, and its incoming gradients if they are known."""


class StreamedCandidate(Candidate):
    """Its stages run beside the reference's. Each gets a drawn incoming gradient, so one sweep does both passes."""

    def __init__(self, reference: StagedModel, backend: Backend, jobs: Sequence[Job], own: StagedModel) -> None:
        super().__init__(reference, backend, jobs)
        self._own, self._hidden = own, dict[int, torch.Tensor]()
        self._blocks = dict(zip(reference.weights.blocks, own.weights.blocks, strict=True))

    def stages(self) -> list[Stage]:
        *stages, last = stages_between(list(self._blocks))
        ours, theirs = (side.weights for side in (self.reference, self._own))
        shapes = {side.head and side.model.get_parameter(f"{side.head}.weight").shape for side in (ours, theirs)}
        if len(shapes) > 1 or not (shape := shapes.pop()):
            return [*stages, last]
        count, width = map(int, shape)
        tokens = max(t.shape[:2].numel() for job in self.jobs for t in job.inputs.tensors().values())
        # A loss needs all the logits at once.
        if (step := min(HEAD_WEIGHTS // width, HEAD_LOGITS // tokens + 1)) >= count or "labels" in self.jobs[
            0
        ].inputs.kwargs:
            return [*stages, last]
        return [*stages, *(replace(last, rows=slice(at, min(at + step, count))) for at in range(0, count, step))]

    @contextlib.contextmanager
    def in_stage(self, stage: Stage, backward: bool) -> Iterator[Sides]:
        with self.reference.part(stage, backward) as reference, self._own.part(stage, backward) as own:
            own.adopt_names(reference, parameters=self.jobs[0].case.weights is None)
            yield Sides(reference, self.backend, replace(self.jobs[0].case, candidate=Prebuilt(own)))
            if stage.until is not None:
                self._go_on(stage, {"reference": (self.reference, reference), "candidate": (self._own, own)})

    def _go_on(self, stage: Stage, sides: dict[str, tuple[StagedModel, Model]]) -> None:
        """The examples after a failing one have not been run, but the next stage starts from them too."""
        for name, (side, part) in sides.items():
            for number, job in enumerate(self.jobs):
                if number not in side.ended_with:
                    plain_run(name, part, stage, job, number, self._hidden.get(number))
        for number, theirs in self._own.ended_with.items():
            hidden, ours = (hidden_state(r.output)[1].cpu() for r in (theirs, self.reference.ended_with[number]))
            # After a gross fault, the later blocks can still be judged from the reference's own value.
            self._hidden[number] = (
                hidden.to(ours).where(hidden.isfinite(), ours) if hidden.shape == ours.shape else ours
            )
        self.reference.go_on()
        self._own.go_on()

    def values_for(self, stage: Stage, number: int) -> tuple[torch.Tensor | None, dict[str, torch.Tensor]]:
        return self._hidden.get(number), {}


class WholeCandidate(Candidate):
    """It runs first, with hooks. The stages end at the blocks whose outputs, and gradients, it has shown."""

    def __init__(self, reference: StagedModel, backend: Backend, jobs: Sequence[Job]) -> None:
        super().__init__(reference, backend, jobs)
        self._recordings = [Recording(backend, job) for job in jobs]

    def stages(self) -> list[Stage]:
        if not self.reference.weights.blocks:
            return [Stage()]
        blocks, outputs = self._run_reference()
        try:
            for recording, within, at_the_end in zip(self._recordings, blocks, outputs, strict=True):
                recording.record(within, at_the_end)
        except RunError as error:
            if not error.shrinkable:
                raise
            return [Stage()]
        cuts = [name for name in self.reference.weights.blocks if all(name in r.outputs for r in self._recordings)]
        if not cuts:
            self.notes.append("No block of the candidate pairs with one of the reference, so it was judged whole.")
            return [Stage()]
        if "backward" in self.jobs[0].checks:
            self.reference.find_shared_gradients(self.jobs[0].inputs)
        if self.reference.shares_state and "backward" in self.jobs[0].checks:
            self.notes.append("The blocks share state, whose gradient no stage sees, so the stages went only forward.")
            self.needs_whole_run = self.forward_only = True
        elif not all(recording.is_the_same_without_hooks() for recording in self._recordings):
            self.notes.append("With hooks the candidate gave other bits, so its run without was judged whole too.")
            self.needs_whole_run = True
        self._leave_out_what_spans_stages(outputs[0])
        return stages_between(cuts)

    def _run_reference(self) -> tuple[list[dict[str, tuple[str, torch.Tensor]]], list[dict[str, torch.Tensor]]]:
        """The output of each block and of the model, for each example, from one sweep through the checkpoint."""
        blocks: list[dict[str, tuple[str, torch.Tensor]]] = [{} for _ in self.jobs]
        for stage in stages_between(list(self.reference.weights.blocks)):
            with self.reference.part(stage) as part:
                ends = [
                    plain_run("reference", part, stage, job, n, blocks[n][stage.after][1] if stage.after else None)
                    for n, job in enumerate(self.jobs)
                ]
            for number, result in self.reference.ended_with.items():
                path, hidden = hidden_state(result.output)
                blocks[number][str(stage.until)] = path, hidden.cpu()
            self.reference.go_on()
        return blocks, [
            {path: t.cpu() for path, t in output_leaves(end).items() if torch.is_tensor(t) and not t.isnan().all()}
            for end in ends
        ]

    def _leave_out_what_spans_stages(self, outputs: dict[str, torch.Tensor]) -> None:
        """The candidate gives only the sum of a gradient that comes from several stages, and whole caches."""
        job, theirs = self.jobs[0], self._recordings[0].run(hooked=True)[0].outputs
        self.uncompared = [path for path, value in theirs.items() if path not in outputs and value is not None]
        if "backward" in job.checks:
            floating = [path for path, tensor in job.inputs.tensors().items() if tensor.is_floating_point()]
            self.uncompared += map(grad_of, [*floating, *(name for tie in self.reference.model.ties() for name in tie)])

    @contextlib.contextmanager
    def in_stage(self, stage: Stage, backward: bool) -> Iterator[Sides]:
        case = self.jobs[0].case
        case = case if stage.is_whole else replace(case, weights=None, modules=module_names(case))
        backend = Playback(self.backend, stage, {recording.job.seed: recording for recording in self._recordings})
        with self.reference.part(stage, backward, every_token=backward or bool(case.noise.weights)) as reference:
            yield Sides(reference, backend, case)
            for number, job in enumerate(self.jobs) if stage.until else ():
                if number not in self.reference.ended_with:
                    plain_run("reference", reference, stage, job, number, self.values_for(stage, number)[0])
        self.reference.go_on()

    def values_for(self, stage: Stage, number: int) -> tuple[torch.Tensor | None, dict[str, torch.Tensor]]:
        recording = self._recordings[number]
        hidden = recording.outputs[stage.after][0].value if stage.after else None
        if stage.is_whole or self.forward_only:
            return hidden, {}
        if stage.until is None:
            return hidden, recording.job.output_grads
        return hidden, {f"output.{stage.until}": replica.value for replica in recording.gradients[stage.until][:1]}
