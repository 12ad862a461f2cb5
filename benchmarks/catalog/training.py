"""Training loops for a tiny language model: correct rewrites of one plain loop, and faults from public reports."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

import parity
from benchmarks.catalog import Entry
from benchmarks.catalog.model import Decoder, Recipe
from parity_tp import TensorParallel

VOCAB, PADDING = 23, -100
RATE, DECAY, LIMIT = 1e-3, 0.1, 0.25
Groups = list[dict[str, Any]]


class LanguageModel(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding, self.decoder = nn.Embedding(VOCAB, hidden), Decoder(hidden, Recipe())
        self.head = nn.Linear(hidden, VOCAB, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.decoder(self.embedding(ids)))


def batch(rows: int, seq: int) -> tuple[Tensor, Tensor]:
    """The later a row, the more of it is padding."""
    ids, labels = torch.randint(VOCAB, (2, rows, seq))
    lengths = torch.linspace(seq, 1, rows).round()
    return ids, labels.masked_fill(torch.arange(seq) >= lengths[:, None], PADDING)


def summed_loss(model: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(ids).flatten(0, 1).float(), labels.flatten(), reduction="sum")


def tokens(labels: Tensor) -> Tensor:
    return (labels != PADDING).sum()


def own_part(*tensors: Tensor) -> list[Tensor]:
    return [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in tensors]


# Each of these leaves the gradients of one batch in the model, and returns the loss. `loss_of` is `summed_loss`.


def whole(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Any:
    loss = loss_of(model, ids, labels) / tokens(labels)
    loss.backward()
    return loss


def accumulated(divisor: Callable[[Tensor, Tensor], Any], zeroing: bool = False) -> Callable[..., float]:
    """`divisor` takes the labels of the batch and those of one of its two parts."""

    def backward(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> float:
        total = 0.0
        for part, targets in zip(ids.chunk(2), labels.chunk(2), strict=True):
            if zeroing:
                model.zero_grad()
            loss = loss_of(model, part, targets) / divisor(labels, targets)
            loss.backward()
            total += loss.item()
        return total

    return backward


def recomputed(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Any:
    return whole(model, lambda *args: checkpoint(loss_of, *args, use_reentrant=False), ids, labels)


def loss_scaled(unscale: float) -> Callable[..., Tensor]:
    def backward(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Tensor:
        loss = loss_of(model, ids, labels) / tokens(labels)
        (loss * 1024).backward()
        torch._foreach_div_([weight.grad for weight in model.parameters() if weight.grad is not None], unscale)
        return loss

    return backward


def averaged_by_library(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Tensor:
    """DDP and FSDP average the ranks' gradients, so each rank divides by the average number of tokens."""
    loss = loss_of(model, *own_part(ids, labels)) / (tokens(labels) / dist.get_world_size())
    loss.backward()
    return loss


def mean_of_ranks_means(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Any:
    return whole(model, loss_of, *own_part(ids, labels))


def reduced_by_hand(divisor: int, skipped: str = "nothing") -> Callable[..., Tensor]:
    def backward(model: nn.Module, loss_of: Callable[..., Tensor], ids: Tensor, labels: Tensor) -> Tensor:
        loss = averaged_by_library(model, loss_of, ids, labels)
        for name, weight in model.named_parameters():
            if skipped not in name and weight.grad is not None:
                dist.all_reduce(weight.grad)
                weight.grad /= divisor
        return loss

    return backward


def never_synced(model: DistributedDataParallel, *args: Any) -> Tensor:
    with model.no_sync():
        return averaged_by_library(model, *args)


def clip_by_hand(weights: Iterable[Tensor], local: Callable[[Any], Tensor] = lambda grad: grad) -> None:
    grads = [local(weight.grad) for weight in weights]
    norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
    for grad in grads:
        grad.mul_((LIMIT / (norm + 1e-6)).clamp(max=1))


def clip(weights: Iterable[Tensor]) -> None:
    clip_grad_norm_(weights, LIMIT)


def clip_each(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        clip([weight])


def matrices_decay(model: nn.Module) -> Groups:
    weights = list(model.parameters())
    return [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": DECAY},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]


class HandAdamW(torch.optim.Optimizer):
    """AdamW as a kernel computes it, with its constants in float32, and with at most one `fault`."""

    def __init__(self, groups: Groups, fault: str = "") -> None:
        super().__init__(groups, {"lr": RATE})
        self.fault = fault

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        first, second = torch.tensor(0.9), torch.tensor(0.999)
        for group in self.param_groups:
            for weight in group["params"]:
                state, grad = self.state[weight], weight.grad
                state["step"] = state.get("step", 0) + 1
                state["exp_avg"] = mean = first * state.get("exp_avg", 0) + (1 - first) * grad
                state["exp_avg_sq"] = square = second * state.get("exp_avg_sq", 0) + (1 - second) * grad * grad
                count = {"one step ahead": state["step"] + 1, "none": 10**5}.get(self.fault, state["step"])
                square = square / (1 - second**count)
                root = (square + 1e-8).sqrt() if self.fault == "epsilon" else square.sqrt() + 1e-8
                decay = group["weight_decay"] * (1 if self.fault == "decay without rate" else group["lr"])
                weight -= group["lr"] * mean / (1 - first**count) / root + decay * weight


def adamw(groups: Groups, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, RATE, **options)


def zero_redundancy(groups: Groups) -> Any:
    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=RATE)


@dataclass(frozen=True)
class Loop:
    """One way to train. By default it is AdamW with warm-up on the whole batch, with no decay of gains and biases."""

    backward: Callable[..., Any] = whole
    clip: Callable[..., object] | None = None
    groups: Callable[[nn.Module], Groups] = matrices_decay
    optimizer: Callable[[Groups], torch.optim.Optimizer] = adamw
    after_backward: tuple[str, ...] = ("clip", "step", "schedule", "zero")
    autocast: bool = False

    def prepare(self, model: nn.Module) -> tuple[torch.optim.Optimizer, LambdaLR]:
        optimizer = self.optimizer(self.groups(model))
        return optimizer, LambdaLR(optimizer, lambda step: math.sqrt(step + 1))

    def step(self, model: nn.Module, prepared: tuple[Any, LambdaLR], ids: Tensor, labels: Tensor) -> Any:
        optimizer, scheduler = prepared
        loss = self.backward(model, torch.autocast("cpu", enabled=self.autocast)(summed_loss), ids, labels)
        actions = {
            "clip": lambda: self.clip and self.clip(list(model.parameters())),
            "step": optimizer.step,
            "schedule": scheduler.step,
            "zero": optimizer.zero_grad,
            "zero in place": lambda: optimizer.zero_grad(set_to_none=False),
        }
        for action in self.after_backward:
            actions[action]()
        return loss


@dataclass(frozen=True)
class Change:
    """A loop that departs from the plain one. A fault has the `stage` at which it must be found."""

    name: str
    loop: Loop
    stage: str = ""
    wrap: Callable[..., nn.Module] | None = None
    """Makes the candidate on each of two ranks."""
    source: str = ""

    def entry(self, autocast: bool) -> Entry:
        plain = Loop(clip=clip if self.loop.clip else None)
        loops = {"reference": replace(plain, autocast=autocast), "candidate": replace(self.loop, autocast=autocast)}
        training = parity.Training(
            optimizer={side: loop.prepare for side, loop in loops.items()},  # type: ignore[misc]
            step={side: loop.step for side, loop in loops.items()},  # type: ignore[misc]
        )
        return Entry(
            f"training, {self.name}{', under autocast' * autocast}",
            LanguageModel,
            self.wrap or LanguageModel,
            batch,
            dims={"rows": parity.Dim(2, 8, multiple_of=2), "seq": (4, 24), "hidden": parity.Dim(8, 32, multiple_of=8)},
            options={"training": training},
            backend=TensorParallel(2) if self.wrap else parity.Local(),
            kinds=(f"training_{self.stage}",) * bool(self.stage),
            source=self.source,
        )


def ddp(reference: nn.Module) -> nn.Module:
    return DistributedDataParallel(reference)


def fsdp(reference: nn.Module, mesh: Any) -> Any:
    return fully_shard(reference, mesh=mesh)


def replicated(reference: nn.Module) -> nn.Module:
    return reference


def by_hand(fault: str = "") -> Loop:
    return Loop(optimizer=lambda groups: HandAdamW(groups, fault))


def _silent(backward: Callable[..., Any]) -> Callable[..., None]:
    """The same with no loss returned, so that only its gradients can give it away."""
    return lambda *args: backward(*args) and None


BY_TOKENS = accumulated(lambda labels, part: tokens(labels))
REWRITES = [
    Change("accumulation by the batch's tokens", Loop(BY_TOKENS)),
    Change("accumulation and clipping", Loop(BY_TOKENS, clip)),
    Change("fused AdamW", Loop(optimizer=lambda groups: adamw(groups, fused=True))),
    Change("foreach AdamW", Loop(optimizer=lambda groups: adamw(groups, foreach=True))),
    Change("AdamW by hand", by_hand()),
    Change("activation checkpointing", Loop(recomputed)),
    Change("a scaled loss", Loop(loss_scaled(1024), clip)),
    Change("clipping by hand", Loop(clip=clip_by_hand)),
    Change("gradients zeroed in place", Loop(after_backward=("step", "schedule", "zero in place"))),
    Change("DDP", Loop(averaged_by_library, clip), wrap=ddp),
    Change("gradients reduced by hand", Loop(reduced_by_hand(2)), wrap=replicated),
    Change("FSDP2 with clipping", Loop(averaged_by_library, clip), wrap=fsdp),
    Change("a sharded optimizer", Loop(averaged_by_library, optimizer=zero_redundancy), wrap=ddp),
]
FAULTS = [
    Change(
        "a mean of the parts' means",
        Loop(_silent(accumulated(lambda labels, part: 2 * tokens(part)))),
        "gradient",
        source="huggingface/transformers #34191",
    ),
    Change("accumulation that does not divide", Loop(accumulated(lambda labels, part: tokens(labels) / 2)), "loss"),
    Change("zeroing between the parts", Loop(accumulated(lambda labels, part: tokens(labels), True)), "gradient"),
    Change("gradients that are never zeroed", Loop(after_backward=("step", "schedule")), "gradient"),
    Change("a loss scale that is half taken out", Loop(loss_scaled(512)), "gradient"),
    Change("a mean of the ranks' means", Loop(_silent(mean_of_ranks_means)), "gradient", ddp),
    Change(
        "gradients divided by the wrong group",
        Loop(reduced_by_hand(1)),
        "gradient",
        replicated,
        source="deepspeedai/DeepSpeed #5259",
    ),
    Change("a norm's gradient that is never reduced", Loop(reduced_by_hand(2, "norm2")), "gradient", replicated),
    Change("no_sync on the last part too", Loop(never_synced), "gradient", ddp),
    Change(
        "clipping by a shard's norm",
        Loop(averaged_by_library, lambda weights: clip_by_hand(weights, lambda grad: grad.to_local())),
        "clipping",
        fsdp,
        source="sgl-project/SpecForge 09a47a1b",
    ),
    Change("clipping each tensor by its own norm", Loop(clip=clip_each), "clipping"),
    Change("clipping after the step", Loop(clip=clip, after_backward=("step", "clip", "schedule", "zero")), "clipping"),
    Change("decay added to the gradient", Loop(optimizer=lambda groups: torch.optim.Adam(groups, RATE)), "update"),
    Change("decay of gains", Loop(groups=lambda m: [{"params": m.parameters(), "weight_decay": DECAY}]), "update"),
    Change("decay without the learning rate", by_hand("decay without rate"), "update"),
    Change("no bias correction", by_hand("none"), "update"),
    Change("a bias correction one step ahead", by_hand("one step ahead"), "update"),
    Change("epsilon under the root", by_hand("epsilon"), "update"),
    Change("another second decay rate", Loop(optimizer=lambda groups: adamw(groups, betas=(0.9, 0.99))), "update"),
    Change("a scheduler that steps first", Loop(after_backward=("schedule", "step", "zero")), "update"),
    Change("gains left out of the optimizer", Loop(groups=lambda model: matrices_decay(model)[:1]), "update"),
    Change("an optimizer that never steps", Loop(after_backward=("zero",)), "update"),
]
ENTRIES = {entry.name: entry for change in REWRITES + FAULTS for entry in (change.entry(False), change.entry(True))}
