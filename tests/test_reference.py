"""What the reference must get right for a fair verdict: its drawn buffers, its thresholds and its near-ties."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from parity.common.paths import Inputs
from parity.reference.products import wide_product
from parity.trace.stepping import schedules_of
from parity_tp import TensorParallel


class Corrected(nn.Module):
    def __init__(self, hidden, fill=0.0, forgets=False):
        super().__init__()
        self.fc, self.fill, self.forgets = nn.Linear(hidden, 6), fill, forgets
        self.register_buffer("correction", torch.full((6,), fill))

    def forward(self, x):
        correction = self.fill if self.forgets else self.correction
        return self.fc(x) * correction**0.5 if self.fill else self.fc(x) + correction


@pytest.mark.parametrize("fill", [0.0, 1.0])
@pytest.mark.parametrize(("forgets", "status"), [(False, "passed"), (True, "failed")])
def test_a_stored_buffer_that_holds_a_constant_is_drawn(run, fill, forgets, status):
    result = run(lambda hidden: Corrected(hidden, fill), lambda hidden: Corrected(hidden, fill, forgets))
    assert result.status == status


def test_redraw_false_keeps_such_a_buffer(run):
    assert run(Corrected, lambda hidden: Corrected(hidden, forgets=True), redraw=False).passed


def test_a_stored_table_that_is_constant_by_chance_is_kept(run):
    class Rotated(nn.Module):
        def __init__(self, rows, hidden, stored=True):
            super().__init__()
            self.fc = nn.Linear(hidden, hidden)
            self.register_buffer("cos", torch.outer(torch.arange(rows), torch.arange(hidden) / 7).cos(), stored)

        def forward(self, x):
            return self.fc(x) * self.cos

    def computed(rows, hidden):
        table = Rotated(rows, hidden, stored=False)
        table.table, table.forward = table._buffers.pop("cos"), lambda x: table.fc(x) * table.table
        return table

    assert run(Rotated, computed, pinned=[{"rows": 1, "hidden": 4}, {"rows": 3, "hidden": 4}]).passed


class Gate(nn.Module):
    def __init__(self, style="threshold", scale=1.0, wide=False):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 16), nn.Linear(32, 16 * 8)
        self.style, self.scale, self.wide = style, scale, wide

    def forward(self, x):
        weights = [tensor.float() if self.wide else tensor for tensor in (x, self.router.weight, self.router.bias)]
        logits = nn.functional.linear(*weights)
        values, indices = logits.topk(2)
        dropped = {
            "threshold": lambda: logits < values[:, -1:],
            "kept": lambda: ~(values.amin(-1, keepdim=True) <= logits),
            "scatter": lambda: torch.ones_like(logits, dtype=torch.bool).scatter(1, indices, False),
            "one too few": lambda: logits <= values[:, -1:],
        }[self.style]()
        gates = logits.masked_fill(dropped, -torch.inf).softmax(-1).to(x.dtype)
        return self.scale * (gates[..., None] * self.experts(x).view(-1, 16, 8)).sum(1)


def gated(run, reference="threshold", **options):
    inputs = parity.normal("300 32", std=1)
    return run(lambda: Gate(reference), lambda: Gate(**options), inputs, dims={}, dtype=torch.bfloat16, examples=2)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("style", ["threshold", "kept", "scatter"])
def test_a_top_k_by_threshold_passes_with_a_tight_budget(run, style, wide):
    result = gated(run, style=style, wide=wide)
    assert result.passed
    assert result.detection_floor < 0.1


@pytest.mark.parametrize("reference", ["threshold", "kept"])
@pytest.mark.parametrize("fault", [{"scale": 1.15}, {"scale": 1.15, "wide": True}, {"style": "one too few"}])
def test_a_top_k_by_threshold_hides_no_fault(run, reference, fault):
    assert gated(run, reference, **fault).status == "failed"


def test_sorting_integers_that_came_from_a_comparison():
    def ranked(x):
        return x.gather(1, (x[..., None] < x[..., None, :]).sum(-1).argsort(-1))

    assert parity.check(ranked, lambda x: ranked(x) * 1.1, args=(torch.randn(3, 5),)).status == "failed"


def test_a_misspelled_layout_is_named_when_a_weight_does_not_fit(run):
    result = run(
        lambda hidden: nn.Linear(hidden, 8, bias=False),
        lambda hidden: nn.Linear(hidden, 4, bias=False),
        layout={"wieght": parity.Sharded(0), "output": parity.Sharded(-1)},
        backend=TensorParallel(2),
        examples=1,
    )
    assert result.status == "error"
    assert "layout= names 'wieght', which matches no tensor. Did you mean 'weight'?" in result.reason
    assert "'output'" not in result.reason


class Tied(nn.Module):
    """The scores of its first two experts are `gap` apart, and a cached step has them the other way round."""

    def __init__(self, gap, scale=1.0):
        super().__init__()
        self.embedding, self.experts = nn.Embedding(16, 8), nn.Linear(8, 3 * 16)
        self.gap, self.scale = gap, scale

    def forward(self, ids, cached=False):
        x = self.embedding(ids)
        scores = x.square().sum(-1, keepdim=True) * torch.tensor([1.0, 1.0 + (self.gap if cached else -self.gap), 0.5])
        chosen = scores.topk(1).indices[..., None].expand(-1, -1, 1, 16)
        return self.experts(x).unflatten(-1, (3, 16)).gather(2, chosen)[:, :, 0] * (self.scale if cached else 1.0)


@pytest.mark.parametrize(
    ("check", "options", "status"),
    [
        ("decode", {"gap": 2e-7}, "passed"),
        ("generate", {"gap": 2e-7}, "passed"),
        ("decode", {"gap": 1e-3}, "failed"),
        ("generate", {"gap": 1e-3}, "failed"),
        ("decode", {"gap": 2e-7, "scale": 1.001}, "failed"),
    ],
)
def test_a_cached_step_may_route_otherwise_only_at_a_near_tie(run, check, options, status):
    result = run(
        lambda: Tied(**options),
        lambda: Tied(**options),
        parity.token_ids("2 7", 16),
        dims={},
        examples=2,
        checks=["forward", check],
        step=lambda module, state, ids: (module(ids, cached=True), None),
    )
    assert result.status == status


def test_left_padding_is_fed_in_the_first_chunk():
    mask = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
    found = schedules_of(Inputs((), {"input_ids": mask * 5, "attention_mask": mask}), seed=0)
    assert list(found.values()) == [[4, 1, 1, 1], [5, 1, 1], [5, 2], [4, 3]]


def negated_gradient(x):
    return 2 * x.detach() - x


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 16), ("float16", 8), ("bfloat16", 6)])
def test_simulated_rounding_keeps_a_probability_below_one(dtype, largest):
    def loss(logits, labels):
        return F.binary_cross_entropy(logits.sigmoid(), labels.to(logits))

    def fused(logits, labels):
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits))

    args = torch.randn(64, 16).index_put_((torch.tensor(0),) * 2, torch.tensor(largest * 1.0)), torch.rand(64, 16) < 0.5
    assert parity.check(loss, lambda x, labels: loss(negated_gradient(x), labels), args, dtype=dtype).status == "failed"
    right = parity.check(loss, fused, args, dtype=dtype)
    assert (right.status, right.checks, right.notes) == ("passed", ["forward", "backward"], [])


@pytest.mark.parametrize("rows", [4, 0])
def test_rounding_is_simulated_for_an_op_whose_result_is_smaller_than_its_operand(rows):
    def gated(x, y):
        return torch.cat([F.glu(x), F.glu(y)])

    args = torch.randn(rows, 8), torch.randn(2, 8)
    assert parity.check(gated, lambda x, y: gated(x, y) * 1.01, args).status == "failed"


def test_an_output_that_its_budget_hides_is_inconclusive():
    def tiny(x, offset=0):
        return x.sin(), x.sum() - x.flip(0).sum() + offset

    x = torch.randint(1, 9, (50,)) * 1001.0
    hidden = parity.check(lambda x: tiny(x, 1e-4), lambda x: tiny(x, -1e-4), (x,), checks=["forward"])
    assert (hidden.status, "Nothing was shown of output[1]" in hidden.reason) == ("inconclusive", True)
    assert parity.check(tiny, lambda x: tiny(x, -1e-4), (x,), ignore=["output[1]"]).detection_floor < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_floor_behind_a_relu_is_measured(dtype):
    first, second, x = nn.Linear(64, 128), nn.Linear(128, 64), torch.randn(32, 64)

    def mlp(x, slope=1):
        hidden = first(x)
        return second((hidden.detach() + slope * (hidden - hidden.detach())).relu())

    floor = parity.check(mlp, mlp, (x,), dtype=dtype).detection_floor
    assert parity.check(mlp, lambda x: mlp(x, 1 + 2 * floor), (x,), dtype=dtype).status == "failed"


def test_a_log_softmax_errs_by_the_size_of_its_scores_even_where_it_is_zero(run):
    def divergence(a, b):
        return F.kl_div(a.log_softmax(-1), b.log_softmax(-1), reduction="batchmean", log_target=True)

    def expanded(a, b):
        return ((b.softmax(-1) * (b - a)).sum(-1) - b.logsumexp(-1) + a.logsumexp(-1)).mean()

    inputs = (parity.normal("rows hidden"),) * 2
    assert run(lambda: divergence, lambda: expanded, inputs, pinned=[{"rows": 9, "hidden": 1}] * 5).passed
    assert parity.check(divergence, lambda a, b: expanded(a, b) + 1e-4, [*torch.randn(2, 9, 1)]).status == "failed"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_cross_entropy_of_confident_predictions_may_be_written_with_logsumexp(dtype):
    def expanded(logits, labels, scale=1):
        wide = logits.float()
        return (scale * wide.logsumexp(-1) - wide[range(8), labels]).mean()

    def plain(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    labels = torch.randint(50, (8,))
    args = torch.randn(8, 50) + 40 + 12 * F.one_hot(labels, 50), labels
    assert parity.check(plain, expanded, args, dtype=dtype).passed
    assert parity.check(plain, lambda *args: expanded(*args, 1.0001), args, dtype=dtype).status == "failed"


def test_a_sort_of_expert_ids_is_not_taken_for_the_next_routers_choice():
    def routed(first, second, table, nudge=0.0):
        early = first.topk(2).indices.flatten().sort().values
        return table[early].sum(0) + table[(second + nudge * F.one_hot(torch.tensor(2), 4)).topk(2).indices[0]].sum(0)

    args = torch.tensor([[0.0, 1, 2, 3]]), torch.tensor([[2, 1 + 2**-23, 1, 0]]), torch.randn(4, 5)
    assert parity.check(routed, lambda *args: routed(*args, 2**-22), args, checks=["forward"]).passed


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("on_the_left", [False, True])
def test_a_product_that_is_widened_in_pieces_is_that_of_float64(transposed, on_the_left):
    weight, x = torch.randn(700, 700).bfloat16(), torch.randn(3, 700).bfloat16()
    weight = weight.T if transposed else weight
    left, right = (weight, x.T) if on_the_left else (x, weight)
    torch.testing.assert_close(wide_product(left, right), left.double() @ right.double(), rtol=0, atol=1e-11)


def test_counting_ids_as_floats_does_not_widen_the_budget():
    def load(scores, factor=1.0):
        counts = torch.histc(scores.topk(2).indices.float(), bins=8, min=0, max=8)
        return factor * counts * scores.softmax(-1).mean(0)

    scores = torch.randn(16, 8)
    assert parity.assert_parity(load, load, scores).detection_floor < 1e-4
    assert parity.check(load, lambda scores: load(scores, 1.001), scores).status == "failed"


@pytest.mark.parametrize(("scale", "status"), [(0.25, "passed"), (0.26, "failed")])
def test_fused_attention_may_take_its_row_means_from_its_rounded_output(scale, status):
    """With keys and values that have a common part, that costs the gradient of q over 10% in bfloat16."""
    stream = torch.Generator().manual_seed(0)
    q, k, v = (
        (spread * torch.randn(1, 2, 96, 16, generator=stream) + common * torch.randn(16, generator=stream)).bfloat16()
        for spread, common in ((0.5, 0), (0.3, 1), (0.3, 1))
    )
    result = parity.check(
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
        lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale),
        (q, k, v),
    )
    assert result.status == status, result


@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
def test_a_norm_may_add_up_its_mean_one_by_one(kind):
    norm = {
        "batch": lambda x: torch.nn.functional.batch_norm(x, None, None, training=True),
        "group": lambda x: torch.nn.functional.group_norm(x, 8),
        "layer": lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
    }[kind]

    def in_order(x, count=4096):
        centred = x - torch.from_numpy(x.numpy().cumsum(-1)[..., -1:]) / count
        return (centred * (centred.square().mean(-1, True) + 1e-5).rsqrt())[..., :1024].mean(-1)

    def check(candidate):
        x = 1 + 0.02 * torch.randn(1, 8, 4096)
        return parity.check(lambda x: norm(x)[..., :1024].mean(-1), candidate, x, checks=["forward"], vary=[]).status

    assert (check(in_order), check(lambda x: in_order(x, 4097))) == ("passed", "failed")
