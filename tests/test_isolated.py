"""`Local(isolated=True)` and the options for devices, as far as a CPU can show them. gpu/ has the rest."""

import ctypes
import os

import psutil
import pytest
import torch
from torch import nn

import parity

ISOLATED = parity.Local(isolated=True)


def linear(hidden):
    return nn.Linear(hidden, 3)


def test_an_isolated_candidate_runs_in_another_process_and_gets_the_same_verdicts(run):
    def scaled(factor):
        return lambda reference: lambda x: print(os.getpid()) or reference(x) * factor

    result = run(linear, scaled(1), backend=ISOLATED)
    assert (result.status, result.backend_label, result.device) == ("passed", "local-isolated", "cpu")
    result = run(linear, scaled(1.001), backend=ISOLATED, examples=1)
    assert result.status == "failed"
    assert int(result.logs["the isolated candidate"].split()[0]) != os.getpid()


def stuck(x):
    """Native code that never returns to Python, so that no signal handler can end it."""
    print(os.getpid())
    libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock)
    libc.pthread_mutex_lock(lock)


def test_a_stuck_kernel_is_ended_and_the_next_item_passes(run):
    assert run(linear, linear, backend=ISOLATED, examples=1).passed
    result = run(lambda: abs, lambda: stuck, backend=ISOLATED, timeout=2)
    assert (result.status, "timed out after 2 s in its run" in result.reason) == ("error", True), result
    assert not psutil.pid_exists(int(*result.logs.values()))
    assert run(linear, linear, backend=ISOLATED, examples=1).passed


def test_a_reference_device_that_is_not_there_skips(run):
    result = run(linear, linear, reference_device="cuda:99")
    assert (result.status, "for the reference, the device cuda:99" in result.reason) == ("skipped", True)


def test_malformed_options_are_refused():
    with pytest.raises(parity.InvalidArgument, match="isolated='yes'"):
        parity.Local(isolated="yes")
    with pytest.raises(parity.InvalidArgument, match="reference_device='gpu' is not a torch device"):
        parity.check(abs, abs, torch.ones(2), reference_device="gpu")
