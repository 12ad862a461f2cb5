"""Memory at a real model's size, and growth with the work. Run `python -m benchmarks.sizes`; it needs 16 GiB."""

from __future__ import annotations

import argparse
import copy
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

import parity
from benchmarks.checkpoints import SHAPES, streaming
from benchmarks.meter import memory, peak
from benchmarks.speed import sharded_head
from parity.search.item import Item, Settings
from parity_swarm import Swarm
from parity_tp import TensorParallel

GIB = 2**30
WIDTH = 4096


def run(suite: parity.Suite, seed: int = 0) -> parity.Result:
    item = Item("sizes", "sizes", suite.cases[0], suite.backends[0], torch.float32)
    result = suite.run(item, Settings(timeout=600, seed=seed))
    assert result.passed, str(result)
    return result


def three_blocks() -> Any:
    import transformers

    config = transformers.BloomConfig(vocab_size=8, hidden_size=WIDTH, n_layer=3, n_head=32, use_cache=False)
    return transformers.BloomModel(config)


def _twins() -> tuple[Any, Any]:
    return (model := three_blocks()), copy.deepcopy(model)


def bloom_in_a_suite() -> None:
    case = parity.Case("bloom", three_blocks, three_blocks, {"inputs_embeds": parity.normal(f"1 tokens {WIDTH}")})
    pinned = [{"tokens": 1}, {"tokens": 256}]
    run(parity.Suite([case], dims={"tokens": (1, 256)}, examples=pinned, backends=[Swarm(2)], max_examples=0))


def bloom_through_check() -> None:
    sides = _twins()
    for tokens in (1, 256):
        inputs = {"inputs_embeds": torch.randn(1, tokens, WIDTH)}
        parity.assert_parity(*sides, kwargs=inputs, backend=Swarm(2), timeout=600)


def bloom_by_hand() -> None:
    sides = _twins()
    for tokens in (1, 256):
        x, grad = torch.randn(2, 1, tokens, WIDTH)
        for side in sides:
            side.zero_grad()
            side(inputs_embeds=x).last_hidden_state.backward(grad)
        torch.testing.assert_close(*([weight.grad for weight in side.parameters()] for side in sides))


def _measured(work: Callable[[], object]) -> str:
    started = time.perf_counter()
    with peak() as highest:
        work()
    return f"{time.perf_counter() - started:.0f} s | {highest[0] / GIB:.1f} GiB | {highest[1] / GIB:.1f} GiB"


def _alone(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def bloom() -> Iterator[str]:
    yield "| Three BLOOM blocks, 1 and 256 tokens | Time | Peak memory | Sum of resident sizes |\n|---|---|---|---|"
    for title, work in {
        "Both sides in one process and `assert_close`, by hand": bloom_by_hand,
        "A suite on `Swarm(2)`": bloom_in_a_suite,
        "`parity.check` of two models on `Swarm(2)`": bloom_through_check,
    }.items():
        yield f"| {title} | {_alone(_measured, work)} |"


def _heads(vocab: int, examples: int, items: int) -> tuple[float, int, int]:
    """Seconds, the rise of the peak in bytes, and what is still held afterwards."""

    def suite(vocab: int, examples: int) -> parity.Suite:
        case = parity.Case("head", lambda: nn.Linear(256, vocab), sharded_head, parity.normal("128 256"))
        return parity.Suite([case], backends=[TensorParallel(2)], max_examples=examples)

    run(suite(377, 3))
    before, started = memory()[0], time.perf_counter()
    with peak(0.2) as highest:
        results = [run(suite(vocab, examples), seed) for seed in range(items)]
    assert sum(result.examples for result in results) == examples * items
    return time.perf_counter() - started, highest[0] - before, memory()[0] - before


def growth() -> Iterator[str]:
    yield "| A head on two ranks | Time | Against the row above | Peak rise | Held afterwards |\n|---|---|---|---|---|"
    for titles, sizes in (
        (("256 x 3,770", "256 x 37,700"), ((3770, 10, 1), (37700, 10, 1))),
        (("20 examples", "200 examples"), ((377, 20, 1), (377, 200, 1))),
        (("20 items", "200 items"), ((377, 2, 20), (377, 2, 200))),
    ):
        usual, tenfold = (_alone(_heads, *size) for size in sizes)
        for title, row, ratio in zip(titles, (usual, tenfold), ("", f"{tenfold[0] / usual[0]:.1f}x"), strict=True):
            yield f"| {title} | {row[0]:.1f} s | {ratio} | {row[1] >> 20} MiB | {row[2] >> 20} MiB |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bloom", "growth", "streaming"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="the checkpoints to stream")
    parser.add_argument("--most-blocks", type=int, help="give them no more blocks than this")
    parser.add_argument("--examples", type=int, help="the command's option of that name")
    given = parser.parse_args()
    parts = {
        "bloom": bloom(),
        "growth": growth(),
        "streaming": streaming(given.shapes, given.most_blocks, given.examples),
    }
    for name in [given.only] if given.only else parts:
        for line in itertools.chain(parts[name], [""]):
            print(line, flush=True)
