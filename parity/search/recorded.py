"""Recording a model, and items whose reference is such a recording."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from parity.checks.dump import Dump
from parity.checks.local import Local
from parity.common import dtypes
from parity.common.errors import InvalidArgument, RunError
from parity.common.keys import Key
from parity.common.paths import Inputs
from parity.examples.inputs import has_specs, rounded_inputs
from parity.recordings.comparing import Rerun
from parity.recordings.recording import Recording
from parity.recordings.taking import take
from parity.results.coverage import Gap, account_for
from parity.results.notes import worded
from parity.results.parts import Failure
from parity.results.result import Result
from parity.search.failure import apply_known_fault
from parity.search.item import Settings, SingleItem
from parity.search.remarks import eval_mode_note
from parity.suite.case import PASSES, Case
from parity.suite.training import Call
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.model import Model
from parity.trace.trace import Trace


def record(
    model: Callable[..., Any],
    args: Sequence[Any] | Mapping[str, Any] | torch.Tensor,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    *,
    checks: Sequence[str] = PASSES,
    dtype: torch.dtype | str | None = None,
    call: Call | None = None,
    train: bool = False,
    layers: bool = True,
    seed: int = 0,
    update: bool = False,
) -> Dump:
    """Run `model` forward and backward, and save all that `parity.check(parity.Dump(path), model)` holds it to later.

    A dict of `args` holds keyword arguments. A file that exists is replaced only with `update`. The other options are
    those of `check`. The model is left as it is.
    """
    __tracebackhide__ = True
    file, inputs = Path(path).expanduser(), as_inputs(args, kwargs)
    if not callable(model) or isinstance(model, type):
        raise InvalidArgument(f"model={model!r:.80} must be a module or a function.")
    if file.suffix.lower() != ".safetensors":
        raise InvalidArgument(f"The name of a recording must end in .safetensors, and {file} does not.")
    if file.exists() and not update:
        raise InvalidArgument(f"{file} exists, and is left as it is. To replace it, say update=True.")
    subject = Prebuilt(Model(model, given=True))
    case = Case("recording", subject, subject, inputs, checks=checks, call=call, train=train, layers=layers and None)
    recording = take(subject.model, _job(case, inputs, None if dtype is None else dtypes.resolve(dtype), seed))
    file.parent.mkdir(parents=True, exist_ok=True)
    recording.save(file, replace=update)
    return Dump(file)


def as_inputs(args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    __tracebackhide__ = True
    if not isinstance(args, tuple | list | Mapping | torch.Tensor):
        raise InvalidArgument(f"args is a {type(args).__name__}, but must be a tuple of arguments. Write args=(x,).")
    positional = () if isinstance(args, Mapping) else (args,) if isinstance(args, torch.Tensor) else tuple(args)
    inputs = Inputs(positional, {**(args if isinstance(args, Mapping) else {}), **(kwargs or {})})
    if has_specs(inputs):
        raise InvalidArgument("A recording is of one call, so it takes tensors and not specs.")
    return inputs


def _job(case: Case, inputs: Inputs, dtype: torch.dtype | None, seed: int) -> Job:
    if not {*(checks := case.checks or PASSES)} <= {*PASSES} or "forward" not in checks:
        raise InvalidArgument(f"checks={case.checks!r} must be ['forward'] or ['forward', 'backward'] for a recording.")
    inputs = rounded_inputs(inputs, dtype)
    return Job(case=case, options={}, seed=seed, dtype=dtype, checks=tuple(checks), timeout=120.0, inputs=inputs)


class RecordingItem(SingleItem):
    """The case's reference gives the `Dump`, and its candidate is `Prebuilt`. Any inputs must be the recorded ones."""

    def run(self, settings: Settings) -> Result:
        started, result, case, dump = time.monotonic(), self.blank_result(), self.case, self.case.reference()
        assert isinstance(case.candidate, Prebuilt)
        model, gaps = case.candidate.model, list[Gap]()
        try:
            recording = _recording_in(dump) or self._of_plain_dump(dump, model, gaps)
            dtype = self.dtype or (dtypes.resolve(recording.dtype) if recording.is_cast else None)
            self._require_same_call(recording, dtype, dump.how_to_update)
            result.dtype = dtypes.name_of(dtype) if dtype else recording.dtype
            case = replace(case, train=recording.train)
            job = replace(
                _job(case, recording.inputs, dtype, recording.seed),
                constants=tuple(recording.constants),
                changed=tuple(recording.values.named("after_call")),
            )
            job = replace(job, output_grads=recording.output_grads if "backward" in job.checks else {})
            if "backward" in (case.checks or ()) and not recording.output_grads:
                gaps.append(
                    Gap.undecided("backward", "the recording has no gradients", f"To add them, {dump.how_to_update}.")
                )
            elif case.checks is None and not recording.output_grads:
                gaps.append(Gap.unavailable("backward", "the recording has no gradients"))
            job = job if job.output_grads else replace(job, checks=("forward",))
            Rerun(recording, model, job).judge(
                result, min(filter(None, (case.max_floor, settings.max_floor)), default=None)
            )
        except RunError as error:
            result.status, result.reason, result.failure = "error", error.reason, Failure(traceback=error.detail)
        if result.passed and not case.train:
            result.notes += worded([eval_mode_note(model.modules.items())])
        account_for(result, gaps)
        if result.failure is not None:
            result.failure.command = settings.command
            result.reason += f" If that is meant, {dump.how_to_update}." if result.status == "failed" else ""
        apply_known_fault(result, case.known_fault)
        return replace(result, seconds=time.monotonic() - started)

    def _require_same_call(self, recording: Recording, dtype: torch.dtype | None, how_to_update: str) -> None:
        """Another machine may draw the same inputs differently in their last digit."""
        if recording.has_call and self.case.call is None:
            raise RunError("The recording was made with call=, which a file cannot hold. Give the same call= here.")
        given, recorded = (
            dict(inputs.leaves()) for inputs in (rounded_inputs(self.case.inputs, dtype), recording.inputs)
        )

        def is_same(one: Any, other: Any) -> bool:
            if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
                return type(one) is type(other) and bool(one == other)
            is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
            return is_alike and torch.allclose(one.cpu(), other, 1e-5 * one.is_floating_point(), 1e-7, equal_nan=True)

        changed = [path for path in {**given, **recorded} if given and not is_same(given.get(path), recorded.get(path))]
        changed += ["train"] if self.case.train != recording.train and (given or self.case.train) else []
        if changed:
            raise RunError(
                f"{changed[0]} is not as it was recorded. If it is random, seed it. Otherwise {how_to_update}."
            )

    def _of_plain_dump(self, dump: Dump, model: Model, gaps: list[Gap]) -> Recording:
        """Its values stand in for those of a recording of today's model."""
        grads = {name: grad for name, grad in dump.gradients.items() if name.startswith("output")}
        job = _job(replace(self.case, checks=PASSES[: 1 + bool(grads)], layers=False), dump.inputs, self.dtype, 0)
        today = take(model, replace(job, output_grads=grads))
        values = Trace({Key("output", path): value for path, value in dump.outputs.items()})
        for name, grad in dump.gradients.items():
            if not grads:
                gaps.append(Gap.undecided(f"grad({name})", "the dump has no grad(output)", "Save that too."))
            elif name not in grads:
                values[Key("input_grad" if name in dump.inputs.tensors() else "grad", name)] = grad
        why = "only a dump that parity.record wrote has the budgets for that"
        gaps += [Gap.unavailable(name, why) for name in ("growth in rounding error", *dump.layers)]
        return replace(today, values=values, output_grads=grads, environment={}, weights={})


def recording_item(id: str, title: str, dump: Dump, model: Any, options: Mapping[str, Any]) -> RecordingItem:
    """For `check`, whose `options` these are."""
    if not callable(model) or isinstance(model, type):
        raise InvalidArgument(f"candidate={model!r:.80} must be the module or function that is held to the recording.")
    if callable(options["weights"]):
        raise InvalidArgument("For a recording, weights= must be a dict from the recorded names to today's.")
    own = {name: options[name] for name in ("checks", "call", "train", "ignore", "tolerance", "weights", "layers")}
    inputs, subject = as_inputs(options["args"], options["kwargs"]), Prebuilt(Model(model, given=True))
    case = Case(title, lambda: dump, subject, inputs, max_floor=options["max_floor"], **own)
    return RecordingItem(id, "check", case, Local(), options["dtype"] and dtypes.resolve(options["dtype"]))


def _recording_in(dump: Dump) -> Recording | None:
    try:
        return Recording.read(*dump.recorded) if dump.recorded else None
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidArgument(f"The recording {dump.path} is damaged ({error!r}). Record it again.") from None
