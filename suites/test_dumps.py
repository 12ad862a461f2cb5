"""An engine that knows nothing of torch, here a few lines of NumPy, is checked through the file that it saves."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import parity


def engine(weights: dict[str, Any], ids: Any) -> dict[str, Any]:
    """It runs one sequence, keeps no axis for the batch, and has its own names for what it computes."""
    saved = {"input": ids[None].astype(np.int32), "tok_embd": weights["0.weight"][ids]}
    centred = saved["tok_embd"] - saved["tok_embd"].mean(-1, keepdims=True)
    normed = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + np.float32(1e-5))
    saved["norm-0"] = normed * weights["1.weight"] + weights["1.bias"]
    saved["ffn_act-0"] = np.tanh(saved["norm-0"] @ weights["2.weight"].T + weights["2.bias"])
    return saved | {"output": saved["ffn_act-0"] @ weights["4.weight"].T + weights["4.bias"]}


def test_numpy_engine(tmp_path: Path) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 50))
    weights = {name: weight.numpy() for name, weight in model.state_dict().items()}
    np.savez(tmp_path / "engine.npz", **engine(weights, np.arange(3, 40, 3)))
    result = parity.assert_parity(model, parity.Dump(tmp_path / "engine.npz"))
    assert result.layers["paired"] == 3
