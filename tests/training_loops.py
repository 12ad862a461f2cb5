"""A small model and a plain loop, against which the tests of `parity.Training` check other loops."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import parity


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def batch():
    return torch.randn(8, 6), torch.randn(8, 3)


def adamw(model, lr=1e-2, **options):
    return torch.optim.AdamW(model.parameters(), lr, **options)


def step(model, optimizer, x, y, scale=1.0):
    loss = F.mse_loss(model(x), y)
    (loss * scale).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def trained(optimizer=adamw, candidate_step=None, *, reference=(adamw, step), model=None, args=None, **options):
    """Checks a loop against the `reference` one, on two copies of one model."""
    model = model or network()
    resuming = {key: options.pop(key) for key in ("steps", "resume", "save", "load") if key in options}
    training = parity.Training(
        {"reference": reference[0], "candidate": optimizer},
        {"reference": reference[1], "candidate": candidate_step or reference[1]},
        **resuming,
    )
    candidate = options.pop("candidate", None) or copy.deepcopy(model)
    return parity.check(model, candidate, args or batch(), training=training, **options)


def diagnosis(result):
    assert result.status == "failed", result
    return " ".join(finding.text for finding in result.failure.findings)
