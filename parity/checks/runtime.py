"""The half of a backend that runs candidates. `Backend` adds the half that looks at a finished run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from parity.checks.inspection import Inspection
from parity.examples.variations import Variation
from parity.results.coverage import Gap
from parity.results.parts import Finding
from parity.suite.budgets import Noise
from parity.suite.case import VARIED, StateDict
from parity.trace.job import Job
from parity.trace.loading import load_reference
from parity.trace.model import Model
from parity.trace.observation import Observation


@dataclass(frozen=True)
class Signature:
    """The shape of each input and output of a stored candidate, with None for a size that is left open."""

    inputs: Mapping[str, tuple[int | None, ...]]
    outputs: Mapping[str, tuple[int | None, ...]]


class Runtime(ABC):
    name: str
    """The short name in reports and in `--parity-backend`."""
    checks: Sequence[str] = ("forward", "backward")
    dtypes: Sequence[torch.dtype] = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    emulated: bool | str = False
    """Text says what is emulated, as in "NumPy stands in for the IPU"."""
    runs_modules: bool = True
    """Candidate factories return ordinary torch modules here, so `parity check` can use this backend."""
    offers: Sequence[str] = ()
    """The names that candidate factories may ask for here, beside the usual ones."""
    sizes: Mapping[str, int] = MappingProxyType({})
    """Numbers, such as `world_size`, that factories and inputs may use and dims may be multiples of."""
    noise: Noise = Noise()
    """Rounding that this backend adds to every candidate."""
    mixture_of_experts: bool = False
    """It is for models with experts, and its ranks divide those experts between them."""
    crowds_tokens: bool = False
    """In every fourth example, make all drawn tokens nearly equal, so that a router sends them all the same way."""
    varies: Sequence[str] = VARIED
    """The kinds of variation that can reach a candidate here. Arrays that are copied over lose their strides."""
    builds_once: bool = False
    """The candidate is exported or read once for all examples, so its weights and its dtype cannot be changed."""
    lists_layers: bool = False
    """The user chose each intermediate value that it hands in, so they are always judged, and all are accounted for."""
    shows_layers: bool = False
    """It knows which module each of its intermediate values belongs to, so they are always judged."""
    variations: Sequence[Variation] = ()
    """If there are any, every example runs once for each of these, in place of the usual variations."""
    fewest_tokens: int = 0
    """A named model gets one sequence of at least so many tokens, which reaches all of the engine's kernels."""
    inspects: bool = False
    """It has `inspect`, and so reads the reference's weights by itself. Its files can be checked a block at a time."""

    @property
    def label(self) -> str:
        """Tells this configuration from others of the same backend, in test ids and tables."""
        return self.name

    def unavailable(self) -> str | None:
        """Why this backend cannot run on this machine and what would fix it, or None if it can."""
        return None

    def details(self) -> dict[str, Any]:
        """Facts for the result. `device` names what the candidate runs on."""
        return {"device": "cpu"}

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> Noise:
        """`noise`, unless it depends on the example or on the reference's `modules`."""
        return self.noise

    def fitted(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> Job:
        """The job with its `unbounded` inputs brought into the range that the candidate was made for."""
        return job

    def inspect(self, job: Job) -> Inspection:
        """Compare what the candidate has stored with the reference. This comes once, before an item's examples."""
        return Inspection()

    def load_reference(self, job: Job) -> Model:
        return load_reference(replace(job, seed=0) if self.builds_once else job)

    @abstractmethod
    def load_candidate(self, job: Job) -> Any:
        """Build the candidate with `job.weights`. Whatever this returns goes to one call of `run`."""

    @abstractmethod
    def run(self, candidate: Any, job: Job) -> Sequence[Observation]:
        """Run forward on `job.inputs`, then backward if there are `job.output_grads`. One observation per rank."""

    def export(self, weights: StateDict, job: Job) -> tuple[torch.nn.Module | None, StateDict] | None:
        """For `round_trip`: convert the `weights` that were read back, if the candidate has a conversion of its own.

        Return the model to load into, or None for a fresh reference, and its state dict.
        """
        return None

    def findings(self) -> list[Finding]:
        """What only the backend knows about why its latest run went wrong."""
        return []

    def locate(self, value: str | None, before: Sequence[str]) -> str | None:
        """A sentence on where a wrong intermediate `value` is computed, or with None the output.

        The values `before` it were paired too, and come in the order of the reference's modules.
        """
        return None

    def signature(self, file: Path) -> Signature | None:
        """For a backend that is named after the suffix of the files that it runs: what such a file takes and gives."""
        return None

    def not_checked(self) -> dict[str, str]:
        """What it left out of this item's checks, such as one kind of gradient, each with the reason."""
        return {}

    def gaps(self) -> Iterable[Gap]:
        """All that this item's examples could not show. Unlike `not_checked`, a gap can keep the item from passing."""
        return [Gap.unavailable(name, why) for name, why in self.not_checked().items()]

    def logs(self) -> dict[str, str]:
        """What its processes printed during the latest run, by the name of the process."""
        return {}

    def finish(self) -> None:  # noqa: B027
        """Called at the end of each test item, to release whatever must not reach the next."""
