"""One rank's shards of a job's tensors, for a runtime that is not torch and so cannot use an `Execution`."""

import torch

from parity.common.keys import Key
from parity.common.paths import grad_of
from parity.examples.weights import to_candidate
from parity.suite.case import StateDict
from parity.suite.layouts import layout_of
from parity.trace.execution import wants_gradient
from parity.trace.job import Job
from parity.trace.loading import reference_weights
from parity.trace.observation import Observation
from parity.trace.shards import Mesh, Shard
from parity.trace.trace import Trace


class RankShards:
    """Splits a job's tensors for the rank of `mesh` by the case's layouts, and turns its results into shards."""

    def __init__(self, job: Job, mesh: Mesh) -> None:
        self._job, self._mesh = job, mesh
        with torch.enable_grad():
            weights = to_candidate(reference_weights(job), job.case.weights)
        inputs = job.inputs.tensors()
        self._shapes = {**job.shapes, **{name: tuple(weight.shape) for name, weight in weights.items()}}
        self.inputs: StateDict = {path: self._part(path, tensor) for path, tensor in inputs.items()}
        self._names: dict[int, list[str]] = {}
        for name, weight in weights.items():
            self._names.setdefault(id(weight), []).append(name)
        self.weights: StateDict = {name: self._part(name, weights[name]) for name, *_ in self._names.values()}
        """The weights, by the candidate's names. A tied weight appears once, under its first name."""
        self.output_grads: StateDict = {path: self._part(grad_of(path), g) for path, g in job.output_grads.items()}
        self._changed = {str(key := Key("after_call", name)): key for name in job.changed}
        changed_weights = {path for path, key in self._changed.items() if key.path not in inputs}
        self.output_shapes = {
            path: tuple(self._part(path, torch.empty(shape, device="meta")).shape)
            for path, shape in job.shapes.items()
            if path not in inputs and path not in weights and path not in changed_weights
        }
        wanted = [path for path, tensor in inputs.items() if wants_gradient(job, path, tensor)]
        wanted += [name for name, w in weights.items() if w.requires_grad and name in self.weights]
        self.differentiated = [name for name in wanted if job.output_grads and not job.case.ignores(grad_of(name))]
        """The names of the inputs and weights whose gradients the runtime must compute."""

    def observation(self, outputs: StateDict, grads: StateDict, weights: StateDict) -> Observation:
        """Takes this rank's outputs, its gradients under their input's or weight's name, and the weights read back."""
        values = {self._changed.get(path, Key("output", path)): value for path, value in outputs.items()}
        values |= {Key("input_grad", name): grad for name, grad in grads.items() if name in self.inputs}
        values |= {Key("grad", name): grad for name, grad in grads.items() if name in self.weights}
        for first, *others in self._names.values():
            values |= {Key("weight", name): weights[first] for name in (first, *others) if first in weights}
        return Observation(
            trace=Trace({key: self._placed(key, value) for key, value in values.items()}),
            parameters=[name for names in self._names.values() for name in names],
            ties=[names for names in self._names.values() if len(names) > 1],
            rank=self._mesh.rank,
        )

    def _part(self, path: str, whole: torch.Tensor) -> torch.Tensor:
        layout = layout_of(self._job.case.layout, path)
        return whole.detach() if layout is None else self._mesh.split(whole.detach(), layout, path)

    def _placed(self, key: Key, local: torch.Tensor) -> torch.Tensor | Shard:
        path = str(key)
        layout, shape = layout_of(self._job.case.layout, path), self._shapes.get(key.path if key.is_gradient else path)
        return local if layout is None or shape is None else self._mesh.shard(local, shape, layout, path)
