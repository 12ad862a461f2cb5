"""Cached decoding and greedy generation against the full forward pass, for each kind of cache in transformers."""

from typing import Any

import pytest
import torch

import parity
from checkpoints import PRELOAD, reloaded
from parity.hf import pretrained
from parity_tp import TensorParallel

DTYPES = [torch.float32, torch.bfloat16]
CHECKS = ["forward", "decode", "generate"]
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
SIZES: dict[str, dict[str, Any]] = {
    "llama": ATTENTION,
    "mistral": ATTENTION | {"sliding_window": 4},
    "mamba": {"state_size": 8},
    "mamba2": {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
    "bamba": ATTENTION | MAMBA | {"attn_layer_indices": [1]},
}


def tiny(family: str, candidate: Any = lambda reference: reference, **options: Any) -> parity.Case:
    def model() -> Any:
        transformers = pytest.importorskip("transformers")
        shared = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False}
        config = transformers.AutoConfig.for_model(family, **shared, **SIZES[family])
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    return parity.Case(
        family, model, candidate, {"input_ids": parity.token_ids("batch seq", 64)}, checks=CHECKS, **options
    )


def sharded(reference: Any, dtype: torch.dtype, world_size: int) -> Any:
    config = pytest.importorskip("transformers.distributed").DistributedConfig(tp_size=world_size)
    return reloaded(reference, dtype=dtype, distributed_config=config)


SHAPES: dict[str, Any] = {
    "dims": {"batch": (1, 3), "seq": (1, 12)},
    "examples": [{"batch": 2, "seq": 9}],
    "max_examples": 3,
}
RESTART = "Without explicit position ids, each cached step starts again at position 0"
FORGETS = "A cached step of several tokens scans from a state of zeros"

caches = parity.Suite([tiny("llama"), tiny("mistral"), tiny("mamba2")], dtypes=DTYPES, **SHAPES)
ranks = parity.Suite([tiny("llama", sharded)], backends=[TensorParallel(2, preload=PRELOAD)], dtypes=DTYPES, **SHAPES)
faults = parity.Suite([tiny("bamba", known_fault=RESTART), tiny("mamba", known_fault=FORGETS)], **SHAPES)

NAME = "distilbert/distilgpt2"
distilgpt2 = parity.Suite(
    cases=[
        parity.Case(
            "sdpa",
            reference=lambda dtype: pretrained(
                NAME, skip_if_unreachable=True, dtype=dtype, attn_implementation="eager", use_cache=False
            ),
            candidate=lambda dtype: pretrained(
                NAME, skip_if_unreachable=True, dtype=dtype, attn_implementation="sdpa", use_cache=False
            ),
            inputs=lambda: pretrained(NAME, "AutoTokenizer", skip_if_unreachable=True)(
                "A cat sat on a mat", return_tensors="pt"
            ),
            checks=CHECKS,
        )
    ],
    dtypes=DTYPES,
    max_examples=1,
)
