"""Run the reference in its own dtypes and, op by op beside it, in float64.

Each floating tensor gets float64 twins that go through the same ops. The first twin is the truth. Each other twin is a
rounding sample: it adds rounding errors of its own, by the unit of the dtype that the op really ran in. Python code
sees only the real tensors, so casts, captured tensors and `finfo` behave as they always do, and all twins share the
real run's control flow, indices and random numbers.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
import torch

from parity.common.dtypes import narrowest, rounding_unit
from parity.common.errors import RunError
from parity.common.limits import require_memory
from parity.common.torch_internals import without_dispatch_modes
from parity.reference import ops
from parity.reference.branches import BRANCHING, Branches
from parity.reference.choices import Choices
from parity.reference.products import run_op
from parity.reference.rounding import RoundingSample
from parity.reference.thresholds import COMPARISONS, Cutoff, Ranking, Threshold, Thresholds
from parity.reference.twin_calls import Call, tensors_in
from parity.reference.twins import Twins, TwinStore, is_inexact, widest
from parity.reference.watching import Watcher
from parity.trace.devices import require_gpu_memory
from parity.trace.model import LARGE, is_large, is_plain

_HUGE = 2**22


class Unfollowable(RunError):
    """The reference computes on tensors that can have no twins."""


class Shadow(Watcher):
    def __init__(
        self, samples: Sequence[RoundingSample], choices: Choices, thresholds: Thresholds, may_narrow: bool
    ) -> None:
        """`may_narrow` says to try narrower dtypes for an op that has no float64 kernel."""
        super().__init__()
        self.samples, self._choices, self._thresholds, self._may_narrow = samples, choices, thresholds, may_narrow
        self.twins = TwinStore(1 + len(samples))
        self._ranking: Ranking | None = None
        self.numbers: dict[float, list[float]] = {}
        """The twins of each value that left torch as a Python number."""
        self.narrow: dict[str, str] = {}
        """The ops that did not run in float64, with the dtype that they ran in."""
        self.random: set[str] = set()
        self.met_jumps = self.met_products = False
        self.met_foreign_values = False
        """Some floating tensor was made from values outside torch."""
        self.going_backward = False
        self.branches: Branches | None = None
        """While this is set, it counts which way the values go."""
        self.coarsest = torch.float64
        """The narrowest dtype that an op has computed on."""
        self._updated: set[torch.UntypedStorage] = set()
        self._widened: torch.dtype | None = None
        """The dtype that the latest cast came from, if that was one to a wider dtype."""

    @contextlib.contextmanager
    def choosing_freely(self) -> Iterator[None]:
        """Keep the choices of an earlier call apart from those of the call that is judged."""
        kept, self._choices, self._thresholds = (self._choices, self._thresholds), Choices(), Thresholds(None)
        try:
            yield
        finally:
            self._choices, self._thresholds = kept

    @contextlib.contextmanager
    def updating(self, weights: Sequence[torch.Tensor], declared_noise: bool) -> Iterator[None]:
        """An optimizer is at work on these `weights`. Noise that was declared for the model is usually not its own."""
        self._updated = {weight.untyped_storage() for weight in weights if is_plain(weight)}
        with contextlib.ExitStack() as stack:
            stack.callback(self._updated.clear)
            for sample in () if declared_noise else self.samples:
                stack.enter_context(sample.without_declared_noise())
            yield

    def disturb(self, tensor: torch.Tensor, how: Callable[[RoundingSample, torch.Tensor], torch.Tensor]) -> None:
        """Add declared noise to `tensor` in each rounding sample."""
        with without_dispatch_modes():
            for sample, twin in zip(self.samples, self.twins.writable(tensor)[1:], strict=True):
                twin.copy_(how(sample, twin))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = ops.describe(func), kwargs or {}
        if op.passive:
            self.met_foreign_values |= op.name == "lift_fresh" and is_inexact(args[0])
            return func(*args, **kwargs)
        if op.name.startswith("_nested"):
            raise Unfollowable("It uses nested tensors.")
        operands = list(tensors_in([args, list(kwargs.values())]))
        bound = op.bind(args, kwargs)
        if self.branches is not None and op.name in BRANCHING:
            self.branches.see(op.name, bound)
        written = list(tensors_in(op.targets(bound)))
        self._before_writing(written)
        if controls := list(tensors_in([bound.get(name) for name in op.controls])):
            operands, written = ([t for t in ts if not any(t is c for c in controls)] for ts in (operands, written))
            for control in controls:
                self.twins.forget(control)
        random, plain = op.is_random(bound), all(map(is_plain, operands))
        if random:
            self.random.add(op.name)
        if (
            not plain
            or (random and op.name != "native_dropout")
            or not any(is_inexact(t) or self.twins.has(t) for t in operands)
        ):
            if not plain and any(self.twins.has(t) for t in operands):
                self.narrow[op.name] = "its own dtype"
            result = func(*args, **kwargs)
            self.twins.resync(written)
            return result
        twins: dict[int, Any] = {id(t): self.twins.writable(t) for t in written if is_inexact(t) or op.follows_twin}
        if defers := not written and self._can_defer(op, operands, bound):
            twins |= {id(t): self.twins.deferred(t) for t in operands if self.twins.deferred(t)}
        if (weight := self._weight_to_leave_narrow(op, operands, kwargs, defers)) is not None:
            twins[id(weight)] = [weight.detach()] * self.twins.count
        for t in operands:
            if id(t) not in twins and (is_inexact(t) or (op.follows_twin and self.twins.has(t))):
                twins[id(t)] = self.twins.read(t)
        # Twins must not write into the real run's integer tensors.
        unfollowed = [t for t in written if id(t) not in twins]
        twins |= {id(t): [t.clone() for _ in range(self.twins.count)] for t in unfollowed}
        result = run_op(func, args, kwargs)
        self.twins.resync(unfollowed)
        if op.name == "_local_scalar_dense" and isinstance(result, float):
            self.numbers[result] = [twin.item() for twin in twins[id(args[0])]]
        elif op.name in ops.CHOICES and bound.keys() & {"dim"} and not written and id(args[0]) in twins:
            result = self._choose(op, bound, result, twins[id(args[0])])
        elif op.name in COMPARISONS and not written and (mask := self._threshold(func, args, twins)) is not None:
            result = mask
        elif op.name == "native_dropout":
            scale = result[1].double() / (1 - bound["p"]) if bound["p"] < 1 else 0.0
            self.twins.store(result[0], [twin * scale for twin in twins[id(args[0])]])
        elif twins:
            results = list(tensors_in(result)) or written
            call = Call(func, op, args, kwargs, bound, operands, written, results, self._may_narrow, weight, controls)
            call.updates = [t for t in written if self._updated and t.untyped_storage() in self._updated]
            call.defers, call.going_backward = defers, self.going_backward
            self._follow(call, twins)
        return result

    def _can_defer(self, op: ops.Op, operands: Twins, bound: dict[str, Any]) -> bool:
        """Whether this call gives the gradient of a large weight, or a narrower copy of one as under autocast."""
        if not (self._read_only and all(t.is_cpu and not t.is_complex() for t in operands)):
            return False
        first = operands[0]
        if op.name == "_to_copy":
            dtype, is_weight = bound["dtype"], first.untyped_storage() in self._read_only and not self.twins.has(first)
            is_cast = dtype is not None and dtype.is_floating_point and bound["device"] in (None, first.device)
            return is_cast and bool(self.twins.deferred(first) or (is_weight and first.is_contiguous()))
        if op.name == "add":
            return len(operands) == 2 and first.shape == operands[1].shape and all(map(self.twins.deferred, operands))
        if not self.going_backward or op.name not in ("mm", "embedding_dense_backward"):
            return False
        size = len(first) * operands[1].shape[1] if op.name == "mm" else bound["num_weights"] * first.shape[-1]
        return size >= max(LARGE, sum(t.numel() for t in operands))

    def _weight_to_leave_narrow(
        self, op: ops.Op, operands: Twins, kwargs: dict[str, Any], defers: bool
    ) -> torch.Tensor | None:
        """A large matrix that no op has rounded is its own truth, and these ops can do without a float64 copy of it."""
        if defers:
            return operands[0] if op.name == "_to_copy" and not self.twins.has(operands[0]) else None
        if op.name not in ("mm", "addmm", "embedding") or op.written or kwargs:
            return None
        *_, second, largest = sorted(operands, key=torch.Tensor.numel)
        others = max(second.numel(), len(operands[-2]) * operands[-1].shape[1] if op.product else 0)
        is_weight = largest.is_floating_point() and is_large(largest) and largest.numel() > others
        return largest if is_weight and not self.twins.has(largest) else None

    def _choose(self, op: ops.Op, bound: dict[str, Any], result: Any, scores: Twins) -> Any:
        """Top-k and the like: all twins take the same indices, which may be the candidate's at a near-tie."""
        own = result if isinstance(result, torch.Tensor) else result[1]
        indices = self._choices.settle(op.name, bound, own, scores)
        if isinstance(result, torch.Tensor):
            return indices
        dim = bound["dim"]
        along = indices if indices.ndim == bound["self"].ndim else indices.unsqueeze(dim)
        values, *twins = (source.gather(dim, along).view(indices.shape) for source in (bound["self"], *scores))
        self.twins.store(values, twins)
        if values.numel() and bound["self"].ndim:
            every, picked, picks = (
                t.detach().movedim(dim, -1) for t in (bound["self"], values.view(along.shape), along)
            )
            descending = bound.get("largest", bound.get("descending", op.name.endswith("max")))
            self._ranking = Ranking(every.clone(), picked.clone(), picks.clone(), dim, descending)
        return values, indices

    def _threshold(self, func: Any, args: Any, twins: dict[int, Twins]) -> torch.Tensor | None:
        """The result of a comparison that goes on from the latest ranking, and so is a choice like that."""
        operands = list(tensors_in(args))
        if (ranking := self._ranking) is None or len(args) != 2 or not all(map(is_inexact, operands)):
            return None
        order = 1 if operands[0].numel() >= operands[-1].numel() else -1
        scores, threshold = args[::order]

        def compare(values: torch.Tensor) -> Any:
            return func(*(values, threshold)[::order])

        if len(operands) == 2 and (count := ranking.count_above(scores, threshold)) is not None:
            return self._thresholds.settle(Threshold(compare, ranking, count, threshold, twins[id(scores)]))
        if scores.shape != ranking.scores.movedim(-1, ranking.dim).shape or not self._thresholds.has_proposals:
            return None
        limits = twins.get(id(threshold)) or [threshold] * self.twins.count
        gaps = [
            twin - limit
            for twin, limit in zip((scores.double(), *twins[id(scores)]), (threshold, *limits), strict=True)
        ]
        return self._thresholds.settle(Cutoff(compare(scores), gaps, rounding_unit(scores.dtype) * abs(threshold)))

    def _follow(self, call: Call, twins: dict[int, Any]) -> None:
        """Repeat one call in every twin, and keep what it gave."""
        op, results = call.op, call.results
        self.coarsest = narrowest(call.operands, self.coarsest)
        self.met_products |= op.product or "attention" in op.name
        if not self.met_jumps and (op.jumps or "max_pool" in op.name):
            # Only an operand that has been rounded can fall on the wrong side.
            deciding = call.operands[1:] if op.name.endswith("backward") else call.operands
            self.met_jumps = any(
                is_inexact(t) and not torch.equal(twins[id(t)][0], t.to(widest(t.dtype))) for t in deciding
            )
        if not any(is_inexact(t) for t in results) and not (self.samples and op.follows_twin):
            self.twins.resync(call.written)
            return
        self._require_room(op, [] if call.defers else results)
        truths = {key: held[0] for key, held in twins.items()}
        # An in-place op is about to overwrite the truth that the samples' errors are measured from.
        before = {key: truth.clone() for key, truth in truths.items()} if call.written and call.jumps else truths
        exact, dtype = call.repeat(truths, is_truth=True)
        if dtype != "float64":
            self.narrow[op.name] = dtype
        if not exact or not all(map(is_plain, results)):
            self.twins.resync(call.written)
            return
        computed = [exact]
        if op.name == "_to_copy" and is_inexact(source := call.operands[0]):
            self._widened = source.dtype if source.element_size() < results[0].element_size() else None
        # For some shapes and strides torch widens the operands of its attention, which is no choice of the reference.
        narrow = self._widened if op.name == "_safe_softmax" else None
        if self.samples:
            # A kernel keeps what its backward pass needs in the narrow dtype, whatever the reference keeps it in.
            kept_in = self.coarsest if self.going_backward else narrow
            computed += call.with_rounding(self.samples, twins, before, exact, kept_in)
        constants = self.twins.constants_behind(call.operands) + ops.constants_in(op, call.bound)
        for real, *values in zip(results, *computed, strict=True):
            if call.defers:
                self.twins.defer(real, values)
                continue
            if not is_inexact(real):
                if not (self.samples and op.follows_twin):
                    continue
                values[0] = real.clone()
            if any(real is target for target in call.written):
                for view, value in zip(twins[id(real)], values, strict=True):
                    if view is not value:
                        view.copy_(value)
            elif not any(real.untyped_storage() is t.untyped_storage() for t in call.operands):
                self.twins.store(real, values)
        for result in results:
            self.twins.note_constants(result, constants)

    def _require_room(self, op: ops.Op, results: Twins) -> None:
        for result in results:
            if is_plain(result) and result.numel() >= _HUGE:
                needed = 8 * result.numel() * self.twins.count
                what = f"The reference's {op.name} gives a tensor of shape {tuple(result.shape)}"
                if result.is_cuda:
                    require_gpu_memory(torch.cuda.memory_allocated(result.device) + needed, what, result.device)
                elif result.is_cpu:
                    # Pages that are mapped from a checkpoint's files are given back when memory runs short.
                    held = psutil.Process().memory_info()
                    require_memory(held.rss - getattr(held, "shared", 0) + needed, what)
