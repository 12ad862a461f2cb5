"""The candidate's outputs and gradients against the reference's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from parity.compare.pair import Found, Pair
from parity.compare.rules import Rules
from parity.examples.weights import renamed, to_reference
from parity.execution.observation import Observation, Replica, names_in, replicas_of
from parity.paths import AFTER_CALL, grad_of, is_grad
from parity.reference.record import Expectations
from parity.results.coverage import Gap
from parity.results.model import Comparison
from parity.results.text import listing
from parity.suite.case import StateDict, WeightMapping


def outputs(expected: Expectations, observed: Sequence[Observation], rules: Rules, check: str = "forward") -> Found:
    for path in dict.fromkeys([*expected.outputs, *names_in(observed, "outputs")]):
        for replica in (
            [] if rules.ignores(path) or path in observed[0].uncompared else replicas_of(observed, "outputs", path)
        ):
            if replica.absent and path.endswith(AFTER_CALL) and not path.startswith("input"):
                yield unseen_state(path, observed[0].ran_in_torch)
            elif path in expected.outputs:
                yield rules.output_pair(check, path, replica, expected.outputs[path])
            elif not replica.absent:
                detail = "in the candidate's result, but not in the reference's"
                yield Comparison(check=check, tensor=path, ranks=[*replica.ranks], problem="structure", detail=detail)


def unseen_state(path: str, ran_in_torch: bool) -> Gap:
    """The reference changes a weight or a buffer, and no tensor of the candidate is known to stand for it."""
    if not ran_in_torch:
        return Gap.unavailable(path, "the backend does not show what a call leaves behind")
    why = "the reference changes it, and the candidate has nothing of that name"
    return Gap.undecided(path, why, "Map its name with weights=, or leave it out with ignore=.")


def boundaries(expected: Expectations, pairing: Mapping[str, list[Replica]]) -> Iterator[Pair]:
    for key, due in expected.trace.items():
        for replica in pairing[key]:
            yield Pair(
                "backward" if is_grad(key) else "forward",
                key,
                replica,
                due,
                dtypes=(replica.dtype or replica.value.dtype,),
            )


def detached_outputs(observed: Sequence[Observation]) -> list[Comparison]:
    detail = (
        "detached from autograd (requires_grad is False), though the reference's carries a gradient. "
        "For an inference-only candidate, say checks=['forward']."
    )
    return [
        Comparison(check="backward", tensor=path, ranks=observation.ranks, problem="detached", detail=detail)
        for observation in observed
        for path in observation.detached
    ]


def gradients(expected: Expectations, observed: Sequence[Observation], rules: Rules) -> Found:
    def judge(name: str, alias: str, replicas: list[Replica]) -> Found:
        path, due, parameter = grad_of(alias), expected.by_path[grad_of(name)], expected.parameters.get(name)
        frozen = parameter is not None and due is None and not parameter.requires_grad
        if rules.ignores(path) or frozen or grad_of(name) in observed[0].uncompared:
            return
        for replica in replicas:
            result = Comparison(check="backward", tensor=path, ranks=list(replica.ranks), problem="structure")
            if due is None:
                if replica.value is not None and replica.value.any():
                    yield replace(result, detail="the candidate has this gradient, but the reference has none")
            elif replica.value is not None:
                yield Pair("backward", path, replica, due, rules.tolerance(path))
            elif rules.noise.weights and parameter is not None and parameter.ndim > 1:
                yield Gap.unavailable(path, f"a matrix that is stored as {rules.noise.weights} has no gradient")
            elif rules.missing_grads == "zero" or (parameter is None and not due.size.peak):
                zeros = Replica(torch.zeros_like(due.real), replica.ranks)
                yield Pair("backward", path, zeros, due, rules.tolerance(path))
            else:
                detail = _why_missing(observed[0], rules, alias, due.size.rms, parameter is not None)
                yield replace(result, problem="no_gradient", detail=detail)

    for name in expected.input_grads:
        yield from judge(name, name, replicas_of(observed, "input_grads", name))
    trained = {name for name, parameter in expected.parameters.items() if parameter.requires_grad}
    if idle := [name for name, due in expected.weight_grads.items() if due is None and name in trained]:
        yield f"The reference gave no gradient to {listing(idle)}."
    grads = weight_gradients(expected, observed, rules)
    for name in expected.weight_grads:
        # A tied parameter's summed gradient is due under each of its names that the candidate trains.
        aliases = next((names for names in expected.ties if name in names), [name])
        present = [alias for alias in aliases if any(replica.value is not None for replica in grads.get(alias, ()))]
        for alias in present or [name]:
            yield from judge(name, alias, grads.get(alias) or [Replica(None, absent=True)])


def _why_missing(observation: Observation, rules: Rules, name: str, size: float, is_parameter: bool) -> str:
    mapping, known = rules.weights, observation.parameters
    if is_parameter and known is not None and not callable(mapping) and renamed(name, mapping or {}) not in known:
        return (
            "the candidate has no parameter that is paired with this one by identity, name or value. "
            "Map it with weights=, or leave it out with ignore=."
        )
    if tie := next((names for names in observation.ties if name in names[1:]), None):
        return f"the candidate ties this to {tie[0]}, so it has no gradient of its own"
    if not size:
        return (
            "the candidate has no gradient where the reference has one of zeros. An optimizer skips the first and "
            "decays the second. If that is intended, say missing_grads='zero'."
        )
    return f"the candidate has no gradient, where the reference has one of RMS {size:.3g}"


def weight_gradients(expected: Expectations, observed: Sequence[Observation], rules: Rules) -> dict[str, list[Replica]]:
    """The candidate's gradients, gathered over ranks and by the reference's names."""
    mapping = rules.weights
    gathered = {name: replicas_of(observed, "weight_grads", name) for name in names_in(observed, "weight_grads")}
    if not callable(mapping):
        names = {*expected.parameters, *expected.weight_grads}
        return {name: gathered.get(renamed(name, mapping or {}), []) for name in names}
    grads: dict[str, list[Replica]] = {}
    for ranks, pulled in pulled_back(gathered, observed, expected.weights, mapping):
        for name in expected.parameters:
            due = expected.weight_grads.get(name)
            dtype = rules.dtype if due is None else due.real.dtype
            grads.setdefault(name, []).append(Replica(pulled.get(name), ranks, dtype))
    return grads


def pulled_back(
    gathered: Mapping[str, list[Replica]], observed: Sequence[Observation], weights: StateDict, mapping: WeightMapping
) -> Iterator[tuple[tuple[int, ...], StateDict]]:
    """A mapping may mix several tensors, so each distinct set of replicas that a rank belongs to goes through it."""
    views: dict[tuple[int, ...], tuple[list[int], dict[str, Replica]]] = {}
    for own in observed:
        view = {name: found[0] for name, found in gathered.items() if found and own.is_stage}
        view |= {name: r for name, found in gathered.items() for r in found if own.rank is None or own.rank in r.ranks}
        views.setdefault(tuple(map(id, view.values())), ([], view))[0].extend(own.ranks)
    for ranks, view in views.values():
        yield tuple(ranks), to_reference({n: r.value for n, r in view.items() if r.value is not None}, weights, mapping)
