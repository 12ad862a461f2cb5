"""How the two sides of a case are trained."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from parity.common.errors import InvalidArgument

Side = Literal["reference", "candidate"]
Call = Callable[..., Any] | Mapping[Side, Callable[..., Any]]
DEFAULT_STEPS = 3
_MOST_STEPS = 1000


@dataclass(frozen=True, eq=False)
class Training:
    """Train both sides for a few steps, and compare each step. docs/training.md has the details.

    `optimizer(model)` returns an optimizer, or any object that holds one, such as a tuple with its scheduler.
    `step(model, optimizer, *args, **kwargs)` does one whole step and may return the loss. Each is one function, or
    `{"reference": ..., "candidate": ...}`. There are three `steps`, or as many as `check` was given batches.

    `resume=True` also saves the candidate after a step, loads that into a new one and goes on. `save` and `load` take
    `(model, optimizer, folder)` and replace the use of `state_dict`. `resume_on` is the backend that loads.
    """

    optimizer: Call
    step: Call
    steps: int | None = None
    _: KW_ONLY
    resume: bool = False
    save: Callable[..., object] | None = None
    load: Callable[..., object] | None = None
    resume_on: Any = None

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        if isinstance(self.optimizer, torch.optim.Optimizer | type):
            raise InvalidArgument(
                f"optimizer={getattr(self.optimizer, '__name__', type(self.optimizer).__name__)} must be a function "
                "that makes one for a model, since each run needs its own. Write "
                "optimizer=lambda model: torch.optim.AdamW(model.parameters())."
            )
        for name, takes in (("optimizer", "model"), ("step", "model, optimizer, *inputs")):
            given = getattr(self, name)
            sides = given if isinstance(given, Mapping) else dict.fromkeys(("reference", "candidate"), given)
            if set(sides) != {"reference", "candidate"} or not all(map(callable, sides.values())):
                raise InvalidArgument(
                    f"{name}={given!r:.80} must be a function of ({takes}), or a dict with one such function for "
                    "'reference' and one for 'candidate'."
                )
        if not (self.steps is None or (type(self.steps) is int and 1 <= self.steps <= _MOST_STEPS)):
            raise InvalidArgument(f"steps={self.steps!r} must be a whole number from 1 to {_MOST_STEPS}.")
        if not isinstance(self.resume, bool):
            raise InvalidArgument(f"resume={self.resume!r} must be True or False. Give functions as save= and load=.")
        if (self.save or self.load) and not (callable(self.save) and callable(self.load)):
            raise InvalidArgument("save and load must both be functions of (model, optimizer, folder). Give both.")
        if self.resume_on is not None and not hasattr(self.resume_on, "load_candidate"):
            raise InvalidArgument(f"resume_on={self.resume_on!r} must be a backend, such as TensorParallel(4).")
        object.__setattr__(self, "resume", self.resume or bool(self.save or self.resume_on))
        if self.resume and self.steps == 1:
            raise InvalidArgument("Resuming takes one step before saving and one after it. Give steps=2 or more.")

    def __getstate__(self) -> dict[str, Any]:
        """Workers have no use for a backend, which may hold processes."""
        return vars(self) | {"resume_on": None}

    def function(self, name: Literal["optimizer", "step"], side: Side) -> Callable[..., Any]:
        given: Call = getattr(self, name)
        return given[side] if isinstance(given, Mapping) else given
