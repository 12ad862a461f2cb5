"""Quantized candidates: their kernels, their weights, and what their format costs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from benchmarks.catalog import deep

X = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
TARGET = "blocks.1.mlp.down"


def fake(weight, levels, size=None):
    groups = weight.detach().reshape(-1, size or weight.shape[1])
    step = groups.abs().amax(1, True) / levels
    return (groups / step).round(), step


def quantized(model, levels, size=None, flaw=lambda codes, step: codes * step):
    twin = copy.deepcopy(model)
    for name, layer in twin.named_modules():
        if isinstance(layer, nn.Linear):
            codes, step = fake(layer.weight, levels, size)
            layer.weight.data = (flaw(codes, step) if name == TARGET else codes * step).view_as(layer.weight)
    return twin


def check(model, twin, **options):
    noise = parity.Noise(
        **{key: options.pop(key) for key in ("weights", "group_size", "activations", "per_token") if key in options}
    )
    return parity.check(model, twin, X, checks=["forward"], vary=[], noise=noise, **options)


@pytest.fixture
def model():
    return deep.Deep(64, depth=3)


@pytest.mark.parametrize(("name", "levels", "size"), [("int8", 127, None), ("int4", 7, None), ("int4", 7, 32)])
def test_the_kernel_is_judged_at_the_precision_of_its_arithmetic(model, name, levels, size):
    twin = quantized(model, levels, size)
    result = check(model, twin, weights=name)
    assert (result.status, result.detection_floor < 1e-4) == ("passed", True)
    deep.scale_output(twin.get_submodule(TARGET), 1.001)
    assert check(model, twin, weights=name).failure.modules == [TARGET]


@pytest.mark.parametrize(
    ("levels", "flaw", "words"),
    [
        (127, lambda codes, step: codes * step * 1.1, "1.1 times the original"),
        (7, lambda codes, step: codes * step * 1.5, "times the original"),
        (7, lambda codes, step: codes * 0, "all zeros"),
        (7, lambda codes, step: (codes + 1) * step, "wrong zero point"),
        (7, lambda codes, step: codes.unflatten(1, (-1, 2)).flip(2).flatten(1) * step, "times the original"),
        (127, lambda codes, step: codes * step.roll(1, 0), "group size"),
        (127, lambda codes, step: codes * step * (1 + 0.04 * (torch.arange(len(step)) < 4))[:, None], "in row 0"),
    ],
    ids=["scale", "int4 scale", "zeros", "zero point", "packing order", "scales of other groups", "one row"],
)
def test_a_weight_that_loses_more_than_its_format_must_fails_and_is_named(model, levels, flaw, words):
    result = check(model, quantized(model, levels, 32, flaw), weights="int8" if levels == 127 else "int4", dtype="bf16")
    assert (result.status, result.failure.modules, words in str(result)) == ("failed", [TARGET], True), str(result)


@pytest.mark.parametrize(
    ("levels", "size", "flaw", "words"),
    [
        (127, None, lambda weight: weight.mul_(torch.tensor([1.05, 0.95]).repeat(64)[:, None]), "in row"),
        (127, None, lambda weight: weight[:, -1].zero_(), "in column 127"),
        (7, 32, lambda weight: weight[:, -32:].mul_(torch.linspace(0.7, 1.3, 128)[:, None]), "from column 96"),
    ],
    ids=["rows", "column", "groups"],
)
def test_a_wrong_scale_in_a_part_is_not_hidden_by_an_outlier_or_by_the_format(levels, size, flaw, words):
    layer = nn.Sequential(nn.Linear(128, 128, bias=False))
    layer[0].weight.data.normal_(generator=torch.Generator().manual_seed(0))[7, 3] = 40
    twin, noise = quantized(layer, levels, size), parity.Noise(weights="int8" if levels == 127 else "int4")
    options = {"args": X.view(8, 128), "checks": ["forward"], "noise": noise}
    parity.assert_parity(layer, twin, **options)
    flaw(twin[0].weight.data)
    result = parity.check(layer, twin, **options)
    assert (result.status, words in str(result)) == ("failed", True), str(result)


def test_clipping_a_column_of_outliers_is_no_wrong_scale():
    layer = nn.Sequential(nn.Linear(128, 128, bias=False))
    layer[0].weight.data.normal_(generator=torch.Generator().manual_seed(0))[:, 3] = 8
    twin = copy.deepcopy(layer)
    codes, step = fake(layer[0].weight, 7.5, 32)
    twin[0].weight.data = (codes.clamp(-8, 7) * step).view(128, 128)
    parity.assert_parity(layer, twin, X.view(8, 128), checks=["forward"], noise=parity.Noise(weights="int4"))


def test_a_scale_that_is_folded_into_a_quantized_matrix_is_divided_out_as_the_failure_says():
    model, scales = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)), torch.linspace(0.7, 1.4, 64)
    smooth = copy.deepcopy(model)
    smooth[0].weight.data /= scales
    smooth[1].weight.data *= scales
    twin = quantized(smooth, 127)
    assert "divide it out in dequantize=" in str(check(model, twin, weights="int8"))
    assert check(model, twin, weights="int8", dequantize=lambda port: {"1.weight": port[1].weight / scales}).passed


def test_a_matrix_that_is_left_unquantized_needs_no_dequantizing(model):
    twin = packed(model, 7)
    twin.set_submodule(TARGET, copy.deepcopy(model.get_submodule(TARGET)))
    result = check(model, twin, weights="int4", dequantize=unpacked)
    assert (result.status, result.detection_floor < 1e-4) == ("passed", True)


def test_a_declared_group_size_is_held_to(model):
    assert check(model, quantized(model, 7, 32), weights="int4", group_size=32).passed
    assert "group_size=32 declares" in str(check(model, quantized(model, 7, 64), weights="int4", group_size=32))


class Packed(nn.Module):
    def __init__(self, layer, levels):
        super().__init__()
        codes, step = fake(layer.weight, levels)
        self.codes, self.step, self.bias = codes.to(torch.int8), step, layer.bias

    def forward(self, x):
        return F.linear(x, (self.codes * self.step).to(x.dtype), self.bias)


def packed(model, levels):
    twin = copy.deepcopy(model)
    for name, layer in list(twin.named_modules()):
        if isinstance(layer, nn.Linear):
            twin.set_submodule(name, Packed(layer, levels))
    return twin


def unpacked(twin):
    return {f"{name}.weight": m.codes * m.step for name, m in twin.named_modules() if isinstance(m, Packed)}


@pytest.mark.parametrize(("name", "levels", "factor"), [("int8", 127, 1.1), ("int4", 7, 1.5), ("int4", 7, 0)])
@pytest.mark.parametrize("dequantize", [None, unpacked])
def test_a_format_of_the_users_own_is_simulated_or_read_by_their_function(model, name, levels, factor, dequantize):
    twin = packed(model, levels)
    result = check(model, twin, weights=name, dequantize=dequantize)
    assert (result.status, "could not be read" in str(result)) == ("passed", dequantize is None)
    twin.get_submodule(TARGET).step *= factor
    result = check(model, twin, weights=name, dequantize=dequantize)
    assert (result.status, result.failure.modules) == ("failed", [TARGET])


def test_a_function_that_gives_other_names_is_refused(model):
    result = check(model, packed(model, 127), weights="int8", dequantize=lambda _: {"blocks.1.mlp.down.weights": X})
    assert (result.status, "Did you mean 'blocks.1.mlp.down.weight'" in result.reason) == ("error", True)


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantized_modules_need_their_activations_declared(model):
    twin = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert check(model, twin, weights="int8").status == "failed"
    result = check(model, twin, weights="int8", activations="int8")
    assert (result.status, "could not be read" in str(result)) == ("passed", False)
    deep.scale_output(twin.get_submodule(TARGET), 1.25)
    assert check(model, twin, weights="int8", activations="int8").failure.modules == [TARGET]


def test_torchao_with_a_wrong_scale_fails_and_a_pass_says_what_it_costs():
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Embedding(50, 64), deep.Deep(64, depth=2), nn.Linear(64, 50))
    model[1].blocks[1].mlp.up.weight.data[:, 0] *= 30
    twin, ids = copy.deepcopy(model), torch.randint(50, (2, 16))
    ao.quantize_(twin, ao.Int8DynamicActivationInt8WeightConfig())
    options = {"checks": ["forward"], "noise": parity.Noise(weights="int8", activations="int8", per_token=True)}
    cost = parity.assert_parity(model, twin, ids, **options).quantization
    with torch.no_grad():
        divergence = F.kl_div(twin(ids).log_softmax(-1), model(ids).softmax(-1), reduction="sum") / ids.numel()
        agreement = (twin(ids).argmax(-1) == model(ids).argmax(-1)).double().mean()
    assert (cost["kl_divergence"], cost["top_token_agreement"]) == pytest.approx(
        (float(divergence), float(agreement)), rel=0.01
    )
    assert "1.blocks.1.mlp.up" in cost["layers_that_lose_most"]
    twin[1].blocks[0].attention.k.weight.scale *= 1.1
    assert parity.check(model, twin, ids, **options).failure.modules == ["1.blocks.0.attention.k"]


@pytest.mark.parametrize(
    "options", [{"activations": "int9"}, {"per_token": True}, {"group_size": 32}, {"weights": "int4", "group_size": 0}]
)
def test_a_declaration_that_means_nothing_is_refused(options):
    with pytest.raises(parity.InvalidArgument):
        parity.Noise(**options)


def test_quantized_weights_that_are_not_declared_are_pointed_out(model):
    quantization, twin = pytest.importorskip("torchao.quantization"), copy.deepcopy(model)
    quantization.quantize_(twin, quantization.Int8WeightOnlyConfig())
    assert "The candidate has quantized weights. Declare their format" in str(check(model, twin))
    assert check(model, twin, weights="int8").passed
