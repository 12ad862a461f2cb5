"""The types, inputs, files and packed weights that ONNX and onnxruntime's own tools can write."""

import copy

import pytest
import torch
from torch import nn

import parity

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.arange(24).view(2, 12)


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> main {text}')


def checked(reference, model, *args, **kwargs):
    from parity_onnx import OnnxRuntime

    return parity.check(reference, model, args, kwargs, backend=OnnxRuntime())


@pytest.fixture
def model():
    return nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 32)).eval()


@pytest.fixture
def exported(model, tmp_path):
    def exported(wrong=None):
        own = copy.deepcopy(model)
        if wrong is not None:
            own[wrong].weight.data = own[wrong].weight.data.roll(1, 0)
        torch.onnx.export(own, (IDS,), tmp_path / "model.onnx", input_names=["ids"], opset_version=20, dynamo=False)
        return onnx.load(tmp_path / "model.onnx")

    return exported


def in_n_bits(model, **options):
    from onnxruntime.quantization import matmul_nbits_quantizer as quantizers

    config = quantizers.DefaultWeightOnlyQuantConfig(block_size=32, **options)
    (quantizer := quantizers.MatMulNBitsQuantizer(model, algo_config=config)).process()
    return quantizer.model.model


def in_bnb4(model, kind):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    (quantizer := MatMulBnb4Quantizer(model, kind, 32)).process()
    return quantizer.model.model


def inside_an_if(model):
    """As Optimum merges two decoders, with the weights in the branches."""
    main = model.graph
    branches = {
        name: onnx.helper.make_graph(main.node, name, [], main.output, main.initializer)
        for name in ("then_branch", "else_branch")
    }
    flag = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    result = onnx.helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, [2, 12, 32])
    node = onnx.helper.make_node("If", [flag.name], [result.name], **branches)
    main.CopyFrom(onnx.helper.make_graph([node], "merged", [*main.input, flag], [result]))
    return model


PACKED = {
    "2 weights in int8": (lambda model: in_n_bits(model, bits=8), 1),
    "2 weights in int2": (lambda model: in_n_bits(model, bits=2), 1),
    "2 weights in int4": (lambda model: in_n_bits(inside_an_if(model)), 1),
    "1 weight in int4": (lambda model: in_n_bits(model, op_types_to_quantize=("Gather",)), 0),
    "2 weights in fp4": (lambda model: in_bnb4(model, 0), 1),
    "2 weights in nf4": (lambda model: in_bnb4(model, 1), 1),
}


@pytest.mark.parametrize("words", PACKED)
def test_packed_weights_are_read(model, exported, words):
    convert, wrong = PACKED[words]
    result = checked(model, convert(exported()), IDS)
    assert result.passed, result
    assert (words in result.details["quantization"], result.detection_floor < 0.01) == (True, True), result
    assert checked(model, convert(exported(wrong)), IDS).status == "failed"


def test_an_embedding_s_row_that_no_example_looks_up_is_compared(model, exported):
    stale = exported()
    model[0].weight.data[60].normal_()
    result = checked(model, stale, IDS)
    assert (result.status, "row 60" in result.describe()) == ("failed", True), result


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_a_cast_to_half_precision_is_the_graph_s_own_rounding(kind):
    nodes = f"narrow = Cast<to = {kind}>(x) wide = Cast<to = 1>(narrow) y = Sin(wide)"
    casting, x = graph(f"(float[8, 32] x) => (float[8, 32] y) {{ {nodes} }}"), torch.randn(8, 32)
    assert checked(torch.sin, casting, x).passed
    assert checked(lambda x: 1.1 * x.sin(), casting, x).status == "failed"


def test_an_output_may_be_bfloat16():
    narrowing, x = graph("(float[8] x) => (bfloat16[8] y) { s = Sin(x) y = Cast<to = 16>(s) }"), torch.randn(8)
    assert checked(lambda x: x.sin().bfloat16(), narrowing, x).passed
    assert checked(lambda x: x.cos().bfloat16(), narrowing, x).status == "failed"


def test_an_input_with_a_default_takes_the_given_value():
    scaling = graph("(float[8] x, float gain) => (float[8] y) <float gain = {2.0}> { y = Mul(x, gain) }")
    for given in ({}, {"gain": torch.tensor(3.0)}, {"gain": 0.5}):
        assert checked(lambda x, gain=2.0: x * gain, scaling, torch.randn(8), **given).passed
    assert checked(lambda x, gain: x * 2, scaling, torch.randn(8), gain=3.0).status == "failed"


def test_inputs_may_be_sequences_or_absent():
    nodes = "joined = ConcatFromSequence<axis = 0>(parts) y = Sin(joined)"
    joining = graph(f"(seq(float[N]) parts, optional(float[N]) extra) => (float[M] y) {{ {nodes} }}")
    parts = [torch.randn(3), torch.randn(5)]
    assert checked(lambda parts: torch.cat(parts).sin(), joining, parts).passed
    assert checked(lambda parts: torch.cat(parts[::-1]).sin(), joining, parts).status == "failed"


def test_external_data_may_be_a_link_as_in_the_hub_s_cache(model, exported, tmp_path):
    blobs, snapshot, elsewhere = (tmp_path / name for name in ("blobs", "snapshot", "elsewhere"))
    for folder in (blobs, snapshot, elsewhere):
        folder.mkdir()
    onnx.save(exported(), snapshot / "m.onnx", save_as_external_data=True, location="m.data")
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    result = parity.check(model, snapshot / "m.onnx", IDS, layers=True)
    assert result.passed, result
    (snapshot / "m.data").unlink()
    (snapshot / "m.data").symlink_to((blobs / "0").rename(elsewhere / "0"))
    assert "leads out of the model's folder" in parity.check(model, snapshot / "m.onnx", IDS).reason


def test_the_ort_format_is_named(model, exported, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(file := tmp_path / "model.ort")
    onnxruntime.InferenceSession(exported().SerializeToString(), options, ["CPUExecutionProvider"])
    assert "onnxruntime's own .ort format" in checked(model, file, IDS).reason
