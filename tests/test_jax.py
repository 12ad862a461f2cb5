"""`parity_jax` on the real JAX and Flax, with planted faults. They run in a process of their own.

JAX starts threads, after which no test in the same process could fork. That process also gets two host devices.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import parity
from parity_jax import Jax


@pytest.mark.skipif(find_spec("flax") is None, reason="flax is not installed")
def test_the_backend():
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("jax_cases.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install 'pytest-parity[jax]'" in parity.check(abs, abs, (1.0,), backend=Jax()).reason
