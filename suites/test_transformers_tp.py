"""transformers' own tensor parallelism, on a tiny Llama and on a pretrained model."""

from typing import Any

import pytest
import torch

import parity
from checkpoints import PRELOAD, reloaded
from parity.hf import pretrained
from parity_tp import TensorParallel

DTYPES = [torch.float32, torch.bfloat16]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Three ranks hold three heads each, and one key-value head. Together they must agree.", "Do they?"]


def tiny_llama(kv_heads: int, inner: int, vocab: int, tied: bool) -> Any:
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=16 * kv_heads,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=2 * kv_heads,
        num_key_value_heads=kv_heads,
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def sharding(dtype: torch.dtype, world_size: int) -> dict[str, Any]:
    config = pytest.importorskip("transformers.distributed").DistributedConfig(tp_size=world_size)
    return {"dtype": dtype, "use_cache": False, "distributed_config": config}


def sharded_llama(reference: Any, dtype: torch.dtype, world_size: int) -> Any:
    return reloaded(reference, **sharding(dtype, world_size))


PROMPTS = {"input_ids": parity.token_ids("batch seq"), "attention_mask": parity.padding_mask("batch seq")}
llama = parity.Suite(
    cases=[parity.Case("tiny_llama", tiny_llama, sharded_llama, PROMPTS)],
    dims={
        "batch": (1, 3),
        "seq": (1, 24),
        "kv_heads": parity.Dim(1, 4, multiple_of="world_size"),
        "inner": parity.Dim(2, 96, multiple_of="world_size"),
        "vocab": parity.Dim(2, 400, multiple_of="world_size"),
    },
    grid={"tied": [False, True]},
    examples=[{"batch": 2, "seq": 16, "kv_heads": 2, "inner": 64, "vocab": 512}],
    backends=[TensorParallel(2, preload=PRELOAD)],
    dtypes=DTYPES,
    max_examples=8,
)


def text(batch: int, seq: int) -> Any:
    tokenizer = pretrained(SMOL, "AutoTokenizer", skip_if_unreachable=True)
    return tokenizer(TEXTS[:batch], max_length=seq, truncation=True, padding=True, return_tensors="pt")


smollm2 = parity.Suite(
    cases=[
        parity.Case(
            "pretrained",
            reference=lambda dtype: pretrained(
                SMOL, skip_if_unreachable=True, dtype=dtype, use_cache=False, attn_implementation="eager"
            ),
            candidate=lambda dtype, world_size: pretrained(
                SMOL, skip_if_unreachable=True, **sharding(dtype, world_size)
            ),
            inputs=text,
        )
    ],
    dims={"batch": (1, 2), "seq": (1, 20)},
    examples=[{"batch": 2, "seq": 16}],
    backends=[TensorParallel(3, preload=PRELOAD)],
    dtypes=DTYPES,
    max_examples=1,
)
