"""Find the first module at which the two sides part, by running both again with hooks."""

import math
from collections.abc import Iterator, Mapping

import torch

from parity.compare.pair import Pair
from parity.examples.weights import renamed
from parity.execution.model import Model
from parity.execution.observation import Replica, replicas_of
from parity.execution.probes import module_of
from parity.paths import is_grad
from parity.reference.expected import Expected
from parity.reference.norms import as_real, size_of
from parity.results.model import Finding
from parity.results.text import percent
from parity.running.budgets import widen_budgets
from parity.running.trial import Trial


class Divergence:
    """Every module's tensors on both sides, in the order in which they arose."""

    def __init__(self, failed: Trial) -> None:
        self._reference = failed.reference
        self._events = _traced(failed) if len(failed.reference.modules) > 1 else {}

    def _going(self, backward: bool) -> Iterator[tuple[str, list[Pair]]]:
        return ((key, pairs) for key, pairs in self._events.items() if is_grad(key) == backward)

    def firsts(self) -> Iterator[tuple[Finding, Pair]]:
        """The first divergence going forward and the first going backward, each with the tensor that shows it."""
        for backward in (False, True):
            matched = None
            for key, pairs in self._going(backward):
                wrong = next((pair for pair in pairs if _usage(pair) > 1), None)
                if wrong is not None:
                    yield _finding(self._reference, key, wrong, matched), wrong
                    break
                matched = module_of(key) or matched

    def usages(self, backward: bool) -> dict[str, float]:
        """The share of its budget that each of those tensors used."""
        return {_label(key): max(map(_usage, pairs)) for key, pairs in self._going(backward)}


def _usage(pair: Pair) -> float:
    return math.inf if pair.structure else pair.excess()


def _tensor_of(key: str) -> str:
    return key.partition(":")[2].removesuffix(")")


def _label(key: str) -> str:
    call = int(key.partition("@")[2].partition(":")[0] or 0)
    return f"{module_of(key) or 'top level'}: {_tensor_of(key)}" + f" (call {call + 1})" * (call > 0)


def _traced(failed: Trial) -> dict[str, list[Pair]]:
    case = failed.job.case
    trial = failed.variant(trace=True, checks=tuple(c for c in failed.job.checks if c in ("forward", "backward")))
    if failed.runner.expected.choices.proposals:
        trial.runner.oracle = trial.runner.consult(failed.runner.expected.choices.proposals)
    observed = trial.runner.observe()
    renames = case.modules or (case.weights if isinstance(case.weights, Mapping) else {})
    events: dict[str, list[Pair]] = {}
    for key, expected in trial.runner.expected.trace.items():
        module = module_of(key)
        found = replicas_of(observed, "trace", key.replace(f"{module}@", f"{renamed(module, renames)}@", 1))
        if isinstance(expected, Expected) and all(isinstance(replica.value, torch.Tensor) for replica in found):
            events[key] = _pairs(key, found, expected, inner=bool(module))
    widen_budgets([pair for pairs in events.values() for pair in pairs], trial.runner.oracle)
    events = {key: pairs for key, pairs in events.items() if pairs}
    return events if any(module_of(key) for key in events) else {}


def _pairs(key: str, found: list[Replica], expected: Expected, inner: bool) -> list[Pair]:
    """Inside a hand-sharded model nothing declares how a tensor is laid out, so any layout that fits is accepted."""
    values, truth = [as_real(replica.value).double() for replica in found], expected.truth

    def pair(replica: Replica, against: Expected = expected) -> Pair:
        return Pair("where", key, replica, against, dtypes=(replica.dtype or replica.value.dtype,))

    if all(replica.value.shape == expected.real.shape for replica in found):
        pairs = [pair(replica) for replica in found]
        if inner and len(found) > 1 and not expected.real.is_complex():
            summed = pair(Replica(torch.stack(values).sum(0)))
            if summed.error.rms < min(each.error.rms for each in pairs):
                return [summed]
        return pairs
    if len(found) > 1 and sum(value.numel() for value in values) == truth.numel() and expected.weight is None:
        # Shards in an unknown order: each value goes to the place of the truth's value of the same rank.
        ordered = torch.cat([value.flatten() for value in values]).sort().values
        placed = torch.empty_like(ordered).index_copy_(0, truth.flatten().argsort(), ordered).view(truth.shape)
        return [] if expected.real.is_complex() else [pair(Replica(placed))]
    return []


def _finding(reference: Model, key: str, pair: Pair, matched: str | None) -> Finding:
    module = module_of(key)
    kind = type(reference.modules.get(module, reference.target)).__name__
    name = f"{module} ({kind})" if module else f"the top-level module ({kind})"
    tensor = _tensor_of(key)
    scale = size_of(pair.expected.truth, weight=pair.expected.weight).rms
    size = "not finite" if pair.structure else f"off by {percent(pair.error.rms / scale)}" if scale else "not zero"
    before = f" The last to match before it is {matched}." if matched and matched != module else ""
    if is_grad(key):
        return Finding(
            "first_backward",
            f"Going backward, the first gradient to diverge is that of the {tensor} of {name}: {size}.{before}",
        )
    return Finding(
        "first_forward", f"The first module whose output diverges is {name}: its {tensor} is {size}.{before}"
    )
