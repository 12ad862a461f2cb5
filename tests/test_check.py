"""`parity.check` on modules and functions that the user already has."""

import copy
import dataclasses
import functools
import itertools
import os
import types

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import parity
from parity import Noise, Tolerance, check


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))


@pytest.fixture
def x():
    return torch.randn(12, 16)


def wrong(result):
    assert result.status == "failed", result
    return [comparison.tensor for comparison in result.failure.comparisons]


def test_a_pass_and_a_failure(model, x):
    result = parity.assert_parity(model, copy.deepcopy(model), args=(x,), dtype=torch.bfloat16)
    assert (result.checks, result.dtype, bool(result)) == (["forward", "backward"], "bfloat16", True)
    assert 0.003 < result.detection_floor < 0.1
    assert "Detection floor" in str(result)
    with pytest.raises(AssertionError, match="scaled by a constant") as failure:
        parity.assert_parity(model, lambda x: 1.1 * model(x), args=(x,), dtype=torch.bfloat16)
    assert not failure.value.result


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: lambda x: m(x),
        lambda m: lambda x, inner=m: inner(x),
        lambda m: functools.partial(lambda inner, x: inner(x), m),
        lambda m: m.forward,
        lambda m: (lambda held: lambda x: held.parts["model"](x))(types.SimpleNamespace(parts={"model": m})),
    ],
)
def test_closures_are_cast_and_their_parameters_compared(model, x, wrap):
    other = copy.deepcopy(model)
    assert check(wrap(model), wrap(other), (x,), dtype="bf16").passed
    other[2].bias.register_hook(lambda grad: 2 * grad)
    assert wrong(check(wrap(model), wrap(other), (x,), dtype="bf16")) == ["grad(2.bias)"]


def test_parameters_that_inspection_cannot_find_are_still_compared(model, x):
    other = copy.deepcopy(model)
    sides = [lambda x, hidden=itertools.repeat(side): next(hidden)(x) for side in (model, other)]  # noqa: B008
    assert check(*sides, (x,)).passed
    other[2].bias.register_hook(lambda grad: 2 * grad)
    assert wrong(check(*sides, (x,)))[0].startswith("grad(captured parameter (8,)")
    assert model[2].bias.grad is None


def test_nothing_of_the_users_is_modified(x):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.history = nn.BatchNorm1d(16), 0, []

        def forward(self, x):
            self.calls += 1
            self.history.append(x)
            return self.norm(x.mul_(2)) * self.calls

    module = Stateful().eval()
    module.norm.weight.grad = grad = torch.ones(16)
    state, before, random_state = copy.deepcopy(module.state_dict()), x.clone(), torch.get_rng_state()
    assert check(module, module, (x,), dtype=torch.bfloat16, train=True).passed
    assert not check(module, lambda x: module(x) + 1, (x,), dtype=torch.float16, train=True).passed
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert (module.calls, module.history, module.training, module.norm.bias.grad) == (0, [], False, None)
    assert module.norm.weight.grad is grad
    assert torch.equal(grad, torch.ones(16))
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_what_the_reference_writes_into_its_inputs_is_compared(x):
    assert wrong(check(lambda x: x.relu_().sum(), lambda x: x.relu().sum(), (x,))) == ["input after the call"]


@pytest.mark.parametrize(
    "step", [torch.relu_, F.hardtanh_, F.leaky_relu_, lambda y: y.mul_(y > 0), lambda y: y.T[:5].sigmoid_()]
)
def test_in_place_ops_in_the_reference_leave_the_budget_tight(x, step):
    def reference(x):
        y = x * 3
        step(y)
        return y

    assert "output" in wrong(check(reference, lambda x: reference(x) * (1 + 1e-4), (x,)))


@pytest.mark.parametrize("holder", ["computed", "class", "attribute"])
def test_trainable_tensors_that_are_no_parameters(x, holder):
    class Holder(nn.Module):
        shared = torch.randn(16, 4, requires_grad=True)

    computed, module = torch.randn(16, 4, requires_grad=True) * 0.5, Holder()
    module.own = torch.randn(16, 4, requires_grad=True)
    weight = {"computed": lambda: computed, "class": lambda: Holder.shared, "attribute": lambda: module.own}[holder]
    assert check(lambda x: x @ weight(), lambda x: (weight().T @ x.T).T, (x,)).passed
    assert len(wrong(check(lambda x: x @ weight(), lambda x: x @ weight().detach(), (x,)))) == 1
    assert (Holder.shared.grad, module.own.grad) == (None, None)


@pytest.mark.parametrize(
    ("reference", "fault", "caught"),
    [
        (lambda x, keep: x.sin(), (1, 3), False),
        (lambda x, keep: x.sin() * keep[..., None], (1, 3), False),
        (lambda x, keep: x.sin().flatten(0, 1), 7, False),
        (lambda x, keep: x.sin(), (1, 1), True),
        (lambda x, keep: (x * keep[..., None]).sum(1), (1, 3), True),
        (lambda x, keep: x.sin().mT, (1, 3, 0), True),
        (lambda x, keep: x + (x * ~keep[..., None]).sum(1, keepdim=True), (1, 3), True),
    ],
    ids=["padding", "blanked", "rows", "token", "pooled", "features first", "inverted mask"],
)
def test_only_padding_is_left_out_when_sizes_coincide(reference, fault, caught):
    def candidate(x, attention_mask):
        output = reference(x, attention_mask).clone()
        output[fault] += 1
        return output

    inputs = {"x": torch.randn(2, 4, 4), "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]).bool()}
    result = check(lambda x, attention_mask: reference(x, attention_mask), candidate, kwargs=inputs)
    assert result.passed != caught
    assert caught or "Padded positions were not compared in output." in result.notes


def test_an_overwritten_input_must_be_declared_and_frozen_weights_are_noted(model, x):
    assert "say overwrites=['input']" in str(check(F.relu, torch.relu_, (x,)))
    assert check(F.relu, torch.relu_, (x,), overwrites=["input"]).passed
    assert "Frozen in the reference" in check(model.requires_grad_(False), model, (x,)).notes[0]


def test_training_keeps_parts_that_were_frozen(x):
    model = nn.Sequential(norm := nn.BatchNorm1d(16).eval())
    assert check(
        model, lambda x: F.batch_norm(x, norm.running_mean, norm.running_var, *model.parameters()), (x,), train=True
    ).passed


def test_inputs_made_under_inference_mode(model):
    with torch.inference_mode():
        x = torch.randn(3, 16)
    assert check(model, model, (x,)).passed


def test_strides_reach_the_candidate(x):
    assert wrong(check(torch.sin, lambda x: x.sin() + (not x.is_contiguous()), (x[:, ::2],))) == ["output"]


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    extras: dict


def nested(x, fault=None):
    values = {
        "logits": x * 2,
        "deep": x.exp(),
        "count": (x > 0).sum(),
        "cached": x + 1,
        "loss": x.square().mean().item(),
        "name": "a",
    }
    if fault:
        values[fault] = values[fault] * 2
    cache = types.SimpleNamespace(keys=[values["cached"]])
    return Output(
        values["logits"],
        {"deep": (None, [values["deep"]]), "cache": cache} | {k: values[k] for k in ("count", "loss", "name")},
    )


@pytest.mark.parametrize(
    ("fault", "path"),
    [
        ("logits", "output.logits"),
        ("deep", "output.extras.deep[1][0]"),
        ("count", "output.extras.count"),
        ("cached", "output.extras.cache.keys[0]"),
        ("loss", "output.extras.loss"),
        ("name", "output.extras.name"),
    ],
)
def test_every_nested_output_is_compared(x, fault, path):
    assert check(nested, nested, (x,)).passed
    assert wrong(check(nested, functools.partial(nested, fault=fault), (x,), checks=["forward"])) == [path]


def test_transformers_outputs_with_left_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=40, num_hidden_layers=1, num_attention_heads=2
    )
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    fused = copy.deepcopy(eager)
    fused.set_attn_implementation("sdpa")
    inputs = {"input_ids": torch.randint(50, (2, 5)), "attention_mask": torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])}
    result = parity.assert_parity(eager, fused, kwargs=inputs, dtype=torch.bfloat16)
    compared = [tensor.tensor for tensor in result.tensors]
    assert "output.logits" in compared
    assert any(name.endswith(".layers[0].keys") for name in compared)
    fused.model.norm.variance_epsilon = 1e-5
    assert "diverges is model.norm (LlamaRMSNorm)" in str(check(eager, fused, kwargs=inputs))


@pytest.mark.parametrize(
    ("candidate", "problem"),
    [
        (lambda x: (x.sin(),), "structure"),
        (lambda x: x.sin().double(), "dtype"),
        (lambda x: x.sin()[None], "shape"),
        (lambda x: x.sin() / (x < 2), "nonfinite"),
        (lambda x: x.detach().sin() + torch.zeros((), requires_grad=True), "no_gradient"),
    ],
)
def test_structure_comes_first(x, candidate, problem):
    assert check(torch.sin, candidate, (x,)).failure.comparisons[0].problem == problem


def test_a_missing_gradient_fails_even_where_it_is_zero(x):
    weight = nn.Parameter(torch.ones(16))
    sides = (lambda x: x + 0 * weight), (lambda x: x + 0 * weight.detach())
    assert wrong(check(*sides, (x,))) == ["grad(weight)"]
    assert check(*sides, (x,), missing_grads="zero").passed
    assert not check(lambda x: x + weight, lambda x: x + weight.detach(), (x,), missing_grads="zero").passed


@pytest.mark.parametrize(
    "function",
    [
        lambda x: None,
        lambda x: x * 0,
        lambda x: x[:0],
        lambda x: x * torch.nan,
        lambda x: {"name": "a"},
        lambda x: object(),
    ],
)
def test_nothing_to_compare_is_inconclusive(x, function):
    result = check(function, function, (x,))
    assert (result.status, result.passed) == ("inconclusive", False)


def test_overflow_on_both_sides_shows_nothing(x):
    def huge(x):
        return (x.abs() + 1) * 300 * 300

    assert check(huge, huge, (x,), dtype=torch.float16, checks=["forward"]).status == "inconclusive"


def test_a_check_that_had_nothing_to_compare_is_not_claimed(x):
    result = check(torch.argsort, torch.argsort, (x,))
    assert (result.status, result.checks, list(result.not_checked)) == ("passed", ["forward"], ["backward"])
    assert check(torch.argsort, torch.argsort, (x,), checks=["forward", "backward"]).status == "inconclusive"


def test_gradients_are_checked_under_no_grad_too(model, x):
    with torch.inference_mode():
        assert check(model, lambda x: model(x).detach(), (x,)).status == "failed"


def test_dropout_is_off_unless_the_case_trains(x):
    assert check(nn.Dropout(0.5), nn.Identity(), (x,)).passed
    assert check(nn.Dropout(0.5), nn.Dropout(0.5), (x,), train=True).passed
    result = check(nn.Dropout(0.5), nn.Identity(), (x,), train=True)
    assert (result.status, "draws random numbers" in result.reason) == ("inconclusive", True)


def test_outputs_that_agree_show_that_the_dropout_was_the_same(x):
    def dropped(x):
        return F.dropout(x, 0.2).tanh()

    def recomputed(x, same):
        return torch.utils.checkpoint.checkpoint(dropped, x, use_reentrant=False, preserve_rng_state=same)

    assert check(dropped, functools.partial(recomputed, same=True), (x,)).passed
    assert wrong(check(dropped, functools.partial(recomputed, same=False), (x,))) == ["grad(input)"]
    doubled = check(dropped, lambda x: dropped(2 * x - x.detach()), (x,))
    assert [finding.kind for finding in doubled.failure.findings] == ["scaled"]


def test_outputs_that_do_not_depend_on_the_draws_show_nothing_about_them(x):
    def noisy_gradient(x, draw=torch.rand):
        return x.detach() + (x - x.detach()) * draw(x.shape)

    def drawn_otherwise(shape):
        return torch.rand(2, *shape)[1]

    assert check(noisy_gradient, lambda x: noisy_gradient(x, drawn_otherwise), (x,)).status == "inconclusive"


def test_a_reference_that_is_not_repeatable_is_reported(x):
    result = check(lambda x: x + int.from_bytes(os.urandom(4)) / 2**32, lambda x: x + 0.5, (x,))
    assert (result.status, "The reference is not repeatable" in result.reason) == ("inconclusive", True)


def test_fixed_tolerances(x):
    def near(x):
        return x + 1e-3, x * 2

    def exact(x):
        return x + 0, x * 2

    assert check(exact, near, (x,), tolerance=Tolerance(atol=2e-3)).passed
    assert check(exact, near, (x,), tolerance={"output[0]": Tolerance(atol=2e-3)}).passed
    assert wrong(check(exact, near, (x,), tolerance={"output[1]": Tolerance(atol=2e-3)})) == ["output[0]"]
    assert wrong(check(exact, near, (x,), tolerance={"atol": 5e-4})) == ["output[0]"]
    assert check(lambda x: x / 3, lambda x: x * (1 / 3), (x,)).passed
    assert "output" in wrong(check(lambda x: x / 3, lambda x: x * (1 / 3), (x,), tolerance="exact"))
    assert check(exact, near, (x,), tolerance=Tolerance(atol=1e3)).status == "inconclusive"


def autocast(model):
    return torch.autocast("cpu", torch.bfloat16)(lambda x: model(x))


def stored_as(dtype):
    def quantized(model):
        def linear(layer, x):
            scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
            scaled = layer.weight.detach() / scale
            return F.linear(
                x, (scaled.round() if dtype == torch.int8 else scaled).to(dtype).float() * scale, layer.bias
            )

        return lambda x: linear(model[2], model[1](linear(model[0], x)))

    return quantized


def over_a_wire(model):
    def codec(tensor):
        step = 0.03 * tensor.detach().square().mean().sqrt()
        return tensor + ((tensor / step).round() * step - tensor).detach()

    def sent(tensor):
        received = codec(tensor)
        received.register_hook(codec)
        return received

    return lambda x: sent(model[2](sent(model[1](model[0](sent(x))))))


def half_partial_sums(model):
    def linear(layer, x):
        return sum((x[:, i, None] * layer.weight[:, i]).half() for i in range(x.shape[1])).float() + layer.bias

    return lambda x: linear(model[2], model[1](linear(model[0], x)))


@pytest.mark.parametrize(
    ("convert", "noise"),
    [
        (autocast, Noise(autocast=torch.bfloat16)),
        (stored_as(torch.int8), Noise(weights=torch.int8)),
        (stored_as(torch.float8_e4m3fn), Noise(weights=torch.float8_e4m3fn)),
        (over_a_wire, Noise(wire=0.009, wire_after="1")),
        (half_partial_sums, Noise(accumulate=torch.float16)),
        (lambda model: lambda x: model(x).half(), Noise(output_dtype=torch.float16, arithmetic=torch.float16)),
    ],
)
def test_declared_noise_passes_and_still_catches_a_fault(model, x, convert, noise):
    candidate = convert(model)
    assert not check(model, candidate, (x,)).passed
    result = parity.assert_parity(model, candidate, (x,), noise=noise)
    assert any(str(noise) in note for note in result.notes)
    assert "output" in wrong(check(model, lambda x: candidate(x) * 1.2, (x,), noise=noise))


def test_near_ties_are_followed_and_other_choices_are_not():
    weight, x = torch.randn(400, 32), torch.randn(600, 32)

    def top(scores):
        return scores.topk(2)

    def rounded_otherwise(x):
        return top(x[:, :16] @ weight[:, :16].T + x[:, 16:] @ weight[:, 16:].T)

    result = parity.assert_parity(lambda x: top(x @ weight.T), rounded_otherwise, (x,), dtype=torch.bfloat16)
    assert any("followed the candidate's choice" in note for note in result.notes)

    def avoids_the_favourite(x):
        return top((x @ weight.T).index_fill(1, (x @ weight.T).argmax(1).mode().values[None], -99))

    result = check(lambda x: top(x @ weight.T), avoids_the_favourite, (x,), dtype=torch.bfloat16)
    assert "output[1]" in wrong(result)
    assert "not at a near-tie" in str(result)


def test_a_step_may_tip_either_way_only_within_noise():
    x = torch.randn(4000)
    assert check(
        lambda x: (x / 0.03).round().int(), lambda x: (x * 10 / 0.3).round().int(), (x,), dtype=torch.float16
    ).passed
    assert wrong(
        check(lambda x: (x / 0.03).round().int(), lambda x: (x / 0.03).floor().int(), (x,), dtype=torch.float16)
    )


def test_an_op_without_a_float64_kernel_is_noted(x):
    @torch.library.custom_op("parity_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise RuntimeError("no float64")
        return x**3

    result = parity.assert_parity(
        lambda x: cube(x), lambda x: x * x * x, (x,), dtype=torch.bfloat16, checks=["forward"]
    )
    assert "parity_tests::cube has no float64 kernel, so its truth was computed in float32" in result.notes[0]
    assert not check(
        lambda x: cube(x), lambda x: x * x * x * 1.05, (x,), dtype=torch.bfloat16, checks=["forward"]
    ).passed


def test_a_reference_that_cannot_be_followed_op_by_op_says_so():
    from torch.nn.attention.flex_attention import flex_attention

    qkv = tuple(torch.randn(3, 1, 2, 16, 16))
    result = check(flex_attention, F.scaled_dot_product_attention, qkv, checks=["forward"])
    assert result.passed, result
    assert "cannot be followed op by op" in result.notes[0]
    assert not check(
        flex_attention, functools.partial(F.scaled_dot_product_attention, scale=0.26), qkv, checks=["forward"]
    ).passed


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_torchscript_module_is_a_candidate(x):
    model = nn.Sequential(nn.Linear(x.shape[-1], 4), nn.Tanh()).eval()
    frozen = torch.jit.freeze(torch.jit.script(copy.deepcopy(model)))
    assert check(model, frozen, (x,), checks=["forward"]).passed
    model[0].weight.data *= 1.01
    assert check(model, frozen, (x,), checks=["forward"]).status == "failed"


def test_a_lone_spec_needs_no_tuple():
    assert check(torch.tanh, torch.sigmoid, parity.normal("rows 4"), dims={"rows": (1, 4)}).status == "failed"


@pytest.mark.filterwarnings("error")
def test_following_a_fused_lstm_raises_no_warning():
    model = nn.LSTM(4, 4)
    assert check(model, copy.deepcopy(model), torch.randn(3, 2, 4)).passed


def test_float64_is_testable(model, x):
    assert check(model, lambda x: model(x * 3 / 3), (x,), dtype=torch.float64).passed
    assert "right to float32 accuracy" in str(
        check(model, lambda x: model(x).float().double(), (x,), dtype=torch.float64)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": torch.ones(1)}, "use parity.assert_close"),
        ({"args": {"x": 1}}, "tuple of arguments"),
        ({"dtype": torch.int32}, "not a dtype that can be tested"),
        ({"backend": "cuda"}, "Backend instance"),
        ({"checks": ["round_trip"]}, "Use a Suite"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(parity.InvalidArgument, match=message):
        check(**{"reference": torch.sin, "candidate": torch.sin} | arguments)
