"""Turns what a graph's quantizers lose into a budget, and keeps drawn inputs inside their calibrated ranges."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch

import parity
from parity.adapter import Job, margins
from parity_onnx.activations import Grid, Loss

# Drawn inputs are tried at these shares of the size that their calibrated range suggests.
_SIZES = (1.0, 0.7, 0.5, 0.25, 0.1, 0.03)


def noise_of(losses: Sequence[Loss], modules: Collection[str], with_clipping: bool) -> parity.Noise:
    """The reference can be disturbed only between modules, so each loss is put at the module that it arises in.

    The code of a module also feeds the modules that it calls, so they share its losses.
    """
    errors: dict[str, list[float]] = defaultdict(list)
    read: list[tuple[str, float]] = []
    for loss in losses:
        clipping = max(loss.clipping, loss.worst_clipping / margins.PEAK_OVER_NOISE) if with_clipping else 0.0
        errors[_owner(loss.site.scopes, modules)].append(error := math.hypot(loss.rounding, clipping))
        read += [(_owner(scopes, modules), error) for scopes in loss.site.readers]
    if not errors:
        return parity.Noise()
    squares: dict[str, float] = defaultdict(float)
    for owner, own in errors.items():
        sharing = [owner, *_called_by(owner, modules, errors)]
        for name in sharing:
            squares[name] += max(max(own) ** 2, sum(error**2 for error in own) / len(sharing))
    # The reference may go on from a value as it was before rounding, and the next module then shows that loss.
    for name, error in read:
        squares[name] = max(squares[name], error**2)
    wires = {name: float(f"{min(math.sqrt(total), margins.MOST_STEP_ERROR):.2g}") for name, total in squares.items()}
    wire = wires.pop("", min(wires.values()))
    return parity.Noise(wire=wire, wire_after=tuple(wires), wire_errors=tuple(wires.values()))


def _owner(scopes: Sequence[str], modules: Collection[str]) -> str:
    """The innermost of the exporter's scopes that is a module. Either side may be wrapped in a further module."""
    for scope in reversed(scopes):
        parts = scope.split(".")
        tails = [tail for start in range(len(parts)) if (tail := ".".join(parts[start:])) in modules]
        longer = [name for name in modules if name.endswith(f".{scope}")]
        if tails or len(longer) == 1:
            return (tails or longer)[0]
    return ""


def _called_by(owner: str, modules: Collection[str], known: Collection[str]) -> list[str]:
    """The innermost modules below `owner`, short of those below another that the graph knows."""
    parents = {name.rpartition(".")[0] for name in modules if name}
    below = [name for name in modules if name not in parents and name != owner and _is_below(name, owner)]
    between = [name for name in known if name in parents and name != owner and _is_below(name, owner)]
    return [name for name in below if not any(_is_below(name, other) for other in between)]


def _is_below(name: str, owner: str) -> bool:
    return not owner or name.startswith(f"{owner}.")


def within_ranges(job: Job, grids: Mapping[str, Grid], losses_on: Callable[[Job], Sequence[Loss]]) -> Job:
    """The job with its unbounded inputs as large as no range clips them. `grids` has those that are known, by path."""
    tried = []
    for size in _SIZES:
        inputs = job.inputs.map(lambda p, t, size=size: _fitted(t, grids.get(p), size) if p in job.unbounded else t)  # type: ignore[misc]
        fitted = replace(job, inputs=inputs, unbounded=(), variation=())
        excess = max((loss.clipping / loss.rounding for loss in losses_on(fitted)), default=0.0)
        if excess <= 1:
            return fitted
        tried.append((excess, fitted))
    # Some ranges clip any input, as one does that stands for a ReLU6. Shrinking the inputs for those gains nothing.
    least = min(excess for excess, _ in tried)
    return next(fitted for excess, fitted in tried if excess <= 2 * least)


def _fitted(values: torch.Tensor, grid: Grid | None, size: float) -> torch.Tensor:
    """The values are spread about the middle of the range. Without a range, they get the variance 1."""
    half = margins.RANGE_IN_SIGMAS / 2
    low, high = (grid.low, grid.high) if grid else (-half, half)
    wide = values.double().nan_to_num(0.0, 0.0, 0.0)
    if wide.numel() > 1 and wide.std() > 0:
        wide = (wide - wide.mean()) / wide.std()
    return ((low + high) / 2 + (size * wide / half).clamp(-1, 1) * (high - low) / 2).to(values.dtype)
