"""A model computes with a rounded copy of each master weight. That may have been rounded stochastically."""

from collections.abc import Iterator

import torch

from parity.common import margins
from parity.common.keys import Key
from parity.matching.rules import Rules
from parity.matching.seen import Seen
from parity.reference.expectations import Expectations
from parity.results.parts import Comparison
from parity.suite.budgets import Tolerance
from parity.verdict.equality import judge_equal


def judge_copies(expected: Expectations, seen: Seen, rules: Rules, step: int) -> Iterator[Comparison]:
    """The copies that are stale or truncated."""
    for key, copies in seen.trace.having("copy", step=step).items():
        masters = {replica.ranks: replica.value for replica in seen.replicas(key.to("after"))}
        for copy in [copy for copy in copies if copy.ranks in masters and not rules.ignores(key)]:
            info, master = torch.finfo(copy.value.dtype), masters[copy.ranks]
            one_step = Tolerance(atol=info.smallest_normal * info.eps, rtol=info.eps)
            result = judge_equal(rules.training_check, key, copy, master, one_step)
            if not result.passed:
                detail = f"the model's weight is not its master weight, rounded. {result.detail}"
                yield Comparison.of(result.check, key, copy.ranks, "stale", detail)
            elif _one_sidedness(copy.value, master) > margins.ONE_SIDED and not _truncates(expected, key):
                detail = (
                    "every element is rounded in the same direction, as by truncation, and not to the nearest "
                    "value or stochastically. If that is by design, say ignore=['copy(*)']."
                )
                yield Comparison.of(result.check, key, copy.ranks, "truncated", detail)


def _truncates(expected: Expectations, key: Key) -> bool:
    """Whether the reference rounds its own copy in one direction."""
    return key in expected.trace and _one_sidedness(expected.trace[key], expected.trace[key.to("after")]) > 0


def _one_sidedness(copy: torch.Tensor, master: torch.Tensor) -> float:
    """If all of `copy` errs in one direction, minus the log of the chance that stochastic rounding does so. Else 0."""
    info, nearest, exact = torch.finfo(copy.dtype), master.to(copy.dtype).double(), master.double()
    gap = copy.double() - exact
    is_one_sided = any((way <= 0).all() or (way >= 0).all() for way in (gap, gap * exact))
    if not (is_one_sided and (gap.abs() > (nearest - exact).abs()).any()):
        return 0.0
    spacing = exact.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
    return -float((1 - gap.abs() / spacing).clamp(min=1e-3).log().sum())
