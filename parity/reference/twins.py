"""The float64 twins of the reference's tensors. Twin 0 is the truth, and each other belongs to one rounding sample."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from parity.common.torch_internals import negated_view
from parity.reference.deferred import Deferred, whole
from parity.trace.model import is_plain

Twins = list[torch.Tensor]


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@dataclass
class _Stored:
    """The twins of one storage. Each is flat and laid out like the storage, so that views of it need no work."""

    dtype: torch.dtype
    nbytes: int
    twins: Twins | list[Deferred]
    constants: float = 0.0
    """How many constants that a kernel might round lie on the longest way to it."""


class TwinStore:
    """Keeps `count` twins for each storage that an op has rounded, for as long as that storage lives."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._stored: weakref.WeakKeyDictionary[torch.UntypedStorage, _Stored] = weakref.WeakKeyDictionary()

    def read(self, tensor: torch.Tensor) -> Twins:
        """The twins of `tensor`. One that no op has rounded, such as a weight, is its own truth."""
        return self.find(tensor) or [tensor.detach().to(widest(tensor.dtype), copy=True)] * self.count

    def constants_behind(self, tensors: Sequence[torch.Tensor]) -> float:
        return max((stored.constants for tensor in tensors if (stored := self._of(tensor))), default=0.0)

    def note_constants(self, tensor: torch.Tensor, count: float) -> None:
        if stored := self._of(tensor):
            stored.constants = max(stored.constants, count)

    def _of(self, tensor: torch.Tensor) -> _Stored | None:
        """None also if the storage has been resized, or if its bits are being read as another dtype."""
        stored = self._stored.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if stored is None or stored.nbytes != tensor.untyped_storage().nbytes():
            return None
        return stored if stored.dtype.to_real() == tensor.dtype.to_real() else None

    def has(self, tensor: torch.Tensor) -> bool:
        return self._of(tensor) is not None

    def deferred(self, tensor: torch.Tensor) -> list[Deferred]:
        """The twins that are still to be computed, if they are those of this very matrix and not of a view of it."""
        stored = self._of(tensor) if tensor.is_contiguous() else None
        twins = stored.twins if stored else ()
        return [twin for twin in twins if isinstance(twin, Deferred) and twin.shape == tensor.shape]

    def defer(self, tensor: torch.Tensor, twins: list[Deferred]) -> None:
        self._stored[tensor.untyped_storage()] = _Stored(tensor.dtype, tensor.untyped_storage().nbytes(), twins)

    def find(self, tensor: torch.Tensor, to_write: bool = False) -> Twins | None:
        """Deferred twins are computed anew each time, unless they are about to be written to."""
        if (stored := self._of(tensor)) is None:
            return None
        flats = [whole(twin).view(-1) if isinstance(twin, Deferred) else twin for twin in stored.twins]
        if to_write:
            stored.twins = flats
        if stored.dtype != tensor.dtype:
            flats = [
                flat[: len(flat) // 2 * 2 if tensor.is_complex() else None].view(widest(tensor.dtype)) for flat in flats
            ]
        views = [flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()) for flat in flats]
        return [view.conj() if tensor.is_conj() else negated_view(view) if tensor.is_neg() else view for view in views]

    def writable(self, tensor: torch.Tensor) -> Twins:
        """The twins of `tensor`, as views that an in-place op can write through."""
        if self.find(tensor, to_write=True) is None:
            storage = tensor.untyped_storage()
            values = tensor.detach().as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            flats = [values.to(widest(tensor.dtype), copy=True) for _ in range(self.count)]
            self._stored[storage] = _Stored(tensor.dtype, storage.nbytes(), flats)
        return self.read(tensor)

    def store(self, tensor: torch.Tensor, twins: Twins) -> None:
        if tensor.numel() == 0 or any(twin.shape != tensor.shape for twin in twins):
            return
        storage = tensor.untyped_storage()
        length, layout = (
            storage.nbytes() // tensor.element_size(),
            (tensor.shape, tensor.stride(), tensor.storage_offset()),
        )
        flats: Twins = []
        for twin in twins:
            fits = (twin.stride(), twin.storage_offset(), twin.numel()) == (*layout[1:], length)
            if fits and twin is not tensor and not any(twin.data_ptr() == flat.data_ptr() for flat in flats):
                flats.append(twin.as_strided((length,), (1,), 0))
            else:
                flats.append(twin.new_zeros(length))
                flats[-1].as_strided(*layout).copy_(twin)
        self._stored[storage] = _Stored(tensor.dtype, storage.nbytes(), flats)

    def forget(self, tensor: torch.Tensor) -> None:
        self._stored.pop(tensor.untyped_storage(), None)

    def resync(self, tensors: Sequence[torch.Tensor]) -> None:
        """Take the real values for all twins, in tensors that were written where the twins could not follow."""
        for tensor in tensors:
            views = self.find(tensor, to_write=True)
            for view in views or ():
                view.copy_(tensor)
            if views is None and is_plain(tensor):
                self.forget(tensor)
