"""The checks of the forward and the backward pass, against the reference."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from parity.comparisons.checks.common import Found, names_in, table, tolerance_for
from parity.comparisons.expected import Expected
from parity.comparisons.judge import Pair
from parity.observations.observation import Copy, copies
from parity.paths import grad_of
from parity.results.model import Comparison
from parity.results.text import listing
from parity.values.weights import renamed, to_reference

if TYPE_CHECKING:
    from parity.reference.baseline import Baseline
    from parity.running.trial import Trial


class Forward:
    nothing = "the reference's outputs hold no tensor that differs from zero by more than its noise"

    def compare(self, trial: Trial, baseline: Baseline | None = None, check: str = "forward") -> Found:
        baseline, held = baseline or trial.baseline, table(trial.observations, "outputs")
        declared = (trial.noise.output_dtype, trial.noise.autocast)
        for path in dict.fromkeys([*baseline.observation.outputs, *names_in(held)]):
            for copy in [] if trial.job.case.ignores(path) else copies(held, path):
                if path in baseline.observation.outputs:
                    yield Pair(check, path, copy, baseline.expected[path], tolerance_for(trial, path), declared)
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
        reference, held = trial.baseline.observation, table(trial.observations, "input_grads")
        for name in reference.input_grads:
            yield from self._judge(trial, name, name, copies(held, name))
        grads, parameters = self._weight_grads(trial), trial.reference.parameters
        idle = [n for n in reference.weight_grads if trial.baseline.expected[grad_of(n)] is None]
        if idle := [name for name in idle if name in parameters and parameters[name].requires_grad]:
            trial.notes.append(f"The reference gave no gradient to {listing(idle)}.")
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
                yield Pair("backward", path, copy, expected, tolerance_for(trial, path))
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
                    tolerance_for(trial, path),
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
        if tie := next((names for names in trial.observations[0].ties if name in names[1:]), None):
            return f"the candidate ties this to {tie[0]}, so it has no gradient of its own"
        if not expected.size.peak:
            return (
                "the candidate has no gradient where the reference has one of zeros. An optimizer skips the first and "
                "decays the second. If that is intended, say missing_grads='zero'."
            )
        return f"the candidate has no gradient, where the reference has one of RMS {expected.size.rms:.3g}"

    @staticmethod
    def _weight_grads(trial: Trial) -> dict[str, list[Copy]]:
        """The candidate's gradients, gathered over ranks and by the reference's names."""
        held, mapping = table(trial.observations, "weight_grads"), trial.job.case.weights
        gathered = {name: copies(held, name) for name in names_in(held)}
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
