"""The backend: `parity.Local` or the ranks of `parity_tp`, with the routes recorded and compared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

import parity
from parity.adapter import Backend, Comparison, Finding, Gap, InvalidArgument, Job, Observation, Trial
from parity_moe.recording import RoutedExecution
from parity_moe.statistics import Statistics
from parity_tp import TensorParallel


class MoE(Backend):
    """Runs a mixture-of-experts candidate in this process or, with a `world_size` above 1, expert-parallel.

    `device` is "cpu" or "cuda", by default CUDA if there is any. `routers` are patterns of the names of the modules
    that choose each token's experts, for routers other than transformers' and FastMoE's; `[]` records no routes at
    all. The other arguments are those of `TensorParallel`.
    """

    name = "moe"
    mixture_of_experts = crowds_tokens = True

    def __init__(
        self,
        world_size: int = 1,
        *,
        device: str | torch.device | None = None,
        routers: Sequence[str] | None = None,
        setup: Callable[..., object] | None = None,
        teardown: Callable[..., object] | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        if isinstance(routers, str):
            raise InvalidArgument(f"routers={routers!r} must be a list of patterns. Write routers=[{routers!r}].")
        self._place: parity.Local | TensorParallel
        if world_size == 1 and setup is None and teardown is None:
            self._place = parity.Local(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        else:
            self._place = TensorParallel(
                world_size, mesh={"ep": world_size}, device=device, setup=setup, teardown=teardown, preload=preload
            )
        self._place.execution = functools.partial(RoutedExecution, routers=routers)
        self.checks, self.offers, self.sizes = self._place.checks, self._place.offers, {"world_size": world_size}
        self._label = f"moe{world_size if world_size > 1 else ''}{f'-{device}' if device else ''}"
        self._statistics, self._unrecorded = Statistics(world_size), routers is not None and not routers

    @property
    def label(self) -> str:
        return self._label

    def unavailable(self) -> str | None:
        return self._place.unavailable()

    def details(self) -> dict[str, Any]:
        return self._place.details() | self._statistics.details()

    def load_candidate(self, job: Job) -> Any:
        return self._place.load_candidate(job)

    def run(self, candidate: Any, job: Job) -> list[Observation]:
        return self._place.run(candidate, job)

    def compare(self, trial: Trial) -> list[Comparison]:
        comparisons = self._place.compare(trial)
        self._statistics.add(trial)
        if self._unrecorded:
            trial.gaps.append(Gap.waived("the routes"))
        elif not any(observation.routes for observation in trial.observations):
            why = (
                "no router was found in the candidate (name it with MoE(routers=[...]), or call "
                "parity_moe.record_routes(indices) in it)"
            )
            trial.gaps.append(Gap.unavailable("the routes", why))
        return comparisons

    def gaps(self) -> Iterable[Gap]:
        return self._place.gaps()

    def findings(self) -> list[Finding]:
        return self._place.findings()

    def logs(self) -> dict[str, str]:
        return self._place.logs()

    def finish(self) -> None:
        self._statistics = Statistics(self.sizes["world_size"])
        self._place.finish()
