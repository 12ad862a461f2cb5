"""Correct code that is written otherwise than its reference, beside faults that look much like it."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from benchmarks import textbook


@pytest.mark.parametrize("name", textbook.TUNED)
def test_a_formula_from_a_textbook_passes(name):
    result = textbook.check(name, textbook.TUNED[name].dtypes[-1], seed=1)
    assert (result.status, result.is_blind) == ("passed", False), result.describe()


@pytest.mark.parametrize("x", [torch.randn(8, 16) * 1e-4, parity.normal("8 16", std=1e-4)], ids=["given", "declared"])
def test_digits_must_be_kept_on_tiny_inputs_that_are_the_users_own(x):
    assert parity.check(torch.expm1, lambda x: x.exp() - 1, x).status == "failed"


def test_a_cutoff_that_differs_beyond_a_near_tie_fails():
    def port(x):
        return textbook.top_p(x).where(x > x.amax(-1, True) - 1, 0)

    assert (
        parity.check(textbook.top_p, port, torch.randn(8, 64), dtype="bfloat16", checks=["forward"]).status == "failed"
    )


@pytest.mark.parametrize("dtype", [None, np.float32], ids=["follows the input", "always float32"])
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.001, "failed")])
def test_a_port_may_be_more_exact_than_a_reference_in_numpy(dtype, factor, status):
    def reference(x):
        return torch.from_numpy(x.numpy().cumsum(-1, dtype=dtype))

    x = torch.randn(4, 20_000)
    result = parity.check(reference, lambda x: (x.double().cumsum(-1) * factor).float(), x, checks=["forward"])
    assert result.status == status
    assert "leaves torch through Tensor.numpy" in " ".join(result.notes)


@pytest.fixture
def convolution():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 1)).eval()
    for tensor in (model[1].weight, model[1].bias, model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 2)
    return model


def folded(reference):
    port = copy.deepcopy(reference)
    port[0], port[1] = nn.utils.fuse_conv_bn_eval(port[0], port[1]), nn.Identity()
    return port


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_folded_batch_norm_leaves_the_gradients_that_can_agree(convolution, dtype):
    result = parity.check(convolution, folded(convolution), torch.randn(2, 3, 8, 8), dtype=dtype)
    assert result.is_partial, result.describe()
    assert [*result.not_checked] == ["grad(0.weight), grad(0.bias)", "grad(1.weight), grad(1.bias)"]
    assert {"grad(input)", "grad(3.weight)"} <= {tensor.tensor for tensor in result.tensors}


def test_a_factory_may_fold_too(run, convolution):
    result = run(lambda: copy.deepcopy(convolution), folded, parity.normal("2 3 6 6"), dims={}, examples=2)
    assert result.is_partial, result.describe()


def test_folding_excuses_no_other_gradient(convolution):
    port = folded(convolution)
    port[3].weight.register_hook(lambda grad: grad * 2)
    result = parity.check(convolution, port, torch.randn(2, 3, 8, 8))
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(3.weight)"]


def test_a_gain_that_is_left_out_was_not_folded():
    assert parity.check(nn.LayerNorm(8), lambda x: F.layer_norm(x, (8,)), torch.randn(4, 8)).status == "failed"
