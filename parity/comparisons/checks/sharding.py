"""The checks of a candidate against itself: between its ranks, and through its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from parity.comparisons.checks.common import Found, names_in, table, tolerance_for
from parity.comparisons.checks.passes import Forward
from parity.comparisons.expected import Expected, ExpectedExactly
from parity.comparisons.judge import Pair, judge_by_tolerance, widen_budgets
from parity.errors import RunError, as_run_error
from parity.observations.observation import Copy, Observation, copies
from parity.paths import grad_of
from parity.results.model import Comparison
from parity.results.text import listing, ranks_text
from parity.suite.budgets import Tolerance
from parity.suite.case import StateDict
from parity.values.weights import renamed, to_candidate, to_reference

if TYPE_CHECKING:
    from parity.running.trial import Trial


class Replicas:
    nothing = "no tensor that several ranks hold is both other than zeros and the same from run to run"

    def compare(self, trial: Trial) -> Found:
        results = list(self._differences(trial, trial.observations))
        if all(result.passed for result in results):
            yield from results
            return
        # Kernels that use atomics do not even agree with themselves, so bits cannot be asked of them.
        again = dict(self._replicated(trial, trial.observe()))
        first = dict(self._replicated(trial, trial.observations))
        for result in results:
            before, after = first[result.tensor], again.get(result.tensor, [])
            if result.passed or all(_same(one.value, other.value) for one, other in zip(before, after, strict=False)):
                yield result
            else:
                trial.notes.append(f"The replicas of {result.tensor} were not compared: it differs from run to run.")

    @staticmethod
    def _replicated(trial: Trial, observations: list[Observation]) -> Iterator[tuple[str, list[Copy]]]:
        for field in ("outputs", "input_grads", "weight_grads"):
            held = table(observations, field)
            for name in names_in(held):
                path = name if field == "outputs" else grad_of(name)
                found = [copy for copy in copies(held, name) if isinstance(copy.value, torch.Tensor)]
                if len(found) > 1 and not trial.job.case.ignores(path):
                    yield path, found

    def _differences(self, trial: Trial, observations: list[Observation]) -> Iterator[Comparison]:
        for path, (first, *others) in self._replicated(trial, observations):
            expected = trial.baseline.expected.get(path)
            valid = (
                expected.valid
                if isinstance(expected, Expected | ExpectedExactly) and expected.real.shape == first.value.shape
                else None
            )
            for other in others:
                result = Comparison(check="replicas", tensor=path, ranks=list(other.ranks))
                _judge_equal(other.value, first.value, valid, tolerance_for(trial, path) or Tolerance(), result)
                if not result.passed:
                    result.problem, result.detail = (
                        "replicas",
                        f"differs from {ranks_text(first.ranks)}. {result.detail}",
                    )
                yield result


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def _judge_equal(
    actual: torch.Tensor, wanted: torch.Tensor, valid: torch.Tensor | None, tolerance: Tolerance, result: Comparison
) -> None:
    if actual.shape != wanted.shape:
        result.problem, result.detail = "shape", f"Shape {tuple(actual.shape)} for {tuple(wanted.shape)}."
    else:
        judge_by_tolerance(actual, wanted, valid, tolerance, result)


class RoundTrip:
    nothing = "the reference has no weights to read back"

    def compare(self, trial: Trial) -> Found:
        job, held = trial.job, table(trial.observations, "weights")
        if trial.noise.weights:
            return
        loaded = {name: value.detach().cpu() for name, value in to_candidate(job.weights, job.case.weights).items()}
        ties = [
            [renamed(n, job.case.weights if isinstance(job.case.weights, Mapping) else {}) for n in names]
            for names in trial.reference.ties()
        ]
        gathered: StateDict = {}
        intact = True
        for name, wanted in loaded.items():
            aliases = next((names for names in ties if name in names), [name])
            elsewhere = name not in names_in(held) and (
                name in trial.reference.buffers or set(aliases) & set(names_in(held))
            )
            for copy in [] if elsewhere or job.case.ignores(name) else copies(held, name):
                result = Comparison(check="round_trip", tensor=name, ranks=list(copy.ranks))
                if copy.value is None:
                    result.problem, result.detail = (
                        "structure",
                        "the candidate has no such weight to read back. Map it with weights=.",
                    )
                else:
                    gathered[name] = copy.value
                    _judge_equal(copy.value, wanted, None, Tolerance(), result)
                    result.detail = (
                        result.detail and f"read back from the candidate, it is not what was loaded. {result.detail}"
                    )
                intact &= result.passed
                yield result
        yield from self._ties(trial, ties)
        if not (intact and gathered):
            return
        try:
            exported = trial.backend.export(gathered, job)
        except Exception as error:
            raise as_run_error(error, "The export") from None
        yield from self._exported(trial, *exported) if exported else self._rebuilt(trial, loaded | gathered)

    @staticmethod
    def _ties(trial: Trial, ties: list[list[str]]) -> Found:
        for observation in trial.observations:
            for names in ties:
                present = [name for name in names if name in (observation.parameters or ())]
                if len(present) > 1 and not any(set(present) <= set(tied) for tied in observation.ties):
                    yield Comparison(
                        check="round_trip",
                        tensor=" = ".join(present),
                        ranks=[] if observation.rank is None else [observation.rank],
                        problem="untied",
                        detail="one parameter in the reference, but separate ones in the candidate",
                    )

    def _exported(self, trial: Trial, model: torch.nn.Module | None, state: StateDict) -> Found:
        """The candidate's own conversion must load strictly, and the model must then give the candidate's outputs."""
        job, result = trial.job, Comparison(check="round_trip", tensor="exported state dict")
        with contextlib.ExitStack() as cleanup:
            if model is None:
                blank = trial.backend.load_reference(replace(job, weights={}, seed=job.seed + 1))
                cleanup.enter_context(blank.cleanup)
                if not isinstance(blank.target, torch.nn.Module):
                    raise RunError("The reference is no nn.Module, so the export must return (model, state_dict).")
                model = blank.target
            try:
                model.load_state_dict(state, strict=True)
            except RuntimeError as error:
                yield replace(result, problem="structure", detail=" ".join(str(error).split()))
                return
            yield result
            case = replace(job.case, reference=lambda: model, redraw=False, weights=None, layout={})
            try:
                found = list(self._agreement(trial, case=case, weights={}))
            except RunError as error:
                reason = error.reason.replace("The reference", "The exported model", 1)
                raise RunError(reason, error.detail, error.shrinkable) from None
        other = [
            name for name, value in state.items() if name not in job.weights or not _same(value, job.weights[name])
        ]
        hint = (
            f"differs from the reference in {listing(other)}" if other else "has the right weights, so check its config"
        )
        for item in found:
            if isinstance(item, Comparison) and not item.passed:
                item.detail = f"the exported model does not give this. It {hint}. {item.detail}".strip()
            yield item

    def _rebuilt(self, trial: Trial, gathered: StateDict) -> Found:
        """A fresh reference with the gathered weights must give the candidate's outputs."""
        job, mapping = trial.job, trial.job.case.weights
        weights = to_reference(gathered, job.weights, mapping)
        if callable(mapping):
            # Differentiating a mapping that only rearranges inverts it, up to how often it uses each element.
            uses = to_reference(
                {name: torch.ones_like(value) for name, value in gathered.items()}, job.weights, mapping
            )
            weights = {name: value / uses[name] for name, value in weights.items()}
            again = to_candidate(job.weights | weights, mapping)
            if not all(_same(again[name].detach().cpu(), value) for name, value in gathered.items()):
                trial.notes.append(
                    "round_trip built no fresh reference, because the weight mapping cannot be inverted."
                )
                return
        yield from self._agreement(trial, weights=job.weights | weights)

    @staticmethod
    def _agreement(trial: Trial, **changes: Any) -> Found:
        """Compare the candidate's outputs with those of the reference of a job with these `changes`."""
        job, fresh = trial.job, trial.variant(**changes, checks=("forward",), output_grads={})
        fresh.close()
        unchanged = all(
            isinstance(again := fresh.baseline.expected.get(path), Expected) and _same(again.real, expected.real)
            for path in trial.baseline.observation.outputs
            if isinstance(expected := trial.baseline.expected[path], Expected)
        )
        if unchanged or trial.baseline.choices.followed:
            # The trial's own baseline then stands for the fresh one, and `forward` may already have it covered.
            yield from () if "forward" in job.checks else Forward().compare(trial, check="round_trip")
            return
        found = list(Forward().compare(trial, fresh.baseline, "round_trip"))
        widen_budgets([item for item in found if isinstance(item, Pair)], fresh.baseline)
        yield from (item.comparison() if isinstance(item, Pair) else item for item in found)
