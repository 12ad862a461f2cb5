import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import parity


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def build(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), Block()).to(dtype), torch.randn(4, 9, 32).to(dtype)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "golden.safetensors"


@pytest.fixture
def recorded(file):
    model, x = build()
    parity.record(model, (x,), file)
    return model


def after(module, change):
    """Changes the module's own code, as a hook that runs before any other."""
    module.register_forward_hook(lambda _, args, output: change(output))


def kinds(result):
    assert result.status == "failed", result
    return [finding.kind for finding in result.failure.findings]


def test_the_same_model_passes_and_is_left_alone(recorded, file):
    result = parity.check(parity.Dump(file), recorded)
    assert (result.status, result.checks, result.detection_floor) == ("passed", ["forward", "backward"], 0), result
    assert recorded.training
    assert all(weight.grad is None for weight in recorded.parameters())
    assert {"input", "output", "grad(output)", "grad(input)", "grad(0.up.weight)", "1.up: output"} <= {
        *safetensors.torch.load_file(file)
    }
    assert parity.check(recorded, parity.Dump(file)).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_rounding_passes_and_a_small_change_is_placed(file, dtype):
    model, x = build(dtype)
    dump = parity.record(model, x, file)
    for block in model:
        block.act.forward = lambda x: x * 0.5 * (1 + torch.erf(x * 0.5**0.5))
        block.down.forward = lambda x, m=block.down: (
            x[..., :32] @ m.weight[:, :32].T + x[..., 32:] @ m.weight[:, 32:].T + m.bias
        )
    result = parity.check(dump, model)
    assert result.passed, result
    assert 0 < result.detection_floor < (1e-4 if dtype == torch.float32 else 0.1)
    after(model[1].act, lambda y: y * (1.001 if dtype == torch.float32 else 1.06))
    result = parity.check(dump, model)
    assert kinds(result) == ["first_forward", "code"]
    assert result.failure.modules == ["1.act"]


def test_changed_weights_are_told_from_changed_code(recorded, file):
    recorded[2].up.weight.data[3, 5] += 0.01
    result = parity.check(parity.Dump(file), recorded)
    assert kinds(result) == ["first_forward", "weights"]
    assert "Its weights have changed: 2.up.weight" in result.gist
    after(recorded[0].act, lambda y: y * 1.01)
    assert "0.act (GELU)" in (gist := parity.check(parity.Dump(file), recorded).gist)
    assert "its code has changed" in gist


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model[1].up.weight.requires_grad_(False), "grad(1.up.weight) is no longer computed"),
        (lambda model: after(model[1].act, torch.Tensor.detach), "is no longer computed"),
        (lambda model: after(model, torch.Tensor.detach), "grad(input)"),
        (lambda model: model[1].act.register_full_backward_hook(lambda _, g, __: (g[0] * 1.01,)), "is 1.act (GELU)"),
        # Were today's code the truth, this would count as its own rounding.
        (lambda model: after(model[1].up, lambda y: y.bfloat16().float()), "is 1.up (Linear)"),
        (lambda model: after(model, lambda y: (y, y.sum())), "output[1]"),
        (lambda model: after(model, lambda y: y.double()), "dtype float64"),
        (lambda model: after(model[0].norm, lambda y: y / 0), "is 0.norm"),
        (
            lambda model: model.register_forward_hook(lambda _, args, y: args[0].data.zero_() is None or y),
            "input after the call",
        ),
    ],
)
def test_a_regression_fails(recorded, file, change, words):
    change(recorded)
    result = parity.check(parity.Dump(file), recorded)
    assert result.status == "failed"
    assert words in result.describe()


def test_a_failure_tells_how_the_environments_differ(recorded, file, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.9.0")
    assert "and is 9.9" in str(parity.check(parity.Dump(file), recorded))
    after(recorded[0].act, torch.neg)
    assert "environment" in kinds(parity.check(parity.Dump(file), recorded))


def test_nested_arguments_state_and_plain_outputs(file):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop, self.count = nn.BatchNorm1d(8), nn.Dropout(), 3

        def forward(self, pair, scale, *, mode):
            y = self.drop(self.norm(pair[0] + pair[1]["b"])) * scale
            return {"y": y, "top": y.argmax(1), "mean": y.mean().item(), "mode": mode, "count": self.count}

    model = Model()
    dump = parity.record(model, ([torch.randn(6, 8), {"b": torch.randn(8)}], 2.0), file, {"mode": "a"}, train=True)
    assert parity.check(dump, model).passed
    model.count, model.norm.momentum = 4, 0.5
    assert "output.count, norm.running_mean after the call" in parity.check(dump, model).reason
    assert parity.check(dump, model, ignore=["output.count", "norm.running_*"]).passed


def test_renamed_weights_can_be_mapped(recorded, file):
    wrapped = nn.Sequential(recorded)
    assert parity.check(parity.Dump(file), wrapped).status == "failed"
    assert parity.check(parity.Dump(file), wrapped, weights={"": "0"}).passed


def test_a_recording_of_nothing_is_no_pass(file):
    dump = parity.record(torch.zeros_like, torch.randn(3), file)
    assert parity.check(dump, torch.zeros_like).status == "inconclusive"


def test_no_file_is_lost(recorded, file):
    before = file.read_bytes()
    with pytest.raises(parity.InvalidArgument, match="update=True"):
        parity.record(recorded, torch.randn(2, 32), file)
    with pytest.raises(parity.InvalidArgument, match="cannot be recorded"):
        parity.record(lambda x, _: x + 1, (torch.randn(2), object()), file, update=True)
    assert file.read_bytes() == before
    safetensors.torch.save_file(recorded.state_dict(), weights := file.with_name("model.safetensors"))
    with pytest.raises(parity.InvalidArgument, match="no recording, and would be lost"):
        parity.record(recorded, torch.randn(2, 32), weights, update=True)


def test_a_dump_of_version_1_is_a_reference_too(file):
    model, x = build()
    twin, grad = copy.deepcopy(model), torch.randn_like(x)
    (y := twin(x)).backward(grad)
    tensors = {"input": x, "output": y.detach(), "grad(output)": grad, "grad(1.up.weight)": twin[1].up.weight.grad}
    safetensors.torch.save_file(tensors, file, {"parity_dump_version": "1"})
    assert parity.check(parity.Dump(file), model).is_partial
    after(model[1].act, torch.Tensor.detach)
    assert "gradient_missing" in kinds(parity.check(parity.Dump(file), model))


def test_the_fixture(pytester, project):
    source = """
        import pytest, torch

        @pytest.mark.parametrize("name", ["a/b", "a b"])
        def test_layer(parity_snapshot, name):
            torch.manual_seed(0)
            parity_snapshot(torch.nn.LayerNorm(8, eps=EPS), torch.randn(3, 8))
            parity_snapshot(torch.nn.Tanh(), torch.randn(ROWS if name == "a b" else 1, 8))
    """

    def run(eps, rows, *args):
        pytester.makepyfile(test_it=source.replace("EPS", eps).replace("ROWS", rows))
        outcome = project("-pno:cacheprovider", *args)
        return outcome, {file.name: file.read_bytes() for file in pytester.path.glob("recordings/test_it/*")}

    outcome, files = run("1e-5", "2")
    outcome.assert_outcomes(failed=2)
    assert ("Run once with --parity-update" in outcome.stdout.str(), files) == (True, {})
    outcome, files = run("1e-5", "2", "--parity-update")
    outcome.assert_outcomes(passed=2)
    assert len(files) == 4
    outcome, later = run("1.0e-5", "3")
    outcome.assert_outcomes(passed=1, failed=1)
    assert "input is not as it was recorded" in outcome.stdout.str()
    outcome, later = run("1e-2", "2")
    outcome.assert_outcomes(failed=2)
    assert later == files


def test_the_command(command):
    pytest.importorskip("transformers")
    line = "check llama --tiny --recording golden.safetensors"
    missing = command(line)
    assert (missing.status, "Run once with --update" in missing.out) == (2, True)
    assert command(f"{line} --update --attn eager").status == 0
    before = Path("golden.safetensors").read_bytes()
    same = command(line)
    assert same.status == 0, same.out
    assert "attention was eager and is sdpa" in same.out
    changed = command(f"{line} --set rms_norm_eps=0.01")
    assert changed.status == 1
    assert "first module that changed is model.layers.0.input_layernorm" in changed.out
    assert Path("golden.safetensors").read_bytes() == before
    assert (
        json.loads(before[8 : 8 + int.from_bytes(before[:8], "little")])["__metadata__"]["parity_dump_version"] == "2"
    )


def test_a_recording_knows_how_it_was_made(file):
    model, x = build()
    model.append(nn.Dropout(0.1))
    dump = parity.record(model, (x,), file, dtype="float64")
    result = parity.check(dump, nn.Sequential(model), weights={"": "0."})
    assert (result.status, result.dtype) == ("passed", "float64"), result
    assert "Checked in eval mode" in str(result)
    dump = parity.record(model, (x,), file, call=lambda model, x: model(x) * 2, update=True)
    assert "Give the same call=" in parity.check(dump, model).reason


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 8), nn.Parameter(torch.randn(8, 32))

    def forward(self, x):
        chosen = self.router(x).topk(2)
        return x + (chosen.values.softmax(-1)[..., None] * self.experts[chosen.indices]).sum(-2)


def test_a_router_may_tip_at_a_near_tie_and_nowhere_else(file):
    torch.manual_seed(0)
    model, x = nn.Sequential(Routed(), Routed()).bfloat16(), torch.randn(400, 32).bfloat16()
    dump, router = parity.record(model, x, file), model[0].router
    routes = router(x).topk(2).indices.sort().values
    router.forward = lambda x: x[:, :16] @ router.weight[:, :16].T + x[:, 16:] @ router.weight[:, 16:].T + router.bias
    assert not router(x).topk(2).indices.sort().values.equal(routes)
    result = parity.check(dump, model)
    assert result.passed, result
    wrong = lambda graph, _: lambda *args: [1.2 * t if t.is_floating_point() else t for t in graph(*args)]  # noqa: E731
    assert parity.check(dump, torch.compile(model, backend=wrong)).status == "failed"
    model[1].experts.data *= 1.2
    assert parity.check(dump, model).failure.modules[0] == "1"
    model[1].experts.data /= 1.2
    router.bias.data[3] += 0.3
    assert parity.check(dump, model).status == "failed"
