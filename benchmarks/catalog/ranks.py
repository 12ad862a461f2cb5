"""Hand-sharded layers on real ranks. Each reported fault has a correct twin that differs from it by one switch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from benchmarks.catalog import Entry, X
from parity import Sharded
from parity_tp import TensorParallel

WORLD = 2


def summed(tensor: Tensor) -> Tensor:
    dist.all_reduce(total := tensor.detach().clone(memory_format=torch.contiguous_format))
    return total


def gathered(tensor: Tensor, dim: int) -> Tensor:
    parts = [torch.empty_like(tensor.contiguous()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, dim)


def mine(tensor: Tensor, dim: int) -> Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


class Exchange(torch.autograd.Function):
    """One function going forward, and another going backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.going_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.going_back(grad), None, None


exchange: Callable[..., Tensor] = Exchange.apply


def enter(x: Tensor) -> Any:
    return exchange(x, Tensor.clone, summed)


def leave(x: Tensor) -> Any:
    return exchange(x, summed, Tensor.clone)


class RowLinear(nn.Linear):
    def __init__(self, hidden: int, faulty: bool) -> None:
        super().__init__(hidden // WORLD, hidden)
        self.faulty = faulty

    def forward(self, input: Tensor) -> Any:
        return (
            leave(F.linear(input, self.weight, self.bias))
            if self.faulty
            else leave(F.linear(input, self.weight)) + self.bias
        )


class ScatteringRowLinear(RowLinear):
    """Each rank keeps its share of the tokens."""

    def forward(self, input: Tensor) -> Any:
        def scattered(x: Tensor) -> Any:
            return exchange(F.linear(x, self.weight), lambda y: mine(summed(y), 1), partial(gathered, dim=1))

        if not self.faulty:
            return scattered(input) + enter(self.bias)
        weight = self.weight.detach()
        wrong_way = exchange(
            input, lambda x: torch.zeros_like(mine(F.linear(x, weight), 1)), lambda grad: gathered(grad @ weight, 1)
        )
        return scattered(input.detach()) + wrong_way + enter(self.bias)


class Attention(nn.Module):
    """Multi-query attention with a norm on the queries. With `shards`, each rank holds some of the query heads."""

    def __init__(self, hidden: int, shards: int = 1, fault: str = "") -> None:
        super().__init__()
        self.sharded, self.fault = shards > 1, fault
        self.before = nn.Linear(hidden, hidden)
        self.q, self.kv = nn.Linear(hidden, 32 // shards, bias=False), nn.Linear(hidden, 16, bias=False)
        self.q_norm, self.out = nn.RMSNorm(8, eps=1e-6), nn.Linear(32 // shards, hidden, bias=False)

    def forward(self, x: Tensor) -> Any:
        shared = enter if self.sharded else Tensor.clone
        x = self.before(x)
        gain = self.q_norm.weight if self.fault == "norm" else shared(self.q_norm.weight)
        q = F.rms_norm(self.q(shared(x)).unflatten(-1, (-1, 8)).transpose(1, 2), (8,), gain, 1e-6)
        kv = F.linear(x, shared(self.kv.weight)) if self.fault == "kv" else shared(self.kv(x))
        k, v = kv[:, None].chunk(2, -1)
        y = self.out(((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return leave(y) if self.sharded else y


def smoothed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().mT, labels, label_smoothing=0.1, reduction="none")


def sharded_smoothed_loss(logits: Tensor, labels: Tensor, faulty: bool) -> Any:
    logits, width = logits.float(), logits.shape[-1]
    norm = gathered(logits.detach().logsumexp(-1, keepdim=True), -1).logsumexp(-1)
    norm = norm + leave((logits - norm[..., None]).exp().sum(-1)).log()
    local = labels - dist.get_rank() * width
    picked = leave(logits.gather(-1, local.clamp(0, width - 1)[..., None])[..., 0] * ((local >= 0) & (local < width)))
    mean = logits.mean(-1) if faulty else leave(logits.mean(-1)) / WORLD
    return norm - 0.9 * picked - 0.1 * mean


class FusedProjection(nn.Module):
    def __init__(self, hidden: int, shards: int = 1) -> None:
        super().__init__()
        self.sharded, self.qkv = shards > 1, nn.Linear(hidden, 3 * hidden // shards)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(enter(x) if self.sharded else x).chunk(3, -1)
        return (q * k).sigmoid() * v


class TwoExperts(nn.Module):
    """The first feature's sign picks the expert. In parallel, each rank holds one expert and half of the batch."""

    def __init__(self, hidden: int, parallel: bool = False, faulty: bool = False) -> None:
        super().__init__()
        self.parallel, self.faulty = parallel, faulty
        self.experts = nn.Parameter(torch.randn(1 if parallel else WORLD, hidden, hidden))

    def forward(self, x: Tensor) -> Any:
        if not self.parallel:
            return torch.where(x[..., :1] > 0, x @ self.experts[1], x @ self.experts[0]).square().mean()
        # As in data parallelism, each rank's loss is its own mean, and gradients are divided by the number of ranks.
        replicas = 1 if self.faulty else WORLD
        weight = exchange(self.experts[0], Tensor.clone, lambda grad: grad / replicas)
        tokens = exchange(x, partial(gathered, dim=0), lambda grad: mine(summed(grad), 0) / WORLD)
        outputs = (tokens @ weight) * ((tokens[..., :1] > 0) == bool(dist.get_rank()))
        own = exchange(outputs, lambda y: mine(summed(y), 0), partial(gathered, dim=0))
        return exchange(own.square().mean(), lambda loss: summed(loss) / WORLD, Tensor.clone)


def _entries(faulty: bool) -> list[Entry]:
    def entry(right: str, wrong: str, reference: Any, candidate: Any, layout: dict[str, Any], **more: Any) -> Entry:
        return Entry(
            wrong if faulty else right,
            reference,
            candidate,
            backend=TensorParallel(WORLD, device="cpu"),
            options={"layout": layout},
            **more,
        )

    def square(hidden: int) -> nn.Module:
        return nn.Linear(hidden, hidden)

    rows = {"weight": Sharded(1), "input": Sharded(-1)}
    heads = {"q.weight": Sharded(0), "out.weight": Sharded(1)}
    even = parity.Dim(2, 32, multiple_of=WORLD)
    return [
        entry(
            "row-parallel linear",
            "bias added on every rank",
            square,
            lambda hidden: RowLinear(hidden, faulty),
            rows,
            kinds=("offset",),
            source="awslabs/slapo#10",
        ),
        entry(
            "reduce-scatter linear",
            "backward gathers products, not gradients",
            square,
            lambda hidden: ScatteringRowLinear(hidden, faulty),
            rows | {"output": Sharded(1)},
            dims={"seq": even},
            kinds=("confined",),
            nameable=False,
            source="huggingface/nanotron#46",
        ),
        entry(
            "multi-query attention by heads",
            "key-value gradient not summed",
            lambda hidden: Attention(hidden),
            lambda hidden: Attention(hidden, WORLD, "kv" * faulty),
            heads,
            kinds=("ranks_disagree",),
            source="bigcode-project/Megatron-LM#35",
        ),
        entry(
            "query norm by heads",
            "norm gradient not summed",
            lambda hidden: Attention(hidden),
            lambda hidden: Attention(hidden, WORLD, "norm" * faulty),
            heads,
            kinds=("partial", "ranks_disagree"),
            source="NVIDIA/Megatron-LM#1446",
        ),
        entry(
            "vocabulary-parallel smoothed loss",
            "label smoothing from the local shard",
            lambda: smoothed_loss,
            lambda: partial(sharded_smoothed_loss, faulty=faulty),
            {"input[0]": Sharded(-1)},
            inputs=(parity.normal("batch seq vocab"), parity.token_ids("batch seq")),
            dims={"vocab": parity.Dim(2, 300, multiple_of=WORLD)},
            kinds=("ranks_disagree",),
            source="NVIDIA/Megatron-LM#737",
        ),
        entry(
            "fused QKV by blocks",
            "fused QKV cut into plain rows",
            lambda hidden: FusedProjection(hidden),
            lambda hidden: FusedProjection(hidden, WORLD),
            {"qkv": Sharded(0, blocks=1 if faulty else 3), "output": Sharded(-1)},
            inputs=X,
            source="NVIDIA/Megatron-LM#1989",
        ),
        entry(
            "expert-parallel mean loss",
            "expert gradients not divided by the ranks",
            lambda hidden: TwoExperts(hidden),
            lambda hidden: TwoExperts(hidden, True, faulty),
            {"experts": Sharded(0), "input": Sharded(0)},
            dims={"batch": [2, 4]},
            kinds=("scaled",),
            source="deepspeedai/DeepSpeed#5259",
        ),
    ]


REWRITES, FAULTS = _entries(faulty=False), _entries(faulty=True)
