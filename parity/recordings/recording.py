"""A recording, and its form in a dump of version 2."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from parity.checks import dump_files
from parity.common import margins
from parity.common.codec import Tagged, decode_tree, encode_tree
from parity.common.errors import InvalidArgument
from parity.common.keys import Key
from parity.common.paths import Inputs, grad_of
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.norms import Size
from parity.trace.observation import Opaque
from parity.trace.trace import Trace


@dataclass(frozen=True)
class Budget:
    """How far a later run may be from a recorded tensor. That has an error of its own, which is allowed for too."""

    rms: float = 0.0
    peak: float = 0.0
    slices: torch.Tensor | None = None
    """The noise of each row and each channel that is judged at its own scale, and zero for the others."""
    valid: torch.Tensor | None = None
    low: torch.Tensor | None = None
    high: torch.Tensor | None = None
    """The range of each integer, if rounding can tip some."""

    @classmethod
    def of(cls, expected: Expected | ExpectedExactly) -> Self:
        if isinstance(expected, ExpectedExactly):
            low, high = (expected.low, expected.high) if expected.may_yet_allow() else (None, None)
            return cls(valid=expected.valid, low=low, high=high)
        allowed, own, slices = expected.allowed(), expected.own, None
        if expected.slices is not None:
            shape = expected.truth.shape
            slices = torch.zeros(shape[:-1].numel() + shape[-1], dtype=torch.double)
            slices[expected.slices.indices] = expected.slices.noise + (0 if own.slices is None else own.slices)
        valid = None if expected.real.is_complex() else expected.valid
        return cls(allowed.rms + own.rms, allowed.peak / margins.PEAK + own.peak, slices, valid)

    def around(self, value: Any) -> Any:
        """What is expected of a later run, in the form that the comparator takes."""
        if isinstance(value, float):
            return _Recorded(torch.tensor(value, dtype=torch.double), self, number=True)
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_floating_point() or value.is_complex():
            return _Recorded(value, self)
        exactly = ExpectedExactly(value, self.valid)
        for end in (self.low, self.high):
            if end is not None:
                exactly.add_sample(end)
        return exactly


class _Recorded(Expected):
    """The budget was measured on the code of the time. Measuring today's would let a noisier one excuse itself."""

    def __init__(self, value: torch.Tensor, budget: Budget, number: bool = False) -> None:
        truth = value.to(torch.complex128 if value.is_complex() else torch.double)
        super().__init__(value, truth, budget.valid, number=number, by_slices=budget.slices is not None)
        self._budget = Size(budget.rms, budget.peak)
        if self.slices is not None and budget.slices is not None:
            noise = budget.slices[self.slices.indices]
            self.slices = self.slices.allowing(noise.where(noise > 0, budget.rms))

    def budgets(self) -> dict[str, Size]:
        return super().budgets() | {"the rounding that was measured for the recording": self._budget}

    def floor(self) -> float:
        return self.allowed().rms


@dataclass(kw_only=True)
class Recording:
    inputs: Inputs
    output_grads: dict[str, torch.Tensor]
    values: Trace
    """The outputs, the gradients and the values at the boundaries of modules, in the order in which they arose."""
    budgets: dict[Key, Budget] = field(default_factory=dict)
    """For a run from the inputs on."""
    span_budgets: dict[Key, Budget] = field(default_factory=dict)
    """For a run that goes on from the recorded value at each boundary."""
    choices: list[torch.Tensor] = field(default_factory=list)
    """What its calls of top-k and the like gave. A later run follows them at near-ties."""
    weights: dict[str, list[float]] = field(default_factory=dict)
    """A sketch of each."""
    environment: dict[str, str] = field(default_factory=dict)
    dtype: str = "float32"
    is_cast: bool = False
    """Whether the model was cast to that dtype, as it will be again."""
    has_call: bool = False
    seed: int = 0
    train: bool = False
    constants: list[str] = field(default_factory=list)

    def save(self, file: Path, replace: bool) -> None:
        """Equal tensors are stored once, and as far as possible under the names that any dump has."""
        tensors, names = {}, dict[tuple[object, ...], str]()
        given = {id(tensor): path for path, tensor in self.inputs.tensors().items()}

        def stored(name: str, value: Any, is_shared: bool = True) -> Any:
            def convert(leaf: Any) -> Any:
                if isinstance(leaf, Opaque):
                    return Tagged("opaque", leaf.kind)
                if not isinstance(leaf, torch.Tensor):
                    return leaf
                own = leaf.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
                mark = own.dtype, own.shape, hashlib.sha256(own.view(-1).view(torch.uint8).numpy().data).digest()
                if not (is_shared and mark in names):
                    names[mark] = given.get(id(leaf), name) if name == "input" else name
                    tensors[names[mark]] = own
                return Tagged("tensor", names[mark])

            return encode_tree(value, convert)

        def budget(name: str, found: Budget | None) -> Any:
            return found and {part: stored(f"{name}: {part}", value) for part, value in vars(found).items()}

        try:
            index = {
                "inputs": stored("input", vars(self.inputs), is_shared=False),
                "output_grads": {path: stored(grad_of(path), grad, False) for path, grad in self.output_grads.items()},
                "choices": [stored(f"choice {number}", choice) for number, choice in enumerate(self.choices)],
                "values": [
                    {
                        "key": asdict(key),
                        "value": stored(str(key), value, is_shared=key.is_boundary),
                        "budget": budget(f"budget of {key}", self.budgets.get(key)),
                        "span_budget": budget(f"span budget of {key}", self.span_budgets.get(key)),
                    }
                    for key, value in self.values.items()
                ],
            }
        except TypeError as error:
            raise InvalidArgument(
                f"The arguments or the outputs cannot be recorded, since {error}. Use call= to build such an "
                "argument from tensors, or to return only tensors and plain values."
            ) from None
        facts = {name: getattr(self, name) for name in _FACTS}
        dump_files.write(file, tensors, json.dumps(index | facts), replace)

    @classmethod
    def read(cls, tensors: Mapping[str, torch.Tensor], text: str) -> Self:
        """A damaged one raises a LookupError, a TypeError or a ValueError."""
        index = json.loads(text)

        def value(node: Any) -> Any:
            return decode_tree(node, {"tensor": tensors.__getitem__, "opaque": Opaque})

        entries = {Key(**entry["key"]): entry for entry in index["values"]}

        def budgets(kind: str) -> dict[Key, Budget]:
            found = {key: entry[kind] for key, entry in entries.items() if entry[kind]}
            return {key: Budget(**{part: value(node) for part, node in parts.items()}) for key, parts in found.items()}

        return cls(
            inputs=Inputs(**value(index["inputs"])),
            output_grads={path: value(node) for path, node in index["output_grads"].items()},
            values=Trace({key: value(entry["value"]) for key, entry in entries.items()}),
            choices=[value(node) for node in index["choices"]],
            budgets=budgets("budget"),
            span_budgets=budgets("span_budget"),
            **{name: index[name] for name in _FACTS},
        )


_FACTS = ("weights", "environment", "dtype", "is_cast", "has_call", "seed", "train", "constants")
