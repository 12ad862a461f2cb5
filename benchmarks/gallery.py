"""Suites with planted faults, whose report has every status and every picture. Most of them are meant to fail."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import parity
from moe_layers import DenseMoE, ScatterMoE
from parity_moe import MoE
from parity_tp import TensorParallel

DTYPES = [torch.float32, torch.bfloat16]
TOKENS = parity.normal("batch seq hidden")
SHAPES: dict[str, Any] = {"dims": {"batch": 1, "seq": [1, 16, 22], "hidden": [32, 40]}, "max_examples": 4}


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.up = nn.LayerNorm(hidden), nn.Linear(hidden, 2 * hidden)
        self.act, self.down = nn.GELU(), nn.Linear(2 * hidden, hidden)

    def forward(self, x: Tensor) -> Any:
        return x + self.down(self.act(self.up(self.norm(x))))


def blocks(hidden: int) -> nn.Module:
    return nn.ModuleDict({"layers": nn.Sequential(*(Block(hidden) for _ in range(4)))})


def stack(name: str, change: Callable[..., object], **options: Any) -> parity.Case:
    """`change` alters the candidate's layers, and may ask for the rank's mesh."""

    def candidate(reference: Any, mesh: DeviceMesh) -> Any:
        change(reference.layers, mesh)
        return reference

    return parity.Case(name, blocks, candidate, TOKENS, call=lambda model, x: model.layers(x), **options)


def colwise(layers: Any, mesh: DeviceMesh) -> None:
    parallelize_module(layers[0].up, mesh, ColwiseParallel(output_layouts=Replicate()))


def ragged_tile(layers: Any, mesh: DeviceMesh) -> None:
    """The last rank's kernel skips the tokens beyond its one tile of 16."""

    def skip(module: nn.Module, args: object, output: Tensor) -> Tensor:
        return output * (torch.arange(output.shape[1]) < 16)[:, None]

    if mesh.get_rank() == mesh.size() - 1:
        layers[2].up.register_forward_hook(skip)


def tanh_gelu(layers: Any, mesh: DeviceMesh) -> None:
    layers[1].act.approximate = "tanh"


mlp = parity.Suite(
    [stack("colwise", colwise), stack("tiled_kernel", ragged_tile)],
    backends=[TensorParallel(1), TensorParallel(2)],
    examples=[{"seq": 22}],
    dtypes=DTYPES,
    **SHAPES,
)
activations = parity.Suite(
    [stack("tanh_gelu", tanh_gelu, known_fault="The fused kernel has only the tanh form")],
    backends=[TensorParallel(1)],
    **SHAPES,
)


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, clears: bool = True) -> Tensor:
    loss: Tensor = model(x).square().mean()
    loss.backward()
    optimizer.step()
    if clears:
        optimizer.zero_grad()
    return loss


stale = parity.Training(optimizer=adam, step={"reference": train_step, "candidate": partial(train_step, clears=False)})
loops = parity.Suite([parity.Case("no_zero_grad", Block, Block, TOKENS, training=stale)], **SHAPES)
depth = parity.Suite(
    [stack("same_layers", lambda layers, mesh: None, layers=True)], backends=[TensorParallel(1)], **SHAPES
)


def running_sum() -> Callable[[Tensor], Tensor]:
    return lambda x: x.cumsum(1)


def window_of_eight(module: object, state: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    seen = x if state is None else torch.cat([state, x], 1)
    sums = torch.stack([seen[:, max(0, i - 7) : i + 1].sum(1) for i in range(seen.shape[1])], 1)
    return sums[:, -x.shape[1] :], seen


def plain(name: str, reference: Callable[[Tensor], Any], candidate: Callable[[Tensor], Any], **options: Any) -> Any:
    return parity.Case(name, lambda: reference, lambda: candidate, TOKENS, **options)


def needs_cuda() -> None:
    raise parity.Skip("this kernel needs CUDA")


kernels = parity.Suite(
    [
        parity.Case("ring_cache", running_sum, running_sum, TOKENS, checks=["decode"], step=window_of_eight),
        plain("softmax", lambda x: x.softmax(-1), lambda x: x.log_softmax(-1).exp()),
        plain(
            "interpreted",
            nn.functional.silu,
            lambda x: x * x.sigmoid(),
            emulated="Torch stands in for the kernel",
        ),
        plain("argsort", lambda x: x.argsort(stable=True), lambda x: x.argsort(stable=True)),
        plain("zeros", torch.zeros_like, torch.zeros_like),
        plain("reshape", torch.sin, lambda x: x.view(7, -1).sin().view_as(x)),
        parity.Case("flash", running_sum, needs_cuda, TOKENS),
    ],
    examples=[{"seq": 16}],
    **SHAPES,
)
experts = parity.Suite(
    [parity.Case("scatter", DenseMoE, ScatterMoE, ({"x": parity.normal("tokens width")},))],
    dims={"tokens": (1, 48), "width": (4, 16), "hidden": (4, 16), "experts": 8, "top_k": 2},
    backends=[MoE()],
    dtypes=DTYPES,
    max_examples=6,
)


def test_the_two_forms_of_gelu_differ() -> None:
    assert not parity.check(nn.GELU(), nn.GELU("tanh"), torch.linspace(-3, 3, 32).view(4, 8))
