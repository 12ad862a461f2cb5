"""Collects statistics on the routing in one item's examples, for the details of its result."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

from parity.adapter import Trial

_MOST_FLIPS = 20


class Statistics:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._examples: set[object] = set()
        self._loads: list[list[int]] = []
        self._flips: list[dict[str, Any]] = []
        self._flip_count = 0
        self._situations: Counter[str] = Counter()

    def add(self, trial: Trial) -> None:
        example = (trial.job.seed, repr(trial.job.options))
        # Count each example and router call once. A diagnosis repeats an example, and several ranks may repeat a call.
        calls = list({routing.step: routing for routing in trial.routings}.values())
        if example in self._examples or not calls:
            return
        self._examples.add(example)
        loads = [routing.tokens_per_expert() for routing in calls]
        self._loads = max(self._loads, loads, key=lambda counts: sum(map(sum, counts)))
        flips = [{"seed": trial.job.seed, "step": r.step, **asdict(flip)} for r in calls for flip in r.excused()]
        self._flip_count += len(flips)
        self._flips += flips[: _MOST_FLIPS - len(self._flips)]
        met = set()
        for routing, load in zip(calls, loads, strict=True):
            tokens, share = int(routing.tokens.sum()), -(-len(load) // self._world_size)
            situations = {
                "an expert gets no token": 0 in load,
                "a rank gets no token": any(
                    not any(load[start : start + share]) for start in range(0, len(load), share or 1)
                ),
                "an expert gets every token": 1 < tokens == max(load) and routing.experts.shape[1] < len(load),
                "top_k is the number of experts": routing.experts.shape[1] == len(load),
                "a single token": tokens == 1,
            }
            met |= {name for name, holds in situations.items() if holds}
        self._situations.update(sorted(met))

    def details(self) -> dict[str, Any]:
        if not self._examples:
            return {}
        return {
            "tokens_per_expert": self._loads,
            "excused_flips": self._flip_count,
            "first_excused_flips": self._flips,
            "examples_in_which": dict(self._situations),
        }
