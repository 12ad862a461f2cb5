"""The outcome of one test item or `check` call. docs/reports.md describes each field."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Status = Literal["passed", "failed", "known_fault", "inconclusive", "error", "skipped"]
STATUSES: tuple[Status, ...] = ("failed", "error", "inconclusive", "known_fault", "skipped", "passed")
BLIND_FLOOR = 0.10
"""A pass whose detection floor is above this comes with a warning."""


@dataclass(kw_only=True)
class Comparison:
    """One tensor, as one set of ranks held it, against what was due."""

    check: str
    tensor: str
    ranks: list[int] = field(default_factory=list)
    problem: str | None = None
    detail: str = ""
    error: float | None = None
    """The RMS error, relative to the truth's RMS."""
    allowed: float | None = None
    """The largest relative RMS error that would have passed."""
    usage: float | None = None
    """The share of the budget that was used: above 1 fails."""
    informative: bool = False
    """An all-zero candidate would have failed."""

    @property
    def passed(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Finding:
    """One statement of a diagnosis. `kind` is a stable code, and `text` is for people."""

    kind: str
    text: str


@dataclass(kw_only=True)
class Failure:
    example: dict[str, int] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    traceback: str = ""
    command: str | None = None
    replay: str | None = None


@dataclass(kw_only=True, repr=False)
class Result:
    id: str
    suite: str
    case: str
    backend: str
    backend_label: str
    dtype: str
    device: str
    emulated: bool = False
    status: Status = "error"
    reason: str = ""
    checks: list[str] = field(default_factory=list)
    examples: int = 0
    options: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    not_checked: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    shapes: list[dict[str, int]] = field(default_factory=list)
    detection_floor: float | None = None
    budget_used: float | None = None
    tensors: list[Comparison] = field(default_factory=list)
    failure: Failure | None = None
    logs: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def is_blind(self) -> bool:
        return self.passed and (self.detection_floor or 0) > BLIND_FLOOR

    def __bool__(self) -> bool:
        """So that `assert parity.check(...)` cannot pass by accident."""
        return self.passed

    def __str__(self) -> str:
        from parity.results.text import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Result {self.status}{': ' if self.reason else ''}{self.reason}>"

    def to_dict(self) -> dict[str, Any]:
        """Exact builtin types and finite numbers only, as xdist and strict JSON need."""
        return dict(_plain(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        result = cls(**data)
        result.tensors = [Comparison(**tensor) for tensor in data.get("tensors", ())]
        if failure := data.get("failure"):
            result.failure = Failure(**failure)
            result.failure.comparisons = [Comparison(**comparison) for comparison in failure["comparisons"]]
            result.failure.findings = [Finding(**finding) for finding in failure["findings"]]
        return result


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, bool):
        return value
    return int(value) if isinstance(value, int) else str(value).encode(errors="replace").decode()
