"""Takes as many rounding samples as a verdict needs."""

from collections.abc import Sequence

from parity.matching.pair import Pair
from parity.reference.expected import Expected
from parity.reference.oracle import Oracle


def widen_budgets(pairs: Sequence[Pair], oracle: Oracle) -> None:
    """Take rounding samples until every pair fits its budget, or it is plain that one never will."""
    while over := [pair for pair in pairs if pair.excess() > 1]:
        oracle.doubt([pair.expected for pair in over])
        if oracle.exhausted or oracle.unrepeatable:
            return
        if oracle.samples and (cancelling := [pair.expected for pair in over if _needs_coarse_samples(pair)]):
            oracle.sample_rounding(only=cancelling)
            for expected in cancelling:
                expected.coarsened = True
        elif oracle.settled and not all(map(_may_yet_pass, over)):
            return
        else:
            oracle.sample_rounding()


def _may_yet_pass(pair: Pair) -> bool:
    expected = pair.expected
    return bool(expected.may_yet_allow(pair.error) if isinstance(expected, Expected) else expected.may_yet_allow())


def _needs_coarse_samples(pair: Pair) -> bool:
    """What is left of a tensor that is zero in theory depends on which intermediate was rounded to its dtype first.

    So does a row that is small by cancellation. The parts that the reference keeps in float32 set no standard there.
    """
    expected = pair.expected
    if not isinstance(expected, Expected) or expected.coarsened:
        return False
    return expected.is_zero_in_theory() or expected.failed_test(pair.error) == "slices"
