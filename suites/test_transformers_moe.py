"""transformers' fused experts and its expert parallelism, against its eager experts, with the auxiliary loss."""

from importlib import metadata
from typing import Any

import pytest
import torch

import parity
from checkpoints import PRELOAD, reloaded
from parity_moe import MoE


def eager(family: str, experts: int, top_k: int, inner: int) -> Any:
    transformers = pytest.importorskip("transformers")
    sizes = (
        {"num_local_experts": experts}
        if family == "mixtral"
        else {"num_experts": experts, "moe_intermediate_size": inner}
    )
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts_per_tok=top_k,
        output_router_logits=True,
        use_cache=False,
        **sizes,
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )


def fused(reference: Any, kernel: str) -> Any:
    reference.set_experts_implementation(kernel)
    return reference


def expert_parallel(reference: Any, dtype: torch.dtype, world_size: int, exchange: str) -> Any:
    config = pytest.importorskip("transformers.distributed").DistributedConfig
    if hasattr(config, "ep_implementation"):
        distributed = config(tp_size=world_size, ep_size=world_size, ep_implementation=exchange)
    else:  # transformers 5.17 has one way only.
        distributed = config(tp_size=world_size, enable_expert_parallel=True)
    return reloaded(reference, dtype=dtype, distributed_config=distributed, experts_implementation="batched_mm")


def suite(candidate: Any, backend: MoE, grid: dict[str, list[str]], **options: Any) -> parity.Suite:
    ids = {"input_ids": parity.token_ids("batch seq", vocab=64)}
    return parity.Suite(
        [parity.Case(candidate.__name__, eager, candidate, ids, **options)],
        dims={
            "batch": (1, 3),
            "seq": (1, 16),
            "experts": parity.Dim(4, 8, multiple_of="world_size"),
            "top_k": (1, 4),
            # torch's grouped product needs rows of whole 16-byte words.
            "inner": parity.Dim(8, 48, multiple_of=8),
        },
        grid=grid,
        examples=[{"batch": 2, "seq": 8, "experts": 8, "top_k": 2, "inner": 32}],
        backends=[backend],
        dtypes=[torch.float32, torch.bfloat16],
        max_examples=4,
    )


kernels = suite(fused, MoE(), {"family": ["mixtral", "qwen3_moe"], "kernel": ["batched_mm", "grouped_mm"]})
OLDEST = any(package.version.startswith("5.17.") for package in metadata.distributions(name="transformers"))
TWICE = "transformers 5.17 all-reduces the routing weights' gradient twice, in the router and in the experts"
RANKS, EXCHANGES = MoE(2, preload=PRELOAD), ["all_to_all", "all_reduce"]
FAULT = TWICE if OLDEST else None
ranks = suite(expert_parallel, RANKS, {"family": ["mixtral"], "exchange": EXCHANGES}, known_fault=FAULT)
# transformers all-reduces the whole `.grad` of Qwen3's q_norm and k_norm after each backward pass. Accumulated over two
# passes on two ranks, it is 1.5 times too large, which this suite shows once "calls" is varied too.
ranks_with_norms = suite(
    expert_parallel,
    RANKS,
    {"family": ["qwen3_moe"], "exchange": EXCHANGES},
    known_fault=FAULT,
    vary=["values", "strides"],
)
