"""The reference's large products: in half precision on a CPU that lacks the instructions, and in float64."""

from typing import Any

import torch

from parity.common.torch_internals import cpu_has_products_in
from parity.reference import ops

# For fewer elements than this, torch's own loop is quick enough.
_FEWEST = 2**13
# So many elements of a weight are widened at a time. On a CPU they stay in its cache.
_PIECE, _GPU_PIECE = 2**17, 2**24


def run_op(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an ATen op. A product that torch would do in a slow loop goes through float32 instead.

    That is the same arithmetic, since half-precision kernels also add up in float32 and round once at the end.
    """
    op = ops.describe(func)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)] if op.product and not op.written else []
    dtype = tensors[0].dtype if tensors else None
    if (
        dtype not in (torch.float16, torch.bfloat16)
        or cpu_has_products_in(dtype)
        or not all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == dtype for t in tensors)
        or max(t.numel() for t in tensors) < _FEWEST
    ):
        return func(*args, **kwargs)
    result = func(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
    return result.to(dtype) if torch.is_tensor(result) else tuple(t if t is None else t.to(dtype) for t in result)


def wide_product(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """`left @ right` in `dtype`, without a copy of the whole of the larger matrix."""
    if left.numel() > right.numel():
        return wide_product(right.T, left.T, dtype).T
    left, piece = left.to(dtype), _PIECE if right.is_cpu else _GPU_PIECE
    inner, columns = right.shape
    if right.stride(0) < right.stride(1):
        return torch.cat([left @ part.to(dtype) for part in right.split(max(piece // inner, 64), 1)], 1)
    result, rows = left.new_zeros(len(left), columns), max(piece // columns, 64)
    for factor, part in zip(left.split(rows, 1), right.split(rows), strict=True):
        result.addmm_(factor, part.to(dtype))
    return result
