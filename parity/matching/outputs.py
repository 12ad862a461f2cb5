"""Gives a runtime's outputs the reference's names, and accounts for those that are left over on either side."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from parity.common import margins
from parity.common.errors import RunError
from parity.common.keys import Key
from parity.matching.boundaries import distance
from parity.matching.output_names import containers, likeness, words
from parity.matching.output_pairing import OF_LAST_TOKEN, OutputPairing, fits, like
from parity.matching.rules import Rules
from parity.matching.saved_gradients import with_saved_gradients
from parity.reference.expectations import Expectations
from parity.results.coverage import Gap
from parity.trace.observation import Observation, Opaque

POOLED = "_pooled"
"""Ends the names of several outputs of which the candidate is to give only one."""


def with_reference_names(observation: Observation, expected: Expectations, rules: Rules) -> Observation:
    sequences = {name: value for name, value in observation.outputs.items() if isinstance(value, list)}
    given = {
        own: value
        for name, held in observation.outputs.items()
        for own, value in (_elements(name, held) if name in sequences else {name: held}).items()
        if value is not None
    }
    waived = [name for name in given if rules.ignores(_as_path(name)) and _as_path(name) not in expected.outputs]
    ours = {key.path: expected.trace[key] for key in expected.tensors("output")}
    theirs = {name: value for name, value in given.items() if torch.is_tensor(value) and name not in waived}
    pairing = OutputPairing(ours, theirs, observation.has_ordered_outputs)
    if not (partners := pairing.partners):
        raise RunError("The reference or the candidate returned no tensor, so there is nothing to compare.")
    outputs: dict[str, Any] = {path: like(ours[path].real, theirs[name], rules) for path, name in partners.items()}
    outputs |= dict.fromkeys(_wrongly_in_sequences(sequences, partners, ours), Opaque("sequence"))
    outputs |= {path: None for path, wanted in expected.outputs.items() if wanted is None}
    uncompared = dict(_left_out(expected, partners))
    taken = {*partners.values()}
    renamed = replace(
        observation,
        has_own_names=False,
        doubts=dict(_doubts(pairing, ours, theirs)),
        uncompared=observation.uncompared | uncompared,
        gaps=[*observation.gaps, *_gaps(pairing, ours, [name for name in given if name not in taken])],
    )
    renamed.outputs = outputs
    return renamed if observation.output_grads is None else with_saved_gradients(renamed, partners, expected, rules)


def _as_path(name: str) -> str:
    return name if containers(name)[0] == "output" else f"output.{name}"


def _elements(name: str, sequence: list[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": value for index, value in enumerate(sequence)}


def _wrongly_in_sequences(
    sequences: Mapping[str, list[Any]], partners: Mapping[str, str], ours: Mapping[str, object]
) -> Iterator[str]:
    """A sequence must stand for the whole of one list or tuple of the reference."""
    paths = {name: path for path, name in partners.items()}
    for name, sequence in sequences.items():
        found = [paths[element] for element in _elements(name, sequence) if element in paths]
        holder = found[0].rpartition("[")[0] if found else ""
        if not holder or {*found} != {path for path in ours if path.rpartition("[")[0] == holder}:
            yield from found


def _left_out(expected: Expectations, partners: Mapping[str, str]) -> Iterator[tuple[Key, str]]:
    """The reference's results that a runtime need not give, with the reason. Any other that it lacks will fail.

    An output that has a name is optional. One that has only a place is not, since the later ones would move up.
    """
    present = {container for path in partners for container in containers(path)}
    present |= {path.removesuffix(OF_LAST_TOKEN) for path in partners}
    for key in expected.trace.having("after_call"):
        yield key, "the backend does not show what a call leaves behind"
    for path, wanted in expected.outputs.items():
        absent = next((container for container in containers(path) if container not in present), None)
        if wanted is None or path in partners:
            continue
        if absent is None or path.endswith((OF_LAST_TOKEN, POOLED)):
            yield Key("output", path), ""
        elif not absent.endswith("]") or getattr(wanted, "number", not hasattr(wanted, "valid")):
            yield Key("output", path), "the candidate has no such output"


def _gaps(pairing: OutputPairing, ours: Mapping[str, Any], extra: list[str]) -> Iterator[Gap]:
    for name in extra:
        yield Gap.undecided(
            _as_path(name),
            "the reference returns nothing like it",
            "If it is one of the reference's outputs, it has the wrong shape or dtype. If not, have the reference "
            "return it too with call=, or leave it out with ignore= (--ignore for the command).",
        )
    shapes = Counter(ours[path].real.shape for path in pairing.by_value)
    for path in [path for path in pairing.by_value if shapes[ours[path].real.shape] > 1]:
        yield Gap.unavailable(f"the place of {path}", "the candidate's names do not say which output is which")


def _doubts(
    pairing: OutputPairing, ours: Mapping[str, Any], theirs: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, str]]:
    """The outputs whose partners may mean something else, each with why a mismatch there gives no verdict."""
    far = {*pairing.by_shape}
    for path, name in pairing.partners.items():
        real, value = ours[path].real, theirs[name]
        if path in far and path != next(iter(ours)) and _may_differ(path, name, real, value):
            yield (
                path,
                f"The candidate's {name} is like none of the reference's outputs, and was compared with {path} only "
                f"because its size fits. If it is meant to be that, it is wrong, and under the name {path} it will "
                "fail. If it is pooled, scaled or laid out in another way, leave it out, or have the reference return "
                "the same with parity.check(call=...).",
            )
        elif not fits(value.shape, real.shape) and _is_last_token(real, value):
            yield (
                path,
                f"The candidate's {name} holds only the last token of {path}. Have it give all tokens, or have the "
                "reference return only the last with parity.check(call=...). The command does that by itself for "
                "logits that have no axis for the tokens, or one whose size is fixed at 1.",
            )


def _may_differ(path: str, name: str, real: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether two outputs that are far apart may mean different things."""
    if not (words(path) and words(name)):
        return False
    # An engine may leave it to its caller to normalize an embedding.
    unit = F.normalize(value.double().reshape(real.shape), dim=-1) if real.ndim > 1 else value
    return not likeness(path, name) or (real.ndim > 1 and distance(unit, real, None) <= margins.NEAR)


def _is_last_token(real: torch.Tensor, value: torch.Tensor) -> bool:
    last = real[:, -1] if real.ndim == 3 and real.numel() else None
    return last is not None and fits(value.shape, last.shape) and distance(value, last, None) <= margins.NEAR
