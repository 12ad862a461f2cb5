"""The two sides may choose with different ops, and lay out their tokens differently."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import parity
from parity_moe import MoE, record_routes

EXPERTS, WIDTH = 6, 8
TOKENS = parity.normal("batch seq width")
PADDED = {"x": TOKENS, "attention_mask": parity.padding_mask("batch seq")}
DIMS = {"batch": (1, 3), "seq": (1, 7), "width": WIDTH}


def top_k(scores):
    return scores.topk(2, sorted=False).indices


def one_by_one(scores):
    first = scores.argmax(-1, keepdim=True)
    scores = scores - scores.max(-1, keepdim=True).values
    return torch.cat([first, scores.scatter(-1, first, -torch.inf).max(-1, keepdim=True).indices], -1)


def ascending(scores):
    return scores.argsort(-1)[..., -2:]


def descending(scores):
    return scores.argsort(-1, descending=True)[..., :2]


def negated(scores):
    return (-scores).argsort(-1)[..., :2]


def fused(scores):
    """Chooses where no probe can see it, and gives the experts in no useful order."""
    return torch.from_numpy(scores.detach().float().numpy().argsort(-1)[..., -2:].copy()).sort(-1).values


def skips_the_second(scores):
    return scores.topk(3).indices[..., ::2]


class Layer(nn.Module):
    """With `twins` the experts are all the same, so that only the routes can show a wrong choice."""

    def __init__(self, choose, twins, candidate):
        super().__init__()
        self.scorer, self.experts = nn.Linear(WIDTH, EXPERTS), nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.choose, self.twins, self.candidate = choose, twins, candidate

    def forward(self, x):
        scores = self.scorer(x)
        if self.candidate:
            scores = F.linear(x[..., :3], self.scorer.weight[:, :3]) + self.scorer.bias
            scores = scores + F.linear(x[..., 3:], self.scorer.weight[:, 3:])
        chosen = self.choose(scores)
        record_routes(chosen)
        return x.sin() if self.twins else x + self.experts[chosen].sum(-2)


class Model(nn.Module):
    def __init__(self, choose=top_k, feed=None, twins=False, candidate=False, scale=1):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(choose, twins, candidate) for _ in range(2)))
        self.feed, self.scale = feed, scale

    def forward(self, x, attention_mask=None):
        y = self.feed(self.layers, x, attention_mask) if self.feed else self.layers(x.flatten(0, 1)).view_as(x)
        return self.scale * (y if attention_mask is None else y * attention_mask[..., None])


@pytest.fixture
def routed(run):
    def routed(reference=top_k, choose=fused, feed=None, twins=False, scale=1, inputs=TOKENS, **options):
        options = {"dims": DIMS, "backend": MoE(device="cpu"), "checks": ["forward"], "examples": 6} | options
        return run(
            lambda: Model(reference, twins=twins), lambda: Model(choose, feed, twins, True, scale), inputs, **options
        )

    return routed


FLIPPING = {"dims": DIMS | {"batch": 3, "seq": 201}, "dtype": torch.bfloat16, "examples": 1}


def assert_compared(result):
    assert result.passed, result
    assert not [note for note in result.notes if "Routes were not compared" in note]
    assert {"routes[0]", "routes[1]"} == {t.tensor for t in result.tensors} - {"output"}


def wrong_routes(result):
    assert result.status == "failed", result
    return [comparison for comparison in result.failure.comparisons if comparison.problem == "route"]


@pytest.mark.parametrize("reference", [one_by_one, ascending, descending, negated])
def test_the_reference_may_choose_in_other_ways(routed, reference):
    assert_compared(routed(reference))
    assert_compared(flipping := routed(reference, **FLIPPING))
    assert flipping.details["excused_flips"] > 0
    assert all(flip["margin"] <= flip["allowed"] for flip in flipping.details["first_excused_flips"])
    wrong = wrong_routes(routed(reference, skips_the_second, twins=True))[0]
    assert float(wrong.detail.split("margin of ")[1].split()[0]) > 1e-4


@pytest.mark.parametrize(("reference", "choose"), [(one_by_one, top_k), (ascending, top_k), (top_k, ascending)])
def test_other_ways_to_choose_are_followed_and_not_blamed_without_routes(routed, reference, choose):
    assert routed(reference, choose, backend=parity.Local(), **FLIPPING).passed
    scaled = routed(reference, choose, scale=2, backend=parity.Local())
    assert "choice" not in {finding.kind for finding in scaled.failure.findings}


def unpadded(layers, x, mask):
    return torch.zeros_like(x).index_put((mask.bool(),), layers(x[mask.bool()]))


def chunked_layers(layers, x, mask):
    rows = x.flatten(0, 1)
    for layer in layers:
        rows = torch.cat([layer(chunk) for chunk in rows.split(max(2, len(rows) // 3))])
    return rows.view_as(x)


def micro_batched(layers, x, mask):
    return torch.cat([layers(sequence) for sequence in x]).view_as(x)


def chunked_along_seq(layers, x, mask):
    return torch.cat([layers(chunk) for chunk in x.chunk(3, 1)], 1)


def seq_first(layers, x, mask):
    return layers(x.transpose(0, 1)).transpose(0, 1)


def padded(layers, x, mask):
    rows = x.flatten(0, 1)
    return layers(F.pad(rows, (0, 0, 0, 8 - len(rows) % 8)))[: len(rows)].view_as(x)


def padded_along_seq(layers, x, mask):
    return layers(F.pad(x, (0, 0, 0, 3)))[:, :-3]


@pytest.mark.parametrize(
    "feed", [unpadded, chunked_layers, micro_batched, chunked_along_seq, seq_first, padded, padded_along_seq]
)
def test_the_candidate_may_lay_out_its_tokens_in_other_ways(routed, feed):
    fed = functools.partial(routed, feed=feed, inputs=PADDED if feed is unpadded else TOKENS)
    assert_compared(fed())
    assert_compared(flipping := fed(**FLIPPING))
    assert flipping.details["excused_flips"] > 0

    def slips(scores):
        chosen = fused(scores)
        chosen.view(-1, 2)[0] = skips_the_second(scores).reshape(-1, 2)[0]
        return chosen

    # Where rows are left over the pairing is a guess, which takes a wrong output to confirm.
    twins = feed not in (padded, padded_along_seq)
    assert wrong_routes(fed(choose=slips, twins=twins, dims=DIMS | {"batch": 3, "seq": 7}, examples=1))


@pytest.mark.parametrize(
    ("reference", "choose", "feed", "example"),
    [
        (one_by_one, top_k, micro_batched, {"batch": 3, "seq": 3, "seed": 186}),
        (negated, fused, padded, {"batch": 1, "seq": 1, "seed": 2421}),
        (one_by_one, fused, chunked_along_seq, {"batch": 2, "seq": 1, "seed": 2751}),
        (one_by_one, fused, None, {"batch": 3, "seq": 1, "seed": 3781}),
        (one_by_one, one_by_one, micro_batched, {"batch": 2, "seq": 8, "seed": 4343}),
        (descending, top_k, chunked_along_seq, {"batch": 2, "seq": 2, "seed": 239}),
        (ascending, fused, padded_along_seq, {"batch": 2, "seq": 1, "seed": 2063}),
        (ascending, top_k, padded_along_seq, {"batch": 3, "seq": 3, "seed": 2066}),
    ],
)
def test_a_flip_is_followed_where_few_or_equal_tokens_fit_other_pairings_too(routed, reference, choose, feed, example):
    result = routed(reference, choose, feed, dtype=torch.bfloat16, pinned=[example], examples=0)
    assert_compared(result)
    assert result.details["excused_flips"] > 0


def test_ranks_may_split_the_sequence_and_pad_their_shares(routed):
    def shared(layers, x, mask):
        share = -(-x.shape[1] // 2)
        own = layers(F.pad(x, (0, 0, 0, 2 * share - x.shape[1])).split(share, 1)[dist.get_rank()])
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(2)], own)
        return torch.cat(parts, 1)[:, : x.shape[1]]

    ranks = functools.partial(routed, feed=shared, backend=MoE(2, device="cpu"))
    assert_compared(ranks(dims=DIMS | {"seq": (2, 7)}))
    assert_compared(ranks(**FLIPPING))
    assert ranks(dims=DIMS | {"seq": 1}).passed
    assert wrong_routes(ranks(choose=skips_the_second, twins=True, dims=DIMS | {"seq": 6}))


def backwards(layers, x, mask):
    return layers(x.flip(1)).flip(1)


def padded_in_front(layers, x, mask):
    return layers(F.pad(x, (0, 0, 2, 0)))[:, 2:]


@pytest.mark.parametrize("options", [{"feed": backwards}, {"feed": padded_in_front}, {"reference": fused}])
def test_routes_that_cannot_be_paired_are_listed_and_the_outputs_still_count(routed, options):
    result = routed(**options)
    assert result.passed, result
    assert "the routes of routes[0]" in "".join(result.not_checked)
    wrong = routed(choose=skips_the_second, **options)
    assert wrong.status == "failed", str(wrong)


def test_no_routers_means_no_routes(routed):
    result = routed(choose=skips_the_second, twins=True, backend=MoE(device="cpu", routers=[]))
    assert (result.status, result.notes) == ("passed", ["Ignored, as asked: the routes."])


class Top1Router(nn.Linear):
    def __init__(self, returns, reports, sign):
        super().__init__(WIDTH, EXPERTS)
        self.returns, self.reports, self.sign = returns, reports, sign

    def forward(self, x):
        chosen = (self.sign * super().forward(x)).argmax(-1)
        if self.reports == "inside":
            record_routes(chosen)
        return F.one_hot(chosen, EXPERTS) if self.returns == "mask" else chosen


class Switch(nn.Module):
    def __init__(self, returns="indices", reports=None, sign=1):
        super().__init__()
        self.router = Top1Router(returns, reports, sign)
        if returns == "renumbered":
            self.router.forward = lambda x: Top1Router.forward(self.router, x) % 2

    def forward(self, x):
        chosen = self.router(x)
        if self.router.reports == "outside":
            record_routes(chosen.flatten())
        return x.sin()


@pytest.mark.parametrize(
    "options", [{}, {"reports": "inside"}, {"reports": "outside"}, {"returns": "mask"}, {"returns": "renumbered"}]
)
def test_top_1_routes_are_recorded_once(run, options):
    switch = functools.partial(run, Switch, inputs=TOKENS, dims=DIMS, backend=MoE(device="cpu"), checks=["forward"])
    result = switch(functools.partial(Switch, **options), pinned=[{"batch": 3, "seq": 7}])
    assert (result.status, result.notes) == ("passed", [])
    assert [sum(load) for load in result.details["tokens_per_expert"]] == [21]
    assert wrong_routes(switch(functools.partial(Switch, sign=-1, **options)))


@pytest.mark.parametrize(
    ("family", "sizes", "router", "steps"),
    [
        ("phimoe", {}, "router", 2),
        ("jetmoe", {"kv_channels": 4}, "0.self_attention.experts.router.layer", 4),
        ("llama4_text", {"intermediate_size_mlp": 8, "head_dim": 4}, "router", 2),
    ],
)
def test_routers_of_transformers_that_choose_one_by_one_or_return_no_indices(run, family, sizes, router, steps):
    transformers = pytest.importorskip("transformers")

    def model():
        config = transformers.AutoConfig.for_model(
            family, vocab_size=32, hidden_size=16, intermediate_size=8, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2, use_cache=False, **sizes,
        )  # fmt: skip
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def misrouted(reference):
        next(module for name, module in reference.named_modules() if name.endswith(router)).weight.data.neg_()
        return reference

    options = {"dims": {}, "backend": MoE(device="cpu"), "checks": ["forward"], "examples": 1}
    inputs = {"input_ids": parity.token_ids("2 5", vocab=32)}
    result = run(model, model, inputs, **options)
    assert result.passed, result
    assert [sum(load) for load in result.details["tokens_per_expert"]] == [20] * steps
    assert wrong_routes(run(model, misrouted, inputs, **options))[0].tensor == "routes[0]"
