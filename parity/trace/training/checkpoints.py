"""What a training loop holds in objects with a `state_dict`, and the default way to save and load that."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from parity.common.errors import RunError
from parity.common.paths import leaves
from parity.trace.model import is_plain
from parity.trace.shards import local_part


def save(model: Any, optimizer: Any, folder: Path, averages: Sequence[torch.Tensor]) -> None:
    """The `averages` of the weights may be in something that has no `state_dict`."""
    torch.save(([_state_of(part) for part in _parts([model, optimizer])], list(averages)), _file(folder))


def _state_of(part: Any) -> Any:
    """A ZeroRedundancyOptimizer gives its state only to the one rank that it has been gathered on."""
    if not hasattr(part, "consolidate_state_dict"):
        return part.state_dict()
    for rank in range(dist.get_world_size()):
        part.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            state = part.state_dict()
    return state


def load(model: Any, optimizer: Any, folder: Path, averages: Sequence[torch.Tensor]) -> None:
    if not _file(folder).exists():
        raise RunError(
            "This rank saved nothing. To resume on another world size, give Training(save=..., load=...) functions "
            "that can reshard, as those of torch.distributed.checkpoint do."
        )
    # This run wrote the file a moment ago, and a scheduler's state may hold objects of any class.
    states, saved = torch.load(_file(folder), weights_only=False)
    for part, state in zip(_parts([model, optimizer]), states, strict=True):
        part.load_state_dict(state)
    for tensor, values in zip(averages, saved, strict=False):
        tensor.detach().copy_(values.detach())


def named_parts(optimizer: Any) -> dict[str, Any]:
    """All that has a `state_dict` in what the optimizer function returned, by the name of its class."""
    named: dict[str, Any] = {}
    for part in _parts(optimizer):
        count = sum(type(other).__name__ == type(part).__name__ for other in named.values())
        named[type(part).__name__ + (f"[{count}]" if count else "")] = part
    return named


def other_state(optimizer: Any) -> dict[str, torch.Tensor]:
    """The numbers and tensors of those parts, but for the optimizers, whose state shows in the very next step."""
    state = {}
    for name, part in named_parts(optimizer).items():
        # A part may give its state only after some preparation, which is left to the user's own save function.
        with contextlib.suppress(Exception):
            for path, value in () if isinstance(part, torch.optim.Optimizer) else leaves(part.state_dict(), name):
                # A scheduler that is made anew with `last_epoch` is right, though it counts its own calls from 1.
                if isinstance(value, int | float) and not path.endswith("._step_count"):
                    state[path] = torch.tensor(value, dtype=torch.float64)
                elif torch.is_tensor(value) and is_plain(local_part(value)):
                    state[path] = value
    return state


def _file(folder: Path) -> Path:
    return folder / f"rank{dist.get_rank() if dist.is_available() and dist.is_initialized() else 0}.pt"


def _parts(value: Any) -> list[Any]:
    if hasattr(value, "state_dict"):
        return [value]
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    if inner is None:
        inner = [part for part in getattr(value, "__dict__", {}).values() if hasattr(part, "state_dict")]
    return [part for item in inner for part in _parts(item)]
