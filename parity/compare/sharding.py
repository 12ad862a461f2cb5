"""The candidate against itself: its replicas against each other, and the weights it gives back against those loaded."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from parity.compare.pair import Found, judge_by_tolerance
from parity.compare.rules import Rules
from parity.examples.weights import renamed
from parity.execution.observation import Observation, Replica, names_in, replicas_of
from parity.paths import grad_of
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.record import Expectations
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.results.text import ranks_text
from parity.suite.budgets import Tolerance
from parity.suite.case import StateDict


def same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def _judge_equal(
    actual: torch.Tensor, wanted: torch.Tensor, valid: torch.Tensor | None, tolerance: Tolerance, result: Comparison
) -> None:
    if actual.shape != wanted.shape:
        result.problem, result.detail = "shape", f"Got the shape {tuple(actual.shape)}, expected {tuple(wanted.shape)}."
    else:
        judge_by_tolerance(actual, wanted, valid, tolerance, result)


def _replicated(observed: Sequence[Observation], rules: Rules) -> Iterator[tuple[str, list[Replica]]]:
    for table in ("outputs", "input_grads", "weight_grads"):
        for name in names_in(observed, table):
            path = name if table == "outputs" else grad_of(name)
            found = [r for r in replicas_of(observed, table, name) if isinstance(r.value, torch.Tensor)]
            if len(found) > 1 and not rules.ignores(path):
                yield path, found


def replicas(expected: Expectations, observed: Sequence[Observation], rules: Rules) -> Iterator[Comparison]:
    for path, (first, *others) in _replicated(observed, rules):
        due = expected.by_path.get(path)
        fits = isinstance(due, Expected | ExpectedExactly) and due.real.shape == first.value.shape
        for other in others:
            result = Comparison(check="replicas", tensor=path, ranks=list(other.ranks))
            valid = due.valid if fits and due is not None else None
            _judge_equal(other.value, first.value, valid, rules.tolerance(path) or Tolerance(), result)
            if not result.passed:
                result.problem, result.detail = "replicas", f"differs from {ranks_text(first.ranks)}. {result.detail}"
            yield result


def repeatable_only(
    results: Sequence[Comparison], first: Sequence[Observation], second: Sequence[Observation], rules: Rules
) -> Found:
    """Excuse replicas that differ between two runs too. Kernels that use atomics do not even agree with themselves."""
    before, after = dict(_replicated(first, rules)), dict(_replicated(second, rules))
    for result in results:
        runs = zip(before[result.tensor], after.get(result.tensor, []), strict=False)
        if result.passed or all(same_values(one.value, other.value) for one, other in runs):
            yield result
        else:
            yield Gap.unavailable(f"the replicas of {result.tensor}", "it differs from run to run")


def weights_read_back(
    loaded: StateDict, expected: Expectations, observed: Sequence[Observation], rules: Rules
) -> tuple[list[Comparison], StateDict]:
    """The comparisons, and the whole weights that the candidate gave back, or none of them if one is wrong."""
    renames = rules.weights if isinstance(rules.weights, Mapping) else {}
    ties = [[renamed(name, renames) for name in names] for names in expected.ties]
    results, gathered, present = [], {}, set(names_in(observed, "weights"))
    for name, wanted in loaded.items():
        aliases = next((names for names in ties if name in names), [name])
        is_buffer = name in expected.weights and name not in expected.parameters
        if rules.ignores(name) or (name not in present and (is_buffer or present & {*aliases})):
            continue
        for replica in replicas_of(observed, "weights", name):
            result = Comparison(check="round_trip", tensor=name, ranks=list(replica.ranks))
            if replica.value is None:
                result.problem = "structure"
                result.detail = "the candidate has no such weight to read back. Map it with weights=."
            else:
                gathered[name] = replica.value
                _judge_equal(replica.value, wanted, None, Tolerance(), result)
                if not result.passed:
                    result.detail = f"read back from the candidate, it is not what was loaded. {result.detail}"
            results.append(result)
    return [*results, *_untied(ties, observed)], gathered if all(result.passed for result in results) else {}


def _untied(ties: list[list[str]], observed: Sequence[Observation]) -> Iterator[Comparison]:
    detail = "one parameter in the reference, but separate ones in the candidate"
    for own in observed:
        for names in ties:
            present = [name for name in names if name in (own.parameters or ())]
            if len(present) > 1 and not any(set(present) <= set(tied) for tied in own.ties):
                tensor = " = ".join(present)
                yield Comparison(check="round_trip", tensor=tensor, ranks=own.ranks, problem="untied", detail=detail)
