"""At a kink, and at a tied maximum, several gradients are valid. This lets the reference take another one of them.

A place where a call meets such a point is a site, such as "relu at its point 0". `conventions` says which gradient to
take at a kind of site, or at one site by its number. Only elements that lie on the point are affected.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from parity.common import margins
from parity.common.torch_internals import without_dispatch_modes
from parity.trace.model import is_plain

SLOPES, TIES, FLIPS = ("left", "right", "between"), ("first", "last", "even"), ("flipped",)
EVERY_KINK = "every kink"
_HARD_GATES = ("hardsigmoid", "hardswish")
# The further conventions of a hard gate: a side, and by how many representable numbers its kink has moved.
_MOVES = {
    f"{side}, moved by {count}": (side, sign * count)
    for side, sign in (("left", 1), ("right", -1))
    for count in range(1, margins.KINK_MOVE + 1)
}
# For each function, the names and defaults of its arguments after the first that are kinks, or the kinks themselves.
_KINKS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["relu", "abs", "absolute", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu"], (0.0,)),
    **dict.fromkeys(_HARD_GATES, (-3.0, 3.0)),
    **dict.fromkeys(["clamp", "clip"], (("min", None), ("max", None))),
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin", "max", "min"], (("other", None),)),
    "relu6": (0.0, 6.0),
    "hardtanh": (("min_val", -1.0), ("max_val", 1.0)),
    "clamp_min": (("min", None),),
    "clamp_max": (("max", None),),
    "threshold": (("threshold", None),),
    "softshrink": (("lambd", 0.5),),
    "l1_loss": (("target", None),),
}
# A kink that is written with `where` or a mask may give its point to either side.
_FLIPPED = {"gt": torch.ge, "ge": torch.gt, "lt": torch.le, "le": torch.lt}


class _Taken(NamedTuple):
    """The elements `at` a kink take the gradient of one `side`. `beside` has a place on each side of the kink."""

    at: torch.Tensor
    side: str
    beside: dict[str, Any]


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, grad


def _with_gradient_of(value: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _WithGradientOf.apply(value.detach(), surrogate)  # type: ignore[no-untyped-call]
    return result


def _argument(args: tuple[Any, ...], kwargs: Mapping[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


class Conventions(TorchFunctionMode):
    def __init__(self, conventions: Mapping[str, str]) -> None:
        super().__init__()
        self._conventions = conventions
        self.sites: list[tuple[str, tuple[str, ...]]] = []
        """The kind of each site that was met, with the conventions that it can follow."""

    def _convention(self, kind: str, options: tuple[str, ...]) -> str | None:
        self.sites.append((kind, options))
        keys = (str(len(self.sites) - 1), kind, EVERY_KINK)
        return next((found for key in keys if (found := self._conventions.get(key)) in options), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        x = args[0] if args else None
        trained = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in (*args, *kwargs.values()))
        if not (trained and isinstance(x, torch.Tensor) and is_plain(x) and x.is_floating_point() and x.numel()):
            return func(*args, **kwargs)
        other = _argument(args, kwargs, 1, "other")
        if name in ("amax", "amin") or (name in ("max", "min") and not isinstance(other, torch.Tensor)):
            return self._extreme(name, func(*args, **kwargs), x, _argument(args, kwargs, 1, "dim"))
        if name.startswith("max_pool"):
            return self._extreme(name, func(*args, **kwargs), *_windows(int(name[8]), args, kwargs))
        if name in _FLIPPED and bool((x == other).any()) and self._convention(f"{name} at equality", FLIPS):
            return _FLIPPED[name](x, other)
        if name not in _KINKS:
            return func(*args, **kwargs)
        points = [
            _argument(args, kwargs, position, *point) if isinstance(point, tuple) else point
            for position, point in enumerate(_KINKS[name], start=1)
        ]
        points += [-points[0]] if name == "softshrink" else []
        return self._kink(name, lambda x: func(x, *args[1:], **kwargs), x, points)

    def _kink(self, name: str, call: Callable[[torch.Tensor], Any], x: torch.Tensor, points: list[Any]) -> Any:
        """The value at `x`, with the gradient that `call` has a little to one side of its kinks, or on both."""
        find = self._near_point if name in _HARD_GATES else self._at_point
        with without_dispatch_modes():
            found = [find(f"{name} at its point {n}", x, point) for n, point in enumerate(points) if point is not None]
        chosen = [taken for taken in found if taken]
        if not chosen:
            return call(x)
        copy = x.clone()
        value = call(copy)
        surrogates = []
        for between in ("left", "right"):
            with without_dispatch_modes():
                nudged = x.detach().expand(chosen[0].at.shape)
                for at, side, beside in chosen:
                    nudged = nudged.where(~at, beside[side.replace("between", between)])
            surrogates.append(call(_with_gradient_of(nudged, x.expand(nudged.shape)).clone()))
        result = _with_gradient_of(value, (surrogates[0] + surrogates[1]) / 2)
        return x.copy_(result) if value is copy else result

    def _at_point(self, kind: str, x: torch.Tensor, point: Any) -> _Taken | None:
        at = x == point
        if not (at.any() and (side := self._convention(kind, SLOPES))):
            return None
        info, value = torch.finfo(x.dtype), x.detach()
        step = 8 * (value.abs() * info.eps + info.tiny)
        return _Taken(at, side, {"left": value - step, "right": value + step})

    def _near_point(self, kind: str, x: torch.Tensor, point: float) -> _Taken | None:
        """For a hard gate, whose kink may have moved."""
        spacing = 2 * torch.finfo(x.dtype).eps  # That of the numbers around 3.
        places = (x - point) / spacing
        is_near = (places.abs() <= margins.KINK_MOVE).any()
        if not (is_near and (convention := self._convention(kind, (*SLOPES, *_MOVES)))):
            return None
        side, move = _MOVES.get(convention, (convention, 0))
        at = (min(move, 0) <= places) & (places <= max(move, 0))
        return _Taken(at, side, {"left": point - spacing, "right": point + spacing})

    def _extreme(self, name: str, result: Any, x: torch.Tensor, dim: Any) -> Any:
        """`result`, whose gradient goes to the first or the last of the tied elements, or evenly to all."""
        given = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
        dims = sorted(d % x.ndim for d in given) if x.ndim else []
        rows = x.movedim(dims, list(range(-len(dims), 0))).reshape(-1, math.prod(x.shape[d] for d in dims))
        value = result[0] if isinstance(result, tuple) else result
        if len(rows) < value.numel():
            return result
        with without_dispatch_modes():
            tied = rows == (rows.amin(1, True) if "min" in name else rows.amax(1, True))
            convention = self._convention(f"{name} at a tie", TIES) if (tied.sum(1) > 1).any() else None
            if convention is None or len(rows) != value.numel():
                return result
            order = tied.cumsum(1)
            takes = tied if convention == "even" else tied & (order == (1 if convention == "first" else order[:, -1:]))
        surrogate = rows.where(takes, 0.0).sum(1) / takes.sum(1).clamp(min=1)
        value = _with_gradient_of(value, surrogate.view(value.shape))
        return type(result)((value, *result[1:])) if isinstance(result, tuple) else value


def _windows(count: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, list[int]]:
    """The windows that a max-pooling over `count` dims looks at, and the dims that run along a window."""

    def setting(position: int, name: str, default: Any) -> list[int]:
        value = _argument(args, kwargs, position, name) or default
        return [value] * count if isinstance(value, int) else (list(value) * count)[:count]

    x, kernel = args[0], setting(1, "kernel_size", 1)
    settings = zip(
        kernel, setting(2, "stride", kernel), setting(3, "padding", 0), setting(4, "dilation", 1), strict=True
    )
    for dim, (size, stride, padding, dilation) in enumerate(settings, start=x.ndim - count):
        span = (size - 1) * dilation + 1
        spare = -(x.shape[dim] + 2 * padding - span) % stride if _argument(args, kwargs, 5, "ceil_mode") else 0
        x = torch.nn.functional.pad(x.movedim(dim, -1), (padding, padding + spare), value=-math.inf).movedim(-1, dim)
        x = x.unfold(dim, span, stride)[..., ::dilation]
    return x, list(range(-count, 0))
