"""A candidate that runs whole, on its own backend. Each stage is given its share of what that run recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from parity.checks.backend import Backend
from parity.checks.layers import module_names
from parity.checks.runner import observe
from parity.checks.trial import Trial
from parity.common.keys import RESULTS, Boundary
from parity.common.paths import grad_of
from parity.examples.inputs import incoming_gradient
from parity.matching.boundaries import pair_boundaries, whole_values
from parity.matching.seen import gather
from parity.reference.expectations import Expectations
from parity.reference.padding import padding_masks, token_mask
from parity.results.parts import Comparison, Finding
from parity.suite.budgets import Noise
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.observation import Observation, Replica, replicas_of
from parity.trace.stages import Stage
from parity.trace.trace import Trace


class Recording:
    """The candidate's runs of one example. `job` has the reference's weights, as they are mapped from its files."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self.backend, self.job = backend, job
        self.outputs: dict[str, list[Replica]] = {}
        """For each block that was paired, the candidate's output there."""
        self.gradients: dict[str, list[Replica]] = {}
        self._weight_grads: dict[str, list[Replica]] = {}
        self._runs: dict[tuple[bool, bool], list[Observation]] = {}

    def record(self, blocks: Mapping[str, tuple[str, torch.Tensor]], outputs: Mapping[str, torch.Tensor]) -> None:
        """Run the candidate with hooks. The `blocks` and `outputs` are those of a plain run of the reference."""
        job, masks = self.job, padding_masks(self.job.inputs, self.job.padding)
        grads = {
            path: incoming_gradient(output, path, job.seed, token_mask(output.shape, masks))
            for path, output in outputs.items()
            if "backward" in job.checks and output.is_floating_point() and not job.case.ignores(grad_of(path))
        }
        shapes = {path: tuple(tensor.shape) for path, tensor in (job.inputs.tensors() | dict(outputs)).items()}
        self.job = replace(job, output_grads=grads, shapes={**job.shapes, **shapes})
        observed = self.run(hooked=True)
        ours = {Boundary(name, 0, path): value for name, (path, value) in blocks.items()}
        for key, replicas in pair_boundaries(ours, observed, module_names(job.case), masks).items():
            found = whole_values(replicas_of(observed, (replicas[0].key or key).to("boundary_grad")), ours[key].shape)
            if found or not grads:
                # Either side may keep its hidden states in the wider dtype.
                block, dtype = key.module, ours[key].dtype
                self.outputs[block] = [Replica(r.value.to(dtype), r.ranks) for r in replicas]
                self.gradients[block] = [Replica(r.value.to(dtype), r.ranks) for r in found]
        if grads:
            parameters = {name: w for name, w in job.weights.items() if isinstance(w, torch.nn.Parameter)}
            known = Expectations(parameters=dict(parameters), weights=job.weights)
            self._weight_grads = gather(observed, known, job.case.weights).trace.named("grad")

    def is_the_same_without_hooks(self) -> bool:
        return all(map(Observation.has_results_of, self.run(hooked=False), self.run(hooked=True)))

    def run(self, hooked: bool, probe: bool = False) -> list[Observation]:
        if (key := (hooked, probe)) not in self._runs:
            job = replace(self.job, hooked=hooked, probe=probe)
            self._runs[key] = observe(self.backend, job if hooked else replace(job, output_grads={}))
        return self._runs[key]

    def share_of(self, stage: Stage, job: Job) -> list[Observation]:
        """What a part of a model would have given, had it run the stage's `job`."""
        if job.probe:
            return self.run(hooked=False, probe=True)
        assert isinstance(job.case.reference, Prebuilt)
        weights, modules = job.case.reference.model.parameters, job.case.reference.model.modules
        elsewhere = tuple(f"{block}." for block in self.outputs if block not in modules)

        def is_elsewhere(module: str) -> bool:
            return self.backend.shows_layers and f"{module}.".startswith(elsewhere)

        def share(own: Observation) -> Observation:
            def held(replicas: Sequence[Replica]) -> Any:
                return next((r.value for r in replicas if own.rank is None or own.rank in r.ranks), None)

            part = replace(own, parameters=None)
            # A value from another block could only be paired by mistake.
            part.trace = Trace({key: value for key, value in own.trace.items() if not is_elsewhere(key.module)})
            part.roundings = {key: found for key, found in own.roundings.items() if key.module in modules}
            if stage.until:
                part.trace = part.trace.without(*RESULTS)
                part.outputs = {f"output.{stage.until}": held(self.outputs[stage.until])}
            part.input_grads = {f"input.{stage.after}": held(self.gradients[stage.after])} if stage.after else {}
            part.weight_grads = {name: held(replicas) for name, replicas in self._weight_grads.items()}
            part.dequantized = {name: value for name, value in own.dequantized.items() if name in weights}
            return part

        return [share(own) for own in self.run(hooked=True)]


class Playback(Backend):
    """Stands for the candidate's backend in one stage. `recordings` are by the seed of their example."""

    def __init__(self, backend: Backend, stage: Stage, recordings: Mapping[int, Recording]) -> None:
        self._backend, self._stage, self._recordings = backend, stage, recordings
        self.name, self.checks, self.dtypes, self.sizes = backend.name, backend.checks, backend.dtypes, backend.sizes
        self.emulated, self.shows_layers = backend.emulated, backend.shows_layers

    @property
    def label(self) -> str:
        return self._backend.label

    def details(self) -> dict[str, Any]:
        return self._backend.details()

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> Noise:
        return self._backend.noise_for(self._recordings[job.seed].job, modules)

    def load_candidate(self, job: Job) -> Recording:
        return self._recordings[job.seed]

    def run(self, candidate: Recording, job: Job) -> Sequence[Observation]:
        if not self._stage.is_whole:
            return candidate.share_of(self._stage, job)
        return observe(self._backend, replace(job, case=candidate.job.case, weights=candidate.job.weights))

    def compare(self, trial: Trial) -> list[Comparison]:
        return self._backend.compare(trial)

    def findings(self) -> list[Finding]:
        return self._backend.findings()

    def logs(self) -> dict[str, str]:
        return self._backend.logs()
