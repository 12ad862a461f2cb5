"""The outcome of one test item or `check` call. docs/reports.md describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from parity.current_test import PYTEST
from parity.errors import without_secrets
from parity.results.plain import from_plain, to_plain

Status = Literal["passed", "failed", "known_fault", "inconclusive", "error", "skipped"]
FAILING: tuple[Status, ...] = ("failed", "error", "inconclusive")
"""The statuses that fail a test."""
OFF_SCALE = 1e30
"""In a picture, the share of the budget of an error that has no size, such as a NaN."""
BLIND_FLOOR = 0.10
"""A pass whose detection floor is above this is called weak."""
MOST_POINTS = 64


def shortened(share: float) -> float:
    """Three digits, which never turn an error beyond its budget into one within."""
    rounded = float(f"{min(share, OFF_SCALE):.3g}")
    return max(rounded, 1.01) if share > 1 else rounded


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
class HeatMap:
    """Where in a tensor the error lies. Its last dim runs across, and all the others down."""

    tensor: str
    ranks: list[int] = field(default_factory=list)
    example: dict[str, int] = field(default_factory=dict)
    shape: list[int]
    block: list[int]
    """How many rows and columns of the tensor one cell stands for."""
    cells: list[list[float | None]]
    """The largest share of an element's budget in each block, and None where nothing was compared."""


@dataclass(kw_only=True)
class Profile:
    """The share of the budget that was used along the model (`forward`, `backward`), by `rank` or by `step`.

    In one of the kind `training`, each point is named like `step 1: loss`.
    """

    kind: str
    tensor: str = ""
    example: dict[str, int] = field(default_factory=dict)
    dtype: str = ""
    points: dict[str, float]
    pooled: int = 1
    """Each point is the worst of this many, and is named after the first of them that exceeds its budget."""

    @classmethod
    def of(cls, kind: str, usages: Mapping[str, float], **fields: Any) -> Self:
        """With at most `MOST_POINTS` of these shares."""
        names, pooled, points = list(usages), max(-(-len(usages) // MOST_POINTS), 1), {}
        for start in range(0, len(names), pooled):
            group = names[start : start + pooled]
            name = next((name for name in group if usages[name] > 1), max(group, key=usages.__getitem__))
            points[name] = shortened(max(usages[name] for name in group))
        return cls(kind=kind, points=points, pooled=pooled, **fields)


@dataclass(kw_only=True)
class Failure:
    example: dict[str, int] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    held: list[Comparison] = field(default_factory=list)
    """Of the same example's comparisons that held, those that came closest to failing."""
    findings: list[Finding] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    """Every module whose own code is wrong, in the order in which they ran. The top-level one has an empty name."""
    heat_maps: list[HeatMap] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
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
    expected: bool = False
    """This call of `check` did not pass, and its test, which looked at it, did not fail for that."""
    checks: list[str] = field(default_factory=list)
    examples: int = 0
    options: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    not_checked: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    shapes: list[dict[str, int]] = field(default_factory=list)
    detection_floor: float | None = None
    floor_at: str = ""
    """The tensor or the span of modules that has that floor."""
    unseen: list[str] = field(default_factory=list)
    """The gradients of a pass that could have been all zeros in every example."""
    variations: list[str] = field(default_factory=list)
    """The hard values, strides and repeated calls that a pass covers."""
    layers: dict[str, Any] = field(default_factory=dict)
    """How many `modules` ran, how many of them were `paired`, and the `spans` that were judged as one."""
    quantization: dict[str, Any] = field(default_factory=dict)
    """What a quantized candidate loses against the original weights."""
    budget_used: float | None = None
    tensors: list[Comparison] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    """For a pass, the share of the budget that was used along the model and in each step of training."""
    failure: Failure | None = None
    logs: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    job: str = ""
    """In a merged report, the run that this came from."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def fails(self) -> bool:
        """Whether it makes a run red."""
        return self.status in FAILING and not self.expected

    @property
    def is_partial(self) -> bool:
        return self.passed and bool(self.not_checked)

    @property
    def is_blind(self) -> bool:
        return self.passed and ((self.detection_floor or 0) > BLIND_FLOOR or bool(self.unseen))

    def __bool__(self) -> bool:
        """So that `assert parity.check(...)` cannot pass by accident."""
        return self.passed

    def __str__(self) -> str:
        """The verdict and its cause, in a dozen lines at most."""
        from parity.results.messages import in_brief

        return without_secrets(in_brief(self))

    def describe(self) -> str:
        """Every finding, mismatch, note and log."""
        from parity.results.messages import in_full

        return without_secrets(in_full(self))

    def __repr__(self) -> str:
        return f"<Result {self.status}{': ' if self.reason else ''}{self.reason}>"

    def _repr_html_(self) -> str:
        """For a notebook."""
        from parity.reports.page import render_alone

        return render_alone(self)

    def to_dict(self) -> dict[str, Any]:
        """Exact builtin types and finite numbers only, as xdist and strict JSON need."""
        return dict(to_plain(self))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Unknown fields are left out. A field that is needed and missing, or of the wrong type, is a ValueError."""
        if isinstance(data, Mapping):
            if data.get("status") is None:
                raise ValueError("status: missing")
            data = {**data, "backend_label": data.get("backend_label") or data.get("backend")}
        return from_plain(cls, data)


class ParityFailure(AssertionError):
    """`assert_parity` did not pass. `result` is what `check` would have returned."""

    __module__ = "parity"  # A traceback prints this before the message.

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.describe() if PYTEST.test and PYTEST.test.is_verbose else str(self.result)
