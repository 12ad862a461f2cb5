"""A tiny Llama under torchao's quantization, against the same model with its original weights.

The reference goes on from the dequantized weights, so the kernels are judged at the precision of their arithmetic, and
the weights by what their format must lose. Each result also says what the format costs at the logits.

torchao's packed int4 kernels and its float8 activations need a GPU. Here int4 codes are stored one to a byte.
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch

import parity


def llama(hidden: int) -> Any:
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, tie_word_embeddings=True, **sizes))


def logits(model: Any, ids: torch.Tensor) -> Any:
    return {"logits": model(ids, use_cache=False).logits}


def quantized(name: str, config: Callable[[Any], Any], noise: parity.Noise) -> parity.Case:
    def candidate(reference: Any) -> Any:
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(reference, config(quantization))
        return reference

    inputs = parity.token_ids("batch seq", 96)
    return parity.Case(name, llama, candidate, inputs, call=logits, checks=["forward"], noise=noise)


torchao = parity.Suite(
    cases=[
        quantized("int8_weights", lambda ao: ao.Int8WeightOnlyConfig(), parity.Noise(weights="int8")),
        quantized(
            "int8_dynamic_activations",
            lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
            parity.Noise(weights="int8", activations="int8", per_token=True),
        ),
        quantized(
            "int4_groups",
            lambda ao: ao.IntxWeightOnlyConfig(vars(torch)["int4"], ao.PerGroup(32)),
            parity.Noise(weights="int4", group_size=32),
        ),
        quantized("float8_weights", lambda ao: ao.Float8WeightOnlyConfig(), parity.Noise(weights=torch.float8_e4m3fn)),
    ],
    dims={"batch": (1, 3), "seq": (1, 24), "hidden": [32, 64]},
    dtypes=[torch.float32, torch.bfloat16],
    max_examples=4,
)
