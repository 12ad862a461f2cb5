"""The `batch` check: a row alone against the same row in a padded batch."""

import pytest
import torch
from torch import nn

import parity
from parity_tp import TensorParallel


class Mixer(nn.Module):
    """Adds to each token the mean of its row's real tokens."""

    def __init__(self, fault=None):
        super().__init__()
        self.proj, self.fault = nn.Linear(8, 8), fault

    def forward(self, x, attention_mask):
        mask = attention_mask[..., None].to(x.dtype)
        mask = torch.ones_like(mask) if self.fault == "ignores the mask" else mask
        mean = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        mean = mean.mean(0, keepdim=True).expand_as(mean) if self.fault == "mixes the rows" else mean
        scale = {"wrong alone": 1 + (len(x) == 1) / 10, "wrong always": 1.1}.get(self.fault, 1)
        return {"tokens": self.proj(x + mean) * scale, "pooled": mean[:, 0], "loss": mean.sum()}


@pytest.fixture
def checked(run):
    def checked(candidate=None, reference=None, side="right", rows=(2, 4), **options):
        inputs = {"x": parity.normal("rows seq 8"), "attention_mask": parity.padding_mask("rows seq", side=side)}
        sides = (lambda: Mixer(reference)), (lambda: Mixer(candidate))
        return run(*sides, inputs, dims={"rows": rows, "seq": (3, 9)}, checks=["batch"], **options)

    return checked


@pytest.mark.parametrize(("side", "dtype"), [("left", torch.float32), ("right", torch.bfloat16)])
def test_a_model_that_keeps_its_rows_apart_passes(checked, side, dtype):
    result = checked(side=side, dtype=dtype, examples=8)
    assert (result.status, result.checks) == ("passed", ["batch"]), result
    assert "output.loss of a row in its batch" in result.not_checked


@pytest.mark.parametrize("fault", ["ignores the mask", "mixes the rows", "wrong alone"])
def test_a_row_that_depends_on_its_batch_fails(checked, fault):
    result = checked(fault)
    assert (result.status, result.failure.findings[0].kind) == ("failed", "batch"), result
    assert "The reference's agree" in result.failure.findings[0].text


def test_a_fault_that_the_reference_shares_fails_and_says_so(checked):
    result = checked("ignores the mask", "ignores the mask", backend=TensorParallel(2))
    assert (result.status, "the model itself reads its padding" in str(result)) == ("failed", True)


def test_an_error_that_is_the_same_alone_is_left_to_forward(checked):
    assert checked("wrong always").passed


def test_single_rows_show_nothing(checked):
    result = checked(rows=1)
    assert (result.status, "two or more rows" in result.reason) == ("inconclusive", True)


def test_the_channels_of_an_image_are_not_taken_for_tokens():
    def model(x, image, attention_mask):
        return x + image.mean((2, 3)) @ torch.ones(3, 1)

    inputs = {"x": torch.randn(2, 3), "image": torch.randn(2, 3, 4, 4)}
    inputs["attention_mask"] = torch.tensor([[1, 1, 1], [1, 1, 0]])
    assert parity.check(model, model, kwargs=inputs, checks=["forward", "batch"]).checks == ["forward", "batch"]
