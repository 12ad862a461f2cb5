"""What runs inside each rank. Only the device and the transport differ between the CPU and CUDA."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from parity.adapter import Execution, Job, Mesh, Observation, RunError, asks_for, call_by_name, load_candidate
from parity_tp.collectives import Recorder


@dataclass(frozen=True)
class Plan:
    axes: tuple[tuple[str, int], ...]
    device: str
    transport: str
    setup: Callable[..., object] | None
    teardown: Callable[..., object] | None
    preload: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return math.prod(size for _, size in self.axes)


class Sharding(enum.IntEnum):
    """How much a run has shown of it. The highest over all runs stands for an item."""

    NONE = 0
    PLANNED = 1
    """The candidate got or made a device mesh, and yet each rank computed everything alone."""
    SEEN = 2


class _Rank:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.number = plan, int(os.environ["RANK"])
        self.device = torch.device(plan.device)
        if plan.device == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        self.recorder = Recorder(Path(os.environ["PARITY_WORKER"]), self.number)
        self.offers: dict[str, Any] = {
            "rank": self.number, "world_size": plan.world_size, "device": self.device, "transport": plan.transport,
        }  # fmt: skip
        self.running = contextlib.ExitStack()
        self.execution: Execution
        self.cleanup = contextlib.ExitStack()
        if plan.setup is not None:
            if asks_for(plan.setup, "mesh"):
                self._connect()
            self._set_up(plan.setup)
        self._connect()
        self.group = dist.group.WORLD
        self.has_made_mesh = False

    def _set_up(self, setup: Callable[..., object]) -> None:
        result = call_by_name(setup, self.offers)
        if inspect.isgenerator(result):
            self.cleanup.enter_context(_as_fixture(result))
        elif inspect.isgeneratorfunction(inspect.unwrap(setup)):  # It was made with contextlib.contextmanager.
            self.cleanup.enter_context(result)

    def _connect(self) -> None:
        if not dist.is_initialized():
            dist.init_process_group(self.plan.transport)
        if "mesh" not in self.offers:
            names, sizes = zip(*self.plan.axes, strict=True)
            self.offers["mesh"] = init_device_mesh(self.device.type, sizes, mesh_dim_names=names)


@contextlib.contextmanager
def _as_fixture(steps: Iterator[object]) -> Iterator[None]:
    if next(steps, StopIteration) is StopIteration:
        raise RunError("The setup function ended before its yield. It must yield once.")
    try:
        yield
    finally:
        if next(steps, StopIteration) is not StopIteration:
            raise RunError("The setup function has a second yield. It must yield once.")


_me: _Rank


@functools.cache
def _watch_for_meshes() -> None:
    make = DeviceMesh.__init__

    @functools.wraps(make)
    def watched(*args: Any, **kwargs: Any) -> None:
        _me.has_made_mesh = True
        make(*args, **kwargs)

    DeviceMesh.__init__ = watched  # type: ignore[method-assign]


def preload(modules: tuple[str, ...]) -> list[str]:
    """A note on each module that cannot be imported. That is no error, since a factory may be about to skip for it."""
    notes = []
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            notes.append(f"preload= names {name!r}, which cannot be imported ({type(error).__name__}: {error}).")
    return notes


def join(plan: Plan, threads: int) -> str:
    """Set this rank up, and return the transport that its process group really uses."""
    global _me
    torch.set_num_threads(max(1, threads // int(os.environ["LOCAL_WORLD_SIZE"])))
    _me = _Rank(plan)
    _watch_for_meshes()
    carriers = dict(part.split(":") for part in dist.get_backend_config().split(","))
    return carriers.get(plan.device, plan.transport)


def load(job: Job, execution: Callable[..., Execution]) -> int:
    """Build the candidate, and return how many threads this process has then."""
    _me.recorder.clear()
    _me.has_made_mesh = False
    mesh = Mesh(dict(_me.plan.axes), _me.number)
    subject = load_candidate(job, device=_me.device, mesh=mesh, offers={"mesh": _me.offers["mesh"], "rank": _me.number})
    _me.execution = execution(subject, job, device=_me.device, mesh=mesh)
    # Handing out the weights shows nothing about how they are used.
    _me.recorder.has_communicated = False
    return psutil.Process().num_threads()


def forward() -> bool:
    _me.running.enter_context(_me.execution).earlier_calls()
    _me.execution.forward()
    return _me.execution.can_backward()


def backward(all_ready: bool) -> tuple[Observation, Sharding]:
    execution = _me.execution
    del _me.execution
    with _me.running:
        if all_ready:
            execution.backward()
        observation = execution.step()
    return observation, _sharding_of(execution)


def _sharding_of(execution: Execution) -> Sharding:
    case, weights = execution.job.case, execution.subject.parameters.values()
    placements = [placement for weight in weights for placement in getattr(weight, "placements", ())]
    if case.layout or _me.recorder.has_communicated or not all(placement.is_replicate() for placement in placements):
        return Sharding.SEEN
    is_planned = placements or _me.has_made_mesh or asks_for(case.candidate, "mesh")
    return Sharding.PLANNED if is_planned else Sharding.NONE


def leave() -> bool:
    """Run the user's teardown, and say whether the process group is still the one that this rank joined."""
    with _me.cleanup:
        if _me.plan.teardown is not None:
            call_by_name(_me.plan.teardown, _me.offers)
    return dist.is_initialized() and dist.group.WORLD is _me.group
