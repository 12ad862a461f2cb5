"""Strides, hard values, kinks, and passes that would show nothing."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from benchmarks.catalog import effects
from parity.reference import twins
from parity_tp import TensorParallel


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layout(x):
    return torch.tensor([*x.stride(), x.storage_offset()])


@pytest.mark.parametrize("backend", [parity.Local(), TensorParallel(1)], ids=lambda backend: backend.label)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:], lambda x: x[:, 1::2], lambda x: x[1].expand(3, 6)])
def test_check_keeps_the_strides_and_offset_that_it_was_given(view, dtype, backend):
    x = view(randn(4, 6))
    given = layout(x)
    parity.assert_parity(
        lambda x: (x * 2, given.clone()), lambda x: (x * 2, layout(x)), x, dtype=dtype, backend=backend
    )


@pytest.mark.parametrize("backend", [parity.Local(), TensorParallel(2)], ids=lambda backend: backend.label)
@pytest.mark.parametrize(
    ("readers", "words"),
    [
        ((effects.by_pointer, torch.clone), "fails only with inputs that are"),
        ((effects.from_the_start, torch.clone), "fails only with inputs that"),
        ((effects.only_contiguous, effects.by_pointer), "fails only with incoming gradients that are"),
    ],
)
def test_a_suite_finds_a_kernel_that_ignores_strides_and_its_bundle_keeps_them(run, backend, readers, words):
    sides = lambda: lambda x: x * 3, lambda: lambda x: effects.Tripled.apply(x, *readers)
    result = run(*sides, backend=backend, examples=20)
    assert (result.status, words in str(result), "vary=" in str(result)) == ("failed", True, False)
    assert run(*sides, backend=backend, replay=Path(result.failure.replay)).status == "failed"


def test_a_narrow_failure_that_needs_strides_is_not_blamed_on_them(run):
    def candidate(x):
        return x * 3 if x.is_contiguous() else x * 3 * (1 + 1.2e-6)

    result = run(lambda: lambda x: x * 3, lambda: candidate, examples=8, checks=["forward"])
    assert (result.status, "It fails narrowly" in str(result)) == ("failed", True), str(result)


@pytest.mark.parametrize("factor", [1, 1.1])
def test_attention_that_torch_widens_by_itself_sets_no_standard(factor):
    def eager(q, k, v):
        return (q @ k.mT * (factor / 4)).softmax(-1) @ v

    # With three dimensions, torch takes its plain kernel, which computes in float32.
    q, k, v = (3 * randn(2, 48, 16, seed=seed) for seed in range(3))
    result = parity.check(F.scaled_dot_product_attention, eager, (q, k, v), dtype=torch.bfloat16)
    assert result.status == ("passed" if factor == 1 else "failed"), str(result)


def test_subnormal_numbers_may_be_flushed_to_zero():
    def flushed(x):
        return (y := x.exp()).where(y >= torch.finfo(y.dtype).tiny, 0.0)

    x = torch.linspace(-95, -88, 8)
    assert parity.check(lambda x: (x, x.exp()), lambda x: (x, flushed(x)), x).status != "failed"
    assert parity.check(lambda x: (x, x.exp()), lambda x: (x, 0 * x.exp()), x + 10).status == "failed"


def test_a_refused_input_is_listed_and_the_rest_is_judged(run):
    def candidate(x):
        assert x.is_contiguous(), "needs contiguous rows"
        assert x.abs().max() < 50, "out of range"
        return x * 3

    result = run(lambda: lambda x: x * 3, lambda: candidate, examples=20)
    why = " ".join(result.not_checked.values())
    assert (result.status, "needs contiguous rows" in why, "out of range" in why) == ("passed", True, True)
    assert ("large values" in result.variations, "transposed gradients" in result.variations) == (False, True)


def test_a_failure_on_large_values_says_that_it_needed_them(run):
    sides = lambda: partial(torch.softmax, dim=-1), lambda: lambda x: x.exp() / x.exp().sum(-1, keepdim=True)
    result = run(*sides, examples=20)
    assert (result.status, "with input values in the hundreds" in str(result)) == ("failed", True)
    assert run(*sides, parity.normal("rows hidden", std=2), examples=20).passed


@pytest.mark.parametrize(
    ("function", "masked"),
    [
        (lambda x: x.float().T.log_softmax(0), True),
        (lambda x: (x * 2).softmax(-1), False),
        (lambda x: x * x.softmax(-1), False),
    ],
)
def test_minus_infinity_is_drawn_only_for_the_scores_of_a_softmax(run, function, masked):
    seen = []
    result = run(lambda: function, lambda: lambda x: seen.append(x.detach()) or function(x), examples=20)
    assert (result.status, any(x.isinf().any() for x in seen)) == ("passed", masked)
    assert any(x[:, : x.shape[1] // 2].isinf().all(1).any() for x in seen) == masked
    assert all(x.isfinite().any(1).all() for x in seen)


def test_hard_values_are_judged_only_where_the_reference_is_finite(run):
    sides = lambda: lambda x: x / x.norm(dim=-1, keepdim=True), lambda: partial(F.normalize, dim=-1)
    result = run(*sides, examples=20)
    assert (result.status, "zero rows" in result.variations) == ("passed", True)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_huge_row_or_channel_does_not_hide_the_loss_of_another(dim, dtype):
    scales, lost = (torch.tensor(v)[:, None].movedim(0, dim) for v in ([1e7, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0.8]))
    x = randn(6, 6) * scales * 1e-4
    result = parity.check(lambda x: x * 3, lambda x: x * 3 * lost.to(x), x, dtype=dtype, checks=["forward"])
    assert (result.status, f"{('row', 'channel')[dim]} 5" in str(result)) == ("failed", True)
    parity.assert_parity(lambda x: x * 3, lambda x: x + x + x, x, dtype=dtype)


def test_an_output_that_could_be_zeros_is_inconclusive_whatever_the_others_show():
    def reference(x):
        return {"seen": x * 2, "dead": (-x.abs()).relu(), "constant": torch.zeros(())}

    result = parity.check(reference, reference, randn(4, 4))
    assert (result.status, "Nothing was shown of output.dead:" in result.reason) == ("inconclusive", True)
    assert parity.check(reference, reference, randn(4, 4), ignore=["output.dead"]).passed


def chaotic(x):
    for _ in range(60):
        x = (3 * x).sin()
    return x


def test_where_the_truth_is_no_guide_only_the_references_own_result_passes():
    def check(candidate):
        return parity.check(
            lambda x: (x * 2, chaotic(x)), lambda x: (x * 2, candidate(x)), randn(64), checks=["forward"]
        )

    assert (check(chaotic).status, check(chaotic).detection_floor < 1e-4) == ("passed", True)
    assert [check(other).status for other in (torch.zeros_like, lambda x: chaotic(x).flip(0))] == ["inconclusive"] * 2


def test_a_gradient_that_cannot_be_seen_is_listed_and_marks_the_pass_as_weak():
    def sides(inner):
        return lambda x, y: x * 2 + 1e-30 * inner(y)

    result = parity.check(sides(chaotic), sides(lambda y: 0 * y), (randn(64), randn(64, seed=1)))
    assert (result.status, result.unseen, result.is_blind) == ("passed", ["grad(input[1])"], True)
    assert "could have been all zeros: grad(input[1])" in str(result)


def test_a_pass_with_a_floor_above_the_maximum_is_inconclusive(pytester, project):
    results = [parity.check(torch.sin, torch.sin, randn(9), dtype="bf16", max_floor=most) for most in (0.005, 0.1)]
    assert [result.status for result in results] == ["inconclusive", "passed"]
    assert "the most that was asked for is 0.5%" in results[0].reason
    with pytest.raises(parity.InvalidArgument, match=r"For 5%, write 0\.05"):
        parity.check(torch.sin, torch.sin, randn(9), max_floor=5)
    pytester.makepyfile(
        "import parity, torch\n"
        "case = parity.Case('sin', lambda: torch.sin, lambda: torch.sin, parity.normal('9'))\n"
        "suite = parity.Suite([case], dtypes=['fp32', 'bf16'], max_examples=2)"
    )
    results = project("--parity-max-floor=0.5%").results.values()
    assert {r["dtype"]: r["status"] for r in results} == {"float32": "passed", "bfloat16": "inconclusive"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(8, 8), nn.ReLU())]),
        lambda: lambda x: (x * 300).sin(),
        lambda: lambda x: (x * 9).softmax(-1),
    ],
)
def test_an_output_that_is_off_by_twice_the_floor_does_not_pass(model, dtype):
    model, options = model(), {"args": randn(4, 8), "dtype": dtype, "checks": ["forward"]}
    floor = parity.assert_parity(model, model, **options).detection_floor
    assert not parity.check(model, lambda x: model(x) * (1 + 2 * floor), **options).passed


AT_KINKS = torch.cat([randn(26), torch.tensor([-1.0, 0.0, 1.0, 0.0, 3.0, 6.0])]).view(4, 8)
AT_KINKS[0, :3] = 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (F.hardtanh, lambda x: x.clamp(-1, 1)),
        (lambda x: x.clamp(-1, 1), F.hardtanh),
        (lambda x: x.clamp(-1, 1), lambda x: x.clamp(min=-1).minimum(torch.ones_like(x))),
        (nn.ReLU6(inplace=True), lambda x: x.clamp_(0, 6)),
        (torch.abs, lambda x: x.where(x >= 0, -x)),
        (lambda x: x.relu() + (x - 1).relu(), lambda x: x.relu() + (x - 1).clamp(min=0)),
        (lambda x: x * (x > 0), lambda x: x.clamp(min=0)),
        (lambda x: x.amax(-1), lambda x: x.max(-1).values),
        (lambda x: x.max(-1).values, lambda x: x.amax(-1)),
        (torch.max, lambda x: x.flatten().flip(0).max(0).values),
        (lambda x: F.max_pool2d(x[None], 2), lambda x: x.view(1, 2, 2, 4, 2).amax((2, 4))),
    ],
)
def test_either_gradient_at_a_kink_or_a_tie_passes_and_hides_nothing(reference, candidate, dtype):
    parity.assert_parity(reference, candidate, AT_KINKS, dtype=dtype)
    steeper = lambda x: (y := candidate(x)) + (y - y.detach()) / 10  # noqa: E731
    assert parity.check(reference, steeper, AT_KINKS, dtype=dtype).status == "failed"


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (torch.relu, effects.steep_at_zero),
        (torch.relu, lambda x: x.relu() + (x - x.detach()) * (x == -1)),
        (lambda x: x.amax(-1), effects.to_every_maximum),
    ],
)
def test_a_gradient_that_is_not_valid_at_a_kink_fails(reference, candidate):
    assert parity.check(reference, candidate, AT_KINKS).status == "failed"


@pytest.mark.parametrize("top", [6.0, 5.75])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_hard_swish_that_is_written_out_may_round_onto_its_kink_but_not_move_it(top, dtype):
    def written_out(x):
        gate = F.relu6(x + 3)
        return x * gate.where(gate < top, gate.detach()) / 6

    x = torch.tensor([-4.0, -1.0, 0.5, 2.875, 3 - 2 * torch.finfo(dtype).eps, 5.0], dtype=dtype)
    assert parity.check(F.hardswish, written_out, x).status == ("passed" if top == 6 else "failed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gate", [lambda x: F.relu6(x + 3) / 6, lambda x: (x / 6 + 0.5).clamp(0, 1)])
def test_every_number_beside_the_kinks_of_a_hard_swish_may_take_the_side_that_its_formula_gives(gate, dtype):
    beside = 3 + torch.arange(-4, 5, dtype=dtype) * 2 * torch.finfo(dtype).eps
    result = parity.assert_parity(F.hardswish, lambda x: x * gate(x), torch.cat([-beside, beside]))
    assert result.detection_floor < 0.05


def test_a_nan_that_only_the_twin_has_is_no_fault():
    def direct(x, factor=1):
        return factor * torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")

    parity.assert_parity(lambda x: torch.cdist(x, x), direct, randn(30, 8))
    assert parity.check(lambda x: torch.cdist(x, x), partial(direct, factor=1.01), randn(30, 8)).status == "failed"


def test_an_input_with_no_derivative_gets_no_gradient_and_the_others_do():
    args = randn(4, 8), randn(8).abs()
    result = parity.assert_parity(effects.weighted_loss, partial(effects.weighted_loss, by_hand=True), args)
    assert [tensor.tensor for tensor in result.tensors] == ["output", "grad(input[0])"]
    assert "torch cannot differentiate the reference by input[1]" in " ".join(result.notes)


def test_a_bug_in_following_the_reference_is_an_error(monkeypatch):
    monkeypatch.setattr(twins.TwinStore, "store", lambda *_: [][0])
    result = parity.check(torch.sin, torch.sin, randn(4))
    assert (result.status, "This is a bug in parity" in result.reason) == ("error", True)


def test_running_out_of_memory_in_float64_is_an_error():
    @torch.library.custom_op("parity_tests::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(2**50) if x.dtype == torch.float64 else x * 2

    result = parity.check(lambda x: hungry(x), lambda x: x * 2, randn(4), checks=["forward"])
    assert (result.status, "There is no memory" in result.reason) == ("error", True)


def test_tf32_is_not_named_where_it_cannot_be_the_cause():
    result = parity.check(torch.expm1, lambda x: x.exp() - 1, randn(64) * 1e-4, checks=["forward"])
    assert (
        "lower_precision" in [f.kind for f in result.failure.findings],
        "TF32" in str(result.failure.findings).upper(),
    ) == (
        True,
        False,
    )


@pytest.mark.parametrize(("size", "advice"), [(1e-2, "tolerance=parity.Tolerance("), (1e-4, "noise=parity.Noise(")])
def test_the_advice_for_a_less_exact_formula_fits_the_size_of_its_error(size, advice):
    assert advice in str(parity.check(torch.expm1, lambda x: x.exp() - 1, randn(64) * size, checks=["forward"]))


def test_infinity_in_a_bundle_is_damage(run):
    bundle = Path(run(lambda: torch.sin, lambda: torch.cos).failure.replay)
    index = json.loads((bundle / "replay.json").read_text())
    (bundle / "replay.json").write_text(json.dumps(index | {"example": {"rows": float("inf")}}))
    with pytest.raises(parity.ReplayError, match="is damaged"):
        parity.load_replay(bundle)


@pytest.mark.parametrize(("width", "is_enlarged"), [(8, True), (2**16, False)])
def test_a_failure_is_diagnosed_on_a_larger_example_only_where_its_inputs_are_small(run, width, is_enlarged):
    rows = []
    sides = lambda: torch.sin, lambda: lambda x: rows.append(len(x)) or 2 * x.sin()
    result = run(*sides, parity.normal(f"rows {width}"), dims={"rows": (1, 9)}, examples=1, replay={"rows": 1})
    assert (result.status, max(rows) > 1) == ("failed", is_enlarged)
