"""The geometry of the page's pictures. The templates draw it, and the style sheet colours it for light and dark."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from parity.results.parts import OFF_SCALE, Comparison, HeatMap, LogprobGaps, Profile
from parity.results.result import Result
from parity.results.text import ranks_text, title

# A heat map's colours change at these shares of the budget.
_COLOUR_BOUNDS = (0.1, 0.5, 1, 10, 100, 1e3, 1e4, OFF_SCALE / 10)
_LOWEST, _HIGHEST, _MOST_TICKS = -2, 12, 5
_MOST_BARS = 10
_PROBLEMS = {"values": "unequal", "replicas": "unequal", "nonfinite": "not finite"}


def times(share: float | None) -> str:
    """A share of the budget in words."""
    if share is None:
        return "n/a"
    if share >= OFF_SCALE:
        return "off the scale"
    if share <= 1:
        return f"{share:.0%}" if share >= 0.01 or not share else "<1%"
    rounded = max(float(f"{share:.3g}"), 1.01)
    return (f"{rounded:,g}" if rounded < 1e6 else re.sub(r"e\+0?", "e", f"{rounded:.2g}")) + "\u00d7"


def of_budget(share: float) -> str:
    return times(share) if share >= OFF_SCALE else f"at {times(share)}{' of' * (share <= 1)} its budget"


class Bar(NamedTuple):
    name: str
    share: float
    words: str


def common_ranks(comparisons: Iterable[Comparison]) -> str:
    """The ranks of all the mismatches, if they are the same, so that they are named only once."""
    ranks = {tuple(comparison.ranks) for comparison in comparisons if not comparison.passed}
    return ranks_text(ranks.pop()) if len(ranks) == 1 and () not in ranks else ""


def tensor_bars(comparisons: Sequence[Comparison]) -> list[Bar]:
    """One for each tensor, as the count in a failure's reason has it. Its first mismatch stands for any others."""
    bars, named = dict[str, Bar](), common_ranks(comparisons)
    for c in comparisons:
        name = (c.tensor if named else title(c)) + (f" ({c.check})" if c.check in ("replicas", "round_trip") else "")
        if c.problem is not None and (c.usage or 0) <= 1:
            # A wrong shape, a missing gradient and the like have no size.
            bar = Bar(name, OFF_SCALE, _PROBLEMS.get(c.problem, c.problem.replace("_", " ")))
        else:
            bar = Bar(name, c.usage or 0, "equal" if c.passed and not (c.usage or c.allowed) else times(c.usage))
        bars.setdefault(c.tensor, bar)
    return list(bars.values())


def profile_bars(profile: Profile) -> list[Bar]:
    return [Bar(name, share, times(share)) for name, share in profile.points.items()]


def sample(bars: Sequence[Bar]) -> list[Bar]:
    """Pick the first bars that fail and a few that pass, since the contrast between them points to the fault."""
    wrong, right = [bar for bar in bars if bar.share > 1], [bar for bar in bars if bar.share <= 1]
    wrong = wrong[: _MOST_BARS - min(len(right), _MOST_BARS // 3)]
    return wrong + right[: _MOST_BARS - len(wrong)]


def weakest_first(result: Result) -> list[Comparison]:
    """The tensor that sets the floor leads. One that is zero in theory has no floor, and comes last."""
    floor = result.detection_floor or 0.0

    def place(tensor: Comparison) -> tuple[bool, bool, float]:
        own = min(tensor.allowed or 0.0, 1.0)
        return not result.floor_at.endswith(tensor.tensor), own > floor, -own

    return sorted(result.tensors, key=place)


def training_grid(profile: Profile) -> tuple[list[str], dict[str, dict[str, float]]]:
    """The stages, and for each step the share of the budget in each of them."""
    steps: dict[str, dict[str, float]] = {}
    for name, share in profile.points.items():
        step, _, stage = name.partition(": ")
        steps.setdefault(step, {})[stage] = share
    return list(dict.fromkeys(stage for own in sorted(steps.values(), key=len, reverse=True) for stage in own)), steps


@dataclass(frozen=True)
class Scale:
    """A logarithmic axis for shares of the budget, from 1% to ten to the power of `top`."""

    top: int

    @classmethod
    def over(cls, shares: Iterable[float]) -> Scale:
        largest = max((share for share in shares if share < OFF_SCALE), default=0.0)
        return cls(min(math.ceil(math.log10(max(largest, 10))), _HIGHEST))

    def place(self, share: float) -> float:
        """Return the position of `share` as a percentage of the axis."""
        power = math.log10(share) if share > 0 else _LOWEST
        return round(100 * min(max((power - _LOWEST) / (self.top - _LOWEST), 0), 1), 1)

    def ticks(self) -> dict[str, float]:
        powers = range(0, self.top + 1, -(-(self.top + 1) // _MOST_TICKS))
        return {times(10.0**power) if power else "budget": self.place(10.0**power) for power in powers}


def level(share: float | None) -> str:
    return "none" if share is None else f"h{bisect.bisect_left(_COLOUR_BOUNDS, share)}"


def heat_paths(heat_map: HeatMap) -> dict[str, str]:
    """For each colour, an SVG path whose stroke covers its cells."""
    strokes: dict[str, list[str]] = {}
    for y, row in enumerate(heat_map.cells):
        x = 0
        for name, run in itertools.groupby(map(level, row)):
            length = len(list(run))
            strokes.setdefault(name, []).append(f"M{x} {y}h{length}")
            x += length
    return {name: "".join(parts) for name, parts in strokes.items()}


def heat_values(heat_map: HeatMap) -> str:
    """Each cell's share of the budget, to two digits, with a semicolon between rows."""
    return ";".join(" ".join("-" if share is None else f"{share:.2g}" for share in row) for row in heat_map.cells)


def axis_names(heat_map: HeatMap) -> list[str]:
    """An axis is named after a dim of the example only if no other dim has its size."""
    fitting = [[name for name, size in heat_map.example.items() if size == length] for length in heat_map.shape]
    return [f"{names[0]} (dim {axis})" if len(names) == 1 else f"dim {axis}" for axis, names in enumerate(fitting)]


def rows_of(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1])


def expert_loads(stored: object) -> list[list[int]]:
    """Return the token counts of each router call. A backend's details may hold anything, so the rest is ignored."""
    calls = stored if isinstance(stored, list) else []
    return [c for c in calls if isinstance(c, list) and c and all(type(count) is int and count >= 0 for count in c)]


class PairedBar(NamedTuple):
    """The heights of a sampler's value and of rounding's, as percentages of the chart."""

    height: float
    rounding: float
    words: str


def _paired(rows: Sequence[tuple[float, float, str]]) -> list[PairedBar]:
    top = max((value for row in rows for value in row[:2]), default=0.0) or 1.0
    return [PairedBar(round(100 * own / top, 1), round(100 * other / top, 1), words) for own, other, words in rows]


def ratio_reach(gaps: LogprobGaps) -> float:
    """The ratio at the right end of the histogram."""
    return math.exp(min(gaps.bin_width * (len(gaps.counts) // 2), 100))


def ratio_bars(gaps: LogprobGaps) -> list[PairedBar]:
    pairs = enumerate(zip(gaps.counts, gaps.rounding_counts, strict=False), -(len(gaps.counts) // 2))
    return _paired(
        [
            (a**0.5, b**0.5, f"log-ratio {n * gaps.bin_width:.2g}: {a:,} tokens, {b:,} by rounding")
            for n, (a, b) in pairs
        ]
    )


def position_bars(gaps: LogprobGaps) -> list[PairedBar]:
    spans = gaps.by_position
    return _paired(
        [(s.gap, s.rounding, f"{s.first} to {s.last}: {s.gap:.2g}, {s.rounding:.2g} by rounding") for s in spans]
    )
