"""What a run of the reference records, and what is then expected of a candidate."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch

from parity.common.keys import GRADIENTS, IN_A_STEP, RESULTS, Key, Role
from parity.reference.choices import Choices
from parity.reference.expected import Expected, ExpectedExactly
from parity.trace.trace import Trace
from parity.trace.training.steps import Step


@dataclass
class Twinned:
    """A value of the real run with its twins."""

    real: Any
    twins: list[Any]
    """Tensors, or for the gradient of a large weight `Deferred` ones."""
    constant: bool = False
    """No op computed it from other floating values."""
    weight: torch.Tensor | None = None
    """How much the error of each element counts, where their noise differs widely."""
    constants: float | None = None
    """How many inexact constants it went through, if that is known, and the narrowest dtype on that way."""
    coarsest: torch.dtype = torch.float64
    slack: float = 0.0
    """A relative error that correct programs make, and that no rounding sample does."""


@dataclass
class Expectations:
    trace: Trace = field(default_factory=Trace)
    """An `Expected` or an `ExpectedExactly` for each tensor, None for a missing gradient, and else the plain value."""
    overwritten: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    visible: list[str] = field(default_factory=list)
    """The names of the inputs, weights and captured tensors that a caller can look at after the call."""
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """The parameters, and the buffers that a checkpoint would hold."""
    ties: list[list[str]] = field(default_factory=list)
    choices: Choices = field(default_factory=Choices)
    padding_masks: list[torch.Tensor] = field(default_factory=list)
    steps: dict[int, Step] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> dict[str, Any]:
        return self.trace.named("output")

    @property
    def compared(self) -> Trace:
        """All but the boundaries of modules, and what was recorded only to explain a failure."""
        return self.trace.having(*RESULTS, *GRADIENTS, *IN_A_STEP)

    def tensors(self, *roles: Role) -> dict[Key, torch.Tensor]:
        """Those of these `roles`, as the reference gave them in the tested dtype."""
        found = self.trace.having(*roles)
        return {key: value.real for key, value in found.items() if isinstance(value, Expected | ExpectedExactly)}

    def aliases_of(self, name: str) -> list[str]:
        """All the names of a parameter, which has several if it is tied."""
        return next((names for names in self.ties if name in names), [name])

    def with_own_budgets(self, **changes: Any) -> Self:
        """A copy that shares the tensors, but whose budgets can be widened without widening these."""
        budgets = {key: copy.copy(self.trace[key]) for key in self.trace if not torch.is_tensor(self.trace[key])}
        return replace(self, trace=Trace(self.trace | budgets), **changes)
