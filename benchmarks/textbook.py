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
    "log-sigmoid through softplus": Formula(F.logsigmoid, lambda x: -F.softplus(-x)),
    "CELU": Formula(lambda x: F.celu(x, 0.7), lambda x: x.where(x > 0, 0.7 * (x.clamp(max=0) / 0.7).expm1())),
    "softsign": Formula(F.softsign, lambda x: x * (1 + x.abs()).reciprocal()),
    "GELU with a sigmoid for its tanh": Formula(
        lambda x: F.gelu(x, approximate="tanh"),
        in_float32(lambda x: x * (1.5957691216057308 * (x + 0.044715 * x**3)).sigmoid()),
    ),
    "logsumexp past its maximum": Formula(
        lambda x: x.logsumexp(-1),
        in_float32(lambda x: (x - x.amax(-1, True).detach()).exp().sum(-1).log() + x.amax(-1).detach()),
    ),
    "RMS norm by division": Formula(
        lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
        in_float32(lambda x: x / ((x * x).mean(-1, True) + 1e-6).sqrt()),
    ),
    "a mean as a product": Formula(lambda x: x.mean(-1), lambda x: x @ x.new_full(x.shape[-1:], 1 / x.shape[-1])),
    "soft-capping through a sigmoid": Formula(
        lambda x: 30 * (x / 30).tanh(), in_float32(lambda x: 60 * (x / 15).sigmoid() - 30)
    ),
    "a product in two halves": Formula(
        lambda x, y: x @ y.T,
        lambda x, y: sum(a @ b.T for a, b in zip(x.chunk(2, -1), y.chunk(2, -1), strict=True)),
        (torch.float32, torch.bfloat16),  # In float16 a half may overflow.
        (X, X),
    ),
    "linear interpolation": Formula(lambda x, y: x.lerp(y, 0.3), lambda x, y: 0.7 * x + 0.3 * y, inputs=(X, X)),
    "a gated unit": Formula(
        lambda x, y: F.glu(torch.cat([x, y], -1)), lambda x, y: x * (1 + (y / 2).tanh()) / 2, FULL, (X, X)
    ),
    "leaky ReLU as a maximum": Formula(lambda x: F.leaky_relu(x, 0.1), lambda x: x.where(x > 0, x / 10)),
    "tanhshrink": Formula(F.tanhshrink, in_float32(lambda x: x - 2 * (2 * x).sigmoid() + 1)),
    "a running sum as a product": Formula(
        lambda x: x.cumsum(-1), lambda x: x @ x.new_ones(x.shape[-1], x.shape[-1]).triu()
    ),
    "log-softmax less its maximum": Formula(
        lambda x: x.log_softmax(-1),
        in_float32(lambda x: (y := x - x.amax(-1, True).detach()) - y.exp().sum(-1, True).log()),
    ),
    "a variance in two passes": Formula(
        lambda x: x.var(-1, correction=0), in_float32(lambda x: (x - x.mean(-1, True)).square().mean(-1))
    ),
    "a squared error": Formula(F.mse_loss, in_float32(lambda x, y: ((x - y) ** 2).sum() / x.numel()), inputs=(X, X)),
    "Huber's loss": Formula(
        lambda x, y: F.huber_loss(x, y, reduction="none"),
        in_float32(lambda x, y: torch.where((d := (x - y).abs()) < 1, d * d / 2, d - 0.5)),
        inputs=(X, X),
    ),
    "logaddexp": Formula(torch.logaddexp, in_float32(lambda x, y: x + F.softplus(y - x)), inputs=(X, X)),
    "SwiGLU in one kernel": Formula(
        lambda x, y: F.silu(x) * y, in_float32(lambda x, y: x * y * x.sigmoid()), inputs=(X, X)
    ),
    "the normal distribution through erf": Formula(torch.special.ndtr, lambda x: (1 + (x * 0.5**0.5).erf()) / 2),
    "erfc as one less erf": Formula(torch.erfc, lambda x: 1 - x.erf()),
    "hard swish": Formula(F.hardswish, lambda x: x * (x / 6 + 0.5).clamp(0, 1)),
    "quick GELU through tanh": Formula(lambda x: x * (1.702 * x).sigmoid(), lambda x: x / 2 * (1 + (0.851 * x).tanh())),
    "asinh through a logarithm": Formula(
        torch.asinh, in_float32(lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log()), checks=("forward",)
    ),
    "cross-entropy with logits": Formula(
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
        in_float32(lambda x, y: F.softplus(x) - x * y.sigmoid()),
        inputs=(X, X),
    ),
    "a fused multiply-add": Formula(
        lambda x, y: torch.addcmul(x, y, y, value=-0.01), lambda x, y: x - y * (y / 100), inputs=(X, X)
    ),
    "softmin": Formula(lambda x: F.softmin(x, -1), in_float32(lambda x: (-x - (-x).logsumexp(-1, True)).exp())),
    "average pooling": Formula(
        lambda x: F.avg_pool1d(x, 3, 1, 1), lambda x: sum(F.pad(x, (n, 2 - n))[:, 1:-1] for n in range(3)) / 3
    ),
    "a rotation in complex numbers": Formula(
        lambda x, y: x * math.cos(1) - y * math.sin(1),
        in_float32(lambda x, y: (torch.complex(x, y) * complex(math.cos(1), math.sin(1))).real),
        inputs=(X, X),
    ),
}
HELD_OUT = {
    "squared ReLU": Formula(lambda x: F.relu(x).square(), lambda x: x * x.clamp(min=0)),
    "a logit": Formula(
        lambda x: (x.sigmoid() / 2 + 0.25).logit(),
        in_float32(lambda x: ((p := x.sigmoid() / 2 + 0.25) / (1 - p)).log()),
    ),
    "hypot": Formula(
        torch.hypot, in_float32(lambda x, y: torch.stack([x, y]).norm(dim=0)), inputs=(X, X), checks=("forward",)
    ),
    "unit vectors": Formula(
        lambda x: F.normalize(x, dim=-1, eps=1e-3),
        in_float32(lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-3)),
    ),
    "group norm": Formula(lambda x: torch.group_norm(x[:, None], 1)[:, 0], in_float32(layer_norm)),
    "a smooth L1 loss": Formula(
        lambda x, y: F.smooth_l1_loss(x, y, beta=0.5),
        in_float32(lambda x, y: torch.where((d := (x - y).abs()) < 0.5, d * d, d - 0.25).mean()),
        inputs=(X, X),
    ),
    "soft shrinkage": Formula(F.softshrink, lambda x: x - x.clamp(-0.5, 0.5), checks=("forward",)),
    "a divergence": Formula(
        lambda x, y: F.kl_div(x.log_softmax(-1), y.log_softmax(-1), reduction="none", log_target=True),
        in_float32(lambda x, y: y.softmax(-1) * (y - x + x.logsumexp(-1, True) - y.logsumexp(-1, True))),
        inputs=(X, X),
    ),
    "a convolution as shifts": Formula(
        lambda x: F.conv1d(x[:, None], x.new_tensor([[[0.3, -1.1, 0.7]]]), padding=1)[:, 0],
        lambda x: sum(w * F.pad(x, (2 - n, n))[:, 1:-1] for n, w in enumerate(x.new_tensor([0.3, -1.1, 0.7]))),
    ),
    "GeGLU in one kernel": Formula(
        lambda x, y: F.gelu(x) * y, in_float32(lambda x, y: x * y * torch.special.ndtr(x)), inputs=(X, X)
    ),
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
