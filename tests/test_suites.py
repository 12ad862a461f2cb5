"""Declaring suites, drawing their examples, and loading their weights."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import parity
from parity import Case, Dim, InvalidArgument, Suite
from parity_tp import TensorParallel

X = parity.normal("rows hidden")
DIMS = {"rows": (1, 4), "hidden": (1, 4)}


def linear(hidden):
    return nn.Linear(hidden, 3)


def same(reference):
    return reference


def case(name="a", inputs=X, candidate=same, **options):
    return Case(name, linear, candidate, inputs, **options)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Suite([]), "no cases.*Add at least one"),
        (lambda: Suite(case(), dims=DIMS), "cases must be a list"),
        (lambda: Suite([case(), case()], dims=DIMS), "2 cases are named 'a'. Rename"),
        (
            lambda: Suite([case(inputs={"x": [parity.normal("rows hiden")]})], dims=DIMS),
            "'a'.*unknown dim 'hiden'.*mean 'hidden'",
        ),
        (lambda: Suite([case()], dims={**DIMS, "rows": (5, 2)}), r"Dim 'rows'.*\(5, 2\) is empty"),
        (lambda: Dim(9, 15, multiple_of=8), "no multiple of 8.*Widen"),
        (
            lambda: Suite(
                [case()], dims={**DIMS, "rows": Dim(1, 2, multiple_of="world_size")}, backends=[TensorParallel(3)]
            ),
            "'rows'.*no multiple of 3",
        ),
        (
            lambda: Suite([case()], dims={**DIMS, "rows": Dim(1, 8, multiple_of="heads")}),
            "'rows' is a multiple of 'heads'",
        ),
        (
            lambda: Suite([case(candidate=lambda mesh: None)], dims=DIMS),
            "'a'.*backend local.*'mesh', which nothing provides",
        ),
        (lambda: Suite([case(inputs=lambda width: None)], dims=DIMS), "inputs function.*'width'"),
        (lambda: Suite([case()], dims=DIMS, examples=[{"row": 1}]), "unknown dim 'row'.*mean 'rows'"),
        (lambda: Suite([case()], dims=DIMS, grid={"rows": [1]}), "named 'rows'"),
        (lambda: Suite([case()], dims={**DIMS, "dtype": 3}), "parity provides it"),
        (lambda: Suite([case()], dims=DIMS, grid={"bias": []}), r"no grid\['bias'\]"),
        (lambda: Suite([case()], dims=DIMS, dtypes=[torch.int8]), "not a dtype that can be tested"),
        (lambda: Suite([case()], dims=DIMS, backends=[parity.Local]), "must be a Backend instance"),
        (lambda: Suite([case()], dims=DIMS, max_examples=0), "would run nothing"),
        (lambda: case(checks=["forwards"]), "mean 'forward'"),
        (lambda: case(checks=[]), "nothing would be compared"),
        (lambda: case(tolerance=1e-3), "parity.Tolerance"),
        (lambda: case(layout={"weight": 0}), "parity.Sharded"),
        (lambda: case(candidate=nn.ReLU()), "function that builds the module"),
        (lambda: parity.normal("rows 2 * hidden"), "spaces only between sizes"),
        (lambda: parity.Noise(weights="int9"), "Known: .*int8"),
        (lambda: TensorParallel(3, mesh={"dp": 2, "tp": 2}), "4 ranks, not world_size=3"),
        (lambda: TensorParallel(2, setup=lambda size: None), "setup function.*'size'"),
    ],
)
def test_bad_declarations_are_refused(declare, message):
    with pytest.raises(InvalidArgument, match=message):
        declare()


def test_awkward_sizes_come_early_and_constraints_hold(run):
    dims = {"heads": (1, 5), "hidden": Dim(1, 200, multiple_of=(2, "heads")), "rows": (1, 1000)}
    shapes = run(linear, same, dims=dims, examples=20).shapes
    assert all(shape["hidden"] % (2 * shape["heads"]) == 0 for shape in shapes)
    assert shapes[0] == {"heads": 1, "hidden": 2, "rows": 1}
    awkward = {2, 503, 1000} | {2**power + step for power in range(2, 10) for step in (-1, 1)}
    assert len({shape["rows"] for shape in shapes} & awkward) >= 3


@pytest.mark.parametrize("pinned", [(), [{"rows": 90, "hidden": 77}]])
@pytest.mark.parametrize("seed", range(3))
def test_a_failure_shrinks_to_the_smallest_shape(run, pinned, seed):
    def candidate(reference):
        return lambda x: reference(x) + (x.shape[0] >= 13 and x.shape[1] >= 5)

    result = run(linear, candidate, dims={"rows": (1, 100), "hidden": (1, 100)}, examples=20, pinned=pinned, seed=seed)
    assert (result.failure.example["rows"], result.failure.example["hidden"]) == (13, 5)


def test_a_pinned_example_runs_even_outside_the_ranges(run):
    result = run(linear, lambda reference: lambda x: reference(x) + (len(x) == 377), pinned=[{"rows": 377}])
    assert (result.status, result.failure.example["rows"]) == ("failed", 377)


def test_input_specs(run):
    seen = []

    def record(pair, table, *, ids, mask, flag):
        seen.append((pair, table, ids, mask, flag))
        return pair[0] + pair[1] + table["u"].sum()

    inputs = {
        "pair": [X, X],
        "table": {"u": parity.uniform(("2*rows", 3), 5, 6)},
        "ids": parity.token_ids("rows 50", vocab="hidden"),
        "mask": parity.padding_mask("4 20", side="left"),
        "flag": "kept",
    }
    assert run(lambda: record, same, inputs, dims={"rows": 20, "hidden": 30}, examples=6, dtype=torch.float16).passed
    for pair, table, ids, mask, flag in seen:
        assert (pair[0].dtype, table["u"].shape, flag) == (torch.float16, (40, 3), "kept")
        assert not torch.equal(*pair)
        assert 5 <= table["u"].min() <= table["u"].max() <= 6
        assert (ids.min(), ids.max()) == (0, 29)
        assert mask[:, -1].all()
    assert {bool(mask.all()) for *_, mask, _ in seen} == {True, False}
    scales = [float(pair[0].detach().std()) for pair, *_ in seen]
    assert max(scales) > 100 * min(scales)


def test_inputs_may_be_a_function_of_the_dims(run):
    result = run(linear, lambda reference: lambda x: reference(x.abs()), lambda rows, hidden: -torch.rand(rows, hidden))
    assert result.status == "failed"


class Renamed(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.fc = nn.Linear(hidden, 3)

    def forward(self, x):
        return self.fc(x)


def test_weights_that_do_not_match_are_an_error_that_lists_them(run):
    result = run(linear, Renamed)
    assert result.status == "error"
    assert "lacks weight, bias" in result.reason
    assert "nothing was loaded into fc.weight, fc.bias" in result.reason
    assert "lacks bias" in run(linear, lambda hidden: nn.Linear(hidden, 3, bias=False)).reason
    assert "has the shape (4," in run(linear, lambda hidden: nn.Linear(hidden, 4)).reason.replace("(4,)", "(4,")
    assert run(linear, Renamed, weights={"": "fc"}).passed


class Fused(nn.Module):
    def __init__(self, hidden, fault):
        super().__init__()
        self.both = nn.Parameter(torch.empty(hidden + 1, 3))
        self.both.register_hook(lambda grad: grad * torch.tensor([1.0] * hidden + [fault])[:, None])

    def forward(self, x):
        return x @ self.both[:-1] + self.both[-1]


def test_gradients_come_back_through_a_weight_mapping(run):
    def fuse(state):
        return {"both": torch.cat([state["weight"].T, state["bias"][None]])}

    assert run(linear, functools.partial(Fused, fault=1.0), weights=fuse).passed
    result = run(linear, functools.partial(Fused, fault=2.0), weights=fuse)
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(bias)"]


def test_fresh_weights_are_redrawn_and_loaded_ones_are_kept(run):
    def ignores_the_gain(reference):
        return lambda x: nn.functional.layer_norm(x, (8,)) + reference.bias

    only_forward = {"dims": {"rows": 3, "hidden": 8}, "checks": ["forward"]}
    assert run(lambda: nn.LayerNorm(8), ignores_the_gain, **only_forward).status == "failed"
    assert run(lambda: nn.LayerNorm(8), ignores_the_gain, redraw=False, **only_forward).passed
    checkpoint, seen = linear(8).state_dict(), []

    def pretrained():
        model = linear(8)
        model.load_state_dict(checkpoint)
        return model

    assert run(pretrained, lambda reference: seen.append(reference.weight) or reference, **only_forward).passed
    assert all(torch.equal(weight, checkpoint["weight"]) for weight in seen)


@pytest.mark.parametrize("seed", [torch.manual_seed, lambda seed: torch.default_generator.manual_seed(seed)])
def test_a_factory_that_seeds_itself_is_not_taken_for_pretrained(run, seed):
    def seeded(hidden):
        seed(0)
        return nn.Sequential(nn.Linear(hidden, 8), nn.LayerNorm(8))

    def without_gain(reference):
        return lambda x: nn.functional.layer_norm(reference[0](x), (8,))

    assert run(seeded, without_gain, checks=["forward"]).status == "failed"


def test_a_candidate_that_patches_the_references_class_is_refused(run):
    def patches(reference):
        nn.Sigmoid.forward = lambda self, x: x.tanh()
        return reference

    def patches_for_itself(reference):
        with mock.patch.object(nn.Sigmoid, "forward", lambda self, x: x.tanh()):
            yield reference

    assert "The candidate replaced Sigmoid.forward" in run(lambda: nn.Sigmoid(), patches).reason
    assert run(lambda: nn.Sigmoid(), patches_for_itself).status == "failed"


def test_a_cached_reference_is_not_shared_with_the_candidate(run):
    model = nn.Sequential(linear(8), nn.Tanh())
    before = model[0].weight.clone()

    def swaps_the_activation(reference):
        reference[1] = nn.Sigmoid()
        return reference

    assert (
        run(lambda: model, swaps_the_activation, dims={"rows": 3, "hidden": 8}, dtype=torch.bfloat16).status == "failed"
    )
    assert isinstance(model[1], nn.Tanh)
    assert torch.equal(model[0].weight, before)


def test_buffers_are_cast_only_if_the_reference_needs_it(run):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.linspace(0, 1, 8))
            self.fc = nn.Linear(8, 3)

        def forward(self, x):
            return self.fc(x + self.table)

    result = run(Positions, Positions, dims={"rows": 3, "hidden": 8}, dtype=torch.bfloat16)
    assert result.passed
    assert "All buffers were cast" in result.notes[0]


@pytest.mark.parametrize(
    ("reference", "candidate", "culprit"),
    [
        (lambda: lambda x: 1 / 0, same, "The reference raised ZeroDivisionError"),
        (lambda: 1 / 0, same, "The reference's factory raised ZeroDivisionError"),
        (linear, lambda: None, "The candidate factory returned a NoneType"),
        (linear, lambda reference: lambda x: 1 / 0, "The candidate raised ZeroDivisionError"),
    ],
)
def test_a_crash_is_blamed_on_its_side(run, reference, candidate, culprit):
    result = run(reference, candidate)
    assert (result.status, result.reason[: len(culprit)]) == ("error", culprit)


def test_a_local_candidate_that_hangs_times_out(run):
    def spins(x):
        while True:
            pass

    result = run(linear, lambda reference: spins, timeout=0.5)
    assert (result.status, result.examples) == ("error", 1)
    assert "in spins" in result.failure.traceback


def test_checks_that_a_backend_cannot_do_are_shown(run):
    result = run(linear, same, checks=["forward", "replicas"])
    assert (result.status, result.checks, list(result.not_checked)) == ("passed", ["forward"], ["replicas"])
    assert run(linear, same, checks=["replicas"]).status == "skipped"


def test_a_pattern_that_matches_nothing_is_noted(run):
    assert "ignore= names 'outptu'" in run(linear, same, ignore=["outptu"]).notes[0]


def test_compiled_candidates_stay_compiled_over_many_shapes(run):
    def faulty_on_the_twelfth(graph, _):
        compilations.append(graph)
        return graph if len(compilations) < 12 else lambda *args: [y + 1 for y in graph(*args)]

    compilations = []
    compiled = torch.compile(lambda x: x.sin(), backend=faulty_on_the_twelfth, dynamic=False)
    pinned = [{"rows": rows} for rows in range(1, 15)]
    assert run(lambda: torch.sin, lambda: compiled, pinned=pinned, examples=0).status == "failed"


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_skipping_one_shape_does_not_drop_the_others(run, factor, status):
    def choosy(reference, rows):
        if rows == 1:
            raise parity.Skip("one row")
        return lambda x: reference(x) * factor

    result = run(linear, choosy, pinned=[{"rows": 1}, {"rows": 4}])
    assert result.status == status
    assert ("skipped: one row" in " ".join(result.notes)) == (status == "passed")
