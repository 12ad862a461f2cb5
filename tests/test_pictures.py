"""The numbers behind the report's pictures point at a planted fault, and stay small."""

import copy
import json

import pytest
import torch
from torch import nn

import parity
from parity.diagnosis import pictures
from parity.results.parts import MOST_POINTS, OFF_SCALE
from parity_tp import TensorParallel


def beyond(heat_map):
    return [(y, x) for y, row in enumerate(heat_map.cells) for x, share in enumerate(row) if (share or 0) > 1]


def profile(result, kind):
    return next(profile for profile in result.failure.profiles if profile.kind == kind)


def wrong(profile):
    return [name for name, share in profile.points.items() if share > 1]


def spoiled(function, at, by):
    def candidate(x):
        y = function(x).clone()
        y[at] += by
        return y

    return candidate


@pytest.mark.parametrize(
    ("function", "by", "options"),
    [
        (torch.sin, 0.01, {}),
        (torch.sin, torch.nan, {}),
        (torch.sin, 0.01, {"tolerance": "exact"}),
        (torch.sin, 0.01, {"tolerance": parity.Tolerance(atol=1e-3)}),
        (lambda x: torch.complex(x, x), 0.01j, {}),
        (lambda x: torch.ones_like(x, dtype=torch.long), 1, {}),
    ],
)
def test_one_bad_element_in_a_million_shows_in_exactly_its_cell(function, by, options):
    x = torch.randn(3, 333, 1001)
    result = parity.check(function, spoiled(function, (2, 332, 700), by), (x,), checks=["forward"], **options)
    (heat_map,) = result.failure.heat_maps
    assert (heat_map.tensor, heat_map.shape) == ("output", [3, 333, 1001])
    assert beyond(heat_map) == [(998 // heat_map.block[0], 700 // heat_map.block[1])]
    assert len(heat_map.cells) <= pictures.MOST_ROWS
    assert len(heat_map.cells[0]) <= pictures.MOST_COLUMNS
    assert len(json.dumps(result.to_dict(), allow_nan=False)) < 15_000


def test_a_nan_is_off_the_scale_and_a_scalar_has_no_map():
    result = parity.check(torch.sin, spoiled(torch.sin, 1, torch.nan), (torch.randn(3),))
    assert [share == OFF_SCALE for share in result.failure.heat_maps[0].cells[0]] == [False, True, False]
    result = parity.check(torch.sum, lambda x: x.sum() + 1, (torch.randn(3),))
    assert (result.status, result.failure.heat_maps) == ("failed", [])


def test_an_error_just_beyond_its_budget_is_not_rounded_into_it():
    x, tolerance = torch.ones(2, dtype=torch.float64), parity.Tolerance(atol=1.0)
    result = parity.check(torch.abs, spoiled(torch.abs, 0, 1.0001), (x,), tolerance=tolerance)
    assert beyond(result.failure.heat_maps[0]) == [(0, 0)]


def test_a_shrunk_failure_is_drawn_at_a_shape_that_shows_something(run):
    result = run(lambda: torch.sin, lambda: spoiled(torch.sin, -1, 1))
    (heat_map,) = result.failure.heat_maps
    assert (result.failure.example["rows"], heat_map.example) == (1, {"rows": 6, "hidden": 6})
    assert beyond(heat_map) == [(5, x) for x in range(6)]
    assert [comparison.tensor for comparison in result.failure.held] == ["grad(input)"]


def test_pooled_layers_keep_the_name_of_the_first_to_diverge():
    model = nn.Sequential(*(nn.Identity() for _ in range(200)))
    other = copy.deepcopy(model)
    other[130] = nn.Tanh()
    result = parity.check(model, other, (torch.randn(4, 4),))
    layers = profile(result, "forward")
    assert (wrong(layers)[0], layers.pooled) == ("130: output", 4)
    assert len(layers.points) <= MOST_POINTS
    assert wrong(profile(result, "backward"))[0] == "130: grad(input)"


@pytest.mark.parametrize("sharded", [False, True])
def test_the_rank_with_the_wrong_copy_or_shard_stands_out(run, sharded):
    def candidate(rank):
        return lambda x: x.sin() * (1 + rank / 100)

    layout = {"input": parity.Sharded(0), "output": parity.Sharded(0)} if sharded else {}
    backend = TensorParallel(2, device="cpu")
    dims = {"rows": [4], "hidden": [3]}
    result = run(lambda: torch.sin, candidate, backend=backend, layout=layout, dims=dims, checks=["forward"])
    ranks = profile(result, "rank")
    assert (list(ranks.points), wrong(ranks)) == (["rank 0", "rank 1"], ["rank 1"])


def test_the_decode_step_at_which_a_cache_overflows_stands_out():
    def step(module, state, x):
        seen = x if state is None else torch.cat([state, x], 1)
        sums = torch.stack([seen[:, max(0, i - 4) : i + 1].sum(1) for i in range(seen.shape[1])], 1)
        return sums[:, -x.shape[1] :], seen

    def total(x):
        return x.cumsum(1)

    result = parity.check(total, total, (torch.randn(2, 8, 3),), checks=["forward", "decode"], step=step)
    assert wrong(profile(result, "step")) == ["position 5", "position 6", "position 7"]
