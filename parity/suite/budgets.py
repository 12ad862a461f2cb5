"""The two ways to change a verdict's budget: declare a source of noise, or fix a tolerance."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import torch

from parity.common import dtypes
from parity.common.errors import InvalidArgument, suggest

# The largest code of each symmetric integer weight format.
INTEGER_LEVELS: dict[str, float] = {
    "int16": 32767,
    "int15": 16383,
    "int8": 127,
    "int7": 63,
    "int6": 31,
    "int5": 15,
    "int4": 7,
}
INTEGER_LEVELS |= {"int3": 3, "int2": 1.5, "nf4": 7, "fp4": 6}
# The 4-bit formats of bitsandbytes give each code a value of its own. Above, they have levels that lose about as much.
CODEBOOKS = {
    "nf4": (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
    "fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 1 / 16, 8, 12, 4, 6, 2, 3)),
}
_FORMATS = (*INTEGER_LEVELS, "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Rounding that the candidate does by design. Its effect is measured and added to the budget."""

    autocast: torch.dtype | None = None
    """The candidate runs under `torch.autocast` with this dtype, and may return outputs in it."""
    tf32: bool = False
    """Matrix products and convolutions round their float32 operands to TF32."""
    weights: torch.dtype | str | None = None
    """Weight matrices are stored in a format such as "int8", "int4", "nf4" or float8, and need have no gradient."""
    accumulate: torch.dtype | None = None
    """Sums keep their running total in this dtype."""
    arithmetic: torch.dtype | None = None
    """Any operation may round its result to this dtype."""
    wire: float = 0.0
    """The relative RMS error that a codec adds to inputs, outputs and their gradients."""
    wire_after: tuple[str, ...] = ()
    """Modules of the reference whose outputs cross the wire too."""
    wire_errors: tuple[float, ...] = ()
    """The error after each of those modules, if that is not `wire` for them all."""
    output_dtype: torch.dtype | None = None
    """The candidate returns floating outputs in this dtype."""
    group_size: int | None = None
    """At most so many neighbouring elements of an integer weight matrix share one scale."""
    activations: torch.dtype | str | None = None
    """The inputs of modules that have a weight matrix are quantized to this format, as for `weights`."""
    per_token: bool = False
    """Each token of those inputs has a scale of its own. Otherwise the whole tensor has one."""

    def __post_init__(self) -> None:
        for name in ("autocast", "accumulate", "arithmetic", "output_dtype"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, dtypes.resolve(getattr(self, name)))
        if self.autocast not in (None, torch.float16, torch.bfloat16):
            raise InvalidArgument(f"autocast={self.autocast} must be torch.float16 or torch.bfloat16.")
        for name in ("weights", "activations"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, given := dtypes.name_of(getattr(self, name)))
                if given not in _FORMATS:
                    raise InvalidArgument(f"{name}={given!r} is unknown. {suggest(given, _FORMATS)}")
        size = self.group_size
        if size is not None and not (type(size) is int and size > 1 and self.weights in INTEGER_LEVELS):
            raise InvalidArgument(f"group_size={size!r} must be a whole number above 1, with weights='int8' or 'int4'.")
        if self.per_token and not self.activations:
            raise InvalidArgument("per_token=True says how activations are scaled. Give activations='int8' too.")
        if not 0 <= self.wire < 1:
            raise InvalidArgument(f"wire={self.wire!r} is a relative error, so it must be at least 0 and below 1.")
        names = self.wire_after
        object.__setattr__(self, "wire_after", (names,) if isinstance(names, str) else tuple(names))
        object.__setattr__(self, "wire_errors", errors := tuple(self.wire_errors))
        if errors and not (self.wire and len(errors) == len(self.wire_after) and 0 < min(errors) <= max(errors) < 1):
            raise InvalidArgument("wire_errors needs wire=, and an error between 0 and 1 for each name in wire_after.")

    def _declared(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self) if getattr(self, field.name)}

    def __bool__(self) -> bool:
        return bool(self._declared())

    def __or__(self, other: Noise) -> Noise:
        own_errors = {"wire_errors": ()} if other.wire or other.wire_after else {}
        return replace(self, **own_errors | other._declared())  # type: ignore[arg-type]

    def __str__(self) -> str:
        shown = self._declared()
        if shown.pop("wire_errors", None):
            shown["wire_after"] = f"{len(self.wire_after)} module(s) with errors of up to {max(self.wire_errors):.2g}"
        return ", ".join(f"{name}={dtypes.name_of(value)}" for name, value in shown.items())


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Require `|candidate - reference| <= atol + rtol * |reference|` in place of the measured budget."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        if not all(isinstance(bound, int | float) and 0 <= bound < float("inf") for bound in (self.atol, self.rtol)):
            raise InvalidArgument(f"atol={self.atol!r} and rtol={self.rtol!r} must be finite numbers, 0 or more.")

    def __str__(self) -> str:
        return f"the fixed tolerance atol={self.atol:g}, rtol={self.rtol:g}" if self.atol or self.rtol else "equality"


def as_tolerances(given: object) -> dict[str, Tolerance]:
    """Read a `tolerance=` argument into a table of path patterns."""

    def one(value: object) -> Tolerance:
        if isinstance(value, Tolerance):
            return value
        if value == "exact":
            return Tolerance()
        if isinstance(value, dict) and value and set(value) <= {"atol", "rtol"}:
            return Tolerance(**value)
        raise InvalidArgument(
            f"tolerance={value!r} is not understood. Give parity.Tolerance(atol=..., rtol=...), 'exact', "
            "or a dict from tensor names to those."
        )

    if given is None:
        return {}
    if isinstance(given, dict) and not set(given) & {"atol", "rtol"}:
        return {pattern: one(value) for pattern, value in given.items()}
    return dict.fromkeys(("*", "grad(*)"), one(given))
