"""The `batch` check: a row gives inside a padded batch what it gives alone."""

import contextlib
from dataclasses import replace

import torch

from parity.checks.example import match_example
from parity.checks.first_run import start_runner
from parity.checks.quantized import with_declared_weights
from parity.checks.runner import Runner
from parity.checks.widening import widen_budgets
from parity.common.errors import RunError
from parity.common.keys import Key
from parity.examples.rows import Row
from parity.matching.match import Found
from parity.matching.seen import Seen
from parity.reference.expected import Expected
from parity.reference.oracle import Oracle
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.results.text import percent
from parity.trace.observation import Replica
from parity.verdict.judge import judge


def batch(runner: Runner, seen: Seen) -> Found:
    """Both sides run one row alone, which gives the budget."""
    job = runner.job
    row = Row.of(job.inputs, declared=job.padding)
    if row.batch < 2:
        return
    plain = replace(
        job, inputs=row.inputs(job.inputs), checks=("forward",), output_grads={}, earlier=None, variation=()
    )
    try:
        alone = start_runner(runner.backend, plain)
    except RunError as error:
        yield f"batch was not checked, since the inputs could not be split into rows. {error.reason}"
        return
    with contextlib.closing(alone):
        own = with_declared_weights(alone.job, alone.gather(alone.observe()))
        alone = match_example(alone, own).runner
        for key, expected in alone.expected.trace.having("output").items():
            if isinstance(expected, Expected) and not alone.rules.ignores(key):
                for replicas in zip(seen.replicas(key), own.replicas(key), strict=False):
                    yield from _compared(runner, alone, row, key, *replicas)


def _compared(runner: Runner, alone: Runner, row: Row, key: Key, whole: Replica, single: Replica) -> Found:
    expected = alone.expected.trace[key]
    if not (torch.is_tensor(whole.value) and torch.is_tensor(single.value)):
        return
    name, part = replace(key, part=" of a row in its batch"), row.part_of(whole.value, expected.real.shape)
    if part is None:
        yield Gap.unavailable(str(name), "the output has no part for each row")
        return
    if part.shape != single.value.shape:
        detail = f"Alone, row {row.number} gives the shape {tuple(single.value.shape)}, and not {tuple(part.shape)}."
        yield Comparison.of("batch", name, whole.ranks, "batch", detail)
        return

    def judged(value: torch.Tensor, oracle: Oracle = alone.oracle, widen: bool = False) -> Comparison:
        pair = alone.rules.pair(key, replace(whole, value=value), oracle.expected.trace[key])
        if widen:
            widen_budgets([pair], oracle)
        return judge(replace(pair, check="batch", key=name))

    # An error that both runs share is for `forward` to find, so the verdict is on their difference.
    shift = (part.double() - single.value.double()).where(part != single.value, 0.0)
    result = judged(expected.real.double() + shift, widen=True)
    # Each run may use up the whole budget, and may choose otherwise at a near-tie.
    if not result.passed and judged(single.value).passed:
        in_batch = judged(part)
        if not in_batch.passed and (routes := _choices_in_the_batch(runner, row)):
            in_batch = judged(part, alone.run_reference(routes), widen=True)
        result = in_batch if in_batch.passed else result
    if not result.passed:
        theirs = row.part_of(runner.expected.trace[key].real, expected.real.shape)
        if theirs is not None and not judged(theirs).passed:
            cause = "So do the reference's, so the model itself reads its padding or the other rows."
        else:
            cause = (
                "The reference's agree. Look for a mask that is ignored, positions that count the padding, "
                "or a statistic over the whole batch."
            )
        size = f"by {percent(result.error)}, where {percent(result.allowed)} is allowed"
        how = size if result.error else "in their NaNs or zeros"
        detail = f"Row {row.number} gives something else in its batch than alone: the two differ {how}. {cause}"
        result = replace(result, problem="batch", detail=detail)
    yield result


def _choices_in_the_batch(runner: Runner, row: Row) -> list[torch.Tensor]:
    """What the candidate's top-k calls returned for this row's tokens. This runs the candidate again."""
    if not runner.expected.choices.made:
        return []
    parts = []
    for choice in runner.observe(probe=True, output_grads={})[0].choices:
        if choice.ndim > 1 and not len(choice) % row.batch:
            own = choice.chunk(row.batch)[row.number].flatten(0, -2)
            parts.append(next((own[mask[row.number]] for mask in row.masks if mask.shape[1] == len(own)), own))
    return parts
