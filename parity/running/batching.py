"""The `batch` check: a row gives inside a padded batch what it gives alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from parity.compare.pair import Pair
from parity.errors import RunError
from parity.examples.rows import Row
from parity.execution.observation import Observation, Replica, replicas_of
from parity.paths import AFTER_CALL
from parity.reference.expected import Expected
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.results.text import percent
from parity.running.budgets import widen_budgets
from parity.running.runner import Runner


def batch(
    runner: Runner, observed: Sequence[Observation], judge: Callable[[Runner, Sequence[Observation]], object]
) -> Iterator[Comparison]:
    """Both sides run one row alone, which gives the budget. `judge` has the reference follow the candidate there."""
    job = runner.job
    row = Row.of(job.inputs, declared=job.padding)
    if row.batch < 2:
        return
    plain = replace(
        job, inputs=row.inputs(job.inputs), checks=("forward",), output_grads={}, earlier=None, variation=()
    )
    try:
        alone = Runner(runner.backend, plain)
    except RunError as error:
        runner.notes.append(f"batch was not checked, since the inputs could not be split into rows. {error.reason}")
        return
    with contextlib.closing(alone):
        own = alone.observe()
        judge(alone, own)
        for path, expected in alone.expected.outputs.items():
            if isinstance(expected, Expected) and not (alone.rules.ignores(path) or path.endswith(AFTER_CALL)):
                for replicas in zip(*(replicas_of(run, "outputs", path) for run in (observed, own)), strict=True):
                    yield from _compared(runner, alone, row, path, *replicas)


def _compared(
    runner: Runner, alone: Runner, row: Row, path: str, whole: Replica, single: Replica
) -> Iterator[Comparison]:
    expected = alone.expected.outputs[path]
    if not (torch.is_tensor(whole.value) and torch.is_tensor(single.value)):
        return
    name, part = f"{path} of a row in its batch", row.part_of(whole.value, expected.real.shape)
    if part is None:
        runner.gaps.append(Gap.unavailable(name, "the output has no part for each row"))
        return
    if part.shape != single.value.shape:
        detail = f"Alone, row {row.number} gives the shape {tuple(single.value.shape)}, and not {tuple(part.shape)}."
        yield Comparison(check="batch", tensor=name, ranks=[*whole.ranks], problem="batch", detail=detail)
        return

    def pair(value: torch.Tensor, due: Expected = expected) -> Pair:
        return replace(alone.rules.output_pair("batch", path, replace(whole, value=value), due), path=name)

    # An error that both runs share is for `forward` to find, so the verdict is on their difference.
    shift = (part.double() - single.value.double()).where(part != single.value, 0.0)
    difference, both = pair(expected.real.double() + shift), [pair(part), pair(single.value)]
    widen_budgets([difference], alone.oracle)
    result = difference.comparison()
    # Each run may use up the whole budget, and may choose otherwise at a near-tie.
    if not result.passed and both[1].comparison().passed:
        if not both[0].comparison().passed and (routes := _choices_in_the_batch(runner, row)):
            oracle = alone.consult(routes)
            both[0] = pair(part, oracle.expected.outputs[path])
            widen_budgets(both[:1], oracle)
        result = other if (other := both[0].comparison()).passed else result
    if not result.passed:
        theirs = row.part_of(runner.expected.outputs[path].real, expected.real.shape)
        is_inherent = theirs is not None and not pair(theirs).comparison().passed
        size = f"by {percent(result.error)}, where {percent(result.allowed)} is allowed"
        result.problem, result.detail = (
            "batch",
            (
                f"Row {row.number} gives something else in its batch than alone: the two differ "
                f"{size if result.error else 'in their NaNs or zeros'}. "
                + (
                    "So do the reference's, so the model itself reads its padding or the other rows."
                    if is_inherent
                    else "The reference's agree. Look for a mask that is ignored, positions that count the padding, "
                    "or a statistic over the whole batch."
                )
            ),
        )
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
