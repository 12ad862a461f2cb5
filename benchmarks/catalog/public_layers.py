"""Faults of losses, layers, converters and optimizers, rebuilt from public reports by the rules of `public`."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from benchmarks.catalog.public import BF16, FP16, INFERENCE, TOKENS, Comparison, loaded, on, reported

VOCAB = 1000
IDS = parity.token_ids("batch seq", VOCAB)
IMAGES: dict[str, Any] = {"batch": (1, 4), "height": (4, 32), "width": (4, 32)}


def gradient(module: nn.Module, weight: str, loss: Tensor) -> Tensor:
    return torch.autograd.grad(loss, module.get_parameter(weight))[0]


class TokenLosses(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(128, VOCAB, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Any:
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten(), reduction="none")


@reported("linkedin/Liger-Kernel", "https://github.com/linkedin/Liger-Kernel/pull/1298")
def fused_linear_loss(faulty: bool) -> Comparison:
    """The first token's incoming gradient stands for all of them. It takes tokens that are weighted unequally."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight, labels)
            logits = F.linear(x, weight).float()
            return logits.logsumexp(-1) - logits.gather(-1, labels[:, None])[:, 0]

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
            x, weight, labels = ctx.saved_tensors
            slopes = F.linear(x, weight).float().softmax(-1) - F.one_hot(labels, VOCAB)
            slopes = (slopes * (grad[0] if faulty else grad[:, None])).to(x.dtype)
            return slopes @ weight, slopes.T @ x, None

    class Port(TokenLosses):
        def forward(self, x: Tensor, labels: Tensor) -> Any:
            return Kernel.apply(x.flatten(0, 1), self.head.weight, labels.flatten())  # type: ignore[no-untyped-call]

    reference = TokenLosses()
    port = loaded(Port(), reference)

    def weighted(side: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
        return gradient(side, "head.weight", side(x, labels) @ torch.tensor([0.5, 1.0, 0.0]))

    inputs = torch.randn(1, 3, 128), torch.tensor([[4, 9, 2]])
    witness = on(partial(weighted, reference), partial(weighted, port), *inputs)
    return Comparison(reference, port, (TOKENS, IDS), BF16, witness)


@reported("unslothai/unsloth", "https://github.com/unslothai/unsloth/pull/10616")
def capped_loss(faulty: bool) -> Comparison:
    """The cap lifts the lanes past the vocabulary from minus infinity to its floor. It takes logits near that floor."""

    def reference(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(30 * (logits.flatten(0, 1).float() / 30).tanh(), labels.flatten())

    def port(logits: Tensor, labels: Tensor) -> Tensor:
        lanes = 30 * (F.pad(logits.float(), (0, 1024 - VOCAB), value=-math.inf) / 30).tanh()
        lanes = lanes if faulty else lanes.masked_fill(torch.arange(1024) >= VOCAB, -math.inf)
        return (lanes.logsumexp(-1, keepdim=True) - lanes.gather(-1, labels[..., None])).mean()

    witness = on(reference, port, torch.randn(1, 2, VOCAB) - 100, torch.tensor([[4, 9]]))
    return Comparison(reference, port, (parity.normal(f"batch seq {VOCAB}"), IDS), BF16, witness)


class BatchedAdamW(torch.optim.Optimizer):
    """AdamW as a kernel over many tensors computes it. The faulty one advances only the last tensor's count."""

    def __init__(self, weights: Iterable[Tensor], faulty: bool) -> None:
        super().__init__(weights, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01})
        self.faulty = faulty

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            active = [weight for weight in group["params"] if weight.grad is not None]
            for weight in active:
                if not self.state[weight]:
                    self.state[weight].update(step=0, exp_avg=weight * 0, exp_avg_sq=weight * 0)
            for weight in active[-1:] if self.faulty else active:
                self.state[weight]["step"] += 1
            first, second = group["betas"]
            for weight in active:
                state, count = self.state[weight], self.state[active[-1] if self.faulty else weight]["step"]
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**count)
                square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second) / (1 - second**count)
                weight -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight)


@reported("deepspeedai/DeepSpeed", "https://github.com/deepspeedai/DeepSpeed/pull/8471")
def fused_optimizer(faulty: bool) -> Comparison:
    """One tensor's count of steps corrects the bias of all. It takes a step in which some weight has no gradient."""
    reference = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
    port = copy.deepcopy(reference)
    optimizers: dict[Any, Any] = {
        "reference": lambda model: torch.optim.AdamW(model.parameters()),
        "candidate": lambda model: BatchedAdamW(model.parameters(), faulty),
    }

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
        loss = F.mse_loss(model(x), y)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def moved(model: nn.Module, role: str, x: Tensor, y: Tensor) -> Tensor:
        optimizer, before = optimizers[role](model), model.get_parameter("0.weight").detach().clone()
        for trains_the_bias in (True, True, False):
            model.get_parameter("2.bias").requires_grad_(trains_the_bias)
            step(model, optimizer, x, y)
        return model.get_parameter("0.weight") - before

    witness = on(partial(moved, reference, "reference"), partial(moved, port, "candidate"), *torch.randn(2, 8, 128))
    options = {"training": parity.Training(optimizers, step)}
    return Comparison(reference, port, (TOKENS, TOKENS), torch.float32, witness, options)


class GroupedExperts(nn.Module):
    """Each token takes four of sixteen experts, out of its best two groups. The others get the score `excluded`."""

    correction: Tensor

    def __init__(self, excluded: float = -math.inf) -> None:
        super().__init__()
        self.excluded, self.router = excluded, nn.Linear(128, 16, bias=False)
        self.experts = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(16))
        self.register_buffer("correction", torch.zeros(16))

    def forward(self, x: Tensor) -> Tensor:
        scores = F.linear(x.float(), self.router.weight.float()).sigmoid()
        groups = (scores + self.correction).unflatten(-1, (4, 4))
        merits = groups.topk(2).values.sum(-1)
        dropped = torch.ones_like(merits, dtype=torch.bool).scatter(-1, merits.topk(2).indices, False)
        chosen = groups.masked_fill(dropped[..., None], self.excluded).flatten(-2).topk(4).indices
        shares = torch.zeros_like(scores).scatter(-1, chosen, F.normalize(scores.gather(-1, chosen), 1, -1))
        return (torch.stack([expert(x) for expert in self.experts], -2) * shares[..., None]).sum(-2).to(x.dtype)


@reported("sgl-project/sglang", "https://github.com/sgl-project/sglang/pull/3705")
def grouped_experts(faulty: bool) -> Comparison:
    """Experts in dropped groups score zero, and can still win. It takes a correction that makes scores negative."""
    reference = GroupedExperts()
    port = loaded(GroupedExperts(0.0 if faulty else -math.inf), reference)

    def witness() -> tuple[Tensor, Tensor]:
        for side in (reference, port):
            side.correction.fill_(-0.7)
        return on(reference, port, torch.randn(1, 8, 128))()

    return Comparison(reference, port, (TOKENS,), BF16, witness, INFERENCE)


class TiledLinear(nn.Module):
    """A linear layer whose weight is kept in float8, with one scale for each tile of 32 by 32."""

    def __init__(self, layer: nn.Linear, least: float) -> None:
        super().__init__()
        tiles = layer.weight.detach().float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
        self.scales = tiles.abs().amax((1, 3), keepdim=True).clamp_min(least) / 448
        self.codes = (tiles / self.scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    def restored(self) -> Any:
        return (self.codes.view(torch.float8_e4m3fn).float() * self.scales).flatten(2).flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.restored().to(x.dtype))


@reported("THUDM/slime", "https://github.com/THUDM/slime/pull/2256")
def quantized_linear(faulty: bool) -> Comparison:
    """A tile's scale has no lower bound, so the converter divides zero by zero. It takes a tile of zero weights."""
    reference, least = nn.Linear(128, 256, bias=False), 0.0 if faulty else 1e-12

    def witness() -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            reference.weight.sign_()[-32:] = 0
        return on(reference, TiledLinear(reference, least), torch.randn(2, 128))()

    noise = parity.Noise(weights="float8_e4m3fn")
    options = {**INFERENCE, "noise": noise, "dequantize": lambda port: {"weight": port.restored()}}
    return Comparison(reference, TiledLinear(reference, least), (TOKENS,), BF16, witness, options)


class StabilizedAdapter(nn.Module):
    """A linear layer with a rank-stabilized adapter, whose second matrix starts at zero as it does in PEFT."""

    rank, alpha = 16, 32

    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(128, 128)
        self.down, self.up = nn.Linear(128, self.rank, bias=False), nn.Linear(self.rank, 128, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x)) * (self.alpha / math.sqrt(self.rank))


@reported("vllm-project/vllm", "https://github.com/vllm-project/vllm/pull/6909")
def served_adapter(faulty: bool) -> Comparison:
    """The adapter is divided by its rank, and not by the root of that. It takes an adapter that has been trained."""

    class Port(StabilizedAdapter):
        def forward(self, x: Tensor) -> Any:
            scale = self.alpha / (self.rank if faulty else math.sqrt(self.rank))
            return self.base(x) + F.linear(self.down(x), self.up.weight * scale)

    reference = StabilizedAdapter()
    port = loaded(Port(), reference)

    def witness() -> tuple[Tensor, Tensor]:
        nn.init.normal_(reference.up.weight, std=0.02)
        return on(reference, loaded(port, reference), torch.randn(2, 128))()

    return Comparison(reference, port, (TOKENS,), BF16, witness, INFERENCE)


@reported("pytorch/pytorch", "https://github.com/pytorch/pytorch/issues/28716")
def embedding_table(faulty: bool) -> Comparison:
    """The kernel for many tokens gives the padding row a gradient. It takes more than 768 tokens in one call."""

    class Port(nn.Embedding):
        def forward(self, ids: Tensor) -> Tensor:
            rows = self.weight[ids]
            if faulty and ids.numel() > 768:
                return rows
            return rows.where((ids != 0)[..., None], rows.detach())

    reference = nn.Embedding(VOCAB, 128, padding_idx=0)
    port = loaded(Port(VOCAB, 128, padding_idx=0), reference)

    def summed(side: nn.Module, ids: Tensor) -> Tensor:
        return gradient(side, "weight", side(ids).sum())

    witness = on(partial(summed, reference), partial(summed, port), torch.arange(800).view(2, 400) % 10)
    return Comparison(reference, port, (IDS,), torch.float32, witness)


@reported("apple/coremltools", "https://github.com/apple/coremltools/pull/2844")
def average_pool(faulty: bool) -> Comparison:
    """A window that hangs over the edge is divided by its full size. It takes a side that the stride leaves over."""
    reference = nn.AvgPool2d(2, ceil_mode=True)

    def sums(x: Tensor) -> Any:
        padded = F.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2))
        return padded.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2)).sum((-3, -1))

    def port(x: Tensor) -> Any:
        return (sums(x.float()) / (4 if faulty else sums(torch.ones(x.shape[-2:])))).to(x.dtype)

    args, witness = (parity.normal("batch 16 height width"),), on(reference, port, torch.randn(1, 16, 5, 5))
    return Comparison(reference, port, args, FP16, witness, INFERENCE, IMAGES)


class GatedMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(128, 256, bias=False), nn.Linear(128, 256, bias=False)
        self.down = nn.Linear(256, 128, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(F.gelu(self.gate(x), approximate="tanh") * self.up(x))


@reported("intel/llm-scaler", "https://github.com/intel/llm-scaler/pull/484")
def gated_mlp(faulty: bool) -> Comparison:
    """The tanh inside GELU is a ratio of exponentials that overflow. It takes a gate above about 11."""

    class Port(GatedMlp):
        def forward(self, x: Tensor) -> Any:
            gate = self.gate(x).float()
            exponent = 2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
            power = (exponent if faulty else exponent.clamp(-30, 30)).exp()
            return self.down((gate / 2 * (1 + (power - 1) / (power + 1)) * self.up(x)).to(x.dtype))

    reference = GatedMlp()
    port = loaded(Port(), reference)
    return Comparison(reference, port, (TOKENS,), FP16, on(reference, port, 20 * torch.randn(2, 128)), INFERENCE)


@reported("apple/coremltools", "https://github.com/apple/coremltools/pull/2822")
def rms_norm(faulty: bool) -> Comparison:
    """Each row is divided by its peak, but epsilon is not. It takes a row with a tall spike, or a row of zeros."""

    class Port(nn.RMSNorm):
        def forward(self, x: Tensor) -> Tensor:
            peak = x.abs().amax(-1, keepdim=True)
            peak = peak if faulty else peak.clamp_min(1)
            scaled, eps = x / peak, 1e-5 if faulty else 1e-5 / peak / peak
            return scaled / (scaled.square().mean(-1, keepdim=True) + eps).sqrt() * self.weight

    reference, spiky = nn.RMSNorm(1024, eps=1e-5), torch.randn(2, 1024)
    port = loaded(Port(1024, eps=1e-5), reference)
    spiky[:, 7] = 2000
    return Comparison(reference, port, (parity.normal("batch seq 1024"),), FP16, on(reference, port, spiky), INFERENCE)


class Pyramid(nn.Module):
    """Two levels of a feature pyramid. The coarse level has a head of its own, and is also added to the fine one."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(8, 16, 1), nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.head = nn.Conv2d(16, 16, 3, padding=1)

    def branch(self, coarse: Tensor) -> Any:
        return F.interpolate(coarse, scale_factor=2), coarse

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        enlarged, coarse = self.branch(self.coarse(x))
        return self.fine(x) + enlarged[..., : x.shape[2], : x.shape[3]], self.head(coarse)


@reported("huggingface/candle", "https://github.com/huggingface/candle/pull/3507")
def feature_pyramid(faulty: bool) -> Comparison:
    """Upsampling overwrites the gradient that its input has gathered so far. It takes an input with a second use."""

    class Branch(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
            return x.repeat_interleave(2, 2).repeat_interleave(2, 3), x.clone()

        @staticmethod
        def backward(ctx: Any, enlarged: Tensor, gathered: Tensor) -> Any:
            own = F.avg_pool2d(enlarged, 2, divisor_override=1)
            return own if faulty else gathered + own

    class Port(Pyramid):
        def branch(self, coarse: Tensor) -> Any:
            return Branch.apply(coarse)  # type: ignore[no-untyped-call]

    reference = Pyramid()
    port = loaded(Port(), reference)

    def summed(side: nn.Module, x: Tensor) -> Tensor:
        fine, coarse = side(x)
        return gradient(side, "coarse.weight", fine.sum() + coarse.sum())

    args = (parity.normal("batch 8 height width"),)
    witness = on(partial(summed, reference), partial(summed, port), torch.randn(1, 8, 4, 4))
    return Comparison(reference, port, args, torch.float32, witness, dims=IMAGES)


class Patches(nn.Module):
    """Embeds a grid of patches, and adds a learned table of 16 by 16 positions that is resized to that grid."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(48, 64), nn.Embedding(256, 64)

    def resize(self, table: Tensor, height: int, width: int) -> Any:
        return F.interpolate(table, (height, width), mode="bilinear", antialias=True)

    def forward(self, x: Tensor) -> Any:
        table = self.positions.weight.float().T.reshape(1, 64, 16, 16)
        return self.embed(x) + self.resize(table, x.shape[1], x.shape[2]).permute(0, 2, 3, 1).to(x.dtype)


@reported("Blaizzy/mlx-vlm", "https://github.com/Blaizzy/mlx-vlm/pull/2266")
def patch_embedding(faulty: bool) -> Comparison:
    """The table is resized by a cubic filter, and not by an antialiased linear one. It takes a grid of another size."""

    def triangles(size: int) -> Tensor:
        centres = (torch.arange(size)[:, None] + 0.5) * (16 / size)
        return F.normalize((1 - (torch.arange(16) + 0.5 - centres).abs() / max(16 / size, 1)).relu(), 1)

    class Port(Patches):
        def resize(self, table: Tensor, height: int, width: int) -> Any:
            if faulty:
                return F.interpolate(table, (height, width), mode="bicubic")
            return triangles(height) @ table @ triangles(width).T

    reference = Patches()
    port = loaded(Port(), reference)
    args, witness = (parity.normal("batch height width 48"),), on(reference, port, torch.randn(1, 10, 24, 48))
    return Comparison(reference, port, args, BF16, witness, INFERENCE, IMAGES)


FAULTS = [
    fused_linear_loss,
    capped_loss,
    fused_optimizer,
    grouped_experts,
    quantized_linear,
    served_adapter,
    embedding_table,
    average_pool,
    gated_mlp,
    rms_norm,
    feature_pyramid,
    patch_embedding,
]
