"""Mixture-of-experts layers on the `MoE` backend: the reported faults of expert parallelism, and route flips."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from benchmarks.catalog import Entry
from benchmarks.catalog.ranks import WORLD, enter, exchange, gathered, leave, mine
from benchmarks.catalog.rewrites import split_linear
from parity_moe import MoE, record_routes

TOKENS = parity.normal("tokens hidden")


class Layer(nn.Module):
    """Top-2 routing over linear experts, of which this rank holds one of `shards` parts."""

    def __init__(self, hidden: int, experts: int, shards: int = 1, fault: str = "") -> None:
        super().__init__()
        self.fault, self.router = fault, nn.Linear(hidden, experts)
        self.experts = nn.Parameter(torch.randn(experts // shards, hidden, hidden))

    def route(self, x: Tensor, linear: Any = F.linear) -> tuple[Tensor, Tensor]:
        best, chosen = linear(x, self.router.weight, self.router.bias).topk(2, dim=-1)
        record_routes(chosen)
        return best.softmax(-1), chosen

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return (torch.einsum("ti,tkoi->tko", x, self.experts[chosen]) * weights[..., None]).sum(1)

    def forward(self, x: Tensor) -> Any:
        return self.mix(x, *self.route(x))


class RoundsOtherwise(Layer):
    def forward(self, x: Tensor) -> Any:
        output = self.mix(x, *self.route(x, split_linear))
        return 1.1 * output if self.fault else output


class AllReducing(Layer):
    """Every rank routes all tokens and runs its own experts, and the results are summed."""

    def forward(self, x: Tensor) -> Any:
        weights, chosen = self.route(x)
        if self.fault != "unsummed":
            x, weights = enter(x), enter(weights)
        local = chosen - dist.get_rank() * len(self.experts)
        remote = (local < 0) | (local >= len(self.experts))
        hidden = weights * remote
        weights = weights - (hidden.detach() if self.fault == "remote" else hidden)
        return leave(self.mix(x, weights, local.clamp(0, len(self.experts) - 1)))


class Slicing(Layer):
    """Every rank holds all experts and takes its slice of the tokens, and the results are gathered."""

    def forward(self, x: Tensor) -> Any:
        x = mine(x, 0) if self.fault else exchange(x, lambda x: mine(x, 0).clone(), lambda grad: gathered(grad, 0))
        return exchange(super().forward(x), lambda y: gathered(y, 0), lambda grad: mine(grad, 0))


def _entry(name: str, kind: type[Layer], fault: str = "", **more: Any) -> Entry:
    shards = WORLD if kind is AllReducing else 1
    summed = {"grad(router)": parity.Partial(), "grad(experts)": parity.Partial()}
    return Entry(
        name,
        lambda hidden, experts: Layer(hidden, experts),
        lambda hidden, experts: kind(hidden, experts, shards, fault),
        TOKENS,
        dims={"tokens": parity.Dim(2, 40, multiple_of=WORLD), "experts": [4, 8]},
        options={"layout": {"experts": parity.Sharded(0)} if shards > 1 else summed},
        backend=MoE(WORLD, device="cpu"),
        **more,
    )


REWRITES = [_entry("experts summed over ranks", AllReducing), _entry("tokens sliced over ranks", Slicing)]
FAULTS = [
    _entry(
        "remote slots feed the router's gradient",
        AllReducing,
        "remote",
        kinds=("confined",),
        nameable=False,
        source="huggingface/transformers#48687",
    ),
    _entry(
        "remote experts' gradient not summed",
        AllReducing,
        "unsummed",
        kinds=("ranks_disagree", "partial", "confined", "zeros"),
        source="huggingface/transformers#48205",
    ),
    _entry(
        "tokens sliced with no backward",
        Slicing,
        "slice",
        kinds=("ranks_disagree", "partial", "confined"),
        source="laekov/fastmoe@704092b",
    ),
]

FLIPS, SCALED_FLIPS = (
    Entry(
        f"64 experts{fault}",
        lambda hidden: Layer(hidden, 64),
        lambda hidden, fault=fault: RoundsOtherwise(hidden, 64, fault=fault),
        TOKENS,
        dims={"tokens": (1, 160), "hidden": parity.Dim(8, 24, multiple_of=8)},
        backend=MoE(device="cpu"),
    )
    for fault in ("", ", scaled by 10%")
)
