"""Faults of attention and its caches, rebuilt from public reports. `public_layers` has the other layers.

All were chosen before any was checked, and no margin may be tuned on them. Each call is that of a user who does not
know the trigger. Modules are as their constructors make them, sequences share one range of sizes, and a port that only
serves inference is checked going forward. A model's settings are scaled down, but a kernel's thresholds are not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parity

BF16, FP16 = torch.bfloat16, torch.float16
SEQUENCES: dict[str, Any] = {"batch": (1, 4), "seq": (1, 128)}
TOKENS = parity.normal("batch seq 128")
INFERENCE: dict[str, Any] = {"checks": ["forward"]}

Witness = Callable[[], tuple[Tensor, Tensor]]
M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Comparison:
    """A reference and its port, with the arguments that a user would give to `parity.check`."""

    reference: Callable[..., Any]
    port: Callable[..., Any]
    args: tuple[Any, ...]
    dtype: torch.dtype
    witness: Witness
    """Gives the reference's result and the port's on a hand-picked input, in plain PyTorch. It may change weights."""
    options: Mapping[str, Any] = field(default_factory=dict)
    dims: Mapping[str, Any] = field(default_factory=SEQUENCES.copy)


@dataclass(frozen=True)
class PublicFault:
    """A reported fault. Its name is that of the part that was ported, and does not give the fault away."""

    name: str
    source: str
    url: str
    build: Callable[[bool], Comparison]
    """Builds the faulty port if it is given True, and otherwise the repaired one."""

    def _fresh(self, faulty: bool, seed: int) -> Comparison:
        torch.manual_seed(seed)
        return self.build(faulty)

    def gap(self, faulty: bool) -> float:
        """The relative error of the port on the witness, which is infinite if its result is not finite."""
        want, got = (tensor.detach().double() for tensor in self._fresh(faulty, 0).witness())
        if not want.isfinite().all():
            raise ValueError(f"The reference of {self.name} is not finite on its witness.")
        return float((got - want).norm() / want.norm()) if got.isfinite().all() else math.inf

    def check(self, faulty: bool, seed: int) -> parity.Result:
        it = self._fresh(faulty, seed)
        return parity.check(
            it.reference, it.port, it.args, dtype=it.dtype, dims=it.dims, name=self.name, seed=seed, **it.options
        )


def reported(source: str, url: str) -> Callable[[Callable[[bool], Comparison]], PublicFault]:
    return lambda build: PublicFault(build.__name__, source, url, build)


def on(reference: Callable[..., Tensor], port: Callable[..., Tensor], *inputs: Tensor) -> Witness:
    """The witness that calls both sides on these inputs."""
    return lambda: (reference(*inputs), port(*inputs))


def loaded(port: M, reference: nn.Module) -> M:
    port.load_state_dict(reference.state_dict())
    return port


def stepped(reference: nn.Module, port: Any, x: Tensor, prompt: int) -> tuple[Tensor, Tensor]:
    """The reference's full pass, and the port's prefill followed by single steps."""
    outputs, state = [], None
    for part in (x[:, :prompt], *x[:, prompt:].split(1, 1)):
        output, state = port.step(state, part)
        outputs.append(output)
    return reference(x), torch.cat(outputs, 1)


def distances(queries: int, keys: int) -> Tensor:
    """How far each key lies behind each query, when the queries are the last tokens."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def eager(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None = None, bias: Tensor | float = 0.0) -> Tensor:
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + bias
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -math.inf)
    return scores.float().softmax(-1).to(v.dtype) @ v


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def split_heads(x: Tensor, width: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, width)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Causal attention with rotary positions, in which eight heads of queries share two heads of keys and values."""

    heads, shared_heads, width = 8, 2, 16

    def __init__(self, window: float = math.inf, stretch: float = 1.0, magnitude: float = 1.0) -> None:
        super().__init__()
        self.window, self.stretch, self.magnitude = window, stretch, magnitude
        self.q, self.out = nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False)
        self.k, self.v = nn.Linear(128, 32, bias=False), nn.Linear(128, 32, bias=False)

    def table(self, x: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """With a `stretch`, this is YaRN: waves that turn few times in the original context are slowed down."""
        rates = 10000.0 ** (-torch.arange(0, self.width, 2) / self.width)
        kept = ((rates * 4096 / math.tau - 1) / 31).clamp(0, 1)
        angles = torch.arange(start, start + x.shape[2])[:, None] * rates * (kept + (1 - kept) / self.stretch)
        return (angles.cos() * self.magnitude).to(x.dtype), (angles.sin() * self.magnitude).to(x.dtype)

    def rotate(self, x: Tensor, start: int) -> Tensor:
        (cos, sin), (first, second) = self.table(x, start), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def project(self, x: Tensor, start: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(layer(x), self.width) for layer in (self.q, self.k, self.v))
        return self.rotate(q, start), self.rotate(k, start), v

    def allowed(self, length: int) -> Tensor:
        behind = distances(length, length)
        return (behind >= 0) & (behind < self.window)

    def forward(self, x: Tensor) -> Any:
        return self.out(join_heads(eager(*self.project(x), self.allowed(x.shape[1]))))


class FusedAttention(Attention):
    def forward(self, x: Tensor) -> Any:
        return self.out(join_heads(fused(*self.project(x), self.allowed(x.shape[1]))))


@reported("ml-explore/mlx-lm", "https://github.com/ml-explore/mlx-lm/pull/390")
def windowed_attention(faulty: bool) -> Comparison:
    """The mask admits a whole window of keys besides the query's own. It takes a prompt longer than the window."""
    reference = Attention(window=32)
    port = loaded(FusedAttention(window=33 if faulty else 32), reference)
    return Comparison(reference, port, (TOKENS,), BF16, on(reference, port, torch.randn(1, 48, 128)), INFERENCE)


class SlotCache(FusedAttention):
    """Decodes from a fixed number of slots, which move down by one for each token from the position `moves_from`."""

    def __init__(self, slots: int, moves_from: int) -> None:
        super().__init__(window=slots)
        self.slots, self.moves_from = slots, moves_from

    def step(self, state: tuple[Tensor, int] | None, x: Tensor) -> tuple[Tensor, tuple[Tensor, int]]:
        if state is None:
            last = torch.stack(self.project(x)[1:])[..., -self.slots :, :]
            return self(x), (F.pad(last, (0, 0, 0, self.slots - last.shape[-2])), x.shape[1])
        (cache, seen), outputs = state, []
        for position, token in enumerate(x.split(1, 1), seen):
            q, k, v = self.project(token, position)
            cache = cache.roll(-1, -2) if position >= self.moves_from else cache
            cache = cache.index_copy(-2, torch.tensor([min(position, self.slots - 1)]), torch.stack([k, v]))
            outputs.append(fused(q, cache[0], cache[1], torch.arange(self.slots)[None] <= position))
        return self.out(join_heads(torch.cat(outputs, 2))), (cache, seen + x.shape[1])


@reported("huggingface/transformers", "https://github.com/huggingface/transformers/issues/37574")
def static_cache(faulty: bool) -> Comparison:
    """The slots move one token early, which leaves an empty one among them. It takes a step that fills the window."""
    reference = Attention(window=32)
    port = loaded(SlotCache(32, moves_from=31 if faulty else 32), reference)
    witness = partial(stepped, reference, port, torch.randn(1, 40, 128), 30)
    return Comparison(reference, port, (TOKENS,), BF16, witness, {"checks": ["decode"], "step": SlotCache.step})


class PairedAttention(FusedAttention):
    """Rotates neighbouring features, so the rows of its query and key weights must be reordered within each head."""

    def rotate(self, x: Tensor, start: int) -> Tensor:
        (cos, sin), even, odd = self.table(x, start), x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


@reported("ggml-org/llama.cpp", "https://github.com/ggml-org/llama.cpp/pull/3364")
def converted_attention(faulty: bool) -> Comparison:
    """The converter takes the size of a group for the number of key heads. It takes a model in which they differ."""
    reference, port = Attention(), PairedAttention()
    key_heads = reference.heads // reference.shared_heads if faulty else reference.shared_heads

    def convert(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted = dict(state)
        for name, heads in (("q.weight", reference.heads), ("k.weight", key_heads)):
            converted[name] = state[name].unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return converted

    port.load_state_dict(convert(reference.state_dict()))
    witness = on(reference, port, torch.randn(1, 8, 128))
    return Comparison(reference, port, (TOKENS,), FP16, witness, {**INFERENCE, "weights": convert})


@reported("sgl-project/sglang", "https://github.com/sgl-project/sglang/pull/33558")
def long_context_attention(faulty: bool) -> Comparison:
    """The checkpoint's final YaRN magnitude is multiplied by the one that the engine derives, and so is squared."""
    derived = 1 + 0.1 * math.log(128)
    reference = Attention(stretch=128, magnitude=derived)
    port = loaded(FusedAttention(stretch=128, magnitude=derived * (derived if faulty else 1)), reference)
    return Comparison(reference, port, (TOKENS,), BF16, on(reference, port, torch.randn(1, 8, 128)), INFERENCE)


class ConvolvedAttention(nn.Module):
    """Causal attention whose queries, keys and values first pass through a short convolution over time."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.conv, self.out = nn.Linear(128, 384), nn.Conv1d(384, 384, 4, groups=384), nn.Linear(128, 128)

    def forward(self, x: Tensor) -> Any:
        q, k, v = split_heads(self.conv(F.pad(self.qkv(x).mT, (3, 0))).mT, 32).chunk(3, 1)
        return self.out(join_heads(eager(q, k, v, distances(x.shape[1], x.shape[1]) >= 0)))


class ConvolvedCache(ConvolvedAttention):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def step(self, state: tuple[Tensor, ...] | None, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        raw = self.qkv(x).mT
        history = F.pad(raw, (3, 0)) if state is None else torch.cat([state[0], raw], -1)
        mixed = self.conv(history)
        q, k, v = split_heads(mixed.mT.contiguous(), 32).chunk(3, 1)
        if state is not None:
            k, v = torch.cat([state[1], k], 2), torch.cat([state[2], v], 2)
        elif self.faulty:
            history = F.pad(mixed, (3, 0))
        output = fused(q, k, v, distances(q.shape[2], k.shape[2]) >= 0)
        return self.out(join_heads(output)), (history[..., -3:], k, v)


@reported("state-spaces/mamba", "https://github.com/state-spaces/mamba/pull/1027")
def convolved_attention(faulty: bool) -> Comparison:
    """The prefill stores the convolution's outputs where its inputs belong. It takes a step after the prefill."""
    reference = ConvolvedAttention()
    port = loaded(ConvolvedCache(faulty), reference)
    witness = partial(stepped, reference, port, torch.randn(1, 8, 128), 5)
    return Comparison(reference, port, (TOKENS,), BF16, witness, {"checks": ["decode"], "step": ConvolvedCache.step})


@reported("huggingface/diffusers", "https://github.com/huggingface/diffusers/issues/8837")
def sliced_attention(faulty: bool) -> Comparison:
    """The number of slices is rounded down. It takes a batch whose heads do not fill the last slice."""

    def port(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flat = [t.flatten(0, 1)[None] for t in (q, k, v)]
        output, heads = torch.zeros_like(flat[0]), flat[0].shape[1]
        for number in range(heads // 2 if faulty else math.ceil(heads / 2)):
            part = slice(2 * number, 2 * number + 2)
            output[:, part] = eager(flat[0][:, part], flat[1][:, part], flat[2][:, part])
        return output.reshape(q.shape)

    args = (parity.normal("batch 5 seq 64"),) * 3
    return Comparison(eager, port, args, FP16, on(eager, port, *torch.randn(3, 1, 5, 8, 64)), INFERENCE)


@reported("ml-explore/mlx", "https://github.com/ml-explore/mlx/pull/3071")
def biased_attention(faulty: bool) -> Comparison:
    """The ALiBi slopes form one geometric series. It takes a number of heads that is not a power of two."""

    def series(heads: int) -> list[float]:
        return [2 ** (-8 * head / heads) for head in range(1, heads + 1)]

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, behind = q.shape[1], distances(q.shape[2], k.shape[2])
        whole = 2 ** int(math.log2(heads))
        slopes = torch.tensor((series(whole) + series(2 * whole)[::2])[:heads])
        return eager(q, k, v, behind >= 0, (-slopes[:, None, None] * behind).to(q.dtype))

    def port(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, behind = q.shape[1], distances(q.shape[2], k.shape[2])
        whole, ranks = heads if faulty else 1 << (heads.bit_length() - 1), torch.arange(1.0, heads + 1)
        slopes = (-8 / whole * ranks.where(ranks <= whole, ranks - whole - 0.5)).exp2()
        return fused(q, k, v, (-slopes[:, None, None] * behind).masked_fill(behind < 0, -math.inf).to(q.dtype))

    args, witness = (parity.normal("batch heads seq 32"),) * 3, on(reference, port, *torch.randn(3, 1, 12, 16, 32))
    return Comparison(reference, port, args, FP16, witness, INFERENCE, {**SEQUENCES, "heads": (1, 16)})


@reported("vllm-project/vllm", "https://github.com/vllm-project/vllm/pull/15492")
def chunked_prefill(faulty: bool) -> Comparison:
    """The kernel marks a part without keys by plus infinity, and the merge expects minus infinity.

    It takes a request that has no context in one of the chunks.
    """

    def reference(q: Tensor, k: Tensor, v: Tensor, old_k: Tensor, old_v: Tensor, mask: Tensor) -> Tensor:
        new = q.shape[2]
        visible = F.pad(mask, (0, new), value=1).bool()[:, None, None] & (distances(new, mask.shape[1] + new) >= 0)
        return eager(q, torch.cat([old_k, k], 2), torch.cat([old_v, v], 2), visible)

    def kernel(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
        scores = (q.float() @ k.float().mT / math.sqrt(q.shape[-1])).masked_fill(~allowed, -math.inf)
        empty = ~allowed.any(-1, keepdim=True)
        output = scores.softmax(-1).masked_fill(empty, 0) @ v.float()
        return output, scores.logsumexp(-1, keepdim=True).masked_fill(empty, math.inf)

    def port(q: Tensor, k: Tensor, v: Tensor, old_k: Tensor, old_v: Tensor, mask: Tensor) -> Tensor:
        output, total = kernel(q, k, v, distances(q.shape[2], q.shape[2]) >= 0)
        for keys, values, used in zip(old_k.split(64, 2), old_v.split(64, 2), mask.split(64, 1), strict=True):
            part, size = kernel(q, keys, values, used.bool()[:, None, None])
            size = size if faulty else size.masked_fill(size.isposinf(), -math.inf)
            peak = total.maximum(size)
            ours, theirs = (total - peak).exp(), (size - peak).exp()
            output, total = (ours * output + theirs * part) / (ours + theirs), peak + (ours + theirs).log()
        return output.to(q.dtype)

    mixed = torch.tensor([[1] * 6, [0] * 6])
    witness = on(reference, port, *torch.randn(3, 2, 4, 3, 32), *torch.randn(2, 2, 4, 6, 32), mixed)
    new, old = parity.normal("batch 4 new 32"), parity.normal("batch 4 seq 32")
    args = (new, new, new, old, old, parity.padding_mask("batch seq"))
    return Comparison(reference, port, args, BF16, witness, INFERENCE, {**SEQUENCES, "new": (1, 32)})


FAULTS = [
    windowed_attention,
    static_cache,
    converted_attention,
    long_context_attention,
    convolved_attention,
    sliced_attention,
    biased_attention,
    chunked_prefill,
]
