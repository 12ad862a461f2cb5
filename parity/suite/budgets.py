"""The two ways to change a verdict's budget: declare a source of noise, or fix a tolerance."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import torch

from parity.common import dtypes
from parity.common.errors import InvalidArgument, suggest

# The largest code of each symmetric integer weight format.
INTEGER_LEVELS = {"int8": 127, "int7": 63, "int4": 7}
_FORMATS = (*INTEGER_LEVELS, "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Rounding that the candidate does by design. Its effect is measured and added to the budget."""

    autocast: torch.dtype | None = None
    """The candidate runs under `torch.autocast` with this dtype, and may return outputs in it."""
    tf32: bool = False
    """Matrix products and convolutions round their float32 operands to TF32."""
    weights: torch.dtype | str | None = None
    """Weight matrices are stored as "int8", "int7", "int4" or a float8 dtype, and need have no gradient."""
    accumulate: torch.dtype | None = None
    """Sums keep their running total in this dtype."""
    arithmetic: torch.dtype | None = None
    """Any operation may round its result to this dtype."""
    wire: float = 0.0
    """The relative RMS error that a codec adds to inputs, outputs and their gradients."""
    wire_after: tuple[str, ...] = ()
    """Modules of the reference whose outputs cross the wire too."""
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

    def _declared(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self) if getattr(self, field.name)}

    def __bool__(self) -> bool:
        return bool(self._declared())

    def __or__(self, other: Noise) -> Noise:
        return replace(self, **other._declared())  # type: ignore[arg-type]

    def __str__(self) -> str:
        return ", ".join(f"{name}={dtypes.name_of(value)}" for name, value in self._declared().items())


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
