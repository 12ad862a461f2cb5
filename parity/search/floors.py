"""How large an error in each tensor could have gone unnoticed, over all the passing examples of an item."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from parity.checks.layers import LayerVerdict, has_layers
from parity.checks.trial import Trial
from parity.common import margins
from parity.common.errors import RunError
from parity.matching.pair import Pair
from parity.reference.expected import Expected
from parity.results.parts import Comparison
from parity.verdict.judge import judge

_MOST_SPARES, _FAR_LOWER = 3, 2.0


@dataclass
class _Kept:
    """An example whose floors may yet be measured, with their estimates."""

    trial: Trial
    layers: LayerVerdict | None
    floors: dict[tuple[str, str], float]

    @property
    def fullness(self) -> tuple[bool, bool, int, float]:
        """Hard values can saturate a model, which leaves little of its gradients to be seen."""
        has_layers = _sharpening(self.layers) is not None
        return not self.trial.job.has_hard_values, has_layers, len(self.floors), -max(self.floors.values())


class Floors:
    def __init__(self, with_layers: bool) -> None:
        self._with_layers = with_layers
        self.tensors: dict[tuple[str, str], Comparison] = {}
        """Each tensor's worst use of its budget, and the smallest error in it that some example would have caught."""
        self.must_be_seen: set[str] = set()
        self.places: dict[str, str] = {}
        """For a tensor that was judged layer by layer, the span of modules that computed it."""
        self.boundaries: dict[str, Comparison] = {}
        """Each boundary of a module at its worst, also where the hooks made another program of the candidate."""
        self._resolved: set[str] = set()
        self._examples: set[object] = set()
        self._kept: list[_Kept] = []

    def add(self, trial: Trial) -> None:
        hooked = trial.layers if self._with_layers else None
        pairs, layers = trial.verdict.pairs, _sharpening(hooked)
        # On the candidate's noisy values, a gradient that is zero in theory no longer looks it.
        own = [p for p in pairs if p.check != "layers" or (layers and p.key.is_boundary)]
        self._resolved |= {p.path for p in own if isinstance(p.expected, Expected) and p.expected.is_resolved()}
        self._resolved |= {p.path for p in pairs if p.key.role == "update" and not _is_noise(p)}
        self.must_be_seen |= {pair.path for pair in pairs if _must_be_seen(pair)}
        self.places |= {pair.path: layers.place(pair.key) for pair in layers.pairs} if layers else {}
        self._examples.add((trial.job.seed, repr(trial.job.options)))
        for new in [c for c in trial.verdict.comparisons if hooked and c.key.is_boundary]:
            self.boundaries[new.tensor] = max(self.boundaries.get(new.tensor, new), new, key=lambda c: c.usage or 0)
        comparisons = _merged(trial.verdict.comparisons, hooked)
        for new in comparisons:
            old = self.tensors.setdefault((new.check, new.tensor), replace(new, ranks=[]))
            if (new.usage or 0) > (old.usage or 0):
                old.usage, old.error = new.usage, new.error
            old.sharpen(new)
        floors = {(c.check, c.tensor): c.allowed for c in comparisons if c.informative and c.allowed}
        if floors and trial.runner.oracle.is_small:
            kept = [*self._kept, _Kept(trial, hooked, floors)]
            fullest = max(kept, key=lambda one: one.fullness)
            sharpest = sorted((one for one in kept if one is not fullest), key=lambda one: max(one.floors.values()))
            self._kept = [fullest, *sharpest[:_MOST_SPARES]]

    def measure(self) -> None:
        """Replace the estimated floors by measured ones, from the example that showed most.

        A tensor may be all but zero in that one, so others are measured too if they promise a far lower floor.
        """
        kept, self._kept = self._kept, []
        measured: dict[tuple[str, str], float] = {}
        for one in kept:
            worst = max(measured, key=measured.__getitem__, default=None)
            if worst is None or one.floors.get(worst, math.inf) * _FAR_LOWER < measured[worst]:
                for found in _measured(one):
                    if (found.allowed or 0) < measured.get(key := (found.check, found.tensor), math.inf):
                        measured[key] = self.tensors[key].allowed = found.allowed or 0.0
                        self.tensors[key].informative = found.informative or len(self._examples) > 1

    def absorb(self, other: Self) -> None:
        """Take in another part of the same model. If both have a tensor of one name, the weaker counts."""
        for name, new in other.tensors.items():
            old = self.tensors.get(name, new)
            weaker = max(old, new, key=lambda tensor: (not tensor.informative, tensor.allowed or 0))
            self.tensors[name] = replace(weaker, usage=max(old.usage, new.usage, key=lambda usage: usage or 0))
        self.must_be_seen |= other.must_be_seen
        self.places |= other.places
        # The stages came from first to last, and gradients arise the other way round.
        gradients = {name: tensor for name, tensor in other.boundaries.items() if tensor.key.is_gradient}
        self.boundaries = gradients | self.boundaries | other.boundaries
        self._resolved |= other._resolved

    def sharpen(self, wider: Self, least: float) -> None:
        """Take the floors of a run in a `wider` dtype, though none below `least`."""
        for name, tensor in self.tensors.items():
            if (other := wider.tensors.get(name)) and other.allowed is not None and self.has_floor(tensor):
                tensor.sharpen(replace(other, allowed=max(other.allowed, least), allowed_scale=None))

    def forget_trials(self) -> None:
        self._kept = []

    def has_floor(self, tensor: Comparison) -> bool:
        """A tensor that is zero in theory, such as the gradient of a key's bias, has none."""
        return tensor.allowed is not None and (
            tensor.allowed < margins.ZERO_IN_THEORY or tensor.tensor in self._resolved
        )


def _measured(kept: _Kept) -> list[Comparison]:
    trial, layers = kept.trial, _sharpening(kept.layers)
    for oracle in filter(None, (trial.runner.oracle, layers.oracle if layers else None)):
        with contextlib.suppress(RunError):
            oracle.measure_floor()
    comparisons = _merged([judge(pair) for pair in trial.verdict.pairs], kept.layers)
    return [comparison for comparison in comparisons if (comparison.check, comparison.tensor) in kept.floors]


def _sharpening(hooked: LayerVerdict | None) -> LayerVerdict | None:
    """The verdict layer by layer, if it speaks for the candidate as that runs without hooks."""
    return hooked if hooked and hooked.pairs and hooked.same_program else None


def _merged(comparisons: Sequence[Comparison], hooked: LayerVerdict | None) -> list[Comparison]:
    """An output or a gradient that was also judged at the end of its own span has the lower of its two floors."""
    merged, layers = [replace(c) for c in comparisons if c.check != "layers"], _sharpening(hooked)
    spans = [c.allowed or 0.0 for c in comparisons if c.check == "layers" and c.informative and not c.key.is_gradient]
    for output in [c for c in merged if c.check == "forward" and not c.informative and spans]:
        # The hooked program is another one. But it passed, and the plain run's output is no further from it than this.
        if hooked and (floor := hooked.shifts.get(output.key, math.inf) + max(spans)) < 1:
            output.allowed, output.informative = floor, True
    by_layers = {c.tensor: c for c in comparisons if c.check == "layers"} if layers else {}
    for comparison in merged:
        sharper = by_layers.get(comparison.tensor)
        # A gradient that is zero in theory is all noise on both sides, however the span before it was fed.
        if (
            has_layers(comparison)
            and sharper
            and ((comparison.allowed or 0) < margins.ZERO_IN_THEORY or (sharper.allowed or 0) < margins.SHARP_FLOOR)
        ):
            comparison.sharpen(sharper)
    return [*merged, *(c for c in by_layers.values() if layers and c.key.is_boundary)]


def _is_noise(update: Pair) -> bool:
    """Whether plain SGD made this update from a gradient that is zero in theory, far below any weight's last digit."""
    return bool(update.expected.size.rms * 1e4 < update.expected.allowed().rms)


def _must_be_seen(pair: Pair) -> bool:
    """Whether it is an output that the reference computes. A constant, and a mask of zeros and infinities, are not."""
    expected = pair.expected
    if pair.check != "forward" or pair.key.role != "output" or not isinstance(expected, Expected):
        return False
    return (
        bool(expected.real.numel())
        and not expected.constant
        and not (expected.weight is not None and not expected.size.peak and expected.truth.isinf().any())
    )
