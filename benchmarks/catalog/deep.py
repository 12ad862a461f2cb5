"""Rewrites and faults inside a deep model, where half precision hides a fault from the model's output."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from benchmarks.catalog import Entry
from benchmarks.catalog.model import attention, causal, fused_attention, rms_norm

DEPTH = 6
DIMS = {"batch": (1, 2), "seq": (1, 12), "hidden": [16, 32]}


class Norm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x: Tensor) -> Any:
        return rms_norm(x, self.weight, 1e-6)


class Attention(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, hidden) for _ in range(4))
        self.attend: Callable[..., Tensor] = attention

    def project(self, x: Tensor) -> Any:
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x: Tensor) -> Any:
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.project(x))
        return self.out(self.attend(q, k, v, causal(x.shape[1])).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(hidden, 2 * hidden, False), nn.Linear(hidden, 2 * hidden, False)
        self.act: nn.Module = nn.SiLU()
        self.down = nn.Linear(2 * hidden, hidden)

    def forward(self, x: Tensor) -> Any:
        return self.down(self.act(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(hidden), Attention(hidden), Norm(hidden), Mlp(hidden)

    def forward(self, x: Tensor) -> Any:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Deep(nn.Module):
    def __init__(self, hidden: int, depth: int = DEPTH) -> None:
        super().__init__()
        self.blocks: Any = nn.Sequential(*(Block(hidden) for _ in range(depth)))
        self.norm = Norm(hidden)

    def forward(self, x: Tensor) -> Any:
        return self.norm(self.blocks(x))


def fuse_attention(block: Any) -> None:
    block.attention.attend = fused_attention


def fuse_projections(block: Any) -> None:
    parts = [block.attention.q, block.attention.k, block.attention.v]

    def project(x: Tensor) -> Any:
        return F.linear(x, torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])).chunk(3, -1)

    block.attention.project = project


def return_the_residual(block: Any) -> None:
    """The second norm adds the residual itself, and returns that sum too."""

    def norm(branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = branch + residual
        return rms_norm(total, block.norm2.weight, 1e-6), total

    def forward(x: Tensor) -> Any:
        normed, x = block.norm2(block.attention(block.norm1(x)), x)
        return x + block.mlp(normed)

    block.norm2.forward, block.forward = norm, forward


def with_weight(layer: nn.Linear, change: Callable[[Tensor], Tensor]) -> None:
    vars(layer)["forward"] = lambda x: F.linear(x, change(layer.weight), layer.bias)


def move_a_scale(block: Any) -> None:
    """As SmoothQuant does: each channel is scaled on its way out of one matrix, and back by the next."""
    scales = 2.0 ** (torch.arange(block.mlp.up.out_features) % 3 - 1)
    with_weight(block.mlp.up, lambda weight: weight * scales[:, None].to(weight))
    with_weight(block.mlp.down, lambda weight: weight / scales.to(weight))


def permute_channels(block: Any) -> None:
    for layer in (block.mlp.gate, block.mlp.up):
        with_weight(layer, lambda weight: weight.roll(3, 0))
    with_weight(block.mlp.down, lambda weight: weight.roll(3, 1))


def add_the_bias_later(block: Any) -> None:
    """As Megatron does, so that it can fuse the bias with the residual sum."""
    down = block.mlp.down
    down.forward = lambda x: F.linear(x, down.weight)

    def forward(x: Tensor) -> Any:
        x = x + block.attention(block.norm1(x))
        return x + (block.mlp(block.norm2(x)) + down.bias)

    block.forward = forward


def drop_the_key_bias(block: Any) -> None:
    """A softmax ignores what is added to all of its scores."""
    key = block.attention.k
    key.forward = lambda x: F.linear(x, key.weight) + 0 * key.bias


def recompute(block: Any) -> None:
    forward = block.forward
    block.forward = lambda x: checkpoint(forward, x, use_reentrant=False)


def scale_output(module: nn.Module, factor: float) -> RemovableHandle:
    return module.register_forward_hook(lambda _, __, output: output * factor)


def scale_gradient(module: nn.Module, factor: float) -> RemovableHandle:
    return module.register_forward_hook(lambda _, __, output: output + (factor - 1) * (output - output.detach()))


def changed(
    name: str, *changes: Callable[[Any], object], fault: Callable[[Any], object] | None = None, **more: Any
) -> Entry:
    """The `changes` are made to every block, and the `fault` to one."""

    def candidate(reference: Deep) -> Deep:
        for block in reference.blocks:
            for change in changes:
                change(block)
        if fault is not None:
            fault(reference.blocks[DEPTH // 2])
        return reference

    return Entry(name, Deep, candidate, dims=DIMS, **more)


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter, laid out as PEFT does it."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_a, self.lora_b = nn.Linear(base.in_features, 4, False), nn.Linear(4, base.out_features, False)

    def forward(self, x: Tensor) -> Any:
        return self.base_layer(x) + self.lora_b(self.lora_a(x)) / 4

    def merged(self, x: Tensor) -> Tensor:
        return F.linear(x, self.base_layer.weight + self.lora_b.weight @ self.lora_a.weight / 4, self.base_layer.bias)


def adapted(hidden: int) -> Deep:
    model = Deep(hidden)
    for block in model.blocks:
        block.attention.v = Adapted(block.attention.v)
    return model


def merged(reference: Deep) -> Deep:
    for block in reference.blocks:
        block.attention.v.forward = block.attention.v.merged
    return reference


REWRITES = [
    changed("deep: fused attention", fuse_attention),
    changed("deep: fused projections", fuse_projections, fuse_attention),
    changed("deep: a norm that returns the residual", return_the_residual),
    changed("deep: a scale moved to the next matrix", move_a_scale),
    changed("deep: permuted channels", permute_channels),
    changed("deep: a bias added later", add_the_bias_later),
    changed("deep: no key bias", drop_the_key_bias),
    changed("deep: recomputed blocks", recompute),
    Entry("deep: merged adapters", adapted, merged, dims=DIMS),
]

HALF: dict[str, Any] = {"dtype": torch.bfloat16, "kinds": ("scaled",), "nameable": False}
FAULTS = [
    changed("deep: one MLP 5% off", fault=lambda block: scale_output(block.mlp, 1.05), **HALF),
    changed("deep: one norm's gradient 5% off", fault=lambda block: scale_gradient(block.norm2, 1.05), **HALF),
    changed("deep: one GELU for SiLU", fault=lambda block: setattr(block.mlp, "act", nn.GELU()), **HALF),
    changed(
        "deep: 5% off beside a moved scale", move_a_scale, fault=lambda block: scale_output(block.mlp.up, 1.05), **HALF
    ),
    changed(
        "deep: 5% off beside fused projections",
        fuse_projections,
        fault=lambda block: scale_output(block.attention.out, 1.05),
        **HALF,
    ),
]
