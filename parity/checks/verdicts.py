"""Turns the pairs of one example into its comparisons, and adds the checks that make examples of their own."""

from dataclasses import dataclass, field

from parity.checks.batching import batch
from parity.checks.beyond_steps import beyond_the_steps
from parity.checks.example import Matches
from parity.checks.quantized import stored_weights
from parity.matching.match import Matched
from parity.matching.pair import Pair
from parity.matching.routes import Routing, sift
from parity.results.coverage import Gap
from parity.results.notes import Note
from parity.results.parts import Comparison
from parity.verdict.judge import judge


@dataclass
class Verdict:
    """How one run of the candidate compares. The `pairs` hold the tensors behind the `comparisons`."""

    pairs: list[Pair] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    routings: list[Routing] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[Note | str] = field(default_factory=list)


def judge_example(matches: Matches) -> Verdict:
    runner, seen, job = matches.runner, matches.seen, matches.runner.job
    found: list[Matched] = [judge(item) if isinstance(item, Pair) else item for item in matches.found]
    if "batch" in job.checks:
        found += batch(runner, seen)
    if job.is_training and not _has_mismatch(found):
        found += beyond_the_steps(matches)
    routings, unpaired = sift(matches.routings[0], failing=_has_mismatch(found))
    routes = [routing.comparison(job.checks[0]) for routing in routings]
    found = [*stored_weights(runner, seen), *routes, *found, *unpaired]
    if runner.pins.conventions:
        found.append("At a kink or a tied maximum, the reference took the valid gradient that the candidate took.")
    return Verdict(
        pairs=matches.pairs,
        comparisons=[item for item in found if isinstance(item, Comparison)],
        routings=routings,
        gaps=[item for item in found if isinstance(item, Gap)],
        notes=[item for item in found if isinstance(item, Note | str)],
    )


def _has_mismatch(found: list[Matched]) -> bool:
    return any(isinstance(item, Comparison) and not item.passed for item in found)
