"""Training in half precision: weights that hardly move, master weights and gradient scalers."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from training_loops import adamw, batch, diagnosis, network, step, trained


def test_an_optimizer_that_never_steps_fails_in_bfloat16():
    slow = functools.partial(adamw, lr=1e-7)

    def idle(model, optimizer, x, y):
        F.mse_loss(model(x), y).backward()
        optimizer.zero_grad()

    assert "never steps" in diagnosis(trained(slow, idle, reference=(slow, step), dtype=torch.bfloat16))


def test_weights_that_bfloat16_does_not_move_show_nothing():
    slow = functools.partial(adamw, lr=1e-8)
    result = trained(slow, reference=(slow, step), dtype=torch.bfloat16)
    assert result.status == "inconclusive"
    assert "does not move its weights" in result.reason
    usual = functools.partial(adamw, lr=1e-3)
    result = trained(usual, reference=(usual, step), model=nn.Sequential(network(), nn.LayerNorm(3)), dtype="bfloat16")
    assert result.passed, result
    assert any("also ran in float32" in note for note in result.notes)


def with_masters(model, lr=1e-4):
    return torch.optim.AdamW([weight.detach().float().requires_grad_() for weight in model.parameters()], lr)


def step_on_masters(model, optimizer, x, y, copies_back=True, rounded=lambda master: master):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    pairs = list(zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True))
    for weight, master in pairs:
        master.grad, weight.grad = weight.grad.float(), None
    optimizer.step()
    for weight, master in pairs if copies_back else ():
        weight.data.copy_(rounded(master.detach()))
    return loss


def test_master_weights_show_what_bfloat16_hides():
    options = {"reference": (with_masters, step_on_masters), "dtype": torch.bfloat16}
    result = trained(with_masters, **options)
    assert result.passed, result
    assert max(t.allowed for t in result.tensors if t.tensor.startswith("update")) < 0.01
    assert "1.05 times too large" in diagnosis(trained(functools.partial(with_masters, lr=1.05e-4), **options))
    stale = functools.partial(step_on_masters, copies_back=False)
    assert "not copied back" in diagnosis(trained(with_masters, stale, **options))


def truncated(master, dither=0):
    return ((master.view(torch.int32) + dither) & -(2**16)).view(torch.float32)


def stochastic(master):
    return truncated(master, torch.randint(2**16, master.shape, dtype=torch.int32))


def test_master_weights_may_be_rounded_stochastically_but_not_truncated():
    def checked(ours, theirs):
        ours, theirs = (functools.partial(step_on_masters, rounded=way) for way in (ours, theirs))
        return trained(with_masters, theirs, reference=(with_masters, ours), dtype=torch.bfloat16, steps=2)

    assert "at the update: the master weights are truncated" in diagnosis(checked(torch.clone, truncated))
    assert checked(torch.clone, stochastic).passed
    assert checked(truncated, truncated).passed


def with_scaler(model, scale=2.0**18, **options):
    return adamw(model, **options), torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=0.01)


def scaled_step(model, prepared, x, y, unscales=True, half=True):
    optimizer, scaler = prepared
    with torch.autocast("cpu", torch.float16, enabled=half):
        loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    if unscales:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 100.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("fused", [False, True])
def test_the_reference_skips_the_steps_that_a_scaler_skips(fused):
    make = functools.partial(with_scaler, scale=2.0**21, fused=fused)
    result = trained(make, scaled_step, noise=parity.Noise(autocast=torch.float16))
    assert result.passed, result
    assert "The candidate's gradient scaler skipped step 1, and so did the reference." in result.notes
    assert not any("no state named" in note for note in result.notes)
    assert trained(make, reference=(make, scaled_step)).passed


class Normalized(nn.Linear):
    """Where it is `naive`, a row of zeros has a gradient of NaN."""

    def __init__(self, naive):
        torch.manual_seed(0)
        super().__init__(6, 3, bias=False)
        self.naive = naive

    def forward(self, x):
        y = super().forward(x).float()
        return y / (1 + (y.square().sum(-1, True).sqrt() if self.naive else y.norm(dim=-1, keepdim=True)))


@pytest.mark.parametrize(("half", "scale"), [(False, 2.0**10), (True, 2.0**21)], ids=["float32", "float16"])
def test_a_scaler_does_not_hide_a_gradient_of_nan(half, scale):
    make, take_step = functools.partial(with_scaler, scale=scale), functools.partial(scaled_step, half=half)
    batches = [batch() for _ in range(3)]
    batches[1][0][-1] = 0
    options = {"reference": (make, take_step), "candidate": Normalized(naive=True), "args": batches}
    text = diagnosis(trained(make, model=Normalized(naive=False), **options))
    assert "step 2, at the gradient: for the gradient of weight, the candidate has NaN" in text
    assert trained(make, model=Normalized(naive=True), **options).passed


def test_an_overflow_in_a_gradient_penalty_is_excused():
    def penalized(model, prepared, x, y):
        optimizer, scaler = prepared
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            loss = F.mse_loss(model(x), y)
        (grad,) = torch.autograd.grad(scaler.scale(loss), model[0].weight, create_graph=True)
        scaler.scale(loss + (grad / scaler.get_scale()).square().sum()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    def unscaled(model):
        return adamw(model), torch.amp.GradScaler("cpu", enabled=False)

    make, noise = functools.partial(with_scaler, scale=2.0**21), parity.Noise(autocast=torch.float16)
    result = trained(make, reference=(unscaled, penalized), noise=noise)
    assert result.passed, result
    assert any("skipped step 1" in note for note in result.notes)


def test_clipping_before_unscaling_fails():
    make = functools.partial(with_scaler, scale=2.0**12)
    result = trained(make, functools.partial(scaled_step, unscales=False), reference=(make, scaled_step))
    assert "step 1, at the clipping" in diagnosis(result)


def test_a_run_whose_steps_are_all_skipped_shows_nothing():
    result = trained(functools.partial(with_scaler, scale=2.0**60), scaled_step, noise=parity.Noise(autocast="float16"))
    assert result.status == "inconclusive"
    assert "lower its init_scale" in result.reason


def test_a_step_that_is_skipped_without_a_scaler_is_a_fault():
    def overflowing(model, optimizer, x, y):
        (F.mse_loss(model(x), y) * torch.inf).backward()
        optimizer.zero_grad()

    assert "Its gradients were not finite" in diagnosis(trained(candidate_step=overflowing))


def test_a_declared_wire_also_holds_in_training():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)),
        torch.randn(32, 16),
    )

    def step(module, optimizer, x):
        module(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def check(factor, **options):
        served = copy.deepcopy(model)
        served[1].register_forward_hook(lambda _, __, out: factor * out.bfloat16().float())
        loop = parity.Training(optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.1), step=step)
        return parity.check(model, served, x, training=loop, **options).status

    noise = parity.Noise(wire=0.003, wire_after=["1"])
    assert (check(1), check(1, noise=noise), check(1.1, noise=noise)) == ("failed", "passed", "failed")
