"""One reference, one candidate, and how to call and compare them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch

from parity.common.errors import InvalidArgument, suggest
from parity.common.paths import covers
from parity.suite.budgets import Noise, Tolerance, as_tolerances
from parity.suite.factories import Factory
from parity.suite.layouts import Layout, validate_layouts
from parity.suite.training import Call as Call
from parity.suite.training import Side as Side
from parity.suite.training import Training

CHECK_NAMES = ("forward", "backward", "replicas", "round_trip", "decode", "generate", "batch", "training", "resume")
VARIED = ("values", "masks", "weights", "strides", "calls", "engine")
PASSES = ("forward", "backward")
STEPPING = frozenset({"decode", "generate"})
ON_REQUEST = STEPPING | {"batch"}
"""These run only where a case asks for them, since most candidates have no cache and many have no rows."""
TRAINING = ("training", "resume")
"""Each of these is a run of its own, through the case's `training`."""
StateDict = dict[str, torch.Tensor]
WeightMapping = Mapping[str, str] | Callable[[StateDict], Mapping[str, torch.Tensor]]
Tolerances = Tolerance | Literal["exact"] | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Case:
    """A candidate that should compute what a reference does. See docs/suites.md for each option."""

    name: str
    reference: Factory
    candidate: Factory
    inputs: Any
    _: KW_ONLY
    checks: Sequence[str] | None = None
    weights: WeightMapping | None = None
    call: Call | None = None
    step: Callable[..., tuple[Any, Any]] | None = None
    tolerance: Tolerances | None = None
    noise: Noise = field(default_factory=Noise)
    train: bool = False
    redraw: bool | None = None
    layout: Mapping[str, Layout] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    missing_grads: Literal["fail", "zero"] = "fail"
    modules: Mapping[str, str] = field(default_factory=dict)
    emulated: bool | str = False
    known_fault: str | None = None
    marks: Sequence[Any] = ()
    overwrites: Sequence[str] = ()
    vary: Sequence[str] = VARIED
    max_floor: float | None = None
    layers: bool | None = None
    dequantize: Callable[[Any], Mapping[str, torch.Tensor]] | None = None
    reference_device: torch.device | str | None = None
    training: Training | None = None
    keep_dtype: Sequence[str] | None = None

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        if not isinstance(self.name, str) or not self.name.strip():
            raise InvalidArgument(f"A case's first argument is its name, a non-empty string, not {self.name!r}.")
        try:
            if self.checks is None and isinstance(self.training, Training):
                object.__setattr__(self, "checks", TRAINING[: 1 + self.training.resume])
            self._validate_callables()
            self._validate_options()
            self._validate_training()
        except InvalidArgument as error:
            raise InvalidArgument(f"Case {self.name!r}: {error}") from None

    def _validate_callables(self) -> None:
        for side in ("reference", "candidate"):
            factory = getattr(self, side)
            if isinstance(factory, torch.nn.Module) or not callable(factory):
                raise InvalidArgument(
                    f"{side} is a {type(factory).__name__}, but must be a function that builds the module, such as "
                    "`lambda hidden: nn.Linear(hidden, 4)`. To compare modules that you have, call parity.check."
                )
        if isinstance(self.call, Mapping):
            if not set(self.call) <= {"reference", "candidate"} or not all(map(callable, self.call.values())):
                raise InvalidArgument(f"call={self.call!r} may map only 'reference' and 'candidate', to functions.")
        elif self.call is not None and not callable(self.call):
            raise InvalidArgument(f"call={self.call!r} must be a function of the module and the inputs.")
        if not (self.step is None or callable(self.step)):
            raise InvalidArgument(f"step={self.step!r} must be a function of the module, its state and the inputs.")
        if not (self.weights is None or callable(self.weights) or _is_renaming(self.weights)):
            raise InvalidArgument(
                "weights must be a dict from the reference's names to the candidate's, or a function from the "
                "reference's state dict to the candidate's."
            )

    def _validate_options(self) -> None:
        for name in ("checks", "ignore", "marks", "overwrites", "vary", "keep_dtype"):
            value = getattr(self, name)
            if isinstance(value, str) or not (
                isinstance(value, Sequence) or (value is None and name not in ("overwrites", "vary"))
            ):
                raise InvalidArgument(f"{name}={value!r} must be a list. Write {name}=[{value!r}].")
        if self.checks is not None and not self.checks:
            raise InvalidArgument("checks is empty, so nothing would be compared. Name a check or leave it out.")
        for check in self.checks or ():
            if check not in CHECK_NAMES:
                raise InvalidArgument(f"There is no check {check!r}. {suggest(check, CHECK_NAMES)}")
        if not isinstance(self.noise, Noise):
            raise InvalidArgument(f"noise={self.noise!r} must be a parity.Noise, such as parity.Noise(tf32=True).")
        for name in ("train", "redraw", "layers"):
            if getattr(self, name) not in (True, False, *([None] if name in ("redraw", "layers") else [])):
                raise InvalidArgument(f"{name}={getattr(self, name)!r} must be True or False.")
        if not isinstance(self.emulated, bool | str):
            raise InvalidArgument(f"emulated={self.emulated!r} must be True or False, or say what stands in for what.")
        if self.dequantize is not None and not (callable(self.dequantize) and self.noise.weights):
            raise InvalidArgument(
                "dequantize must be a function from the candidate to its weights, and needs their format too, as in "
                "noise=parity.Noise(weights='int8')."
            )
        if self.layers and self.checks is not None and not {*PASSES} & {*self.checks}:
            raise InvalidArgument("layers=True is part of the checks forward and backward. Name one of those.")
        if self.step is not None and self.checks is None:
            raise InvalidArgument("step= is for the checks decode and generate, which run only if checks names them.")
        if self.missing_grads not in ("fail", "zero"):
            raise InvalidArgument(f"missing_grads={self.missing_grads!r} must be 'fail' or 'zero'.")
        if not _is_renaming(self.modules):
            raise InvalidArgument("modules must be a dict from the reference's module names to the candidate's.")
        if self.known_fault is not None and not (isinstance(self.known_fault, str) and self.known_fault.strip()):
            raise InvalidArgument(f"known_fault={self.known_fault!r} must be a sentence that says what is wrong.")
        for kind in self.vary:
            if kind not in VARIED:
                raise InvalidArgument(f"vary names {kind!r}. {suggest(kind, VARIED)}")
        if not (self.max_floor is None or (isinstance(self.max_floor, int | float) and 0 < self.max_floor <= 1)):
            raise InvalidArgument(f"max_floor={self.max_floor!r} must be above 0 and at most 1. For 5%, write 0.05.")
        try:
            torch.device("cpu" if self.reference_device is None else self.reference_device)
        except (RuntimeError, TypeError) as error:
            raise InvalidArgument(
                f"reference_device={self.reference_device!r} is not a torch device: {error}"
            ) from None
        as_tolerances(self.tolerance)
        validate_layouts(self.layout)

    def _validate_training(self) -> None:
        asked = [check for check in self.checks or () if check in TRAINING]
        if not (isinstance(self.training, Training) or (self.training is None and not asked)):
            raise InvalidArgument(
                f"training={self.training!r:.80} must be a parity.Training(optimizer=..., step=...)"
                + (f", for the check {asked[0]!r}." if asked else ".")
            )
        if self.training is not None and not asked:
            raise InvalidArgument(f"training= is given, but checks={self.checks!r} leaves it out. Add 'training'.")

    def caller(self, side: Side) -> Callable[..., Any] | None:
        return self.call.get(side) if isinstance(self.call, Mapping) else self.call

    def ignores(self, path: str) -> bool:
        return covers(self.ignore, path)


def _is_renaming(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for pair in value.items() for name in pair)
