"""Show that a candidate computes what a plain PyTorch reference does.

Names load on first use, because pytest imports this package for its plugin in projects that never need torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parity.checks.backend import Backend
    from parity.checks.dump import Dump
    from parity.checks.local import Local
    from parity.common.errors import InvalidArgument, ParityError, ReplayError, Skip
    from parity.logprobs.rollouts import Rollouts
    from parity.results.result import ParityFailure, Result
    from parity.search.direct import assert_parity, check
    from parity.search.recorded import record
    from parity.search.replay import load_replay
    from parity.search.suite import Suite
    from parity.suite.budgets import Noise, Tolerance
    from parity.suite.case import Case
    from parity.suite.dims import Dim
    from parity.suite.inputs import normal, padding_mask, token_ids, uniform
    from parity.suite.layouts import Partial, Replicated, Sharded
    from parity.suite.training import Training
    from parity.verdict.close import assert_close

__all__ = [
    "Backend", "Case", "Dim", "Dump", "InvalidArgument", "Local", "Noise", "ParityError", "ParityFailure", "Partial",
    "ReplayError", "Replicated", "Result", "Rollouts", "Sharded", "Skip", "Suite", "Tolerance", "Training",
    "assert_close", "assert_parity", "check", "load_replay", "normal", "padding_mask", "record", "token_ids", "uniform",
]  # fmt: skip

_HOMES = {
    "checks.backend": ("Backend",),
    "checks.dump": ("Dump",),
    "checks.local": ("Local",),
    "verdict.close": ("assert_close",),
    "common.errors": ("InvalidArgument", "ParityError", "ReplayError", "Skip"),
    "logprobs.rollouts": ("Rollouts",),
    "results.result": ("ParityFailure", "Result"),
    "search.direct": ("assert_parity", "check"),
    "search.recorded": ("record",),
    "search.replay": ("load_replay",),
    "suite.budgets": ("Noise", "Tolerance"),
    "suite.case": ("Case",),
    "suite.dims": ("Dim",),
    "suite.inputs": ("normal", "padding_mask", "token_ids", "uniform"),
    "suite.layouts": ("Partial", "Replicated", "Sharded"),
    "suite.training": ("Training",),
    "search.suite": ("Suite",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"parity.{module}"), name)
        raise AttributeError(f"module 'parity' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
