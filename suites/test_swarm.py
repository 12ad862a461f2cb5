"""Blocks and whole language models on a private hivemind swarm, against the same on one machine."""

from typing import Any

import pytest
import torch

import parity
from bloom import WIDTH, tiny_bloom
from parity.hf import pretrained
from parity_swarm import Swarm, load_blocks

DTYPES = [torch.float32, torch.bfloat16]
ALL = ["forward", "backward", "decode", "generate"]


def three_blocks(dtype: torch.dtype) -> Any:
    return load_blocks(tiny_bloom(), range(3, 6), dtype)


def chain(name: str = "bloom_3_to_5", **options: Any) -> parity.Case:
    inputs = {"inputs_embeds": parity.normal(f"batch seq {WIDTH}")}
    return parity.Case(name, three_blocks, three_blocks, inputs, **options)


SHAPES: dict[str, Any] = {"dims": {"batch": (1, 3), "seq": (1, 24)}, "max_examples": 5}
# The second holds 2.3 MiB of hidden states, which is more than one call may carry.
PINNED = [{"batch": 1, "seq": 1}, {"batch": 600, "seq": 16}]

blocks = parity.Suite([chain()], backends=[Swarm(2)], dtypes=DTYPES, examples=PINNED, **SHAPES)
compressed = parity.Suite([chain()], backends=[Swarm(2, compression="float16")], **SHAPES)
in_place_codec = parity.Suite(
    [chain(known_fault="Working in place, as it does on a server's replies, the codec loses the mean")],
    backends=[Swarm(2, compression="uniform_8bit")],
    dims={"batch": (1, 3), "seq": (2, 24)},
)


def bloom(dtype: torch.dtype) -> Any:
    return pretrained(tiny_bloom(), dtype=dtype, use_cache=False)


def llama() -> Any:
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


PROMPTS = {
    "input_ids": parity.token_ids("batch seq", 64),
    "attention_mask": parity.padding_mask("batch seq", side="left"),
}
tiny_models = parity.Suite(
    [parity.Case(model.__name__, model, lambda reference: reference, PROMPTS, checks=ALL) for model in (bloom, llama)],
    dims={"batch": (1, 3), "seq": (1, 10)},
    examples=[{"batch": 2, "seq": 7}],
    backends=[Swarm(2)],
    dtypes=DTYPES,
    max_examples=2,
)

NAME = "distilbert/distilgpt2"
distilgpt2 = parity.Suite(
    cases=[
        parity.Case(
            "cat_on_a_mat",
            reference=lambda dtype: pretrained(NAME, skip_if_unreachable=True, dtype=dtype, use_cache=False),
            candidate=lambda reference: reference,
            inputs=lambda: pretrained(NAME, "AutoTokenizer", skip_if_unreachable=True)(
                "A cat sat on a mat", return_tensors="pt"
            ),
            checks=["forward", "decode", "generate"],
        )
    ],
    backends=[Swarm(2)],
    dtypes=DTYPES,
    max_examples=1,
)
