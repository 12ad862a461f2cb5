"""The steps that the parent calls, each under a deadline of its own."""

from __future__ import annotations

import importlib
import platform
import sys
from typing import Any

import numpy as np

from .request import Request

_runs: list[Any] = []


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


def import_from(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def build(request: dict[str, Any], device: str) -> dict[str, Any]:
    # These import popxl, which `start` must have chosen first. Only a layer needs popxl_addons and torch.
    if request.get("layer"):
        from .layer import LayerRun as Kind
    else:
        from .running import Run as Kind  # type: ignore[assignment]

    _runs.clear()
    _runs.append(Kind(Request(**request), device))
    return {"session_options": _runs[0].options}


def attach() -> None:
    _runs[0].attach()


def run() -> Any:
    return _runs[0].run()


def export() -> Any:
    return _runs[0].export()
