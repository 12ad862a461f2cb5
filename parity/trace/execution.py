"""One forward and backward pass of a torch module or function."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch

from parity.common.keys import Key, Role
from parity.common.paths import Inputs, grad_of
from parity.common.torch_internals import without_dispatch_modes, without_recompile_limit
from parity.examples.inputs import incoming_gradient, is_mask
from parity.examples.other_values import other_values
from parity.examples.seeds import seeded
from parity.examples.strides import is_packed, laid_out, strided_like
from parity.examples.variations import CALL_BETWEEN, SECOND_CALL, TWO_PASSES, strides_of
from parity.examples.weights import renamed
from parity.suite.case import STEPPING, StateDict
from parity.suite.layouts import layout_of
from parity.suite.training import Side
from parity.trace import stepping
from parity.trace.dequantizing import dequantized_weights
from parity.trace.devices import as_current, names_of
from parity.trace.hooks import Tracer
from parity.trace.hub_kernels import hub_kernels
from parity.trace.in_place import Watched, shared_memory
from parity.trace.job import Job
from parity.trace.library_settings import library_settings
from parity.trace.loading import distances_of_weights
from parity.trace.model import Model, is_large, is_plain, under_first_names
from parity.trace.moving import moved
from parity.trace.observation import Observation
from parity.trace.pipelines import Pipeline
from parity.trace.probes import Probe, StepProbe
from parity.trace.shards import Mesh, distributed_like, dtensor_shard, is_dtensor
from parity.trace.training.trainer import Trainer
from parity.trace.transformers_cache import is_model, start_token
from parity.trace.unregistered import unregistered_parameters

_OTHER_STREAM = 1_000_033
_Roots = dict[str, tuple[torch.Tensor, torch.Tensor]]


def wants_gradient(job: Job, path: str, tensor: torch.Tensor) -> bool:
    """Whether the gradient of this input is to be compared."""
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    return (
        "backward" in job.checks
        and differentiable
        and not job.case.ignores(grad_of(path))
        and path not in job.constants
        and not is_mask(path, tensor)
    )


class Execution:
    """Runs the model `subject` on the job's inputs. Enter it, then call the methods that `run` calls.

    With a `mesh`, inputs and incoming gradients are sharded as the case declares, and results come back as shards.
    """

    side: Side = "candidate"
    read_only: Sequence[torch.Tensor] = ()
    """Weights that this run leaves as they are, so that it needs no copy of them."""
    remote: Sequence[torch.Tensor] = ()
    """Weights and buffers that are used in another process, where changes to them cannot be seen."""

    def __init__(
        self, subject: Model, job: Job, *, device: torch.device | None = None, mesh: Mesh | None = None
    ) -> None:
        self._destination = device
        if device is None and not subject.given:
            device = next((parameter.device for parameter in subject.parameters.values()), None)
        self.subject, self.job, self.device, self.mesh = subject, job, device, mesh
        has_peers = mesh is not None and mesh.size > 1
        self._pipeline = Pipeline(subject, job, is_candidate=self.side == "candidate", has_peers=has_peers)
        self.observation = Observation(rank=None if mesh is None else mesh.rank, is_stage=self._pipeline.is_stage)
        self.observation.ran_in_torch = True
        self._stack = contextlib.ExitStack()
        self._differentiated = {path for path, t in job.inputs.tensors().items() if wants_gradient(job, path, t)}
        self._sources: StateDict = {}
        self._outputs: dict[str, Any] = {}
        self._fed: StateDict = {}
        self._unregistered: StateDict = {}
        self._arguments, self._weights = Watched(), Watched()
        self._passes = 1

    def __enter__(self) -> Self:
        subject, job = self.subject, self.job
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(as_current(self.device))
            stack.enter_context(subject.borrowed(self.read_only) if subject.shared else subject.cleanup)
            if subject.given or (subject.shared and job.cast_buffers):
                subject.cast(job.rounded_to if subject.given else None, job.cast_buffers)
                subject.cast(job.dtype, job.cast_buffers)
            if changed := job.changed_weights.get(self.side):
                for name, weight in subject.persistent_state().items():
                    weight.data = changed[name].to(weight, copy=True) if name in changed else weight.data
            stack.enter_context(moved(subject, self._destination))
            subject.set_mode(job.mode)
            stack.enter_context(seeded(job.seed + job.attempt))
            stack.enter_context(torch.set_grad_enabled(job.has_gradients))
            stack.enter_context(without_recompile_limit())
            if job.hooked or self.side == "reference":  # A compiled graph would call no hooks, and show no ops.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(library_settings(subject, job, self.side))
            self._weights.add(self._observable_state())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        # A hook in the graph may lead back here, and the collector cannot see a cycle that goes through autograd.
        self._outputs, self._sources, self._fed, self._arguments = {}, {}, {}, Watched()
        self._stack.close()

    def run(self) -> Observation:
        """All passes, for a caller that has nothing to do between them."""
        with self:
            self.earlier_calls()
            self.forward()
            self.backward()
            return self.step()

    def earlier_calls(self) -> None:
        """Make the calls that the job asks for before the one that is judged. They leave caches and gradients."""
        job = self.job
        self._read_weights_back()
        if job.earlier is not None:
            resizable = SECOND_CALL in job.variation or self._pipeline.can_be_called_at_other_sizes()
            self._unjudged_call(job.earlier if resizable else other_values(job.inputs), None)
            self._forget_gradients()
        if TWO_PASSES in job.variation and job.output_grads:
            self._unjudged_call(job.inputs, job.output_grads)
            self._passes = 2
            if self._pipeline.went_backward:  # A schedule may rescale the gradients that it finds.
                self._forget_gradients()

    def _forget_gradients(self) -> None:
        for parameter in (self.subject.parameters | self._unregistered).values():
            if parameter.is_leaf or parameter.retains_grad:
                parameter.grad = None

    def _outputs_of(self, inputs: Inputs) -> dict[str, Any]:
        kwargs = inputs.kwargs
        if self._pipeline.takes_gradients:
            kwargs = kwargs | {"output_grads": {p: _copy(g, self.device) for p, g in self.job.output_grads.items()}}
        return self._pipeline.outputs_of(partial(self._call, inputs.args, kwargs))

    def _read_weights_back(self) -> None:
        if "round_trip" in self.job.checks and not self.observation.trace.having("weight"):
            self._record("weight", self.subject.weights())

    def _unjudged_call(self, inputs: Inputs, output_grads: StateDict | None) -> None:
        # Two passes whose gradients add up must draw the same dropout. Any other call draws its own.
        with seeded(self.job.seed + self.job.attempt + (_OTHER_STREAM if output_grads is None else 0)):
            inputs = inputs.map(self._feed)
            outputs = self._outputs_of(inputs)
            if output_grads is None:
                roots = {p: o for p, o in outputs.items() if p in self.job.output_grads and torch.is_tensor(o)}
                with without_dispatch_modes():
                    grads = {path: incoming_gradient(output, path, self.job.seed) for path, output in roots.items()}
                self._differentiate(self._roots(outputs, grads, whole=False))
            else:
                self._differentiate(self._roots(outputs, output_grads))
        self._watch_outputs(outputs, {})
        self.observation.calls += 1

    def _watch_outputs(self, outputs: Mapping[str, Any], inputs: StateDict) -> None:
        """A result that the caller still holds must not change in the backward pass or in another call."""
        aliases = shared_memory(outputs, inputs | self.subject.persistent_state())
        self._arguments.add({path: output for path, output in outputs.items() if path not in aliases})

    def _call_between(self) -> None:
        """A model that uses a layer twice calls it again before going backward through the first call."""
        sources = dict(self._sources)
        with seeded(self.job.seed + self.job.attempt + _OTHER_STREAM):
            self._outputs_of((self.job.earlier or other_values(self.job.inputs)).map(self._feed))
        self._sources = sources

    def forward(self) -> Observation:
        job, observation = self.job, self.observation
        observation.parameters, observation.ties = list(self.subject.parameters), self.subject.ties()
        if job.is_training:
            return self._train()
        self._read_weights_back()
        if job.case.noise.weights and self.side == "candidate":
            self._record("dequantized", dequantized_weights(self.subject, job), copy=False)
        tracer = Tracer(self._trace)
        if job.hooked:
            self._stack.enter_context(tracer.watching(self.subject))
        inputs = job.inputs.map(self._feed)
        self._fed = inputs.tensors()
        self._arguments.add(self._fed)
        probe = Probe()
        with probe if job.probe else contextlib.nullcontext():
            self._outputs = self._outputs_of(inputs)
        tracer.recomputing, observation.callers = True, [(*call, caller) for call, caller in tracer.callers.items()]
        # Of the proposals that fit a near-tie the first is followed, and a sort of integers may fit by chance.
        choices = sorted(probe.choices, key=lambda indices: id(indices) not in probe.of_scores)
        observation.choices, observation.dtypes = [indices.cpu() for indices in choices], probe.dtypes
        observation.draws = probe.draws
        if job.probe and self.side == "candidate":
            observation.other_weights = distances_of_weights(self.subject, job)
        self._record("output", self._outputs)
        observation.devices = names_of([*self.subject.parameters.values(), *self._outputs.values()])
        observation.kernels = hub_kernels(self.subject.modules.values())
        observation.aliases = shared_memory(self._outputs, self._fed | self._observable_state())
        wanted = () if self._pipeline.went_backward else job.output_grads
        observation.detached = [path for path in wanted if not getattr(self._outputs.get(path), "requires_grad", True)]
        self._observe_effects(last="backward" not in job.checks)
        return observation

    def _train(self) -> Observation:
        observation, probe = self.observation, Probe()
        with probe if self.job.probe else contextlib.nullcontext():
            observation.steps = (trainer := self._trainer()).run()
        observation.callers = [(*call, caller) for call, caller in trainer.callers.items()]
        observation.choices = [indices.cpu() for indices in probe.choices if id(indices) in probe.of_scores]
        observation.devices, observation.dtypes = names_of(self.subject.parameters.values()), probe.dtypes
        observation.draws = probe.draws
        return observation

    def _trainer(self) -> Trainer:
        return Trainer(self.subject, self.job, self.side, self.observation.trace, self._feed, self._export, self._trace)

    def can_backward(self) -> bool:
        """Whether every output that should take a gradient can. Ranks must all agree before any of them starts."""
        return self._has_every_root(self._roots(self._outputs, self.job.output_grads))

    def _has_every_root(self, roots: _Roots) -> bool:
        return len(roots) == len(self.job.output_grads) or self._pipeline.went_backward or self._pipeline.is_early

    def backward(self) -> Observation:
        roots, pipeline = self._roots(self._outputs, self.job.output_grads), self._pipeline
        if self.job.output_grads and self._has_every_root(roots):
            self._arguments.add({grad_of(path): grad for path, (_, grad) in roots.items()})
            self._watch_outputs(self._outputs, self._fed)
            if CALL_BETWEEN in self.job.variation and not (pipeline.is_stage or pipeline.went_backward):
                self._call_between()
            self._differentiate(roots)
            scales = [pipeline.scale_of_gradients()] * 2 if pipeline.went_backward else [1.0, 1 / self._passes]
            # Only one stage reads each input.
            read = {path: t for path, t in self._sources.items() if t.grad is not None or not pipeline.is_stage}
            if pipeline.went_backward and not pipeline.takes_gradients:
                why = "the candidate ran its own backward pass, and a schedule averages only the weights' gradients"
                self.observation.uncompared |= {Key("input_grad", path): why for path in self._sources}
            self._record("input_grad", _gradients(read, scales[0]), copy=False)
            self._record("grad", _gradients(self.subject.parameters | self._unregistered, scales[1]), copy=False)
        if "backward" in self.job.checks:
            self._observe_effects(last=True)
        return self.observation

    def _differentiate(self, roots: _Roots) -> None:
        roots = roots | self._pipeline.roots() if self.job.output_grads else roots
        if not roots or self._pipeline.went_backward:
            return
        outputs, grads = zip(*roots.values(), strict=True)
        if self.subject.given:
            self._unregistered |= unregistered_parameters(
                outputs, self.subject.state() | self._unregistered, self._stack
            )
        sources = (*self._sources.values(), *self.subject.parameters.values(), *self._unregistered.values())
        trained = [tensor for tensor in sources if tensor.requires_grad]
        # A captured tensor that was itself computed, as by `.to(dtype)`, takes a gradient only when asked for by name.
        ends = None if all(tensor.is_leaf for tensor in trained) else trained
        torch.autograd.backward(outputs, grads, retain_graph=bool(ends), inputs=ends)

    def _observable_state(self) -> StateDict:
        state = self.subject.persistent_state()
        if self.subject.is_streamed and self.side == "reference":
            # Looking for changes in these would take as long as the rest of a forward pass.
            state = {name: tensor for name, tensor in state.items() if not is_large(tensor)}
        return {name: tensor for name, tensor in state.items() if not any(tensor is other for other in self.remote)}

    def _observe_effects(self, last: bool) -> None:
        """Note what has been overwritten. What the reference overwrites is a result too, so its values are kept."""
        observation, state, mapping = self.observation, self._observable_state(), self.job.case.weights
        self._weights.tensors = {name: state[name] for name in self._weights.tensors if name in state}
        changed = [*observation.overwritten, *self._arguments.changed(), *(self._weights.changed() if last else ())]
        observation.overwritten = list(dict.fromkeys(changed))
        renames = mapping if self.side == "candidate" and isinstance(mapping, Mapping) else {}
        for name in dict.fromkeys([*self.job.changed, *(observation.overwritten if self.side == "reference" else ())]):
            key, own = Key("after_call", name), name if name in self._fed else renamed(name, renames)
            if (tensor := (state | self._fed).get(own)) is not None:
                observation.trace[key] = self._export(own, str(key), tensor)
            elif own in self.subject.persistent_state():
                observation.uncompared[key] = "it is kept in another process"

    def step(self) -> Observation:
        """Decode and generate, if the job has those checks."""
        job = self.job
        if STEPPING & set(job.checks):
            with torch.no_grad():
                inputs = job.inputs.map(lambda path, tensor: _copy(self._own_part(path, tensor), self.device))
                if "decode" in job.checks:
                    self._decode(inputs)
                if "generate" in job.checks:
                    self._generate(inputs)
        return self.observation

    def _decode(self, inputs: Inputs) -> None:
        target, observation = self.subject.target, self.observation
        batch = len(stepping.sequence_of(inputs)[1])
        with StepProbe(self.job.probe).watching(target, stepping.step_for(target, self.job.case.step)) as (probe, step):
            for schedule, output in stepping.decode(target, step, inputs, self.job.seed):
                path = next((p for p, full in self._outputs.items() if getattr(full, "shape", 0) == output.shape), "")
                observation.decoded[schedule] = self._export(path, path, output)
                if choices := probe.take(batch, stepping.schedules_of(inputs, self.job.seed)[schedule]):
                    observation.step_choices[schedule] = choices

    def _generate(self, inputs: Inputs) -> None:
        target, observation = self.subject.target, self.observation
        observation.start_token = start_token(target)
        with StepProbe(self.job.probe).watching(target, self.job.case.step) as (probe, step):
            for name, prompts in stepping.prompts_of(inputs, batched=is_model(target)).items():
                observation.generated[name] = self._snapshot(stepping.generate(target, step, prompts))
                if choices := probe.take(len(prompts.rows), [max(map(len, prompts.rows))]):
                    observation.step_choices[name] = choices

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.job.case.caller(self.side)
        return self.subject.target(*args, **kwargs) if call is None else call(self.subject.target, *args, **kwargs)

    def _feed(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        part = self._own_part(path, tensor.detach(), "inputs")
        if path not in self._differentiated:
            return _copy(part, self.device)
        source = self._sources[path] = part.to(self.device or part.device, copy=True).requires_grad_()
        # Autograd refuses in-place changes to a leaf, and the model may make them.
        return source.clone() if is_packed(part) else _Restrided.apply(source, part)  # type: ignore[no-untyped-call]

    def _own_part(self, path: str, whole: torch.Tensor, tensors: str = "") -> torch.Tensor:
        layout = layout_of(self.job.case.layout, path)
        if self.mesh is None or layout is None:
            return whole
        how = strides_of(self.job.variation, tensors)
        return laid_out(self.mesh.split(whole, layout, path), None if how == "expanded" else how)

    def _roots(self, outputs: Mapping[str, Any], grads: StateDict, whole: bool = True) -> _Roots:
        """Each output that can take its gradient, with that. `whole` gradients are still to be sharded."""
        roots = {}
        for path, given in grads.items():
            output = outputs.get(path)
            if isinstance(output, torch.Tensor) and output.requires_grad:
                grad = given if is_dtensor(output) or not whole else self._own_part(grad_of(path), given, "gradients")
                if grad.shape == output.shape:
                    grad = _copy(grad, output.device, output.dtype)
                    roots[path] = output, distributed_like(grad, output) if is_dtensor(output) else grad
        return roots

    def _trace(self, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        def record(key: Key, value: torch.Tensor | None) -> None:
            if value is not None and key not in self.observation.trace:
                self.observation.trace[key] = self._snapshot(value)

        record(key, tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # A view gets only the gradient that passes this boundary, and not that of a residual path around it.
        view = tensor.view_as(tensor)
        view.register_hook(partial(record, key.to("boundary_grad")))
        return view

    def _record(self, role: Role, values: Mapping[str, Any], copy: bool = True) -> None:
        for path, value in values.items():
            key = Key(role, path)
            self.observation.trace[key] = self._export(str(key), path, value, copy)

    def _export(self, path: str, primal: str, value: Any, copy: bool = True) -> Any:
        """`value` as a record: on the CPU, and as a shard of the tensor `primal` if `path` has a layout."""
        value = self._snapshot(value, copy)
        layout, shape = layout_of(self.job.case.layout, path), self.job.shapes.get(primal)
        if self.mesh is None or layout is None or shape is None or not isinstance(value, torch.Tensor):
            return value
        return self.mesh.shard(value, shape, layout, path)

    def _snapshot(self, value: Any, copy: bool = True) -> Any:
        """`value` on the CPU, as a `copy` if in-place work may still reach it."""
        if not isinstance(value, torch.Tensor):
            return value
        if is_dtensor(value):
            return dtensor_shard(value)
        value = value.detach().to_dense()
        return (value.clone() if copy or not is_plain(value) else value).cpu()


def _gradients(sources: StateDict, scale: float) -> dict[str, Any]:
    """Each gradient times `scale`. A tied parameter is reported under its first name only."""
    grads = {name: tensor.grad for name, tensor in under_first_names(sources).items()}
    return {name: grad if grad is None or scale == 1 else grad * scale for name, grad in grads.items()}


def _copy(tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy with the same strides and offset, since a kernel may get only non-contiguous tensors wrong."""
    with without_dispatch_modes():
        return strided_like(tensor.to(device or tensor.device, dtype, copy=is_packed(tensor)), tensor)


class _Restrided(torch.autograd.Function):
    """A copy of `source` with the strides of `template`. Where those repeat an element, each use has its gradient."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
        return _copy(template, source.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None
