"""The mixture-of-experts backend, on the shipped layers."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import parity
from moe_layers import DenseMoE, ScatterMoE, grouped_linear
from parity_moe import MoE, record_routes

TOKENS = parity.normal("tokens width")
DIMS = {"tokens": (1, 24), "width": (4, 16), "hidden": (4, 16), "experts": 4, "top_k": 2}


@pytest.fixture
def moe(run):
    return functools.partial(run, inputs=([TOKENS, TOKENS],), dims=DIMS, backend=MoE(device="cpu"))


def problems(result):
    assert result.status == "failed", result
    return {comparison.problem for comparison in result.failure.comparisons}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("linear", "problem"),
    [
        (lambda *args: grouped_linear(*args) * torch.nan, "nonfinite"),
        (lambda *args: grouped_linear(*args) * 0, "values"),
        (lambda rows, counts, weight, bias: grouped_linear(rows, counts, weight.roll(1, 0), bias.roll(1, 0)), "values"),
        (lambda rows, counts, weight, bias: grouped_linear(rows, counts, weight, 0 * bias), "values"),
        (lambda *args: grouped_linear(*args).detach(), "no_gradient"),
    ],
    ids=["nan", "zeros", "wrong expert", "no bias", "no backward"],
)
def test_a_broken_kernel_fails(moe, linear, problem, dtype):
    assert problem in problems(moe(DenseMoE, functools.partial(ScatterMoE, linear=linear), dtype=dtype))


class Twins(nn.Module):
    """All experts are the same, so only the routes can show a wrong choice."""

    def __init__(self, width, worst=False, report=False):
        super().__init__()
        self.router = Chooser(width, worst)
        self.report = report

    def forward(self, x):
        chosen = self.router(x)
        if self.report:
            record_routes(chosen)
        return x.sin()


class Chooser(nn.Linear):
    def __init__(self, width, worst):
        super().__init__(width, 5)
        self.worst = worst

    def forward(self, x):
        return super().forward(x).topk(2, largest=not self.worst).indices


class TopKRouter(Chooser):
    pass


@pytest.mark.parametrize("how", ["record_routes", "routers", "class name", "gate_hook"])
def test_a_wrong_route_fails_and_names_the_token_the_experts_and_the_margin(moe, how):
    class Hooked(Twins):
        gate, gate_hook = nn.Identity(), None

        def forward(self, x):
            chosen = self.router(x)
            if self.gate_hook is not None:
                self.gate_hook(chosen, None, None)
            return x.sin()

    def candidate(width, worst):
        layer = (Hooked if how == "gate_hook" else Twins)(width, worst, report=how == "record_routes")
        if how == "class name":
            layer.router = TopKRouter(width, worst)
        return layer

    options = {"inputs": TOKENS, "backend": MoE(device="cpu", routers=["rou*"] if how == "routers" else None)}
    assert moe(Twins, functools.partial(candidate, worst=False), **options).passed
    (wrong,) = moe(Twins, functools.partial(candidate, worst=True), **options).failure.comparisons
    assert (wrong.tensor, wrong.problem) == ("routes[0]", "route")
    assert "Token 0 goes to [" in wrong.detail
    assert float(wrong.detail.split("margin of ")[1].split()[0]) > 1e-3


def test_routes_that_were_not_recorded_are_not_claimed(moe):
    assert "the routes" in moe(Twins, Twins, inputs=TOKENS).not_checked
    assert "matches none" in moe(Twins, Twins, inputs=TOKENS, backend=MoE(routers=["gate"])).reason


class Stack(nn.Sequential):
    def __init__(self, kind, width, hidden, experts, top_k):
        super().__init__(*(kind(width, hidden, experts, top_k) for _ in range(3)))


def test_flips_are_excused_in_a_model_with_several_layers(moe):
    class LateFault(Stack):
        def forward(self, pair):
            self[2].router.bias.data[0] += 1
            return super().forward(pair)

    options = {
        "dims": DIMS | {"tokens": 200, "experts": 12, "width": 16, "hidden": 16},
        "dtype": torch.bfloat16,
        "examples": 1,
    }
    result = moe(functools.partial(Stack, DenseMoE), functools.partial(Stack, ScatterMoE), **options)
    assert result.passed, result
    assert [sum(load) for load in result.details["tokens_per_expert"]] == [400] * 3
    flips = result.details["first_excused_flips"]
    assert result.details["excused_flips"] >= len(flips) > 0
    assert all(flip["margin"] <= flip["allowed"] and set(flip["reference"]) != set(flip["candidate"]) for flip in flips)
    faulty = moe(functools.partial(Stack, DenseMoE), functools.partial(LateFault, ScatterMoE), **options)
    assert [c.tensor for c in faulty.failure.comparisons if c.problem == "route"] == ["routes[2]"]


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_expert_parallel_examples_reach_the_hard_cases(moe, world_size):
    by_token = parity.Sharded(0, uneven="spread")
    layout = {"input": by_token, "output": by_token, "up": parity.Sharded(0), "down": parity.Sharded(0)}
    options = {"backend": MoE(world_size, device="cpu"), "examples": 12}
    options["dims"] = DIMS | {"experts": world_size, "top_k": [1, world_size]}
    result = moe(DenseMoE, ScatterMoE, layout=layout | {"grad(router)": parity.Partial()}, **options)
    assert result.passed, result
    assert len(result.details["examples_in_which"]) == 5
    assert (result.backend, result.device, result.details["world_size"]) == ("moe", "cpu", world_size)
    assert moe(DenseMoE, ScatterMoE, layout=layout, **options).status == "failed"


def test_the_triton_kernel_compiles_for_sm_90():
    pytest.importorskip("triton")
    code = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from moe_triton import BLOCK, native

for kind, over_rows in (("bf16", False), ("fp16", True), ("fp32", False), ("fp64", True)):
    wide = "fp64" if kind == "fp64" else "fp32"
    constants = {"SUM_OVER_ROWS": over_rows, "WIDE": tl.dtype(wide), "WIDEN_OPERANDS": False, "BLOCK": BLOCK}
    pointers = {"a": "*" + kind, "b": "*" + kind, "out": "*" + wide, "starts": "*i32"}
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in native.arg_names}
    built = triton.compile(ASTSource(native, signature, constants), target=GPUTarget("cuda", 90, 32))
    print(built.asm["cubin"][:4], ".target sm_90" in built.asm["ptx"])
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "suites", text=True)
    assert printed.splitlines() == [r"b'\x7fELF' True"] * 4
