"""Many examples on two ranks, while ranks are killed at random. Run `python -m benchmarks.soak`.

One item in three has a planted fault. The exit code is 1 after a false pass, a false alarm, or a rise in memory.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import sys
import threading
from collections import Counter
from typing import Any

import psutil
import torch

import parity
from benchmarks.meter import memory
from benchmarks.speed import sharded_head
from parity.search.item import Item, Settings
from parity_tp import TensorParallel

_PER_ITEM = 10
_MOST_GROWTH = 1.1


def item(seed: int, faulty: bool) -> parity.Result:
    def call(module: Any, x: torch.Tensor) -> Any:
        return module(x) * (1.01 if faulty else 1)

    def head(hidden: int) -> torch.nn.Module:
        return torch.nn.Linear(hidden, 37)

    case = parity.Case("head", head, sharded_head, parity.normal("rows hidden"), call={"candidate": call})
    suite = parity.Suite([case], dims={"rows": (1, 4), "hidden": [8, 64]}, backends=[TensorParallel(2)])
    settings = Settings(timeout=60, seed=seed, examples=_PER_ITEM)
    return suite.run(Item(f"soak{seed}", "soak", case, suite.backends[0], torch.float32), settings)


def kill_a_rank(kills: list[int], choose: random.Random) -> None:
    ranks = [rank for template in psutil.Process().children() for rank in template.children()]
    with contextlib.suppress(psutil.Error, IndexError):
        (rank := choose.choice(ranks)).kill()
        kills.append(rank.pid)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=50)
    options, choose = parser.parse_args(), random.Random(0)
    span = [item(seed, faulty=seed == 1).seconds for seed in range(3)][-1]
    first, examples, kills, outcomes = memory()[0] >> 20, 0, list[int](), Counter[tuple[bool, str]]()
    while examples < options.examples or len(kills) < options.kills:
        timer = threading.Timer(choose.uniform(0, span), kill_a_rank, (kills, choose))
        if len(kills) * options.examples <= options.kills * examples and len(kills) < options.kills:
            timer.start()
        faulty = choose.random() < 1 / 3
        result = item(outcomes.total(), faulty)
        if timer.is_alive():
            timer.join()
        examples, span = examples + result.examples, min(span, result.seconds) if result.passed else span
        outcomes[faulty, result.status] += 1
    item(0, faulty=False)
    last = memory()[0] >> 20
    print(f"{examples} examples in {outcomes.total()} items, {len(kills)} kills. Memory: {first} MiB, then {last} MiB.")
    for (faulty, status), count in sorted(outcomes.items()):
        print(f"{'faulty' if faulty else 'correct'} and {status}: {count}")
    wrong = set(outcomes) - {(False, "passed"), (False, "error"), (True, "failed"), (True, "error")}
    return 1 if wrong or last > _MOST_GROWTH * first else 0


if __name__ == "__main__":
    sys.exit(main())
