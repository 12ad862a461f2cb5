"""Everything that is expected of a candidate on one example, as plain data."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from parity.execution.training.steps import Step
from parity.paths import grad_of
from parity.reference.choices import Choices
from parity.reference.expected import Expected, ExpectedExactly


@dataclass
class Expectations:
    """The tables mirror those of an `Observation`.

    Each value is an `Expected` or an `ExpectedExactly` for a tensor, None for a gradient that the reference does not
    have, and otherwise the plain value that the reference returned.
    """

    outputs: dict[str, Any] = field(default_factory=dict)
    input_grads: dict[str, Any] = field(default_factory=dict)
    weight_grads: dict[str, Any] = field(default_factory=dict)
    trace: dict[str, Any] = field(default_factory=dict)
    overwritten: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    lasting: list[str] = field(default_factory=list)
    """The names of the inputs, weights and captured tensors that a caller can look at after the call."""
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """The parameters, and the buffers that a checkpoint would hold."""
    ties: list[list[str]] = field(default_factory=list)
    choices: Choices = field(default_factory=Choices)
    padding_masks: list[torch.Tensor] = field(default_factory=list)
    steps: dict[int, Step] = field(default_factory=dict)
    """What happened in each training step. The tensors that are due are among the `outputs`."""

    @cached_property
    def by_path(self) -> dict[str, Any]:
        grads = {grad_of(name): grad for name, grad in (self.input_grads | self.weight_grads).items()}
        return self.outputs | grads | self.trace

    def output_tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that the reference returned in the tested dtype."""
        return {path: e.real for path, e in self.outputs.items() if isinstance(e, Expected | ExpectedExactly)}

    def with_own_budgets(self, **changes: Any) -> Expectations:
        """A copy that shares the tensors, but whose budgets can be widened without widening these."""
        for name in ("outputs", "input_grads", "weight_grads", "trace"):
            changes[name] = {key: copy.copy(expected) for key, expected in getattr(self, name).items()}
        return replace(self, **changes)
