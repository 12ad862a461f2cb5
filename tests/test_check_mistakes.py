"""What `parity.check` says about common mistakes in the modules that it is given."""

import copy

import torch
from torch import nn

from parity import check


def test_weights_that_were_not_copied_are_named():
    model, port = (nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3, bias=False)) for _ in range(2))
    x = torch.randn(4, 6)
    assert "were given different values of 0.weight, 0.bias, 2.weight." in str(check(model, port, x))
    port.load_state_dict(model.state_dict())
    port.bfloat16()[1].eps = 0.5
    result = check(model, port, x, dtype=torch.bfloat16)
    assert (result.status, "were given" in result.describe()) == ("failed", False)


def test_sides_of_different_dtypes_are_told_to_give_one():
    model, x = nn.Linear(6, 3), torch.randn(4, 6)
    port = copy.deepcopy(model).half()
    assert "float32 in the reference's weights, float16 in the candidate's weights" in str(check(model, port, x))
    assert check(model, port, x, dtype=torch.float16).passed


def test_a_module_that_was_converted_in_place_is_seen_to_be_both_sides():
    model, x = nn.Linear(6, 3), torch.randn(4, 6).half()
    assert "one and the same module" in str(check(model, model.half(), x))
    assert "one and the same module" not in str(check(model, copy.deepcopy(model), x))


def test_a_candidate_with_no_gradients_for_its_weights_is_told_to_check_forward():
    model = nn.Linear(6, 3)
    assert "checks=['forward']" in str(check(model, copy.deepcopy(model).requires_grad_(False), torch.randn(4, 6)))
