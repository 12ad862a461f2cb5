"""Holds today's run of a model against a recording, and says what has changed since."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from parity.common import margins
from parity.common.arrays import same_values
from parity.common.errors import RunError, as_run_error
from parity.common.keys import BOUNDARIES, GRADIENTS, RESULTS, Key
from parity.common.paths import lookup
from parity.examples.weights import renamed
from parity.matching.pair import Pair
from parity.recordings.environment import changed_weights, environment_of, sketches_of
from parity.recordings.recording import Budget, Recording
from parity.recordings.taking import device_of, real_values
from parity.reference.oracle import run_reference
from parity.reference.run import ReferenceRun
from parity.results.coverage import Gap, account_for
from parity.results.parts import OFF_SCALE, Comparison, Failure, Finding, Profile
from parity.results.result import Result
from parity.results.text import listing, percent
from parity.suite.budgets import Noise, as_tolerances
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.model import Model
from parity.trace.observation import Observation, Opaque, Replica
from parity.trace.pins import NO_PINS, Pins
from parity.trace.trace import Trace
from parity.verdict.judge import judge


@dataclass
class Rerun:
    recording: Recording
    model: Model
    job: Job

    def judge(self, result: Result, max_floor: float | None) -> None:
        """Fill in `result`. This raises a `RunError` if the model does not run."""
        try:
            seen = Execution(self.model, self.job, device=device_of(self.model, self.job)).run()
        except BaseException as error:
            raise as_run_error(error, "The model") from None
        recorded, gaps = self._recorded, list[Gap]()
        keys = dict.fromkeys([*recorded.without(*BOUNDARIES), *self._new_keys(seen)])
        gaps += [Gap.waived(str(key)) for key in keys if self.job.case.ignores(str(key))]
        remedy = "Have call= return what matters of it, or leave it out with ignore=."
        opaque = [key for key in keys if isinstance(recorded.get(key), Opaque) and not self.job.case.ignores(str(key))]
        gaps += [Gap.undecided(str(key), "it holds no tensor", remedy) for key in opaque]
        wanted = [key for key in keys if not self.job.case.ignores(str(key))]
        is_exact = all(_is_same(recorded.get(key), seen.trace.get(key)) for key in wanted)
        found = self._held(wanted, seen.trace, self._budgets, NO_PINS)
        result.examples, result.checks = 1, list(dict.fromkeys(c.check for c in found if c.informative))
        result.device = ", ".join(seen.devices) or result.device
        result.details["recorded_with"] = self.recording.environment
        floors = found
        if all(c.passed for c in found) and not is_exact and _weakest(found)[0] > margins.LOW_FLOOR and self._spans:
            # A module that is far off, and yet leaves the results as they were, may only have handed work to another.
            if moved := [c.tensor for c in self._spans if not c.passed and (c.error or 1) > margins.NEAR]:
                why = "that value is far from the recorded one, while the results are not"
                gaps.append(Gap.undecided(moved[0], why, "If that is meant, record anew, or say layers=False."))
            else:
                floors, found = self._spans, found + [c for c in self._spans if not c.passed]
                result.checks.append("layers")
        if mismatches := [c for c in found if not c.passed]:
            self._describe_failure(result, mismatches, found)
        else:
            _describe_pass(result, found, floors, is_exact, max_floor)
            result.notes += [finding.text for finding in self._other_changes()]
        account_for(result, gaps)

    @cached_property
    def _renames(self) -> Mapping[str, str]:
        given = self.job.case.weights if isinstance(self.job.case.weights, Mapping) else {}
        return {old.rstrip("."): new.rstrip(".") for old, new in given.items()}

    def _today(self, key: Key) -> Key:
        if key.is_boundary:
            return replace(key, module=renamed(key.module, self._renames))
        return replace(key, path=renamed(key.path, self._renames)) if key.role == "grad" else key

    @cached_property
    def _recorded(self) -> Trace:
        """Under today's names."""
        checks = self.job.checks
        wanted = (key for key in self.recording.values if ("backward" if key.is_gradient else "forward") in checks)
        return Trace({self._today(key): self.recording.values[key] for key in wanted})

    @cached_property
    def _budgets(self) -> dict[Key, Budget]:
        return {self._today(key): budget for key, budget in self.recording.budgets.items()}

    def _new_keys(self, seen: Observation) -> list[Key]:
        """Only a whole recording can show that something was not there."""
        if not self.recording.environment:
            return []
        written = [Key("after_call", name) for name in seen.overwritten]
        return [*(key for key, value in seen.trace.having(*RESULTS, *GRADIENTS).items() if value is not None), *written]

    def _held(self, keys: list[Key], seen: Trace, budgets: Mapping[Key, Budget], pins: Pins) -> list[Comparison]:
        """The old code cannot follow the new at a near-tie, so after a mismatch the new follows the old."""
        check = "layers" if pins.values else ""
        found = [self._compared(key, seen, budgets, check) for key in keys]
        if all(c.passed for c in found) or not self.recording.choices:
            return found
        job = replace(self.job, hooked=bool(pins.values), reference_device=str(device_of(self.model, self.job)))
        with contextlib.suppress(RunError):
            led = run_reference(self.model, job, Noise(), replace(pins, choices=self.recording.choices)).expected
            if not led.choices.followed:
                return found
            # A compiled model runs other code when it is watched, and that must not answer for it.
            watched = real_values(run_reference(self.model, job, Noise(), pins).expected.trace)
            own = {key: budgets.get(key, Budget()).around(watched[key]) for key in keys if watched.get(key) is not None}
            if all(judge(Pair(check, key, Replica(seen.get(key)), one, None)).passed for key, one in own.items()):
                seen = Trace(seen | real_values(led.trace))
                return [self._compared(key, seen, budgets, check) for key in keys]
        return found

    def _compared(self, key: Key, seen: Trace, budgets: Mapping[Key, Budget], check: str) -> Comparison:
        check, recorded = check or ("backward" if key.is_gradient else "forward"), self._recorded.get(key)
        if key not in self._recorded:
            return Comparison.of(check, key, problem="structure", detail="The recording has no such value.")
        if key.is_gradient and seen.get(key) is None:
            lost = None if recorded is None else "no_gradient"
            return Comparison.of(check, key, problem=lost, detail="It is no longer computed." if lost else "")
        tolerance = lookup(as_tolerances(self.job.case.tolerance), str(key))
        expected = budgets.get(key, Budget()).around(recorded)
        return judge(Pair(check, key, Replica(seen.get(key), absent=key not in seen), expected, tolerance))

    @cached_property
    def _pinned(self) -> Observation:
        """A run that goes on from the recorded value at each boundary, so that each module answers for itself."""
        pins, job = Pins(values=self._recorded.having(*BOUNDARIES)), replace(self.job, hooked=True)
        if pins.values and job.case.layers is not False:
            job = replace(job, reference_device=str(device_of(self.model, job)))
            with contextlib.suppress(Exception):  # A module whose meaning has changed may not take the old values.
                return ReferenceRun(self.model, job, None, Noise(), pins, watches_ops=False).observe(lambda *_: None)
        return Observation()

    @cached_property
    def _spans(self) -> list[Comparison]:
        """In the order of that run, with all that goes forward first."""
        seen = Trace({key: getattr(value, "real", value) for key, value in self._pinned.trace.items()})
        budgets = {self._today(key): budget for key, budget in self.recording.span_budgets.items()}
        keys = [key for key in seen if key in self._recorded and not self.job.case.ignores(str(key))]
        keys = [key for key in keys if not (key.is_boundary and self.job.case.ignores(key.module))]
        pins = Pins(values=self._recorded.having(*BOUNDARIES))
        return self._held(sorted(keys, key=lambda key: key.is_gradient), seen, budgets, pins)

    def _owner(self, key: Key) -> str:
        """The module whose own code computed it."""
        if key.is_boundary:
            callers = {(module, call): caller for module, call, caller in self._pinned.callers}
            return key.module if key.is_leaving else callers.get((key.module, key.call), "")
        return key.path.rpartition(".")[0] if key.role in ("grad", "after_call") else ""

    @cached_property
    def _changed_weights(self) -> list[str]:
        then = {renamed(name, self._renames): sketch for name, sketch in self.recording.weights.items()}
        return changed_weights(then, sketches_of(self.model)) if self.recording.environment else []

    def _describe_failure(self, result: Result, mismatches: list[Comparison], found: list[Comparison]) -> None:
        names = list(dict.fromkeys(c.tensor for c in mismatches))
        result.status, result.reason = (
            "failed",
            f"{len(names)} of {len({c.tensor for c in found})} tensors have changed: {listing(names)}.",
        )
        failure = result.failure = Failure(comparisons=mismatches)
        failure.hold(sorted((c for c in found if c.tensor not in names), key=lambda c: -(c.usage or 0)))
        wrong = [c for c in self._spans if not c.passed and not (c.problem == "no_gradient" and self._is_cut(c.key))]
        wrong = [c for c in wrong if not c.key.is_gradient] or wrong
        failure.modules = list(dict.fromkeys(self._owner(c.key) for c in wrong))
        if wrong:
            failure.findings.append(self._first_change(wrong[0]))
        if lost := [c.tensor for c in mismatches if c.problem == "no_gradient"]:
            text = f"{listing(lost)} is no longer computed. Look for .detach(), no_grad, or a frozen or renamed weight."
            failure.findings.insert(int(any(not c.key.is_gradient for c in wrong)), Finding("gradient_missing", text))
        failure.findings += self._other_changes()
        if self.recording.environment and not self._changed_weights:
            failure.findings.append(
                Finding("code", "The weights are as recorded, so the change is in the code or its settings.")
            )
        for kind in ("forward", "backward"):
            own = [c for c in self._spans if c.key.is_gradient == (kind == "backward")]
            if len(shares := {c.tensor: c.usage or (0.0 if c.passed else OFF_SCALE) for c in own}) > 1:
                failure.profiles.append(Profile.of(kind, shares, dtype=result.dtype))

    def _is_cut(self, key: Key) -> bool:
        """Whether no gradient reaches the module of this weight, which is then not to blame for having none."""
        reached = {own.module for own in self._pinned.trace.having("boundary_grad")}
        return self._owner(key) not in reached

    def _first_change(self, first: Comparison) -> Finding:
        owner = self._owner(first.key)
        name = f"{owner or 'the top-level module'} ({type(self.model.modules.get(owner, self.model.target)).__name__})"
        size = f"is off by {percent(first.error)}" if first.problem == "values" and first.error else "differs"
        text = f"The first module that changed is {name}: given the recorded values, {first.tensor} {size}."
        called = {key.module for key in self._pinned.trace if key.is_boundary}

        def user_of(weight: str) -> str:
            while weight and weight not in called:
                weight = weight.rpartition(".")[0]
            return weight

        if own := [weight for weight in self._changed_weights if user_of(weight) == owner]:
            text += f" Its weights have changed: {listing(own)}."
        elif self._changed_weights:
            text += " Its weights are as recorded, so its code has changed."
        return Finding("first_backward" if first.key.is_gradient else "first_forward", text)

    def _other_changes(self) -> Iterator[Finding]:
        if self._changed_weights:
            yield Finding("weights", f"These weights are not the recorded ones: {listing(self._changed_weights)}.")
        then, now = self.recording.environment, environment_of(self.model, device_of(self.model, self.job))
        if changes := [
            f"{name} was {was} and is {now.get(name)}" for name, was in then.items() if was != now.get(name)
        ]:
            yield Finding("environment", f"The environment differs too: {'; '.join(changes)}.")


def _is_same(one: Any, other: Any) -> bool:
    both = isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
    return same_values(one, other) if both else repr(one) == repr(other)


def _weakest(comparisons: list[Comparison]) -> tuple[float, str]:
    floors = [(min(c.allowed, 1.0), c.tensor) for c in comparisons if c.allowed and c.allowed < margins.ZERO_IN_THEORY]
    return max(floors, default=(0.0, ""))


def _describe_pass(
    result: Result, found: list[Comparison], floors: list[Comparison], is_exact: bool, max_floor: float | None
) -> None:
    result.status, result.tensors = "passed", [c for c in found if c.usage is not None]
    result.budget_used = max((c.usage or 0.0 for c in found), default=0.0)
    result.detection_floor, result.floor_at = (0.0, "") if is_exact else _weakest(floors)
    most = max_floor or (margins.HALF_PRECISION_FLOOR if result.dtype.endswith("16") else 1.0)
    if not result.checks:
        result.status = "inconclusive"
        result.reason = "The recording shows nothing, since zeros would pass too. Record the model on other inputs."
    elif result.detection_floor > most:
        result.status = "inconclusive"
        result.reason = (
            f"No change was found, but one of {percent(result.detection_floor)} in {result.floor_at} could have gone "
            f"unnoticed, and the most is {percent(most)}. Record a wider dtype, or raise max_floor= or --max-floor."
        )
