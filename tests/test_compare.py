"""Matching and judging take traces, so these tests need no model."""

import pytest
import torch

from parity.adapter import Boundary, Key, Observation, Trace
from parity.matching.match import match
from parity.matching.pair import Pair
from parity.matching.rules import Rules
from parity.matching.seen import gather
from parity.reference.expectations import Expectations
from parity.reference.expected import Expected
from parity.verdict.equality import judge_replicas, weights_read_back
from parity.verdict.judge import judge

ONE, OTHER = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.5])


def expecting(*keys, **fields):
    return Expectations(trace=Trace({key: Expected(ONE, ONE.double(), None) for key in keys}), **fields)


def problems(found):
    judged = [judge(item) if isinstance(item, Pair) else item for item in found]
    return {comparison.tensor: comparison.problem for comparison in judged}


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (Key("output", "output.logits"), "output.logits"),
        (Key("after_call", "input"), "input after the call"),
        (Key("grad", "fc.weight"), "grad(fc.weight)"),
        (Boundary("blocks.0", 1, "input", is_gradient=True), "blocks.0: grad(input) (call 2)"),
        (Key("loss", "loss", step=2), "loss in step 2"),
        (Key("state", "fc.weight", step=2, part=".exp_avg"), "state(fc.weight).exp_avg in step 2"),
        (Key("setting", "fc.weight", step=1, part="lr"), "lr(fc.weight) in step 1"),
    ],
)
def test_a_key_as_text(key, text):
    assert str(key) == text


def test_outputs():
    expected = expecting(*(Key("output", f"output.{name}") for name in ("right", "wrong", "lost", "ignored")))
    seen = gather([Observation.of({"right": ONE, "wrong": OTHER, "extra": ONE, "ignored": OTHER})], expected, None)
    assert problems(match(expected, seen, Rules(ignore=["*.ignored"]), "output")) == {
        "output.right": None, "output.wrong": "values", "output.lost": "structure", "output.extra": "structure",
    }  # fmt: skip


def test_gradients():
    weights, renames = {name: torch.nn.Parameter(ONE) for name in "ab"}, {"a": "renamed"}
    expected = expecting(Key("input_grad", "input"), Key("grad", "a"), Key("grad", "b"), parameters=weights)
    seen = gather([Observation.of(ONE, input_grads={"input": OTHER}, weight_grads={"renamed": ONE})], expected, renames)
    found = match(expected, seen, Rules(weights=renames), "input_grad", "grad")
    assert problems(found) == {"grad(input)": "values", "grad(a)": None, "grad(b)": "no_gradient"}


def test_a_weight_whose_name_reads_like_another_kind_of_tensor_is_still_a_weight():
    expected = expecting(Key("input_grad", "input"), Key("grad", "input"))
    seen = gather([Observation.of(ONE, input_grads={"input": ONE}, weight_grads={"input": OTHER})], expected, None)
    found = match(expected, seen, Rules(), "input_grad", "grad")
    assert [judge(pair).problem for pair in found] == [None, "values"]


def test_replicas():
    first, second = (
        gather([Observation.of(ONE, rank=0), Observation.of(value, rank=1)], Expectations(), None).trace
        for value in (OTHER, 2 * OTHER)
    )
    assert problems(judge_replicas("replicas", first, lambda: first, Expectations(), Rules())) == {"output": "replicas"}
    (gap,) = judge_replicas("replicas", first, lambda: second, Expectations(), Rules())
    assert (gap.kind, gap.subject) == ("unavailable", "the replicas of output")


def test_weights_that_are_read_back():
    observed = [Observation(trace=Trace({Key("weight", "a"): ONE, Key("weight", "b"): OTHER}))]
    seen = gather(observed, Expectations(), None)
    comparisons, gathered = weights_read_back(dict.fromkeys("abc", ONE), Expectations(), seen, Rules())
    assert (problems(comparisons), gathered) == ({"a": None, "b": "values", "c": "structure"}, {})
