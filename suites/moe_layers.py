"""A mixture-of-experts layer for several inputs: a dense reference, and a scatter, grouped-linear, gather candidate.

Both take `{"x": x, "y": y}` or `[x, y]`, route on x, and send x and y through the same experts.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.nn.functional import all_to_all_single

from parity_moe import record_routes

Pair = dict[str, Tensor] | list[Tensor]
GroupedLinear = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def x_of(pair: Pair) -> Tensor:
    return pair["x"] if isinstance(pair, dict) else pair[0]


def each(function: Callable[[Tensor], Tensor], pair: Pair) -> Pair:
    return (
        {key: function(value) for key, value in pair.items()} if isinstance(pair, dict) else list(map(function, pair))
    )


class Stacked(nn.Module):
    """One linear layer per expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(experts, outputs))


class DenseMoE(nn.Module):
    """Every expert sees every token, and those that were not chosen get the weight 0."""

    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k, self.router = top_k, nn.Linear(width, experts)
        self.up, self.down = Stacked(experts, width, hidden), Stacked(experts, hidden, width)

    def forward(self, pair: Pair) -> Pair:
        logits = self.router(x_of(pair))
        best, chosen = logits.topk(self.top_k, dim=-1)
        weights = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))

        def mix(tokens: Tensor) -> Tensor:
            total = torch.zeros_like(tokens)
            for expert in range(logits.shape[-1]):
                inner = F.gelu(F.linear(tokens, self.up.weight[expert], self.up.bias[expert]))
                total = total + weights[:, expert, None] * F.linear(
                    inner, self.down.weight[expert], self.down.bias[expert]
                )
            return total

        return each(mix, pair)


def grouped_linear(rows: Tensor, counts: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The first `counts[0]` rows go through the first expert, and so on."""
    return torch.cat([F.linear(*group) for group in zip(rows.split(counts.tolist()), weight, bias, strict=True)])


class ScatterMoE(nn.Module):
    """Sorts the tokens by expert. On several ranks, each brings its own tokens and holds its share of the experts."""

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int,
        world_size: int = 1,
        linear: GroupedLinear = grouped_linear,
    ) -> None:
        super().__init__()
        self.top_k, self.world_size, self.linear = top_k, world_size, linear
        self.router, held = nn.Linear(width, experts), experts // world_size
        self.up, self.down = Stacked(held, width, hidden), Stacked(held, hidden, width)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        best, chosen = (x @ self.router.weight.T + self.router.bias).topk(self.top_k, dim=-1, sorted=False)
        return best.softmax(-1), chosen

    def held_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        inner = F.gelu(self.linear(rows, counts, self.up.weight, self.up.bias))
        return self.linear(inner, counts, self.down.weight, self.down.bias)

    def all_experts(self, rows: Tensor, counts: Tensor) -> Any:
        if self.world_size == 1:
            return self.held_experts(rows, counts)
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts)
        sent, received = (each_rank.view(self.world_size, -1).sum(1).tolist() for each_rank in (counts, arriving))
        rows = all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent)
        # The rows arrive by rank and then by expert, and the experts want them the other way round.
        held = torch.arange(len(counts), device=rows.device) % len(self.up.weight)
        order = held.repeat_interleave(arriving).argsort(stable=True)
        results = self.held_experts(rows[order], arriving.view(self.world_size, -1).sum(0))[order.argsort()]
        return all_to_all_single(results.new_empty(sum(sent), results.shape[1]), results, sent, received)

    def forward(self, pair: Pair) -> Pair:
        weights, chosen = self.route(x_of(pair))
        record_routes(chosen)
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=self.router.out_features)

        def mix(tokens: Tensor) -> Tensor:
            results = self.all_experts(tokens[order // self.top_k], counts)[order.argsort()]
            return torch.bmm(weights[:, None], results.view(len(tokens), self.top_k, tokens.shape[1]))[:, 0]

        return each(mix, pair)
