"""What a call does besides returning a value: it may change tensors in place, or return a view of one."""

from collections.abc import Mapping
from typing import Any

import torch

from parity.common.torch_internals import without_dispatch_modes
from parity.trace.model import is_plain
from parity.trace.shards import is_dtensor

# A prime, so that moving elements by whole rows or columns moves them to other sums.
_SUMS = 8191
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _memory(value: Any) -> torch.Tensor | None:
    """This process's own elements of a tensor, if they are plainly in memory."""
    tensor = value.detach().to_local() if is_dtensor(value) else value
    if not (isinstance(tensor, torch.Tensor) and is_plain(tensor)) or tensor.is_nested or tensor.is_quantized:
        return None
    # FSDP frees the storage of a weight between its uses.
    return tensor.detach() if tensor.numel() and tensor.untyped_storage().nbytes() and tensor.data_ptr() else None


def _checksums(value: Any) -> torch.Tensor | None:
    """Sums of the bits of a tensor. A kernel that writes through a pointer or `.data` leaves no other trace."""
    with without_dispatch_modes():
        if (tensor := _memory(value)) is None:
            return None
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        flat = tensor.as_strided((tensor.numel(),), (1,))
        bits = flat.view(_INTEGERS[min(flat.element_size(), 8)])
        whole = len(bits) // _SUMS * _SUMS
        if not whole:
            return bits.to("cpu", copy=True)
        return torch.cat([bits[:whole].view(-1, _SUMS).sum(0, dtype=bits.dtype), bits[whole:]]).cpu()


class Watched:
    """Remembers the values of some tensors, to say later which of them have changed."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self._before: dict[str, torch.Tensor] = {}

    def add(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            if (checksums := _checksums(tensor)) is not None:
                self.tensors[name], self._before[name] = tensor, checksums

    def changed(self) -> list[str]:
        with without_dispatch_modes():
            now = ((name, _checksums(tensor)) for name, tensor in self.tensors.items())
            return [name for name, sums in now if sums is not None and not torch.equal(sums, self._before[name])]


def shared_memory(outputs: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, str]:
    """For each of the `outputs` that overlaps one of the `others` in memory, the name of that."""

    def extents(values: Mapping[str, Any]) -> dict[str, tuple[torch.device, int, int]]:
        found = {}
        for name, value in values.items():
            if (t := _memory(value)) is not None:
                span = 1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
                found[name] = t.device, t.data_ptr(), t.data_ptr() + span * t.element_size()
        return found

    with without_dispatch_modes():
        theirs = extents(others)
        return {
            path: name
            for path, (device, start, end) in extents(outputs).items()
            for name, (other_device, other_start, other_end) in reversed(theirs.items())
            if device == other_device and start < other_end and other_start < end
        }
