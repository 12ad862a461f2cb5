"""Each rank logs its collectives to a file, so that the parent can see where they part ways even after a crash."""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

import parity
from parity_tp.staging import POINT_TO_POINT, Staging, tensors_in

LOG = "collectives-{}.jsonl"
# Every collective goes through one of these operators, whether it starts in Python, DTensor, DDP or FSDP. The flag
# says whether the first tensor must have the same shape on all ranks.
_OPERATORS = {
    "allreduce_": ("all_reduce", True),
    "allreduce_coalesced_": ("all_reduce_coalesced", True),
    "broadcast_": ("broadcast", True),
    "reduce_": ("reduce", True),
    "allgather_": ("all_gather", True),
    "allgather_coalesced_": ("all_gather_coalesced", False),
    "_allgather_base_": ("all_gather_into_tensor", True),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", True),
    "reduce_scatter_": ("reduce_scatter", False),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", True),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", True),
    "alltoall_": ("all_to_all", False),
    "alltoall_base_": ("all_to_all_single", False),
    "gather_": ("gather", False),
    "scatter_": ("scatter", False),
    "barrier": ("barrier", False),
}
_NOT_THE_CALLER = tuple(
    str(Path(file).parent) + os.sep for file in (torch.__file__, parity.__file__, __file__, os.__file__)
)


@dataclass
class Collective:
    operation: str
    group: str
    ranks: list[int]
    shape: list[int] | None
    dtype: str
    even: bool
    site: str

    @property
    def signature(self) -> object:
        return self.operation, self.shape if self.even else None, self.dtype

    def __str__(self) -> str:
        tensor = "" if self.shape is None else f" of {tuple(self.shape)} {self.dtype}"
        return f"{self.operation}{tensor} at {self.site}"


class Recorder:
    """Logs every collective, and has those that gloo cannot do on CUDA tensors staged through the host."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = os.open(folder / LOG.format(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._library, self._staging = torch.library.Library("c10d", "IMPL"), Staging()
        self.has_communicated = False
        for name in (*_OPERATORS, *POINT_TO_POINT):
            # Every call passes the BackendSelect key on its way to the kernel, and these operators leave it unused.
            self._library.impl(name, functools.partial(self._call, name), "BackendSelect", with_keyset=True)

    def clear(self) -> None:
        os.ftruncate(self._file, 0)
        self._staging.clear()
        self.has_communicated = False

    def _call(self, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        self.has_communicated = True
        if name in _OPERATORS:
            self._record(*_OPERATORS[name], group, args)
        if self._staging.is_needed(name, group, args):
            return self._staging.run(name, args, kwargs)
        operator = getattr(torch.ops.c10d, name).default
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

    def _record(self, operation: str, even: bool, group: dist.ProcessGroup, args: tuple[Any, ...]) -> None:
        tensor = None if operation == "barrier" else next(tensors_in(args), None)
        try:
            ranks = dist.get_process_group_ranks(group)
        except (KeyError, ValueError):  # The group was not made through torch.distributed.
            ranks = []
        shape, dtype = (None, "") if tensor is None else (list(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        entry = Collective(operation, group.group_name, ranks, shape, dtype, even, _call_site())
        os.write(self._file, json.dumps(asdict(entry)).encode() + b"\n")


def _call_site() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        in_package = "site-packages" in file and not file.startswith(_NOT_THE_CALLER[:3])
        if in_package or not file.startswith((*_NOT_THE_CALLER, "<frozen")):
            return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"
        frame = frame.f_back
    return "a hook or backward function of torch's own"


def first_disagreement(logs: list[str]) -> str | None:
    """The first collective at which the members of a process group did different things, in words."""
    groups: dict[tuple[str, tuple[int, ...]], dict[int, list[tuple[int, Collective]]]] = {}
    for rank, log in enumerate(logs):
        for order, entry in enumerate(Collective(**json.loads(line)) for line in log.split("\n")[:-1]):
            members = groups.setdefault((entry.group, tuple(entry.ranks)), {member: [] for member in entry.ranks})
            members.get(rank, []).append((order, entry))
    found = [disagreement for members in groups.values() if (disagreement := _in_group(members))]
    return min(found)[1] if found else None


def _in_group(members: dict[int, list[tuple[int, Collective]]]) -> tuple[int, str] | None:
    steps = [[call and call[1] for call in step] for step in itertools.zip_longest(*members.values())]
    clash = next(
        (i for i, step in enumerate(steps) if any(c is None or c.signature != step[0].signature for c in step)), None
    )
    if clash is None:
        return None
    # A rank that skips a collective pairs up with the next of the same shape, and only the call sites show it.
    position = next((i for i, step in enumerate(steps[:clash]) if len({call.site for call in step}) > 1), clash)
    lines = [f"The ranks disagree at collective {position + 1} of their group:"]
    lines += [f"rank {rank}: {call or 'never called it'}" for rank, call in zip(members, steps[position], strict=True)]
    return min(calls[position][0] for calls in members.values() if len(calls) > position), "\n".join(lines)
