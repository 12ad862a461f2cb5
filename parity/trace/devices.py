"""Which devices there are, what fits on them, and whether they still work."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from parity.common.limits import require_memory

CPU = torch.device("cpu")


def unavailable_device(device: torch.device) -> str | None:
    """Why torch cannot use `device` here, or None if it can."""
    if device.type == "cpu":
        return None
    module = getattr(torch, device.type, None)
    count = module.device_count() if module is not None and module.is_available() else 0
    if (device.index or 0) < count:
        return None
    return (
        f"the device {device} was asked for, but torch {torch.__version__} finds {count} {device.type.upper()} "
        "devices here"
    )


def cuda_is_emulated() -> bool:
    """Whether `cuda` is a stand-in, as it must be where a build of torch without CUDA finds such devices."""
    return torch.cuda.is_available() and not torch.backends.cuda.is_built()


def is_on(actual: torch.device, wanted: torch.device) -> bool:
    """A `wanted` device without an index stands for any of its type."""
    return actual.type == wanted.type and (actual.type == "cpu" or wanted.index in (None, actual.index))


def names_of(values: Iterable[object]) -> list[str]:
    """The devices of the floating tensors among `values`. A scalar on the CPU goes with any device."""
    tensors = [value for value in values if isinstance(value, torch.Tensor) and not value.is_meta]
    inexact = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    return sorted({str(tensor.device) for tensor in [t for t in inexact if t.ndim or not t.is_cpu] or tensors})


@contextlib.contextmanager
def as_current(device: torch.device | None) -> Iterator[None]:
    """Have a bare "cuda" mean `device`, for tensors and for kernels that launch on the current device."""
    is_card = device is not None and device.type == "cuda" and device.index is not None
    with torch.cuda.device(device) if is_card else contextlib.nullcontext():
        yield


def require_gpu_memory(needed: int, what: str, device: torch.device) -> None:
    """`needed` is a lower bound in bytes. Devices other than CUDA's are not counted."""
    if device.type == "cuda":
        require_memory(needed, what, gpu=torch.cuda.get_device_properties(device).total_memory)


def dead_context() -> str | None:
    """The error that has made CUDA useless to this process, if one has. A failed assert in a kernel does that."""
    if not torch.cuda.is_initialized():
        return None
    # Waiting for a card that is not in use would take memory on it.
    used = {torch.cuda.current_device(), *filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))}
    try:
        for index in used:
            torch.cuda.synchronize(index)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None
