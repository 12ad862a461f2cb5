"""transformers shards a model while it loads, so drawn weights have to go through a checkpoint."""

import tempfile
from typing import Any

import pytest

from parity.hf import pretrained

# Ranks start sooner if these were imported before they are forked.
PRELOAD = [
    "transformers.models.auto.modeling_auto",
    *(f"transformers.models.{family}.modeling_{family}" for family in ("llama", "mixtral", "qwen3_moe")),
]


def reloaded(reference: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        reference.config.save_pretrained(folder)
        pytest.importorskip("safetensors.torch").save_model(reference, f"{folder}/model.safetensors")
        return pretrained(folder, **options)
