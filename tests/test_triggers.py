"""Faults that show only on some values, masks, weights or steps, which the user does not have to know."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from parity.trace.stepping import schedules

FORWARD = {"checks": ["forward"]}
SIZES = {"batch": (1, 3), "seq": (1, 12)}
IDS, MASK = parity.token_ids("batch seq", 50), parity.padding_mask("batch seq")


def finding(result, kind):
    return next(finding.text for finding in result.failure.findings if finding.kind == kind)


class BehindANorm(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.embed, self.norm, self.up = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 16)
        self.act = act

    def forward(self, ids):
        return self.act(self.up(self.norm(self.embed(ids))))


def pair(ours, theirs):
    port = BehindANorm(theirs)
    port.load_state_dict((model := BehindANorm(ours)).state_dict())
    return model, port


HIDDEN = {
    "a lost clamp": (lambda x: x.clamp(max=7), lambda x: x.clamp(max=8)),
    "a clamp in the thousands": (lambda x: x.clamp(min=-2000), lambda x: x * 1),
    "a threshold": (lambda x: torch.where(x > 20, x, x / 2), lambda x: x / 2),
    "a clamp that only the port has": (F.relu, lambda x: x.clamp(0, 50)),
    "an unstable softmax": (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_behind_token_ids_and_a_norm_is_reached(run, name):
    ours, theirs = HIDDEN[name]
    model, port = pair(ours, theirs)
    before = copy.deepcopy(model.state_dict())
    given = parity.check(model, port, IDS, dims=SIZES, max_examples=6, **FORWARD)
    built = run(lambda: BehindANorm(ours), lambda: BehindANorm(theirs), IDS, dims=SIZES, examples=6)
    for result in (given, built):
        assert result.status == "failed"
        assert ".weight times" in finding(result, "needs_values")
        assert "vary=" not in result.describe()
    for side in (model, port):
        torch.testing.assert_close(side.state_dict(), before, rtol=0, atol=0)
    assert parity.check(*pair(ours, ours), IDS, dims=SIZES, max_examples=6).passed


def test_a_bundle_repeats_a_failure_that_needed_scaled_weights(run):
    sides = [lambda act=act: BehindANorm(act) for act in HIDDEN["a lost clamp"]]
    first = run(*sides, IDS, dims=SIZES, examples=6)
    again = run(*sides, IDS, dims=SIZES, replay=Path(first.failure.replay))
    assert again.status == "failed"
    assert again.failure.comparisons[0].detail == first.failure.comparisons[0].detail


def test_bounded_inputs_keep_the_model_inside_the_declared_domain():
    model, port = (nn.Sequential(nn.Linear(8, 8), act) for act in (nn.ReLU(), nn.ReLU6()))
    port.load_state_dict(model.state_dict())
    result = parity.check(port, model, parity.uniform("4 8"), max_examples=6)
    assert result.passed
    assert result.unreached == ["the upper clamp in 1 never acted"]
    assert result.branches == {"reached": 3, "all": 4}
    assert parity.check(port, model, parity.normal("4 8"), max_examples=6).status == "failed"


def test_a_pass_on_given_tensors_says_what_they_never_reached():
    result = parity.check(nn.ReLU(), torch.clone, torch.rand(4, 8))
    assert result.passed
    assert "Never reached: the reference returned its input, the relu never acted" in str(result)
    assert "parity.normal" in result.notes[0]
    assert "50%" in result._repr_html_()
    assert not parity.check(nn.ReLU(), torch.relu, torch.randn(4, 8)).notes


def test_a_window_that_is_longer_than_every_sequence_is_named():
    def windowed(x):
        steps = torch.arange(len(x))
        return ((steps[:, None] - steps).abs() < 64).float() @ x

    result = parity.check(windowed, windowed, parity.normal("seq 4"), dims={"seq": (1, 9)}, max_examples=3)
    assert any("comparison at test_triggers.py" in text and "never false" in text for text in result.unreached)


def test_the_largest_sizes_are_tried_and_a_failure_there_is_shrunk():
    def port(x):
        return x * (2 if x.numel() < 9900 else 3)

    dims = {"rows": (1, 100), "columns": (1, 100)}
    result = parity.check(lambda x: x * 2, port, parity.normal("rows columns"), dims=dims, max_examples=10, **FORWARD)
    assert result.status == "failed"
    assert result.failure.example["rows"] * result.failure.example["columns"] == 9900


def pooled(x, mask):
    return x.masked_fill(mask[..., None] == 0, 0).sum(1)


def by_count(x, mask):
    return torch.stack([row[:count].sum(0) for row, count in zip(x, mask.sum(1), strict=True)])


def by_ends(x, mask):
    spans = [(int(row.nonzero().min()), int(row.nonzero().max()) + 1) for row in mask]
    return torch.stack([row[start:end].sum(0) for row, (start, end) in zip(x, spans, strict=True)])


def masked(reference, port, mask=MASK, **options):
    return parity.check(reference, port, (parity.normal("batch seq 4"), mask), dims=SIZES, **options)


def test_padding_comes_on_both_sides_and_as_holes_unless_the_user_says_otherwise():
    assert masked(pooled, by_count).status == "failed"
    assert "padding between the tokens" in finding(masked(pooled, by_ends), "needs_masks")
    assert masked(pooled, by_count, parity.padding_mask("batch seq", side="right")).passed
    result = masked(pooled, by_ends, parity.padding_mask("batch seq", holes=False))
    assert result.passed
    assert "left padding" in result.variations


def test_a_reference_that_only_counts_tokens_gets_no_other_padding():
    result = masked(by_count, pooled)
    assert result.passed
    assert "the padding was never on the left" in result.unreached


def test_padding_is_poisoned_only_as_far_as_the_reference_ignores_it():
    def by_product(x, mask):
        return (x * mask[..., None]).sum(1)

    def leaking(x, mask):
        return (x * (mask[..., None] + 1e-8)).sum(1)

    assert "NaN in input[0]" in finding(masked(pooled, by_product), "needs_masks")
    assert "poisoned padding" in masked(by_product, pooled).variations
    assert masked(by_product, leaking, **FORWARD).status == "failed"


def test_the_unused_slots_of_a_paged_cache_are_poisoned():
    def inputs():
        return parity.normal("6 2 4"), torch.tensor([4, 1])

    def gathered(cache, pages):
        return cache[pages].sum(0)

    def weighted(cache, pages):
        return torch.einsum("p,phd->hd", F.one_hot(pages, len(cache)).sum(0).float(), cache)

    assert parity.check(gathered, weighted, inputs(), max_examples=4).status == "failed"
    assert "poisoned padding" in parity.check(gathered, gathered, inputs(), max_examples=4).variations


@pytest.mark.parametrize("how", ["narrowed", "permuted"])
def test_inputs_are_strided_along_their_inner_axes(how):
    def port(x):
        is_narrowed = x.stride(1) == x.shape[2] * x.stride(2) and x.stride(0) > x.shape[1] * x.stride(1)
        is_hit = is_narrowed if how == "narrowed" else x.stride(-1) == 1 and 0 < x.stride(1) < x.stride(2)
        return x * (3 if is_hit else 2)

    result = parity.check(lambda x: x * 2, port, parity.normal("2 3 4" if how == "narrowed" else "2 3 4 5"))
    assert "inner axes" in finding(result, "needs_strides")


def test_the_chunks_of_a_decode_are_drawn_and_meet_the_edges_of_blocks():
    drawn = [schedules(70, seed) for seed in range(40)]
    assert all(sum(sizes) == 70 and min(sizes) > 0 < len(sizes) - 1 for one in drawn for sizes in one.values())
    assert len({tuple(one["in uneven chunks"]) for one in drawn}) == 40
    assert {63, 64, 65} <= {one["in chunks around the edges of blocks"][0] for one in drawn}


class Gated(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault, self.fc, self.norm = fault, nn.Linear(8, 8), nn.LayerNorm(8)
        self.statistics, self.gate = nn.BatchNorm1d(8, eps=1e-12), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        y = F.layer_norm(self.fc(x), (8,), None if self.fault == "gain" else self.norm.weight, self.norm.bias)
        y = y if self.fault == "statistics" else self.statistics(y)
        return y + self.gate * (x.cos() if self.fault == "gate" else x.sin())


@pytest.mark.parametrize("inputs", [parity.normal("4 8"), torch.randn(4, 8)], ids=["drawn", "given"])
@pytest.mark.parametrize("fault", ["", "gain", "statistics", "gate"])
def test_fresh_weights_do_not_hide_their_omission(fault, inputs):
    model, port = Gated(), Gated(fault)
    port.load_state_dict(before := copy.deepcopy(model.state_dict()))
    result = parity.check(model, port, inputs, **FORWARD)
    assert result.passed if not fault else "filled with one number" in finding(result, "needs_weights")
    for side in (model, port):
        torch.testing.assert_close(side.state_dict(), before, rtol=0, atol=0)


def test_a_port_that_copied_its_weights_is_not_failed_for_ignoring_a_change():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8, bias=False))
    gain, matrix = model[0].weight.detach().clone(), model[1].weight.detach().numpy().copy()

    def own_gain(x):
        return model[1](F.layer_norm(x, (8,), gain, model[0].bias))

    def own_matrix(x):
        return model[0](x) @ torch.from_numpy(matrix).T

    for port in (own_gain, own_matrix):
        result = parity.check(model, port, parity.normal("4 8"), **FORWARD)
        assert result.passed
        assert "No other weights were tried" in result.describe()


def test_a_gain_without_a_counterpart_is_named_in_the_pass():
    result = parity.check(nn.LayerNorm(8), lambda x: F.layer_norm(x, (8,)), parity.normal("4 8"), **FORWARD)
    assert "weight, bias never held more than one number" in result.notes[0]


def test_gains_that_pair_only_by_value_may_pair_crosswise():
    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first = nn.RMSNorm(8), nn.RMSNorm(8)

        def forward(self, x):
            return self.last(self.first(x).tanh())

    model = nn.Sequential(nn.RMSNorm(8), nn.Tanh(), nn.RMSNorm(8))
    assert "other gains and biases" in parity.check(model, Port(), torch.randn(4, 8), **FORWARD).variations


class Timed(nn.Linear):
    rounds = False

    def forward(self, x, time):
        angles = (time.to(x.dtype) if self.rounds else time).float()[:, None] * 0.5 ** torch.arange(8)
        return super().forward(x + angles.sin().to(x.dtype))


@pytest.mark.parametrize(
    "time", [parity.uniform("3", 0, 1000), torch.tensor([981.0, 433.0, 777.0])], ids=["drawn", "given"]
)
def test_a_timestep_keeps_its_precision(time):
    model, x = Timed(8, 8), torch.randn(3, 8)
    port, options = copy.deepcopy(model), {"args": (x, time), "dtype": torch.bfloat16}
    sound = parity.check(model, port, **options)
    assert sound.passed
    assert "Kept in full precision" in sound.describe()
    port.rounds = True
    assert "input[1] in full precision" in finding(parity.check(model, port, **options), "input_dtype")
    assert parity.check(model, port, keep_dtype=[], **options).passed


def test_inputs_that_a_reference_merely_widens_are_rounded_unless_they_are_named():
    seen = set()

    def attention(q, k):
        seen.add((q.dtype, k.dtype))
        return (q.float() @ k.float().T).softmax(-1).to(q.dtype)

    inputs = 4 * torch.randn(2, 6, 16)
    for options, dtype in (({}, torch.bfloat16), ({"keep_dtype": ["input[1]"]}, torch.float32)):
        reference = lambda q, k: (q.float() @ k.float().T).softmax(-1).to(q.dtype)  # noqa: E731
        seen.clear()
        parity.check(reference, attention, tuple(inputs), dtype=torch.bfloat16, max_floor=1, **FORWARD, **options)
        assert seen == {(torch.bfloat16, dtype)}


def test_a_port_that_refuses_the_wide_timestep_passes_only_in_part():
    model = Timed(8, 8)

    def port(x, time):
        assert time.dtype == x.dtype
        return model(x, time)

    result = parity.check(model, port, (torch.randn(2, 8), torch.tensor([981.0, 433.0])), dtype=torch.bfloat16)
    assert result.is_partial
    assert "input[1] in full precision" in result.not_checked


@pytest.mark.parametrize("keeps_zeros", [False, True])
def test_training_has_a_step_in_which_a_weight_gets_no_gradient(keeps_zeros):
    def step(model, optimizer, x, set_to_none=True):
        optimizer.zero_grad(set_to_none)
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    def filling(model, optimizer, x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        for weight in model.parameters() if keeps_zeros else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        optimizer.step()
        return loss

    def checked(model, candidate):
        steps = {"reference": step, "candidate": candidate}
        training = parity.Training(lambda model: torch.optim.AdamW(model.parameters()), steps)
        return parity.check(model, copy.deepcopy(model), torch.randn(5, 8), training=training)

    def in_place(*args):
        return step(*args, set_to_none=not keeps_zeros)

    (routed := nn.Sequential()).add_module("experts", nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)))
    for result in (checked(nn.Linear(8, 4), filling), checked(routed, in_place)):
        assert "was given no gradient" in finding(result, "training_idle") if keeps_zeros else result.passed
    assert checked(nn.Linear(8, 4), in_place).passed


@pytest.mark.parametrize(
    ("port", "status"),
    [
        (lambda x: x + torch.randn_like(x), "passed"),
        (lambda x: x + math.sqrt(2) * torch.randn_like(x), "failed"),
        (lambda x: x + torch.randn(x.shape[::-1]).T, "inconclusive"),
        (lambda x: x + torch.rand(x.shape), "inconclusive"),
    ],
)
def test_a_mismatch_on_the_same_random_numbers_is_a_failure(port, status):
    assert parity.check(lambda x: x + torch.randn(x.shape), port, torch.randn(4, 8)).status == status
