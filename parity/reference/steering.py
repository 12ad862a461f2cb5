"""Finds the factors on weights and inputs that take the values inside the reference where no drawn input does.

Behind token ids or a norm, the size of a value is set by the weights just before it. Both sides get the same weights,
so scaling those needs no hook in the candidate, and works on any backend. Powers of two keep every digit as it was.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from parity.common import margins
from parity.common.torch_internals import DispatchMode
from parity.reference import ops
from parity.reference.branches import BRANCHING, Branch, Branches
from parity.reference.probing import probe
from parity.reference.products import run_op
from parity.reference.twin_calls import tensors_in
from parity.trace.job import Job
from parity.trace.model import Model, is_plain

Factors = dict[str, float]
"""By the name of a weight or the path of an input."""
_Names = frozenset[str]
# What these make of weights alone is still a weight, as the gain `1 + weight` is.
_PREPARING = frozenset({"_to_copy", "clone", "cat", "stack", "add", "mul"})
_LADDERS = ((2.0**2, 2.0**4, 2.0**6, 2.0**9, 2.0**12), (2.0**-5, 2.0**-10))


class _Sources(DispatchMode):
    """Knows for each tensor which of the scalable weights or inputs were the last to go into it."""

    def __init__(self, weights: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights, self._behind = _by_storage(weights), _by_storage(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = ops.describe(func), kwargs or {}
        if op.passive:
            return func(*args, **kwargs)
        operands = _floating([args, [*kwargs.values()]])
        weights, behind = (
            frozenset[str]().union(*(table.get(t.untyped_storage(), ()) for t in operands))
            for table in (self._weights, self._behind)
        )
        self.before(op, op.bind(args, kwargs), weights | behind)
        result = run_op(func, args, kwargs)
        is_weight = op.name != "embedding" and all(t.untyped_storage() in self._weights for t in operands)
        for made in _floating(result)[:1]:
            if not is_weight:
                self._behind[made.untyped_storage()] = weights or behind
                self.after(op, made, weights)
            elif op.name in _PREPARING and weights:
                self._weights[made.untyped_storage()] = weights
        return result

    def before(self, op: ops.Op, bound: dict[str, Any], sources: _Names) -> None:
        """An op is about to run on values that these `sources` scale."""

    def after(self, op: ops.Op, result: torch.Tensor, weights: _Names) -> None:
        """An op has applied these `weights` to an activation."""


def _by_storage(tensors: Mapping[str, torch.Tensor]) -> WeakKeyDictionary[torch.UntypedStorage, _Names]:
    return WeakKeyDictionary({t.untyped_storage(): frozenset([name]) for name, t in tensors.items() if is_plain(t)})


def _floating(values: Any) -> list[torch.Tensor]:
    return [t for t in tensors_in(values) if is_plain(t) and t.is_floating_point() and t.numel()]


class _Amplifier(_Sources):
    """Scales each result that a weight went into up to a `peak`, and goes on from there."""

    def __init__(self, weights: Mapping[str, torch.Tensor], peak: float, factors: Factors) -> None:
        super().__init__(weights, {})
        self._peak, self._factors, self._uses = peak, factors, Counter[str]()

    def after(self, op: ops.Op, result: torch.Tensor, weights: _Names) -> None:
        self._uses.update(weights)
        if any(self._uses[name] > 1 for name in weights):
            # A weight that is applied again and again, as in a recurrence, would blow the values up.
            self._factors |= dict.fromkeys(weights, 1.0)
        elif weights and (op.product or op.name in ("mul", "embedding") or "norm" in op.name):
            peak = float(result.abs().max())
            if 0 < peak < self._peak:
                factor = min(2.0 ** math.ceil(math.log2(self._peak / peak)), _LADDERS[0][-1])
                self._factors |= dict.fromkeys(weights, factor)
                result.mul_(factor)


def for_large_values(reference: Model, job: Job, weights: Collection[str], in_float16: bool) -> Factors:
    """Under these, every module that has some of the `weights` gives large values, and so the next one gets them."""
    factors, peak = Factors(), margins.LARGE_INSIDE_FLOAT16 if in_float16 else margins.LARGE_INSIDE
    probe(reference, job, lambda _: _Amplifier({n: reference.parameters[n] for n in weights}, peak, factors))
    return {name: factor for name, factor in factors.items() if factor != 1}


class _Survey(_Sources):
    """One pass's branches, the sources of each, and the largest value that a source gave."""

    def __init__(self, reference: Model, weights: Collection[str], inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__({name: reference.parameters[name] for name in weights}, inputs)
        self.branches, self.peak = Branches(reference.modules), 0.0
        self.sources: dict[Branch, _Names] = {}

    def before(self, op: ops.Op, bound: dict[str, Any], sources: _Names) -> None:
        # A mask is the result of a comparison, which is a branch itself.
        if op.name in BRANCHING and op.name not in ("where", "masked_fill"):
            for branch in self.branches.see(op.name, bound):
                self.sources[branch] = self.sources.get(branch, frozenset()) | sources

    def after(self, op: ops.Op, result: torch.Tensor, weights: _Names) -> None:
        if not op.exact and op.name != "add":  # Those may have filled in a mask.
            self.peak = max(self.peak, float(result.abs().nan_to_num(0.0).max()))

    def share(self, branch: Branch, side: bool) -> float:
        taken, others = (self.branches.counts.get((branch, one), 0) for one in (side, not side))
        return taken / max(taken + others, 1)


def for_rare_branches(
    reference: Model, job: Job, weights: Collection[str], scaled: Callable[[Factors], Job], in_float16: bool
) -> tuple[Factors, list[Branch]]:
    """Factors under which a fair share of the values takes each side that few took, and the branches that they reach.

    Only the `weights` and the job's unbounded inputs are scaled. `scaled` gives the job with some factors applied.
    """

    def survey(factors: Factors) -> _Survey:
        made: list[_Survey] = []

        def watch(inputs: Mapping[str, torch.Tensor]) -> _Survey:
            made.append(_Survey(reference, weights, {path: inputs[path] for path in job.unbounded}))
            return made[-1]

        probe(reference, scaled(factors), watch)
        return made[-1]

    first, factors, reached = survey({}), Factors(), dict[Branch, None]()
    rare = [key for key in first.branches.counts if first.share(*key) < margins.RARE_SIDE and first.sources.get(key[0])]
    best = {key: first.share(*key) for key in rare}
    most = max(first.peak, torch.finfo(torch.float16 if in_float16 else torch.float32).max / margins.HEADROOM)
    # float16 has too few digits left in tiny values.
    for ladder in _LADDERS[:1] if in_float16 else _LADDERS:
        waiting = [key for key in rare if not first.sources[key[0]] & factors.keys()]
        for factor in ladder:
            if not waiting:
                break
            tried = survey(factors | {name: factor for branch, _ in waiting for name in first.sources[branch]})
            if tried.peak > most:
                break
            for branch, side in waiting:
                if tried.share(branch, side) > best[branch, side] + margins.RARE_SIDE / 2:
                    best[branch, side], reached[branch] = tried.share(branch, side), None
                    factors |= dict.fromkeys(first.sources[branch], factor)
            waiting = [key for key in waiting if best[key] < margins.FAIR_SHARE]
    return factors, list(reached)
