"""Record which experts the candidate sends each token to, in the same run that is judged."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parity.adapter import Execution, Observation, RunError

# How transformers names the modules that choose a token's experts.
_ROUTER_CLASSES = ("Router", "Gate", "Gating")


class _Log:
    def __init__(self) -> None:
        self.routes: list[torch.Tensor] = []
        self._hooked = False

    def add(self, experts: torch.Tensor, hooked: bool) -> None:
        local = (experts.to_local() if hasattr(experts, "to_local") else experts).detach().clone()
        # A layer may report what a hook on its router has just seen, or the other way round.
        if self.routes and hooked != self._hooked and _same_routes(self.routes[-1], local):
            return
        self.routes.append(local)
        self._hooked = hooked


def _same_routes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.device == other.device and torch.equal(one.flatten().long(), other.flatten().long())


_log: ContextVar[_Log | None] = ContextVar("parity_moe routes", default=None)


def record_routes(experts: torch.Tensor) -> None:
    """Call this in a candidate's forward pass, with the expert indices of shape (..., top_k), or (...) for top-1.

    It does nothing outside the `MoE` backend.
    """
    log = _log.get()
    if log is None:
        return
    if not isinstance(experts, torch.Tensor) or experts.is_floating_point() or not experts.ndim:
        raise RunError(f"record_routes takes the integer tensor of each token's experts, not {experts!r:.80}.")
    log.add(experts, hooked=False)


class RoutedExecution(Execution):
    """`routers` are patterns of module names. With None, routers are recognised by their classes."""

    def __init__(self, *args: Any, routers: Sequence[str] | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._routers = routers

    def earlier_calls(self) -> None:
        """These run with the same hooks as the call that is judged, but their routes are not kept."""
        with contextlib.ExitStack() as hooks:
            if self._routers is None or self._routers:
                self._install(_Log(), hooks)
            super().earlier_calls()

    def forward(self) -> Observation:
        if self._routers is not None and not self._routers:
            return super().forward()
        log = _Log()
        with contextlib.ExitStack() as hooks:
            hooks.callback(_log.reset, _log.set(log))
            self._install(log, hooks)
            observation = super().forward()
        observation.routes = [experts.cpu() for experts in log.routes]
        return observation

    def _install(self, log: _Log, hooks: contextlib.ExitStack) -> None:
        modules = self.subject.modules
        if self._routers is None:
            layers = [module for module in modules.values() if hasattr(module, "gate_hook") and hasattr(module, "gate")]
            for layer in dict.fromkeys(layers):
                _chain_gate_hook(layer, log, hooks)
            covered = {id(module) for layer in layers for module in layer.gate.modules()}  # type: ignore[union-attr]
            routers = [
                m for m in modules.values() if type(m).__name__.endswith(_ROUTER_CLASSES) and id(m) not in covered
            ]
        else:
            routers = [m for name, m in modules.items() if any(fnmatch.fnmatchcase(name, p) for p in self._routers)]
            if not routers:
                raise RunError(
                    f"routers={list(self._routers)} matches none of the candidate's modules: {', '.join(modules)}."
                )
        for router in dict.fromkeys(routers):
            watcher = _Watcher(log)
            hooks.enter_context(router.register_forward_pre_hook(watcher.before))
            # Expert parallelism may renumber the experts for its own rank, in a hook that must come after ours.
            hooks.enter_context(router.register_forward_hook(watcher.after, prepend=True, always_call=True))


class _Watcher(TorchFunctionMode):
    """Takes the routes from a router's output or, where it returns only weights or masks, from its own ops."""

    def __init__(self, log: _Log) -> None:
        super().__init__()
        self._log, self._options = log, 0
        self._recorded: int | None = None
        self._picks: torch.Tensor | None = None

    def before(self, *_: object) -> None:
        self._recorded, self._picks = len(self._log.routes), None
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("topk", "argmax", "max") and args and args[0].is_floating_point() and args[0].ndim > 1:
            scores, indices = args[0], result[1] if isinstance(result, tuple) else result
            if _is_index(indices) and indices.shape[: scores.ndim - 1] == scores.shape[:-1] and indices.numel():
                self._add(indices.reshape(*scores.shape[:-1], -1), scores.shape[-1], one_by_one=name != "topk")
        return result

    def _add(self, picks: torch.Tensor, options: int, one_by_one: bool) -> None:
        earlier = self._picks
        if not one_by_one or earlier is None or (earlier.shape[:-1], self._options) != (picks.shape[:-1], options):
            self._picks, self._options = picks.clone(), options
        elif not (earlier == picks).any():
            self._picks = torch.cat([earlier, picks], -1)

    def after(self, router: nn.Module, args: object, output: object) -> None:
        recorded, self._recorded = self._recorded, None
        if recorded is None:  # An earlier hook raised.
            return
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        if len(self._log.routes) > recorded:
            return
        parts = output if isinstance(output, tuple | list) else [output]
        # If the router has several outputs, a one-dimensional one may hold counts or positions, so it is skipped.
        routes = next((part for part in parts if _is_index(part) and part.ndim > (len(parts) > 1)), None)
        if self._picks is not None and routes is not None:
            is_mask = routes.shape[-1] == self._options and routes.max() <= 1
            # transformers 5.17 wraps a router's forward in one that renumbers the experts for this rank.
            routes = None if is_mask or "forward" in vars(router) else routes
        routes = self._picks if routes is None else routes
        if routes is not None:
            self._log.add(routes, hooked=True)


def _is_index(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


def _chain_gate_hook(layer: Any, log: _Log, hooks: contextlib.ExitStack) -> None:
    """FastMoE calls `gate_hook(indices, weights, None)` after routing."""
    theirs = layer.gate_hook

    def hook(indices: torch.Tensor, *rest: Any) -> None:
        log.add(indices, hooked=True)
        if theirs is not None:
            theirs(indices, *rest)

    layer.gate_hook = hook
    hooks.callback(setattr, layer, "gate_hook", theirs)
