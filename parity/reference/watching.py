"""Sees each op of the reference, so that its large weights need not be copied to be kept from harm."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from parity.common.torch_internals import DispatchMode
from parity.reference import ops
from parity.reference.products import run_op
from parity.reference.twin_calls import tensors_in
from parity.trace.model import is_plain


class Watcher(DispatchMode):
    """This serves a run that needs no twins. `Shadow` adds those."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._read_only: dict[torch.UntypedStorage, torch.UntypedStorage | None] = {}
        """The memory of each such weight, with a copy once an op has written to it."""

    @contextlib.contextmanager
    def not_writing(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Be active, and afterwards undo what any op wrote into these `weights`."""
        self._read_only = dict.fromkeys(weight.untyped_storage() for weight in weights)
        try:
            with self:
                yield
        finally:
            for storage, saved in self._read_only.items():
                if saved is not None:
                    storage.copy_(saved)

    def _before_writing(self, tensors: Sequence[torch.Tensor]) -> None:
        for storage in [tensor.untyped_storage() for tensor in tensors if self._read_only and is_plain(tensor)]:
            if self._read_only.get(storage, storage) is None:
                self._read_only[storage] = storage.clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = ops.describe(func), kwargs or {}
        if op.written and not op.passive:
            self._before_writing(list(tensors_in(op.targets(op.bind(args, kwargs)))))
        return run_op(func, args, kwargs)
