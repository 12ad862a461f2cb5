"""Finds what a checkpoint loses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from parity.common.arrays import same_values
from parity.common.keys import Key
from parity.matching.rules import Rules
from parity.matching.seen import Seen
from parity.results.parts import Comparison
from parity.trace.observation import Replica
from parity.verdict.equality import judge_equal


def lost_weights(seen: Seen, first: int, rules: Rules) -> Iterator[Comparison]:
    """`first` is the number of the first step after loading."""
    for after, (saved, *_) in seen.trace.having("after", step=first - 1).items():
        key = Key("weight", after.path, step=first)
        for loaded in [] if rules.ignores(key) else seen.replicas(key.to("before")):
            if loaded.value is None or saved.value is None:
                continue
            if not (result := judge_equal("resume", key, loaded, saved.value, rules.tolerance(key))).passed:
                detail = f"as loaded, is not what was saved. {result.detail}"
                yield replace(result, problem="not_restored", detail=detail)


def lost_state(seen: Seen, first: int, rules: Rules, unbroken: Callable[[], Seen]) -> Iterator[Comparison]:
    """The state of schedulers, scalers and averages, whose loss may show in the weights only much later, or never.

    A loop may rebuild such state as it goes on. So it is lost only if it also ends otherwise than in the last step of
    an `unbroken` run.
    """
    lost = []
    for name, wanted in seen.trace.named("saved", step=first - 1).items():
        key = Key("saved", name, step=first)
        if not rules.ignores(key) and (not (found := seen.replicas(key.to("loaded"))) or _differs(found, wanted)):
            lost.append(key)
    if not lost:
        return
    other, detail = unbroken(), "as loaded, is not what was saved, and ends otherwise than in a run that never stopped."
    for key in lost:
        last = replace(key, step=max(seen.steps))
        if _differs(seen.replicas(last), other.replicas(last)):
            yield Comparison.of("resume", key, (), "not_restored", detail)


def lost_random_streams(seen: Seen, first: int, rules: Rules, reseeded: Callable[[], Seen]) -> Iterator[Comparison]:
    """A checkpoint must restore each global stream that the steps draw from, unless they seed it themselves.

    They do that if they leave it in the same state in a run that was `reseeded`.
    """

    def states(run: Seen, stream: str) -> set[int]:
        parts = [part for step in run.steps.values() if step.number >= first for part in step.parts]
        return {part.random_states[stream] for part in parts if stream in part.random_states}

    lost = {stream for part in seen.steps[first].parts for stream in part.lost_streams if states(seen, stream)}
    keys = {stream: Key("saved", f"random state.{stream}", step=first) for stream in sorted(lost)}
    if not (keys := {stream: key for stream, key in keys.items() if not rules.ignores(key)}):
        return
    other = reseeded()
    for stream, key in keys.items():
        if not states(seen, stream) & states(other, stream):
            detail = (
                f"the steps draw random numbers from {stream}, and loading does not restore its generator. If that is "
                "by design, say ignore=['saved(random state*)']."
            )
            yield Comparison.of("resume", key, (), "not_restored", detail)


def _differs(found: Sequence[Replica], wanted: Sequence[Replica]) -> bool:
    """Each rank may have a value of its own, and on another world size one of another shape."""
    for one in [replica.value for replica in found if not replica.absent]:
        alike = [other.value for other in wanted if not other.absent and other.value.shape == one.shape]
        if alike and not any(same_values(one, other) for other in alike):
            return True
    return False
