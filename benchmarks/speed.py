"""How long parity takes, each time beside a baseline in the same run. Run `python -m benchmarks.speed`."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import parity
from benchmarks.catalog.ranks import enter, exchange, gathered, summed
from parity.hf import pretrained
from parity.reference.cache import OracleCache
from parity.search.item import Item, Settings
from parity_moe import MoE
from parity_swarm import Swarm
from parity_tp import TensorParallel

Row = tuple[str, str, str, str]
MIB = 2**20


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return sorted(times)[len(times) // 2]


def head() -> nn.Module:
    return nn.Linear(256, 377)


def sharded_head(reference: nn.Module, mesh: Any) -> nn.Module:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(reference, mesh, ColwiseParallel(output_layouts=Replicate()))


def by_hand(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    reference, candidate, x, grad = head(), head(), torch.randn(128, 256), torch.randn(128, 377)
    candidate.load_state_dict(reference.state_dict())
    sharded_head(candidate, dist.device_mesh.init_device_mesh("cpu", (2,)))
    results = []
    for module in (candidate, reference):
        (output := module(source := x.clone().requires_grad_())).backward(grad)
        grads = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in module.parameters()]  # type: ignore[union-attr]
        results.append([output.detach(), source.grad, *grads])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    dist.destroy_process_group()


def two_ranks() -> Iterator[Row]:
    def spawn() -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(by_hand, (f"{folder}/store",), nprocs=2)  # type: ignore[attr-defined,no-untyped-call]

    backend, model, x, count = TensorParallel(2), nn.Linear(256, 377), torch.randn(128, 256), 20
    case = parity.Case("head", head, sharded_head, parity.normal("128 256"))
    suite = parity.Suite([case], backends=[backend], max_examples=count)

    def in_a_suite() -> None:
        result = suite.run(Item("speed", "speed", case, backend, torch.float32), Settings(timeout=60))
        assert (result.status, result.examples) == ("passed", count), result

    def sharded(x: Tensor) -> Tensor:
        # Each rank takes its rows of the weight, padded to an even share.
        rows = slice(189 * dist.get_rank(), 189 * (dist.get_rank() + 1))
        weight, bias = (exchange(p, Tensor.clone, summed)[rows] for p in (model.weight, model.bias))
        local = nn.functional.pad(nn.functional.linear(enter(x), weight, bias), (0, 189 - len(bias)))
        return exchange(local, partial(gathered, dim=1), lambda grad: grad[:, rows])[:, :377]

    in_a_suite()
    baseline = seconds(spawn, 3)
    for how, ours in {
        "in a suite": seconds(in_a_suite, 3) / count,
        "through `parity.check`": seconds(lambda: parity.assert_parity(model, sharded, x, backend=backend), 21),
    }.items():
        yield (
            f"A two-rank example, {how}",
            f"{ours * 1e3:.0f} ms",
            f"`mp.spawn`: {baseline:.1f} s",
            _faster(baseline, ours),
        )


def training() -> Iterator[Row]:
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("llama", vocab_size=128, use_cache=False, **sizes)

    def llama() -> Any:
        return transformers.AutoModelForCausalLM.from_config(config)

    def replicated(reference: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(reference)

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
        own = ids.chunk(2)[dist.get_rank()] if hasattr(model, "no_sync") else ids
        model(own, labels=own).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    loop = parity.Training(optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3), step=step, steps=3)
    case = parity.Case("llama", llama, replicated, parity.token_ids("4 16", 128), training=loop)
    suite = parity.Suite([case], backends=[backend := TensorParallel(2)], max_examples=1)

    def once() -> None:
        result = suite.run(Item("speed", "speed", case, backend, torch.float32), Settings(timeout=60))
        assert result.passed, result

    cold, warm = seconds(once, 1), seconds(once, 3)
    yield "Three steps of a tiny Llama under DDP", f"{warm:.1f} s", f"on cold ranks: {cold:.1f} s", _faster(cold, warm)


def _faster(baseline: float, ours: float) -> str:
    return f"{baseline / ours:.0f}x faster"


def _close(compare: Callable[[Tensor, Tensor], object], dtype: torch.dtype) -> tuple[float, float]:
    """Seconds, and the rise in this process's peak memory in MiB."""
    actual, expected = (torch.empty(128 * MIB // dtype.itemsize, dtype=dtype) for _ in range(2))
    for one, other in zip(actual.split(2**16), expected.split(2**16), strict=True):
        other.copy_(exact := torch.randn(len(one)))
        one.copy_(exact * (1 + torch.finfo(dtype).eps * (torch.rand(len(one)) - 0.5)))
    compare(actual[:8], expected[:8])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    taken = seconds(lambda: compare(actual, expected), 5)
    return taken, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def _read_both(one: Tensor, other: Tensor) -> object:
    return one.view(torch.int32).max(), other.view(torch.int32).max()


def assert_close() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            ways = (parity.assert_close, torch.testing.assert_close, _read_both)
            ours, theirs, limit = (pool.submit(_close, way, dtype).result() for way in ways)
        yield (
            f"`assert_close` on 128 MiB of {str(dtype).removeprefix('torch.')}",
            f"{ours[0] * 1e3:.0f} ms, {ours[1]:.0f} MiB extra",
            f"torch's: {theirs[0] * 1e3:.0f} ms, {theirs[1]:.0f} MiB extra. Reading both: {limit[0] * 1e3:.0f} ms",
            _faster(theirs[0], ours[0]),
        )


def distilgpt2() -> Iterator[Row]:
    name, ids = "distilbert/distilgpt2", torch.randint(50_000, (1, 128))
    sides = [pretrained(name, attn_implementation=kind, use_cache=False) for kind in ("eager", "sdpa")]
    grad = torch.randn(1, 128, sides[0].config.vocab_size)

    def once() -> None:
        results = []
        for side in sides:
            (logits := side(ids).logits).backward(grad)
            results.append([logits.detach(), *(parameter.grad for parameter in side.parameters())])
            side.zero_grad()
        torch.testing.assert_close(*results, atol=1e3, rtol=1)

    baseline, ours = seconds(once, 3), seconds(lambda: parity.assert_parity(*sides, ids), 3)
    plain = f"both sides once and `assert_close`: {baseline:.1f} s"
    yield "A passing check of distilgpt2, 128 tokens", f"{ours:.1f} s", plain, f"{ours / baseline:.1f}x the time"


def four_backends() -> Iterator[Row]:
    passes = 0

    def reference() -> nn.Module:
        return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    def counted(module: nn.Module, x: Tensor) -> Any:
        nonlocal passes
        passes += 1
        return module(x)

    def rounding(module: nn.Module, x: Tensor) -> Any:
        return module((x + 3) - 3)

    backends = [parity.Local(), TensorParallel(2), MoE(routers=[]), Swarm(1)]
    call: Any = {"reference": counted, "candidate": rounding}
    # MoE would make drawn tokens alike in some examples, which then differ from the other backends'.
    inputs = {"x": torch.randn(128, 256)}
    case = parity.Case("mlp", reference, reference, lambda: inputs, checks=["forward", "backward"], call=call)
    suite = parity.Suite([case], backends=backends, max_examples=3)

    def timed(sharing: bool) -> tuple[float, int]:
        before, started = passes, time.perf_counter()
        settings = Settings(timeout=60, shared=OracleCache(keeping=True) if sharing else None)
        for backend in backends:
            result = suite.run(Item("speed", "speed", case, backend, torch.float32), settings)
            assert result.passed, result
        return time.perf_counter() - started, passes - before

    timed(False)
    baseline, ours = (min(timed(sharing) for _ in range(3)) for sharing in (False, True))
    separate = f"four separate items: {baseline[0]:.1f} s, {baseline[1]} runs"
    yield (
        "One reference on four backends, 3 examples",
        f"{ours[0]:.1f} s, {ours[1]} runs of the reference",
        separate,
        f"{baseline[0] / ours[0]:.1f}x faster",
    )


def start_up() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text("def test_it(): pass")

        def pytest(*options: str) -> float:
            command = [sys.executable, "-m", "pytest", *options]
            return seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True), 1)

        ours, baseline = map(min, zip(*((pytest(), pytest("-p", "no:parity")) for _ in range(15)), strict=True))
    more = f"{(ours - baseline) * 1e3:.0f} ms more"
    yield "pytest with no suites", f"{ours * 1e3:.0f} ms", f"without the plugin: {baseline * 1e3:.0f} ms", more


# A warm swarm is never quite idle, so the part that starts one comes last.
PARTS = {part.__name__: part for part in (start_up, two_ranks, training, assert_close, distilgpt2, four_backends)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    print("| Work | parity | Baseline | Ratio |\n|---|---|---|---|")
    for name in [only] if only else PARTS:
        for row in PARTS[name]():
            print(f"| {' | '.join(row)} |", flush=True)
