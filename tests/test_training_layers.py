"""Training in half precision is judged layer by layer, so that a fault cannot hide in the whole model's rounding."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import parity
from parity_tp import TensorParallel


class Blurred(nn.Module):
    """Scales the gradient of every other channel up and of the rest down, so that the error has no slope."""

    by = 0.0

    def forward(self, x):
        y = x * 1
        if self.by and y.requires_grad:
            y.register_hook(lambda grad: grad * (1 + self.by * (-1) ** torch.arange(x.shape[-1])).to(grad))
        return y


def deep():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(48, 48), nn.GELU(), Blurred(), nn.LayerNorm(48)) for _ in range(6))
    return nn.Sequential(*blocks, nn.Linear(48, 8))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer, x, y, dtype=None, scale=1.0, flip=False, recompute=False, parts=1):
    x, y = (x.flip(0), y.flip(0)) if flip else (x, y)
    total = 0.0
    for rows, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = checkpoint(model, rows, use_reentrant=False) if recompute else model(rows)
            loss = F.cross_entropy(logits, labels) / parts
        (loss * scale).backward()
        total += loss.item()
    for weight in model.parameters():
        weight.grad /= scale
    optimizer.step()
    optimizer.zero_grad()
    return total


def trained(candidate, dtype=torch.bfloat16, layers=None, **how):
    steps = {"reference": step, "candidate": functools.partial(step, dtype=dtype, **how)}
    training, noise = parity.Training(sgd, steps, steps=2), parity.Noise(autocast=dtype)
    batch = torch.randn(32, 48), torch.randint(8, (32,))
    return parity.check(deep(), candidate, batch, training=training, noise=noise, layers=layers)


@pytest.mark.parametrize(
    "how", [{}, {"recompute": True}, {"parts": 2}, {"scale": 1024.0}, {"scale": 1024.0, "dtype": torch.float16}]
)
def test_layers_lower_the_floor(how):
    result = trained(deep(), **how)
    assert result.checks == ["training", "layers"], result
    assert result.detection_floor < 0.06
    assert result.detection_floor < trained(deep(), layers=False, **how).detection_floor / 2


def test_a_fault_below_the_floor_of_the_whole_model_is_named():
    wrong = deep()
    wrong[2][2].by = 0.04
    assert trained(wrong, layers=False).passed
    result = trained(wrong)
    assert result.failure.modules == ["2.2"], result
    assert result.failure.findings[0].kind == "first_backward"


@pytest.mark.parametrize("how", [{"flip": True}, {"scale": 3.0}])
def test_a_step_that_feeds_or_scales_otherwise_raises_no_alarm(how):
    assert trained(deep(), **how).passed


def test_a_moved_boundary_raises_no_alarm():
    moved = copy.deepcopy(deep())
    moved[4].register_forward_hook(lambda module, args, output: output * 2)
    moved[5][0].forward = lambda x, own=moved[5][0]: F.linear(x / 2, own.weight, own.bias)
    result = trained(moved)
    assert result.checks == ["training", "layers"], result
    assert result.passed


def test_ranks_that_average_their_gradients_are_judged_by_layers():
    def optimizer(model):
        return DistributedDataParallel(model), sgd(model)

    def on_ranks(model, state, x, y):
        return step(*state, *(t.chunk(2)[torch.distributed.get_rank()] for t in (x, y)), dtype=torch.bfloat16)

    result = parity.check(
        *(deep(), deep(), (torch.randn(32, 48), torch.randint(8, (32,)))),
        training=parity.Training(
            {"reference": sgd, "candidate": optimizer}, {"reference": step, "candidate": on_ranks}
        ),
        noise=parity.Noise(autocast=torch.bfloat16),
        backend=TensorParallel(mesh={"dp": 2}),
    )
    assert result.passed, result
    assert result.detection_floor < 0.06
