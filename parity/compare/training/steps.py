"""Judges each step: its loss, gradients, updates, optimizer state and buffers, and that replicas still agree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from parity.compare.pair import Found, Pair, judge_by_tolerance
from parity.compare.rules import Rules
from parity.compare.sharding import same_values
from parity.compare.training.gathering import Gathered
from parity.execution.observation import Replica
from parity.execution.training.steps import (
    AFTER,
    AVERAGE,
    AVERAGE_BEFORE,
    BEFORE,
    BUFFER,
    COPY,
    GRADIENT,
    LOSS,
    STATE,
    UPDATE,
    WEIGHT,
    Quantity,
    Step,
)
from parity.reference.expected import Expected
from parity.reference.record import Expectations
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.results.text import ranks_text
from parity.suite.budgets import Tolerance

# Stochastic rounding looks this one-sided in fewer than one of 10**10 tensors.
_BEYOND_CHANCE = 25.0


class StepJudge:
    def __init__(self, check: str, step: Gathered, expected: Expectations, rules: Rules) -> None:
        self._check, self._step, self._rules = check, step, rules
        self._ours: Step = expected.steps[step.number]
        quantities = ((Quantity.of(path), due) for path, due in expected.outputs.items())
        self._due = {q: due for q, due in quantities if q.step == step.number and not self._ignores(q)}

    def judge(self) -> Found:
        step = self._step
        stages = {
            LOSS: self._loss,
            GRADIENT: self._gradient,
            UPDATE: self._update,
            AVERAGE: self._average,
            STATE: self._if_paired,
            BUFFER: self._if_paired,
        }
        moved = any(update.value.any() for name in step.tables[AFTER] for update in self._changes(name, BEFORE, AFTER))
        if self._ours.stepped and not (step.stepped or moved):
            detail = "no optimizer took a step and no weight changed, where the reference's optimizer stepped"
            yield self._failure(f"the optimizer in step {step.number}", (), "no_step", detail)
        for stage, judge in stages.items():
            for quantity, due in self._due.items():
                if quantity.stage == stage:
                    yield from judge(quantity, due)
        yield from self._copies()

    def _ignores(self, quantity: Quantity) -> bool:
        return self._rules.ignores(str(quantity)) or self._rules.ignores(quantity.name)

    def _failure(self, path: object, ranks: Sequence[int], problem: str, detail: str) -> Comparison:
        return Comparison(check=self._check, tensor=str(path), ranks=list(ranks), problem=problem, detail=detail)

    def _pair(self, quantity: Quantity, replica: Replica, due: Any) -> Pair:
        """Each side may keep a gradient or a state in a dtype of its own. The values show if that is too narrow."""
        dtype = replica.dtype or getattr(replica.value, "dtype", None)
        return Pair(self._check, str(quantity), replica, due, self._rules.tolerance(str(quantity)), (dtype,))

    def _loss(self, quantity: Quantity, due: Expected) -> Found:
        """Each rank may return the whole loss or that of its own part of the batch, or none if it is an early stage."""
        found = [
            replace(r, value=torch.as_tensor(r.value, dtype=torch.float64).reshape(due.real.shape), dtype=None)
            for r in self._step.replicas(LOSS, quantity.name)
            if torch.as_tensor(r.value).numel() == due.real.numel()
        ]
        if not found:
            yield Gap.unavailable(quantity.name, "only the reference's step returns it")
            return
        values, ranks = torch.stack([r.value for r in found]), tuple(rank for r in found for rank in r.ranks)
        if not all(same_values(values[0], value) for value in values):
            wholes = values.mean(0), values.sum(0), values.unique(dim=0).sum(0)
        else:
            wholes = values[0], values.sum(0), values[0]
        pairs = [self._pair(quantity, Replica(whole, ranks), due) for whole in wholes]
        # A sum over the ranks counts only where it fits, so that a failure shows the loss that was most likely meant.
        fitting = [pair for pair in pairs if pair.error.rms < 0.1 * due.size.rms]
        yield min(fitting or pairs[:1], key=lambda pair: pair.error.rms)

    def _gradient(self, quantity: Quantity, due: Expected | None) -> Found:
        if not (found := self._step.replicas(quantity.kind, quantity.name)) and due is not None:
            why = "no torch optimizer of the candidate got it, so only the updates were judged, which hide its scale"
            yield Gap.unavailable(f"{GRADIENT}({quantity.name})", why)
        for replica in found:
            if due is None:
                if replica.value is not None and replica.value.any():
                    detail = "the candidate's optimizer has this gradient, but the reference's has none"
                    yield self._failure(quantity, replica.ranks, "structure", detail)
            elif replica.value is not None:
                yield self._pair(quantity, replica, due)
            elif self._rules.missing_grads == "zero":
                yield self._pair(quantity, Replica(torch.zeros_like(due.real), replica.ranks), due)
            else:
                detail = f"the candidate's optimizer has none, where the reference's has one of RMS {due.size.rms:.3g}"
                yield self._failure(quantity, replica.ranks, "no_gradient", detail)

    def _changes(self, name: str, old: str, new: str) -> Iterator[Replica]:
        before = {replica.ranks: replica.value for replica in self._step.replicas(old, name)}
        for after in self._step.replicas(new, name):
            if torch.is_tensor(start := before.get(after.ranks)) and getattr(after.value, "shape", None) == start.shape:
                wide = torch.promote_types(start.dtype, torch.float32)
                yield replace(after, value=after.value.to(wide) - start.to(wide), dtype=None)

    def _update(self, quantity: Quantity, due: Expected) -> Found:
        if not (found := list(self._changes(quantity.name, BEFORE, AFTER))):
            detail = (
                "the candidate has no parameter that is paired with this one by identity, name or value. "
                "Map it with weights=, or leave it out with ignore=."
            )
            if due.size.peak:
                yield self._failure(quantity, (), "structure", detail)
        for replica in found:
            yield self._pair(quantity, replica, due)

    def _average(self, quantity: Quantity, due: Expected) -> Found:
        """Its change is judged, as that of a weight is. An average that has just begun counts from the weight."""
        start = quantity.kind.replace(AVERAGE, AVERAGE_BEFORE)
        start = start if self._step.replicas(start, quantity.name) else BEFORE
        if not (found := list(self._changes(quantity.name, start, quantity.kind))):
            yield Gap.undecided(
                f"{AVERAGE}({quantity.name})",
                "the reference keeps an average of its weights, and none was found in the candidate",
                f"Have its optimizer function return that too, or say ignore=['{AVERAGE}(*)'].",
            )
        for replica in found:
            yield self._pair(quantity, replica, due)

    def _if_paired(self, quantity: Quantity, due: Any) -> Found:
        """An optimizer's state and a module's buffers are compared where the candidate has the same."""
        shape = getattr(getattr(due, "real", None), "shape", None)
        found = self._step.replicas(quantity.kind, quantity.name)
        found = [r for r in found if getattr(r.value, "shape", None) == shape]
        if not found and quantity.stage == BUFFER and getattr(due, "real", None) is not None:
            yield self._unseen_buffer(quantity)
        elif not found and self._ours.stepped:  # An optimizer shows no state in a step that its scaler skips.
            yield Gap.unavailable(quantity.kind, "the candidate's optimizer has no state of that name and shape")
        for replica in found:
            yield self._pair(quantity, replica, due)

    def _unseen_buffer(self, quantity: Quantity) -> Gap:
        """A table that never changes shows in the loss, wherever the candidate keeps it. Running statistics do not."""
        subject, why = f"{BUFFER}({quantity.name})", "the candidate has no buffer of that name and shape"
        if quantity.name not in self._ours.changed_buffers:
            return Gap.unavailable(subject, why)
        return Gap.undecided(subject, why, "Map its name with weights=, or leave it out with ignore=.")

    def _copies(self) -> Found:
        """The model computes with a rounded copy of a master weight, which may have been rounded stochastically."""
        for name, copies in self._step.tables.get(COPY, {}).items():
            masters = {replica.ranks: replica.value for replica in self._step.replicas(AFTER, name)}
            quantity = Quantity(self._step.number, COPY, name)
            for copy in [copy for copy in copies if copy.ranks in masters and not self._ignores(quantity)]:
                info = torch.finfo(copy.value.dtype)
                result = Comparison(check=self._check, tensor=str(quantity), ranks=list(copy.ranks))
                step = Tolerance(atol=info.smallest_normal * info.eps, rtol=info.eps)
                judge_by_tolerance(copy.value, masters[copy.ranks], None, step, result)
                if not result.passed:
                    detail = f"the model's weight is not its master weight, rounded. {result.detail}"
                    yield self._failure(quantity, copy.ranks, "stale", detail)
                elif _one_sidedness(copy.value, masters[copy.ranks]) > _BEYOND_CHANCE and not self._truncates(name):
                    detail = (
                        "every element is rounded in the same direction, as by truncation, and not to the nearest "
                        "value or stochastically. If that is by design, say ignore=['copy(*)']."
                    )
                    yield self._failure(quantity, copy.ranks, "truncated", detail)

    def _truncates(self, name: str) -> bool:
        """Whether the reference rounds its own copy in one direction."""
        copy, master = (self._ours.table(kind).get(name) for kind in (COPY, AFTER))
        return copy is not None and master is not None and _one_sidedness(copy, master) > 0


def _one_sidedness(copy: torch.Tensor, master: torch.Tensor) -> float:
    """If all of `copy` errs in one direction, minus the log of the chance that stochastic rounding does so. Else 0."""
    info, nearest, exact = torch.finfo(copy.dtype), master.to(copy.dtype).double(), master.double()
    gap = copy.double() - exact
    is_one_sided = any((way <= 0).all() or (way >= 0).all() for way in (gap, gap * exact))
    if not (is_one_sided and (gap.abs() > (nearest - exact).abs()).any()):
        return 0.0
    spacing = exact.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
    return -float((1 - gap.abs() / spacing).clamp(min=1e-3).log().sum())


def disagreeing_replicas(check: str, step: Gathered, rules: Rules) -> Iterator[Comparison]:
    """Replicas that differ in a single bit go on to train different models."""
    for name, (first, *others) in step.tables[AFTER].items():
        for result in unequal(check, Quantity(step.number, WEIGHT, name), others, first, rules):
            is_untied = result.ranks == list(first.ranks)
            other = "the weight that the reference ties it to" if is_untied else ranks_text(first.ranks)
            problem = "untied" if is_untied else "replicas"
            yield replace(result, problem=problem, detail=f"differs from {other}. {result.detail}")


def unequal(
    check: str, quantity: Quantity, replicas: Sequence[Replica], wanted: Replica, rules: Rules
) -> Iterator[Comparison]:
    path = str(quantity)
    for replica in () if rules.ignores(path) or rules.ignores(quantity.name) else replicas:
        if torch.is_tensor(wanted.value) and getattr(replica.value, "shape", None) == wanted.value.shape:
            result = Comparison(check=check, tensor=path, ranks=list(replica.ranks))
            judge_by_tolerance(replica.value, wanted.value, None, rules.tolerance(path) or Tolerance(), result)
            yield from () if result.passed else [result]
