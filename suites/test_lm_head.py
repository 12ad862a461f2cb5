"""A column-parallel LM head on DTensor, against nn.Linear."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import parity
from parity_tp import TensorParallel


def head(hidden: int, vocab: int, bias: bool) -> nn.Module:
    return nn.Linear(hidden, vocab, bias=bias)


def sharded_head(reference: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return parallelize_module(reference, mesh, ColwiseParallel(output_layouts=Replicate()))


lm_head = parity.Suite(
    cases=[parity.Case("colwise", reference=head, candidate=sharded_head, inputs=parity.normal("batch seq hidden"))],
    dims={"batch": (1, 4), "seq": (1, 128), "hidden": parity.Dim(8, 256, multiple_of=8), "vocab": (2, 600)},
    grid={"bias": [True, False]},
    examples=[{"batch": 1, "seq": 128, "hidden": 256, "vocab": vocab} for vocab in (512, 377)],
    backends=[TensorParallel(world_size=1), TensorParallel(world_size=2)],
    dtypes=[torch.float32, torch.bfloat16],
)
