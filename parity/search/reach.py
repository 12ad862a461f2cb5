"""What the passing examples of an item never reached, and so could hide a fault."""

from typing import Self

import torch

from parity.checks.trial import Trial
from parity.examples.variations import HARSH, HOLES, LEFT_PADDING
from parity.examples.weights import hides_its_omission
from parity.reference.branches import Branch
from parity.results.result import Result
from parity.results.text import listing
from parity.trace.loading import Prebuilt
from parity.trace.model import is_plain

_MOST_NAMED, _MOST_STORED = 3, 100


class Reach:
    def __init__(self) -> None:
        self._sides: dict[tuple[Branch, bool], bool] = {}
        """For each side of each branch that was met, whether some value took it."""
        self._by_ordinary_values: set[tuple[Branch, bool]] = set()
        self._copies: dict[str, str] | None = None
        """The outputs that have always been equal to an input."""
        self._blank: dict[str, None] | None = None
        self._shown: set[str] = set()
        self._may_move_padding = self._moved_padding = False
        self._advice = "give inputs that take the other way"

    def add(self, trial: Trial) -> None:
        job = trial.job
        taken = {key for key, count in trial.runner.oracle.branches.items() if count}
        self._sides |= {key: key in taken or self._sides.get(key, False) for key in trial.runner.oracle.branches}
        self._by_ordinary_values |= taken if HARSH.isdisjoint(job.variation) else set()
        if job.specs:
            self._advice = "draw inputs of a wider range or larger sizes, or pin an example that has them"
        elif isinstance(job.case.reference, Prebuilt) and job.is_given:
            self._advice = "give such inputs, or specs such as parity.normal('rows 64') in place of tensors"
        self._may_move_padding |= any(job.specs[path].may_have(holes=False) for path in job.padding if job.specs)
        self._moved_padding |= not {LEFT_PADDING, HOLES}.isdisjoint(job.variation)
        if self._blank is None:
            state = trial.reference.persistent_state()
            self._blank = {name: None for name, t in state.items() if is_plain(t) and hides_its_omission(name, t)}
        # A weight that has been left out gets no gradient either.
        self._shown |= {c.key.path for c in trial.verdict.comparisons if c.key.role == "grad" and c.informative}
        self._shown |= {*job.changed_weights.get("reference", ())}
        if self._copies != {} and not (job.is_training or trial.reference.is_streamed):
            copies = _copies_of_inputs(trial)
            self._copies = dict(copies.items() & (self._copies or copies).items())

    @property
    def has_rare_branches(self) -> bool:
        """Hard values may reach a side too, but leave little to be seen there."""
        return bool(self._sides.keys() - self._by_ordinary_values)

    def absorb(self, stage: Self) -> None:
        self._sides |= {key: taken or self._sides.get(key, False) for key, taken in stage._sides.items()}

    def describe(self, result: Result) -> None:
        branches = [branch.never(side) for (branch, side), taken in self._sides.items() if not taken]
        if self._sides:
            result.branches = {"reached": len(self._sides) - len(branches), "all": len(self._sides)}
        copies = [f"the reference returned its {path}" for path in (self._copies or {}).values()]
        found = list(dict.fromkeys([*copies, *branches]))
        ways = [self._advice] if found else []
        result.unreached = found[:_MOST_STORED]
        found = [listing(found, _MOST_NAMED)] if found else []
        if blank := [name for name in self._blank or () if name not in self._shown]:
            found.append(f"{listing(blank, _MOST_NAMED)} never held more than one number, which hides an omission")
            ways.append("give both sides other values there")
            result.unreached.append(found[-1])
        if self._may_move_padding and not self._moved_padding:
            found.append("the padding was never on the left")
            ways.append("say side='left' if the reference is meant for that")
            result.unreached.append(found[-1])
        if found:
            result.notes.insert(0, f"Never reached: {'; '.join(found)}. To check that too, {', and '.join(ways)}.")


def _copies_of_inputs(trial: Trial) -> dict[str, str]:
    inputs = {path: t for path, t in trial.job.inputs.tensors().items() if is_plain(t) and t.is_floating_point()}
    return {
        key.path: path
        for key, output in trial.runner.expected.tensors("output").items()
        for path, given in inputs.items()
        if (output.shape, output.dtype) == (given.shape, given.dtype) and torch.equal(output, given.cpu())
    }
