"""Finds what a checkpoint loses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from parity.compare.rules import Rules
from parity.compare.sharding import same_values
from parity.compare.training.gathering import Gathered
from parity.compare.training.steps import unequal
from parity.execution.observation import Replica
from parity.execution.training.steps import AFTER, BEFORE, LOADED, SAVED, WEIGHT, Quantity
from parity.results.model import Comparison


def lost_weights(check: str, saved: Gathered, loaded: Gathered, rules: Rules) -> Iterator[Comparison]:
    for name, (first, *_) in saved.tables[AFTER].items():
        quantity = Quantity(loaded.number, WEIGHT, name)
        for result in unequal(check, quantity, loaded.replicas(BEFORE, name), first, rules):
            yield replace(result, problem="not_restored", detail=f"as loaded, is not what was saved. {result.detail}")


def lost_state(
    check: str, saved: Gathered, resumed: Sequence[Gathered], rules: Rules, unbroken: Callable[[], Gathered]
) -> Iterator[Comparison]:
    """The state of schedulers, scalers and averages, whose loss may show in the weights only much later, or never.

    A loop may rebuild such state as it goes on. So it is lost only if it also ends otherwise than in the last step of
    an `unbroken` run.
    """
    lost = {}
    for name, wanted in saved.tables.get(SAVED, {}).items():
        path, found = str(Quantity(resumed[0].number, SAVED, name)), resumed[0].replicas(LOADED, name)
        if not (rules.ignores(path) or rules.ignores(name)) and (not found or _differs(found, wanted)):
            lost[name] = path
    if not lost:
        return
    last, detail = unbroken(), "as loaded, is not what was saved, and ends otherwise than in a run that never stopped."
    for name, path in lost.items():
        if _differs(resumed[-1].replicas(SAVED, name), last.replicas(SAVED, name)):
            yield Comparison(check=check, tensor=path, problem="not_restored", detail=detail)


def lost_random_streams(
    check: str, resumed: Sequence[Gathered], rules: Rules, reseeded: Callable[[], Sequence[Gathered]]
) -> Iterator[Comparison]:
    """A checkpoint must restore each global stream that the steps draw from, unless they seed it themselves.

    They do that if they leave it in the same state in a run that was `reseeded`.
    """

    def states(steps: Sequence[Gathered], stream: str) -> set[int]:
        return {part.random_states[stream] for step in steps for part in step.parts if stream in part.random_states}

    lost = {stream for part in resumed[0].parts for stream in part.lost_streams if states(resumed, stream)}
    paths = {stream: str(Quantity(resumed[0].number, SAVED, f"random state.{stream}")) for stream in sorted(lost)}
    paths = {stream: path for stream, path in paths.items() if not rules.ignores(path)}
    other = reseeded() if paths else ()
    for stream, path in paths.items():
        if not states(resumed, stream) & states(other, stream):
            detail = (
                f"the steps draw random numbers from {stream}, and loading does not restore its generator. If that is "
                f"by design, say ignore=['{SAVED}(random state*)']."
            )
            yield Comparison(check=check, tensor=path, problem="not_restored", detail=detail)


def _differs(found: Sequence[Replica], wanted: Sequence[Replica]) -> bool:
    """Each rank may have a value of its own, and on another world size one of another shape."""
    for one in [replica.value for replica in found if not replica.absent]:
        alike = [other.value for other in wanted if not other.absent and other.value.shape == one.shape]
        if alike and not any(same_values(one, other) for other in alike):
            return True
    return False
