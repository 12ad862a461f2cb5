"""Training loops as torch's own recipes write them."""

import copy

import pytest
import torch
from torch import nn

import parity
from parity_tp import TensorParallel


def plain_step(model, optimizers, x):
    model.zero_grad()
    (loss := model(x).square().mean()).backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss


@pytest.mark.parametrize("rate", [1e-2, 2e-2])
def test_a_scaler_decides_for_each_optimizer(rate):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)), 100 * torch.randn(8, 16)
    model[0].weight.data /= 100

    def optimizers(model, rate=1e-2):
        return [torch.optim.SGD(model[0].parameters(), 1e-5), torch.optim.SGD(model[2].parameters(), rate)]

    def scaled_step(model, held, x):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        held[1].scale(loss).backward()
        for optimizer in held[0]:
            held[1].step(optimizer)
        held[1].update()
        return loss

    makers = {"reference": optimizers, "candidate": lambda m: (optimizers(m, rate), torch.amp.GradScaler("cpu"))}
    training = parity.Training(makers, {"reference": plain_step, "candidate": scaled_step}, 6)
    result = parity.check(model, copy.deepcopy(model), x, training=training, noise=parity.Noise(autocast=torch.float16))
    assert result.status == ("passed" if rate == 1e-2 else "failed"), result
    assert "scaler skipped step 1" in result.describe()


@pytest.mark.parametrize(("second", "status"), [(0.999, "passed"), (0.99, "failed")])
def test_betas_may_be_tensors(second, status):
    makers = {
        "reference": lambda m: [torch.optim.Adam(m.parameters(), betas=(torch.tensor(0.9), torch.tensor(0.999)))],
        "candidate": lambda m: [torch.optim.Adam(m.parameters(), betas=(0.9, second), fused=True)],
    }
    model, training = nn.Linear(16, 32), parity.Training(makers, plain_step)
    assert parity.check(model, copy.deepcopy(model), torch.randn(8, 16), training=training).status == status


def on_two_ranks(make, **options):
    makers = {"reference": lambda model: [torch.optim.Adam(model.parameters())], "candidate": make}
    model, training = nn.Linear(16, 8), parity.Training(makers, plain_step, **options)
    return parity.check(model, copy.deepcopy(model), torch.randn(8, 16), training=training, backend=TensorParallel(2))


def test_flat_shards_are_refused_and_not_called_wrong():
    def wrapped(model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        return [torch.optim.Adam(model.parameters())]

    result = on_two_ranks(wrapped)
    assert result.status == "error"
    assert "fully_shard" in result.reason


def test_a_sharded_optimizer_is_gathered_to_be_saved():
    def sharded(model):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)]

    result = on_two_ranks(sharded, resume=True)
    assert result.passed, result


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.1, "failed")])
def test_an_input_may_be_in_float8(factor, status):
    inputs = torch.randn(4, 8), torch.randn(4, 8).to(torch.float8_e4m3fn)
    result = parity.check(lambda x, w: x * w.float(), lambda x, w: x * w.float() * factor, inputs)
    assert result.status == status, result
