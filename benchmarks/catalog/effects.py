"""Faults that only show in what a call leaves behind, on a later call, or on hard inputs, each with a harmless twin."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import parity
from benchmarks.catalog import Entry, functions
from benchmarks.catalog.rewrites import LOGITS, VOCAB, chunked_loss

ROWS = parity.normal("seq hidden")


def linear(hidden: int) -> nn.Linear:
    return nn.Linear(hidden, hidden)


def around(name: str, call: Callable[[Any, Tensor], Any], **more: Any) -> Entry:
    """A linear layer, which the candidate calls in its own way."""
    return Entry(name, linear, lambda reference: partial(call, reference), **more)


def clears_its_input(layer: nn.Linear, x: Tensor) -> Any:
    y = layer(x.clone())
    x.data.zero_()
    return y


def decays_its_weight(layer: nn.Linear, x: Tensor) -> Tensor:
    y = F.linear(x, layer.weight.clone(), layer.bias)
    layer.weight.data.mul_(0.99)
    return y


def forgets_its_gradient(layer: nn.Linear, x: Tensor) -> Any:
    layer.weight.grad = None
    return layer(x)


def without_bias_in_inference(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias if torch.is_grad_enabled() else None)


def in_place_in_inference(layer: nn.Linear, x: Tensor) -> Any:
    return layer(x) if torch.is_grad_enabled() else (x @ layer.weight.T).add_(layer.bias)


def by_pointer(tensor: Tensor) -> Tensor:
    """What a kernel reads if it takes a tensor's address and ignores its strides."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())[tensor.storage_offset() :]
    return F.pad(memory, (0, tensor.numel()))[: tensor.numel()].view(tensor.shape)


def from_the_start(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, tensor.stride(), 0)


def only_contiguous(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ValueError("This kernel takes only contiguous tensors.")
    return tensor


class Tripled(torch.autograd.Function):
    """A kernel that reads its input and its incoming gradient through the given functions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, read_input: Any, read_gradient: Any) -> Any:
        ctx.read = read_gradient
        return 3 * read_input(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return 3 * ctx.read(grad), None, None


def kernel(name: str, read_input: Any = torch.clone, read_gradient: Any = torch.clone, **more: Any) -> Entry:
    apply: Any = Tripled.apply
    return functions(name, lambda x: x * 3, lambda x: apply(x, read_input, read_gradient), **more)


class Squashed(torch.autograd.Function):
    """A tanh that keeps its result for the backward pass in `workspace`, and may then use the result as scratch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, workspace: dict[str, Tensor], reuses_output: bool) -> Any:
        y = x.tanh()
        ctx.workspace, workspace["y"] = workspace, y.data if reuses_output else y.clone()
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        y = ctx.workspace["y"]
        return y.copy_(grad * (1 - y.float().square())).clone(), None, None


def squashed(shares_workspace: bool = False, reuses_output: bool = False) -> Callable[[Tensor], Any]:
    apply: Any = Squashed.apply
    shared: dict[str, Tensor] = {}
    return lambda x: apply(x, shared if shares_workspace else {}, reuses_output)


class Positions(nn.Module):
    """Adds a table of positions, which is rebuilt whenever `is_stale(table, length)` says so."""

    table: Tensor | None = None

    def __init__(self, is_stale: Callable[[Tensor, int], bool] = lambda *_: True) -> None:
        super().__init__()
        self.is_stale = is_stale

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        if self.table is None or self.is_stale(self.table, length):
            self.table = torch.arange(1, length + 1) / length
        return x * self.table[torch.arange(length) % len(self.table), None].to(x.dtype)


class Workspace(nn.Module):
    """Sums its input into a buffer of its own, which it may forget to clear or hand out to its caller."""

    total: Tensor | None = None

    def __init__(self, clears: bool = True, copies: bool = True) -> None:
        super().__init__()
        self.clears, self.copies = clears, copies

    def forward(self, x: Tensor) -> Tensor:
        self.total = x.new_zeros(x.shape[-1]) if self.total is None else self.total
        if self.clears:
            self.total.zero_()
        self.total += x.detach().sum((0, 1))
        return self.total.clone() if self.copies else self.total


def workspace(name: str, **flaws: bool) -> Entry:
    return Entry(name, lambda hidden: lambda x: x.detach().sum((0, 1)), lambda hidden: Workspace(**flaws))


def normalized(hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(hidden, 6), nn.BatchNorm1d(6), nn.Tanh())


def batch_norm_by_hand(reference: Any, unbiased: bool) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Any:
        y, norm = reference[0](x).float(), reference[1]
        mean, variance = y.mean(0), y.var(0, correction=0)
        norm.running_mean = norm.running_mean.float().lerp(mean.detach(), 0.1).to(x.dtype)
        norm.running_var = norm.running_var.float().lerp(y.detach().var(0, correction=unbiased), 0.1).to(x.dtype)
        norm.num_batches_tracked += 1
        return ((y - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype).tanh()

    return run


def training(name: str, candidate: Callable[..., Any]) -> Entry:
    return Entry(name, normalized, candidate, ROWS, {"seq": (4, 33)}, {"train": True})


def online_softmax(x: Tensor, guarded: bool, start: float = -torch.inf) -> Tensor:
    """A first block of minus infinity leaves a running maximum that cannot be subtracted."""
    wide = x.float()
    peak, total = torch.full_like(wide[..., :1], start), torch.zeros_like(wide[..., :1])
    for block in wide.split(4, -1):
        higher = torch.maximum(peak, block.detach().amax(-1, keepdim=True))
        shift = higher.nan_to_num(neginf=0.0) if guarded else higher
        total, peak = total * (peak - shift).exp() + (block - shift).exp().sum(-1, keepdim=True), higher
    return ((wide - peak).exp() / total).to(x.dtype)


def renormalized_top_two(scores: Tensor) -> Tensor:
    top = scores.float().softmax(-1).topk(2).values
    return (top / top.sum(-1, keepdim=True)).to(scores.dtype)


def gelu_by_sigmoid(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (1.5957691216057308 * (wide + 0.044715 * wide**3)).sigmoid()).to(x.dtype)


def unit_rows(x: Tensor, eps: float) -> Tensor:
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def without_small_rows(x: Tensor) -> Tensor:
    return 3 * x * (x.abs().amax(-1, keepdim=True) > 1e-4 * x.abs().max())


def to_every_maximum(x: Tensor) -> Tensor:
    peak = x.detach().amax(-1, keepdim=True)
    return peak[..., 0] + ((x - x.detach()) * (x == peak)).sum(-1)


def steep_at_zero(x: Tensor) -> Tensor:
    return x.relu() + 2 * (x - x.detach()) * (x == 0)


def rounded_sort(x: Tensor, order: Callable[[Tensor], Tensor]) -> Tensor:
    return order(x.detach().clamp(-3, 3).round())


def weighted_loss(x: Tensor, weight: Tensor, by_hand: bool = False) -> Tensor:
    labels = torch.arange(len(x)) % x.shape[1]
    if not by_hand:
        return F.cross_entropy(x, labels, weight)
    shares = weight.detach()[labels].float()
    return (-(x.float().log_softmax(-1)[torch.arange(len(x)), labels] * shares).sum() / shares.sum()).to(x.dtype)


SOFTMAX, STABLE = partial(torch.softmax, dim=-1), partial(rounded_sort, order=partial(torch.argsort, stable=True))

REWRITES = [
    around("input overwritten by design", clears_its_input, options={"overwrites": ["input"]}),
    around("scratch copy overwritten", lambda layer, x: clears_its_input(layer, x.clone())),
    around("in-place bias in inference", in_place_in_inference),
    functions("a view for a view", lambda x: x[:, :1], lambda x: x.narrow(1, 0, 1)),
    functions("a copy for a view", lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1).clone()),
    kernel("kernel that copies strided tensors", *[lambda t: by_pointer(t.contiguous())] * 2),
    kernel("kernel that refuses strided tensors", only_contiguous, only_contiguous),
    Entry("table rebuilt for each length", Positions, lambda: Positions(lambda table, length: len(table) != length)),
    workspace("workspace cleared for each call"),
    training("batch norm by hand", partial(batch_norm_by_hand, unbiased=True)),
    functions("online softmax", SOFTMAX, partial(online_softmax, guarded=True)),
    functions("sigmoid by tanh", torch.sigmoid, lambda x: ((1 + (x.float() / 2).tanh()) / 2).to(x.dtype)),
    functions("GELU by a sigmoid", partial(F.gelu, approximate="tanh"), gelu_by_sigmoid),
    functions("ELU by expm1", F.elu, lambda x: x.relu() + x.float().clamp(max=0).expm1().to(x.dtype)),
    functions("softmax after the top-k", renormalized_top_two, lambda x: x.float().topk(2).values.softmax(-1).to(x)),
    Entry("a workspace for each call", lambda: torch.tanh, squashed),
    functions("ReLU as a clamp", torch.relu, lambda x: x.clamp(min=0)),
    functions("ReLU as a maximum", lambda x: x.relu().relu(), lambda x: torch.maximum(x, torch.zeros_like(x))),
    functions("leaky ReLU by a mask", lambda x: x.where(x >= 0, x / 8), lambda x: F.leaky_relu(x, 1 / 8)),
    functions("gradient shared by tied maxima", lambda x: x.max(-1).values, lambda x: x.amax(-1)),
    functions("pooling as a maximum", lambda x: F.max_pool1d(x, 4), lambda x: x.unflatten(-1, (-1, 4)).amax(-1)),
    functions(
        "stable sort, reversed twice",
        STABLE,
        partial(rounded_sort, order=lambda x: (-x).argsort(descending=True, stable=True)),
    ),
    functions(
        "class weights with no gradient",
        weighted_loss,
        partial(weighted_loss, by_hand=True),
        inputs=(ROWS, parity.uniform("hidden", 0.5, 2)),
    ),
]

FAULTS = [
    around("input overwritten", clears_its_input, source="linkedin/Liger-Kernel #272"),
    around("weight changed by the call", decays_its_weight),
    around("gradient replaced, not added", forgets_its_gradient, kinds=("scaled",), source="ServiceNow/Fast-LLM #551"),
    around("bias lost in inference", without_bias_in_inference, kinds=("offset",)),
    functions("a view for a copy", torch.clone, lambda x: x.view_as(x)),
    kernel("incoming gradient overwritten", read_gradient=lambda grad: grad.mul_(2) / 2),
    kernel("input's strides ignored", read_input=by_pointer, kinds=("permuted", "confined"), nameable=False),
    kernel("input's offset ignored", read_input=from_the_start, kinds=("confined", "zeros"), nameable=False),
    kernel(
        "gradient's strides ignored",
        read_gradient=by_pointer,
        kinds=("permuted", "confined"),
        nameable=False,
        source="pytorch/pytorch #194719",
    ),
    Entry(
        "table never rebuilt",
        Positions,
        lambda: Positions(lambda *_: False),
        kinds=("scaled", "confined"),
        nameable=False,
        source="huggingface/transformers #25306",
    ),
    Entry(
        "table rebuilt only for longer inputs",
        Positions,
        lambda: Positions(lambda table, length: len(table) < length),
        kinds=("scaled",),
        nameable=False,
    ),
    workspace("dirty workspace", clears=False),
    workspace("workspace handed out", copies=False),
    Entry(
        "saved tensors in a shared workspace",
        lambda: torch.tanh,
        lambda: squashed(shares_workspace=True),
        kinds=("confined",),
        nameable=False,
    ),
    Entry("output overwritten going backward", lambda: torch.tanh, lambda: squashed(reuses_output=True)),
    functions(
        "running maximum that starts at zero",
        SOFTMAX,
        partial(online_softmax, guarded=True, start=0.0),
        kinds=("nonfinite",),
    ),
    training("statistics updated twice", lambda reference: partial(checkpoint, reference, use_reentrant=False)),
    training("biased running variance", partial(batch_norm_by_hand, unbiased=False)),
    functions(
        "softmax without its maximum", SOFTMAX, lambda x: x.exp() / x.exp().sum(-1, keepdim=True), kinds=("nonfinite",)
    ),
    functions(
        "online softmax on a masked block", SOFTMAX, partial(online_softmax, guarded=False), kinds=("nonfinite",)
    ),
    functions(
        "chunked loss on a masked chunk",
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        partial(chunked_loss, least=-torch.inf),
        inputs=LOGITS,
        dims=VOCAB,
        kinds=("nonfinite",),
    ),
    functions(
        "no epsilon for rows of zeros",
        partial(unit_rows, eps=1e-12),
        lambda x: unit_rows(x, 0.0).where(x.any(-1, True), torch.nan),
        kinds=("nonfinite",),
    ),
    functions(
        "small rows flushed to zero",
        lambda x: x * 3,
        without_small_rows,
        options={"checks": ["forward"]},
        dtype=torch.bfloat16,
        kinds=("confined",),
        nameable=False,
    ),
    functions(
        "whole gradient to every tied maximum",
        lambda x: x.amax(-1),
        to_every_maximum,
        kinds=("confined",),
        nameable=False,
    ),
    functions("gradient of 2 at a kink", torch.relu, steep_at_zero, kinds=("confined",), nameable=False),
    functions(
        "stable sort that is not",
        STABLE,
        partial(rounded_sort, order=lambda x: x.shape[-1] - 1 - x.flip(-1).argsort(stable=True)),
    ),
]
