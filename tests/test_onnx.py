"""`parity_onnx` on the real onnxruntime, with planted faults."""

import os

import pytest
import torch
from torch import nn

import parity
from parity_onnx import OnnxRuntime

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture
def model():
    return Network().eval()


@pytest.fixture
def x():
    return torch.randn(2, 12, 64)


@pytest.fixture
def saved(model, x, tmp_path):
    """Exports the model, with one matrix scaled by `factor`."""

    def saved(factor=1.0, name="model.onnx", **options):
        weight = model.blocks[1].down.weight
        original, weight.data = weight.data, weight.data * factor
        torch.onnx.export(model, (x,), tmp_path / name, **{"dynamo": False, "verbose": False} | options)
        weight.data = original
        return tmp_path / name

    return saved


def findings(result):
    assert result.status == "failed", result
    return {finding.kind: finding.text for finding in reversed(result.failure.findings)}


def test_telemetry_is_off():
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize("exporter", ["TorchScript", "dynamo", "no names"])
def test_a_wrong_matrix_is_named_with_its_nodes(model, x, saved, exporter):
    file = saved(1.002, dynamo=exporter == "dynamo")
    if exporter == "no names":
        graph = onnx.load(file)
        for number, node in enumerate(graph.graph.node):
            node.name = f"n{number}"
        onnx.save(graph, file)
    result = parity.check(model, file, x)
    assert "(MatMul)" in findings(result)["place"]
    assert result.failure.modules == ["blocks.1.down"]


def test_a_sound_file_passes_and_can_be_judged_layer_by_layer(model, x, saved):
    result = parity.check(model, str(saved()), x, backend=OnnxRuntime(), layers=True)
    assert result.passed, result
    assert (result.checks, result.layers["paired"]) == (["forward", "layers"], 16)


def test_a_module_is_exported_once_for_all_shapes(run, monkeypatch):
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **kwargs: exports.append(export(*args, **kwargs)))
    result = run(
        Block, Block, parity.normal("batch seq 64"), dims={"batch": (1, 3), "seq": (1, 9)}, backend=OnnxRuntime()
    )
    assert result.passed, result
    assert (len(exports), len(result.shapes) > 2) == (1, True)


def test_a_size_that_is_baked_into_the_graph_is_found(run, tmp_path):
    class Mean(nn.Module):
        def forward(self, x):
            return x.sum(0) / len(x)

    def traced(reference):
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(reference, (torch.ones(1, 4),), tmp_path / "mean.onnx", **options)
        return tmp_path / "mean.onnx"

    options = {"inputs": parity.normal("rows 4"), "dims": {"rows": (1, 9)}, "backend": OnnxRuntime()}
    result = run(Mean, traced, **options)
    assert (result.status, result.failure.example["rows"]) == ("failed", 2)
    assert run(Mean, Mean, **options).status == "failed"
    torch.onnx.export(Mean(), (torch.ones(1, 4),), tmp_path / "fixed.onnx", dynamo=False)
    result = parity.check(Mean(), tmp_path / "fixed.onnx", torch.randn(3, 4))
    assert "A size is baked into the graph" in result.reason


def test_a_suite_leaves_the_weights_of_a_file_s_reference_alone(run, tmp_path):
    def seeded():
        torch.manual_seed(3)
        return nn.Linear(4, 4)

    torch.onnx.export(seeded(), (torch.ones(2, 4),), tmp_path / "linear.onnx", dynamo=False)
    result = run(seeded, lambda: tmp_path / "linear.onnx", parity.normal("2 4"), dims={}, backend=OnnxRuntime())
    assert result.passed, result


def test_an_optimization_that_is_at_fault_is_told_apart(model, x, saved):
    approximating = OnnxRuntime(config={"optimization.enable_gelu_approximation": "1"})
    result = parity.check(model, saved(opset_version=17), x, backend=approximating)
    assert "passes with optimization='basic'" in findings(result)["optimization"]
    assert not result.failure.modules
    assert "optimization" not in findings(parity.check(model, saved(1.1), x))


def test_a_provider_that_would_fall_back_to_the_cpu_shows_nothing(model, x, saved):
    result = parity.check(model, saved(), x, backend=OnnxRuntime(["NoSuchExecutionProvider"]))
    assert (result.status, "would fall back to the CPU" in result.reason) == ("skipped", True)
    # This provider is always there, and takes only ops of its own. Without those it contacts nothing.
    result = parity.check(model, saved(), x, backend=OnnxRuntime(["AzureExecutionProvider"]))
    assert (result.status, "fell back to CPUExecutionProvider for every node" in result.reason) == ("error", True)


def test_external_data_is_found_or_missed_by_name(model, x, saved, tmp_path):
    file = tmp_path / "external.onnx"
    onnx.save(onnx.load(saved()), file, save_as_external_data=True, location="weights.data")
    assert parity.check(model, file, x, layers=True).passed
    (tmp_path / "weights.data").unlink()
    assert "weights.data, which is missing" in parity.check(model, file, x).reason


@pytest.mark.parametrize(
    ("contents", "words"), [(None, "cannot be read"), (b"no graph", "is no ONNX model"), (b"", "no graph")]
)
def test_a_file_that_cannot_be_used_is_an_error(model, x, tmp_path, contents, words):
    if contents is not None:
        (tmp_path / "bad.onnx").write_bytes(contents)
    result = parity.check(model, tmp_path / "bad.onnx", x)
    assert (result.status, words in result.reason, "bad.onnx" in result.reason) == ("error", True, True)


def halved(file):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(file), keep_io_types=True), file)


def dynamic(file, **options):
    quantization.quantize_dynamic(file, file, **options)


def static(file, **options):
    class Batches(quantization.CalibrationDataReader):
        batches = iter([{"x": torch.randn(8, 12, 64).numpy()} for _ in range(4)])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(file, file, Batches(), **options)


def four_bits(file):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(file), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, file)


@pytest.mark.parametrize(
    ("convert", "options", "factor", "words"),
    [
        (halved, {}, 1.02, "float16 arithmetic"),
        (dynamic, {"weight_type": quantization.QuantType.QUInt8}, 1.1, "6 weights in int8, dynamic int8 activations"),
        (dynamic, {"per_channel": True, "reduce_range": True}, 0.0, "reduced to 7 bits"),
        (static, {"reduce_range": True}, 1.1, "static int8 activations"),
        (four_bits, {}, 1.5, "6 weights in int4"),
    ],
    ids=["float16", "dynamic", "zeroed", "static", "four bits"],
)
def test_a_narrow_graph_is_judged_at_its_own_precision(model, x, saved, convert, options, factor, words):
    opened = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    sound, wrong = saved(**opened), saved(factor, "wrong.onnx", **opened)
    for file in (sound, wrong):
        convert(file, **options)
    result = parity.check(model, sound, x)
    assert result.passed, result
    assert words in result.details["quantization"]
    result = parity.check(model, wrong, x)
    assert (result.status, result.failure.modules) == ("failed", ["blocks.1.down"]), result


def test_a_deep_quantized_graph_is_seen_through_its_layers(tmp_path):
    deep = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(32))).eval()
    x, file = torch.randn(2, 12, 64), tmp_path / "deep.onnx"
    torch.onnx.export(deep, (x,), file, dynamo=False)
    dynamic(file, reduce_range=True)
    assert parity.check(deep, file, x, layers=False).status == "inconclusive"
    result = parity.check(deep, file, x)
    assert result.passed, result


def test_a_fault_that_only_the_layers_show_is_not_blamed_on_optimizations(model, x, saved):
    model.blocks[1].down.weight.data /= 50
    dynamic(file := saved(), reduce_range=True)
    model.blocks[1].down.bias.data += 0.003
    assert parity.check(model, file, x, layers=False).passed
    assert "optimization" not in findings(parity.check(model, file, x))


def test_a_static_graph_that_fails_on_drawn_inputs_points_to_its_calibration(run, tmp_path):
    layer, file = nn.Linear(64, 8), tmp_path / "static.onnx"
    torch.onnx.export(layer, (torch.ones(8, 12, 64),), file, input_names=["x"], dynamo=False)
    static(file, reduce_range=True)
    wide = parity.normal("8 12 64", std=9)
    result = run(lambda: layer, lambda: file, wide, dims={}, backend=OnnxRuntime(), examples=1)
    assert "--inputs" in findings(result)["calibration"]
    assert "calibration" not in findings(parity.check(layer, file, 9 * torch.randn(8, 12, 64)))


def test_products_that_overflow_on_this_cpu_are_explained(tmp_path):
    layer, x, file = nn.Linear(64, 8, bias=False), 1 + torch.rand(4, 64) / 10, tmp_path / "full.onnx"
    layer.weight.data.uniform_(0.9, 1)
    torch.onnx.export(layer, (x,), file, input_names=["x"], dynamo=False)
    dynamic(file)
    (plain,) = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    overflows = not torch.allclose(torch.from_numpy(plain), layer(x), rtol=0.05)
    result = parity.check(layer, file, x)
    assert (result.passed, "reduce_range=True" in str(result)) == (not overflows, overflows), result


def test_inputs_may_have_the_names_of_the_original_bert(tmp_path):
    class Encoder(nn.Module):
        def forward(self, input_ids, attention_mask=1, token_type_ids=0):
            return (input_ids * attention_mask + token_type_ids).float().sin()

    file, ids = tmp_path / "bert.onnx", torch.arange(6).view(2, 3)
    inputs = {"token_type_ids": ids % 3, "attention_mask": ids % 2 + 2, "input_ids": ids}
    names = ["input_ids", "input_mask", "segment_ids"]
    torch.onnx.export(Encoder(), tuple(inputs.values())[::-1], file, input_names=names, dynamo=False)
    assert parity.check(Encoder(), file, kwargs=inputs).passed
    assert parity.check(Encoder(), file, ids).passed
    assert list(OnnxRuntime().signature(file).inputs) == list(inputs)[::-1]


def test_the_missing_extra_is_named(model, x, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install 'pytest-parity[onnx]'" in parity.check(model, "model.onnx", x).reason


@pytest.mark.parametrize("kind", ["encoder", "causal"])
def test_the_command_needs_no_code(command, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 90,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    if kind == "encoder":
        whole = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, initializer_range=0.2))
        part, names, wrong = (
            whole.bert,
            ["input_ids", "attention_mask", "token_type_ids"],
            "encoder.layer.1.output.dense",
        )
    else:
        whole = part = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, initializer_range=0.2, use_cache=False)
        )
        names, wrong = ["input_ids", "attention_mask", "position_ids"], "model.layers.1.mlp.up_proj"
    whole.eval().save_pretrained("model")
    inputs = {name: torch.ones(2, 7, dtype=torch.long) for name in names}
    axes = {name: {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO} for name in names}
    program = torch.onnx.export(part, kwargs=inputs, dynamic_shapes=axes, verbose=False)
    program.save("sound.onnx")
    part.get_submodule(wrong).weight.data *= 1.01
    torch.onnx.export(part, (), "wrong.onnx", kwargs=inputs, dynamic_shapes=axes, verbose=False)
    run = command("check model --candidate sound.onnx")
    assert run.status == 0, run.out + run.err
    assert run.results[0]["details"]["model_class"] == {"encoder": "AutoModel", "causal": "AutoModelForCausalLM"}[kind]
    run = command("check model --candidate wrong.onnx")
    assert (run.status, run.results[0]["failure"]["modules"]) == (1, [wrong])
    assert "does not apply to a file" in command("check model --candidate sound.onnx --compile").err


@pytest.mark.parametrize(
    ("reduce_range", "saturates", "named"), [(False, True, True), (True, True, False), (False, False, False)]
)
def test_products_that_can_overflow_on_this_cpu_are_pointed_out(
    model, x, saved, monkeypatch, reduce_range, saturates, named
):
    """The answer of the probe is set here, so that the test means the same on every CPU."""
    monkeypatch.setattr("parity_onnx.program.products_saturate", lambda: saturates)
    wrong = saved(input_names=["x"], dynamic_axes={"x": [0]})
    dynamic(wrong, weight_type=quantization.QuantType.QInt8, reduce_range=reduce_range)
    model.blocks[1].down.bias.data += 3
    assert ("saturation" in findings(parity.check(model, wrong, x))) == named
