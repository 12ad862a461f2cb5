"""What a case and its backend have declared about how to compare."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from parity.compare.pair import Pair
from parity.execution.observation import Replica
from parity.paths import AFTER_CALL, covers, lookup, matches
from parity.suite.budgets import Noise, Tolerance, as_tolerances
from parity.suite.case import Case, WeightMapping


@dataclass(frozen=True, kw_only=True)
class Rules:
    ignore: Sequence[str] = ()
    overwrites: Sequence[str] = ()
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    noise: Noise = field(default_factory=Noise)
    missing_grads: str = "fail"
    weights: WeightMapping | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, case: Case, noise: Noise, dtype: torch.dtype | None) -> Rules:
        return cls(
            ignore=case.ignore,
            overwrites=case.overwrites,
            tolerances=as_tolerances(case.tolerance),
            noise=noise,
            missing_grads=case.missing_grads,
            weights=case.weights,
            dtype=dtype,
        )

    def ignores(self, path: str) -> bool:
        return covers(self.ignore, path) or (path.endswith(AFTER_CALL) and self.may_overwrite(path))

    def may_overwrite(self, path: str) -> bool:
        return any(matches(pattern, path.removesuffix(AFTER_CALL)) for pattern in self.overwrites)

    def tolerance(self, path: str) -> Tolerance | None:
        return lookup(self.tolerances, path)

    def output_pair(self, check: str, path: str, replica: Replica, expected: object) -> Pair:
        return Pair(
            check, path, replica, expected, self.tolerance(path), (self.noise.output_dtype, self.noise.autocast)
        )
