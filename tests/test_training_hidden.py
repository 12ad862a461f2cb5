"""Faults of training that a few steps do not show: behind clipping, in skipped steps, in averages and at random."""

import contextlib
import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import parity
from training_loops import adamw, batch, diagnosis, network, step, trained


def by_norm(parameters, limit=0.01):
    nn.utils.clip_grad_norm_(parameters, limit)


def by_hand(parameters):
    norm = torch.cat([weight.grad.flatten() for weight in parameters]).norm()
    for weight in parameters:
        weight.grad *= (0.01 / (norm + 1e-6)).clamp(max=1)


def by_tensor(parameters):
    for weight in parameters:
        weight.grad *= (1e-3 / weight.grad.norm()).clamp(max=1)


def clipped_step(model, optimizer, x, y, clip=by_norm, before=1, after=1, penalty=0, dtype=None):
    with torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext():
        loss = F.mse_loss(model(x), y)
    (loss * before).backward()
    for weight in model.parameters():
        weight.grad.mul_(after).add_(weight.detach(), alpha=2 * penalty)
    clip(list(model.parameters()))
    optimizer.step()
    optimizer.zero_grad()
    return loss


def clipping(ours=None, noise=None, **theirs):
    reference = adamw, functools.partial(clipped_step, **(ours or {}))
    return trained(adamw, functools.partial(clipped_step, **theirs), reference=reference, noise=noise)


@pytest.mark.parametrize("fault", [{"before": 8}, {"after": 2}, {"before": 0.5, "clip": by_hand}])
def test_a_factor_behind_clipping_fails(fault):
    assert "before clipping, its RMS is " in diagnosis(clipping(**fault))


def test_a_factor_behind_the_clipping_of_each_tensor_fails():
    assert "is 3 times the reference's" in diagnosis(clipping({"clip": by_tensor}, clip=by_tensor, before=3))


@pytest.mark.parametrize("rewrite", [{"clip": by_hand}, {"before": 4, "after": 0.25}], ids=["by hand", "divided later"])
def test_a_sound_rewrite_of_clipping_passes(rewrite):
    result = clipping(**rewrite)
    assert (result.passed, result.not_checked) == (True, {}), result
    assert "grad(0.weight) before clipping in step 3" in [tensor.tensor for tensor in result.tensors]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("limit", [0.1, 1e-4])
def test_damping_raises_no_false_alarm_under_autocast(dtype, limit):
    clip, noise = functools.partial(by_norm, limit=limit), parity.Noise(autocast=dtype)
    result = clipping({"clip": clip}, noise, clip=clip, dtype=dtype)
    assert result.passed, result
    assert clipping({"clip": clip}, noise, clip=clip, dtype=dtype, before=2).status == "failed"


def test_a_penalty_that_is_added_by_hand_is_not_blamed_for_the_damping():
    def penalized(model, optimizer, x, y):
        loss = F.mse_loss(model(x), y)
        (loss + 0.1 * sum(weight.square().sum() for weight in model.parameters())).backward()
        by_norm(model.parameters())
        optimizer.step(), optimizer.zero_grad()
        return loss

    result = trained(adamw, functools.partial(clipped_step, penalty=0.1), reference=(adamw, penalized))
    assert (result.passed, [*result.not_checked]) == (True, ["the gradients before clipping"]), result


def with_scaler(model):
    return adamw(model), torch.amp.GradScaler("cpu")


def scaled_step(model, prepared, x, y, factor=1.0):
    (optimizer, scaler), loss = prepared, F.mse_loss(model(x), y)
    scaler.scale(loss * (1 if x[-1].any() else factor)).backward()
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    return loss


def scaled_by_hand(model, prepared, x, y, factor=1.0):
    loss = F.mse_loss(model(x), y)
    (loss * (1 if x[-1].any() else factor) * 2**16).backward()
    if all(weight.grad.div_(2**16).isfinite().all() for weight in model.parameters()):
        prepared[0].step()
    prepared[0].zero_grad()
    return loss


@pytest.mark.parametrize("take_step", [scaled_step, scaled_by_hand])
def test_a_huge_gradient_in_a_skipped_step_fails(take_step):
    batches = [batch() for _ in range(3)]
    batches[1][0][-1] = 0
    wrong = functools.partial(take_step, factor=1e36)
    text = diagnosis(trained(with_scaler, wrong, reference=(with_scaler, take_step), args=batches))
    assert "step 2, at the gradient" in text
    assert "at a lower loss scale, its RMS is 1e+36 times the reference's" in text


def test_steps_that_only_the_reference_skips_are_no_pass():
    batches = [batch() for _ in range(3)]
    batches[2][0][-1] = 0
    reference = with_scaler, functools.partial(scaled_step, factor=1e36)
    result = trained(with_scaler, scaled_step, reference=reference, args=batches)
    assert (result.status, "only the reference's gradients overflowed in step 3" in result.reason) == (
        "inconclusive",
        True,
    )


def with_module(model, decay=0.9):
    return adamw(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))


class Shadow:
    """It keeps its average in a plain list, and begins it in the first step."""

    def __init__(self, decay):
        self.decay, self.weights = decay, []

    def update_parameters(self, model):
        self.weights = self.weights or [weight.detach().clone() for weight in model.parameters()]
        for average, weight in zip(self.weights, model.parameters(), strict=True):
            average.mul_(self.decay).add_(weight.detach(), alpha=1 - self.decay)


def with_list(model, decay=0.9):
    return adamw(model, fused=True), Shadow(decay)


def averaging_step(model, prepared, x, y, early=False):
    prepared[1].update_parameters(model) if early else None
    loss = step(model, prepared[0], x, y)
    None if early else prepared[1].update_parameters(model)
    return loss


AVERAGING = {"reference": (with_module, averaging_step)}


@pytest.mark.parametrize("make", [with_module, with_list])
def test_an_average_of_the_weights_is_compared(make):
    result = trained(make, **AVERAGING)
    assert (result.passed, result.not_checked) == (True, {}), result
    assert "average(0.weight) in step 3" in [tensor.tensor for tensor in result.tensors if tensor.informative]
    text = diagnosis(trained(functools.partial(make, decay=0.99), **AVERAGING))
    assert "step 2, at the average: the change in the average of all 4 parameters" in text
    assert "at the average" in diagnosis(trained(make, functools.partial(averaging_step, early=True), **AVERAGING))


def test_a_candidate_without_the_average_is_no_pass_until_that_is_waived():
    result = trained(adamw, step, **AVERAGING)
    assert (result.status, "ignore=['average(*)']" in result.reason) == ("inconclusive", True), result
    assert trained(adamw, step, ignore=["average(*)"], **AVERAGING).passed


def test_an_average_in_a_closure_is_compared():
    model = network()

    def stepping(decay):
        average = copy.deepcopy(model).requires_grad_(False)

        def take_step(trained, optimizer, x, y):
            loss = step(trained, optimizer, x, y)
            for kept, weight in zip(average.parameters(), trained.parameters(), strict=True):
                kept.lerp_(weight.detach(), 1 - decay)
            return loss

        return take_step

    assert trained(adamw, stepping(0.9), reference=(adamw, stepping(0.9)), model=model).passed
    assert "at the average" in diagnosis(trained(adamw, stepping(0.8), reference=(adamw, stepping(0.9)), model=model))


def test_momenta_that_are_kept_by_hand_are_no_average():
    def by_hand(model, momenta, x, y):
        (loss := F.mse_loss(model(x), y)).backward()
        for weight, momentum in zip(model.parameters(), momenta, strict=True):
            weight.data.add_(momentum.mul_(0.9).add_(weight.grad), alpha=-0.1)
            weight.grad = None
        return loss

    reference = lambda model: [torch.zeros_like(weight) for weight in model.parameters()], by_hand
    result = trained(lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9), step, reference=reference)
    assert result.passed, result


def save_two(model, prepared, folder):
    torch.save([model.state_dict(), prepared[0].state_dict()], folder / "state.pt")


def load_two(model, prepared, folder):
    for part, state in zip((model, prepared[0]), torch.load(folder / "state.pt"), strict=True):
        part.load_state_dict(state)


def test_a_checkpoint_must_keep_an_average_that_has_no_state_dict():
    def begun(model):
        prepared = with_list(model)
        prepared[1].update_parameters(model)
        return prepared

    assert trained(begun, reference=(begun, averaging_step), resume=True).passed
    result = trained(begun, reference=(begun, averaging_step), save=save_two, load=load_two)
    assert "not what was saved: average.0.weight" in diagnosis(result)


STREAMS = {
    "torch": (lambda: float(torch.rand(())), torch.get_rng_state, torch.set_rng_state),
    "numpy": (np.random.rand, np.random.get_state, np.random.set_state),
    "random": (lambda: random.random(), lambda: random.getstate(), lambda state: random.setstate(state)),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_a_checkpoint_must_restore_the_random_numbers_that_the_steps_draw(stream):
    def noisy_step(model, prepared, x, y):
        return step(model, prepared[0], x * (np.random.rand() if stream == "numpy" else STREAMS[stream][0]()), y)

    def save(model, prepared, folder):
        save_two(model, prepared, folder)
        torch.save(STREAMS[stream][1](), folder / "random.pt")

    def load(model, prepared, folder):
        load_two(model, prepared, folder)
        STREAMS[stream][2](torch.load(folder / "random.pt", weights_only=False))

    def resumed(take_step=noisy_step, **options):
        return trained(with_list, reference=(with_list, take_step), **options)

    assert f"not what was saved: random state.{stream}." in diagnosis(resumed(save=save, load=load_two))
    assert resumed(save=save, load=load).passed
    assert resumed(resume=True).passed
    assert resumed(save=save, load=load_two, ignore=["saved(random state*)"]).passed


def test_a_loop_that_seeds_each_step_or_draws_nothing_needs_no_random_state():
    def seeding_step(model, prepared, x, y):
        torch.manual_seed(int(prepared[0].state[model[0].bias].get("step", 0)))
        return step(model, prepared[0], F.dropout(x), y)

    for take_step in (seeding_step, lambda model, prepared, x, y: step(model, prepared[0], x, y)):
        result = trained(with_list, reference=(with_list, take_step), save=save_two, load=load_two)
        assert result.passed, result


def test_running_statistics_under_another_name_are_no_pass():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    port = copy.deepcopy(model)
    port[1].track_running_stats, port[1].running_mean, port[1].running_var = False, None, None
    result = trained(model=model, candidate=port, ignore=["1.num_batches_tracked"])
    assert (result.status, "buffer(1.running_mean)" in result.reason) == ("inconclusive", True), result


@pytest.mark.parametrize(("limit", "status"), [(10, "passed"), (100, "failed"), (float("inf"), "failed")])
def test_a_limit_that_no_step_reaches_is_compared(limit, status):
    result = clipping({"clip": functools.partial(by_norm, limit=10)}, clip=functools.partial(by_norm, limit=limit))
    assert (result.status, "times the loss" in str(result)) == (status, status == "failed"), result


def with_slow_average(model, decay=0.9999, **options):
    return adamw(model, lr=1e-7), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), **options)


def test_an_average_that_hardly_moves_is_compared():
    reference = with_slow_average, averaging_step
    assert trained(with_slow_average, reference=reference).passed
    assert "at the average" in diagnosis(
        trained(functools.partial(with_slow_average, decay=0.999), reference=reference)
    )
    never = trained(with_slow_average, lambda model, prepared, *xy: step(model, prepared[0], *xy), reference=reference)
    assert "at the average" in diagnosis(never)


def test_the_running_statistics_of_an_average_are_compared():
    model, reference = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), (with_slow_average, averaging_step)
    result = trained(functools.partial(with_slow_average, use_buffers=True), reference=reference, model=model)
    assert "average.1.running_mean" in diagnosis(result)


def test_an_average_in_one_vector_is_compared():
    def with_vector(model):
        return adamw(model), nn.utils.parameters_to_vector(model.parameters()).detach().clone()

    def take_step(model, prepared, x, y, decay=0.9):
        loss = step(model, prepared[0], x, y)
        prepared[1].lerp_(nn.utils.parameters_to_vector(model.parameters()).detach(), 1 - decay)
        return loss

    assert trained(with_vector, reference=(with_vector, take_step)).passed
    slower = functools.partial(take_step, decay=0.99)
    assert "at the average" in diagnosis(trained(with_vector, slower, reference=(with_vector, take_step)))


@pytest.mark.parametrize(
    ("limit", "ours", "when", "status"),
    [
        (0.1, 0.1, "before", "passed"),
        (50, 50, "before", "passed"),
        (0.1, 0.2, "before", "failed"),
        (50, 60, "before", "failed"),
        (0.1, 0.1, "after", "failed"),
        (0.1, 0.1, "never, and drops them", "failed"),
    ],
)
def test_an_optimizer_may_clip_inside_its_step(limit, ours, when, status):
    class Clipping(torch.optim.AdamW):
        def step(self):
            clip = functools.partial(torch.nn.utils.clip_grad_norm_, self.param_groups[0]["params"], ours)
            if when == "before":
                clip()
            super().step()
            if when == "after":
                clip()
            elif when != "before":
                self.zero_grad()

    def outside(model, optimizer, x, y):
        (loss := F.mse_loss(model(x), y)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step(), optimizer.zero_grad()
        return loss

    result = trained(lambda model: Clipping(model.parameters(), 1e-2), step, reference=(adamw, outside))
    assert (result.status, result.not_checked) == (status, {}), result
