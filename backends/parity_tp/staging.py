"""Collectives on CUDA tensors for ranks that share a GPU, which NCCL refuses to serve.

gloo promises only broadcast and all-reduce for CUDA tensors. Some of its other operations read their pointers as the
host's and crash, so here those run on copies in host memory.
"""

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_NATIVE = ("allreduce_", "broadcast_", "barrier")
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_ON_THE_HOST = torch.DispatchKeySet(torch.DispatchKey.CPU)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list):
            yield from tensors_in(value)


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    return value.detach().cpu().contiguous() if isinstance(value, torch.Tensor) else value


class _Receipt(dist.Work):
    """A receive that has been posted. Waiting for it at once would block a rank that is about to send."""

    def __init__(self, work: dist.Work, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._work, self._deliver = work, deliver

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._work.wait(timeout)
        self._deliver()
        return True


class Staging:
    def __init__(self) -> None:
        self._receipts: list[_Receipt] = []

    def clear(self) -> None:
        self._receipts = []

    def is_needed(self, name: str, group: dist.ProcessGroup, args: tuple[Any, ...]) -> bool:
        return name not in _NATIVE and any(tensor.is_cuda for tensor in tensors_in(args)) and group.name() == "gloo"

    def run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each of these operators writes only to its first argument, and returns its work alone or after that."""
        copies = [_on_host(arg) for arg in args]
        result = getattr(torch.ops.c10d, name).default.redispatch(_ON_THE_HOST, *copies, **kwargs)
        if name == "send":
            return result
        boxed = result[-1] if isinstance(result, tuple) else result

        def deliver() -> None:
            for tensor, copy in zip(tensors_in(args[:1]), tensors_in(copies[:1]), strict=True):
                # A collective is not an in-place op that autograd counts, so this must not be one either.
                tensor.data.copy_(copy)

        receipt = _Receipt(dist.Work.unbox(boxed), deliver)
        if name == "recv_":
            # torch holds only the compiled half of a work that is written in Python.
            self._receipts.append(receipt)
            return receipt.boxed()
        receipt.wait()
        return (args[0], boxed) if isinstance(result, tuple) else boxed
