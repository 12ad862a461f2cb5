"""Look for the smallest example that fails, with Hypothesis."""

import bisect
import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample, Unsatisfiable

from parity.common.errors import InvalidArgument
from parity.examples.example import Example, Space
from parity.examples.inputs import has_extreme_rows

DEFAULT_EXAMPLES = 20
_ENOUGH_FOR_THE_LARGEST = 10
_SHRINK_RUNS = 150
_SHRINK_SECONDS = 60.0
# Hypothesis mixes in literals from whichever of the user's modules happen to be imported, which would make a run
# depend on -k or on the xdist worker. Drawing far from any plausible literal keeps one seed to one run.
_OFFSET = 3**25


class Next(Enum):
    """What the search should do after an example."""

    GO_ON = "passed"
    SHRINK = "failed, and a smaller example might too"
    STOP = "failed, and no more examples should run"


def profile_examples() -> int:
    """The count that the user's Hypothesis profile asks for, if it sets one."""
    asked = hypothesis.settings().max_examples
    return DEFAULT_EXAMPLES if asked == hypothesis.settings.get_profile("default").max_examples else asked


def search(
    space: Space,
    pinned: Sequence[Mapping[str, int]],
    count: int,
    seed: int,
    run: Callable[[Example], Next],
    free: Collection[str] = (),
) -> None:
    """Run the `pinned` examples, then `count` drawn ones. After a failure, run ever smaller ones.

    Kernels change their path beyond some size, so the last of many examples has all the `free` dims at their largest.
    """
    largest = space.largest(free) if count >= _ENOUGH_FOR_THE_LARGEST else None
    count -= largest is not None
    runner = _Runner(run, random.Random(seed).randrange(10**6))
    for position, given in enumerate(pinned):
        if runner.fails(space.pinned(given, runner.next_seed).dims, -1 - position, given.get("seed")):
            # Hypothesis shrinks only what it drew itself, so it needs the chance to meet this failure.
            count = max(count, DEFAULT_EXAMPLES)
            break
    if count and not runner.stopped:
        settings = hypothesis.settings(
            max_examples=count,
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(NoSuchExample, Unsatisfiable):
            hypothesis.find(_draws(space), lambda d: runner.fails(*d), settings=settings, random=random.Random(seed))
    if largest is None or runner.has_failed:
        return
    runner.next_seed = next(filter(has_extreme_rows, itertools.count(runner.next_seed)))
    if runner.fails(largest, 0):
        # Hypothesis did not meet this failure, so each dim is bisected.
        for name in free:
            options = space.with_smaller(largest, name)
            smallest = bisect.bisect_left(options, True, key=lambda dims: runner.fails(dims, 0))
            largest = [*options, largest][smallest]


class _Runner:
    """Hands out seeds, remembers outcomes, and keeps shrinking within its budget."""

    def __init__(self, run: Callable[[Example], Next], first_seed: int) -> None:
        self._run = run
        self._outcomes: dict[tuple[int, ...], bool] = {}
        self._failed_at: tuple[int, float] | None = None
        self._seeds: dict[tuple[int, ...], int] = {}
        self.next_seed = first_seed
        self.stopped = False

    def fails(self, dims: Mapping[str, int], nonce: int, seed: int | None = None) -> bool:
        # Seeds count upward, so that consecutive examples go through every input scale. After a failure the seed stays
        # put, and only the sizes shrink.
        drawn = (*dims.values(), nonce)
        seed = self._seeds.setdefault(drawn, self.next_seed if seed is None else seed)
        key = (*dims.values(), seed)
        if key not in self._outcomes:
            step = Next.GO_ON if self._spent() else self._run(Example(dims, seed))
            self._outcomes[key] = step is not Next.GO_ON
            self.stopped |= step is Next.STOP
            if self._failed_at is None and step is Next.GO_ON:
                self.next_seed += 1
            elif self._failed_at is None:
                self._failed_at, self.next_seed = (len(self._outcomes), time.monotonic()), seed
        return self._outcomes[key]

    @property
    def has_failed(self) -> bool:
        return self._failed_at is not None

    def _spent(self) -> bool:
        if self._failed_at is None:
            return False
        runs, when = self._failed_at
        return self.stopped or len(self._outcomes) - runs > _SHRINK_RUNS or time.monotonic() - when > _SHRINK_SECONDS


def _index(count: int) -> st.SearchStrategy[int]:
    return st.integers(_OFFSET, _OFFSET + count - 1).map(lambda value: value - _OFFSET)


@st.composite
def _draws(draw: st.DrawFn, space: Space) -> tuple[dict[str, int], int]:
    def choose(values: Sequence[int]) -> int:
        # One draw over the values and then the awkward ones again: an awkward size shrinks into the plain range.
        awkward = _awkward(values, space.world_sizes)
        position = draw(_index(2 * len(values)))
        return values[position] if position < len(values) else awkward[position % len(awkward)]

    try:
        dims = space.pick(choose)
    except InvalidArgument:
        hypothesis.reject()
    # The second value lets one shape be drawn again, to run with other data.
    return dims, draw(_index(2**16))


def _awkward(values: Sequence[int], world_sizes: Sequence[int]) -> list[int]:
    """The sizes at which code tends to break: the ends, primes, and one off a tile or a multiple of the ranks."""
    low, high = values[0], values[-1]
    tiles = [2**power + step for power in range(1, high.bit_length() + 1) for step in (-1, 1)]
    primes = [
        next((n for n in range(max(start, 2), high + 1) if all(n % d for d in range(2, math.isqrt(n) + 1))), low)
        for start in (low, (low + high) // 2)
    ]
    ranks = [size for world in world_sizes for size in (world - 1, world + 1, (high - 1) // world * world + 1)]
    odd = sorted({size for size in (*tiles, *primes, *ranks) if size in values})
    return [low, high, values[min(1, len(values) - 1)], *odd]
