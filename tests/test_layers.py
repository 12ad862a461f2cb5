"""The verdict layer by layer."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import parity
from benchmarks.catalog import deep
from benchmarks.catalog.model import Experts
from benchmarks.catalog.rewrites import split_linear
from benchmarks.verdicts import ENTRIES, item_for
from parity.adapter import Observation, load_candidate
from parity.examples.example import Example, Space
from parity.matching.boundaries import is_private
from parity.search.example_runs import ExampleRuns
from parity.search.item import Settings
from parity.trace.observation import Replica
from parity_moe import MoE
from parity_swarm import Swarm
from parity_tp import TensorParallel

X = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
OPTIONS = {"args": X, "dtype": torch.bfloat16, "vary": []}


@pytest.fixture
def sides():
    model = deep.Deep(32, depth=4)
    return model, copy.deepcopy(model)


def wrong(result):
    assert result.status == "failed", str(result)
    return result.failure.modules


@pytest.mark.parametrize(
    ("name", "dims", "seed", "variation"),
    [
        ("deep: a bias added later", {"batch": 2, "seq": 3, "hidden": 32}, 965334, ("large values",)),
        ("deep: no key bias", {"batch": 1, "seq": 3, "hidden": 32}, 988804, ()),
        ("deep: no key bias", {"batch": 2, "seq": 3, "hidden": 32}, 988804, ("expanded inputs",)),
    ],
)
def test_inputs_that_hide_a_moved_boundary_raise_no_false_alarm(name, dims, seed, variation):
    trials = ExampleRuns(item_for(ENTRIES[name], torch.bfloat16), Settings(timeout=60), Space({}, {}))
    assert not trials.judged(Example(dims, seed), variation).mismatches


def test_two_backward_passes_raise_no_false_alarm_in_the_layers(command):
    pytest.importorskip("transformers")
    run = command(
        "check --tiny olmo2 --dtype bf16 --checks forward,backward --replay batch=1,seq=1,padding=0,seed=885442"
    )
    assert run.status == 0, run.out


def test_a_fault_beside_a_moved_boundary_is_placed_in_its_block(sides):
    block = sides[1].blocks[1]
    for norm in (model.blocks[1].norm1 for model in sides):
        norm.weight.data = torch.linspace(0.5, 1.5, 32)
    # The gain moves into the matrices after the norm, but the keys are forgotten.
    for layer in (block.attention.q, block.attention.v):
        layer.weight.data *= block.norm1.weight.data
    block.norm1.weight.data.fill_(1)
    assert wrong(parity.check(*sides, X, checks=["forward"])) == ["blocks.1.attention"]


@pytest.mark.parametrize("factor", [1.05, 1.5, 3])
def test_a_residual_stream_with_a_low_floor_hides_no_module(factor):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + sum(layer(x) for layer in self) / 100

    model = Residual(*(nn.Linear(32, 32) for _ in range(10)))
    port = copy.deepcopy(model)
    deep.scale_output(port[4], factor)
    assert wrong(parity.check(model, port, **OPTIONS, checks=["forward"])) == ["4"]


def test_a_module_that_is_never_called_is_not_blamed_for_its_parent():
    model = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    port = copy.deepcopy(model)
    port.self_attn.num_heads = 2
    assert wrong(parity.check(model, port, X, vary=[])) == ["self_attn"]


def test_a_wrong_module_whose_effect_is_slight_is_not_taken_for_rounding():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x.bfloat16().float()) / 1000

    model = Residual(nn.Linear(32, 32), nn.Linear(32, 32))
    port = copy.deepcopy(model)
    port[1].weight.data *= 1.5
    result = parity.check(model, port, X, checks=["forward"], vary=[])
    assert (wrong(result), "lower_precision" in [finding.kind for finding in result.failure.findings]) == (["1"], False)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_wrong_gradient_of_a_second_input_is_blamed_on_its_own_module(swapped):
    class Mix(nn.Module):
        factor = 1.0

        def forward(self, x, gate, shift):
            return x * (gate * self.factor + (gate * (1 - self.factor)).detach()) + shift

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.shift, self.mix, self.swapped = nn.Linear(32, 32), nn.Linear(32, 32), Mix(), False

        def forward(self, x):
            others = {"gate": self.gate(x), "shift": self.shift(x)}
            return self.mix(x, **dict(sorted(others.items(), reverse=self.swapped)))

    model = nn.Sequential(Block(), Block())
    port = copy.deepcopy(model)
    port[1].swapped = swapped
    parity.assert_parity(model, port, **OPTIONS, layers=True)
    port[1].mix.factor = 1.08
    assert wrong(parity.check(model, port, **OPTIONS, layers=True)) == ["1.mix"]


def test_ranks_that_work_on_other_values_are_told_from_replicas():
    assert not is_private([Replica(X, (0,)), Replica(X * 1.05, (1,))])
    assert is_private([Replica(X, (0,)), Replica(X.flip(0), (1,))])


def test_a_pass_has_a_lower_floor_and_names_its_span(sides):
    for block in sides[1].blocks:
        deep.fuse_attention(block)
    plain, layered = (parity.assert_parity(*sides, **OPTIONS, layers=layers) for layers in (False, None))
    assert (plain.checks, layered.checks) == (["forward", "backward"], ["forward", "backward", "layers"])
    assert layered.detection_floor < min(0.04, plain.detection_floor / 1.5)
    assert (layered.floor_at.startswith("blocks."), layered.layers) == (
        True,
        {"paired": 54, "modules": 54, "spans": []},
    )


def test_a_float32_pass_runs_no_hooks_unless_it_is_asked_to(sides):
    calls = []
    sides[1].register_forward_hook(lambda *_: calls.append(1))
    assert ("layers" in parity.assert_parity(*sides, X, vary=[]).checks, len(calls)) == (False, 1)
    assert "layers" in parity.assert_parity(*sides, X, vary=[], layers=True).checks


def test_asking_for_layers_with_nothing_to_pair_is_inconclusive():
    result = parity.check(torch.sin, torch.sin, X, layers=True)
    assert (result.status, "there was nothing to pair" in result.reason) == ("inconclusive", True)


@pytest.mark.parametrize("plant", [deep.scale_output, deep.scale_gradient])
@pytest.mark.parametrize("name", ["blocks.1.attention.q", "blocks.2.attention", "blocks.3.mlp.act", "blocks.3.norm2"])
def test_a_fault_that_the_output_hides_is_found_and_named(sides, plant, name):
    plant(sides[1].get_submodule(name), 1.03)
    assert wrong(parity.check(*sides, **OPTIONS)) == [name]


def test_without_layers_such_a_fault_passes(sides):
    deep.scale_output(sides[1].blocks[3].mlp.act, 1.03)
    results = [parity.check(*sides, **OPTIONS, layers=layers, checks=["forward"]) for layers in (False, None)]
    assert [result.status for result in results] == ["passed", "failed"]


def test_every_wrong_module_is_named_with_its_kind_and_none_that_follows(sides):
    blocks = sides[1].blocks
    deep.scale_output(blocks[0].mlp, 1.5)
    blocks[2].attention.v.register_forward_hook(lambda _, __, output: output + 0.5)
    deep.scale_gradient(blocks[3].norm1, 2)
    result = parity.check(*sides, X, vary=[])
    assert wrong(result) == ["blocks.0.mlp", "blocks.2.attention.v", "blocks.3.norm1"]
    for words in ("scaled by a constant, 1.5", "constant offset, 0.5", "scaled by a constant, 2"):
        assert words in str(result)


def test_code_between_modules_is_the_callers(sides):
    sides[1].blocks[1].attention.attend = lambda *args: deep.attention(*args) * 1.06
    assert wrong(parity.check(*sides, **OPTIONS)) == ["blocks.1.attention"]


class Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.base_model = nn.ModuleDict({"model": model})

    def forward(self, x):
        return self.base_model["model"](x)


def renamed(model):
    for block in model.blocks:
        block.mlp = nn.Sequential(block.mlp)
    return nn.Sequential(*model.blocks, model.norm)


def reentrant(model):
    for block in model.blocks:
        block.forward = lambda x, forward=block.forward: checkpoint(forward, x, use_reentrant=True)
    return model


@pytest.mark.parametrize("wrap", [Wrapped, renamed, reentrant, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("plant", [deep.scale_output, deep.scale_gradient])
def test_modules_pair_through_wrappers_and_by_value(sides, wrap, plant):
    model, twin = sides
    assert parity.assert_parity(model, wrap(copy.deepcopy(twin)), **OPTIONS).layers["paired"] >= 53
    plant(twin.blocks[2].mlp.up, 1.04)
    assert wrong(parity.check(model, wrap(twin), **OPTIONS)) == ["blocks.2.mlp.up"]


def test_a_module_that_is_called_again_is_paired_call_by_call():
    block, calls = deep.Block(32), []
    twin = copy.deepcopy(block)
    twin.mlp.register_forward_hook(lambda _, __, output: output * (1.05 if len(calls) == 2 else 1))

    def repeated(module):
        return lambda x: (calls.clear(), [x := module(x) if calls.append(1) is None else x for _ in range(3)])[1][-1]

    result = parity.check(repeated(block), repeated(twin), **OPTIONS)
    assert (wrong(result), "its output in call 2" in str(result)) == (["mlp"], True)


@pytest.mark.parametrize(
    ("change", "span"),
    [
        (deep.fuse_projections, "blocks.0.attention.q + blocks.0.attention.k"),
        (deep.move_a_scale, "blocks.0.mlp.up in blocks.0.mlp.down"),
    ],
)
def test_a_boundary_that_has_moved_is_judged_as_part_of_a_span(sides, change, span):
    for block in sides[1].blocks:
        change(block)
    assert span in parity.assert_parity(*sides, **OPTIONS).layers["spans"][0]
    deep.scale_output(sides[1].blocks[2].mlp.up, 1.05)
    result = parity.check(*sides, **OPTIONS)
    assert (len(wrong(result)), "blocks.2.mlp.up" in result.reason) == (1, True)


def test_torch_compile_still_compiles_after_layers_were_judged(sides):
    parity.assert_parity(*sides, layers=True, **OPTIONS)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert len(graphs) == 1


def test_hard_values_leave_a_float32_floor_low(run):
    def attention(hidden):
        return deep.Attention(hidden)

    result = run(
        attention, attention, inputs=parity.normal("2 rows hidden"), dims={"rows": (2, 9), "hidden": [8]}, examples=15
    )
    assert ("large values" in result.variations, "layers" in result.checks) == (True, False)
    assert result.detection_floor < 1e-3


def test_an_odd_example_that_calls_for_layers_does_not_raise_the_floor(run):
    def normed(hidden):
        return nn.Sequential(nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.Linear(hidden, 4))

    # A norm over two elements leaves next to no gradient.
    odd, usual = {"rows": 1, "hidden": 2, "seed": 3}, {"rows": 8, "hidden": 16}
    options = {"inputs": parity.normal("rows hidden", std=1.0), "dims": {"rows": (1, 8), "hidden": (2, 16)}}
    alone, both, plain = (
        run(normed, normed, **options, vary=[], examples=0, seed=1, pinned=pinned, layers=layers)
        for pinned, layers in (([odd], None), ([usual, odd], None), ([usual, odd], False))
    )
    assert "layers" in alone.checks
    assert (both.detection_floor, both.floor_at) == (plain.detection_floor, plain.floor_at)


def test_hooks_that_change_the_program_leave_the_floor_as_it_was(sides):
    model, twin = sides
    last = twin.norm

    def fused(x):
        y = twin(x)
        return y if last._forward_hooks else y * 1.004

    plain, layered = (parity.assert_parity(model, fused, **OPTIONS, layers=layers) for layers in (False, None))
    assert (layered.detection_floor, "as they run with hooks" in str(layered)) == (plain.detection_floor, True)


def test_each_token_is_judged_at_its_own_scale():
    model = nn.Sequential(nn.Linear(32, 32, False), nn.Linear(32, 32, False))
    twin, x = copy.deepcopy(model), X.clone()
    x[:, 0] *= 3000
    twin[0].register_forward_hook(lambda _, __, y: torch.cat([y[:, :1], y[:, 1:] * 1.04], 1))
    assert wrong(parity.check(model, twin, x, dtype=torch.bfloat16, layers=True)) == ["0"]


def test_padding_may_hold_anything_inside_the_model(sides):
    model, twin = sides
    mask = torch.arange(8) < torch.tensor([[8], [5]])
    twin.blocks[1].mlp.register_forward_hook(lambda _, __, y: y.where(mask[..., None], 9.0))
    options = {"kwargs": {"attention_mask": mask}, "call": lambda module, x, attention_mask: module(x)}
    assert "layers" in parity.assert_parity(model, twin, **OPTIONS, **options).checks


SUITE = {"inputs": parity.normal("2 rows 32"), "dims": {"rows": 6}, "dtype": torch.bfloat16, "examples": 1}


def three_blocks():
    return deep.Deep(32, depth=3)


@pytest.mark.parametrize("factor", [1, 1.05])
def test_sharded_activations_are_joined(run, factor):
    def sharded(reference, mesh):
        plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        for block in reference.blocks:
            parallelize_module(block.mlp, mesh, plan)
        deep.scale_output(reference.blocks[1].mlp.act, factor)
        return reference

    result = run(three_blocks, sharded, backend=TensorParallel(2), **SUITE)
    if factor == 1:
        assert (result.status, result.layers["paired"]) == ("passed", 41)
    else:
        assert wrong(result) == ["blocks.1.mlp.act"]


@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_swarm_is_judged_block_by_block(run, factor):
    if why := Swarm(1).unavailable():
        pytest.skip(why)

    def served(reference):
        reference.blocks[1].forward = lambda x, forward=reference.blocks[1].forward: forward(x) * factor
        return reference

    result = run(three_blocks, served, backend=Swarm(1), **SUITE)
    if factor == 1:
        assert (result.status, result.layers["paired"]) == ("passed", 5)
    else:
        assert wrong(result) == ["blocks.1"]


class Sparse(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layers = nn.ModuleList(Experts(32, 16, **options) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)[0]
        return x


@pytest.mark.parametrize("factor", [1, 1.05])
def test_routes_that_flip_are_followed(run, factor):
    def candidate():
        model = Sparse(linear=split_linear)
        for expert in model.layers[1].experts[:1]:
            deep.scale_output(expert, factor)
        return model

    result = run(lambda: Sparse(), candidate, backend=MoE(routers=[]), **SUITE | {"dims": {"rows": 100}})
    if factor == 1:
        assert (result.status, "layers" in result.checks, "near-tie" in str(result)) == ("passed", True, True)
    else:
        assert wrong(result) == ["layers.1.experts.0"]


@pytest.mark.parametrize("names", ["blocks.{}", "hidden state {}"])
@pytest.mark.parametrize("factor", [1, 1.03])
def test_another_runtime_hands_in_its_intermediate_values(run, names, factor):
    class Foreign(parity.Backend):
        name, checks = "foreign", ("forward",)

        def load_candidate(self, job):
            return load_candidate(job).target

        def run(self, model, job):
            (x,), layers = job.inputs.args, {}
            for number, block in enumerate(model.blocks):
                x = block(x) * (factor if number == 1 else 1)
                layers[names.format(number)] = x.detach().flatten(0, 1)
            return [Observation.of(model.norm(x), layers=layers)]

    result = run(three_blocks, three_blocks, backend=Foreign(), layers=True, **SUITE)
    if factor == 1:
        assert (result.status, result.layers["paired"] >= 3) == ("passed", True)
    else:
        assert wrong(result) == ["blocks.1"]


def test_a_failure_under_hooks_leaves_torch_compile_on():
    def through_numpy(x):
        return torch.from_numpy(x.float().numpy() * 2).to(x.dtype)

    model = nn.Sequential(nn.Linear(8, 8), nn.Identity(), nn.Linear(8, 8))
    model[1].forward = through_numpy
    wrong = copy.deepcopy(model)
    deep.scale_output(wrong[2], 1.5)
    assert parity.check(model, wrong, torch.randn(4, 8), checks=["forward"]).failure.modules == ["2"]
    graphs = []
    torch.compile(lambda x: x + 2, backend=lambda graph, _: graphs.append(graph) or graph.forward)(torch.ones(2))
    assert len(graphs) == 1
