"""One example, from a run of the candidate to the pairs that decide it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from parity.checks.conventions import conventions_of
from parity.checks.decoding import decode, generate
from parity.checks.following import choices_of, follow
from parity.checks.passes import backward, forward, replicas
from parity.checks.round_trip import round_trip
from parity.checks.runner import Runner
from parity.checks.training import training
from parity.checks.widening import widen_budgets
from parity.common.keys import BOUNDARIES
from parity.matching.match import Found, Matched, match
from parity.matching.pair import Pair
from parity.matching.routes import Routing, match_routes
from parity.matching.seen import Seen
from parity.reference.expected import Expected
from parity.suite.case import PASSES
from parity.trace.pins import Pins
from parity.verdict.judge import judge
from parity.verdict.side_effects import side_effects


@dataclass
class Matches:
    """What the checks found in a run of the candidate. The `runner` has the reference's run that it was held to."""

    runner: Runner
    seen: Seen
    found: list[Matched]
    routings: list[list[Routing]]
    """The ways to pair the candidate's routes with the reference's choices, the best first."""

    @property
    def pairs(self) -> list[Pair]:
        return [item for item in self.found if isinstance(item, Pair)]


def match_example(runner: Runner, seen: Seen) -> Matches:
    """Pair each tensor with the reference's, and give each pair the budget that rounding accounts for.

    The reference runs again only to follow the candidate, and samples rounding only while some pair exceeds its budget.
    """
    runner = follow(runner, seen)
    runner.oracle.with_declared_noise()
    matches = _collect_pairs(runner, seen)
    for pins_where_both_are_right in (_at_near_ties, _at_kinks):
        if pins := pins_where_both_are_right(matches):
            matches = _collect_pairs(matches.runner.following(pins), seen)
        # Trying the kinks takes many runs, so rounding gets its chance to explain a mismatch before that.
        widen_budgets(matches.pairs, matches.runner.oracle)
    if over := [pair.expected for pair in matches.pairs if isinstance(pair.expected, Expected) and pair.excess() > 1]:
        matches.runner.oracle.allow_for_foreign_code(over)
    if any(pair.tolerance is None for pair in matches.pairs):
        matches.runner.oracle.measure_jumps()
    return matches


def _collect_pairs(runner: Runner, seen: Seen) -> Matches:
    expected, rules, checks = runner.expected, runner.rules, runner.job.checks
    found = [*match(expected, seen, rules, *BOUNDARIES, step=None)]
    found += [item for name in checks if name in CHECKS for item in CHECKS[name](runner, seen)]
    if passes := [name for name in checks if name in PASSES]:
        found += side_effects(expected, seen.ranks, rules, passes[0])
    return Matches(runner, seen, found, match_routes(seen.ranks, expected, runner.job.inputs))


def _at_near_ties(matches: Matches) -> Pins | None:
    """After a mismatch, have the reference choose as the candidate did wherever rounding could tip the choice."""
    runner = matches.runner
    differs = any(routing.wrong for routing in matches.routings[0]) or any(pair.excess() > 1 for pair in matches.pairs)
    if not (differs and runner.expected.choices.made):
        return None
    return replace(runner.pins, choices=choices_of(runner, matches.seen, matches.routings))


def _at_kinks(matches: Matches) -> Pins | None:
    """If only gradients differ, the candidate may have taken another of the valid ones at a kink or a tied maximum."""
    runner, pairs = matches.runner, matches.pairs
    failing = {p.check for p in pairs if (p.excess() > 1 if p.tolerance is None else not judge(p).passed)}
    if failing != {"backward"} or runner.pins.conventions is not None:
        return None
    conventions = conventions_of(pairs, runner.oracle)
    return replace(runner.pins, conventions=conventions) if conventions else None


CHECKS: dict[str, Callable[[Runner, Seen], Found]] = {
    "forward": forward,
    "backward": backward,
    "replicas": replicas,
    "round_trip": round_trip,
    "decode": decode,
    "generate": generate,
    "training": training,
    "resume": training,
}
"""These may be asked several times for one example. Those that make examples of their own are in `verdicts.py`."""
