"""Candidates that compute the same function as their reference in another way. Failing one is a false alarm."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import parity
from benchmarks.catalog import Entry, X, functions
from benchmarks.catalog.model import Decoder, Experts, Recipe, attention, causal, decoders, fused_attention


def split_linear(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int = 4) -> Tensor:
    """Partial products, each rounded and then added, as in a row-parallel layer."""
    partials = [F.linear(a, w) for a, w in zip(x.chunk(parts, -1), weight.chunk(parts, -1), strict=True)]
    total = sum(partials[1:], partials[0])
    return total if bias is None else total + bias


def tiled_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    """Online softmax over tiles of keys, with float32 statistics and half-precision probabilities."""
    peak = torch.full((*q.shape[:-1], 1), -1e30)
    total, out = torch.zeros_like(peak), torch.zeros(q.shape)
    for start in range(0, k.shape[-2], 8):
        tile = slice(start, start + 8)
        scores = (q.float() @ k[..., tile, :].float().mT / math.sqrt(q.shape[-1])).masked_fill(
            ~allowed[..., tile], -1e30
        )
        higher = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, decay, peak = (scores - higher).exp(), (peak - higher).exp(), higher
        total = total * decay + weights.sum(-1, keepdim=True)
        out = out * decay + weights.to(v.dtype).float() @ v[..., tile, :].float()
    return (out / total).to(q.dtype)


def one_token_at_a_time(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    steps = [(q[..., i : i + 1, :], k[..., : i + 1, :], v[..., : i + 1, :]) for i in range(q.shape[-2])]
    return torch.cat([F.scaled_dot_product_attention(*step) for step in steps], -2)


def rotate_as_complex(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.float()[:, None] * frequencies
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def gelu_formula(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def layer_norm_by_hand(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    wide = centred.float()
    return weight * (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, eps=eps)


def running_sum(x: Tensor) -> Tensor:
    total = torch.zeros(x.shape[:-1])
    for column in x.float().unbind(-1):
        total = total + column
    return total.to(x.dtype)


def chunked_loss(logits: Tensor, labels: Tensor, least: float = -1e30) -> Tensor:
    """Without a finite `least`, a chunk that is all minus infinity gets a gradient of NaN."""
    sums = torch.stack([part.float().clamp(min=least).logsumexp(-1) for part in logits.chunk(3, -1)]).logsumexp(0)
    return (sums - logits.gather(-1, labels[..., None])[..., 0].float()).mean().to(logits.dtype)


def in_float32(reference: nn.Module) -> Callable[[Tensor], Tensor]:
    """What a fusing compiler does: intermediates stay in float32, and only the result is rounded."""

    def run(x: Tensor) -> Any:
        wide = {name: parameter.float() for name, parameter in reference.named_parameters()}
        return torch.func.functional_call(reference, wide, (x.float(),)).to(x.dtype)

    return run


def mlp(hidden: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(hidden, 2 * hidden), activation, nn.Linear(2 * hidden, hidden))


def with_split_sums(reference: nn.Sequential) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        for layer in reference:
            x = split_linear(x, layer.weight, layer.bias) if isinstance(layer, nn.Linear) else layer(x)
        return x

    return run


class Lora(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.base, self.down, self.up = (
            nn.Linear(hidden, hidden),
            nn.Linear(hidden, 4, False),
            nn.Linear(4, hidden, False),
        )

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))

    def merged(self, x: Tensor) -> Tensor:
        return F.linear(x, self.base.weight + self.up.weight @ self.down.weight, self.base.bias)


def folded_batch_norm(reference: Any) -> Callable[[Tensor], Tensor]:
    convolution, norm = reference

    def run(x: Tensor) -> Tensor:
        gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        return F.conv1d(
            x,
            convolution.weight * gain[:, None, None],
            (convolution.bias - norm.running_mean) * gain + norm.bias,
            padding=1,
        )

    return run


def unrolled_lstm(reference: Any) -> Callable[[Tensor], Any]:
    def run(x: Tensor) -> Any:
        state = cell = x.new_zeros(len(x), reference.hidden_size)
        states = []
        for step in x.unbind(1):
            gates = F.linear(step, reference.weight_ih_l0, reference.bias_ih_l0)
            enter, forget, new, leave = (gates + F.linear(state, reference.weight_hh_l0, reference.bias_hh_l0)).chunk(
                4, -1
            )
            cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
            state = leave.sigmoid() * cell.tanh()
            states.append(state)
        return torch.stack(states, 1), (state[None], cell[None])

    return run


class DenseExperts(Experts):
    def mix(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        everything = torch.stack([expert(tokens) for expert in self.experts], 1)
        return (everything.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


def decoder(hidden: int) -> Decoder:
    return Decoder(hidden, Recipe())


def fft_convolution(x: Tensor, kernel: Tensor) -> Any:
    size = 2 * x.shape[-1]
    product = torch.fft.rfft(x.float(), size) * torch.fft.rfft(kernel.float(), size)
    return torch.fft.irfft(product, size)[..., : x.shape[-1]].to(x.dtype)


def direct_convolution(x: Tensor, kernel: Tensor) -> Tensor:
    return F.pad(x, (len(kernel) - 1, 0)).unfold(-1, len(kernel), 1) @ kernel.flip(0)


def norm_and_gate(x: Tensor, gate: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6) * F.silu(gate) + x


COMPILED = torch.compile(norm_and_gate, dynamic=True)
QKV = (parity.normal("batch 2 seq hidden"),) * 3
LOGITS = (parity.normal("batch seq vocab"), parity.token_ids("batch seq"))
VOCAB = {"vocab": (2, 300)}

REWRITES = [
    decoders("split sums in every linear layer", {"linear": split_linear}),
    Entry(
        "eight-way split sum",
        lambda hidden: nn.Linear(8 * hidden, 16),
        lambda reference: lambda x: split_linear(x, reference.weight, reference.bias, 8),
        parity.normal("batch seq 8*hidden"),
    ),
    functions(
        "term-by-term sum",
        lambda x: x.sum(-1),
        running_sum,
        inputs=parity.normal("batch terms"),
        dims={"terms": (1, 1500)},
    ),
    decoders("fused attention", {"attend": fused_attention}),
    decoders("eager attention against a fused reference", {"attend": attention}, {"attend": fused_attention}),
    functions(
        "bare fused attention",
        lambda q, k, v: attention(q, k, v, causal(q.shape[2])),
        partial(F.scaled_dot_product_attention, is_causal=True),
        inputs=QKV,
    ),
    decoders("tiled attention", {"attend": tiled_attention}),
    decoders("one token at a time", {"attend": one_token_at_a_time}, dims={"seq": (1, 12)}),
    decoders("key bias with a zero gradient", {"attend": fused_attention}, {"rotate": lambda x, *_: x}),
    decoders(
        "undefined outputs at padding",
        {"attend": fused_attention},
        inputs=(X, parity.padding_mask("batch seq", side="left")),
    ),
    decoders("rotary embedding as a complex product", {"rotate": rotate_as_complex}, {"stride": 64}),
    decoders("built-in RMS norm", {"norm": lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)}),
    decoders("layer norm by hand", {"norm": layer_norm_by_hand}, {"norm": layer_norm}),
    decoders("GELU by its formula", {"activation": gelu_formula}),
    decoders(
        "stack of eight blocks",
        {"attend": fused_attention, "linear": partial(split_linear, parts=2)},
        {"layers": 8},
        dims={"seq": (1, 9), "hidden": [8, 16, 32]},
    ),
    Entry("float32 intermediates", decoder, in_float32),
    functions(
        "torch.compile",
        norm_and_gate,
        # torch 2.13 compiles a wrong gradient of this function where an input is transposed, which is a real fault.
        lambda x, gate: COMPILED(x.contiguous(), gate.contiguous()),
        inputs=(parity.normal("rows hidden"),) * 2,
        dims={"rows": (2, 99)},
    ),
    Entry("activation checkpointing", decoder, lambda reference: partial(checkpoint, reference, use_reentrant=False)),
    functions(
        "chunked cross entropy",
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        chunked_loss,
        inputs=LOGITS,
        dims=VOCAB,
    ),
    functions(
        "mean squared error",
        F.mse_loss,
        lambda a, b: ((a - b).float().norm() ** 2 / a.numel()).to(a.dtype),
        inputs=(X, X),
    ),
    functions("one-element dot product", torch.dot, lambda a, b: (a * b).sum(), inputs=(parity.normal("seq"),) * 2),
    functions(
        "one-element polynomial",
        lambda x: x**3 - 2 * x**2 + x - 0.3,
        lambda x: ((x - 2) * x + 1) * x - 0.3,
        inputs=parity.normal(""),
    ),
    functions(
        "softmax by hand",
        lambda x: x.softmax(-1),
        lambda x: (x.float() - x.float().logsumexp(-1, keepdim=True)).exp().to(x.dtype),
    ),
    functions("SiLU by hand", F.silu, lambda x: x * x.sigmoid()),
    functions("cumulative sum as a product", lambda x: x.cumsum(-1), lambda x: x @ causal(x.shape[-1]).T.to(x.dtype)),
    functions(
        "convolution by FFT",
        direct_convolution,
        fft_convolution,
        inputs=(parity.normal("batch seq"), parity.normal("seq")),
    ),
    Entry("ReLU near its kink", lambda hidden: mlp(hidden, nn.ReLU()), with_split_sums),
    Entry("clamp near its kinks", lambda hidden: mlp(hidden, nn.Hardtanh()), with_split_sums),
    Entry("merged low-rank adapter", Lora, lambda reference: reference.merged),
    Entry(
        "folded batch norm",
        lambda hidden: nn.Sequential(nn.Conv1d(hidden, 6, 3, padding=1), nn.BatchNorm1d(6)),
        folded_batch_norm,
        parity.normal("batch hidden seq"),
    ),
    Entry("unrolled LSTM", lambda hidden: nn.LSTM(hidden, 8, batch_first=True), unrolled_lstm, dims={"seq": (1, 10)}),
    Entry(
        "embedding as a product",
        lambda vocab, hidden: nn.Embedding(vocab, hidden),
        lambda reference, vocab: lambda ids: F.one_hot(ids, vocab).to(reference.weight.dtype) @ reference.weight,
        parity.token_ids("batch seq"),
        VOCAB,
    ),
    Entry(
        "near-ties among experts",
        Experts,
        lambda hidden, experts: DenseExperts(hidden, experts, split_linear),
        dims={"experts": (2, 16)},
    ),
    Entry(
        "near-ties among greedy tokens",
        nn.Linear,
        lambda reference: reference,
        parity.normal("batch seq in_features"),
        {"in_features": (4, 64), "out_features": (2, 500)},
        {
            "call": {
                "reference": lambda head, x: head(x).argmax(-1),
                "candidate": lambda head, x: split_linear(x, head.weight, head.bias).max(-1).indices,
            }
        },
    ),
]


def tf32_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """TF32, emulated: the operands of the product keep 10 bits of their mantissas."""

    def cut(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        return tensor + (((tensor.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) - tensor.detach())

    return F.linear(cut(x), cut(weight), bias)


REWRITES.append(
    decoders("declared TF32 (emulated)", {"linear": tf32_linear}, options={"noise": parity.Noise(tf32=True)})
)
