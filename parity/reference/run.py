"""One forward and backward pass of the reference, with its float64 twins."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parity.common.keys import Key
from parity.common.paths import grad_of
from parity.common.torch_internals import without_dispatch_modes
from parity.examples.inputs import incoming_gradient
from parity.examples.variations import strides_of
from parity.reference.branches import Branches
from parity.reference.declared_noise import over_the_wire, quantizing_inputs, under_autocast, wiring_modules
from parity.reference.expectations import Twinned
from parity.reference.kinks import Conventions
from parity.reference.pinned_training import ReferenceTrainer
from parity.reference.rounding import RoundingSample
from parity.reference.shadow import Shadow
from parity.reference.watching import Watcher
from parity.suite.budgets import Noise
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.model import Model, is_large, under_first_names
from parity.trace.observation import Observation
from parity.trace.pins import NO_PINS, Pins

Reduce = Callable[[Key, Twinned], Any]
Choose = Callable[[Key, Twinned], torch.Tensor | None]
"""Takes the reference's own value at a pinned boundary, and gives the one to go on with, or None to keep it."""


class _Crossing(torch.autograd.Function):
    """Goes on with `cross(tensor)`, and going backward with `cross_back(gradient)`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cross: Callable[..., Any], cross_back: Callable[..., Any]) -> Any:
        ctx.cross_back = cross_back
        ctx.set_materialize_grads(False)
        result = cross(tensor)
        return tensor.clone() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return None if grad is None else ctx.cross_back(grad), None, None


class ReferenceRun(Execution):
    side = "reference"

    def __init__(
        self,
        model: Model,
        job: Job,
        shadow: Shadow | None,
        noise: Noise,
        pins: Pins = NO_PINS,
        *,
        choose: Choose | None = None,
        records_all: bool = False,
        watches_ops: bool = True,
    ) -> None:
        """With `records_all`, the trace has the real value at every boundary, and not only at those that are pinned."""
        super().__init__(model, job, device=torch.device(job.reference_device) if job.reference_device else None)
        self._shadow, self._noise = shadow, noise
        self._pins, self._records_all = pins, records_all
        self._choose: Choose = choose or (lambda key, _: pins.values[key])
        self._reduction: Reduce | None = None
        self._reduced: dict[str, Any] = {}
        self.sites: list[tuple[str, tuple[str, ...]]] = []
        self.branches = Branches(model.modules, only_in_modules=job.is_training)
        self.reduced_too_early = False
        """A gradient came in several parts, as under reentrant checkpointing."""
        self._watcher = shadow or (Watcher() if watches_ops else None)
        if watches_ops and not job.is_training:
            self.read_only = [weight for weight in model.parameters.values() if is_large(weight)]

    def observe(
        self, tokens: Callable[[Key, Any], torch.Tensor | None], reduce: Reduce | None = None, backward: bool = True
    ) -> Observation:
        """Both passes. The incoming gradients are drawn between them, once the outputs' shapes are known.

        A large weight's gradient is replaced by what `reduce` makes of it as soon as it is there, so that the twins of
        only one are held at a time.
        """
        watched = self._watcher.not_writing(self.read_only) if self._watcher else contextlib.nullcontext()
        with self, watched:
            self._reduction = reduce
            with without_dispatch_modes():
                self._take_weights()
            with self._shadow.choosing_freely() if self._shadow else contextlib.nullcontext():
                self.earlier_calls()
            self._forward_counting_branches()
            if not backward:
                return self.observation
            if "backward" in self.job.checks and not self.job.output_grads:
                with without_dispatch_modes():
                    how = strides_of(self.job.variation, "gradients")
                    grads = {
                        path: incoming_gradient(
                            output,
                            path,
                            self.job.seed,
                            tokens(Key("output", path), self.observation.outputs[path]),
                            how if how == "expanded" else None,
                        )
                        for path, output in self._outputs.items()
                        if getattr(output, "requires_grad", False) and not self.job.case.ignores(grad_of(path))
                    }
                self.job = dataclasses.replace(self.job, output_grads=grads)
            if self._shadow is not None:
                self._shadow.going_backward = True
            for name, weight in under_first_names(self.subject.parameters).items():
                if reduce and self._passes == 1 and is_large(weight) and weight.is_leaf and weight.requires_grad:
                    hook = functools.partial(self._reduce, reduce, name)
                    self._stack.enter_context(weight.register_post_accumulate_grad_hook(hook))
            self.backward().trace.add("grad", self._reduced)
            return self.observation

    def _forward_counting_branches(self) -> None:
        shadow = self._shadow
        # A run for rounding samples only repeats one whose branches have been counted.
        if shadow is not None and not (shadow.samples and self._pins.choices is None):
            shadow.branches = self.branches
        self.forward()
        if shadow is not None:
            shadow.branches = None

    def _call_between(self) -> None:
        with self._shadow.choosing_freely() if self._shadow else contextlib.nullcontext():
            super()._call_between()

    def _trainer(self) -> ReferenceTrainer:
        arguments = self.subject, self.job, self.side, self.observation.trace, self._feed, self._export, self._trace
        return ReferenceTrainer(*arguments, shadow=self._shadow, pins=self._pins, noisy=self._with_declared_noise)

    def _reduce(self, reduce: Reduce, name: str, weight: torch.Tensor) -> None:
        self.reduced_too_early |= name in self._reduced
        if weight.grad is not None:
            with without_dispatch_modes():
                self._reduced[name] = reduce(Key("grad", name), self._snapshot(weight.grad, copy=False, deferred=True))
            weight.grad = None

    def _take_weights(self) -> None:
        """Go on from the candidate's dequantized weights, and simulate the format for those that it did not show."""
        parameters, adopted = self.subject.parameters, self._pins.weights
        taken: dict[int, torch.Tensor] = {}
        for name, value in adopted.items():
            weight, (owner, _, leaf) = parameters[name], name.rpartition(".")
            value = value.to(weight, copy=True)
            if id(weight) not in taken:
                weight.data = taken[id(weight)] = value
            elif not torch.equal(taken[id(weight)], value):
                # Quantizing an output head unties it from the embedding.
                setattr(self.subject.modules[owner], leaf, torch.nn.Parameter(value, requires_grad=False))
        self._weights.add(self._observable_state() if adopted else {})
        if self._shadow is not None and self._shadow.samples and self._noise.weights:
            for weight in {id(p): p for p in parameters.values() if p.ndim > 1 and id(p) not in taken}.values():
                self._shadow.disturb(weight, RoundingSample.quantize)

    def _trace(self, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        cross, cross_back = (functools.partial(self._cross, one) for one in (key, key.to("boundary_grad")))
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return cross(tensor)
        result: torch.Tensor = _Crossing.apply(tensor, cross, cross_back)  # type: ignore[no-untyped-call]
        return result

    def _cross(self, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        """Record what is expected at a pinned boundary, and then go on from the candidate's value."""
        trace, values, shadow = self.observation.trace, self._pins.values, self._shadow
        with without_dispatch_modes():
            if self._records_all:
                trace.setdefault(key, Twinned(tensor.detach().to("cpu", copy=True), []))
            if key not in values or values[key].shape != tensor.shape:
                return tensor
            # Most inputs are outputs that were adopted a moment ago, which leaves nothing to compare.
            if shadow and not shadow.twins.has(tensor) and torch.equal(tensor.cpu(), values[key]):
                return tensor
            own = self._snapshot(tensor)
            if key not in trace:
                trace[key] = own if self._reduction is None else self._reduction(key, own)
            if (value := self._choose(key, own)) is None:
                return tensor
            # Padding may hold anything.
            finite = value if value.sum().isfinite() else value.where(value.isfinite(), own.real.to(value.dtype))
            adopted = torch.empty_like(tensor, requires_grad=False).copy_(finite)
            if shadow and finite.element_size() > adopted.element_size():
                for twin in shadow.twins.writable(adopted):
                    twin.copy_(finite)
            return adopted

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._pins.conventions is None:
            return self._call_with_noise(args, kwargs)
        with Conventions(self._pins.conventions) as conventions:
            self.sites = conventions.sites
            return self._call_with_noise(args, kwargs)

    def _call_with_noise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        noise, call = self._noise, super()._call
        with self._with_declared_noise():
            if self._shadow is None or not (self._shadow.samples and noise.wire):
                return call(args, kwargs)
            return over_the_wire(call(*over_the_wire((args, kwargs), self._shadow)), self._shadow)

    @contextlib.contextmanager
    def _with_declared_noise(self) -> Iterator[None]:
        noise, shadow = self._noise, self._shadow
        with contextlib.ExitStack() as stack:
            if shadow is not None and shadow.samples and noise.autocast:
                tensors = [*self.subject.parameters.values(), *self.job.inputs.tensors().values(), torch.empty(0)]
                stack.enter_context(
                    under_autocast(self.subject, (self.device or tensors[0].device).type, noise.autocast)
                )
            simulating = shadow if shadow is not None and shadow.samples and noise.activations else None
            if simulating is not None or self._pins.roundings:
                stack.enter_context(quantizing_inputs(self.subject, simulating, self._pins.roundings))
            if shadow is not None and shadow.samples and noise.wire:
                stack.enter_context(wiring_modules(self.subject, shadow, noise, self.job))
            yield

    def _snapshot(self, value: Any, copy: bool = True, deferred: bool = False) -> Any:
        """With `deferred`, twins that have not been computed yet are left so."""
        shadow = self._shadow
        if isinstance(value, float):
            numbers = shadow.numbers.get(value, [value]) if shadow else [value]
            return Twinned(value, [torch.tensor(number, dtype=torch.float64) for number in numbers])
        if not isinstance(value, torch.Tensor):
            return value
        with without_dispatch_modes():
            real = super()._snapshot(value, copy)
            if shadow is None and self._records_all and not self.job.is_training:
                return Twinned(real, [])
            if shadow is None:
                return Twinned(real, [real.to(torch.complex128 if real.is_complex() else torch.float64)])
            twins: list[Any] = shadow.twins.deferred(value) if deferred else []
            return Twinned(
                real,
                twins or [twin.to_dense().to("cpu", copy=copy) for twin in shadow.twins.read(value)],
                constant=not (value.requires_grad or shadow.twins.has(value)),
                constants=shadow.twins.constants_behind([value]),
                coarsest=shadow.coarsest,
            )
