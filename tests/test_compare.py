"""Comparing takes records and observations, so these tests need no model."""

import torch

from parity.adapter import Observation
from parity.compare import passes, sharding
from parity.compare.pair import Pair
from parity.compare.rules import Rules
from parity.reference.expected import Expected
from parity.reference.record import Expectations

ONE, OTHER = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.5])


def due(tensor):
    return Expected(tensor, tensor.double(), None)


def problems(found):
    judged = [item.comparison() if isinstance(item, Pair) else item for item in found if not isinstance(item, str)]
    return {comparison.tensor: comparison.problem for comparison in judged}


def test_outputs():
    expected = Expectations(outputs={f"output.{name}": due(ONE) for name in ("right", "wrong", "lost", "ignored")})
    observed = [Observation.of({"right": ONE, "wrong": OTHER, "extra": ONE, "ignored": OTHER})]
    assert problems(passes.outputs(expected, observed, Rules(ignore=["*.ignored"]))) == {
        "output.right": None, "output.wrong": "values", "output.lost": "structure", "output.extra": "structure",
    }  # fmt: skip


def test_gradients():
    weights = {name: torch.nn.Parameter(ONE) for name in "ab"}
    expected = Expectations(
        input_grads={"input": due(ONE)}, weight_grads=dict.fromkeys("ab", due(ONE)), parameters=weights
    )
    observed = [Observation.of(ONE, input_grads={"input": OTHER}, weight_grads={"renamed": ONE})]
    found = passes.gradients(expected, observed, Rules(weights={"a": "renamed"}))
    assert problems(found) == {"grad(input)": "values", "grad(a)": None, "grad(b)": "no_gradient"}


def test_replicas():
    first, second = ([Observation.of(ONE, rank=0), Observation.of(value, rank=1)] for value in (OTHER, 2 * OTHER))
    results = list(sharding.replicas(Expectations(), first, Rules()))
    assert problems(sharding.repeatable_only(results, first, first, Rules())) == {"output": "replicas"}
    (gap,) = sharding.repeatable_only(results, first, second, Rules())
    assert (gap.kind, gap.subject) == ("unavailable", "the replicas of output")


def test_weights_that_are_read_back():
    observed = [Observation(weights={"a": ONE, "b": OTHER})]
    comparisons, gathered = sharding.weights_read_back(dict.fromkeys("abc", ONE), Expectations(), observed, Rules())
    assert (problems(comparisons), gathered) == ({"a": None, "b": "values", "c": "structure"}, {})
