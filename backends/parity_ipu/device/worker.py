"""The steps that the parent calls, each under a deadline of its own."""

from __future__ import annotations

import importlib
import platform
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .request import Request

if TYPE_CHECKING:
    from .running import Run

_runs: list[Run] = []


def start(emulated: bool) -> tuple[dict[str, str], str | None]:
    """Facts for the result, and why `popxl` cannot be imported, if so. Nothing falls back on the emulator."""
    facts = {"worker_python": platform.python_version(), "worker_numpy": np.__version__}
    if emulated:
        if "popxl" not in sys.modules:
            from .emulator import modules

            sys.modules.update(modules())
        return facts, None
    try:
        popxl = importlib.import_module("popxl")
    except Exception as error:  # Under the wrong Python, PopXL raises a RuntimeError.
        return facts, f"{type(error).__name__}: {' '.join(str(error).split())}"
    return {**facts, "popxl": str(getattr(popxl, "__version__", "unknown"))}, None


def build(request: dict[str, Any], device: str) -> dict[str, Any]:
    # This imports popxl, which `start` must have chosen first.
    from .running import Run

    _runs[:] = [Run(Request(**request), device)]
    return {"session_options": _runs[0].options}


def attach() -> None:
    _runs[0].attach()


def run() -> dict[str, Any]:
    return _runs.pop().run()
