"""Steps a loop's learning rate schedulers on their own, far beyond the few steps that are trained."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from parity.trace.capture import reachable
from parity.trace.training.checkpoints import named_parts

_SHORTEST, _LONGEST = 1_000, 1_000_000
_DEEPEST = 6


class _HandWritten:
    """Lets an object that holds an optimizer and has a `step` stand for a scheduler, by counting the calls of that."""

    def __init__(self, owner: Any, optimizer: Optimizer, undo: contextlib.ExitStack) -> None:
        self.owner, self.optimizer, self.last_epoch = owner, optimizer, 0
        self.is_stepping = False
        step = type(owner).step

        def counted(this: Any, *args: Any, **kwargs: Any) -> Any:
            if this is not owner:
                return step(this, *args, **kwargs)
            self.last_epoch += 1
            with patch.object(self, "is_stepping", True):
                return step(this, *args, **kwargs)

        self.steps_alone = all(p.default is not p.empty for p in inspect.signature(owner.step).parameters.values())
        undo.enter_context(patch.object(type(owner), "step", counted))

    def step(self) -> None:
        self.owner.step()

    @classmethod
    def among(cls, parts: Iterable[Any], undo: contextlib.ExitStack) -> Iterator["_HandWritten"]:
        for part in parts:
            held = _attributes(part)
            optimizer = next((value for value in held if isinstance(value, Optimizer)), None)
            is_known = isinstance(part, Optimizer) or any(isinstance(one, LRScheduler) for one in (part, *held))
            if optimizer and not is_known and inspect.isfunction(getattr(type(part), "step", None)):
                yield cls(part, optimizer, undo)


class Schedules:
    def __init__(self, prepared: Any, take_step: Any, undo: contextlib.ExitStack) -> None:
        """`prepared` is what the optimizer function returned. A scheduler in it may be wrapped, as accelerate does."""
        self._prepared, self._take_step = prepared, take_step
        parts = prepared.values() if isinstance(prepared, Mapping) else prepared
        self._hand_written = list(_HandWritten.among(parts if isinstance(parts, Iterable) else [prepared], undo))
        self._paces: dict[int, int] = {}
        """For each scheduler, the most steps that it has taken in one step of training."""
        self._before: dict[int, int] = {}
        self._leads: dict[int, int] = {}
        """For each scheduler, the steps that it took in the latest step of training before the optimizer's."""

    @property
    def has_unknown(self) -> bool:
        return not all(one.steps_alone for one in self._hand_written)

    def _schedulers(self) -> list[Any]:
        """Those that a chain or a sequence holds are stepped through that."""
        parts = list(named_parts(self._prepared).values())
        inner = [value for part in parts if not isinstance(part, LRScheduler) for value in _attributes(part)]
        found = [*parts, *inner, *reachable(self._take_step, (LRScheduler,))[0].values()]
        schedulers = {id(one): one for one in found if isinstance(one, LRScheduler)}.values()
        held = {id(member) for one in schedulers for member in _members(one)}
        return [one for one in schedulers if id(one) not in held] + [h for h in self._hand_written if h.steps_alone]

    def _positions(self) -> dict[int, int]:
        return {number: _position(scheduler) for number, scheduler in enumerate(self._schedulers())}

    def before_step(self) -> None:
        self._before = self._positions()

    def at_update(self) -> None:
        for one in self._hand_written:  # One that steps the optimizer too is no mere scheduler.
            one.steps_alone &= not one.is_stepping
        self._leads = {number: max(at - self._before.get(number, at), 0) for number, at in self._positions().items()}

    def after_step(self) -> None:
        for number, position in self._positions().items():
            self._paces[number] = max(self._paces.get(number, 0), position - self._before.get(number, position))

    def horizon(self) -> int:
        """Twice the largest count in any scheduler, since that is where it decays, restarts or ends."""
        counts = [n for one in self._schedulers() for n in _numbers(one, _DEEPEST) if n <= _LONGEST]
        return max(int(min(2 * max(counts), _LONGEST + _SHORTEST)), _SHORTEST) if counts else 0

    @property
    def advances(self) -> bool:
        return any(self._paces.values())

    def forecast(self, groups: Mapping[str, dict[str, Any]], steps: int) -> dict[str, torch.Tensor]:
        """The rate of each weight in the next `steps` steps, or up to the schedule's end. `groups` are the weights'.

        If no scheduler was stepped in training, they are taken to be stepped elsewhere, as once in each epoch.
        """
        schedulers = self._schedulers()
        paces = [self._paces.get(number, 0) if self.advances else 1 for number in range(len(schedulers))]
        scheduled = {id(group): group for one in schedulers for group in one.optimizer.param_groups}
        rates: list[list[float]] = []

        def advance(counts: list[int]) -> None:
            for scheduler, count in zip(schedulers, counts, strict=True):
                for _ in range(count):
                    # A loss that never improves shows all that a scheduler for plateaus does.
                    scheduler.step(*([1.0] if isinstance(scheduler, ReduceLROnPlateau) else []))

        with warnings.catch_warnings(action="ignore"):
            try:
                # A loop that steps its scheduler before its optimizer has yet to do so for the next update.
                advance([self._leads.get(number, 0) for number in range(len(schedulers))])
                while len(rates) < steps and not any(map(_has_ended, schedulers)):
                    rates.append([float(group["lr"]) for group in scheduled.values()])
                    advance(paces)
            except (ValueError, LookupError, ArithmeticError):  # It was stepped past its end.
                pass
        table = torch.tensor(rates, dtype=torch.float64).view(len(rates), len(scheduled))
        columns = {key: table[:, number].clone() for number, key in enumerate(scheduled)}
        return {name: columns[id(group)] for name, group in groups.items() if id(group) in columns}


def _attributes(value: object) -> list[Any]:
    return list(getattr(value, "__dict__", {}).values())


def _members(scheduler: LRScheduler) -> list[LRScheduler]:
    inner = getattr(scheduler, "_schedulers", ())
    return [found for member in inner for found in (member, *_members(member))]


def _position(scheduler: LRScheduler) -> int:
    """A chain keeps no count of its own."""
    return next((one.last_epoch for one in (scheduler, *_members(scheduler)) if hasattr(one, "last_epoch")), 0)


def _has_ended(scheduler: LRScheduler) -> bool:
    """Past its declared length a schedule means nothing, and one cosine may rise again where another stays down."""
    last = [scheduler, *_members(scheduler)][-1]
    return bool(_position(last) > getattr(last, "T_max", getattr(last, "total_steps", math.inf) - 1))


def _numbers(value: Any, depth: int) -> Iterator[float]:
    """The numbers that a scheduler holds, also in the code and the closure of a function that it calls."""
    inner: Any = ()
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, Mapping):
        inner = (*value.keys(), *value.values())
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, functools.partial):
        inner = (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        inner = (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        inner = (value.__code__.co_consts, value.__defaults__, closure.nonlocals, closure.globals)
    elif not (isinstance(value, Optimizer | torch.nn.Module | type) or inspect.ismodule(value)):
        inner = (*_attributes(value), *(one for one in vars(type(value)).values() if inspect.isfunction(one)))
    for part in inner if depth else ():
        yield from _numbers(part, depth - 1)
