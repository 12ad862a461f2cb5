"""Calls the user's step function, and watches the backward passes and the optimizers inside it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parity.common.errors import RunError, as_run_error
from parity.common.keys import Key, Role
from parity.common.paths import Inputs, grad_of, leaves
from parity.common.torch_internals import without_dispatch_modes
from parity.examples.seeds import random_states, seeded
from parity.suite.training import Side
from parity.trace.hooks import Tracer, Visit
from parity.trace.in_place import Watched
from parity.trace.job import Job
from parity.trace.model import Model
from parity.trace.shards import local_part
from parity.trace.trace import Trace
from parity.trace.training import checkpoints
from parity.trace.training.averages import Averages
from parity.trace.training.borrowing import borrowing
from parity.trace.training.schedules import Schedules
from parity.trace.training.steps import CLASS, IDLE_STEP, Step
from parity.trace.training.trained_weights import TrainedWeights

_SEED_OF_A_STEP, _SEED_AT_SAVING = 7919, 104_729


class Held(NamedTuple):
    """A weight that an optimizer is about to step, with its parameter group."""

    name: str
    tensor: torch.Tensor
    group: dict[str, Any]


class Trainer:
    """Records in `trace`. `place` puts an input where the model runs, `export` makes a record of a tensor, and `visit`
    sees each boundary of a module, all as in an `Execution`."""

    def __init__(
        self,
        subject: Model,
        job: Job,
        side: Side,
        trace: Trace,
        place: Callable[[str, torch.Tensor], torch.Tensor],
        export: Callable[[str, str, Any], Any],
        visit: Visit,
    ) -> None:
        assert job.case.training is not None
        self.job, self._training, self._side = job, job.case.training, side
        self._subject, self._place, self._export, self._visit = subject, place, export, visit
        self.weights = TrainedWeights(subject)
        self.step, self.trace, self._tracer = Step(0), trace, Tracer(visit)
        self.callers: dict[tuple[str, int], str] = {}
        self._open: list[tuple[Optimizer, list[Held]]] = []
        self._looks_late = job.late_gradients and side == "candidate"
        self._had_gradient: set[str] = set()
        self._norms: dict[str, float] = {}
        self._groups: dict[str, dict[str, Any]] = {}
        self._schedules: Schedules
        self._averages: Averages
        self.averages: list[dict[str, torch.Tensor]] = []
        """The running averages of the weights that the loop has kept so far."""

    def run(self) -> list[Step]:
        job, training, model = self.job, self._training, self._subject.target
        make, take_step = (training.function(name, self._side) for name in ("optimizer", "step"))
        batches, steps = list(enumerate((job.inputs, *job.later_inputs), start=1)), []
        with contextlib.ExitStack() as stack:
            with without_dispatch_modes():
                stack.enter_context(borrowing([make, take_step, training.save, training.load], self._subject))
            stack.enter_context(self._watching())
            if (optimizer := self._named(make, "optimizer", model)) is None:
                raise RunError("Training's optimizer function returned None. It must return the optimizer.")
            if flat := self.weights.flattened():
                raise RunError(
                    f"The {self._side} keeps {flat[0]} as a flat shard, as FullyShardedDataParallel does, so it cannot "
                    "be compared. Shard with torch.distributed.fsdp.fully_shard, whose weights keep their shapes."
                )
            with without_dispatch_modes():
                self._schedules = Schedules(optimizer, take_step, stack)
                self._averages = Averages(optimizer, take_step, self.weights)
            lost_streams = [] if job.load_from is None else self._load(optimizer, Path(job.load_from))
            if job.load_from is not None:
                batches = batches[job.steps_before_saving :]
                self.trace.add("loaded", self._other_state(optimizer), step=batches[0][0])
            for number, batch in batches[: job.steps_before_saving if job.save_to else None]:
                steps.append(self._one_step(Step(number, lost_streams=lost_streams), take_step, optimizer, batch))
            if self._side == "candidate" and "resume" in (job.case.checks or ()):
                self.trace.add("saved", self._other_state(optimizer), step=steps[-1].number)
            if job.save_to is not None:
                self._save(optimizer, Path(job.save_to))
            with without_dispatch_modes():
                steps[-1].has_unknown_scheduler = self._schedules.has_unknown
                steps[-1].horizon, steps[-1].steps_schedulers = self._schedules.horizon(), self._schedules.advances
                steps[-1].forecast = self._schedules.forecast(self._groups, job.forecast) if job.forecast else {}
        return steps

    @contextlib.contextmanager
    def _streams_as_saved(self) -> Iterator[None]:
        """Put the global random streams into a state that only restoring them gives again."""
        with seeded(self.job.seed + _SEED_AT_SAVING):
            for device in {"cpu", *(weight.device.type for weight in self._subject.parameters.values())}:
                torch.rand(1, device=device)
            yield

    def _save(self, optimizer: Any, folder: Path) -> None:
        save = self._training.save or functools.partial(checkpoints.save, averages=self._averaged_tensors())
        with self._streams_as_saved():
            self._named(save, "save", self._subject.target, optimizer, folder)

    def _load(self, optimizer: Any, folder: Path) -> list[str]:
        """Returns the random streams that the user's own checkpoint did not restore."""
        load = self._training.load or functools.partial(checkpoints.load, averages=self._averaged_tensors())
        with self._streams_as_saved():
            saved = random_states()
        with seeded(self.job.seed):
            self._named(load, "load", self._subject.target, optimizer, folder)
            restored = random_states()
        self.averages = self._averages.find()
        return [name for name in saved if restored[name] != saved[name]] if self._training.load else []

    def _averaged_tensors(self) -> list[torch.Tensor]:
        return [tensor for average in self._averages.find() for tensor in average.values()]

    def _other_state(self, optimizer: Any) -> dict[str, Any]:
        state = checkpoints.other_state(optimizer)
        known = {local_part(tensor).data_ptr() for tensor in state.values()}
        for number, average in enumerate(self._averages.find()):
            loose = {name: tensor for name, tensor in average.items() if local_part(tensor).data_ptr() not in known}
            prefix = f"average[{number}]" if number else "average"
            state |= {f"{prefix}.{name}": tensor for name, tensor in loose.items()}
        return {name: self._export(name, name, value) for name, value in state.items()}

    def _named(self, function: Callable[..., Any], name: str, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise as_run_error(error, f"The {self._side}'s {name} function", self._side == "reference") from None

    def _one_step(self, step: Step, take_step: Callable[..., Any], optimizer: Any, batch: Inputs) -> Step:
        self.step, self._norms, self._tracer = step, {}, Tracer(self._visit, step.number)
        self._open.clear()
        self._record("before", self.weights.widest())
        for number, average in enumerate(self.averages):
            for tensor in average.values() if self.job.displaces_averages else ():
                tensor.detach().mul_(0.5)
            self._record("average_before", average, call=number)
        self._schedules.before_step()
        buffers = Watched()
        buffers.add(self.weights.buffers())
        batch = batch.map(self._place)
        # A step gets the same random numbers whether or not the run was resumed before it.
        with (
            seeded(self.job.seed + self.job.attempt + _SEED_OF_A_STEP * step.number),
            self._tracer.watching(self._subject) if self.job.hooked else contextlib.nullcontext(),
        ):
            unused = random_states()
            returned = self.call(take_step, self._subject.target, optimizer, *batch.args, **batch.kwargs)
            step.random_states = dict(random_states().items() - unused.items())
        self.callers |= self._tracer.callers
        self._schedules.after_step()
        for path, loss in leaves(returned, "loss"):
            if isinstance(loss, float) or (isinstance(loss, torch.Tensor) and loss.is_floating_point()):
                self._record("loss", {path: loss})
        own = self.weights.of_model()
        self._record("after", self.weights.widest())
        self._record("copy", {name: own[name] for name in sorted(self.weights.masters)})
        self._record("buffer", self.weights.buffers())
        buffers.tensors = {name: now for name, now in self.weights.buffers().items() if name in buffers.tensors}
        step.changed_buffers = buffers.changed()
        with without_dispatch_modes():
            self.averages = self._averages.find()
        for number, average in enumerate(self.averages):
            self._record("average", average, call=number)
        self._record("buffer", self._averages.buffers(self.averages))
        step.untied = self.weights.untied()
        active = self._had_gradient | self.weights.held.keys()
        step.idle = [name for name, weight in own.items() if weight.requires_grad and name not in active]
        with without_dispatch_modes():
            self.after_step()
        return step

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def before_update(self, held: list[Held], scale: float) -> None:
        """The gradients have been recorded, and are `scale` times what the optimizer will use."""

    def after_update(self) -> None:
        """The optimizer has stepped."""

    def after_step(self) -> None:
        """The user's function has returned, and all is recorded."""

    def _record(self, role: Role, tensors: dict[str, Any], **place: Any) -> None:
        for name, tensor in tensors.items():
            path = grad_of(name) if role in ("grad", "unclipped") else name
            self.trace[Key(role, name, step=self.step.number, **place)] = self._export(path, name, tensor)

    def gradients_seen(self, name: str) -> int:
        """How many of this weight's the step has had so far. An optimizer such as L-BFGS looks at several."""
        return next(n for n in itertools.count() if Key("grad", name, call=n, step=self.step.number) not in self.trace)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """torch's hooks for all optimizers also see those inside a wrapper. It has none for these two functions."""
        backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale
        depth = 0

        def watched_backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            nonlocal depth
            # A gradient that is handed on, as from one stage of a pipeline to the next, has been damped already.
            for _, root in leaves(tensors, "loss") if self.job.damping is not None and not depth else ():
                if torch.is_tensor(root) and root.requires_grad and root.numel() == 1:
                    root.register_hook(lambda grad: grad * self.job.damping)
            idle = self._idle_weights() if not depth else []
            before = [None if weight.grad is None else weight.grad.clone() for weight in idle]
            if not self.job.may_be_idle:
                # A loop may zero its gradients in place as long as the model gives each weight one in every step.
                before = [None] * len(idle)
            depth += 1
            self._tracer.recomputing = True
            try:
                backward(tensors, grad_tensors, *args, **kwargs)
            finally:
                depth -= 1
                self._tracer.recomputing = depth > 0
            for weight, grad in zip(idle, before, strict=True):
                weight.grad = grad
            if not depth:  # Activation checkpointing may run one backward pass inside another.
                with without_dispatch_modes():
                    self._after_backward()

        def watched_scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            if scaler.is_enabled() and self.step.loss_scale is None:
                if self.job.loss_scale is not None:
                    scale(scaler, outputs)  # A scaler can be set only once it has been used.
                    scaler.update(self.job.loss_scale)
                with without_dispatch_modes():
                    self.step.loss_scale = scaler.get_scale()
            return scale(scaler, outputs)

        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer)),
            patch.object(torch.autograd, "backward", torch.compiler.disable(watched_backward, recursive=True)),
            patch.object(torch.amp.GradScaler, "scale", watched_scale),
        ):
            yield

    def _idle_weights(self) -> list[torch.Tensor]:
        """A backward pass is to leave their gradients as it found them, as it does for an expert without tokens."""
        names = self.job.idle_weights if self.step.number == IDLE_STEP else ()
        return [weight for name, weight in self.weights.of_model().items() if name in names]

    def _after_backward(self) -> None:
        grads = {name: weight.grad for name, weight in self.weights.of_model().items() if weight.grad is not None}
        self._had_gradient |= grads.keys()
        self._norms = {name: _norm(grad) for name, grad in grads.items()}
        self.step.backward_passes += 1
        self.step.nonfinite += [name for name, norm in self._norms.items() if not math.isfinite(norm)]
        if self.job.probe:
            self._record("unclipped", grads)

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # A wrapper may still reduce or clip before the optimizer inside it steps.
        if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
            return None
        # A subclass's step may call that of its base class, which has the same hooks.
        again = any(optimizer is other for other, _ in self._open)
        with without_dispatch_modes():
            held = [] if again else self._held_by(optimizer)
        self._open.append((optimizer, held))
        self.step.has_own_optimizer |= not type(optimizer).step.__module__.startswith("torch.")
        if self._looks_late:
            return None
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
            self._see_gradients(optimizer, held)
            return None

        def watched_closure() -> Any:
            loss = closure()
            self._see_gradients(optimizer, held)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _held_by(self, optimizer: Optimizer) -> list[Held]:
        members = [(tensor, group) for group in optimizer.param_groups for tensor in group["params"]]
        known = set(self.weights.masters)
        names = self.weights.name_all([tensor for tensor, _ in members])
        self._record("before", {name: self.weights.held[name] for name in self.weights.masters - known})
        self.step.strangers += names.count(None)
        return [Held(name, *member) for name, member in zip(names, members, strict=True) if name is not None]

    def _see_gradients(self, optimizer: Optimizer, held: list[Held]) -> None:
        step = self.step
        with without_dispatch_modes():
            # A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip the step.
            skips, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
            if skips is not None and local_part(skips).any():
                return
        step.stepped, factor = True, 1.0 if scale is None else float(scale)
        for name, tensor, group in held:
            grad = tensor.grad if tensor.grad is None or factor == 1 else tensor.grad / factor
            self._record("grad", {name: grad}, call=self.gradients_seen(name))
            step.settings[name] = {**dict(_plain_values(group)), CLASS: str(type(optimizer))}
            self._groups[name] = group
        self._schedules.at_update()
        with without_dispatch_modes():
            seen = {one.name: _norm(one.tensor.grad) / factor for one in held if one.tensor.grad is not None}
            if left := {name: self._norms[name] for name in seen if self._norms.get(name)}:
                step.shrinkage = math.hypot(*(seen[name] for name in left)) / math.hypot(*left.values())
                step.shrinks_evenly = all(math.isclose(seen[n], left[n] * step.shrinkage, rel_tol=0.02) for n in left)
                step.least_kept = min(step.least_kept, *(seen[name] / left[name] for name in left if seen[name]), 1.0)
            if held:
                self.before_update(held, factor)

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._open or self._open[-1][0] is not optimizer:
            return
        held = self._open.pop()[1]
        if self._looks_late:
            self._see_gradients(optimizer, held)
        for name, tensor, _ in held:
            for key, value in optimizer.state.get(tensor, {}).items():
                if type(value) is int or (torch.is_tensor(value) and not value.ndim and key == "step"):
                    self._record("state", {name: int(value)}, part=f".{key}")
                elif torch.is_tensor(value) and value.is_floating_point() and value.shape == tensor.shape:
                    self._record("state", {name: value}, part=f".{key}")
        if held:
            self.after_update()


def _norm(tensor: Any) -> float:
    return float(torch.linalg.vector_norm(local_part(tensor).to_dense().abs(), dtype=torch.float64))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _plain_values(group: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    for key, value in group.items():
        if _is_number(value):
            yield key, value if isinstance(value, bool) else float(value)
        elif isinstance(value, tuple | list) and value and all(map(_is_number, value)):
            yield key, tuple(map(float, value))
