"""Which side of each clamp, threshold and mask the reference takes, and where in the model that is."""

import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parity.common import margins
from parity.trace.model import is_plain

_PLUMBING = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep)
_CALLS_MODULES = inspect.getfile(nn.Module)
# For each op, what users call it, and the arguments or numbers below and above which it acts.
_BOUNDS: dict[str, tuple[str, Any, Any]] = {
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], ("clamp", "min", "max")),
    "hardtanh": ("clamp", "min_val", "max_val"),
    "maximum": ("maximum", "other", None),
    "minimum": ("minimum", None, "other"),
    "threshold": ("threshold", "threshold", None),
    "softplus": ("threshold of the softplus", None, "threshold"),
    **{name: (name, 0.0, None) for name in ("relu", "leaky_relu", "elu", "celu", "abs")},
    **{name: (f"clamp of the {name}", -3.0, 3.0) for name in ("hardswish", "hardsigmoid")},
    "tanh": ("saturation of the tanh", -margins.SATURATED_TANH, margins.SATURATED_TANH),
}
_COMPARISONS = {"gt": torch.gt, "ge": torch.ge, "lt": torch.lt, "le": torch.le}
_MASKS = {"where": "condition", "masked_fill": "mask"}
_LOSSES = {"smooth_l1_loss": "beta", "huber_loss": "delta"}
BRANCHING = frozenset({*_BOUNDS, *_COMPARISONS, *_MASKS, *_LOSSES})


@dataclass(frozen=True)
class Branch:
    """One place where values go one of two ways. A clamp with two bounds is two of these."""

    what: str
    module: str
    line: str
    """The file and line of the user's code, unless the module is one of torch's."""
    instruction: int

    def __str__(self) -> str:
        return f"the {self.what}" + (f" in {self.module}" if self.module else f" at {self.line}" if self.line else "")

    def never(self, side: bool) -> str:
        """In words, that no value went this way."""
        if self.what in ("comparison", "mask"):
            return f"{self} was never {str(side).lower()}"
        return f"{self} {'never' if side else 'always'} acted"


Counts = dict[tuple[Branch, bool], int]
"""How many elements took each side of each branch that was met."""


class Branches:
    def __init__(self, modules: Mapping[str, nn.Module], only_in_modules: bool = False) -> None:
        """`only_in_modules` leaves out the code around the model, such as that of an optimizer."""
        self._names = {id(module): name for name, module in reversed([*modules.items()])}
        self._only_in_modules = only_in_modules
        self.counts: Counts = {}

    def see(self, op: str, bound: Mapping[str, Any]) -> list[Branch]:
        """Count one call of an op in `BRANCHING`, before it runs."""
        tensors = [value for value in bound.values() if isinstance(value, torch.Tensor)]
        if not all(is_plain(t) and not t.is_complex() for t in tensors) or (place := self._place()) is None:
            return []
        met = []
        for what, taken in _conditions(op, bound):
            met.append(branch := Branch(what, *place))
            count = int(taken.count_nonzero())
            for side, elements in ((True, count), (False, taken.numel() - count)):
                self.counts[branch, side] = self.counts.get((branch, side), 0) + elements
        return met

    def _place(self) -> tuple[str, str, int] | None:
        """Hooks would tell which module is running too, but torch takes other paths in a module that has some."""
        frame, line, instruction = inspect.currentframe(), "", 0
        while (frame := frame and frame.f_back) is not None:
            file = frame.f_code.co_filename
            if file == _CALLS_MODULES and id(module := frame.f_locals.get("self")) in self._names:
                return self._names[id(module)], line, instruction
            if file.startswith(_PLUMBING[1]) and frame.f_code.co_name in ("_call", "call"):
                break
            if not line and not file.startswith(_PLUMBING):
                line, instruction = f"{os.path.basename(file)}:{frame.f_lineno}", frame.f_lasti
        return None if self._only_in_modules else ("", line, instruction)


def _conditions(op: str, bound: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    if op in _MASKS:
        yield "mask", bound[_MASKS[op]]
    elif op in _COMPARISONS:
        # A comparison of single integers is a library's check of its arguments.
        if (taken := _COMPARISONS[op](bound["self"], bound["other"])).ndim or bound["self"].is_floating_point():
            yield "comparison", taken
    elif op in _LOSSES:
        yield "linear part of the loss", (bound["self"] - bound["target"]).abs() > bound[_LOSSES[op]]
    else:
        what, *limits = _BOUNDS[op]
        low, high = (bound.get(limit) if isinstance(limit, str) else limit for limit in limits)
        values = bound["self"] * bound["beta"] if op == "softplus" else bound["self"]
        if op == "tanh":
            values, low = values.abs(), None
        has_both = _is_in_range(low) and _is_in_range(high)
        if _is_in_range(low):
            yield f"lower {what}" if has_both else what, values < low
        if _is_in_range(high):
            yield f"upper {what}" if has_both else what, values > high


def _is_in_range(limit: Any) -> bool:
    """A bound at the end of a dtype's range only guards against overflow."""
    return limit is not None and (isinstance(limit, torch.Tensor) or abs(limit) < margins.OVERFLOW_GUARD)
