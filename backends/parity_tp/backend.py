"""The parent's side of the backend."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import parity
from parity.adapter import (
    Backend,
    Comparison,
    Execution,
    Finding,
    Gap,
    Host,
    InvalidArgument,
    Job,
    Observation,
    Trial,
    hosts_for,
    require_provided,
    unavailable_device,
)
from parity_tp import rank
from parity_tp.pool import Pool, release, warm_pool
from parity_tp.rank import Plan, Sharding

_HOOK_NAMES = ("rank", "world_size", "device", "transport", "mesh")


def _validate_hook(name: str, hook: Callable[..., object]) -> None:
    if not callable(hook):
        raise InvalidArgument(f"{name}={hook!r} must be a function, which each rank calls.")
    inner = inspect.unwrap(hook)
    if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
        raise InvalidArgument(f"The {name} function is async, and nothing would await it. Make it a plain function.")
    if name == "teardown" and inspect.isgeneratorfunction(inner):
        raise InvalidArgument("The teardown function yields, so its body would not run. Only setup may yield.")
    require_provided(hook, _HOOK_NAMES, f"The {name} function", "Give it a default.")


class TensorParallel(Backend):
    """Runs the candidate on `world_size` ranks, or on a `mesh` such as `{"dp": 2, "tp": 2}`.

    `device` is "cpu" or "cuda", by default CUDA if there is any. `setup` and `teardown` run on each rank around a test
    item, and may ask for `rank`, `world_size`, `device`, `transport` and `mesh`. `setup` may yield once, like a
    fixture. If it does not ask for `mesh` it runs before there is a process group, and may create it. Such items get
    new ranks, which start sooner if the modules that they need are named in `preload`.
    """

    name = "tp"
    checks = ("forward", "backward", "replicas", "round_trip", "decode", "generate", "batch", "training", "resume")
    offers = ("mesh", "rank")
    execution: Callable[..., Execution] = Execution

    def __init__(
        self,
        world_size: int | None = None,
        *,
        mesh: Mapping[str, int] | None = None,
        device: str | torch.device | None = None,
        setup: Callable[..., object] | None = None,
        teardown: Callable[..., object] | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        if mesh is not None and not (isinstance(mesh, Mapping) and mesh and all(isinstance(a, str) for a in mesh)):
            raise InvalidArgument(f"mesh={mesh!r} must name its axes, as in {{'dp': 2, 'tp': 2}}.")
        self._axes = dict(mesh or {"tp": 2 if world_size is None else world_size})
        if not all(type(size) is int and size >= 1 for size in self._axes.values()):
            raise InvalidArgument(
                f"world_size={world_size!r}, mesh={mesh!r}: each size must be a whole number, 1 or more."
            )
        self.world_size = math.prod(self._axes.values())
        if world_size not in (None, self.world_size):
            raise InvalidArgument(
                f"mesh={mesh} has {self.world_size} ranks, not world_size={world_size}. Give only one."
            )
        if device is not None and str(device) not in ("cpu", "cuda"):
            raise InvalidArgument(f"device={device!r} must be 'cpu' or 'cuda'. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        for name, hook in (("setup", setup), ("teardown", teardown)):
            if hook is not None:
                _validate_hook(name, hook)
        self.sizes = {"world_size": self.world_size} | {f"{axis}_size": size for axis, size in self._axes.items()}
        self._device, self._setup, self._teardown = None if device is None else str(device), setup, teardown
        self._preload = (preload,) if isinstance(preload, str) else tuple(preload)
        if not all(isinstance(module, str) for module in self._preload):
            raise InvalidArgument(f"preload={preload!r} must list modules by name, as in ['megatron.core'].")
        self._pool: Pool | None = None
        self._out_of_step: str | None = None
        self._hosts: tuple[Host, ...] = ()
        self._sharding: Sharding | None = None

    @property
    def label(self) -> str:
        shape = "x".join(f"{axis}{size}" for axis, size in self._axes.items())
        return shape + (f"-{self._device}" if self._device else "")

    def _plan(self) -> Plan:
        ranks = Counter(self._hosts) or {hosts_for(1)[0]: self.world_size}
        device = self._device or ("cuda" if torch.cuda.is_available() and all(h.gpus for h in ranks) else "cpu")
        # NCCL refuses two ranks on one GPU, so there gloo carries the tensors through the host.
        own_gpus = device == "cuda" and all(h.gpus >= count for h, count in ranks.items()) and dist.is_nccl_available()
        return Plan(
            tuple(self._axes.items()),
            device,
            "nccl" if own_gpus else "gloo",
            self._setup,
            self._teardown,
            self._preload,
        )

    def unavailable(self) -> str | None:
        if not (dist.is_available() and dist.is_gloo_available()):
            return f"torch {torch.__version__} was built without torch.distributed and gloo"
        return unavailable_device(torch.device(self._device or "cpu"))

    def details(self) -> dict[str, Any]:
        plan = self._plan()
        transport = self._pool.transport if self._pool else plan.transport
        facts = {"device": plan.device, "transport": transport, "world_size": self.world_size, "mesh": self._axes}
        return facts | ({"hosts": [host.name for host in self._hosts]} if len(set(self._hosts)) > 1 else {})

    def load_candidate(self, job: Job) -> Pool:
        if self._pool is not None and (self._pool.bloated or self._pool.out_of_step):
            self._release()
        self._hosts = hosts_for(self.world_size, job)
        if self._device == "cuda" and (bare := [host.name for host in self._hosts if not host.gpus]):
            raise parity.Skip(f"the device cuda was asked for, but torch finds no GPU on the host {bare[0]}")
        pool = self._pool = warm_pool(self._plan(), self._hosts)
        pool.prepare(job.timeout)
        threads = pool.workers.call(rank.load, job, self.execution, timeout=job.timeout, doing="building the candidate")
        pool.count_threads(max(threads))
        return pool

    def run(self, candidate: Pool, job: Job) -> list[Observation]:
        workers = candidate.workers
        ready = workers.call(
            rank.forward, timeout=job.timeout, doing="training" if job.is_training else "the forward pass"
        )
        # A rank that cannot go backward would leave the others waiting in a collective.
        results = workers.call(
            rank.backward,
            all(ready),
            timeout=job.timeout,
            doing="the backward pass" + (" or decoding" if {"decode", "generate"} & {*job.checks} else ""),
        )
        candidate.out_of_step = candidate.disagreement()
        self._out_of_step = self._out_of_step or candidate.out_of_step
        self._sharding = max(self._sharding or Sharding.NONE, *(sharding for _, sharding in results))
        return [observation for observation, _ in results]

    def compare(self, trial: Trial) -> list[Comparison]:
        trial.notes += self._pool.notes if self._pool else []
        if self._pool and (self._pool.plan.device, self._pool.transport) == ("cuda", "gloo"):
            trial.notes.append("NCCL did not run. The ranks' CUDA tensors were staged through the host, over gloo.")
        if len(set(self._hosts)) < len(set(hosts_for(self.world_size))):
            trial.notes.append("All ranks ran on this host, since only the cases of suites can reach the others.")
        if self._out_of_step:
            headline, *calls = self._out_of_step.splitlines()
            trial.notes.append(f"{headline} {'; '.join(calls)}. That can hang a longer run, or mix up its collectives.")
        return trial.run_checks()

    def gaps(self) -> Iterator[Gap]:
        why = "no weight is split over the ranks or has a layout, and the ranks never communicated"
        if self.world_size > 1 and self._sharding == Sharding.PLANNED:
            remedy = "See that the plan names the model's modules. If every rank is meant to compute all, say so with "
            yield Gap.undecided("sharded execution", why, remedy + "layout={'output': parity.Replicated()}.")
        elif self.world_size > 1 and self._sharding == Sharding.NONE:
            yield Gap.unavailable("sharded execution", why)

    def findings(self) -> list[Finding]:
        disagreement = self._pool.disagreement() if self._pool else None
        return [Finding("collective", disagreement)] if disagreement else []

    def logs(self) -> dict[str, str]:
        return self._pool.workers.logs() if self._pool else {}

    def finish(self) -> None:
        self._out_of_step, self._hosts, self._sharding = None, (), None
        self._release()

    def _release(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            release(pool)
