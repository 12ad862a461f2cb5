"""Faults that are smaller than the rounding noise, and passes that would have seen nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from benchmarks.textbook import Flash, attention

BF16 = torch.bfloat16


def kinds(result):
    return {finding.kind for finding in result.failure.findings}


def with_gradient_times(factor, x):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda grad: (grad.float() * factor).to(grad.dtype))
    return x


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("factor", [1, 0.99, 1.01])
def test_one_percent_in_a_gradient_of_attention_is_found(which, factor):
    def port(*qkv):
        return Flash.apply(*(with_gradient_times(factor, x) if n == which else x for n, x in enumerate(qkv)))

    result = parity.check(attention, port, tuple(torch.randn(3, 2, 4, 24, 16)), dtype=BF16)
    if factor == 1:
        assert result.passed
        assert result.scale_floor < 0.008 < result.detection_floor
        assert "for a wrong factor" in str(result)
    else:
        assert [comparison.tensor for comparison in result.failure.comparisons] == [f"grad(input[{which}])"]
        assert "leans" in result.failure.comparisons[0].detail


def in_blocks_of_int8(x):
    blocks = x.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, True) / 127
    return ((blocks / step).round() * step).flatten(-2)


@pytest.mark.parametrize("factor", [1, 1.02])
def test_two_percent_is_named_under_int8_activations_with_an_outlier(factor):
    model, x = nn.Sequential(nn.Linear(256, 128, bias=False)), torch.randn(24, 256)
    x[:, 3] *= 50
    model[0].weight.data[:, 3] /= 50
    port = copy.deepcopy(model)
    port[0].register_forward_pre_hook(lambda _, args: in_blocks_of_int8(args[0]) * factor)
    result = parity.check(model, port, x, noise=parity.Noise(activations="int8", per_token=True), checks=["forward"])
    assert result.status == ("passed" if factor == 1 else "failed")
    assert result.detection_floor > 0.05 if factor == 1 else "scaled" in kinds(result)


def cut_off(x, noise=0):
    return ((x.view(torch.int32) + noise) & -(2**16)).view(torch.float32).to(BF16)


@pytest.mark.parametrize(
    ("rounding", "noise", "status"),
    [
        (cut_off, parity.Noise(), "failed"),
        (cut_off, parity.Noise(arithmetic=BF16), "passed"),
        (lambda x: cut_off(x, torch.randint(2**16, x.shape, dtype=torch.int32)), parity.Noise(), "passed"),
        # A constant that was rounded down leans as far as cutting bits off does.
        (lambda x: (x * (1 - 0.0028)).to(BF16), parity.Noise(), "passed"),
    ],
    ids=["truncated", "declared", "stochastic", "constant"],
)
def test_bits_that_are_cut_off_are_told_from_sound_rounding(rounding, noise, status):
    def port(x, weight):
        return rounding(x.float() @ weight.float())

    inputs = torch.randn(24, 64), torch.randn(64, 48)
    result = parity.check(torch.mm, port, inputs, dtype=BF16, checks=["forward"], noise=noise)
    assert result.status == status
    assert result.passed or "cut off" in str(result)


def test_an_error_that_all_rows_share_in_the_reference_too_is_no_fault():
    def scaled(x, terms):
        return x * (terms[0] * terms[1]).sum()

    def port(x, terms):
        return (x.float() * (terms[0].float() @ terms[1].float())).to(x.dtype)

    for seed in range(8):
        torch.manual_seed(seed)
        assert parity.check(scaled, port, (torch.randn(32, 32), torch.randn(2, 500)), dtype=BF16).passed


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU()) for _ in range(12)))


def fused(model, factor=1.0, only_in=None):
    """It calls no module, so there are no layers to pair."""

    def port(x):
        for linear, norm, _ in model:
            dtype = only_in or x.dtype
            hidden = F.linear(x.to(dtype), linear.weight.to(dtype), linear.bias.to(dtype)).to(x.dtype)
            x = F.layer_norm(hidden, (32,), norm.weight, norm.bias).relu()
        return with_gradient_times(factor, x)

    return port


@pytest.mark.parametrize("stored_in", [torch.float32, BF16])
def test_float32_shows_what_the_rounding_of_bfloat16_hides(stored_in):
    model, x = stack(), torch.randn(4, 32)
    sound, wrong = (
        parity.check(model, fused(copy.deepcopy(model).to(stored_in), factor), x, dtype=BF16) for factor in (1, 1.05)
    )
    assert sound.passed
    assert sound.detection_floor < 0.05
    assert "also ran in float32" in " ".join(sound.notes)
    assert wrong.status == "failed"
    assert "found in float32" in wrong.reason


def test_a_pass_that_saw_too_little_is_inconclusive_unless_that_is_allowed():
    model, x = stack(), torch.randn(4, 32)
    port = fused(copy.deepcopy(model), only_in=BF16)
    result = parity.check(model, port, x, dtype=BF16)
    assert result.status == "inconclusive"
    assert "max_floor=" in result.reason
    assert parity.check(model, port, x, dtype=BF16, max_floor=1).is_blind


def test_float32_does_not_make_up_for_an_output_that_could_have_been_zeros():
    def drowned(x):
        return (x + 4096) - 4096

    def zeros_in_bfloat16(x):
        return drowned(x) * (x.dtype == torch.float32)

    result = parity.check(drowned, zeros_in_bfloat16, torch.randn(8, 8), dtype="bf16", checks=["forward"])
    assert result.status == "inconclusive", result


def test_zeros_do_not_lean_against_a_truth_that_is_lost_in_its_noise():
    def nothing(x):
        return x.clone(), (x * 0.1 + x * 0.2) - x * 0.3

    assert parity.check(nothing, lambda x: (x.clone(), x * 0), torch.randn(64, 64), checks=["forward"]).failure is None


def test_declared_half_precision_may_not_hide_everything_either():
    def noisy(x):
        return (x + 40) - 40

    options = {"args": torch.randn(8, 8), "noise": parity.Noise(arithmetic=torch.bfloat16)}
    assert parity.check(noisy, noisy, **options).status == "inconclusive"
    assert parity.check(noisy, noisy, max_floor=1, **options).passed
