"""What keeps a check cheap must leave its verdict as it was. Times are for the benchmarks, so these count instead."""

import copy

import pytest
import torch
from torch import nn

import parity
from parity.hf import attention
from parity.reference import shadow
from parity.reference.deferred import Deferred


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9000, 512, padding_idx=300), nn.Linear(512, 9000, bias=False)
        self.inner, self.head.weight = nn.Linear(512, 512), self.embedding.weight
        self.embedding.weight.data /= 20

    def forward(self, ids):
        return self.head(self.inner(self.embedding(ids)).tanh())


IDS = torch.tensor([[0, 300, 301, 255, 256, 256, 8999]])


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16}, {"noise": parity.Noise(autocast=torch.bfloat16)}], ids=str
)
def test_deferred_twins_give_the_budgets_that_whole_ones_do(monkeypatch, options):
    def floors():
        result = parity.check(model, copy.deepcopy(model), IDS, vary=[], layers=False, **options)
        return {tensor.tensor: tensor.allowed for tensor in result.tensors}

    model, deferred, pieces = Tied(), set(), Deferred.pieces
    monkeypatch.setattr(Deferred, "pieces", lambda self: deferred.add(self.shape) or pieces(self))
    lazily = floors()
    assert {(9000, 512), (512, 512)} <= deferred
    monkeypatch.setattr(shadow.Shadow, "_can_defer", lambda *_: False)
    assert lazily == pytest.approx(floors(), rel=0.1)


@pytest.mark.parametrize("row", [0, 256, 300, 8999])
def test_one_wrong_row_of_a_deferred_gradient_fails(row):
    model = Tied()
    port = copy.deepcopy(model)
    port.embedding.weight.register_hook(
        lambda grad: grad.index_add(0, torch.tensor([row]), grad[row, None], alpha=0.01)
    )
    result = parity.check(model, port, IDS, vary=[])
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(embedding.weight)"]


def test_a_pretrained_reference_is_loaded_once_and_each_example_finds_it_unchanged(run):
    def pretrained():
        model = copy.deepcopy(original)
        model.register_buffer("calls", torch.zeros(()))
        model.register_forward_hook(lambda module, _, output: output + module.calls.add_(1))
        return model

    def counted():
        builds.append(1)
        return pretrained()

    builds, original = [], Tied()
    result = run(counted, pretrained, parity.token_ids("1 rows", 9000), dims={"rows": (1, 9)}, checks=["forward"])
    # The second build shows that the weights are not drawn.
    assert (result.status, result.examples, len(builds)) == ("passed", 4, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_is_split_only_if_its_function_allows_that(monkeypatch, is_causal):
    def attend(module, query, key, value, mask):
        scores = query @ key.mT
        sizes.append(scores.numel())
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) * is_causal > 0, -torch.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2), None

    monkeypatch.setattr(attention, "WHOLE_SCORES", 100)
    monkeypatch.setattr(attention, "_SCORES_AT_A_TIME", 100)
    sizes, qkv = [], torch.randn(3, 1, 2, 300, 4)
    found = attention._in_pieces(attend, None, *qkv)[0]
    assert (max(sizes) == 2 * 300 * 300) == is_causal
    torch.testing.assert_close(found, attend(None, *qkv, None)[0])


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_interrupted_diagnosis_of_the_command_keeps_the_failure(command, monkeypatch):
    monkeypatch.setattr("parity.search.failure.explain", interrupt)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda query, *_, **__: query)
    run = command("check llama --tiny --checks forward --examples 0")
    assert (run.status, [result["status"] for result in run.results]) == (1, ["failed"])
    assert "failed. Mismatch" in run.err
    assert "cut short" in run.out


@pytest.mark.parametrize("options", [(), ("-n1",)], ids=["alone", "xdist"])
@pytest.mark.parametrize(
    "source",
    [
        "suite = parity.Suite([parity.Case('wrong', lambda: torch.sin, lambda: torch.cos, parity.normal('4 4'))])",
        "def test_it(): parity.assert_parity(torch.sin, torch.cos, torch.randn(4, 4))",
    ],
    ids=["suite", "call"],
)
def test_an_interrupted_diagnosis_in_pytest_keeps_the_failure(pytester, project, source, options):
    pytester.makepyfile(f"""
import parity, parity.search.failure, torch
def interrupt(*_): raise KeyboardInterrupt
parity.search.failure.explain = interrupt
{source}""")
    report = project(*options).report
    assert ([result["status"] for result in report["results"]], report["complete"]) == (["failed"], False)
