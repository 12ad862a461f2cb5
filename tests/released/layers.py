"""The factories that the released TOML suite and replay bundle name."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, hidden, factor=1.0):
        super().__init__()
        self.up, self.down, self.factor = nn.Linear(hidden, 4), nn.Linear(4, 3), factor

    def forward(self, x, settings=None):
        return self.down(self.factor * self.up(x).tanh())


def plain(hidden):
    return Block(hidden)


def scaled(hidden):
    return Block(hidden, 1.5)


def inputs(rows, hidden):
    return torch.randn(rows, hidden), {"scale": 0.5, "limit": float("inf"), 3: [None, (True, "text")], "own": object()}
