"""The checks of one call: `forward`, `backward` and `replicas`."""

from collections.abc import Sequence
from dataclasses import replace

from parity.checks.runner import Runner
from parity.common.keys import GRADIENTS, RESULTS, Key
from parity.matching.match import Found, match
from parity.matching.pair import Pair
from parity.matching.seen import Seen
from parity.results.notes import Note
from parity.results.parts import Comparison
from parity.trace.observation import Observation, keys_in, replicas_of
from parity.trace.trace import Trace
from parity.verdict.equality import judge_replicas


def forward(runner: Runner, seen: Seen) -> Found:
    return match(runner.expected, seen, runner.rules, *RESULTS)


def backward(runner: Runner, seen: Seen) -> Found:
    expected = runner.expected
    detail = (
        "detached from autograd (requires_grad is False), though the reference's carries a gradient. "
        "For an inference-only candidate, say checks=['forward']."
    )
    detached = [(Key("output", path), own.ranks) for own in seen.ranks for path in own.detached]
    yield from (Comparison.of("backward", key, ranks, "detached", detail) for key, ranks in detached)
    if detached or not runner.job.output_grads:
        return
    # If outputs of the wrong shape kept the backward pass from running, they are the fault to report.
    outputs = () if keys_in(seen.ranks, *GRADIENTS) else forward(runner, seen)
    if broken := [replace(item, check="backward") for item in outputs if isinstance(item, Pair) and item.structure]:
        yield from () if "forward" in runner.job.checks else broken
        return
    grads = expected.trace.named("grad")
    idle = [name for name, weight in expected.parameters.items() if weight.requires_grad and grads.get(name, 0) is None]
    yield Note("The reference gave no gradient to {}.", tuple(idle))
    yield from match(expected, seen, runner.rules, *GRADIENTS)


def replicas(runner: Runner, seen: Seen) -> Found:
    """These keep the candidate's own names, since a mapping of the weights could hide a difference."""

    def held(observed: Sequence[Observation]) -> Trace:
        return Trace({key: replicas_of(observed, key) for key in keys_in(observed, *RESULTS, *GRADIENTS)})

    return judge_replicas("replicas", held(seen.ranks), lambda: held(runner.observe()), runner.expected, runner.rules)
