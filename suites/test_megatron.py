"""megatron-core's column and row linears, embedding and loss. Install with `pip install --no-deps megatron-core`."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from parity_tp import TensorParallel


def megatron() -> Any:
    return pytest.importorskip("megatron.core", reason="needs megatron-core: pip install --no-deps megatron-core")


def initialize(world_size: int, mesh: object) -> None:
    # Asking for `mesh` has the default process group made first, which Megatron builds its own groups from.
    megatron().parallel_state.initialize_model_parallel(tensor_model_parallel_size=world_size)


def destroy() -> None:
    megatron().parallel_state.destroy_model_parallel()


def layer(name: str, world_size: int, *sizes: int, **options: Any) -> Any:
    config = megatron().ModelParallelConfig(tensor_model_parallel_size=world_size, use_cpu_initialization=True)
    return getattr(megatron().tensor_parallel, name)(*sizes, config=config, init_method=nn.init.zeros_, **options)


def column(narrow: int, wide: int, world_size: int) -> Any:
    return layer("ColumnParallelLinear", world_size, narrow, wide)


def row(narrow: int, wide: int, world_size: int) -> Any:
    return layer("RowParallelLinear", world_size, wide, narrow, bias=True, input_is_parallel=True, skip_bias_add=False)


def embedding(narrow: int, wide: int, world_size: int) -> Any:
    return layer("VocabParallelEmbedding", world_size, wide, narrow)


def loss_case(name: str, smoothing: float, known_fault: str | None = None) -> parity.Case:
    def reference(logits: Tensor, labels: Tensor) -> Tensor:
        # Megatron spreads the smoothing over the wrong labels only, and torch over all of them.
        spread = smoothing * logits.shape[-1] / (logits.shape[-1] - 1)
        return F.cross_entropy(logits.float().mT, labels, label_smoothing=spread, reduction="none")

    def candidate(logits: Tensor, labels: Tensor) -> Any:
        return megatron().tensor_parallel.vocab_parallel_cross_entropy(logits, labels, smoothing)

    inputs = parity.normal("seq batch wide"), parity.token_ids("seq batch", vocab="wide")
    layout = {"input[0]": parity.Sharded(-1)}
    return parity.Case(
        name,
        lambda: reference,
        lambda: candidate,
        inputs,
        layout=layout,
        overwrites=["input[0]"],  # Megatron turns the logits into probabilities in place, to save memory.
        known_fault=known_fault,
    )


# The linears return their output and a bias that is yet to be added.
OUTPUT: Any = {"candidate": lambda module, x: module(x)[0]}
ROWS, FEATURES = parity.Sharded(0), parity.Sharded(-1)

layers = parity.Suite(
    cases=[
        parity.Case(
            "column",
            lambda narrow, wide: nn.Linear(narrow, wide),
            column,
            parity.normal("seq batch narrow"),
            call=OUTPUT,
            layout={"weight": ROWS, "bias": ROWS, "output": FEATURES},
        ),
        parity.Case(
            "row",
            lambda narrow, wide: nn.Linear(wide, narrow),
            row,
            parity.normal("seq batch wide"),
            call=OUTPUT,
            layout={"weight": FEATURES, "input": FEATURES},
        ),
        parity.Case(
            "embedding",
            lambda narrow, wide: nn.Embedding(wide, narrow),
            embedding,
            parity.token_ids("batch seq", vocab="wide"),
            layout={"weight": ROWS},
        ),
        loss_case("cross_entropy", 0.0),
        loss_case("label_smoothing", 0.1, known_fault="Label smoothing uses each rank's shard of the vocabulary alone"),
    ],
    # Megatron refuses a size that the ranks do not divide.
    dims={"batch": (1, 4), "seq": (1, 64), "narrow": (1, 256), "wide": parity.Dim(4, 600, multiple_of="world_size")},
    examples=[{"batch": 1, "seq": 128, "narrow": 256, "wide": 512}],
    backends=[TensorParallel(2, setup=initialize, teardown=destroy, preload=["megatron.core"])],
    dtypes=[torch.float32, torch.bfloat16],
)
