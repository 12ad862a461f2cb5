"""Show that a candidate computes what a plain PyTorch reference does.

Names load on first use, because pytest imports this package for its plugin in projects that never need torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parity.compare.close import assert_close
    from parity.engine.direct import assert_parity, check
    from parity.engine.replay import load_replay
    from parity.engine.suite import Suite
    from parity.errors import InvalidArgument, ParityError, ReplayError, Skip
    from parity.results.model import ParityFailure, Result
    from parity.running.backend import Backend
    from parity.running.dump import Dump
    from parity.running.local import Local
    from parity.suite.budgets import Noise, Tolerance
    from parity.suite.case import Case
    from parity.suite.dims import Dim
    from parity.suite.inputs import normal, padding_mask, token_ids, uniform
    from parity.suite.layouts import Partial, Replicated, Sharded
    from parity.suite.training import Training

__all__ = [
    "Backend", "Case", "Dim", "Dump", "InvalidArgument", "Local", "Noise", "ParityError", "ParityFailure", "Partial",
    "ReplayError", "Replicated", "Result", "Sharded", "Skip", "Suite", "Tolerance", "Training", "assert_close",
    "assert_parity", "check", "load_replay", "normal", "padding_mask", "token_ids", "uniform",
]  # fmt: skip

_HOMES = {
    "running.backend": ("Backend",),
    "running.dump": ("Dump",),
    "running.local": ("Local",),
    "compare.close": ("assert_close",),
    "errors": ("InvalidArgument", "ParityError", "ReplayError", "Skip"),
    "results.model": ("ParityFailure", "Result"),
    "engine.direct": ("assert_parity", "check"),
    "engine.replay": ("load_replay",),
    "suite.budgets": ("Noise", "Tolerance"),
    "suite.case": ("Case",),
    "suite.dims": ("Dim",),
    "suite.inputs": ("normal", "padding_mask", "token_ids", "uniform"),
    "suite.layouts": ("Partial", "Replicated", "Sharded"),
    "suite.training": ("Training",),
    "engine.suite": ("Suite",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"parity.{module}"), name)
        raise AttributeError(f"module 'parity' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
