"""transformers shards a model while it loads, so drawn weights have to go through a checkpoint."""

import tempfile
from typing import Any

import pytest

from parity.hf import pretrained


def reloaded(reference: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        reference.config.save_pretrained(folder)
        pytest.importorskip("safetensors.torch").save_model(reference, f"{folder}/model.safetensors")
        return pretrained(folder, **options)
