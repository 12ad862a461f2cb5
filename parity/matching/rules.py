"""What a case and its backend have declared about how to compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from parity.common.keys import Key
from parity.common.paths import covers, lookup, matches
from parity.matching.pair import Pair
from parity.suite.budgets import Noise, Tolerance, as_tolerances
from parity.suite.case import WeightMapping
from parity.trace.job import Job
from parity.trace.observation import Replica


@dataclass(frozen=True, kw_only=True)
class Rules:
    ignore: Sequence[str] = ()
    overwrites: Sequence[str] = ()
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    noise: Noise = field(default_factory=Noise)
    missing_grads: str = "fail"
    weights: WeightMapping | None = None
    judged_earlier: Sequence[str] = ()
    """The modules whose inputs an earlier stage of a streamed model has judged."""
    training_check: str = "training"

    @classmethod
    def of(cls, job: Job, noise: Noise) -> Self:
        case = job.case
        return cls(
            ignore=(*case.ignore, *job.uncompared),
            overwrites=case.overwrites,
            tolerances=as_tolerances(case.tolerance),
            noise=noise,
            missing_grads=case.missing_grads,
            weights=case.weights,
            judged_earlier=job.judged_earlier,
            training_check="resume" if "resume" in job.checks else "training",
        )

    @property
    def renames(self) -> Mapping[str, str]:
        return self.weights if isinstance(self.weights, Mapping) else {}

    def ignores(self, key: Key | str) -> bool:
        """To leave out a weight is to leave out all that a training step derives from it."""
        if isinstance(key, str):
            return covers(self.ignore, key)
        if key.is_boundary:
            return key.is_input and key.module in self.judged_earlier
        if key.role == "after_call" and self.may_overwrite(key.path):
            return True
        return covers(self.ignore, str(key)) or (key.step > 0 and covers(self.ignore, key.path))

    def may_overwrite(self, path: str) -> bool:
        return any(matches(pattern, path) for pattern in self.overwrites)

    def tolerance(self, key: Key) -> Tolerance | None:
        return None if key.is_boundary else lookup(self.tolerances, str(key))

    def check_of(self, key: Key) -> str:
        return self.training_check if key.step else "backward" if key.is_gradient else "forward"

    def pair(self, key: Key, replica: Replica, expected: object) -> Pair:
        """What a caller gets must have the reference's dtype. Inside a model or an optimizer, the values alone tell."""
        dtypes: tuple[torch.dtype | None, ...] = (
            () if key.is_gradient else (self.noise.output_dtype, self.noise.autocast)
        )
        if key.step or key.is_boundary or (key.role == "grad" and callable(self.weights)):
            dtypes = (replica.dtype or getattr(replica.value, "dtype", None),)
        return Pair(self.check_of(key), key, replica, expected, self.tolerance(key), dtypes)
