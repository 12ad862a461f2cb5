"""Tensors that are laid out in memory as real models leave them: transposed, sliced, expanded or at an offset."""

from collections.abc import Sequence

import torch

# A larger offset is left unwritten, so that it takes no memory.
_CLEARED = 2**16


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has no strides or offset to keep."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return True
    return tensor.is_contiguous() and not tensor.storage_offset()


def strided(values: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    """A copy of `values` in new memory. Along a dim whose stride is 0, the first slice stands for all."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    memory = values.new_empty(offset + span)
    memory[max(offset - _CLEARED, 0) :].zero_()
    result = values.new_empty(0).set_(memory.untyped_storage(), offset, values.shape, tuple(strides))
    once = tuple(slice(None if stride else 1) for stride in strides)
    result[once].copy_(values.detach()[once])
    return result


def strided_like(values: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """`values` with the strides and offset of `template`. This copies them unless that has none to keep."""
    return values if is_packed(template) else strided(values, template.stride(), int(template.storage_offset()))


def laid_out(values: torch.Tensor, how: str | None) -> torch.Tensor:
    """`values` in one of the layouts that `variations` lists. Expanding repeats the first slice."""
    if how is None or not (values.ndim and values.numel() and values.is_contiguous()):
        return values
    *leading, last = values.shape
    strides, offset = list(values.stride()), 0
    if how == "narrowed" and len(leading) > 1:
        # This is the used part of a cache or of fused heads, whose rows follow each other and whose batches do not.
        strides = list(torch.empty(leading[0], *(size + 3 for size in leading[1:]), last, device="meta").stride())
    elif how == "permuted" and len(leading) > 1:
        # This is (batch, heads, seq, size) as a view of (batch, seq, heads, size).
        strides[-3:-1] = last, last * leading[-2]
    elif how in ("transposed", "permuted") and leading:
        strides[-2:] = 1, leading[-1]
    elif how == "expanded" and leading:
        strides[0] = 0
    elif how == "offset":
        offset = 3
    elif how in ("sliced", "narrowed") and leading:
        # This is the second half of rows that are twice as long, as `chunk` leaves it.
        strides, offset = [*(2 * stride for stride in strides[:-1]), 1], last
    elif how != "expanded":
        strides = [2]
    return strided(values, strides, offset)
