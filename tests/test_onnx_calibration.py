"""Statically quantized graphs, whose steps and ranges are read from the graph."""

import copy

import pytest
import torch
from torch import nn

import parity

quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.filterwarnings("ignore")
UINT8, UINT16 = quantization.QuantType.QUInt8, quantization.QuantType.QUInt16


class Halved(nn.Module):
    def __init__(self, act=torch.tanh):
        super().__init__()
        self.up, self.down, self.act = nn.Linear(32, 64), nn.Linear(64, 32), act

    def forward(self, x):
        return x + 0.5 * self.down(self.act(self.up(x)))


@pytest.fixture
def quantized(tmp_path):
    def quantized(model, factor=1.0, kind=UINT8, draw=lambda: torch.randn(64, 32), **options):
        class Batches(quantization.CalibrationDataReader):
            left = iter([{"x": draw().numpy()} for _ in range(8)])

            def get_next(self):
                return next(self.left, None)

        file, model = tmp_path / f"{factor}.onnx", copy.deepcopy(model)
        model.up.weight.data *= factor
        torch.onnx.export(model, (draw(),), file, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
        quantization.quantize_static(file, file, Batches(), weight_type=kind, activation_type=kind, **options)
        return file

    return quantized


@pytest.mark.parametrize("act", [torch.tanh, torch.relu])
@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({}, 1.05),
        ({"kind": UINT16}, 1.002),
        ({"quant_format": quantization.QuantFormat.QOperator}, 1.05),
        ({"calibrate_method": quantization.CalibrationMethod.Percentile}, 1.05),
    ],
    ids=["8 bits", "16 bits", "ops on codes", "percentile"],
)
def test_a_graph_is_judged_by_its_own_steps(quantized, options, factor, act):
    model, x = Halved(act), torch.randn(16, 32)
    result = parity.check(model, quantized(model, **options), x)
    assert result.passed, result
    assert parity.check(model, quantized(model, factor, **options), x).status == "failed"


def test_a_wrong_step_of_a_16_bit_graph_cannot_hide_in_the_budget_of_8_bits(quantized):
    model, x = Halved(), torch.randn(16, 32)
    wrong = copy.deepcopy(model)
    wrong.act = lambda x: torch.tanh(x) + 0.003 * torch.sin(9 * x)
    assert parity.check(model, quantized(wrong, kind=UINT16), x).status == "failed"


@pytest.mark.parametrize("draw", [lambda: torch.randn(64, 32), lambda: 3 + torch.rand(64, 32) / 2], ids=["0", "3"])
def test_drawn_inputs_stay_inside_the_calibration(quantized, draw):
    model, drawn = Halved(), {"args": (parity.normal("rows 32"),), "dims": {"rows": (1, 16)}, "max_examples": 8}
    result = parity.check(model, quantized(model, draw=draw), **drawn)
    assert result.passed, result
    wrong = copy.deepcopy(model)
    wrong.act = torch.sigmoid
    assert parity.check(model, quantized(wrong, draw=draw), **drawn).status == "failed"


def test_given_inputs_outside_the_calibration_fail_and_say_so(quantized):
    result = parity.check(model := Halved(), quantized(model), 9 * torch.randn(16, 32))
    assert "clipping" in [finding.kind for finding in result.failure.findings]
