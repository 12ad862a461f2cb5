"""Pairs the outputs of a runtime that names them in its own way with the reference's: by name, and then by value."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from parity.compare.output_names import bare, by_position, likeness, ruled_out, words
from parity.compare.pairing import NEAR, distance, whole_values
from parity.errors import RunError
from parity.execution.observation import Observation, Replica
from parity.paths import AFTER_CALL
from parity.reference.record import Expectations
from parity.results.text import listing

OF_LAST_TOKEN = "_of_the_last_token"
"""Ends the name of an output that stands in for the whole, if only it fits the candidate's."""


def with_reference_names(observation: Observation, expected: Expectations) -> Observation:
    """An output is left out only if none that remains on the other side fits its shape. Some must pair."""
    ours = {path: real for path, real in expected.output_tensors().items() if not path.endswith(AFTER_CALL)}
    theirs = {name: value for name, value in observation.outputs.items() if torch.is_tensor(value)}
    fitted = {
        (path, name): shaped
        for path, real in ours.items()
        for name, value in theirs.items()
        if (shaped := _in_shape_of(real, value)) is not None
    }
    paired: dict[str, str] = {}

    def take(options: list[tuple[str, str]]) -> None:
        for path, name in options:
            if path not in paired and name not in paired.values():
                paired[path] = name

    named = [(path, name) for path in ours for name in theirs if bare(name) == bare(path)]
    take([key for key in named if key in fitted])
    take([key for path, name in named if (key := (path + OF_LAST_TOKEN, name)) in fitted])
    take(named)
    take([key for key in by_position(list(ours), theirs) if key in fitted])
    unmeant = {name: ruled_out(name, [path for path in ours if (path, name) in fitted], theirs) for name in theirs}
    distances = {key: distance(value, ours[key[0]], expected.outputs[key[0]].valid) for key, value in fitted.items()}
    nearest = sorted(fitted, key=distances.__getitem__)
    take([(path, name) for path, name in nearest if distances[path, name] <= NEAR and path not in unmeant[name]])
    far = ours.keys() - paired.keys()
    # An output that is far off must not drop out of sight.
    take(sorted(nearest, key=lambda key: (key[0] in unmeant[key[1]], -likeness(*key))))
    if not paired:
        take(list(zip(ours, theirs, strict=False))[:1])
    if not paired:
        raise RunError("The reference or the candidate returned no tensor, so there is nothing to compare.")
    firsts = next(iter(ours)), next(iter(theirs))
    doubts = {
        path: f"The candidate's {name} is like none of the reference's outputs, and was compared with {path} only "
        f"because its size fits. If it is meant to be that, it is wrong, and under the name {path} it will fail. If it "
        "is pooled, scaled or laid out in another way, leave it out, or have the reference return the same with "
        "parity.check(call=...)."
        for path, name in paired.items()
        if path in far and (path, name) in fitted and _may_differ(path, name, ours[path], theirs[name], firsts)
    }
    doubts |= {
        path: f"The candidate's {name} holds only the last token of {path}. Have it give all tokens, or have the "
        "reference return only the last with parity.check(call=...). The command does that by itself for logits that "
        "have no axis for the tokens, or one whose size is fixed at 1."
        for path, name in paired.items()
        if (path, name) not in fitted and _is_last_token(ours[path], theirs[name])
    }
    extra = [name for name in theirs if name not in paired.values()]
    notes = [f"Not compared, since the reference returns nothing like them: the candidate's {listing(extra)}."]
    lacking = [path for path in expected.outputs if path not in paired]
    outputs = {path: fitted.get((path, name), theirs[name]) for path, name in paired.items()}
    return replace(
        observation,
        outputs=outputs | {path: due for path in lacking if (due := expected.outputs[path]) is None},
        has_own_names=False,
        doubts=doubts,
        uncompared=observation.uncompared
        | {path: "the candidate has no such output" for path in lacking if expected.outputs[path] is not None},
        notes=observation.notes + notes * bool(extra),
    )


def _may_differ(path: str, name: str, real: torch.Tensor, value: torch.Tensor, firsts: tuple[str, str]) -> bool:
    """Whether two outputs that are far apart may mean different things. `firsts` are the first on either side."""
    if value.ndim == real.ndim and value.shape != real.shape:
        return True
    if (path, name) == firsts or not (words(path) and words(name)):
        return False
    # An engine may leave it to its caller to normalize an embedding.
    unit = F.normalize(value.double().reshape(real.shape), dim=-1)
    return not likeness(path, name) or (real.ndim > 1 and distance(unit, real, None) <= NEAR)


def _is_last_token(real: torch.Tensor, value: torch.Tensor) -> bool:
    last = _in_shape_of(real[:, -1], value) if real.ndim == 3 and real.numel() else None
    return last is not None and distance(last, real[:, -1], None) <= NEAR


def _in_shape_of(real: torch.Tensor, value: torch.Tensor) -> torch.Tensor | None:
    """A runtime may flatten leading axes, and has dtypes of its own. Its backend declares any that is narrower."""
    if real.is_floating_point() != value.is_floating_point():
        return None
    if not real.is_floating_point():
        return value.reshape(real.shape).to(real.dtype) if value.numel() == real.numel() else None
    if value.numel() == real.numel() == 1:
        return value.reshape(real.shape).to(real.dtype)
    found = whole_values([Replica(value)], real.shape)
    return found[0].value.to(real.dtype) if found else None
