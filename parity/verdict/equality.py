"""The candidate against itself: its replicas against each other, and the weights it gives back against those loaded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch

from parity.common.arrays import same_values
from parity.common.keys import Key
from parity.examples.weights import renamed
from parity.matching.match import Found
from parity.matching.rules import Rules
from parity.matching.seen import Seen
from parity.reference.expectations import Expectations
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.results.text import ranks_text
from parity.suite.budgets import Tolerance
from parity.suite.case import StateDict
from parity.trace.observation import Observation, Replica
from parity.trace.trace import Trace
from parity.verdict.judge import judge_by_tolerance


def judge_equal(
    check: str,
    key: Key,
    replica: Replica,
    wanted: torch.Tensor,
    tolerance: Tolerance | None = None,
    valid: torch.Tensor | None = None,
) -> Comparison:
    """Without a `tolerance`, every value must be the same."""
    result, shapes = Comparison.of(check, key, replica.ranks), (tuple(replica.value.shape), tuple(wanted.shape))
    if shapes[0] != shapes[1]:
        result.problem, result.detail = "shape", f"Got the shape {shapes[0]}, expected {shapes[1]}."
    else:
        judge_by_tolerance(replica.value, wanted, valid, tolerance or Tolerance(), result)
    return result


def judge_replicas(
    check: str, values: Trace, again: Callable[[], Trace], expected: Expectations, rules: Rules
) -> Found:
    """Replicas that differ in a single bit go on to train different models.

    Kernels that use atomics do not even agree with themselves, so what differs in a run made `again` is excused.
    """
    again = cache(again)
    for key, found in values.items():
        replicas = [replica for replica in found if torch.is_tensor(replica.value)]
        if len(replicas) < 2 or rules.ignores(key):
            continue
        first, *others = replicas
        valid = getattr(expected.trace.get(key), "valid", None)
        valid = valid if valid is not None and expected.trace[key].real.shape == first.value.shape else None
        for other in others:
            result = judge_equal(check, key, other, first.value, rules.tolerance(key), valid)
            if result.passed:
                yield result
            elif not all(same_values(a.value, b.value) for a, b in zip(found, again().get(key, ()), strict=False)):
                yield Gap.unavailable(f"the replicas of {key.path if key.step else key}", "it differs from run to run")
            elif other.ranks == first.ranks:
                detail = f"differs from the weight that the reference ties it to. {result.detail}"
                yield replace(result, problem="untied", detail=detail)
            else:
                yield replace(
                    result, problem="replicas", detail=f"differs from {ranks_text(first.ranks)}. {result.detail}"
                )


def weights_read_back(
    loaded: StateDict, expected: Expectations, seen: Seen, rules: Rules
) -> tuple[list[Comparison], StateDict]:
    """The comparisons, and the whole weights that the candidate gave back, or none of them if one is wrong."""
    ties = [[renamed(name, rules.renames) for name in names] for names in expected.ties]
    results, gathered, present = [], {}, seen.trace.named("weight")
    for name, wanted in loaded.items():
        key, aliases = Key("weight", name), next((names for names in ties if name in names), [name])
        is_buffer = name in expected.weights and name not in expected.parameters
        if rules.ignores(key) or (name not in present and (is_buffer or present.keys() & {*aliases})):
            continue
        for replica in present.get(name, [Replica(None)]):
            if replica.value is None:
                detail = "the candidate has no such weight to read back. Map it with weights=."
                results.append(Comparison.of("round_trip", key, replica.ranks, "structure", detail))
                continue
            gathered[name] = replica.value
            results.append(result := judge_equal("round_trip", key, replica, wanted))
            if not result.passed:
                result.detail = f"read back from the candidate, it is not what was loaded. {result.detail}"
    return [*results, *_untied(ties, seen.ranks)], gathered if all(result.passed for result in results) else {}


def _untied(ties: list[list[str]], observed: Sequence[Observation]) -> Iterator[Comparison]:
    detail = "one parameter in the reference, but separate ones in the candidate"
    for own in observed:
        for names in ties:
            present = [name for name in names if name in (own.parameters or ())]
            if len(present) > 1 and not any(set(present) <= set(tied) for tied in own.ties):
                yield Comparison.of("round_trip", Key("other", " = ".join(present)), own.ranks, "untied", detail)
