"""Looks for the valid gradient that the candidate took at the reference's kinks and tied maxima."""

import math
from collections.abc import Sequence

import torch

from parity.common.arrays import same_values
from parity.common.keys import RESULTS
from parity.matching.pair import Pair
from parity.reference.expected import Expected
from parity.reference.kinks import EVERY_KINK, SLOPES
from parity.reference.norms import as_real, size_of
from parity.reference.oracle import Oracle
from parity.trace.trace import Trace

_MOST_SITES = 12


def conventions_of(pairs: Sequence[Pair], oracle: Oracle) -> dict[str, str]:
    """The conventions under which the reference comes closest to the candidate. They never change an output."""
    keys = {id(expected): key for key, expected in oracle.expected.trace.items()}
    grads = [p for p in pairs if p.key.is_gradient and isinstance(p.expected, Expected) and p.structure is None]
    run = oracle.plain_run(oracle.job, conventions={})
    plain, sites = run.observation.trace, run.sites

    def distance(found: Trace) -> float:
        outputs = [key for key in plain.having(*RESULTS) if torch.is_tensor(plain[key])]
        if found.keys() != plain.keys() or not all(same_values(found[key], plain[key]) for key in outputs):
            return math.inf
        errors = [size_of(as_real(p.actual), [as_real(found[keys[id(p.expected)]])], p.expected.weight) for p in grads]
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
            tried = {**best, key: option}
            if (found := distance(oracle.plain_run(oracle.job, conventions=tried).observation.trace)) < 0.99 * least:
                best, least = tried, found
    return best
