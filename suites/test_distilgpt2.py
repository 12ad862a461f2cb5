"""Pretrained distilgpt2 on real text: fused (sdpa) attention against eager attention."""

from typing import Any

import torch

import parity
from parity.hf import pretrained

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A cat sat on a mat, and it stayed there until the sun had crossed the kitchen floor and climbed the far wall. "
    "Nobody in the house thought of moving it, least of all the dog, who had tried that once.",
    "Floating-point addition is not associative, so two correct programs may disagree.",
    "Hello there.",
]


def eager(dtype: torch.dtype) -> Any:
    return pretrained(NAME, skip_if_unreachable=True, dtype=dtype, attn_implementation="eager", use_cache=False)


def sdpa(dtype: torch.dtype) -> Any:
    return pretrained(NAME, skip_if_unreachable=True, dtype=dtype, attn_implementation="sdpa", use_cache=False)


def text(batch: int, seq: int) -> Any:
    tokenizer = pretrained(NAME, "AutoTokenizer", skip_if_unreachable=True, pad_token="<|endoftext|>")
    return tokenizer(TEXTS[:batch], max_length=seq, truncation=True, padding=True, return_tensors="pt")


distilgpt2 = parity.Suite(
    cases=[parity.Case("sdpa", reference=eager, candidate=sdpa, inputs=text)],
    dims={"batch": (1, 3), "seq": (1, 48)},
    examples=[{"batch": 3, "seq": 24}, {"batch": 1, "seq": 48}],
    max_examples=2,
    dtypes=[torch.float32, torch.bfloat16],
)
