"""The parent's side of the backend."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from parity import Noise
from parity.adapter import (
    Backend,
    FileFunction,
    Finding,
    InvalidArgument,
    Job,
    Observation,
    RunError,
    Warm,
    Workers,
    call_by_name,
    require_provided,
    start_seconds,
)
from parity_ipu.candidates import Candidate, Layer
from parity_ipu.task import DTYPES, Task, layer_request

_DEVICES = ("ipu_hw", "ipu_model", "emulator")
_PYTHON_VARIABLE = "PARITY_POPXL_PYTHON"
# By interpreter and by whether it emulates, so that no process ever holds both the emulator and the real PopXL. And by
# a layer's root folder, since two applications may each have a `config` or a `utils`.
_warm: Warm[tuple[str, bool, Path | None], Workers] = Warm(
    lambda key: Workers({"The PopXL worker": {}}, preload=["numpy"], python=key[0]), kept=2
)


class IPU(Backend):
    """Runs a `Graph`, a `Layer` or a `Program` on `shards` replicas, in a worker of the interpreter `python`.

    `device` is "ipu_hw", "ipu_model" or "emulator". `partials="half"` lets float16 products accumulate in float16.
    `attach_timeout` is how many seconds to wait for IPUs that are busy.
    """

    name = "ipu"
    checks = ("forward", "backward", "replicas", "round_trip")
    dtypes = DTYPES
    runs_modules = False

    def __init__(
        self,
        shards: int = 4,
        device: Literal["ipu_hw", "ipu_model", "emulator"] = "ipu_hw",
        *,
        python: str | os.PathLike[str] | None = None,
        partials: Literal["float", "half"] = "float",
        attach_timeout: float = 60.0,
    ) -> None:
        if not (type(shards) is int and shards >= 1):
            raise InvalidArgument(f"shards={shards!r} must be a whole number, 1 or more.")
        if device not in _DEVICES:
            raise InvalidArgument(f"device={device!r} must be one of {', '.join(map(repr, _DEVICES))}.")
        if not (python is None or isinstance(python, str | os.PathLike)):
            raise InvalidArgument(f"python={python!r} must be the path of the interpreter that has the Poplar SDK.")
        if partials not in ("float", "half"):
            raise InvalidArgument(f"partials={partials!r} must be 'float' or 'half'.")
        if not (isinstance(attach_timeout, int | float) and 0 < attach_timeout < math.inf):
            raise InvalidArgument(f"attach_timeout={attach_timeout!r} must be a positive number of seconds.")
        self.shards, self.device = shards, device
        self.emulated = device == "emulator" and "An emulator in NumPy stands in for PopXL and the IPU"
        self.sizes = {"shards": shards, "world_size": shards}
        self._python, self._partials, self._attach_timeout = python, partials, attach_timeout
        self._workers: Workers | None = None
        self._layer: Layer | None = None
        self._facts: dict[str, Any] = {}
        self._findings: list[Finding] = []

    @property
    def label(self) -> str:
        return f"ipu{self.shards}-{self.device}" + ("-half_partials" if self._partials == "half" else "")

    def noise_for(self, job: Job, modules: object) -> Noise:
        return Noise(accumulate=job.dtype) if (self._partials, job.dtype) == ("half", torch.float16) else Noise()

    def _interpreter(self) -> str:
        sdk = None if self.emulated else os.environ.get(_PYTHON_VARIABLE)
        return os.fspath(self._python or sdk or sys.executable)

    def _worker(self) -> Workers:
        self._workers = _warm[self._interpreter(), bool(self.emulated), self._layer.root if self._layer else None]
        return self._workers

    def _start(self) -> str | None:
        """Have the worker import PopXL, and return why it cannot, if so."""
        facts, problem = self._call(
            self._worker(), "start", bool(self.emulated), timeout=start_seconds(), doing="importing"
        )
        self._facts |= facts
        return problem and (
            f"{self._interpreter()} cannot import popxl ({problem}). Enable the Poplar SDK and name its interpreter "
            f"with python= or {_PYTHON_VARIABLE}, or use device='emulator'"
        )

    @staticmethod
    def _call(workers: Workers, step: str, *args: Any, timeout: float, doing: str) -> Any:
        function = FileFunction(f"{Path(__file__).parent / 'device' / 'worker.py'}:{step}")
        return workers.call(function, *args, timeout=timeout, doing=doing)[0]

    def unavailable(self) -> str | None:
        try:
            return None if self.emulated else self._start()
        except RunError:
            # An interpreter that does not start is a mistake, which the first example reports. It must not skip.
            return None

    def details(self) -> dict[str, Any]:
        return {"device": self.device, "shards": self.shards, **self._facts}

    def load_candidate(self, job: Job) -> tuple[Workers, Task]:
        self._findings = []
        if job.dtype is None and self._partials == "half":
            raise InvalidArgument("With partials='half' the budget depends on the dtype. Give dtype=.")
        candidate = _candidate(job)
        self._layer = layer = candidate if isinstance(candidate, Layer) else None
        task = Task(job, candidate, self.shards)
        request = task.request() | {"shards": self.shards, "partials": self._partials}
        if problem := self._start():
            raise RunError(f"{problem}.")
        workers = self._worker()
        workers.clear_logs()
        if layer is not None:
            reference = self.load_reference(job)
            with reference.cleanup:
                request["layer"] = layer_request(layer, job, reference.modules)
            self._call(workers, "import_from", str(layer.root), timeout=job.timeout, doing="importing")
        device = "ipu_model" if self.emulated else self.device
        self._facts |= self._call(workers, "build", request, device, timeout=job.timeout, doing="building the Ir")
        return workers, task

    def run(self, candidate: tuple[Workers, Task], job: Job) -> list[Observation]:
        workers, task = candidate
        try:
            self._call(workers, "attach", timeout=self._attach_timeout, doing="attaching")
        except RunError as error:
            if error.worker_ended_by != "timeout":
                raise
            raise RunError(
                f"No device for {self.shards} replica(s) could be attached within {self._attach_timeout:g} s. See who "
                "holds the IPUs with gc-monitor, or raise attach_timeout=.",
                error.detail,
            ) from None
        results = self._call(workers, "run", timeout=job.timeout, doing="the run")
        self._findings = task.findings(results)
        return task.observations(results)

    def export(
        self, weights: dict[str, torch.Tensor], job: Job
    ) -> tuple[torch.nn.Module | None, dict[str, torch.Tensor]] | None:
        if self._layer is not None and self._layer.options["to_hf"] is not None:
            return None, self._call(self._worker(), "export", timeout=job.timeout, doing="to_hf")
        export = _candidate(job).export
        if export is None:
            return None
        provided = {**job.options, "dtype": job.dtype, "variables": {n: t.clone() for n, t in weights.items()}}
        require_provided(export, provided, "The export", "Add it to dims or grid, or give it a default.")
        result = call_by_name(export, provided)
        model, state = result if isinstance(result, tuple) and len(result) == 2 else (None, result)
        if not (isinstance(model, torch.nn.Module | None) and isinstance(state, Mapping)):
            raise InvalidArgument(
                f"The export returned a {type(result).__name__}. Return a state dict, or (model, state_dict) without "
                "loading it."
            )
        return model, dict(state)

    def findings(self) -> list[Finding]:
        return self._findings

    def not_checked(self) -> dict[str, str]:
        return {"export": "the Layer has to_hf=None"} if self._layer and self._layer.options["to_hf"] is None else {}

    def finish(self) -> None:
        self._layer = None

    def logs(self) -> dict[str, str]:
        return self._workers.logs() if self._workers else {}


def _candidate(job: Job) -> Candidate:
    if isinstance(job.case.call, Mapping) and "candidate" in job.case.call:
        raise InvalidArgument("call= cannot adapt PopXL code, which runs in the worker. Do that in its own function.")
    provided = {**job.options, "dtype": job.dtype, "device": torch.device("cpu")}
    fix = "On an IPU the candidate is a parity_ipu.Graph, Layer or Program, or a function that returns one."
    require_provided(job.case.candidate, provided, "The candidate factory", fix)
    candidate = call_by_name(job.case.candidate, provided)
    if not isinstance(candidate, Candidate):
        raise InvalidArgument(f"The candidate is a {type(candidate).__name__}. {fix}")
    return candidate
