"""The backend that runs a candidate in this process."""

from collections.abc import Callable
from typing import Any

import torch

from parity.errors import InvalidArgument
from parity.execution.execution import Execution
from parity.execution.job import Job
from parity.execution.loading import CPU, load_candidate
from parity.execution.model import Model
from parity.execution.observation import Observation
from parity.running.backend import Backend, unavailable_device
from parity.workers.deadline import deadline


class Local(Backend):
    """Runs the candidate on any torch `device`. With none, tensors stay where they are."""

    name = "local"
    checks = ("forward", "backward", "decode", "generate")
    execution: Callable[..., Execution] = Execution

    def __init__(self, device: torch.device | str | None = None) -> None:
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise InvalidArgument(f"Local(device={device!r}) is not a torch device: {error}") from None

    @property
    def label(self) -> str:
        return self.name if self.device is None else f"{self.name}-{self.device}".replace(":", "")

    def unavailable(self) -> str | None:
        return unavailable_device(self.device or CPU)

    def details(self) -> dict[str, Any]:
        return {} if self.device is None else {"device": str(self.device)}

    def load_candidate(self, job: Job) -> Model:
        with deadline(job.timeout, "Building the candidate"):
            return load_candidate(job, device=self.device or CPU)

    def run(self, candidate: Model, job: Job) -> list[Observation]:
        with deadline(job.timeout, "The candidate"):
            return [self.execution(candidate, job, device=self.device).run()]
