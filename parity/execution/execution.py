"""One forward and backward pass of a torch module or function."""

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

import torch

from parity.examples.inputs import is_mask
from parity.examples.seeds import seeded
from parity.execution import stepping
from parity.execution.job import Job
from parity.execution.model import Model, is_plain
from parity.execution.observation import Observation, output_leaves
from parity.execution.probes import Probe, StepProbe, tracing
from parity.execution.shards import Mesh, distributed_like, dtensor_shard, is_dtensor
from parity.execution.transformers_cache import is_model
from parity.paths import Inputs, grad_of
from parity.suite.case import STEPPING, Side, StateDict
from parity.suite.layouts import layout_of
from parity.torch_internals import without_recompile_limit, write_count

AFTER_CALL = " after the call"
CAPTURED = "captured parameter "


def wants_gradient(job: Job, path: str, tensor: torch.Tensor) -> bool:
    """Whether the gradient of this input is to be compared."""
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    return (
        "backward" in job.checks
        and differentiable
        and not job.case.ignores(grad_of(path))
        and not is_mask(path, tensor)
    )


class Execution:
    """Runs the model `subject` on the job's inputs. Enter it, and then call `forward`, `backward` and `step`.

    With a `mesh`, inputs and incoming gradients are sharded as the case declares, and results come back as shards.
    """

    side: Side = "candidate"
    spared: Sequence[torch.Tensor] = ()
    """Weights that this run leaves as they are, so that it needs no copy of them."""

    def __init__(
        self, subject: Model, job: Job, *, device: torch.device | None = None, mesh: Mesh | None = None
    ) -> None:
        if device is None and not subject.given:
            device = next((parameter.device for parameter in subject.parameters.values()), None)
        self.subject, self.job, self.device, self.mesh = subject, job, device, mesh
        self.observation = Observation(rank=None if mesh is None else mesh.rank)
        self._stack = contextlib.ExitStack()
        self._differentiated = {path for path, t in job.inputs.tensors().items() if wants_gradient(job, path, t)}
        self._sources: StateDict = {}
        self._outputs: dict[str, Any] = {}

    def __enter__(self) -> Self:
        subject, job = self.subject, self.job
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(subject.borrowed(self.spared) if subject.shared else subject.cleanup)
            if subject.given or (subject.shared and job.cast_buffers):
                subject.cast(job.dtype, job.cast_buffers)
            subject.prepare(self.device, job.case.train)
            stack.enter_context(seeded(job.seed + job.attempt))
            stack.enter_context(torch.set_grad_enabled("backward" in job.checks))
            stack.enter_context(without_recompile_limit())
            if torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32 and not job.case.noise.tf32:
                # cuDNN alone uses TF32 without being asked.
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
            if job.trace:
                stack.enter_context(tracing(subject, self._trace))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        # A hook in the graph may lead back here, and the collector cannot see a cycle that goes through autograd.
        self._outputs, self._sources = {}, {}
        self._stack.close()

    def run(self) -> Observation:
        """All passes, for a caller that has nothing to do between them."""
        with self:
            self.forward()
            self.backward()
            return self.step()

    def forward(self) -> Observation:
        job, observation = self.job, self.observation
        observation.parameters, observation.ties = list(self.subject.parameters), self.subject.ties()
        if "round_trip" in job.checks:
            observation.weights = {name: self._export(name, name, t) for name, t in self.subject.weights().items()}
        inputs = job.inputs.map(self._feed)
        fed = inputs.tensors()
        versions = {path: write_count(tensor) for path, tensor in fed.items()}
        probe = Probe()
        with probe if job.probe else contextlib.nullcontext():
            self._outputs = output_leaves(self._call(inputs.args, inputs.kwargs))
        # Of the proposals that fit a near-tie the first is followed, and a sort of integers may fit by chance.
        choices = sorted(probe.choices, key=lambda indices: id(indices) not in probe.of_scores)
        observation.choices, observation.dtypes = [indices.cpu() for indices in choices], probe.dtypes
        observation.outputs = {path: self._export(path, path, value) for path, value in self._outputs.items()}
        for path, tensor in fed.items():
            # What the reference writes into its arguments is a result too.
            if path + AFTER_CALL in job.shapes or (self.side == "reference" and write_count(tensor) != versions[path]):
                observation.outputs[path + AFTER_CALL] = self._export(path, path, tensor)
        observation.overwritten = [path for path, tensor in fed.items() if write_count(tensor) != versions[path]]
        observation.detached = [
            path for path in job.output_grads if not getattr(self._outputs.get(path), "requires_grad", True)
        ]
        return observation

    def can_backward(self) -> bool:
        """Whether every output that should take a gradient can. Ranks must all agree before any of them starts."""
        return len(self._roots()) == len(self.job.output_grads)

    def backward(self) -> Observation:
        roots = self._roots()
        if not roots or not self.can_backward():
            return self.observation
        parameters = self.subject.parameters | self._stray_parameters([output for output, _ in roots])
        trained = [tensor for tensor in (*self._sources.values(), *parameters.values()) if tensor.requires_grad]
        # A captured tensor that was itself computed, as by `.to(dtype)`, takes a gradient only when asked for by name.
        ends = None if all(tensor.is_leaf for tensor in trained) else trained
        torch.autograd.backward(
            [output for output, _ in roots], [grad for _, grad in roots], retain_graph=bool(ends), inputs=ends
        )
        for table, sources in (("input_grads", self._sources), ("weight_grads", parameters)):
            # A tied parameter is reported under its first name only.
            first = {id(t): name for name, t in reversed(sources.items())}
            named = {name: t for name, t in sources.items() if first[id(t)] == name}
            grads = {name: self._export(grad_of(name), name, t.grad, copy=False) for name, t in named.items()}
            setattr(self.observation, table, grads)
        return self.observation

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
            for schedule, output in stepping.decode(target, step, inputs):
                path = next((p for p, full in self._outputs.items() if getattr(full, "shape", 0) == output.shape), "")
                observation.decoded[schedule] = self._export(path, path, output)
                if choices := probe.take(batch, stepping.schedules_of(inputs)[schedule]):
                    observation.step_choices[schedule] = choices

    def _generate(self, inputs: Inputs) -> None:
        target, observation = self.subject.target, self.observation
        with StepProbe(self.job.probe).watching(target, self.job.case.step) as (probe, step):
            for name, prompts in stepping.prompts_of(inputs, batched=is_model(target)).items():
                observation.generated[name] = self._snapshot(stepping.generate(target, step, prompts))
                if choices := probe.take(len(prompts.rows), [max(map(len, prompts.rows))]):
                    observation.step_choices[name] = choices

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.job.case.caller(self.side)
        return self.subject.target(*args, **kwargs) if call is None else call(self.subject.target, *args, **kwargs)

    def _feed(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        source = _copy(self._own_part(path, tensor.detach()), self.device)
        if path not in self._differentiated:
            return source
        self._sources[path] = source.requires_grad_()
        # Autograd refuses in-place changes to a leaf, and the subject may make them.
        return _copy(source, None)

    def _own_part(self, path: str, whole: torch.Tensor) -> torch.Tensor:
        layout = layout_of(self.job.case.layout, path)
        return whole if self.mesh is None or layout is None else self.mesh.split(whole, layout, path)

    def _roots(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        roots = []
        for path, whole in self.job.output_grads.items():
            output = self._outputs.get(path)
            if isinstance(output, torch.Tensor) and output.requires_grad:
                grad = whole if is_dtensor(output) else self._own_part(grad_of(path), whole)
                if grad.shape == output.shape:
                    grad = grad.to(output.device, output.dtype, copy=True)
                    roots.append((output, distributed_like(grad, output) if is_dtensor(output) else grad))
        return roots

    def _stray_parameters(self, outputs: Iterable[torch.Tensor]) -> StateDict:
        """Parameters that a function reaches by a way that inspection missed. Their values are their names."""
        if not self.subject.given:
            return {}
        known = {id(parameter) for parameter in self.subject.state().values()}
        strays: StateDict = {}
        pending, seen = [output.grad_fn for output in outputs], set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                leaf = getattr(node, "variable", None)
                if type(leaf) is torch.nn.Parameter and id(leaf) not in known:
                    digest = zlib.crc32(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                    name = f"{CAPTURED}{tuple(leaf.shape)} {digest:08x}"
                    strays[name + "'" * sum(other.startswith(name) for other in strays)] = leaf
                    self._stack.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
        return strays

    def _trace(self, key: str, tensor: torch.Tensor) -> None:
        self.observation.trace[key] = self._snapshot(tensor)

    def _export(self, path: str, primal: str, value: Any, copy: bool = True) -> Any:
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


def _copy(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """A copy with the same strides, since a kernel may get only non-contiguous inputs wrong."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.to(device or tensor.device, copy=True)
    fresh = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device or tensor.device)
    return fresh.copy_(tensor)
