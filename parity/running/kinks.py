"""Looks for the valid gradient that the candidate took at the reference's kinks and tied maxima."""

import math
from collections.abc import Sequence

import torch

from parity.compare.pair import Pair
from parity.compare.sharding import same_values
from parity.paths import is_grad
from parity.reference.expected import Expected
from parity.reference.kinks import EVERY_KINK, SLOPES
from parity.reference.norms import as_real, size_of
from parity.reference.oracle import Oracle

_MOST_SITES = 12


def conventions_of(pairs: Sequence[Pair], oracle: Oracle) -> dict[str, str]:
    """The conventions under which the reference comes closest to the candidate. They never change an output."""
    paths = {id(expected): path for path, expected in oracle.expected.by_path.items()}
    grads = [p for p in pairs if is_grad(p.path) and isinstance(p.expected, Expected) and p.structure is None]
    plain, sites = oracle.plain_run({})

    def distance(found: dict[str, torch.Tensor]) -> float:
        outputs = (path for path in oracle.expected.outputs if torch.is_tensor(plain.get(path)))
        if found.keys() != plain.keys() or not all(same_values(found[path], plain[path]) for path in outputs):
            return math.inf
        errors = [size_of(as_real(p.actual), [as_real(found[paths[id(p.expected)]])], p.expected.weight) for p in grads]
        ratios = [
            (e.rms / p.expected.allowed().rms, e / p.expected.allowed()) for e, p in zip(errors, grads, strict=True)
        ]
        return sum(min(math.hypot(*ratio), 1e30) ** 2 for ratio in ratios)

    best, least = dict[str, str](), distance(plain) if sites else 0.0
    # One kink may hide the next, as when zeros pass through several ReLUs, so first all are changed together.
    groups = {EVERY_KINK: SLOPES, **dict(sites)}
    if len(groups) <= len(sites) <= _MOST_SITES:
        groups |= {str(number): options for number, (_, options) in enumerate(sites)}
    for key, options in groups.items():
        for option in options if least > 0 else ():
            if (found := distance(oracle.plain_run(tried := {**best, key: option})[0])) < 0.99 * least:
                best, least = tried, found
    return best
