"""What the candidate's call leaves behind, against what the reference's leaves."""

from collections.abc import Iterator, Mapping, Sequence

from parity.compare.rules import Rules
from parity.examples.weights import renamed
from parity.execution.observation import Observation
from parity.paths import is_grad
from parity.reference.record import Expectations
from parity.results.model import Comparison


def side_effects(
    expected: Expectations, observed: Sequence[Observation], rules: Rules, check: str
) -> Iterator[Comparison]:
    """Tensors that only the candidate overwrites, and outputs that only the candidate returns as views."""
    renames = rules.weights if isinstance(rules.weights, Mapping) else {}
    ours = {name if name.startswith("input") else renamed(name, renames): name for name in expected.lasting}
    for own in observed:
        # A tensor of the candidate that stands for nothing in the reference is its private cache.
        known = {name: name for name in own.parameters or () if callable(rules.weights)} | ours
        for changed in own.overwritten:
            name = changed if is_grad(changed) or changed in expected.outputs else known.get(changed)
            if name is None or name in expected.overwritten or rules.may_overwrite(name) or rules.ignores(name):
                continue
            what = (
                "overwritten by the candidate's backward pass or next call"
                if name in expected.outputs
                else "overwritten by the candidate"
            )
            detail = f"{what}, where the reference leaves it alone. If that is by design, say overwrites=[{name!r}]."
            yield Comparison(check=check, tensor=name, ranks=own.ranks, problem="overwritten", detail=detail)
        for path, shared in own.aliases.items():
            name = known.get(shared)
            if name is None or path in expected.aliases or rules.may_overwrite(name) or rules.ignores(path):
                continue
            detail = (
                f"shares memory with {name}, where the reference returns a tensor of its own, so writing into one "
                f"would change the other. If that is by design, say overwrites=[{name!r}]."
            )
            yield Comparison(check=check, tensor=path, ranks=own.ranks, problem="aliased", detail=detail)
