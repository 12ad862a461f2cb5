"""Record which experts the candidate sends each token to, in the same run that is judged."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from parity.adapter import Execution, Observation, RunError

# How transformers names the modules that return a token's experts.
_ROUTER_CLASSES = ("Router", "Gate", "Gating")
_routes: ContextVar[list[torch.Tensor] | None] = ContextVar("parity_moe routes", default=None)


def record_routes(experts: torch.Tensor) -> None:
    """Call this in a candidate's forward pass, with the expert indices of shape (..., top_k) or (tokens,).

    It does nothing outside the `MoE` backend.
    """
    routes = _routes.get()
    if routes is None:
        return
    if not isinstance(experts, torch.Tensor) or experts.is_floating_point() or not experts.ndim:
        raise RunError(f"record_routes takes the integer tensor of each token's experts, not {experts!r:.80}.")
    local = experts.to_local() if hasattr(experts, "to_local") else experts
    routes.append((local if local.ndim > 1 else local[:, None]).detach().clone())


class RoutedExecution(Execution):
    """`routers` are patterns of module names. With none, routers are recognised by their classes."""

    def __init__(self, *args: Any, routers: Sequence[str] | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._routers = routers

    def forward(self) -> Observation:
        routes: list[torch.Tensor] = []
        with contextlib.ExitStack() as hooks:
            hooks.callback(_routes.reset, _routes.set(routes))
            self._install(hooks)
            observation = super().forward()
        observation.routes = [experts.cpu() for experts in routes]
        return observation

    def _install(self, hooks: contextlib.ExitStack) -> None:
        modules = self.subject.modules
        if self._routers is None:
            layers = [module for module in modules.values() if hasattr(module, "gate_hook") and hasattr(module, "gate")]
            for layer in dict.fromkeys(layers):
                _chain_gate_hook(layer, hooks)
            covered = {id(module) for layer in layers for module in layer.gate.modules()}  # type: ignore[union-attr]
            routers = [
                m for m in modules.values() if type(m).__name__.endswith(_ROUTER_CLASSES) and id(m) not in covered
            ]
        else:
            routers = [m for name, m in modules.items() if any(fnmatch.fnmatchcase(name, p) for p in self._routers)]
            if self._routers and not routers:
                raise RunError(
                    f"routers={list(self._routers)} matches none of the candidate's modules: {', '.join(modules)}."
                )
        for router in dict.fromkeys(routers):
            # Expert parallelism may renumber the experts for its own rank, in a hook that must come after ours.
            hooks.enter_context(router.register_forward_hook(_record_output, prepend=True))


def _record_output(_: nn.Module, args: object, output: object) -> None:
    for part in output if isinstance(output, tuple | list) else [output]:
        if isinstance(part, torch.Tensor) and part.dtype in (torch.int32, torch.int64) and part.ndim > 1:
            record_routes(part)
            return


def _chain_gate_hook(layer: Any, hooks: contextlib.ExitStack) -> None:
    """FastMoE calls `gate_hook(indices, weights, None)` after routing."""
    theirs = layer.gate_hook

    def hook(indices: torch.Tensor, *rest: Any) -> None:
        record_routes(indices)
        if theirs is not None:
            theirs(indices, *rest)

    layer.gate_hook = hook
    hooks.callback(setattr, layer, "gate_hook", theirs)
