"""The local backend in another environment, which has its own torch and transformers and need not have parity."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import torch

from parity.checks.backend import Backend
from parity.checks.local import Local
from parity.common.dtypes import name_of
from parity.common.errors import RunError
from parity.common.keys import Key
from parity.hf.loading import PRELOAD
from parity.hf.sides import Candidate
from parity.results.parts import Finding
from parity.results.text import listing
from parity.trace.job import Job
from parity.trace.observation import Observation
from parity.workers.deadline import start_seconds
from parity.workers.plain import FileFunction
from parity.workers.supervisor import Workers

_GUEST = Path(__file__).with_name("guest.py")


class OtherInterpreter(Backend):
    """Runs a `Candidate` in the interpreter `python`."""

    name, checks = Local.name, Local.checks

    def __init__(self, python: str, device: str | None = None) -> None:
        self._python, self._device = python, str(Local(device).device or "cpu")
        self._workers: Workers | None = None
        self._versions: dict[str, str] = {}
        self._faults: dict[str, str] = {}

    @property
    def label(self) -> str:
        return f"{self.name}-python" + f"-{self._device}".replace(":", "") * (self._device != "cpu")

    def unavailable(self) -> str | None:
        try:
            self._started()
        except RunError as error:
            self.finish()
            return error.reason
        return None

    def details(self) -> dict[str, Any]:
        return {"device": self._device, "interpreter": self._python, **self._versions}

    def _started(self) -> Workers:
        if self._workers is None or not self._workers.alive:
            self.finish()
            workers = self._workers = Workers({"The candidate": {}}, PRELOAD, python=self._python)
            inspect = FileFunction(f"{_GUEST}:versions")
            self._versions = workers.call(inspect, self._device, timeout=start_seconds(), doing="importing torch")[0]
        return self._workers

    def load_candidate(self, job: Job) -> Workers:
        workers, candidate = self._started(), job.case.candidate
        assert isinstance(candidate, Candidate)
        workers.clear_logs()
        if candidate.checkpoint.tiny:
            folder = workers.folder / "tiny"
            shutil.rmtree(folder, ignore_errors=True)
            candidate.checkpoint.save(job.weights, folder)
            saved = dataclasses.replace(candidate.checkpoint, name=str(folder), tiny=False, overrides={})
            candidate = dataclasses.replace(candidate, checkpoint=saved)
        load = FileFunction(f"{_GUEST}:load")
        arguments = dataclasses.asdict(candidate), name_of(job.dtype), job.seed, self._device
        self._faults = workers.call(load, *arguments, timeout=job.timeout, doing="loading")[0]
        return workers

    def run(self, candidate: Workers, job: Job) -> list[Observation]:
        names = (
            "options",
            "seed",
            "checks",
            "timeout",
            "output_grads",
            "shapes",
            "changed",
            "attempt",
            "probe",
            "hooked",
            "variation",
        )
        plain = {name: getattr(job, name) for name in names} | {"earlier": job.earlier and job.earlier.kwargs}
        run = FileFunction(f"{_GUEST}:run")
        fields: Any
        fields = candidate.call(run, plain, job.inputs.kwargs, self._device, timeout=job.timeout, doing="its run")[0]
        fields["dtypes"] = {getattr(torch, name) for name in fields["dtypes"]}
        fields["trace"] = {Key(*key): value for key, value in fields["trace"]}
        seen = Observation(**fields)
        if seen.weight_grads:
            # A release may rename or fuse parameters. Gradients that flow through them are still compared.
            kept = {id(weight) for name, weight in job.weights.items() if name in (seen.parameters or ())}
            renamed = [Key("grad", name) for name, w in job.weights.items() if w.requires_grad and id(w) not in kept]
            seen.uncompared |= dict.fromkeys(renamed, "the other environment has no parameter of that name")
        return [seen]

    def findings(self) -> list[Finding]:
        faults = listing([f"{name} {fault}" for name, fault in self._faults.items()])
        return [Finding("weights", f"The other environment could not load all weights: {faults}.")] if faults else []

    def logs(self) -> dict[str, str]:
        return self._workers.logs() if self._workers else {}

    def finish(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()
