"""A checkpoint of a six-block BLOOM with random weights, for the suites that serve one from disk."""

import atexit
import functools
import tempfile

import pytest
import torch

WIDTH = 64


@functools.cache
def tiny_bloom() -> str:
    transformers = pytest.importorskip("transformers")
    model = transformers.BloomModel(transformers.BloomConfig(vocab_size=64, hidden_size=WIDTH, n_layer=6, n_head=4))
    stream = torch.Generator().manual_seed(0)
    with torch.no_grad():
        # The stock weights are so small, and its biases so zero, that most faults would not show.
        for weight in model.parameters():
            weight += torch.randn(weight.shape, generator=stream) * (WIDTH**-0.5 if weight.ndim > 1 else 0.3)
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    # Petals looks for names that start with "h.", which only the model without its head has.
    model.save_pretrained(folder.name)
    return folder.name
