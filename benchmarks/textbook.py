"""How often a correct formula from a textbook does not pass, over many seeds. Run `python -m benchmarks.textbook`.

The exit code is 1 if more than 0.1% of the items raise a false alarm.
"""

import argparse
import math
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import parity
from parity.common.dtypes import name_of

FULL, HALF = (torch.float32,), (torch.float16, torch.bfloat16)
DIMS: dict[str, Any] = {"rows": (1, 24), "width": (1, 64)}
X, HEADS = parity.normal("rows width"), parity.normal("1 2 rows 16")
MOST_ALARMS = 0.001


class Formula(NamedTuple):
    reference: Callable[..., Any]
    port: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...] = FULL + HALF
    inputs: tuple[Any, ...] = (X,)
    checks: tuple[str, ...] | None = None


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*(tensor.float() for tensor in inputs)).to(inputs[0].dtype)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / 4).softmax(-1) @ v


class Flash(torch.autograd.Function):
    """As fused kernels do, it keeps sums in float32, and rounds whatever goes into a product."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q.float() @ k.float().mT / 4
        weights = (scores - scores.amax(-1, True)).exp()
        output = (weights.to(v.dtype).float() @ v.float() / weights.sum(-1, True)).to(v.dtype)
        ctx.save_for_backward(q, k, v, output, scores.logsumexp(-1, True))
        return output

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, ...]:
        q, k, v, output, normalizer, grad = (tensor.float() for tensor in (*ctx.saved_tensors, incoming))
        weights = (q @ k.mT / 4 - normalizer).exp()
        slopes = weights * (grad @ v.mT - (grad * output).sum(-1, True))
        weights, slopes = (tensor.to(incoming.dtype).float() for tensor in (weights, slopes))
        return tuple(part.to(incoming.dtype) for part in (slopes @ k / 4, slopes.mT @ q / 4, weights.mT @ grad))


def softmax(x: Tensor) -> Tensor:
    weights = (x - x.amax(-1, True)).exp()
    return weights / weights.sum(-1, True)


def top_p(x: Tensor) -> Tensor:
    scores, order = x.sort(dim=-1, descending=True, stable=True)
    beyond = F.pad((scores.softmax(-1).cumsum(-1) > 0.9)[..., :-1], (1, 0))
    return x.masked_fill(beyond.scatter(-1, order, beyond), -math.inf).softmax(-1)


def running_sum_in_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy().cumsum(-1))


def layer_norm(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, True)
    return centred / (centred.square().mean(-1, True) + 1e-5).sqrt()


TUNED = {
    "sdpa": Formula(in_float32(attention), F.scaled_dot_product_attention, HALF, (HEADS,) * 3),
    "flash attention": Formula(attention, Flash.apply, HALF, (HEADS,) * 3),
    "softmax over two scores": Formula(softmax, lambda x: x.softmax(-1), FULL, (parity.normal("rows 2"),)),
    "ELU": Formula(F.elu, lambda x: x.where(x > 0, x.clamp(max=0).exp() - 1)),
    "tanh through a sigmoid": Formula(torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1),
    "top-p": Formula(top_p, in_float32(top_p), HALF, (parity.normal("rows 64"),), ("forward",)),
    "a sum in NumPy": Formula(
        running_sum_in_numpy, lambda x: x.double().cumsum(-1).float(), FULL, (parity.normal("rows 3000"),), ("forward",)
    ),
}
HELD_OUT = {
    "sigmoid through tanh": Formula(torch.sigmoid, lambda x: (1 + (x / 2).tanh()) / 2),
    "SiLU through tanh": Formula(F.silu, in_float32(lambda x: x / 2 * (1 + (x / 2).tanh()))),
    "GELU through erf": Formula(F.gelu, lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf())),
    "softplus without log1p": Formula(
        F.softplus, in_float32(lambda x: (x + x.abs()) / 2 + (1 + (-x.abs()).exp()).log())
    ),
    "SELU": Formula(
        F.selu, lambda x: 1.0507009873554805 * x.where(x > 0, 1.6732632423543772 * (x.clamp(max=0).exp() - 1))
    ),
    "Mish": Formula(F.mish, lambda x: x * F.softplus(x).tanh()),
    "softmax through its logarithm": Formula(lambda x: x.softmax(-1), in_float32(lambda x: x.log_softmax(-1).exp())),
    "layer norm in two passes": Formula(lambda x: F.layer_norm(x, x.shape[-1:]), in_float32(layer_norm)),
    "a rounded constant": Formula(lambda x: x * 576**-0.25, lambda x: x * torch.tensor(576**-0.25, dtype=x.dtype)),
    "flash attention against float32": Formula(in_float32(attention), Flash.apply, HALF, (HEADS,) * 3),
}
"""These were written after the margins had been set. No margin may be tuned on them."""


def check(name: str, dtype: torch.dtype, seed: int) -> parity.Result:
    formula = (TUNED | HELD_OUT)[name]
    return parity.check(*formula[:2], formula.inputs, dims=DIMS, dtype=dtype, checks=formula.checks, seed=seed)


def _alarm(name: str, dtype: torch.dtype, seed: int) -> str | None:
    result = check(name, dtype, seed)
    return None if result.passed else f"{name}, {name_of(dtype)}, seed {seed}: {result.describe()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--held-out", action="store_true", help="run the formulas that no margin was tuned on")
    options = parser.parse_args()
    formulas = HELD_OUT if options.held_out else TUNED
    items = [
        (name, dtype, seed) for name in formulas for dtype in formulas[name].dtypes for seed in range(options.seeds)
    ]
    with ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        alarms = list(filter(None, pool.map(_alarm, *zip(*items, strict=True))))
    print(*alarms, f"{len(alarms)} of {len(items)} items did not pass (target: at most {MOST_ALARMS:.1%})", sep="\n\n")
    return int(len(alarms) > MOST_ALARMS * len(items))


if __name__ == "__main__":
    sys.exit(main())
