"""Workers in another interpreter."""

import contextlib
import os
import py_compile
import sys

import numpy as np
import pytest
import torch

from parity import InvalidArgument, Skip
from parity.adapter import FileFunction, RunError, Workers

SOURCE = """
import sys, time
import parity
from .beside import TEN

calls = []

def echo(*values):
    calls.append(1)
    return values, len(calls) * TEN

def apply(function, value):
    return function(value), "torch" in sys.modules, "cloudpickle" in sys.modules

def double(value):
    return 2 * value

def broken():
    return 1 / 0

def skip():
    raise parity.Skip("not here")

def hang():
    time.sleep(1000)

def odd():
    return {1}
"""


@pytest.fixture
def function(tmp_path):
    (tmp_path / "there.py").write_text(SOURCE)
    (tmp_path / "beside.py").write_text("TEN = 10")
    (tmp_path / "__init__.py").write_text("raise SystemExit")
    return lambda name: FileFunction(f"{tmp_path}/there.py:{name}")


@pytest.fixture
def workers():
    with contextlib.closing(Workers({"The worker": {}}, python=sys.executable)) as workers:
        yield workers


def test_values_come_back_as_they_went_and_state_is_kept(workers, function):
    arrays = [np.arange(6, dtype=np.float16).reshape(2, 3).T, np.zeros((0, 2)), np.array(True)]
    tensors = [torch.randn(3, 2).bfloat16().T, torch.zeros(0, 2), torch.tensor(3)]
    plain = {"a": (1, [float("inf"), None]), 2: "text"}
    workers.call(function("echo"), timeout=60, doing="echo")
    [((same, arrays_back, tensors_back), count)] = workers.call(
        function("echo"), plain, arrays, tensors, timeout=60, doing="echo"
    )
    assert (same, count) == (plain, 20)
    for back, sent in zip(arrays_back, arrays, strict=True):
        np.testing.assert_array_equal(back, sent, strict=True)
    torch.testing.assert_close(tensors_back, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("PARITY_PYTHON38")], ids=["this", "3.8"])
def test_the_other_side_needs_nothing_installed(function, python):
    if python is None:
        pytest.skip("PARITY_PYTHON38 names no interpreter")
    with contextlib.closing(Workers({"The worker": {}}, python=python)) as workers:
        assert workers.call(function("apply"), function("double"), 4, timeout=60, doing="it") == [(8, False, False)]
        with pytest.raises(RunError, match="The worker raised ZeroDivisionError"):
            workers.call(function("broken"), timeout=60, doing="it")


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("skip", Skip, "not here"),
        ("hang", RunError, r"(?s)timed out after 1 s in the test.*in hang"),
        ("odd", RunError, "a set is no JSON value"),
        ("dooble", RunError, "Did you mean 'double'"),
    ],
)
def test_what_goes_wrong_there_is_named(workers, function, name, kind, words):
    with pytest.raises(kind, match=words):
        workers.call(function(name), timeout=1 if name == "hang" else 60, doing="the test")


def test_an_edited_file_retires_the_workers(workers, function):
    workers.call(function("echo"), timeout=60, doing="echo")
    assert workers.alive
    os.utime(function("echo").file, (0, 0))
    assert not workers.alive


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_a_wrong_interpreter_is_refused(python):
    with pytest.raises(RunError, match=f"{python}.*Give the path of an interpreter"):
        Workers({"The worker": {}}, python=python)


@pytest.mark.parametrize("location", ["there.py", "missing.py:function"])
def test_a_wrong_location_is_refused(location):
    with pytest.raises(InvalidArgument, match=location):
        FileFunction(location)


def test_a_file_that_is_edited_within_a_second_is_not_run_from_stale_bytecode(tmp_path):
    file = tmp_path / "edited.py"
    for number in (1, 2):
        file.write_text(f"def answer(): return {number}")
        os.utime(file, (1e9, 1e9 + number / 10))
        if number == 1:
            py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        with contextlib.closing(Workers({"The worker": {}}, python=sys.executable)) as workers:
            assert workers.call(FileFunction(f"{file}:answer"), timeout=60, doing="it") == [number]
