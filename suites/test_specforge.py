"""SpecForge's hand-sharded LM head and embedding. Install with `pip install --no-deps specforge`."""

import os
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

import parity
from parity_tp import TensorParallel


def specforge(module: str) -> Any:
    return pytest.importorskip(f"specforge.{module}", reason="needs SpecForge: pip install --no-deps specforge")


def init_distributed(world_size: int, device: torch.device, transport: str) -> None:
    os.environ["SPECFORGE_DEVICE"] = device.type
    # SpecForge always asks for NCCL on CUDA, which needs a GPU for each rank. Its layers work over any transport.
    connect = dist.init_process_group
    with mock.patch.object(dist, "init_process_group", lambda backend, **options: connect(transport, **options)):
        specforge("distributed").init_distributed(tp_size=world_size)


def destroy_distributed() -> None:
    specforge("distributed").destroy_distributed()


def native_head(hidden: int, vocab: int, bias: bool) -> nn.Module:
    return nn.Linear(hidden, vocab, bias=bias)


def parallel_head(reference: nn.Linear, hidden: int, vocab: int, bias: bool) -> Any:
    head = specforge("layers").ParallelLMHead(hidden, vocab, bias=bias)
    head.load_state_dict(reference.state_dict())
    return head


def native_embedding(hidden: int, vocab: int) -> nn.Module:
    return nn.Embedding(vocab, hidden)


def parallel_embedding(reference: nn.Embedding, hidden: int, vocab: int) -> Any:
    embedding = specforge("layers").VocabParallelEmbedding(vocab, hidden)
    embedding.load_state_dict(reference.state_dict())
    return embedding


class Tied(nn.Module):
    def __init__(self, embedding: Any, head: Any) -> None:
        super().__init__()
        self.embedding, self.head = embedding, head
        self.head.weight = self.embedding.weight

    def forward(self, ids: Tensor, **options: bool) -> Any:
        return self.head(self.embedding(ids), **options)


def native_tied(hidden: int, vocab: int, bias: bool) -> nn.Module:
    return Tied(native_embedding(hidden, vocab), native_head(hidden, vocab, bias))


def parallel_tied(reference: Tied, hidden: int, vocab: int, bias: bool) -> nn.Module:
    def summed(grad: Tensor) -> Tensor:
        dist.all_reduce(total := grad.clone())
        return total

    def sum_gradient(_: nn.Module, args: tuple[Tensor]) -> None:
        # The head leaves it to its caller to sum the gradient of its input over the ranks.
        if args[0].requires_grad:
            args[0].register_hook(summed)

    tied = Tied(
        parallel_embedding(reference.embedding, hidden, vocab), parallel_head(reference.head, hidden, vocab, bias)
    )
    tied.head.register_forward_pre_hook(sum_gradient)
    return tied


X, IDS = parity.normal("batch seq hidden"), parity.token_ids("batch seq")
BY_VOCAB: dict[str, Any] = dict.fromkeys(["*weight", "*bias"], parity.Sharded(0, uneven="pad"))
LOCAL_LOGITS: dict[str, Any] = BY_VOCAB | {"output": parity.Sharded(-1, uneven="pad"), "grad(input)": parity.Partial()}
GATHERED: dict[str, Any] = {"layout": BY_VOCAB, "call": {"candidate": lambda head, x: head(x, gather_output=True)}}
INFERENCE = ["forward", "replicas", "round_trip"]


def suite(cases: list[parity.Case], world_sizes: list[int], **grid: list[bool]) -> parity.Suite:
    return parity.Suite(
        cases,
        dims={"batch": (1, 4), "seq": (1, 128), "hidden": (1, 256), "vocab": (2, 600)},
        grid=grid,
        examples=[{"batch": 1, "seq": 128, "hidden": 256, "vocab": vocab} for vocab in (512, 377)],
        backends=[
            TensorParallel(size, setup=init_distributed, teardown=destroy_distributed, preload=["specforge.layers"])
            for size in world_sizes
        ],
        dtypes=[torch.float32, torch.bfloat16],
        max_examples=10,
    )


head = suite(
    [
        parity.Case("local_logits", native_head, parallel_head, X, layout=LOCAL_LOGITS),
        parity.Case("gathered", native_head, parallel_head, X, checks=INFERENCE, **GATHERED),
        parity.Case(
            "tied_local_logits", native_tied, parallel_tied, IDS, layout=BY_VOCAB | {"output": LOCAL_LOGITS["output"]}
        ),
        parity.Case("tied_gathered", native_tied, parallel_tied, IDS, checks=INFERENCE, **GATHERED),
    ],
    world_sizes=[1, 2],
    bias=[True, False],
)

WEIGHT = {"weight": parity.Sharded(0, uneven="pad")}
embedding = suite([parity.Case("vocab_parallel", native_embedding, parallel_embedding, IDS, layout=WEIGHT)], [1, 2])

DETACHED = "With gather_output=True on several ranks, the logits are cut off from autograd"
gathered_training = suite(
    [parity.Case("gathered", native_head, parallel_head, X, known_fault=DETACHED, **GATHERED)], [2], bias=[True]
)
