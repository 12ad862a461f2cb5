"""Pairs the outputs of a runtime that names them in its own way with the reference's: by name, and then by value."""

import re
from dataclasses import replace

import torch

from parity.compare.pairing import NEAR, distance, whole_values
from parity.errors import RunError
from parity.execution.observation import Observation, Replica
from parity.paths import AFTER_CALL
from parity.reference.record import Expectations
from parity.results.text import listing


def with_reference_names(observation: Observation, expected: Expectations) -> Observation:
    """An output that pairs with nothing is left out on either side, and the result says so. Some must pair."""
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

    take([(path, name) for path in ours for name in theirs if _bare(name) == _bare(path)])
    distances = {key: distance(value, ours[key[0]], expected.outputs[key[0]].valid) for key, value in fitted.items()}
    nearest = sorted(fitted, key=distances.__getitem__)
    take([key for key in nearest if distances[key] <= NEAR])
    # An output that is far off must not drop out of sight. But two that have other names mean other things.
    take([(path, name) for path, name in nearest if not (paired and _is_word(path) and _is_word(name))])
    if not paired:
        take(list(zip(ours, theirs, strict=False))[:1])
    if not paired:
        raise RunError("The reference or the candidate returned no tensor, so there is nothing to compare.")
    extra = [name for name in theirs if name not in paired.values()]
    notes = [f"Not compared, since the reference returns nothing like them: the candidate's {listing(extra)}."]
    lacking = [path for path in expected.outputs if path not in paired]
    outputs = {path: fitted.get((path, name), theirs[name]) for path, name in paired.items()}
    return replace(
        observation,
        outputs=outputs | {path: due for path in lacking if (due := expected.outputs[path]) is None},
        has_own_names=False,
        uncompared=observation.uncompared
        | {path: "the candidate has no such output" for path in lacking if expected.outputs[path] is not None},
        notes=observation.notes + notes * bool(extra),
    )


def _bare(name: str) -> str:
    return name.removeprefix("output.")


def _is_word(name: str) -> bool:
    """Whether a name says what the tensor is, unlike `output_1` or `output[0]`."""
    return bool(re.sub(r"out(put)?s?|results?|[\W\d_]", "", name))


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
