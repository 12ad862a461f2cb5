"""Properties of the comparator."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parity.common.keys import Key
from parity.matching.pair import Pair
from parity.reference import expected, norms
from parity.trace.observation import Replica
from parity.verdict.judge import judge as judge_pair

REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@st.composite
def truths(draw, smallest=0):
    """A float64 or complex128 tensor, and the dtype to test it in."""
    shape = draw(st.lists(st.integers(smallest, 7), max_size=4))
    dtype = draw(st.sampled_from([*REAL, torch.complex64]))
    stream = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    values = torch.randn(shape, generator=stream, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    return values * draw(st.sampled_from([1e-2, 1, 100])), dtype


def judge(actual, truth, dtype):
    return judge_pair(
        Pair("forward", Key("output", "output"), Replica(actual), expected.Expected(truth.to(dtype), truth, None))
    )


def with_outlier(truth, dtype, flat):
    actual = truth.clone()
    actual.view(-1)[flat] += truth.abs().max() / 4
    return actual.to(dtype)


@given(truths())
def test_identical_tensors_pass(drawn):
    truth, dtype = drawn
    comparison = judge(truth.to(dtype), truth, dtype)
    assert comparison.passed
    assert comparison.informative == (truth.numel() > 0)


@given(truths(smallest=1), st.data())
def test_an_outlier_at_any_index_fails_and_is_located(drawn, data):
    truth, dtype = drawn
    flat = data.draw(st.integers(0, truth.numel() - 1))
    comparison = judge(with_outlier(truth, dtype, flat), truth, dtype)
    index = [int(i) for i in torch.unravel_index(torch.tensor(flat), truth.shape)] + [0] * dtype.is_complex
    assert f"Worst element at {tuple(index)}" in comparison.detail


@given(truths(smallest=1), st.integers(1, 50), st.booleans())
def test_chunking_and_strides_change_nothing(drawn, chunk, faulty):
    truth, dtype = drawn
    actual = with_outlier(truth, dtype, -1) if faulty else truth.to(dtype)
    plain = judge(actual, truth, dtype)
    with mock.patch.object(norms, "CHUNK", chunk):
        other = judge(torch.stack([actual, actual + 1], -1)[..., 0], torch.stack([truth, truth], -1)[..., 1], dtype)
    assert other.passed == plain.passed == (not faulty)
    assert (other.error, other.allowed, other.usage) == pytest.approx((plain.error, plain.allowed, plain.usage))


@given(truths(smallest=1), st.sampled_from([math.inf, -math.inf, math.nan, "lowest"]), st.booleans())
def test_matching_infinities_and_mask_values_change_nothing(drawn, special, faulty):
    truth, dtype = drawn
    actual = with_outlier(truth, dtype, 0) if faulty else truth.to(dtype)
    fill = torch.full((5,), torch.finfo(dtype).min if special == "lowest" else special, dtype=truth.dtype)
    padded = torch.cat([truth.flatten(), fill])
    assert judge(torch.cat([actual.flatten(), fill.to(dtype)]), padded, dtype).passed == (not faulty)
    assert not judge(torch.cat([actual.flatten(), torch.zeros(5, dtype=dtype)]), padded, dtype).passed


@given(truths(smallest=1), st.sampled_from([math.inf, -math.inf, math.nan]))
def test_a_value_that_is_not_finite_fails(drawn, special):
    truth, dtype = drawn
    actual = truth.to(dtype, copy=True)
    actual.view(-1)[-1] = special
    assert judge(actual, truth, dtype).problem == "nonfinite"
