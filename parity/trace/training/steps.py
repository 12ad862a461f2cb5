"""What one training step did, beside the tensors that it leaves in the trace."""

from dataclasses import dataclass, field
from typing import Any

from parity.common.keys import Key
from parity.trace.trace import Trace

RATE, CLASS = "lr", "class"
IDLE_STEP = 2
"""The step in which a job's idle weights get no gradient. They have momentum by then."""


@dataclass
class Step:
    number: int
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
    has_own_optimizer: bool = False
    """That was not one of torch's steps, so it may have worked on the gradients first."""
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
    def skipped(self) -> bool:
        return self.overflowed and self.settings.keys().isdisjoint(self.nonfinite)

    @property
    def overflowed(self) -> bool:
        return bool(self.nonfinite)


def start_of(key: Key, trace: Trace) -> Key:
    """Where a weight or its average stood before the step. An average that has just begun counts from the weight."""
    earlier = key.to("average_before")
    return earlier if key.role == "average" and earlier in trace else Key("before", key.path, step=key.step)
