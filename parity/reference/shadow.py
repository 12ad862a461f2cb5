"""Run the reference in its own dtypes and, op by op beside it, in float64.

Each floating tensor gets *lanes*: float64 twins that go through the same ops. Lane 0 is the truth. Each other lane
adds rounding errors of its own, by the unit of the dtype that the op really ran in. Python code sees only the real
tensors, so casts, captured tensors and `finfo` behave as they always do, and all lanes share the real run's control
flow, indices and random numbers.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from parity.limits import require_memory
from parity.observations.subject import is_plain
from parity.reference import ops
from parity.reference.choices import Choices
from parity.reference.cuts import COMPARISONS, Cut, Cuts, Ranking
from parity.reference.jitter import Jitter

Lanes = list[torch.Tensor]
# A step, such as a ReLU's gradient, is crossed only by the rare large error. A lane's error is multiplied by this
# where it meets one, so that a few draws cross every step that a correct candidate might.
_REACH = 3.0
_LARGE, _HUGE = 2**16, 2**22


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_substitute(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor | torch.dtype) else value


@dataclass
class _Twin:
    """The lanes of one storage, each flat and laid out like it, so that views of it need no work."""

    dtype: torch.dtype
    nbytes: int
    lanes: Lanes
    narrowed: torch.dtype | None = None
    """The narrower dtype that it was cast to. A kernel may keep only that copy for its backward pass."""


class Shadow(TorchDispatchMode):
    def __init__(self, jitters: Sequence[Jitter], choices: Choices, cuts: Cuts, persist: bool) -> None:
        """`persist` says to try narrower dtypes for an op that has no float64 kernel."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.jitters, self._choices, self._persist = jitters, choices, persist
        self._cuts = cuts
        self._ranking: Ranking | None = None
        self._twins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Twin] = weakref.WeakKeyDictionary()
        self.numbers: dict[float, list[float]] = {}
        """The lanes of each value that left as a Python number."""
        self.narrow: dict[str, str] = {}
        """The ops that did not run in float64, with the dtype that they ran in."""
        self.random: set[str] = set()
        self.met_steps = False
        self.going_backward = False
        self._spared: dict[torch.UntypedStorage, torch.UntypedStorage | None] = {}

    @contextlib.contextmanager
    def sparing(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Be active, and afterwards undo what any op wrote into these `weights`."""
        self._spared = dict.fromkeys(weight.untyped_storage() for weight in weights)
        try:
            with self:
                yield
        finally:
            for storage, saved in self._spared.items():
                if saved is not None:
                    storage.copy_(saved)

    @staticmethod
    def paused() -> contextlib.AbstractContextManager[None]:
        manager: contextlib.AbstractContextManager[None] = _disable_current_modes()
        return manager

    def read(self, tensor: torch.Tensor) -> Lanes:
        """The lanes of `tensor`. One that no op has rounded, such as a weight, is its own truth."""
        return self._views(tensor) or [tensor.detach().to(_wide(tensor.dtype), copy=True)] * (1 + len(self.jitters))

    def disturb(self, tensor: torch.Tensor, how: Callable[[Jitter, torch.Tensor], torch.Tensor]) -> None:
        """Add declared noise to the jittered lanes of `tensor`."""
        with self.paused():
            for jitter, lane in zip(self.jitters, self._writable(tensor)[1:], strict=True):
                lane.copy_(how(jitter, lane))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = ops.describe(func), kwargs or {}
        if op.passive:
            return func(*args, **kwargs)
        operands = list(_tensors([args, list(kwargs.values())]))
        bound = op.bind(args, kwargs)
        written = list(_tensors([bound[name] for name in op.written]))
        for storage in [t.untyped_storage() for t in written if self._spared and is_plain(t)]:
            if self._spared.get(storage, storage) is None:
                self._spared[storage] = storage.clone()
        draws, plain = op.draws(bound), all(map(is_plain, operands))
        if draws:
            self.random.add(op.name)
        if (
            not plain
            or (draws and op.name != "native_dropout")
            or not any(is_inexact(t) or self._views(t) for t in operands)
        ):
            if not plain and any(self._views(t) for t in operands):
                self.narrow[op.name] = "its own dtype"
            result = func(*args, **kwargs)
            self._resync(written)
            return result
        lanes = {id(t): self._writable(t) for t in written if is_inexact(t) or op.follows_lane}
        for t in operands:
            if id(t) not in lanes and (is_inexact(t) or (op.follows_lane and self._views(t))):
                lanes[id(t)] = self.read(t)
        # Lanes must not write into the real run's integer tensors.
        unfollowed = [t for t in written if id(t) not in lanes]
        lanes |= {id(t): [t.clone() for _ in range(1 + len(self.jitters))] for t in unfollowed}
        result = func(*args, **kwargs)
        self._resync(unfollowed)
        if op.name == "_local_scalar_dense" and isinstance(result, float):
            self.numbers[result] = [lane.item() for lane in lanes[id(args[0])]]
        elif op.name in ops.CHOICES and bound.keys() & {"dim"} and not written and id(args[0]) in lanes:
            result = self._choose(op, bound, result, lanes[id(args[0])])
        elif op.name in COMPARISONS and not written and (mask := self._cut(func, operands, lanes)) is not None:
            result = mask
        elif op.name == "native_dropout":
            scale = result[1].double() / (1 - bound["p"]) if bound["p"] < 1 else 0.0
            self._store(result[0], [lane * scale for lane in lanes[id(args[0])]])
        elif lanes:
            self._follow(
                _Call(func, op, args, kwargs, bound, operands, written, list(_tensors(result)) or written), lanes
            )
        return result

    def _choose(self, op: ops.Op, bound: dict[str, Any], result: Any, scores: Lanes) -> Any:
        """Top-k and the like: all lanes take the same indices, which may be the candidate's at a near-tie."""
        own = result if isinstance(result, torch.Tensor) else result[1]
        indices = self._choices.settle(op.name, bound, own, scores)
        if isinstance(result, torch.Tensor):
            return indices
        dim = bound["dim"]
        along = indices if indices.ndim == bound["self"].ndim else indices.unsqueeze(dim)
        values, *lanes = (source.gather(dim, along).view(indices.shape) for source in (bound["self"], *scores))
        self._store(values, lanes)
        if values.numel() and bound["self"].ndim:
            every, picked, picks = (
                t.detach().movedim(dim, -1) for t in (bound["self"], values.view(along.shape), along)
            )
            descending = bound.get("largest", bound.get("descending", op.name.endswith("max")))
            self._ranking = Ranking(every.clone(), picked.clone(), picks.clone(), dim, descending)
        return values, indices

    def _cut(self, func: Any, operands: Lanes, lanes: dict[int, Lanes]) -> torch.Tensor | None:
        """The result of a comparison, if it is one of scores with a value that their latest ranking returned."""
        if (ranking := self._ranking) is None or len(operands) != 2 or not all(map(is_inexact, operands)):
            return None
        order = 1 if operands[0].numel() >= operands[1].numel() else -1
        scores, threshold = operands[::order]
        if (count := ranking.count_above(scores, threshold)) is None:
            return None
        cut = Cut(lambda values: func(*(values, threshold)[::order]), ranking, count, threshold, lanes[id(scores)])
        return self._cuts.settle(cut)

    def _follow(self, call: _Call, lanes: dict[int, Lanes]) -> None:
        """Repeat one call in every lane, and keep what it gave."""
        op, results = call.op, call.results
        self.met_steps |= op.step or "max_pool" in op.name
        if not any(is_inexact(t) for t in results) and not (self.jitters and op.follows_lane):
            self._resync(call.written)
            return
        self._require_room(op, results)
        truths = {key: held[0] for key, held in lanes.items()}
        # An in-place op is about to overwrite the truth that the other lanes' errors are measured from.
        before = {key: truth.clone() for key, truth in truths.items()} if call.written and call.steps else truths
        computed = [self._compute(call, truths)]
        if computed[0] is None or not all(map(is_plain, results)):
            self._resync(call.written)
            return
        rounds = [
            bool(self.jitters) and call.rounds(real, truth) for real, truth in zip(results, computed[0], strict=True)
        ]
        floats = [t for t in call.operands if is_inexact(t)]
        sums = bool(self.jitters and floats) and not (op.exact or op.elementwise) and any(map(is_inexact, results))
        terms = ops.terms(op, floats, results, call.bound) if sums else 1.0
        jittered = call.terms_to_jitter(floats) if sums else []
        kept = {id(t): self._kept_in(t) for t in jittered}
        if op.name == "_to_copy" and rounds[0] and not self.going_backward and self._views(floats[0]):
            self._twins[floats[0].untyped_storage()].narrowed = results[0].dtype
        for index, jitter in enumerate(self.jitters, start=1):
            given = {key: held[index] for key, held in lanes.items()}
            values = dict(given)
            # A sum errs by the size of its terms, not of its result, so the terms are jittered too.
            for t in jittered:
                unit = jitter.unit(kept[id(t)], terms, op.product) / math.sqrt(min(len(jittered), 2))
                values[id(t)] = jitter.round(values[id(t)], kept[id(t)], unit)
            _reach_steps(call, before, values, -1 if index % 2 else 1)
            # An op may refuse jittered operands, such as a probability above 1.
            lane = self._compute(call, values, False) or self._compute(call, given, False) or computed[0]
            if op.name == "_log_softmax":
                scores = values[id(floats[0])]
                lane = [lane[0] + jitter.of_normalizer(scores, call.bound["dim"], results[0].dtype)]
            lane = [
                jitter.round(value, real.dtype, jitter.unit(real.dtype, terms)) if rounded else value
                for real, value, rounded in zip(results, lane, rounds, strict=True)
            ]
            computed.append([_within_one(value, mirrored=bool(index % 2)) for value in lane] if op.bounded else lane)
        for real, *values_ in zip(results, *computed, strict=True):
            if not is_inexact(real):
                if not (self.jitters and op.follows_lane):
                    continue
                values_[0] = real.clone()
            if any(real is target for target in call.written):
                for view, value in zip(lanes[id(real)], values_, strict=True):
                    if view is not value:
                        view.copy_(value)
            elif not any(real.untyped_storage() is t.untyped_storage() for t in call.operands):
                self._store(real, values_)

    def _require_room(self, op: ops.Op, results: Lanes) -> None:
        for result in results:
            if result.is_cpu and is_plain(result) and result.numel() >= _HUGE:
                needed = psutil.Process().memory_info().rss + 8 * result.numel() * (1 + len(self.jitters))
                require_memory(needed, f"The reference's {op.name} gives a tensor of shape {tuple(result.shape)}")

    def _kept_in(self, tensor: torch.Tensor) -> torch.dtype:
        twin = self._twins.get(tensor.untyped_storage()) if self.going_backward else None
        return twin.narrowed if twin is not None and twin.narrowed is not None else tensor.dtype

    def _compute(self, call: _Call, values: dict[int, torch.Tensor], is_truth: bool = True) -> Any:
        """The call's results on one lane's `values`, in the widest dtype that the op accepts, or None."""
        name, narrowed = call.op.name, self.narrow if is_truth else {}
        narrow = {"float32": lambda d: torch.promote_types(d, torch.float32), "its own dtype": lambda d: d}
        for label, widen in ({"float64": _wide} | (narrow if self._persist else {})).items():
            try:
                results = call.repeat(values, lambda d, widen=widen: widen(d) if _wide(d) != d else d)  # type: ignore[misc]
            except (RuntimeError, TypeError, ValueError, AssertionError):
                continue
            if [t.shape for t in results] == [t.shape for t in call.results] or "attention" in name or "norm" in name:
                if label != "float64":
                    narrowed[name] = label
                return [t.to(_wide(t.dtype)) for t in results]
        narrowed[name] = "its own dtype"
        return None

    def _views(self, tensor: torch.Tensor) -> Lanes | None:
        twin = self._twins.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if twin is None or twin.nbytes != tensor.untyped_storage().nbytes():
            return None
        flats = twin.lanes
        if twin.dtype != tensor.dtype:
            if twin.dtype.to_real() != tensor.dtype.to_real():  # The bits are being read as another dtype.
                return None
            flats = [
                flat[: len(flat) // 2 * 2 if tensor.is_complex() else None].view(_wide(tensor.dtype)) for flat in flats
            ]
        views = [flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()) for flat in flats]
        return [
            view.conj() if tensor.is_conj() else torch._neg_view(view) if tensor.is_neg() else view for view in views
        ]

    def _writable(self, tensor: torch.Tensor) -> Lanes:
        """The lanes of `tensor`, as views that an in-place op can write through."""
        if self._views(tensor) is None:
            storage = tensor.untyped_storage()
            whole = tensor.detach().as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            flats = [whole.to(_wide(tensor.dtype), copy=True) for _ in range(1 + len(self.jitters))]
            self._twins[storage] = _Twin(tensor.dtype, storage.nbytes(), flats)
        return self.read(tensor)

    def _store(self, tensor: torch.Tensor, lanes: Lanes) -> None:
        if tensor.numel() == 0 or any(lane.shape != tensor.shape for lane in lanes):
            return
        storage = tensor.untyped_storage()
        length, layout = (
            storage.nbytes() // tensor.element_size(),
            (tensor.shape, tensor.stride(), tensor.storage_offset()),
        )
        flats: Lanes = []
        for lane in lanes:
            fits = (lane.stride(), lane.storage_offset(), lane.numel()) == (*layout[1:], length)
            if fits and lane is not tensor and not any(lane.data_ptr() == flat.data_ptr() for flat in flats):
                flats.append(lane.as_strided((length,), (1,), 0))
            else:
                flats.append(lane.new_zeros(length))
                flats[-1].as_strided(*layout).copy_(lane)
        self._twins[storage] = _Twin(tensor.dtype, storage.nbytes(), flats)

    def _resync(self, tensors: Sequence[torch.Tensor]) -> None:
        """Take the real values for all lanes, in tensors that were written where the lanes could not follow."""
        for tensor in tensors:
            views = self._views(tensor)
            for view in views or ():
                view.copy_(tensor)
            if views is None and is_plain(tensor):
                self._twins.pop(tensor.untyped_storage(), None)


@dataclass
class _Call:
    """One op as the real run called it."""

    func: Any
    op: ops.Op
    args: Sequence[Any]
    kwargs: dict[str, Any]
    bound: dict[str, Any]
    operands: list[torch.Tensor]
    written: list[torch.Tensor]
    results: list[torch.Tensor]

    @property
    def steps(self) -> bool:
        to_integer = self.op.name == "_to_copy" and not is_inexact(self.results[0])
        return self.op.step or to_integer or self.op.name == "relu"

    def terms_to_jitter(self, floats: list[torch.Tensor]) -> list[torch.Tensor]:
        """Either factor of a product can carry the error of its terms, so a large weight matrix is spared."""
        read = [t for t in floats if not any(t is target for target in self.written)]
        largest = max(read, key=torch.Tensor.numel, default=None)
        if self.op.product and len(read) > 1 and largest is not None and largest.numel() > _LARGE:
            return [t for t in read if t is not largest] or read
        return read

    def repeat(self, values: dict[int, torch.Tensor], widen: Callable[[torch.dtype], torch.dtype]) -> Lanes:
        def change(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return widen(value)
            return values[id(value)].to(widen(value.dtype)) if id(value) in values else value

        args = _substitute(self.args, change)
        if self.bound.get("half_to_float"):
            args[-1] = False
        result = self.func(*args, **{name: _substitute(value, change) for name, value in self.kwargs.items()})
        return list(_tensors(result)) or [values[id(target)] for target in self.written]

    def rounds(self, real: torch.Tensor, truth: torch.Tensor) -> bool:
        """Whether this result of the call carries a rounding error of its own."""
        if not is_inexact(real):
            return False
        if self.op.exact:
            accumulates = bool(self.bound.get("accumulate"))
            narrows = any(
                is_inexact(t) and torch.finfo(t.dtype).eps < torch.finfo(real.dtype).eps for t in self.operands
            )
            if not (accumulates or narrows):
                return False
        # Arithmetic on positions, masks and powers of two comes out exact. A few elements may do so by chance.
        exact = self.op.elementwise and torch.equal(real.to(truth.dtype), truth) and real.dtype != truth.dtype
        return not (exact and (real.numel() >= 16 or (not real.is_complex() and torch.equal(truth, truth.round()))))


def _within_one(values: torch.Tensor, mirrored: bool) -> torch.Tensor:
    """Errors that lead past 1 in size end there, as when a kernel saturates, or are `mirrored` and keep their size."""
    if values.is_complex():
        return values
    inside = values.clamp(-1, 1)
    return inside + (inside - values) if mirrored else inside


def _reach_steps(call: _Call, truths: dict[int, torch.Tensor], values: dict[int, torch.Tensor], sign: int) -> None:
    """Enlarge a lane's error in the operands that decide on which side of a step an element falls."""
    op = call.op
    if not call.steps:
        return
    for operand in call.operands[1:] if op.name.endswith("backward") else call.operands:
        if operand.is_floating_point():
            truth, value = truths[id(operand)], values[id(operand)]
            far = torch.lerp(truth, value, sign * _REACH).where(value != truth, value)
            # A ReLU's gradient reads its output, so the sign must change here, and nothing else should.
            values[id(operand)] = value.abs() * far.sign() if op.name == "relu" else far
