"""One result for an item, from those of its stages."""

from collections.abc import Sequence
from dataclasses import replace

from parity.execution.stages import Stage
from parity.results.model import Comparison, Finding, Profile, Result
from parity.results.text import listing

_GRAVITY = ("failed", "error", "skipped", "known_fault", "inconclusive", "passed")
_OF_MODULES = ("first_forward", "first_backward", "wrong_module", "weights")
_MOST_NOTES, _MOST_TENSORS, _MOST_SPANS = 12, 200, 100


def merged(stages: Sequence[tuple[Stage, Result]]) -> Result:
    """It takes the status of the gravest stage, and the first of those stands for the item."""
    results = [result for _, result in stages]
    stage, gravest = min(stages, key=lambda pair: _GRAVITY.index(pair[1].status))
    result = replace(
        gravest,
        examples=max(one.examples for one in results),
        checks=list(dict.fromkeys(check for one in results for check in one.checks)),
        notes=_notes(results),
    )
    missed = {check: why for one in results for check, why in one.not_checked.items()}
    result.not_checked = {check: why for check, why in missed.items() if check not in result.checks}
    if result.status == "failed":
        _name_every_fault(result, [pair for pair in stages if pair[1].status == "failed"])
    elif result.status != "passed" and not stage.is_whole:
        result.reason = f"In {stage}: {result.reason}"
    if all(one.detection_floor is not None for one in results):
        _sum_up_passes(result, results)
    return result


def _notes(results: Sequence[Result]) -> list[str]:
    """Most notes recur in every stage with other names in them, so the first of each kind stands for the rest."""
    notes = (note for one in results for note in one.notes if not note.startswith("Judged layer by layer"))
    first: dict[str, str] = {}
    for note in notes:
        # A pattern of the case is idle only if it is so in every stage.
        if "matches no tensor" not in note or all(note in one.notes for one in results):
            first.setdefault(" ".join(note.split()[:5]), note)
    return list(first.values())[:_MOST_NOTES]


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


def _sum_up_passes(result: Result, results: Sequence[Result]) -> None:
    weakest = max(results, key=lambda one: one.detection_floor or 0.0)
    result.detection_floor, result.floor_at = weakest.detection_floor, weakest.floor_at
    result.budget_used = max(one.budget_used or 0.0 for one in results)
    result.unseen = list(dict.fromkeys(name for one in results for name in one.unseen))
    tensors: dict[tuple[str, str], Comparison] = {}
    for tensor in sorted((t for one in results for t in one.tensors), key=lambda t: -(t.allowed or 0)):
        tensors.setdefault((tensor.check, tensor.tensor), tensor)
    result.tensors = list(tensors.values())[:_MOST_TENSORS]
    result.profiles = []
    for kind, order in (("forward", results), ("backward", results[::-1])):
        if shares := {
            n: share for one in order for p in one.profiles if p.kind == kind for n, share in p.points.items()
        }:
            result.profiles.append(Profile.of(kind, shares))
    if layers := [one.layers for one in results if one.layers]:
        paired, modules = (sum(facts[count] for facts in layers) for count in ("paired", "modules"))
        spans = [span for facts in layers for span in facts["spans"]]
        result.layers = {"paired": paired, "modules": modules, "spans": spans[:_MOST_SPANS]}
        result.notes.insert(0, f"Judged layer by layer, with {paired} of {modules} modules paired over all stages.")
