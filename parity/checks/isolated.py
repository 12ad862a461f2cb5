"""A worker process for `Local(isolated=True)`, which stays warm until a candidate breaks it."""

from collections.abc import Callable

import torch

from parity.trace.devices import CPU
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.loading import load_candidate
from parity.trace.observation import Observation
from parity.workers.supervisor import Workers
from parity.workers.warm import Warm

_warm: Warm[None, Workers] = Warm(lambda _: Workers({"The isolated candidate": {}}), kept=1)
_loaded: list[Execution] = []


def worker() -> Workers:
    workers = _warm[None]
    workers.clear_logs()
    return workers


def load(job: Job, execution: Callable[..., Execution], device: torch.device | None, threads: int) -> None:
    """This and `run` are called in the worker."""
    torch.set_num_threads(threads)
    _loaded[:] = [execution(load_candidate(job, device=device or CPU), job, device=device)]


def run() -> Observation:
    return _loaded.pop().run()
