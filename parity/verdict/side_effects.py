"""What the candidate's call leaves behind, against what the reference's leaves."""

from collections.abc import Iterator, Sequence

from parity.common.keys import Key
from parity.common.paths import grad_of
from parity.examples.weights import renamed
from parity.matching.rules import Rules
from parity.reference.expectations import Expectations
from parity.results.parts import Comparison
from parity.trace.observation import Observation


def side_effects(
    expected: Expectations, observed: Sequence[Observation], rules: Rules, check: str
) -> Iterator[Comparison]:
    """Tensors that only the candidate overwrites, and outputs that only the candidate returns as views."""
    ours = {name if name.startswith("input") else renamed(name, rules.renames): name for name in expected.visible}
    ours |= {name: name for path in expected.outputs for name in (path, grad_of(path))}
    for own in observed:
        # A tensor of the candidate that stands for nothing in the reference is its private cache.
        known = {name: name for name in own.parameters or () if callable(rules.weights)} | ours
        for changed in own.overwritten:
            name = known.get(changed)
            if name is None or name in expected.overwritten or rules.may_overwrite(name) or rules.ignores(name):
                continue
            what = (
                "overwritten by the candidate's backward pass or next call"
                if name in expected.outputs
                else "overwritten by the candidate"
            )
            detail = f"{what}, where the reference leaves it alone. If that is by design, say overwrites=[{name!r}]."
            yield Comparison.of(check, Key("other", name), own.ranks, "overwritten", detail)
        for path, shared in own.aliases.items():
            name = known.get(shared)
            if name is None or path in expected.aliases or rules.may_overwrite(name) or rules.ignores(path):
                continue
            detail = (
                f"shares memory with {name}, where the reference returns a tensor of its own, so writing into one "
                f"would change the other. If that is by design, say overwrites=[{name!r}]."
            )
            yield Comparison.of(check, Key("output", path), own.ranks, "aliased", detail)
