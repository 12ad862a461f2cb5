"""What the reference takes from the candidate, so that both go on from the same place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.common.keys import Key
from parity.trace.trace import Trace

Roundings = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""For each call of a module, a value without and with its rounding. It is empty if the value is left as it is."""


@dataclass(frozen=True, kw_only=True)
class Pins:
    """Two right programs part at a near-tie, and drift apart with depth. Pinning keeps that from counting as error."""

    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The candidate's dequantized weights."""
    roundings: Mapping[Key, Roundings] = field(default_factory=dict)
    """How it quantized the input of a module, or what rounding inside a module did to its output."""
    values: Trace = field(default_factory=Trace)
    """Its values at the boundaries of modules, or its gradients, weights and learning rates in each training step."""
    choices: Sequence[torch.Tensor] | None = None
    """Its routes, tokens and other discrete choices. They are followed only at near-ties."""
    conventions: Mapping[str, str] | None = None
    """Which of the valid gradients it takes at kinks and tied maxima."""
    skipped_steps: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """For each step that its gradient scaler skipped, the weights that another optimizer stepped all the same."""
    settings: Mapping[Key, Any] = field(default_factory=dict)
    """Hyperparameters that the reference's optimizer takes in place of its own."""


NO_PINS = Pins()
