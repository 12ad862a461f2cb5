"""What a call leaves behind, and what the same candidate does when it is called again."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from benchmarks.catalog import effects
from parity.adapter import Observation, load_candidate
from parity_moe import MoE
from parity_swarm import Swarm
from parity_tp import TensorParallel

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
BACKENDS = [parity.Local(), TensorParallel(2), MoE()]


def kinds(result):
    assert result.status == "failed", str(result)
    return [finding.kind for finding in result.failure.findings]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.label)
@pytest.mark.parametrize(
    ("flaw", "kind", "words"),
    [
        (effects.clears_its_input, "overwritten", "overwrites=['input']"),
        (effects.decays_its_weight, "overwritten", "weight is overwritten"),
        (effects.forgets_its_gradient, "needs_calls", "two backward passes should add up"),
        (effects.without_bias_in_inference, "needs_calls", "fails only with gradients turned off"),
    ],
)
def test_check_finds_it_on_every_backend_and_leaves_the_model_alone(backend, flaw, kind, words):
    layer, x = nn.Linear(8, 4), X.clone()
    before = copy.deepcopy(layer.state_dict())
    result = parity.check(layer, lambda x: flaw(layer, x), x, backend=backend)
    assert (kind in kinds(result), words in str(result)) == (True, True), str(result)
    torch.testing.assert_close((layer.state_dict(), x), (before, X), rtol=0, atol=0)


def test_an_input_that_is_overwritten_going_backward():
    def candidate(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda grad: grad + x.data.zero_())
        return y

    assert kinds(parity.check(lambda x: x * 2, candidate, X)) == ["overwritten"]
    assert parity.check(lambda x: x * 2, candidate, X, overwrites=["input"]).passed


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.label)
@pytest.mark.parametrize(
    ("flaw", "words"),
    [("shares_workspace", "another call comes between"), ("reuses_output", "output is overwritten by the candidate")],
)
def test_a_kernel_that_is_careless_with_what_it_saves_for_the_backward_pass(backend, flaw, words):
    result = parity.check(torch.tanh, effects.squashed(**{flaw: True}), X, backend=backend)
    assert (result.status, words in str(result)) == ("failed", True), str(result)


def test_a_crash_in_inference_is_an_error_unless_the_candidate_needs_gradients():
    result = parity.check(torch.sin, lambda x: x.sin() if torch.is_grad_enabled() else x.sine(), X)
    assert (result.status, "with gradients turned off" in result.reason) == ("error", True)

    def hooked(x):
        x.register_hook(lambda grad: grad)
        return x.sin()

    result = parity.check(torch.sin, hooked, X)
    assert (result.status, "calls with gradients turned off" in result.not_checked) == ("passed", True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_reference_whose_fast_path_takes_nested_tensors(factor):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    port, padding = copy.deepcopy(model), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    port.layers[0].linear2.weight.data *= factor
    result = parity.check(model, port, X.view(2, 3, 8), {"src_key_padding_mask": padding}, checks=["forward"])
    assert result.status == ("passed" if factor == 1 else "failed"), str(result)


def test_a_large_weight_whose_rows_are_swapped_in_place():
    layer = nn.Linear(8, 4096, bias=False)

    def candidate(x):
        y = F.linear(x, layer.weight.clone())
        layer.weight.data[[0, 1]] = layer.weight.data[[1, 0]]
        return y

    assert "overwritten" in kinds(parity.check(layer, candidate, X))


@pytest.mark.parametrize("backend", BACKENDS[:2], ids=lambda backend: backend.label)
def test_running_statistics_are_compared_under_a_wrappers_names(backend):
    class Wrapper(nn.Module):
        def __init__(self, inner, recompute):
            super().__init__()
            self.inner, self.recompute = inner, recompute

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False) if self.recompute else self.inner(x)

    model = effects.normalized(8)
    sound, twice = (Wrapper(copy.deepcopy(model), recompute) for recompute in (False, True))
    passed = parity.check(model, sound, X, train=True, backend=backend)
    assert (passed.status, "1.running_var after the call" in [t.tensor for t in passed.tensors]) == ("passed", True)
    result = parity.check(model, twice, X, train=True, backend=backend)
    assert {c.tensor.split()[0] for c in result.failure.comparisons} == {
        f"1.{name}" for name, _ in model[1].named_buffers()
    }


def test_running_statistics_survive_the_round_trip_after_any_number_of_calls(run):
    sides = [lambda hidden: nn.BatchNorm1d(hidden)] * 2
    result = run(*sides, backend=TensorParallel(2), dims={"rows": (4, 8), "hidden": 8}, train=True, examples=8)
    assert (result.status, "round_trip" in result.checks, "call between the passes" in result.variations) == (
        "passed",
        True,
        True,
    )


def test_a_dropout_mask_that_outlives_its_call():
    masks = []

    class Dropped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            masks.append(F.dropout(torch.ones_like(x)))
            return x * masks[-1]

        @staticmethod
        def backward(ctx, grad):
            return grad * masks[-1]

    assert parity.check(nn.Dropout(), lambda x: x * F.dropout(torch.ones_like(x)), X, train=True).passed
    assert "needs_calls" in kinds(parity.check(nn.Dropout(), Dropped.apply, X, train=True))


def test_statistics_that_are_never_updated():
    norm = nn.BatchNorm1d(8)
    result = parity.check(norm, lambda x: F.batch_norm(x, None, None, norm.weight, norm.bias, True), X, train=True)
    assert (result.status, "running_mean after the call" in result.reason) == ("failed", True)


def test_an_output_that_is_a_view_of_a_weight():
    table = nn.Embedding(6, 8)
    result = parity.check(lambda x: table(torch.arange(4)), lambda x: table.weight[:4], X)
    assert (kinds(result), "shares memory with weight" in str(result)) == (["aliased"], True)


@pytest.mark.parametrize("keep", [lambda x: x.mean(0), lambda x: x.abs().max(), lambda x: x > 0])
def test_a_table_in_a_closure_that_outlives_the_first_call(keep):
    tables = {}
    result = parity.check(lambda x: x * keep(x.detach()), lambda x: x * tables.setdefault(0, keep(x.detach())), X)
    assert "needs_calls" in kinds(result)


def test_a_reference_with_state_of_its_own_is_followed_through_every_call():
    class Counting(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.step, self.calls = step, 1

        def forward(self, x):
            self.calls += self.step
            return x * (self.calls - self.step)

    assert parity.check(Counting(1), Counting(1), X).variations == [
        "transposed gradients",
        "second call",
        "other values",
        "two backward passes",
        "call between the passes",
        "no gradients",
    ]
    assert "needs_calls" in kinds(parity.check(Counting(1), Counting(0), X))
    assert parity.check(Counting(1), Counting(0), X, vary=[]).passed


@pytest.mark.parametrize(
    ("reference", "candidate", "x"),
    [
        (lambda p: p.detach() / p.detach().sum(-1, True), lambda p: p.detach().clone(), X.softmax(-1)),
        (lambda a: a.detach().sort().values, lambda a: a.detach().clone(), X.sort().values),
        (lambda a: a.detach().tril(), lambda a: a.detach().clone(), X[:, :6].tril()),
        (lambda a: a.detach().T.clone(), lambda a: a.detach().clone(), X @ X.T),
    ],
    ids=["probabilities", "sorted", "triangular", "symmetric"],
)
def test_the_other_values_of_check_keep_what_a_candidate_may_rely_on(reference, candidate, x):
    result = parity.check(reference, candidate, x)
    assert (result.status, "other values" in result.variations) == ("passed", True)


def test_a_graph_that_is_kept_between_calls_is_an_error():
    class Cached(nn.Linear):
        scaled = None

        def forward(self, x):
            self.scaled = self.weight.tanh() if self.scaled is None else self.scaled
            return F.linear(x, self.scaled)

    layer = Cached(8, 4, bias=False)
    result = parity.check(lambda x: F.linear(x, layer.weight.tanh()), layer, X)
    assert (result.status, "on a second call" in result.reason) == ("error", True)


class Stale(nn.Module):
    def __init__(self, hidden, *is_stale):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(hidden, hidden), effects.Positions(*is_stale))

    def forward(self, x):
        return self.blocks(x)


@pytest.mark.parametrize("backend", [*BACKENDS, Swarm(1)], ids=lambda backend: backend.label)
def test_a_suite_calls_one_candidate_at_other_sizes_and_replays_that(run, backend):
    if why := backend.unavailable():
        pytest.skip(why)
    options = {"inputs": parity.normal("2 rows hidden"), "backend": backend, "examples": 12}
    sides = lambda hidden: Stale(hidden), lambda hidden: Stale(hidden, lambda table, length: len(table) < length)
    result = run(*sides, **options)
    assert ("needs_calls" in kinds(result), "after one with larger sizes" in str(result)) == (True, True)
    assert parity.load_replay(result.failure.replay).variation == ("after longer",)
    assert run(*sides, **options, replay=result.failure.example).status == "failed"
    assert run(*sides, **options, vary=["values", "strides"]).passed


def test_a_backend_that_calls_once_says_so(run):
    class Once(parity.Backend):
        name, checks = "once", ("forward",)

        def load_candidate(self, job):
            return load_candidate(job).target

        def run(self, candidate, job):
            return [Observation.of(candidate(*job.inputs.args))]

    result = run(lambda: torch.sin, lambda: torch.sin, backend=Once(), examples=8)
    assert (result.status, "No second call was tried" in " ".join(result.notes)) == ("passed", True)
    assert not {"second call", "after shorter", "after longer"} & {*result.variations}
