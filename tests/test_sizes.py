"""Large tensors, the limits, and the reference's runs that a suite's backends share."""

import contextvars
import gc
import itertools
import weakref
from dataclasses import replace

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from parity.adapter import Observation, Workers
from parity.common.limits import limit
from parity.reference.cache import OracleCache
from parity.reference.expected import Expected
from parity.reference.oracle import Oracle
from parity.search.item import Item, Settings
from parity.trace import model
from parity.workers.channel import SHARED_BYTES
from parity_moe import MoE
from parity_swarm import Swarm
from parity_tp import TensorParallel

ONE = {"dims": {"rows": 3, "hidden": 4}, "examples": 1}


def mlp(hidden):
    return nn.Sequential(nn.Linear(hidden, 24), nn.GELU(), nn.Linear(24, 5))


def reordered(reference):
    """Correct, but far enough from the reference to set off simulated runs."""
    return lambda x: reference((x + 3) - 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("candidate", [reordered, lambda reference: lambda x: reference(x) * 1.2])
def test_treating_tensors_as_large_changes_no_verdict(run, monkeypatch, dtype, candidate):
    # A matrix that is large enough to be spared a copy is also one whose terms get no simulated rounding.
    monkeypatch.setattr("parity.reference.twin_calls._LARGE", 1)
    small = run(mlp, candidate, dtype=dtype, examples=2)
    monkeypatch.setattr(model, "LARGE", 1)
    large = run(mlp, candidate, dtype=dtype, examples=2)
    assert (large.status, large.reason) == (small.status, small.reason)
    pairs = zip(*(r.tensors or r.failure.comparisons for r in (small, large)), strict=True)
    for one, other in pairs:
        assert one.error == pytest.approx(other.error, rel=0.01)
        # A large product's truth is in float32 there, and so the simulated runs round otherwise.
        assert one.usage == pytest.approx(other.usage, rel=0.3 if dtype == torch.bfloat16 else 0.01)


def test_a_large_tensors_truth_takes_two_bytes_an_element_and_one_outlier_shows():
    truth = torch.randn(model.LARGE, dtype=torch.float64)
    held, expected = weakref.ref(truth), Expected(truth.float(), truth, None)
    assert (expected.truth - truth).abs().max() <= expected.own.peak / 256
    actual = truth.float()
    del truth
    assert held() is None
    assert not expected.exceeds(expected.error_of(actual))
    actual[-1] += 1e-4
    assert expected.exceeds(expected.error_of(actual))


def test_a_large_weight_that_the_reference_writes_into_is_put_back(monkeypatch):
    monkeypatch.setattr(model, "LARGE", 1)
    table = nn.Embedding(9, 4, max_norm=0.5)
    before = table.weight.detach().clone()
    assert parity.check(table, table, torch.arange(9)).passed
    assert torch.equal(table.weight, before)


def test_a_large_gradient_that_comes_in_parts_is_compared_whole(monkeypatch):
    monkeypatch.setattr(model, "LARGE", 1)
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)

    def twice(x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True)

    parity.assert_parity(twice, lambda x: layer(layer(x)), x)
    result = parity.check(twice, lambda x: layer(x @ layer.weight.detach().T + layer.bias), x)
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(weight)"]


def mapped(tensor):
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "memfd:parity" in line]
    return any(start <= (tensor if isinstance(tensor, int) else tensor.data_ptr()) < end for start, end in spans)


def test_large_tensors_reach_workers_through_memory_that_none_can_change_for_another():
    workers, count = Workers({"One": {}, "Other": {}}), SHARED_BYTES // 4
    sent, kept = torch.arange(count, dtype=torch.float32), torch.ones(count + 1)
    replies = workers.call(
        lambda *tensors: (all(map(mapped, tensors)), tensors[0].add_(1) + tensors[1][1:]),
        *(sent, kept),
        timeout=60,
        doing="it",
        share=[sent],
    )
    workers.close()
    assert [(there, mapped(total), torch.equal(total, sent + 2)) for there, total in replies] == [(True,) * 3] * 2
    assert (mapped(sent), mapped(kept), sent[-1]) == (True, False, count - 1)
    address = sent.data_ptr()
    del sent, replies
    gc.collect()
    assert not mapped(address)


class Leaky(nn.Sequential):
    pass


def still_held():
    gc.collect()
    return sum(type(found) in (Leaky, Oracle, Observation) for found in gc.get_objects())


@pytest.mark.parametrize("backend", [parity.Local(), TensorParallel(2), MoE(), Swarm(1)], ids=lambda b: b.label)
@pytest.mark.parametrize("factor", [1, 2])
def test_no_model_or_run_outlives_its_item(run, backend, factor):
    if why := backend.unavailable():
        pytest.skip(why)
    before, call = still_held(), {"candidate": lambda module, x: module(x) * factor}
    result = run(*[lambda hidden: Leaky(*mlp(hidden))] * 2, backend=backend, call=call, **ONE)
    assert (result.status, still_held()) == ("passed" if factor == 1 else "failed", before)


def test_examples_leave_no_context_variables_behind(run):
    run(mlp, mlp, **ONE)
    before = len(contextvars.copy_context())
    assert run(mlp, mlp, examples=5).passed
    assert len(contextvars.copy_context()) == before


class Counted(nn.Sequential):
    runs = 0

    def forward(self, x):
        Counted.runs += 1
        return super().forward(x)


def on_backends(case, backends, shared, dims=None):
    suite = parity.Suite([case], dims=dims or {"rows": (1, 9), "hidden": (2, 12)}, backends=backends)
    settings, results, runs = Settings(timeout=60, examples=4, shared=shared), [], []
    for backend in backends:
        Counted.runs = 0
        results.append(replace(suite.run(Item("id", "s", case, backend, torch.float32), settings), seconds=0))
        runs.append(Counted.runs)
    return results, runs


def test_backends_share_the_references_runs_and_get_the_same_results():
    def candidate(hidden):
        return reordered(mlp(hidden))

    case = parity.Case("case", lambda hidden: Counted(*mlp(hidden)), candidate, parity.normal("rows hidden", std=1))
    backends = [parity.Local(), parity.Local("cpu"), TensorParallel(1), TensorParallel(2)]
    (alone, each), (together, shared) = (on_backends(case, backends, s) for s in (None, OracleCache(keeping=True)))
    assert ({result.status for result in alone}, together) == ({"passed"}, alone)
    assert each[0] > 4, "some simulated runs were needed"
    # On ranks, round_trip builds one more reference for each example.
    assert (each, shared) == ([each[0]] * 2 + [each[0] + 4] * 2, [each[0], 0, 4, 0])


def test_one_backends_simulated_runs_do_not_widen_anothers_budget():
    def candidate(reference, world_size=None):
        return reference if world_size else reordered(reference)

    case, backends = (
        parity.Case("case", mlp, candidate, parity.normal("rows hidden", std=1)),
        [parity.Local(), TensorParallel(1)],
    )
    assert on_backends(case, backends, OracleCache(keeping=True))[0] == on_backends(case, backends, None)[0]


def test_a_reference_that_depends_on_the_backend_is_not_shared():
    def scaled(world_size):
        return lambda x: x * world_size

    case = parity.Case("case", scaled, lambda: lambda x: x * 1, parity.normal("rows hidden"), checks=["forward"])
    results, _ = on_backends(
        case, [TensorParallel(1), TensorParallel(2)], OracleCache(keeping=True), {"rows": 2, "hidden": 2}
    )
    assert [result.status for result in results] == ["passed", "failed"]


def test_inputs_that_differ_only_in_a_number_are_not_shared():
    factors = itertools.count(2)
    case = parity.Case("case", lambda: torch.mul, lambda: torch.mul, lambda: (torch.randn(3), next(factors)))
    results, _ = on_backends(case, [parity.Local(), parity.Local("cpu")], OracleCache(keeping=True))
    assert [result.status for result in results] == ["passed", "passed"]


def test_the_plugin_shares_between_neighbouring_items_and_keeps_nothing_afterwards(pytester):
    pytester.makepyfile(
        """
import gc, parity, torch
from parity.reference.oracle import Oracle
runs = []
case = parity.Case("case", lambda: lambda x: runs.append(1) or -x, lambda: torch.neg, parity.normal("3"))
suite = parity.Suite([case], backends=[parity.Local(), parity.Local("cpu")], dtypes=["fp32", "bf16"], max_examples=3)

def test_afterwards():
    # In each dtype: three examples, and the rounding samples that measure the floor.
    gc.collect()
    assert (len(runs), [found for found in gc.get_objects() if type(found) is Oracle]) == (8, [])
"""
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=5)


def nested(depth):
    return lambda: lambda x: [nested(depth - 1)()(x)] if depth else x


@pytest.mark.parametrize(
    ("factory", "options", "words"),
    [
        (mlp, {"dims": {"rows": 10**9, "hidden": 8}}, "8,000,000,000 elements*4,294,967,296*elements=8000000000"),
        (lambda: nn.Linear(2**15, 2**15), {}, "made 4.0 GiB of weights*at least 8.0 GiB*limit is 4.0*memory=8GiB"),
        (lambda: lambda x: x.sum() * torch.ones(()).expand(2**26), {}, "mul gives a tensor of shape (67108864,)"),
        (nested(101), {}, "nested more than 100 levels deep*--parity-limit depth=200"),
        (mlp, {"backend": TensorParallel(1000)}, "1,000 ranks, and the limit is 64*--parity-limit ranks=1000"),
    ],
)
def test_what_is_past_a_limit_is_refused_with_the_figures_and_the_option(run, monkeypatch, factory, options, words):
    memory = psutil.Process().memory_info().rss + 2**28 if "mul" in words else "4GiB"
    monkeypatch.setenv("PARITY_LIMITS", f"memory={memory}")
    result = run(factory, factory, **ONE | options)
    assert (result.status, result.examples) == ("error", 1)
    pytest.LineMatcher([result.reason]).fnmatch_lines([f"*{words}*"])


def test_given_modules_that_cannot_fit_are_refused(monkeypatch):
    layer = nn.Linear(1024, 1024)
    monkeypatch.setenv("PARITY_LIMITS", "memory=10MB")
    assert "has 1,049,600 parameters" in parity.check(layer, layer, torch.ones(1024)).reason


def test_limits_can_be_raised_and_a_wrong_one_is_refused(run, pytester, monkeypatch):
    monkeypatch.setenv("PARITY_LIMITS", "depth=102 ranks=3")
    assert run(nested(101), nested(101), **ONE).passed
    pytester.parseconfigure("--parity-limit=ranks=128,memory=1.5gib")
    assert [limit(name) for name in ("depth", "ranks", "memory")] == [102, 128, 3 * 2**29]
    for text, words in (("rank=3", "Did you mean 'ranks'"), ("ranks=3GB", "as in ranks=128"), ("memory=0", "200GiB")):
        with pytest.raises(pytest.UsageError, match=words):
            pytester.parseconfigure(f"--parity-limit={text}")
