"""The checks. Each looks at a trial and says what must match what."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import torch

from parity.comparisons.expected import Expected, ExpectedExactly
from parity.comparisons.judge import Pair, judge_by_tolerance, widen_budgets
from parity.observations.observation import Copy, Observation, copies
from parity.paths import grad_of, lookup
from parity.results.model import Comparison
from parity.results.text import ranks_text
from parity.suite.budgets import Tolerance, as_tolerances
from parity.suite.case import StateDict
from parity.values.weights import renamed, to_candidate, to_reference

if TYPE_CHECKING:
    from parity.reference.baseline import Baseline
    from parity.running.trial import Trial

Found = Iterator[Pair | Comparison]


class Check(Protocol):
    nothing: str
    """Why it has shown nothing, when it has not."""

    def compare(self, trial: Trial) -> Found: ...


def _table(observations: list[Observation], field: str) -> list[tuple[int | None, Mapping[str, Any]]]:
    return [(observation.rank, getattr(observation, field)) for observation in observations]


def _names(held: list[tuple[int | None, Mapping[str, Any]]]) -> list[str]:
    return list(dict.fromkeys(name for _, table in held for name in table))


def _tolerance(trial: Trial, path: str) -> Tolerance | None:
    return lookup(as_tolerances(trial.job.case.tolerance), path)


class Forward:
    nothing = "the reference's outputs hold no tensor that differs from zero by more than its noise"

    def compare(self, trial: Trial, baseline: Baseline | None = None, check: str = "forward") -> Found:
        baseline, held = baseline or trial.baseline, _table(trial.observations, "outputs")
        declared = (trial.noise.output_dtype, trial.noise.autocast)
        for path in dict.fromkeys([*baseline.observation.outputs, *_names(held)]):
            for copy in [] if trial.job.case.ignores(path) else copies(held, path):
                if path in baseline.observation.outputs:
                    yield Pair(check, path, copy, baseline.expected[path], _tolerance(trial, path), declared)
                elif not copy.absent:
                    detail = "in the candidate's result, but not in the reference's"
                    yield Comparison(
                        check=check, tensor=path, ranks=list(copy.ranks), problem="structure", detail=detail
                    )


class Backward:
    nothing = "no input or parameter of the reference gets a gradient that differs from zero by more than its noise"

    def compare(self, trial: Trial) -> Found:
        detached = [(o.rank, path) for o in trial.observations for path in o.detached]
        for rank, path in detached:
            detail = (
                "detached from autograd (requires_grad is False), though the reference's carries a gradient. "
                "For an inference-only candidate, say checks=['forward']."
            )
            yield Comparison(
                check="backward", tensor=path, ranks=[] if rank is None else [rank], problem="detached", detail=detail
            )
        if detached or not trial.job.output_grads:
            return
        if not any(o.input_grads or o.weight_grads for o in trial.observations):
            broken = [
                item for item in Forward().compare(trial, check="backward") if isinstance(item, Pair) and item.structure
            ]
            if broken:
                yield from () if "forward" in trial.job.checks else broken
                return
        reference, held = trial.baseline.observation, _table(trial.observations, "input_grads")
        for name in reference.input_grads:
            yield from self._judge(trial, name, name, copies(held, name))
        grads = self._weight_grads(trial)
        for name in reference.weight_grads:
            # A tied parameter's summed gradient is due under each of its names that the candidate trains.
            aliases = next((names for names in reference.ties if name in names), [name])
            trained = [alias for alias in aliases if any(copy.value is not None for copy in grads.get(alias, ()))]
            for alias in trained or [name]:
                yield from self._judge(trial, name, alias, grads.get(alias) or [Copy(None, absent=True)])

    def _judge(self, trial: Trial, name: str, alias: str, held: list[Copy]) -> Found:
        case, path, expected = trial.job.case, grad_of(alias), trial.baseline.expected[grad_of(name)]
        parameter = trial.reference.parameters.get(name)
        if case.ignores(path) or (parameter is not None and expected is None and not parameter.requires_grad):
            return
        for copy in held:
            result = Comparison(check="backward", tensor=path, ranks=list(copy.ranks), problem="no_gradient")
            if expected is None:
                if copy.value is not None and copy.value.any():
                    yield replace(
                        result,
                        problem="structure",
                        detail="the candidate has this gradient, but the reference has none",
                    )
            elif copy.value is not None:
                yield Pair("backward", path, copy, expected, _tolerance(trial, path))
            elif trial.noise.weights and parameter is not None and parameter.ndim > 1:
                trial.notes.append(
                    f"{path} was not compared: the weight is declared to be stored as {trial.noise.weights}."
                )
            elif case.missing_grads == "zero" or (parameter is None and not expected.size.peak):
                yield Pair(
                    "backward",
                    path,
                    Copy(torch.zeros_like(expected.real), copy.ranks),
                    expected,
                    _tolerance(trial, path),
                )
            else:
                yield replace(result, detail=self._why_missing(trial, alias, expected, parameter is not None))

    @staticmethod
    def _why_missing(trial: Trial, name: str, expected: Expected, is_parameter: bool) -> str:
        mapping, known = trial.job.case.weights, trial.observations[0].parameters
        if is_parameter and known is not None and not callable(mapping) and renamed(name, mapping or {}) not in known:
            return (
                "the candidate has no parameter that is paired with this one by identity, name or value. "
                "Map it with weights=, or leave it out with ignore=."
            )
        if not expected.size.peak:
            return (
                "the candidate has no gradient where the reference has one of zeros. An optimizer skips the first and "
                "decays the second. If that is intended, say missing_grads='zero'."
            )
        return f"the candidate has no gradient, where the reference has one of RMS {expected.size.rms:.3g}"

    @staticmethod
    def _weight_grads(trial: Trial) -> dict[str, list[Copy]]:
        """The candidate's gradients, gathered over ranks and by the reference's names."""
        held, mapping = _table(trial.observations, "weight_grads"), trial.job.case.weights
        gathered = {name: copies(held, name) for name in _names(held)}
        if not callable(mapping):
            return {
                name: gathered.get(renamed(name, mapping or {}), [])
                for name in {*trial.reference.parameters, *trial.baseline.observation.weight_grads}
            }
        # The mapping may mix several tensors, so each distinct set of copies that a rank is part of goes through it.
        views: dict[tuple[int, ...], tuple[list[int], dict[str, Copy]]] = {}
        for rank, _ in held:
            view = {
                name: copy for name, found in gathered.items() for copy in found if rank is None or rank in copy.ranks
            }
            views.setdefault(tuple(map(id, view.values())), ([], view))[0].extend([] if rank is None else [rank])
        grads: dict[str, list[Copy]] = {}
        for ranks, view in views.values():
            pulled = to_reference(
                {n: c.value for n, c in view.items() if c.value is not None}, trial.reference.weights(), mapping
            )
            for name in trial.reference.parameters:
                due = trial.baseline.expected.get(grad_of(name))
                dtype = due.real.dtype if due is not None else None
                grads.setdefault(name, []).append(Copy(pulled.get(name), tuple(ranks), dtype or trial.job.dtype))
        return grads


class Replicas:
    nothing = "no tensor other than zeros is held by more than one rank"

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
            held = _table(observations, field)
            for name in _names(held):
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
                _judge_equal(other.value, first.value, valid, _tolerance(trial, path) or Tolerance(), result)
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
        job, held = trial.job, _table(trial.observations, "weights")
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
            elsewhere = name not in _names(held) and (
                name in trial.reference.buffers or set(aliases) & set(_names(held))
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
        if intact and gathered:
            yield from self._rebuilt(trial, loaded | gathered)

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

    @staticmethod
    def _rebuilt(trial: Trial, gathered: StateDict) -> Found:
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
        fresh = trial.variant(weights=job.weights | weights, checks=("forward",), output_grads={})
        fresh.close()
        unchanged = all(
            _same(fresh.baseline.expected[path].real, expected.real)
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


CHECKS: dict[str, Check] = {
    "forward": Forward(),
    "backward": Backward(),
    "replicas": Replicas(),
    "round_trip": RoundTrip(),
}
