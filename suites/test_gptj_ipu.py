"""GPT-J's attention and MLP, sharded over IPUs in PopXL, against transformers'. The graphs are in gptj_popxl.py."""

from typing import Any

import pytest
import torch
from torch import nn

import parity
from parity_ipu import IPU, Graph

gptj = pytest.importorskip("transformers.models.gptj.modeling_gptj")
State = dict[str, torch.Tensor]


def attention(heads: int, head_size: int, rotary_dim: int) -> nn.Module:
    config = gptj.GPTJConfig(
        n_embd=heads * head_size, n_head=heads, rotary_dim=rotary_dim, n_positions=256, attn_implementation="eager"
    )
    layer: nn.Module = gptj.GPTJAttention(config, layer_idx=0)
    layer.rotary = gptj.GPTJRotaryEmbedding(config)
    return layer


def attend(layer: Any, x: torch.Tensor) -> Any:
    """The layer has neither positions nor a causal mask of its own."""
    seq = x.shape[1]
    causal = torch.full((seq, seq), -torch.inf).triu(1)
    return layer(x, layer.rotary(x, torch.arange(seq)[None]), causal)[0]


def mlp(hidden: int, inner: int) -> Any:
    return gptj.GPTJMLP(inner, gptj.GPTJConfig(n_embd=hidden, n_head=1))


def transposed(state: State) -> State:
    """torch stores a matrix as (out, in), and the graphs take (in, out)."""
    return {name: weight.t() for name, weight in state.items()}


def attention_to_hf(variables: State, heads: int, head_size: int, rotary_dim: int) -> tuple[nn.Module, State]:
    return attention(heads, head_size, rotary_dim), transposed(variables)


def mlp_to_hf(variables: State) -> State:
    return transposed(variables)


def on_ipus(*shards: int) -> list[IPU]:
    return [
        backend
        for device in ("ipu_hw", "emulator")
        for backend in (*(IPU(count, device) for count in shards), IPU(shards[0], device, partials="half"))
    ]


column, row = parity.Sharded(-1), parity.Sharded(0)
self_attention = parity.Suite(
    cases=[
        parity.Case(
            "by heads",
            reference=attention,
            candidate=Graph("gptj_popxl.py:attention", all_reduce=["output", "grad(input)"], export=attention_to_hf),
            inputs=parity.normal("batch seq heads*head_size"),
            call={"reference": attend},
            weights=transposed,
            layout={"out_proj": row, "*_proj": column},
        )
    ],
    dims={
        "batch": (1, 3),
        "seq": (1, 48),
        "heads": parity.Dim(1, 8, multiple_of="shards"),
        "head_size": (16, 32),
        "rotary_dim": parity.Dim(2, 16, multiple_of=2),
    },
    examples=[{"batch": 1, "seq": 128, "heads": 4, "head_size": 16, "rotary_dim": 16}],
    backends=on_ipus(4, 2, 1),
    dtypes=[torch.float32, torch.float16],
    max_examples=8,
)

feed_forward = parity.Suite(
    cases=[
        parity.Case(
            "column then row",
            reference=mlp,
            candidate=Graph(
                "gptj_popxl.py:mlp",
                all_reduce=["output", "grad(input)"],
                then="gptj_popxl.py:mlp_bias",
                export=mlp_to_hf,
            ),
            inputs=parity.normal("batch seq hidden"),
            weights=transposed,
            layout={"fc_in": column, "fc_out.weight": row},
        )
    ],
    dims={"batch": (1, 3), "seq": (1, 48), "hidden": (1, 96), "inner": parity.Dim(1, 384, multiple_of="shards")},
    backends=on_ipus(4, 2, 1),
    dtypes=[torch.float32, torch.float16],
    max_examples=8,
)
