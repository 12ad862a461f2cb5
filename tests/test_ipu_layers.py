"""popxl-addons modules as candidates, and weights whose names begin as an output's does, on the emulator."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import parity
from parity_ipu import IPU, Graph, Layer

SOURCE = Path(__file__).with_name("ipu_layers.py").read_text()
SIZES = {"batch": 2, "seq": 5, "heads": 4, "head_size": 6, "rotary_dim": 4}
ALL = ["forward", "backward", "replicas", "round_trip"]


def wrong(result):
    assert result.status == "failed", result
    return {(comparison.check, comparison.tensor) for comparison in result.failure.comparisons}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """Writes the layers with one edit. They share a folder, and so a worker."""
    folder = tmp_path_factory.mktemp("layers")

    def edited(old="", new=""):
        assert old in SOURCE
        file = folder / f"layers_{len(list(folder.iterdir()))}.py"
        file.write_text(SOURCE.replace(old, new) if old else SOURCE)
        return file

    return edited


@pytest.fixture
def attention(run, edited):
    gptj = pytest.importorskip("test_gptj_ipu")

    def attention(*edit, shards=4, layer=(), **options):
        file = edited(*edit)
        candidate = Layer(f"{file}:Attention", **{"config": f"{file}:config", **dict(layer)})
        options |= {"backend": IPU(shards, "emulator"), "call": {"reference": gptj.attend}, "examples": 1}
        return run(gptj.attention, candidate, parity.normal("batch seq heads*head_size"), dims=SIZES, **options)

    return attention


@pytest.fixture
def scaled(run, edited):
    def scaled(*edit, **options):
        file = edited(*edit)
        layer = Layer(f"{file}:Scaled", hf_mapping=f"{file}:scaled_from_torch", to_hf=None)
        options |= {"backend": IPU(2, "emulator"), "dims": {"rows": 3, "hidden": 70, "out": 80}, "examples": 1}
        return run(lambda hidden, out: nn.Sequential(nn.Linear(hidden, out)), layer, **options)

    return scaled


@pytest.mark.parametrize(("shards", "dtype"), [(4, torch.float32), (2, torch.float16)], ids=str)
def test_a_layer_with_its_own_conversions_passes_all_four_checks(attention, shards, dtype):
    result = attention(shards=shards, dtype=dtype)
    assert (result.status, result.checks, result.emulated) == ("passed", ALL, True), result
    compared = {tensor.tensor for tensor in result.tensors if tensor.informative}
    assert compared == {"output", "grad(input)", *(f"grad({name}_proj.weight)" for name in ("q", "k", "v", "out"))}


def test_a_mapping_that_swaps_two_projections_fails(attention):
    edit = "cut(hf_model.q_proj, 1), cut(hf_model.k_proj, 1)", "cut(hf_model.k_proj, 1), cut(hf_model.q_proj, 1)"
    assert ("forward", "output") in wrong(attention(*edit))


def test_a_lost_sum_of_the_input_gradient_fails_only_that_gradient(attention):
    found = wrong(attention("enter_shards(x, group=everyone)", "x"))
    assert found == {("backward", "grad(input)"), ("replicas", "grad(input)")}


def test_a_gradient_that_is_summed_twice_fails_every_weight_and_no_output(attention):
    found = wrong(attention("replicated_all_reduce_identical_grad_inputs as", "replicated_all_reduce as"))
    assert {check for check, _ in found} == {"backward"}
    assert {("backward", "grad(q_proj.weight)"), ("backward", "grad(out_proj.weight)")} < found


@pytest.mark.parametrize(
    "edit", [('zip("qkv"', 'zip("kqv"'), ("np.vstack(variables.output.weight)", "hf_model.out_proj.weight.numpy().T")]
)
def test_a_wrong_to_hf_fails_only_the_round_trip(attention, edit):
    assert wrong(attention(*edit)) == {("round_trip", "output")}


def test_a_variable_that_the_mapping_forgets_is_named(attention):
    result = attention(", variables.output.weight: cut(hf_model.out_proj, 0)", "")
    assert ("forward", "output") in wrong(result)
    assert "hf_mapping leaves the variables output.weight as they were drawn" in str(result)
    assert "The Ir has nothing for the weights out_proj.weight" in str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_follow_a_mapping_that_scales_shifts_and_copies(scaled, dtype):
    result = scaled(dtype=dtype)
    assert (result.status, result.not_checked) == ("passed", {"export": "the Layer has to_hf=None"}), result
    assert {"grad(0.weight)", "grad(0.bias)"} < {tensor.tensor for tensor in result.tensors if tensor.informative}


def test_a_mapping_that_rounds_is_refused_unless_weight_gradients_are_left_out(scaled):
    edit = "to_numpy(model[0].weight.T / 3, dtype)", "to_numpy((model[0].weight.T / 3).bfloat16().float(), dtype)"
    result = scaled(*edit)
    assert (result.status, "more than move and scale elements to make product.weight" in result.reason) == (
        "error",
        True,
    )
    loose = parity.Tolerance(atol=0.1, rtol=0.1)
    assert scaled(*edit, ignore=["grad(0.weight)", "grad(0.bias)"], tolerance=loose).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": dict}, "Leave weights= out"),
        ({"layout": {"q_proj": parity.Sharded(0)}}, "layout= shards q_proj.weight"),
        ({"layer": {"to_hf": "export"}}, "Attention has no export"),
        ({"layer": {"config": None}}, "has the parameter 'config', which nothing provides"),
        ({"shards": 1}, "hf_mapping gives fused.weight float32 (1, 24, 72), but the variable takes float32 (24, 72)"),
    ],
)
def test_misuse_is_an_error_that_says_what_to_do(attention, options, message):
    result = attention(**options)
    assert (result.status, message in result.reason) == ("error", True), result


def test_a_layer_imports_from_the_root_of_its_own_application(run, tmp_path):
    def application(name, factor):
        (tmp_path / name / "modelling").mkdir(parents=True)
        (tmp_path / name / "modelling" / "__init__.py").touch()
        (tmp_path / name / "config.py").write_text(f"FACTOR = {factor}")
        file = tmp_path / name / "modelling" / "layer.py"
        file.write_text("from config import FACTOR\n" + SOURCE.replace("(3 / self", "(FACTOR / self"))
        layer = Layer(f"{file}:Scaled", hf_mapping=f"{file}:scaled_from_torch", to_hf=None)
        options = {"backend": IPU(2, "emulator"), "dims": {"rows": 3, "hidden": 4, "out": 5}, "examples": 1}
        return run(lambda hidden, out: nn.Sequential(nn.Linear(hidden, out)), layer, **options).status

    assert [application("right", 3), application("wrong", 4)] == ["passed", "failed"]


@pytest.mark.parametrize("name", ["output", "output_layer"])
def test_a_weight_whose_name_begins_with_output_is_no_output(run, tmp_path, name):
    (tmp_path / "graph.py").write_text(f"def linear(x, weights):\n    return x @ weights['{name}.weight'].transpose()")
    result = run(
        lambda hidden: nn.Sequential(OrderedDict({name: nn.Linear(hidden, 3, bias=False)})),
        Graph(f"{tmp_path}/graph.py:linear"),
        backend=IPU(2, "emulator"),
        examples=1,
    )
    assert (result.status, result.checks) == ("passed", ALL), result
