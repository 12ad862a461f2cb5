"""The outputs of a graph and of a dump, which must get the same verdict whatever the file's format."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import parity
from parity.common.paths import leaves

pytestmark = pytest.mark.filterwarnings("ignore")
FORMATS = ["onnx", "npz", "safetensors"]


class Heads(nn.Module):
    def __init__(self, ending=lambda start, end: (start, end)):
        super().__init__()
        torch.manual_seed(0)
        self.start, self.end, self.ending = nn.Linear(8, 4), nn.Linear(8, 4), ending

    def forward(self, x):
        return self.ending(self.start(x), self.end(x))


def by_name(start, end):
    return {"start_logits": start, "end_logits": end}


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def dumped(tmp_path):
    def dumped(tensors, suffix="safetensors"):
        tensors, file = {name: t.detach().contiguous().clone() for name, t in tensors.items()}, tmp_path / f"a.{suffix}"
        if suffix == "npz":
            np.savez(file, **{name: tensor.numpy() for name, tensor in tensors.items()})
        else:
            save_file(tensors, file)
        return file

    return dumped


@pytest.fixture
def checked(tmp_path, x, dumped):
    """Stores `Heads` with this `ending` in a file, with its outputs under these `names`, and checks that."""

    def checked(suffix, ending, reference=None, names=None, **options):
        port, reference = Heads(ending).eval(), Heads(reference) if reference else Heads()
        if suffix == "onnx":
            pytest.importorskip("onnxruntime")
            torch.onnx.export(port, (x,), tmp_path / "a.onnx", dynamo=False, output_names=names)
            return parity.check(reference, tmp_path / "a.onnx", x, **options)
        outputs = dict(leaves(port(x), "output"))
        outputs = {f"output.{n}": t for n, t in zip(names, outputs.values(), strict=True)} if names else outputs
        return parity.check(reference, dumped({"input": x, **outputs}, suffix), **options)

    return checked


BROKEN = {
    "swapped": lambda a, b: (b, a),
    "cut": lambda a, b: (a, b[..., :3]),
    "transposed": lambda a, b: (a, b.transpose(-1, -2)),
    "sequence first": lambda a, b: (a, b.transpose(0, 1)),
    "reshaped": lambda a, b: (a, b.reshape(3, 2, 4)),
    "integers": lambda a, b: (a, b.long()),
    "booleans": lambda a, b: (a, b > 0),
    "narrowed": lambda a, b: (a, b.half()),
    "float64": lambda a, b: (a, b.double()),
    "missing": lambda a, b: (a,),
    "first missing": lambda a, b: (b,),
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_output_of_a_tuple_fails(checked, suffix, fault):
    result = checked(suffix, BROKEN[fault])
    assert result.status == "failed", result


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("names", [["start_logits", "end_logits"], ["start", "end"]], ids=["same", "alike"])
@pytest.mark.parametrize("fault", ["swapped", "cut", "transposed", "integers"])
def test_a_broken_output_with_a_name_fails(checked, suffix, names, fault):
    result = checked(suffix, BROKEN[fault], by_name, names)
    assert result.status == "failed", result


@pytest.mark.parametrize("suffix", FORMATS)
def test_sound_outputs_pass_in_any_order_if_their_names_tell(checked, suffix):
    result = checked(suffix, lambda a, b: (a, b.flatten(0, 1)))
    assert (result.passed, [*result.not_checked]) == (True, ["backward"]), result
    assert checked(suffix, lambda a, b: (b, a), by_name, ["end", "start"]).passed


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_output_may_be_left_out_by_name_or_by_the_user(checked, suffix):
    result = checked(suffix, lambda a, b: (a,), by_name, ["start_logits"])
    assert (result.passed, result.not_checked["output.end_logits"]) == (True, "the candidate has no such output")
    assert checked(suffix, lambda a, b: (a,), ignore=["output[1]"]).passed


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_output_that_is_like_nothing_gives_no_verdict_until_it_is_waived(checked, suffix):
    arguments = suffix, lambda a, b: (a, b, b[..., :3]), by_name, ["start_logits", "end_logits", "scores"]
    result = checked(*arguments)
    assert (result.status, "output.scores could not be judged" in result.reason) == ("inconclusive", True), result
    result = checked(*arguments, ignore=["output.scores"])
    assert (result.passed, result.notes) == (True, ["Ignored, as asked: output.scores."]), result


def test_a_graph_s_order_counts_where_its_names_say_nothing(checked):
    def three(a, b):
        return {"first": a, "second": b, "third": a + b}

    assert checked("onnx", lambda a, b: (a, b), three).passed
    assert checked("onnx", lambda a, b: (b, a), three).status == "failed"
    assert checked("onnx", lambda a, b: (b, a), by_name).status == "failed"
    # A file of tensors has no order, so it can only say that it does not know.
    assert "the place of output[0]" in str(checked("npz", lambda a, b: (b, a), names=["p", "q"]))


def test_a_narrower_output_can_be_declared(checked):
    for suffix in FORMATS:
        assert checked(suffix, BROKEN["narrowed"], noise=parity.Noise(output_dtype=torch.float16)).passed


@pytest.mark.parametrize(
    ("reference", "second", "status"),
    [
        (lambda x: (x.relu(), [x.sin(), x.cos()]), ["Sin", "Cos"], "passed"),
        (lambda x: (x.relu(), [x.sin(), x.cos()]), ["Sin", "Tanh"], "failed"),
        (lambda x: (x.relu(), [x.sin(), x.cos()]), ["Cos", "Sin"], "failed"),
        (lambda x: (x.relu(), [x.sin(), x.cos()]), ["Sin"], "failed"),
        (lambda x: (x.relu(), x.sin()), ["Sin"], "failed"),
    ],
    ids=["sound", "wrong", "swapped", "short", "in place of a tensor"],
)
def test_a_sequence_among_a_graph_s_outputs_is_judged(tmp_path, reference, second, status):
    onnx = pytest.importorskip("onnx")
    body = " ".join(f"v{number} = {op}(x)" for number, op in enumerate(second))
    held = ", ".join(f"v{number}" for number in range(len(second)))
    text = f"g (float[5] x) => (float[5] y, seq(float[5]) z) {{ y = Relu(x) {body} z = SequenceConstruct({held}) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}'), tmp_path / "a.onnx")
    result = parity.check(reference, tmp_path / "a.onnx", torch.randn(5))
    assert result.status == status, result


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("option", [{"call": {"candidate": print}}, {"weights": dict}], ids=["call", "weights"])
def test_an_option_that_a_file_has_no_use_for_is_refused(checked, suffix, option):
    result = checked(suffix, lambda a, b: (a, b), **option)
    assert (result.status, result.reason.startswith(f"{next(iter(option))}=")) == ("error", True), result


@pytest.mark.parametrize("suffix", FORMATS)
def test_dequantize_is_used(checked, suffix):
    weight = Heads().end.weight.detach() * 1.2
    step = weight.abs().max() / 127
    stored = {"end.weight": ((weight / step).round() * step).numpy()}
    result = checked(suffix, lambda a, b: (a, b), noise=parity.Noise(weights="int8"), dequantize=lambda _: stored)
    assert (result.status, "1.2 times the original" in result.describe()) == ("failed", True), result


def with_gradients(model, x, incoming):
    x = x.clone().requires_grad_()
    output = model(x)
    grads = torch.autograd.grad(output, [x, *model.parameters()], incoming)
    names = ["input", *dict(model.named_parameters())]
    saved = {"input": x, "output": output, **{f"grad({name})": g for name, g in zip(names, grads, strict=True)}}
    return saved if incoming is None else saved | {"grad(output)": incoming}


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_saved_gradients_are_judged(dumped, x, suffix):
    model = Heads(lambda a, b: a * b.tanh())
    saved = with_gradients(model, x, torch.randn(2, 3, 4))

    def judged(changes, **options):
        return parity.check(
            model, dumped({n: t for n, t in (saved | changes).items() if t is not None}, suffix), **options
        )

    result = judged({})
    assert (result.passed, result.checks[:2], result.not_checked) == (True, ["forward", "backward"], {}), result
    for name in ("grad(input)", "grad(end.weight)"):
        result = judged({name: saved[name] * 1.01})
        assert (result.status, result.failure.comparisons[0].tensor) == ("failed", name), result
        assert judged({name: None}).not_checked == {name: "it was not saved"}
    for changes, words in [
        ({"grad(output)": None}, "Save that as grad(output)"),
        ({"grad(output)": torch.ones(5)}, "it fits no output"),
        ({"grad(ned.weight)": torch.ones(4, 8)}, "Did you mean 'end.weight'?"),
    ]:
        result = judged(changes)
        assert (result.status, words in result.reason) == ("inconclusive", True), result
        assert "Ignored, as asked: grad(" in str(result := judged(changes, checks=["forward"]))
        assert result.passed


def test_the_gradient_of_a_saved_loss_is_one(dumped, x):
    model = Heads(lambda a, b: (a - b).square().mean())
    saved = with_gradients(model, x, None)
    assert "backward" in parity.assert_parity(model, dumped(saved)).checks
    assert parity.check(model, dumped(saved | {"grad(start.bias)": -saved["grad(start.bias)"]})).status == "failed"


def test_a_saved_value_is_listed_also_where_no_layer_can_be_judged(dumped, x):
    file = dumped({"input": x, "output": x.sin(), "scratch": x.cos()})
    assert "scratch" in parity.assert_parity(torch.sin, file).not_checked
    assert "Ignored, as asked: scratch." in parity.assert_parity(torch.sin, file, layers=False).notes


@pytest.mark.parametrize("name", ["output[{}]", "output.head_{}"])
def test_many_outputs_are_paired_without_comparing_each_with_all(dumped, monkeypatch, name):
    from parity.matching import boundaries as pairing

    calls, sample = [], pairing._sample
    monkeypatch.setattr(pairing, "_sample", lambda tensor: calls.append(1) or sample(tensor))
    x, factors = torch.randn(4, 16), torch.randn(100, 4, 16)
    file = dumped({"input": x, **{name.format(number): x * factor for number, factor in enumerate(factors)}})
    assert parity.check(lambda x: list(x * factors), file).passed
    assert len(calls) <= 8 * len(factors)


def test_a_value_with_a_module_s_name_that_does_not_fit_it_is_no_pass(dumped, x):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    file = dumped({"input": x, "output": model(x), "0": 2 * model[0](x)})
    assert parity.check(model, file).status == "inconclusive"
    assert parity.check(model, file, ignore=["0"]).passed
