"""PyTorch's own parallel styles. DTensor placements are understood with no declaration."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import parity
from parity_tp import TensorParallel

DTYPES = [torch.float32, torch.bfloat16]
X = parity.normal("batch seq hidden")
HEAD_SIZE = 8


class MLP(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)

    def forward(self, x: Tensor) -> Any:
        return self.down(F.gelu(self.up(x)))


def column_row(reference: MLP, mesh: DeviceMesh) -> nn.Module:
    # The activations stay DTensors between the two layers, so that uneven shards keep their global size.
    return parallelize_module(
        reference, mesh["tp"], {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    )


mlp = parity.Suite(
    cases=[parity.Case("column_row", MLP, column_row, X)],
    # DTensor refuses to multiply along a sharded dim of size 1.
    dims={"batch": (1, 3), "seq": (1, 32), "hidden": (1, 64), "inner": (2, 130)},
    examples=[{"batch": 2, "seq": 16, "hidden": 64, "inner": 256}],
    backends=[TensorParallel(world_size) for world_size in (1, 2, 3, 4)],
    dtypes=DTYPES,
)


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(hidden, heads * HEAD_SIZE) for _ in range(3))
        self.out = nn.Linear(heads * HEAD_SIZE, hidden)

    def forward(self, x: Tensor) -> Any:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class AttentionBlock(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(hidden), Attention(hidden, heads)

    def forward(self, x: Tensor) -> Any:
        return x + self.attention(self.norm(x))


def sequence_parallel(reference: AttentionBlock, mesh: DeviceMesh) -> nn.Module:
    plan = {
        "norm": SequenceParallel(),
        "attention": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        **{f"attention.{name}": ColwiseParallel() for name in "qkv"},
        "attention.out": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(reference, mesh, plan)


BY_SEQUENCE = {"input": parity.Sharded(1), "output": parity.Sharded(1)}
attention = parity.Suite(
    cases=[parity.Case("sequence_parallel", AttentionBlock, sequence_parallel, X, layout=BY_SEQUENCE)],
    dims={
        "batch": (1, 3),
        "seq": parity.Dim(1, 40, multiple_of="world_size"),
        "heads": parity.Dim(1, 8, multiple_of="world_size"),
        "hidden": (2, 64),
    },
    examples=[{"batch": 2, "seq": 32, "heads": 8, "hidden": 64}],
    backends=[TensorParallel(2), TensorParallel(4)],
    dtypes=DTYPES,
)


class HeadLoss(nn.Module):
    def __init__(self, hidden: int, vocab: int) -> None:
        super().__init__()
        self.head = nn.Linear(hidden, vocab, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x).float(), labels)


def vocab_parallel(reference: HeadLoss, mesh: DeviceMesh) -> Iterator[nn.Module]:
    # Like a fixture, a factory may yield. The context then spans the forward and the backward pass.
    with loss_parallel():
        yield parallelize_module(reference, mesh, {"head": ColwiseParallel(use_local_output=False)})


loss = parity.Suite(
    cases=[
        parity.Case(
            "vocab_parallel", HeadLoss, vocab_parallel, (parity.normal("tokens hidden"), parity.token_ids("tokens"))
        )
    ],
    dims={"tokens": (1, 128), "hidden": (1, 64), "vocab": (2, 600)},
    examples=[{"tokens": 128, "hidden": 256, "vocab": vocab} for vocab in (512, 377)],
    backends=[TensorParallel(2)],
    dtypes=DTYPES,
)


class TiedModel(nn.Module):
    def __init__(self, hidden: int, vocab: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab, hidden), nn.Linear(hidden, vocab, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.embed(ids))


def untied(reference: TiedModel, mesh: DeviceMesh) -> nn.Module:
    plan = {"embed": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(reference, mesh, plan)


def tied_again(reference: TiedModel, mesh: DeviceMesh) -> nn.Module:
    untied(reference, mesh)
    reference.head.weight = reference.embed.weight
    return reference


IDS = parity.token_ids("batch seq")
tied_weights = parity.Suite(
    cases=[
        parity.Case("tied_again", TiedModel, tied_again, IDS),
        parity.Case("untied", TiedModel, untied, IDS, known_fault="parallelize_module unties tied weights in silence"),
    ],
    dims={"batch": (1, 3), "seq": (1, 32), "hidden": (1, 64), "vocab": (2, 600)},
    backends=[TensorParallel(2)],
    dtypes=DTYPES,
)
