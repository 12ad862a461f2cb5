"""The parts of a result: comparisons, findings, and the numbers behind its pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from parity.common.keys import Key

OFF_SCALE = 1e30
"""In a picture, the share of the budget of an error that has no size, such as a NaN."""
MOST_POINTS, MOST_HELD = 64, 50


def shortened(share: float) -> float:
    """Three digits, which never turn an error beyond its budget into one within."""
    rounded = float(f"{min(share, OFF_SCALE):.3g}")
    return max(rounded, 1.01) if share > 1 else rounded


@dataclass(kw_only=True)
class Comparison:
    """One tensor, as one set of ranks held it, against what was expected."""

    check: str
    tensor: str
    ranks: list[int] = field(default_factory=list)
    problem: str | None = None
    detail: str = ""
    error: float | None = None
    """The RMS error, relative to the truth's RMS."""
    allowed: float | None = None
    """The largest relative RMS error that would have passed."""
    allowed_scale: float | None = None
    """The same for an error that is one wrong factor, where the slope has shown more."""
    usage: float | None = None
    """The share of the budget that was used: above 1 fails."""
    informative: bool = False
    """An all-zero candidate would have failed."""
    key: Key = field(default=Key("other", ""), compare=False, repr=False)
    """What `tensor` stands for. It is not stored."""

    @classmethod
    def of(cls, check: str, key: Key, ranks: Sequence[int] = (), problem: str | None = None, detail: str = "") -> Self:
        return cls(check=check, tensor=str(key), key=key, ranks=list(ranks), problem=problem, detail=detail)

    def sharpen(self, other: Self) -> None:
        """Take the lower floors of another look at the same tensor."""
        for name in ("allowed", "allowed_scale"):
            floors = [floor for one in (self, other) if (floor := getattr(one, name)) is not None]
            setattr(self, name, min(floors, default=None))
        self.informative |= other.informative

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


@dataclass(frozen=True)
class PositionGap:
    """The mean gap of the tokens at these positions, and that of the reference's rounded run, in nats."""

    first: int
    last: int
    gap: float
    rounding: float


@dataclass(frozen=True)
class WorstToken:
    rollout: str
    position: int
    before: str
    text: str
    truth: float
    reported: float | None = None


@dataclass(kw_only=True)
class LogprobGaps:
    """How far a sampler's log-probabilities are from the model's. A ratio is the model's probability over its own."""

    tokens: int
    rollouts: int
    mean_gap: float
    rounding_gap: float
    k1: float
    k3: float
    mean_factor: float
    """The mean of each ratio or its inverse, whichever is larger."""
    lowest_ratio: float
    highest_ratio: float
    ratio_tail: dict[str, float]
    """For some factors, the share of the tokens that are off by more."""
    sequence_gap: float
    """The largest size of the sum of one rollout's log-ratios."""
    bin_width: float
    counts: list[int]
    """A histogram of the log-ratios, centred on zero. The bins at its ends take all that lie beyond."""
    rounding_counts: list[int]
    by_position: list[PositionGap]
    worst: list[WorstToken]


@dataclass(kw_only=True)
class Failure:
    example: dict[str, int] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    held: list[Comparison] = field(default_factory=list)
    """Of the same example's comparisons that held, those that came closest to failing."""
    more_held: int = 0
    findings: list[Finding] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    """Every module whose own code is wrong, in the order in which they ran. The top-level one has an empty name."""
    heat_maps: list[HeatMap] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    traceback: str = ""
    command: str | None = None
    replay: str | None = None

    def hold(self, comparisons: Sequence[Comparison]) -> None:
        """Keep the first of these, and count the rest."""
        self.held, self.more_held = list(comparisons[:MOST_HELD]), len(comparisons[MOST_HELD:])
