"""Mixture-of-experts layers with several inputs and outputs, against a dense loop over the experts."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import parity
from moe_layers import DenseMoE, Pair, ScatterMoE, each, x_of
from parity_moe import MoE

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
TOKENS = parity.normal("tokens width")
DIMS: dict[str, Any] = {"tokens": (1, 48), "width": (1, 40), "hidden": (1, 70)}
PINNED = [{"tokens": 4, "width": 16, "hidden": 64}]
ON_THE_CPU = not torch.cuda.is_available()
EMULATED = ON_THE_CPU and "Triton's interpreter stands in for the GPU"
NO_FASTMOE = "needs FastMoE, which is not on PyPI and must be built with CUDA"


def packed(x: Tensor, y: Tensor, form: str) -> Pair:
    return {"x": x, "y": y} if form == "dict" else [x, y]


def cases(name: str, candidate: Callable[..., Any], **options: Any) -> list[parity.Case]:
    def equal_inputs(form: str) -> Callable[..., Any]:
        def call(layer: nn.Module, x: Tensor) -> Any:
            # Both are copies, since a product's last bits may depend on how its input lies in memory.
            outputs = layer(packed(x.clone(), x.clone(), form))
            return outputs, torch.equal(*(outputs.values() if form == "dict" else outputs))

        return call

    return [
        case
        for form in ("dict", "list")
        for case in (
            parity.Case(f"{name}_{form}", DenseMoE, candidate, (packed(TOKENS, TOKENS, form),), **options),  # type: ignore[arg-type]
            parity.Case(f"{name}_{form}_equal", DenseMoE, candidate, TOKENS, call=equal_inputs(form), **options),
        )
    ]


def fastmoe(width: int, hidden: int, experts: int, top_k: int) -> Any:
    fmoe = pytest.importorskip("fmoe", reason=NO_FASTMOE)

    class GateOnX(fmoe.gates.NaiveGate):  # type: ignore[name-defined,misc]
        def forward(self, pair: Pair, return_all_scores: bool = False) -> Any:
            return super().forward(x_of(pair), return_all_scores)

    class Experts(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.htoh4, self.h4toh = fmoe.FMoELinear(experts, width, hidden), fmoe.FMoELinear(experts, hidden, width)

        def forward(self, pair: Pair, counts: Tensor) -> Pair:
            return each(lambda rows: self.h4toh(nn.functional.gelu(self.htoh4(rows, counts)), counts), pair)

    layer = fmoe.FMoE(num_expert=experts, d_model=width, top_k=top_k, gate=GateOnX)
    layer.experts = Experts()
    return layer


def with_triton(width: int, hidden: int, experts: int, top_k: int) -> nn.Module:
    pytest.importorskip("triton", reason="needs Triton: pip install 'pytest-parity[triton]'")
    from moe_triton import GroupedLinear

    return ScatterMoE(width, hidden, experts, top_k, linear=GroupedLinear.apply)


GRID: dict[str, Any] = {"experts": [4, 8], "top_k": [2, 3]}
EVERYWHERE: dict[str, Any] = {
    "dims": DIMS,
    "grid": GRID,
    "examples": PINNED,
    "backends": [MoE()],
    "dtypes": DTYPES,
    "max_examples": 4,
}
FASTMOE_NAMES = {"router": "gate.gate", "up": "experts.htoh4", "down": "experts.h4toh"}
# A skip in the factory comes only after the reference has run, and there are many items.
IF_INSTALLED = [pytest.mark.skipif(not find_spec("fmoe"), reason=NO_FASTMOE)]

scatter = parity.Suite(cases("scatter", ScatterMoE), **EVERYWHERE)
FASTMOE: dict[str, Any] = {"weights": FASTMOE_NAMES, "marks": IF_INSTALLED}
BUT_FLOAT16: dict[str, Any] = EVERYWHERE | {"dtypes": [dtype for dtype in DTYPES if dtype != torch.float16]}
fmoe = parity.Suite(cases("fastmoe", fastmoe, **FASTMOE), **BUT_FLOAT16)
# FastMoE multiplies float16 with cublasHgemm, whose running totals are float16 too. Those of bfloat16 are float32.
HALF_TOTALS = parity.Noise(accumulate=torch.float16)
FLOAT16: dict[str, Any] = EVERYWHERE | {"dtypes": [torch.float16]}
fmoe_float16 = parity.Suite(cases("fastmoe", fastmoe, noise=HALF_TOTALS, **FASTMOE), **FLOAT16)

PAIR = ({"x": TOKENS, "y": TOKENS},)
# With the top_k of 1 and of all the experts, which the grid above lacks.
EXTREMES: dict[str, Any] = {"dims": DIMS | {"experts": 4}, "grid": {"top_k": [1, 2, 4]}, "examples": PINNED}

triton = parity.Suite(
    [
        parity.Case(
            "grouped_linear",
            DenseMoE,
            with_triton,
            PAIR,
            emulated=EMULATED,
        )
    ],
    backends=[MoE()],
    dtypes=DTYPES,
    max_examples=4,
    **EXTREMES,
)

BY_TOKEN, BY_EXPERT = parity.Sharded(0, uneven="spread"), parity.Sharded(0)
LAYOUT: dict[str, Any] = {
    "input": BY_TOKEN,
    "output": BY_TOKEN,
    "up": BY_EXPERT,
    "down": BY_EXPERT,
    "grad(router)": parity.Partial(),
}

expert_parallel = parity.Suite(
    [parity.Case("all_to_all", DenseMoE, ScatterMoE, PAIR, layout=LAYOUT)],
    dims=DIMS | {"experts": parity.Dim(4, 8, multiple_of="world_size")},
    grid=EXTREMES["grid"],
    examples=PINNED,
    backends=[MoE(world_size) for world_size in (2, 3, 4)],
    dtypes=[torch.float32, torch.bfloat16],
    max_examples=8,
)
