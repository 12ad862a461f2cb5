"""Where a failure starts, and the bundle that repeats it. test_verdicts.py covers the kinds."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import parity
from parity.search import replay


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.Sequential(nn.Tanh(), nn.Linear(16, 16)), nn.Linear(16, 4))


X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


def findings(result):
    return {finding.kind: finding.text for finding in result.failure.findings}


class WrongGradient(nn.Module):
    def forward(self, x):
        return x.tanh().detach() + (x - x.detach())


def test_the_first_diverging_module_is_named(model):
    other = copy.deepcopy(model)
    other[1][1].weight.data = other[1][1].weight.data.T.contiguous()
    found = findings(parity.check(model, other, (X,)))
    assert "diverges is 1.1 (Linear)" in found["first_forward"]
    assert "wrong_module" not in found


def test_the_first_diverging_gradient_is_named(model):
    other = copy.deepcopy(model)
    other[1][0] = WrongGradient()
    found = findings(parity.check(model, other, (X,)))
    assert "first_forward" not in found
    assert "1.0 (Tanh): the gradient of its input" in found["first_backward"]


def test_a_buffer_answers_to_its_own_module():
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    other = copy.deepcopy(model)
    other[1].momentum = 0.9
    result = parity.check(model, other, (X,), train=True)
    assert result.failure.modules == ["1"]
    assert "1 (BatchNorm1d): its running_mean after the call" in findings(result)["first_forward"]


class LeakyInPlace(nn.Module):
    def forward(self, x):
        return nn.functional.leaky_relu_(x, 0.05)


class LeakyGradient(nn.ReLU):
    def forward(self, x):
        return x.sub_(x.detach().clamp(max=0))


@pytest.mark.parametrize("wrong", [nn.LeakyReLU(0.05, inplace=True), LeakyInPlace(), LeakyGradient(inplace=True)])
def test_an_activation_in_place_does_not_incriminate_the_module_before_it(wrong):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    other = copy.deepcopy(model)
    other[2] = wrong
    assert parity.check(model, other, (X,)).failure.modules == ["2"]


def test_a_caller_may_rely_on_an_activation_in_place():
    class Relying(nn.Sequential):
        def forward(self, x):
            hidden = x + self[0](x)
            hidden *= 2
            self[1](hidden)
            return self[2](hidden)

    model = Relying(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    plain = Relying(*copy.deepcopy(model))
    plain.forward = lambda x: plain[2](plain[1](2 * (x + plain[0](x))))
    assert parity.check(model, plain, (X,), layers=True).passed
    assert parity.check(plain, model, (X,), layers=True).passed


def test_modules_are_matched_by_a_mapping(model):
    other = nn.Sequential(copy.deepcopy(model))
    other[0][1][0] = nn.Sigmoid()
    assert "diverges is 1.0 (Tanh)" in findings(parity.check(model, other, (X,), modules={"": "0"}))["first_forward"]


def test_a_pattern_inside_the_model_is_named(model):
    other = copy.deepcopy(model)
    other[0].register_forward_hook(lambda module, args, output: output * 3)
    assert findings(parity.check(model, other, (X,)))["scaled"].startswith(
        "There, the candidate's is the reference scaled"
    )


@pytest.mark.parametrize("way", ["reference", "by name", "mapped", "given", "forward only"])
def test_an_over_tied_candidate_is_told_so(run, way):
    def two(hidden=4):
        return nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, hidden))

    def tie(reference):
        reference[2].weight = reference[0].weight
        return reference

    if way == "given":
        result = parity.check(model := two(), tie(copy.deepcopy(model)), (X[:, :4],))
    elif way == "mapped":
        result = run(two, lambda hidden: nn.Sequential(tie(two(hidden))), weights={"": "0"})
    elif way == "by name":
        result = run(two, lambda hidden: tie(two(hidden)))
    else:
        result = run(two, tie, checks=["forward"] if way == "forward only" else None)
    found = findings(result)
    assert found["overtied"].startswith("0.weight and 2.weight are separate in the reference but tied in the candidate")
    assert "gradient_missing" not in found


def test_a_float32_pass_runs_the_candidate_without_hooks(model):
    hooks = []

    def candidate(x):
        hooks.append(
            len(model[0]._forward_hooks) + torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
        )
        return model(x)

    assert parity.check(model, candidate, (X,)).passed
    assert set(hooks) == {0}


@pytest.fixture
def bundle(run):
    def reference(hidden):
        return nn.Linear(hidden, 3)

    def candidate(reference):
        return lambda input: reference(input) + 1

    result = run(reference, candidate, {"input": parity.normal("rows hidden")}, dtype=torch.bfloat16)
    return Path(result.failure.replay)


def test_a_bundle_opens_with_all_that_repeats_the_failure(bundle):
    stored = parity.load_replay(bundle)
    assert (stored.dtype, stored.example["rows"], stored.omitted) == ("bfloat16", 1, [])
    output = nn.functional.linear(**stored.kwargs, **stored.weights)
    assert torch.equal(stored.reference["output"], output)
    assert torch.equal(stored.candidate["output"], output + 1)
    assert stored.truth["output"].dtype == torch.float64
    assert "FAILED" in stored.message


def test_a_replay_uses_stored_values_where_the_seed_does_not_give_them(run):
    values = iter([5.0] + [0.0] * 99)
    sides = (lambda: torch.cos), (lambda: lambda x: x.cos() + (x > 4))
    first = run(*sides, lambda: torch.full((3,), next(values)), dims={}, examples=1)
    assert first.status == "failed"
    assert run(*sides, lambda: torch.zeros(3), dims={}, replay=Path(first.failure.replay)).status == "failed"


def test_a_bundle_is_capped_in_size(model, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 1000)
    result = parity.check(model, lambda x: model(x) + 1, (X,))
    stored = parity.load_replay(result.failure.replay)
    assert torch.equal(stored.args[0], X)
    assert (stored.weights, "weights/0.weight" in stored.omitted) == ({}, True)
    assert Path(result.failure.replay, "tensors.safetensors").stat().st_size < 2000


def rewrite(bundle, **changes):
    index = bundle / "replay.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda b: (b / "tensors.safetensors").write_bytes(b"x" + (b / "tensors.safetensors").read_bytes()[1:]),
            "damaged.*checksum",
        ),
        (lambda b: (b / "tensors.safetensors").unlink(), "damaged"),
        (lambda b: (b / "replay.json").write_text('{"format": "pyt'), "damaged"),
        (lambda b: rewrite(b, example=None), "damaged"),
        (lambda b: rewrite(b, version=2), "version 2, newer.*Upgrade"),
        (lambda b: rewrite(b, format="other"), "not written by pytest-parity"),
        (lambda b: (b / "replay.json").unlink(), "not a replay bundle"),
    ],
)
def test_a_bad_bundle_is_refused_with_the_cause(bundle, harm, message):
    harm(bundle)
    with pytest.raises(parity.ReplayError, match=message):
        parity.load_replay(bundle)


def test_a_half_precision_failure_that_stays_in_float32_is_one_of_logic():
    wrong = findings(parity.check(torch.sigmoid, torch.tanh, X, dtype="bfloat16"))
    assert ("logic" in wrong, "precision_only" in wrong) == (True, False)
    coarse = findings(
        parity.check(lambda x: (x.float() + 100 - 100).to(x.dtype), lambda x: x + 100 - 100, X, dtype="bf16")
    )
    assert ("logic" in coarse, "precision_only" in coarse) == (False, True)


def test_a_python_number_that_fails_is_said_to_have_left_torch():
    def total(x):
        return sum(x.flatten().tolist())

    assert "Return the tensor" in findings(parity.check(total, lambda x: 1.01 * total(x), X))["number"]
    assert "number" not in findings(parity.check(torch.sum, lambda x: 1.01 * x.sum(), X))


def test_a_tie_that_the_candidate_settles_out_of_sight_is_pointed_out():
    values = torch.arange(4.0)

    def last_of_the_best(scores):
        return values[3 - torch.from_numpy(scores.detach().numpy()[:, ::-1].argmax(1))]

    def check(scores, candidate):
        return findings(parity.check(lambda s: values[s.argmax(1)], candidate, scores, checks=["forward"], vary=[]))

    tied, apart = torch.tensor([[0.0, 2.0, 2.0, 1.0]] * 3), torch.tensor([[0.0, 2.0, 3.0, 1.0]] * 3)
    assert "Return the indices" in check(tied, last_of_the_best)["unseen_choice"]
    assert "unseen_choice" not in check(apart, lambda scores: 2 * last_of_the_best(scores))
