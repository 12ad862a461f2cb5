"""The grouped linear layer as one Triton kernel, which also serves its backward pass.

Without a GPU it runs in Triton's interpreter, which emulates it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

BLOCK = 32


def grouped_product(  # type: ignore[no-untyped-def]
    a, b, out, starts, m, n, k,
    a_m, a_k, b_group, b_k, b_n, out_group, out_m,
    SUM_OVER_ROWS: tl.constexpr, WIDE: tl.constexpr, WIDEN_OPERANDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of `a @ b` for one expert, whose rows run from its entry in `starts` to the next.

    Those rows are the rows of the result or, for a weight's gradient, the terms of the sum.
    """
    group = tl.program_id(0)
    first, last = tl.load(starts + group), tl.load(starts + group + 1)
    rows, columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    if SUM_OVER_ROWS:
        row_end, position, end = m, first, last
    else:
        rows += first
        row_end, position, end = last, first * 0, k
    total = tl.full((BLOCK, BLOCK), 0, WIDE)
    while position < end:
        terms = position + tl.arange(0, BLOCK)
        inside = (rows[:, None] < row_end) & (terms[None, :] < end)
        left = tl.load(a + rows[:, None] * a_m + terms[None, :] * a_k, inside, other=0)
        inside = (terms[:, None] < end) & (columns[None, :] < n)
        right = tl.load(b + group * b_group + terms[:, None] * b_k + columns[None, :] * b_n, inside, other=0)
        if WIDEN_OPERANDS:
            left, right = left.to(WIDE), right.to(WIDE)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=WIDE)
        position += BLOCK
    inside = (rows[:, None] < row_end) & (columns[None, :] < n)
    tl.store(out + group * out_group + rows[:, None] * out_m + columns[None, :], total, inside)


native, interpreted = triton.jit(grouped_product), InterpretedFunction(grouped_product)


def launch(a: Tensor, b: Tensor, counts: Tensor, sum_over_rows: bool) -> Tensor:
    """The products in float32 or float64, since the interpreter truncates where it should round to bfloat16."""
    (m, k), n = a.shape, b.shape[-1]
    out = a.new_zeros(
        (len(counts), m, n) if sum_over_rows else (m, n), dtype=torch.promote_types(a.dtype, torch.float32)
    )
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(a.device, torch.int32)
    tallest = m if sum_over_rows else int(counts.max())
    if a.numel():
        grid = len(counts), triton.cdiv(tallest, BLOCK), triton.cdiv(n, BLOCK)
        strides = *a.stride(), *((0, *b.stride(), m * n) if sum_over_rows else (*b.stride(), 0)), n
        wide = tl.float64 if a.dtype == torch.float64 else tl.float32
        # The interpreter's own bfloat16 product is wrong.
        (native if a.is_cuda else interpreted)[grid](
            a, b, out, starts, m, n, k, *strides, sum_over_rows, wide, not a.is_cuda, BLOCK
        )
    return out


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(rows, counts, weight)
        return (launch(rows, weight.mT, counts, False) + bias.repeat_interleave(counts, 0)).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        rows, counts, weight = ctx.saved_tensors
        # The bias is the weight of an input that is always 1.
        both = launch(grad.T, torch.nn.functional.pad(rows, (0, 1), value=1), counts, True).to(rows.dtype)
        return launch(grad, weight, counts, False).to(rows.dtype), None, both[..., :-1], both[..., -1]
