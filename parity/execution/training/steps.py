"""What one training step did, and the names of its tensors."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from parity.paths import in_step

LOSS, GRADIENT, UPDATE, BUFFER, STATE = "loss", "grad", "update", "buffer", "state"
BEFORE, AFTER, COPY, UNCLIPPED = "before", "after", "copy", "unclipped"
WEIGHT, SAVED, LOADED = "weight", "saved", "loaded"
AVERAGE, AVERAGE_BEFORE = "average", "start of average"
RATE, CLASS = "lr", "class"


@dataclass
class Step:
    """`tables` go from a kind of tensor to a weight's name to a value.

    `BEFORE` and `AFTER` hold each weight as its optimizer keeps it. Where that is a master weight, `COPY` holds the
    model's own. `UNCLIPPED` holds the gradients as the last backward pass left them, when the run was probed.
    `AVERAGE` holds a running average of the weights, and `AVERAGE_BEFORE` what that was before the step.

    Where training is to be resumed, the last step of a run has in `SAVED` the state that a checkpoint needs beside the
    model's and the optimizers'. The first step after loading has in `LOADED` what that state started from.
    """

    number: int
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each weight, the `CLASS` of its optimizer, and the `RATE` and other plain values of its parameter group."""
    horizon: int = 0
    """For how many steps its schedulers may hold surprises, or 0 if there are none."""
    has_unknown_scheduler: bool = False
    """The loop has a scheduler of its own making that cannot be stepped alone."""
    steps_schedulers: bool = False
    """The step function advances them. Otherwise they are left to the end of an epoch, or forgotten."""
    forecast: dict[str, Any] = field(default_factory=dict)
    """For each weight that has a scheduler, its learning rates in the steps after this one, if the job asks."""
    random_states: dict[str, int] = field(default_factory=dict)
    """For each global random stream that the step drew from, a checksum of the state that it left."""
    lost_streams: list[str] = field(default_factory=list)
    """In the first step after loading, the global random streams that the checkpoint did not restore."""
    stepped: bool = False
    """An optimizer took a step."""
    nonfinite: list[str] = field(default_factory=list)
    """The weights that a backward pass left with a gradient that is not finite."""
    loss_scale: float | None = None
    """The factor by which a `GradScaler` scaled the loss."""
    backward_passes: int = 0
    shrinkage: float = 1.0
    """The norm of the gradients that the optimizer saw, over that of those that the last backward pass left."""
    shrinks_evenly: bool = False
    """Each gradient shrank by that same factor, as under clipping."""
    least_kept: float = 1.0
    """The same ratio for the one gradient that shrank most."""
    changed_buffers: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    """The trainable weights that have had no gradient so far, and that no optimizer holds."""
    untied: list[str] = field(default_factory=list)
    """The tied weights that the user's functions have taken apart, as sharding may."""
    strangers: int = 0
    """How many of the optimizers' tensors are neither a weight of the model nor a copy of one."""

    @property
    def overflowed(self) -> bool:
        return bool(self.nonfinite)

    def table(self, kind: str) -> dict[str, Any]:
        return self.tables.setdefault(kind, {})


def state_kind(key: str) -> str:
    return f"{STATE}.{key}"


def numbered(kind: str, earlier: int) -> str:
    """A loop may keep several averages, and an optimizer such as L-BFGS looks at several gradients in one step."""
    return f"{kind}[{earlier}]" if earlier else kind


class Quantity(NamedTuple):
    """One tensor of one step. It reads `grad(fc.weight) in step 1` or `state(fc.weight).exp_avg in step 2`."""

    step: int
    kind: str
    name: str

    @classmethod
    def of(cls, path: str) -> Self:
        tensor, _, step = path.rpartition(" in step ")
        found = re.fullmatch(r"(\w+)\((.*)\)(.*)", tensor)
        return cls(int(step), found[1] + found[3], found[2]) if found else cls(int(step), LOSS, tensor)

    @property
    def stage(self) -> str:
        return re.split(r"\W", self.kind)[0]

    def __str__(self) -> str:
        tensor = self.name if self.kind == LOSS else f"{self.stage}({self.name}){self.kind.removeprefix(self.stage)}"
        return in_step(tensor, self.step)
