"""Leaves the objects that a user's training functions reach as they were found."""

import contextlib
import copy
from collections.abc import Iterable, Iterator

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from parity.trace.capture import reachable
from parity.trace.model import Model

_STATEFUL = (Optimizer, LRScheduler, torch.amp.GradScaler)


@contextlib.contextmanager
def borrowing(functions: Iterable[object], subject: Model) -> Iterator[None]:
    """Each run must start from the same state, also that of a global `GradScaler` or of an optimizer in a closure."""
    functions = list(functions)
    found = list(reachable(functions, _STATEFUL)[0].values())
    found += [one.optimizer for one in found if isinstance(one, LRScheduler)]
    weights = [p for one in found if isinstance(one, Optimizer) for g in one.param_groups for p in g["params"]]
    outside = Model(functions, given=True)  # type: ignore[arg-type]
    own = list(subject.state().values())
    # The copies must go on referring to the weights, and to each other.
    memo: dict[int, object] = {id(kept): kept for kept in (*found, *weights)}
    originals = {id(one): (one, vars(one).copy()) for one in found}.values()
    try:
        for one, attributes in originals:
            vars(one).update(copy.deepcopy(attributes, memo))
        with outside.borrowed(own):
            yield
    finally:
        for one, attributes in originals:
            vars(one).clear()
            vars(one).update(attributes)
