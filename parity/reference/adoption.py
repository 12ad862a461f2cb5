"""The candidate's values that the reference goes on from: its weights, its modules' results and its gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.examples.seeds import generator
from parity.execution.training.steps import Step
from parity.reference.norms import size_of
from parity.reference.padding import token_mask


@dataclass
class Twinned:
    """A value of the real run with its twins."""

    real: Any
    twins: list[torch.Tensor]
    constant: bool = False
    """No op computed it from other floating values."""
    weight: torch.Tensor | None = None
    """How much the error of each element counts, where their noise differs widely."""
    slack: float = 0.0
    """A relative error that correct programs make, and that no rounding sample does."""


@dataclass
class Adoption:
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    values: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By the keys of the reference's boundaries."""
    steps: Mapping[int, Step] = field(default_factory=dict, kw_only=True)
    """Whole tensors of each training step, by the reference's names."""
    skipped: frozenset[int] = field(default=frozenset(), kw_only=True)
    """The steps that the candidate's gradient scaler skipped."""
    settings: Mapping[int, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict, kw_only=True)
    """For a training step and a weight, the hyperparameters that the reference's optimizer takes for its own."""
    notes_all: bool = field(default=False, kw_only=True)
    """Note the reference's own value at every boundary, and not only where one is adopted."""

    def instead_of(self, key: str, own: Twinned) -> torch.Tensor | None:
        """What the reference goes on with at this boundary, or None for its `own` value."""
        return self.values[key]


@dataclass
class TentativeAdoption(Adoption):
    """Adopts only the values that match the reference's own, and those that are `forced`, to see what follows."""

    tolerances: Mapping[str, float] = field(default_factory=dict)
    """The relative error up to which each value matches, beside what the reference's own error allows."""
    masks: list[torch.Tensor] = field(default_factory=list)
    forced: frozenset[str] = frozenset()
    disturbed: Mapping[str, float] = field(default_factory=dict)
    """At these boundaries the reference goes on from its own value, with a random error of this relative size."""
    amplified: Mapping[str, float] = field(default_factory=dict)
    """At these it goes on from a value that differs from its own so many times as much as the candidate's does."""
    errors: dict[str, float] = field(default_factory=dict)
    differing: set[str] = field(default_factory=set)

    def instead_of(self, key: str, own: Twinned) -> torch.Tensor | None:
        value, truth, valid = self.values[key], own.twins[0], token_mask(own.real.shape, self.masks)
        counted = truth.isfinite() & (truth.abs() < 1e30) & (True if valid is None else valid)
        weight = None if counted.all() else counted.double()
        size, error = size_of(truth, weight=weight).rms, size_of(value, [truth], weight).rms
        self.errors[key] = error / size if size else float(error > 0)
        if error > max(self.tolerances[key] * size, 3 * size_of(own.real, [truth], weight).rms):
            self.differing.add(key)
        if key in self.amplified:
            return truth + self.amplified[key] * (value - truth)
        if key in self.disturbed:
            noise = torch.randn(truth.shape, generator=generator(0, key))
            return truth + self.disturbed[key] * noise * truth.square().mean(-1, True).sqrt().nan_to_num(0, 0, 0)
        return value if key in self.forced or key not in self.differing else None


class Crossing(torch.autograd.Function):
    """Goes on with `cross(tensor)`, and going backward with `cross_back(gradient)`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cross: Callable[..., Any], cross_back: Callable[..., Any]) -> Any:
        ctx.cross_back = cross_back
        ctx.set_materialize_grads(False)
        result = cross(tensor)
        return tensor.clone() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return None if grad is None else ctx.cross_back(grad), None, None
