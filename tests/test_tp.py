"""Real ranks on gloo: layouts, the checks between ranks, and ranks that misbehave."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parity
from benchmarks.catalog.ranks import enter, exchange, leave
from parity import Dim, Partial, Sharded
from parity_tp import TensorParallel

TWO = TensorParallel(2, device="cpu")
STATE = {}


def linear(hidden):
    return nn.Linear(hidden, 7)


def same(reference):
    return reference


def findings(result):
    return {finding.kind: finding.text for finding in result.failure.findings}


def before(action):
    """A correct candidate that first calls `action(rank, x)`."""

    def candidate(reference, rank):
        def forward(x):
            action(rank, x)
            return reference(x)

        return forward

    return candidate


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_dtensors_need_no_declaration(run, world_size):
    def sharded(reference, mesh):
        return parallelize_module(reference, mesh, ColwiseParallel(use_local_output=False))

    result = run(linear, sharded, backend=TensorParallel(world_size, device="cpu"))
    assert result.passed, result
    assert result.checks == ["forward", "backward", *["replicas"] * (world_size > 1), "round_trip"]
    assert (result.device, result.details["transport"], result.details["world_size"]) == ("cpu", "gloo", world_size)


@pytest.mark.parametrize(("uneven", "sizes"), [("chunk", [3, 3, 1]), ("pad", [3, 3, 3]), ("spread", [3, 2, 2])])
def test_uneven_shards(run, uneven, sizes):
    layout = dict.fromkeys(["weight", "bias"], Sharded(0, uneven=uneven))
    layout |= {"output": Sharded(-1, uneven=uneven), "grad(input)": Partial()}
    three = TensorParallel(3, device="cpu")
    assert run(linear, lambda hidden, rank: nn.Linear(hidden, sizes[rank]), backend=three, layout=layout).passed

    def faulty(hidden, rank):
        shard = nn.Linear(hidden, sizes[rank])
        shard.register_forward_hook(lambda module, args, y: y.tanh() if rank == 1 else y)
        return shard

    assert "only in the shard of rank 1" in findings(run(linear, faulty, backend=three, layout=layout))["confined"]


def test_partial_weights_inputs_and_outputs(run):
    layout = {"weight": Sharded(1), "bias": Partial(), "input": Sharded(-1), "output": Partial()}
    options = {"backend": TWO, "dims": {"rows": (1, 5), "hidden": Dim(2, 12, multiple_of="world_size")}}
    assert run(linear, lambda hidden: nn.Linear(hidden // 2, 7), layout=layout, **options).passed
    del layout["output"]
    result = run(linear, lambda hidden: nn.Linear(hidden // 2, 7), layout=layout, **options)
    assert "an all-reduce is missing" in findings(result)["partial"]
    assert run(lambda: torch.clone, lambda: leave, layout={"input": Partial()}, **options).passed
    assert run(lambda: torch.clone, lambda: torch.clone, layout={"input": Partial()}, **options).status == "failed"


def test_blocks_of_unequal_size_on_a_mesh_of_two_axes(run):
    def grouped(module, x):
        q, k, v = module(x).tensor_split([module.out_features // 2, 3 * module.out_features // 4], -1)
        return q.unflatten(-1, (-1, 2)).sum(-1) * k + v

    def layout(blocks):
        return {
            "weight": Sharded(0, blocks=blocks),
            "grad(weight)": {"dp": Partial(), "tp": Sharded(0, blocks=blocks)},
            "input": {"dp": Sharded(0)},
            "grad(input)": {"dp": Sharded(0), "tp": Partial()},
            "output": {"dp": Sharded(0), "tp": Sharded(-1)},
        }

    sides = (
        (lambda hidden: nn.Linear(hidden, 16, False)),
        (lambda hidden, tp_size: nn.Linear(hidden, 16 // tp_size, False)),
    )
    options = {"backend": TensorParallel(mesh={"dp": 2, "tp": 2}, device="cpu"), "call": grouped}
    options["dims"] = {"rows": Dim(1, 8, multiple_of="dp_size"), "hidden": (2, 9)}
    assert run(*sides, layout=layout((2, 1, 1)), **options).passed
    assert run(*sides, layout=layout(1), **options).status == "failed"


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (
            Sharded(0),
            "weight, of shape (7, 2), cannot be laid out as Sharded(0) over tp=2: 2 ranks do not divide the size 7",
        ),
        (Sharded(2), "it has no dim 2"),
        (Sharded(0, uneven="pad"), "weight is declared Sharded(0, uneven='pad'): of the full shape (7, 2), rank"),
        ({"ep": Sharded(0)}, "names the mesh axis 'ep'"),
    ],
)
def test_a_layout_that_does_not_fit_is_an_error(run, layout, message):
    result = run(linear, linear, backend=TWO, layout={"weight": layout})
    assert result.status == "error"
    assert message in result.reason


def test_replicas_must_be_equal_to_the_bit(run):
    def drifts(reference, rank):
        reference.bias.register_hook(lambda grad: grad.nextafter(grad + rank))
        return reference

    result = run(linear, drifts, backend=TWO)
    assert [(c.check, c.tensor) for c in result.failure.comparisons] == [("replicas", "grad(bias)")]
    assert run(linear, drifts, backend=TWO, checks=["forward", "backward"]).passed


def test_replicas_that_differ_from_run_to_run_are_said_to(run):
    def with_atomics(reference):
        def forward(x):
            entropy = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
            y = reference(x)
            return y.nextafter(y + torch.randn(y.shape, generator=entropy))

        return forward

    result = run(linear, with_atomics, backend=TWO, checks=["forward", "replicas"], dims={"rows": 9, "hidden": 4})
    assert result.passed, result
    assert "from run to run" in result.not_checked["replicas"]


def test_xfail_on_a_rank_is_a_known_fault(run):
    result = run(linear, lambda: pytest.xfail("no kernel"), backend=TWO)
    assert (result.status, result.reason) == ("known_fault", "no kernel")


def test_round_trip_catches_weights_that_compute_right_but_read_back_wrong(run):
    def stored_reversed(reference):
        reference.bias.data = reference.bias.data.flip(0)
        return lambda x: x @ reference.weight.T + reference.bias.flip(0)

    result = run(linear, stored_reversed, backend=TWO, checks=["forward", "round_trip"])
    assert {(c.check, c.tensor) for c in result.failure.comparisons} == {("round_trip", "bias")}


def test_round_trip_alone_compares_outputs_with_a_fresh_reference(run):
    class Transposed(nn.Module):
        def __init__(self, hidden, offset=0):
            super().__init__()
            self.w, self.b, self.offset = nn.Parameter(torch.empty(hidden, 7)), nn.Parameter(torch.empty(7)), offset

        def forward(self, x):
            return x @ self.w + self.b + self.offset

    options = {"backend": TWO, "checks": ["round_trip"], "weights": lambda s: {"w": s["weight"].T, "b": s["bias"]}}
    assert run(linear, Transposed, **options).passed
    assert run(linear, lambda hidden: Transposed(hidden, 1), **options).failure.comparisons[0].tensor == "output"


@pytest.mark.parametrize("checks", [["backward"], ["round_trip"]])
def test_untied_weights_are_caught_and_named(run, checks):
    def pair(hidden, tied=True):
        model = nn.Sequential(nn.Linear(hidden, hidden), nn.Linear(hidden, hidden))
        if tied:
            model[1].weight = model[0].weight
        return model

    assert run(pair, pair, backend=TWO, checks=checks).passed
    result = run(pair, lambda hidden: pair(hidden, tied=False), backend=TWO, checks=checks)
    assert findings(result)["untied"].startswith("0.weight and 1.weight are tied in the reference")


def test_a_factor_of_the_world_size_is_named(run):
    def reduces_twice(reference):
        return lambda x: reference(enter(x))

    assert "scaled by 2, which is the world size" in findings(run(linear, reduces_twice, backend=TWO))["scaled"]


def test_the_first_diverging_module_is_found_on_ranks(run):
    def mlp(hidden):
        return nn.Sequential(nn.Linear(hidden, 8), nn.Tanh(), nn.Linear(8, hidden), nn.Linear(hidden, 3))

    def sharded(reference, mesh):
        reference[3].register_forward_hook(lambda module, args, y: y.sin())
        return parallelize_module(
            reference, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Replicate())}
        )

    assert "diverges is 3 (Linear)" in findings(run(mlp, sharded, backend=TWO))["first_forward"]


def test_an_output_detached_on_one_rank_fails_without_a_hang(run):
    def candidate(reference, rank):
        def forward(x):
            y = reference(exchange(x, torch.clone, lambda grad: dist.barrier() or grad))
            return y.detach() if rank else y

        return forward

    result = run(linear, candidate, backend=TWO)
    assert [(c.problem, c.ranks) for c in result.failure.comparisons] == [("detached", [1])]


def raises():
    raise ValueError("planted")


@pytest.mark.parametrize(
    ("mishap", "reason", "place"),
    [
        (raises, "Rank 1 raised ValueError: planted", "in raises"),
        (lambda: os._exit(3), "Rank 1 died in the forward pass: it exited with code 3", "Rank 1 was at"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            "Rank 1 died in the forward pass: it was killed by SIGKILL",
            "Rank 1 was at",
        ),
        (lambda: ctypes.string_at(0), "it was killed by SIGSEGV", "in string_at"),
        (lambda: time.sleep(600), "Rank 0, Rank 1 timed out after 3 s in the forward pass", "in all_reduce"),
    ],
)
def test_a_rank_that_raises_dies_or_hangs_is_an_error_and_the_next_item_runs(run, mishap, reason, place):
    def action(rank, x):
        print(f"hello from {rank}")
        if rank == 1:
            mishap()
        dist.all_reduce(torch.ones(1))

    result = run(linear, before(action), backend=TWO, timeout=3)
    assert result.status == "error"
    assert reason in result.reason
    assert place in result.failure.traceback
    assert [result.logs[f"rank {rank}"].splitlines()[0] for rank in (0, 1)] == ["hello from 0", "hello from 1"]
    assert run(linear, same, backend=TWO).passed


@pytest.mark.parametrize(
    ("second", "told"),
    [
        (lambda: dist.broadcast(torch.ones(4), 0), "rank 1: broadcast of (4,) float32 at"),
        (lambda: dist.all_reduce(torch.ones(4000)), "rank 1: all_reduce of (4000,) float32 at"),
        (lambda: None, "rank 1: never called it"),
    ],
)
def test_the_first_collective_at_which_ranks_disagree_is_shown(run, second, told):
    def action(rank, x):
        dist.barrier()
        second() if rank else dist.all_reduce(torch.ones(4))

    result = run(linear, before(action), backend=TWO, timeout=3)
    text = findings(result)["collective"]
    assert result.status == "error"
    assert "at collective 2" in text
    assert f"rank 0: all_reduce of (4,) float32 at {__file__}:" in text
    assert told in text


def test_a_silent_mismatch_of_collectives_is_shown_with_the_wrong_numbers(run):
    def candidate(reference, rank):
        def forward(x):
            dist.all_reduce(total := torch.ones(4, dtype=torch.int32 if rank else torch.float32))
            return reference(x) * total.float().mean() / 2

        return forward

    result = run(linear, candidate, backend=TWO)
    assert result.status == "failed"
    assert "rank 1: all_reduce of (4,) int32" in findings(result)["collective"]


def own_the_group(rank, transport):
    assert not dist.is_initialized()
    dist.init_process_group(transport)
    STATE["offset"] = 0


def test_setup_may_own_the_group_and_its_globals_do_not_leak(run, tmp_path):
    def teardown(rank):
        dist.destroy_process_group()
        (tmp_path / f"left-{rank}").touch()

    hooked = TensorParallel(2, device="cpu", setup=own_the_group, teardown=teardown)
    assert run(linear, needs_state, backend=hooked).passed
    assert sorted(path.name for path in tmp_path.glob("left-*")) == ["left-0", "left-1"]
    assert "KeyError" in run(linear, needs_state, backend=TWO).reason
    assert run(linear, needs_state, backend=hooked).passed


@pytest.mark.parametrize("wrap", [lambda setup: setup, contextlib.contextmanager], ids=["generator", "contextmanager"])
def test_setup_may_yield_like_a_fixture(run, tmp_path, wrap):
    def setup(rank, transport):
        own_the_group(rank, transport)
        yield
        dist.destroy_process_group()
        (tmp_path / f"left-{rank}").touch()

    assert run(linear, needs_state, backend=TensorParallel(2, device="cpu", setup=wrap(setup))).passed
    assert sorted(path.name for path in tmp_path.glob("left-*")) == ["left-0", "left-1"]


@pytest.mark.parametrize(("yields", "message"), [(0, "ended before its yield"), (2, "has a second yield")])
def test_setup_must_yield_once(run, yields, message):
    def setup():
        yield from range(yields)

    result = run(linear, same, backend=TensorParallel(2, device="cpu", setup=setup))
    assert (result.status, message in result.reason) == ("error", True)


def test_hooks_that_would_never_run_are_refused():
    async def awaits(): ...

    for options in ({"setup": awaits}, {"teardown": lambda: (yield)}, {"preload": [torch]}):
        with pytest.raises(parity.InvalidArgument, match=next(iter(options))):
            TensorParallel(2, **options)


def test_a_missing_preloaded_module_is_noted_and_leaves_the_skip_to_the_suite(run):
    backend = TensorParallel(2, device="cpu", preload=["nosuchmod"])
    assert "preload= names 'nosuchmod', which cannot be imported" in run(linear, same, backend=backend).notes[0]
    skipped = run(linear, lambda: pytest.importorskip("nosuchmod", reason="needs it"), backend=backend)
    assert (skipped.status, skipped.reason) == ("skipped", "needs it")


def test_a_dangling_collective_is_noted_and_does_not_reach_the_next_run(run):
    def candidate(reference, rank):
        def forward(x):
            dist.all_reduce(total := torch.ones(4))
            if rank == 0:
                dist.all_reduce(torch.zeros(4), async_op=True)
            return reference(x) * total[0] / 2

        return forward

    # A second call on the same ranks would hang.
    result = run(linear, candidate, backend=TWO, examples=2, vary=[])
    assert result.passed, result
    (note,) = result.notes
    assert "at collective 2 of their group: rank 0: all_reduce of (4,) float32" in note
    assert "rank 1: never called it" in note
    assert run(linear, same, backend=TWO).notes == []


@pytest.mark.parametrize(("name", "status"), [("0", "passed"), ("mistyped", "inconclusive")])
def test_a_plan_that_shards_nothing_is_no_pass(run, name, status):
    def sharded(reference, mesh):
        return parallelize_module(reference, mesh, {name: ColwiseParallel(use_local_output=False)})

    result = run(lambda hidden: nn.Sequential(linear(hidden)), sharded, backend=TWO, examples=2)
    assert (result.status, "sharded execution" in str(result)) == (status, status != "passed"), result


def needs_state(reference):
    offset = STATE["offset"]
    return lambda x: reference(x) + offset


@pytest.mark.parametrize("hook", ["setup", "teardown"])
def test_a_hook_that_raises_is_an_error(run, hook):
    result = run(linear, same, backend=TensorParallel(2, device="cpu", **{hook: raises}))
    assert (result.status, "raised ValueError: planted" in result.reason) == ("error", True)


def test_ranks_stay_warm_and_listen_on_loopback_only(run, tmp_path):
    for _ in range(2):
        assert run(linear, before(lambda rank, x: (tmp_path / str(os.getpid())).touch()), backend=TWO).passed
    ranks = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
    assert len(ranks) == 2
    sockets = [c for process in (psutil.Process(), *ranks) for c in process.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


def test_ranks_are_replaced_before_leaked_process_groups_pile_up(run, tmp_path):
    def leaks(reference):
        for _ in range(8):
            dist.new_group()
        (tmp_path / str(psutil.Process().num_threads())).touch()
        return reference

    assert run(linear, leaks, backend=TWO, examples=10).passed
    assert max(int(path.name) for path in tmp_path.iterdir()) < 150


def test_workers_die_with_their_parent():
    script = (
        "import torch, parity, parity_tp\n"
        "print(parity.check(torch.sin, torch.sin, (torch.ones(3),), backend=parity_tp.TensorParallel(2)).status, "
        "flush=True)\n"
        "input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        assert parent.stdout.readline() == "passed\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3
    assert [process for process in psutil.wait_procs(family, timeout=20)[1] if process.status() != "zombie"] == []


def test_check_calls_the_candidate_on_every_rank():
    model, x = linear(4), torch.randn(3, 4)
    assert parity.check(model, lambda x: leave(model(x)) / 2, (x,), backend=TWO, checks=["forward"]).passed
    result = parity.check(model, lambda x: model(x) + dist.get_rank(), (x,), dtype=torch.bfloat16, backend=TWO)
    assert [(c.tensor, c.ranks) for c in result.failure.comparisons] == [("output", [1])]


def test_a_case_that_cannot_be_pickled_is_an_error(run):
    lock = threading.Lock()
    assert "cannot be sent to worker processes" in run(linear, lambda reference: lock and reference, backend=TWO).reason


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_asking_for_cuda_where_there_is_none_skips(run):
    result = run(linear, same, backend=TensorParallel(2, device="cuda"))
    assert (result.status, result.device, "finds 0 CUDA devices" in result.reason) == ("skipped", "cuda", True)
