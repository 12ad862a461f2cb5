"""The name of a tensor, as typed data. It becomes text only to be shown, stored or held against a user's pattern."""

import re
from dataclasses import dataclass, replace
from typing import Literal, Self

Role = Literal[
    "output",  # What a call returned.
    "after_call",  # An input, weight or buffer that the call changed in place.
    "input_grad",
    "grad",  # The gradient of a weight. In a training step, that is the one that the optimizer saw.
    "boundary",  # An input or an output of one call of a module.
    "boundary_grad",
    "weight",  # As it is read back from the candidate, or as the ranks hold it after a step.
    "dequantized",
    "decoded",  # The output of a whole sequence that was fed in chunks. The path names the schedule.
    "generated",  # New tokens. The path names the group of prompts.
    # These are compared in each training step, beside its gradients.
    "loss",
    "update",
    "average",
    "state",
    "buffer",
    "copy",  # The model's own copy of a master weight.
    "setting",  # A hyperparameter.
    # These are recorded in each step, to derive or to explain the others.
    "before",  # A weight as its optimizer keeps it.
    "after",
    "average_before",
    "unclipped",  # A gradient as the last backward pass left it.
    "saved",  # What a checkpoint must keep beside the model and its optimizers, such as a scheduler's count.
    "loaded",
    "other",  # Something that is compared and is no single tensor, such as the routes of a router.
]
BOUNDARIES: tuple[Role, ...] = ("boundary", "boundary_grad")
GRADIENTS: tuple[Role, ...] = ("input_grad", "grad")
RESULTS: tuple[Role, ...] = ("output", "after_call")
IN_A_STEP: tuple[Role, ...] = ("loss", "grad", "update", "average", "state", "buffer")
"""What is compared in a training step, in the order in which it arises."""


@dataclass(frozen=True, order=True)
class Key:
    role: Role
    path: str
    """A weight's name, or the way to a leaf of the inputs or outputs, such as `output.logits`."""
    module: str = ""
    call: int = 0
    """Which call of the module it is, from 0. In a step, it counts several gradients or averages of one weight."""
    step: int = 0
    """The training step, from 1, or 0 outside training."""
    part: str = ""
    """What follows the name, such as the `.exp_avg` of an optimizer's state. A setting has its own name here."""

    def __str__(self) -> str:
        if self.is_boundary:
            name = f"{self.module}: grad({self.path})" if self.is_gradient else f"{self.module}: {self.path}"
            name = f"{name} (call {self.call + 1})" if self.call else name
            return f"{name} in step {self.step}" if self.step else name
        if self.role == "after_call":
            return f"{self.path} after the call"
        if not self.step:
            return f"grad({self.path})" if self.is_gradient else self.path + self.part
        if self.role in ("loss", "other"):
            return f"{self.path} in step {self.step}"
        if self.role == "setting":
            return f"{self.part}({self.path}) in step {self.step}"
        number = f"[{self.call}]" if self.call else ""
        return f"{self.role}({self.path}){number}{self.part} in step {self.step}"

    def to(self, role: Role) -> Self:
        return replace(self, role=role)

    @property
    def is_gradient(self) -> bool:
        return self.role in ("input_grad", "grad", "boundary_grad")

    @property
    def is_boundary(self) -> bool:
        return self.role in BOUNDARIES

    @property
    def is_input(self) -> bool:
        """Whether the path leads to an argument of the call, and not to an output or a weight."""
        return re.match(r"input($|[.\[])", self.path) is not None

    @property
    def is_further_input(self) -> bool:
        return self.path.startswith("input[")

    @property
    def is_leaving(self) -> bool:
        """Whether the module itself computed this boundary, and not the code that calls the module."""
        return self.is_input == self.is_gradient

    @property
    def in_any_layer(self) -> tuple[str, str, str]:
        """What the same boundary has in common in all the layers of a stack."""
        return self.role, re.sub(r"\d+", "", self.module), re.sub(r"\d+", "", self.path)


def Boundary(module: str, call: int, tensor: str, is_gradient: bool = False) -> Key:
    """The key of the `tensor` "input" or "output" in one call of a module, or of its gradient."""
    return Key("boundary_grad" if is_gradient else "boundary", tensor, module, call)
