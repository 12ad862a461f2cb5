"""transformers' Llama block against a port to Flax, and against four ports that each have a classic fault."""

import importlib
from typing import Any

import pytest
import torch
from torch import Tensor

import parity
from parity_jax import Jax


def config() -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = {"hidden_act": "gelu", "rms_norm_eps": 1e-5, "attn_implementation": "eager"}
    return pytest.importorskip("transformers").LlamaConfig(**sizes, **options)


def llama() -> Any:
    return importlib.import_module("transformers.models.llama.modeling_llama")


def block() -> Any:
    settings = config()
    return llama().LlamaDecoderLayer(settings, 0)


def causally(block: Any, x: Tensor) -> Any:
    length = x.shape[1]
    rotary = llama().LlamaRotaryEmbedding(config())(x, torch.arange(length)[None])
    mask = torch.full((length, length), torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)
    return block(x, attention_mask=mask[None, None], position_embeddings=rotary)


def forgetting_to_transpose(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The square matrix fits either way round, so nothing complains."""
    return {
        name.replace(".weight", ".kernel" if weight.ndim == 2 else ".scale"): weight if "o_proj" in name else weight.t()
        for name, weight in weights.items()
    }


def case(name: str, fault: str | None = None, weights: Any = None, **changes: bool) -> parity.Case:
    def ported() -> Any:
        pytest.importorskip("flax")
        return importlib.import_module("flax_llama").Block(config(), **changes)

    inputs = parity.normal("batch seq 32")
    return parity.Case(name, block, ported, inputs, call={"reference": causally}, weights=weights, known_fault=fault)


llama_block = parity.Suite(
    cases=[case("flax")],
    dims={"batch": (1, 3), "seq": (1, 24)},
    backends=[Jax()],
    dtypes=[torch.float32, torch.bfloat16],
    max_examples=4,
)
porting_faults = parity.Suite(
    cases=[
        case("tanh_gelu", "JAX's GELU is the tanh approximation by default, and torch's is exact", tanh_gelu=True),
        case("default_epsilon", "Flax's norms add 1e-6 by default, and this model 1e-5", default_epsilon=True),
        case("interleaved_rotary", "the rotary embedding pairs neighbouring channels", interleaved=True),
        case("untransposed", "a square kernel is not transposed", forgetting_to_transpose),
    ],
    dims={"batch": 2, "seq": 8},
    # The epsilon shows on small inputs, which this seed draws.
    examples=[{"seed": 1}],
    backends=[Jax()],
    max_examples=0,
)
