"""Names every module whose own code is wrong, each with its kind of fault."""

import itertools
import math
from collections.abc import Iterator

from parity.checks.layers import ATTENTION, LayerVerdict
from parity.checks.trial import Trial
from parity.diagnosis.patterns import Mismatch
from parity.matching.pair import Pair
from parity.matching.saved_values import block_of
from parity.reference.expected import Expected
from parity.results.parts import Finding
from parity.results.text import listing, percent

_MOST_DESCRIBED = 8


def usage(pair: Pair) -> float:
    return math.inf if pair.structure else pair.excess()


def wrong_modules(layers: LayerVerdict) -> dict[str, Pair]:
    """The first wrong tensor of each module. A span that is wrong going forward has wrong gradients too.

    The reference can go on from only one rank's value. So once the ranks have parted, a module that is right on some
    rank is taken to be right.
    """
    found: dict[str, Pair] = {}
    within_wrong_spans: set[str] = set()
    wrong_forward: set[str] = set()
    right_somewhere, have_parted = {pair.path for pair in layers.pairs if usage(pair) <= 1}, False
    for pair in sorted(layers.pairs, key=lambda pair: pair.key.is_gradient):
        if have_parted and pair.path in right_somewhere:
            continue
        if (
            isinstance(pair.expected, Expected)
            and usage(pair) > 1
            and (pair.structure or ("nonfinite",))[0] == "nonfinite"
        ):
            owner, span = layers.owners[pair.key], layers.spans[pair.key]
            if not pair.key.is_gradient:
                within_wrong_spans |= {*span, *(module.rpartition(".")[0] for module in span)}
                wrong_forward.add(owner)
            elif owner in within_wrong_spans or wrong_forward.intersection(span):
                continue
            found.setdefault(owner, pair)
            have_parted |= pair.path in right_somewhere and pair.key.is_boundary
    return found


def module_findings(trial: Trial, layers: LayerVerdict, explained: bool, rerun: str = "") -> Iterator[Finding]:
    """Unless the failure is `explained` already, the first module's kind of fault is a finding of its own.

    `rerun` says how `trial` differs from the example that the failure shows, since its errors differ too.
    """
    wrong, directions = wrong_modules(layers), set[bool]()
    for owner, pair in list(wrong.items())[:_MOST_DESCRIBED]:
        backward, boundary = pair.key.is_gradient, pair.key if pair.key.is_boundary else None
        kind = type(trial.reference.modules.get(owner, trial.reference.target)).__name__
        name = f"{owner or 'the top-level module'}" + (
            f" ({kind})" if bool(owner) or not trial.reference.is_streamed else ""
        )
        if span := layers.spans[pair.key]:
            name += f", judged as one with {listing(span)}"
        tensor = (pair.key.path if backward else pair.path).removeprefix(f"{owner}.")
        if boundary is not None:
            tensor = f"{boundary.path} in call {boundary.call + 1}" if boundary.call else boundary.path
        where = f"the {tensor} of {boundary.module}" if boundary and not boundary.is_leaving else f"its {tensor}"
        scale = pair.expected.size.rms
        size = "not finite" if pair.structure else f"off by {percent(pair.error.rms / scale)}" if scale else "not zero"
        size += f" {rerun}" if rerun else ""
        if scale and not pair.structure and pair.error.rms > (allowed := pair.expected.allowed().rms):
            size += f", where {percent(allowed / scale)} is allowed"
        pattern = (
            None if pair.structure else Mismatch(pair.replica, pair.expected, [], len(trial.observations)).pattern()
        )
        apart = pattern is not None and not explained and pattern.kind != "confined"
        what = f"{'the gradient of ' * backward}{where} is {size}" + (
            f", and is {pattern.text}." if pattern and not apart else "."
        )
        if backward in directions:
            yield Finding("wrong_module", f"{name[0].upper() if not owner else name[0]}{name[1:]} is wrong too: {what}")
        elif backward:
            yield Finding("first_backward", f"Going backward, the first module that diverges is {name}: {what}")
        else:
            yield Finding("first_forward", f"The first module whose output diverges is {name}: {what}")
        yield from () if directions else _within_attention(trial, layers, owner, pair)
        if names := layers.their_names:
            before = list(itertools.takewhile(pair.key.__ne__, names))
            if place := trial.runner.backend.locate(names.get(pair.key), [names[key] for key in before]):
                yield Finding("place", place)
        if pattern is not None and apart:
            yield Finding(pattern.kind, f"There, the candidate's is {pattern.text}.")
        directions.add(backward)
        explained = True
    if rest := list(wrong)[_MOST_DESCRIBED:]:
        yield Finding("wrong_module", f"{len(rest)} more modules are wrong: {listing(rest, most=40)}.")


def _within_attention(trial: Trial, layers: LayerVerdict, owner: str, pair: Pair) -> Iterator[Finding]:
    """For a fault in a module's own code, between its parts that were right."""
    earlier = itertools.takewhile(pair.key.__ne__, layers.their_names)
    parts = [key for key in earlier if key.is_leaving and key.module.startswith(f"{owner}.")]
    blocks = {key.module: block_of(layers.orders[key]) for key in parts if key in layers.orders}
    # Queries and keys are reordered together, so one by itself is as suspect as two that differ.
    if len(set(blocks.values())) > 1 or len(blocks) == 1:
        how = listing([f"{name} within blocks of {size}" for name, size in blocks.items()])
        same = [key.module for key in parts if key.module not in blocks]
        head = getattr(trial.reference.modules.get(owner), "head_dim", None)
        odd = [name for name, size in blocks.items() if head and size != head]
        yield Finding(
            "channel_order",
            f"The candidate keeps channels in another order: those of {how}"
            + (f", but not those of {listing(same)}" if same else "")
            + ". Queries and keys must be reordered alike, head by head."
            + (f" A head has {head} channels, so look at the conversion of {listing(odd)}." if odd else ""),
        )
    elif parts and ATTENTION.search(owner):
        yield Finding(
            "attention",
            f"{listing([key.module for key in parts])} are right, so look at the attention between the projections: "
            "the rotary base and layout, the scale, the mask and the grouping of heads.",
        )
