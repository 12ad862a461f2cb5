"""One outcome for a streamed item, from those of its stages."""

from collections.abc import Sequence
from dataclasses import replace

from parity.results.parts import Finding
from parity.results.result import Result
from parity.results.text import listing
from parity.trace.stages import Stage

_GRAVITY = ("failed", "error", "skipped", "known_fault", "inconclusive", "passed")
_OF_MODULES = ("first_forward", "first_backward", "wrong_module", "weights")


def gravest(stages: Sequence[tuple[Stage, Result]]) -> Result:
    """The first stage of the gravest status stands for the item, and a failure also names the later faults."""
    stage, first = min(stages, key=lambda pair: _GRAVITY.index(pair[1].status))
    result = replace(first, examples=max(one.examples for _, one in stages))
    if result.status == "failed":
        _name_every_fault(result, [pair for pair in stages if pair[1].status == "failed"])
    elif result.status != "passed" and not stage.is_whole:
        result.reason = f"In {stage}: {result.reason}"
    return result


def _name_every_fault(result: Result, failed: Sequence[tuple[Stage, Result]]) -> None:
    assert result.failure is not None
    failure = result.failure = replace(result.failure, modules=[], findings=list(result.failure.findings))
    places: list[str] = []
    for number, (stage, one) in enumerate(failed):
        assert one.failure is not None
        new = [module for module in one.failure.modules if module not in failure.modules]
        failure.modules += new if one.failure.modules else [stage.until] if stage.until else []
        places += [module or "the top-level module" for module in new] if one.failure.modules else [str(stage)]
        if number and (new or not one.failure.modules):
            found = [finding.text for finding in one.failure.findings if finding.kind in _OF_MODULES] or [one.reason]
            failure.findings += [Finding("wrong_module", f"In {stage}, by itself: {text}") for text in found]
            failure.comparisons = [*failure.comparisons, *one.failure.comparisons]
        elif not number and stage.rows is not None:
            failure.findings.append(Finding("confined", f"The indices of the head's tensors count within {stage}."))
    result.reason = f"Mismatch in {listing(places)}."
