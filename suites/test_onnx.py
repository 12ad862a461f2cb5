"""ONNX graphs on onnxruntime: torch's own export, onnxruntime's quantizer, and a stranger's export of MiniLM."""

from collections.abc import Callable
from typing import Any

import pytest
from torch import nn

import parity
from parity.hf import pretrained
from parity_onnx import OnnxRuntime


def encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


exported = parity.Suite(
    cases=[parity.Case("encoder", encoder, encoder, parity.normal("batch seq 32"))],
    dims={"batch": (1, 4), "seq": (1, 40)},
    backends=[OnnxRuntime()],
    max_examples=10,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Two programs that round in other places can both be right.", "Which of them is?"]


def minilm() -> Any:
    return pretrained(MINILM, "AutoModel", skip_if_unreachable=True, attn_implementation="eager")


def texts() -> dict[str, Any]:
    return dict(pretrained(MINILM, "AutoTokenizer", skip_if_unreachable=True)(TEXTS, padding=True, return_tensors="pt"))


def published(file: str) -> Callable[[], str]:
    def fetch() -> str:
        hub = pytest.importorskip("huggingface_hub")
        try:
            return str(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
        except hub.errors.LocalEntryNotFoundError:
            raise parity.Skip(f"{file}.onnx is not in the cache and cannot be downloaded") from None

    return fetch


all_minilm = parity.Suite(
    cases=[parity.Case(file, minilm, published(file), texts) for file in ("model", "model_quantized")],
    backends=[OnnxRuntime()],
    max_examples=1,
)
