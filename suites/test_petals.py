"""The real Petals client against the local model. PARITY_PETALS_PYTHON names an interpreter that has Petals.

By default this starts a private swarm for a tiny BLOOM. For your own: INITIAL_PEERS has its addresses, MODEL_NAME the
served checkpoint, REF_NAME the reference's if that is another, and BLOCK_UID the first of three blocks to chain.
"""

import os
from typing import Any

import torch

import parity
from bloom import tiny_bloom
from parity.hf import pretrained
from parity_swarm import Petals, load_blocks

PEERS = os.environ.get("INITIAL_PEERS", "")
PREFIX, _, FIRST = os.environ.get("BLOCK_UID", "3").rpartition(".")


def served() -> str:
    return os.environ.get("MODEL_NAME") or tiny_bloom()


def local() -> str:
    return os.environ.get("REF_NAME") or served()


def span() -> range:
    return range(pretrained(local(), "AutoConfig").num_hidden_layers)[int(FIRST) :][:3]


def hidden_states(batch: int, seq: int) -> Any:
    return {"inputs_embeds": parity.normal((batch, seq, pretrained(local(), "AutoConfig").hidden_size))}


def tokens(batch: int, seq: int) -> Any:
    return {"input_ids": parity.token_ids((batch, seq), pretrained(local(), "AutoConfig").vocab_size)}


def model(dtype: torch.dtype) -> Any:
    return pretrained(local(), dtype=dtype, use_cache=False)


def whole(*checks: str, known_fault: str | None = None) -> parity.Case:
    return parity.Case("whole", model, served, tokens, checks=checks, known_fault=known_fault)


chain = parity.Case(
    "chain",
    reference=lambda dtype: load_blocks(local(), span(), dtype),
    candidate=lambda: (served(), span()),
    inputs=hidden_states,
    checks=["forward", "backward", "decode"],
)

petals = parity.Suite(
    [chain, whole("forward", "backward", "decode", "generate")],
    dims={"batch": (1, 3), "seq": (1, 10)},
    examples=[{"batch": 2, "seq": 7}],
    backends=[Petals(2, initial_peers=PEERS, dht_prefix=PREFIX or None)],
    dtypes=[torch.float32, torch.bfloat16],
    max_examples=3,
)
BROKEN = (
    "In Petals 2.2.0 the session on the spare server starts at position 0, and refuses the history that it is given"
)
failover = parity.Suite(
    [whole("forward", "decode", known_fault=BROKEN)],
    dims={"batch": 2, "seq": 7},
    backends=[Petals(2, failover=True)],
    max_examples=1,
)
