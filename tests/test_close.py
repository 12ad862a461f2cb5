"""`parity.assert_close` against `torch.testing.assert_close`, on all kinds of input."""

import math
from collections import OrderedDict, deque
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.verdict import close

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.complex64, torch.complex128, torch.int64, torch.int8, torch.uint8, torch.bool, torch.float8_e4m3fn]
TOLERANCES = st.sampled_from([0, 0.0, 1e-8, 1e-5, 1e-3, 0.5, 1, 1e5, math.inf])
FORMS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t.expand(2, *t.shape),
    "flat": lambda t: t.flatten(),
    "parameter": lambda t: torch.nn.Parameter(t, t.is_floating_point()),
    "negative view": lambda t: torch.complex(t.float(), -t.float()).conj().imag,
    "conjugate view": lambda t: t.conj(),
    "sparse": lambda t: t.to_sparse(),
    "quantized": lambda t: torch.quantize_per_tensor(t.float(), 0.1, 0, torch.qint8),
    "meta": lambda t: t.to("meta"),
    "wider": lambda t: t.double(),
    "array": lambda t: t.numpy(),
    "array scalar": lambda t: t.numpy().flat[0],
    "numbers": lambda t: t.tolist(),
    "none": lambda t: None,
    "bytes": lambda t: bytes([t.numel() % 256]),
}


def outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except AssertionError:
        return "differ"
    except (TypeError, ValueError, RuntimeError):
        return "refused"
    return "close"


@st.composite
def values(draw, dtypes, rtol, atol):
    """Two tensors with one element special or about a tolerance apart, give or take a rounding unit."""
    shape, dtype = draw(st.lists(st.integers(0, 5), max_size=3)), draw(st.sampled_from(dtypes))
    stream = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    scale = draw(st.sampled_from([1e-42, 1e-6, 1, 100, 3e4, 1e38]))
    expected = (torch.randn(shape, generator=stream, dtype=torch.float64) * scale).to(dtype)
    actual = expected.clone()
    if actual.numel() and dtype in FLOATS:
        at, (default_rtol, default_atol) = draw(st.integers(0, actual.numel() - 1)), close._DEFAULTS[dtype]
        value = float(expected.view(-1)[at])
        gap = (default_atol if atol is None else atol) + (default_rtol if rtol is None else rtol) * abs(value)
        edge = value + gap * draw(st.sampled_from([0, 0.5, 1, -1, 2]))
        edge *= 1 + torch.finfo(dtype).eps * draw(st.sampled_from([0, 1, -1]))
        for side, usual in ((actual, edge), (expected, value)):
            chosen = draw(st.sampled_from([*[usual] * 12, math.nan, math.inf, -math.inf]))
            side.view(-1)[at] = torch.tensor(chosen, dtype=torch.float64).to(dtype)
    elif draw(st.booleans()):
        actual = (actual.to(torch.complex128).real + 1).to(dtype)
    return actual, expected


@st.composite
def leaves(draw, rtol, atol):
    first = draw(st.sampled_from([*FORMS]))
    names = first, draw(st.sampled_from([*[first] * 60, *FORMS]))
    pair = draw(values(FLOATS * 2 + OTHERS, rtol, atol))
    try:
        return tuple(FORMS[name](side) for name, side in zip(names, pair, strict=True))
    except (TypeError, RuntimeError, IndexError):  # Not every dtype and shape has every form.
        return pair


def containers(pairs):
    def keyed(kind):
        return lambda items: kind((f"key{number}", item) for number, item in enumerate(items))

    def wrap(items, kinds):
        return tuple(kind([pair[side] for pair in items]) for side, kind in enumerate(kinds))

    sequences, mappings = st.sampled_from([list, tuple, deque]), st.sampled_from([keyed(dict), keyed(OrderedDict)])
    odd = st.sampled_from([(list, keyed(dict)), (list, lambda items: items[1:]), (keyed(dict), lambda _: {"other": 0})])
    return st.builds(
        wrap, st.lists(pairs, max_size=2), st.tuples(sequences, sequences) | st.tuples(mappings, mappings) | odd
    )


def assert_same_verdict(actual, expected, **options):
    theirs = outcome(torch.testing.assert_close, actual, expected, **options)
    with mock.patch.object(close, "_CHUNK", 7):
        ours = outcome(parity.assert_close, actual, expected, **options)
    assert ours == theirs or ("close" not in (ours, theirs) and "refused" in (ours, theirs))


LIMITS = st.just((None, None)) | st.tuples(TOLERANCES, TOLERANCES)
FLAGS = ("allow_subclasses", "equal_nan", "check_device", "check_dtype", "check_layout", "check_stride")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=1000)
@given(
    st.data(), LIMITS | st.sampled_from([(1, None), (-1, 0)]), st.dictionaries(st.sampled_from(FLAGS), st.booleans())
)
def test_it_gives_torchs_verdict_on_any_input(data, limits, flags):
    pair = data.draw(st.recursive(leaves(*limits), containers, max_leaves=3))
    assert_same_verdict(*pair, rtol=limits[0], atol=limits[1], **flags)


@settings(max_examples=1000)
@given(st.data(), LIMITS, st.booleans(), st.sampled_from(["plain", "transposed"]))
def test_it_gives_torchs_verdict_at_the_edge_of_the_tolerance(data, limits, equal_nan, form):
    pair = map(FORMS[form], data.draw(values(FLOATS, *limits)))
    assert_same_verdict(*pair, rtol=limits[0], atol=limits[1], equal_nan=equal_nan)


def test_it_reports_every_mismatch():
    zeros, ones = torch.zeros(3), torch.ones(3)
    with pytest.raises(AssertionError, match=r"(?s)2 items differ.*At \['a'\].*At \['b'\]\[1\]"):
        parity.assert_close({"a": zeros, "b": [ones, zeros]}, {"a": ones, "b": [ones, ones]})
    with pytest.raises(AssertionError, match=r"^mine$"):
        parity.assert_close(zeros, ones, msg="mine")


def test_zeros_without_memory_are_compared_too():
    (zeros,) = torch.autograd.grad((x := torch.randn(3, requires_grad=True)).sgn().sum(), x)
    parity.assert_close(zeros, zeros)
    with pytest.raises(AssertionError, match="not close"):
        parity.assert_close(zeros, x)
