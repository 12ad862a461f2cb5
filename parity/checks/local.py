"""The backend that runs a candidate in this process, or in one worker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from parity.checks import isolated
from parity.checks.backend import Backend
from parity.common.errors import InvalidArgument
from parity.trace.devices import CPU, unavailable_device
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.loading import load_candidate
from parity.trace.model import Model
from parity.trace.observation import Observation
from parity.workers.deadline import deadline
from parity.workers.supervisor import Workers


class Local(Backend):
    """Runs the candidate on any torch `device`. With none, tensors stay where they are.

    An `isolated` candidate runs in a worker process, so that a crash, a stuck kernel or a dead CUDA context costs only
    its own item.
    """

    name = "local"
    checks: Sequence[str] = ("forward", "backward", "decode", "generate", "batch", "training", "resume")
    execution: Callable[..., Execution] = Execution

    def __init__(self, device: torch.device | str | None = None, *, isolated: bool = False) -> None:
        if not isinstance(isolated, bool):
            raise InvalidArgument(f"Local(isolated={isolated!r}) must be True or False.")
        self.isolated = isolated
        self._workers: Workers | None = None
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise InvalidArgument(f"Local(device={device!r}) is not a torch device: {error}") from None

    @property
    def label(self) -> str:
        where = "" if self.device is None else f"-{self.device}".replace(":", "")
        return self.name + where + ("-isolated" if self.isolated else "")

    def unavailable(self) -> str | None:
        return unavailable_device(self.device or CPU)

    def details(self) -> dict[str, Any]:
        return {} if self.device is None else {"device": str(self.device)}

    def worker(self) -> Workers:
        return isolated.worker()

    def load_candidate(self, job: Job) -> Any:
        if self.isolated:
            workers = self._workers = self.worker()
            arguments = job, self.execution, self.device, torch.get_num_threads()
            workers.call(isolated.load, *arguments, timeout=job.timeout, doing="building the candidate")
            return workers
        with deadline(job.timeout, "Building the candidate"):
            return load_candidate(job, device=self.device or CPU)

    def run(self, candidate: Model | Workers, job: Job) -> list[Observation]:
        if isinstance(candidate, Workers):
            return candidate.call(isolated.run, timeout=job.timeout, doing="its run")
        with deadline(job.timeout, "The candidate"):
            return [self.execution(candidate, job, device=self.device).run()]

    def logs(self) -> dict[str, str]:
        return self._workers.logs() if self._workers else {}

    def finish(self) -> None:
        self._workers = None
