"""Finds the running averages of the weights that a training loop keeps, whatever class holds them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from parity.common.torch_internals import WRAPPER_NAMES
from parity.trace.capture import captured
from parity.trace.model import is_plain
from parity.trace.shards import local_part
from parity.trace.training.trained_weights import TrainedWeights

Tensors = dict[str, torch.Tensor]
_DEEPEST = 4
# An average points the way of the weights, and a list of momenta or of gradients does not.
_LEAST_COSINE = 0.5


class Averages:
    def __init__(self, prepared: Any, take_step: Any, weights: TrainedWeights) -> None:
        """They are looked for in `prepared`, which the optimizer function returned, and in what the step reaches."""
        self._prepared, self._weights = prepared, weights
        reached = captured(take_step)[0]
        loose: dict[str, Tensors] = {}
        for name, value in reached.items():
            holder, _, key = name.partition(".")
            if isinstance(value, torch.Tensor):
                loose.setdefault(holder, {})[key] = value
        tables = [
            *(_parameters(module) for module in reached.values() if isinstance(module, nn.Module)),
            *loose.values(),
        ]
        # A step may also reach the other side's model, which is told from an average in that it never changes.
        self._reached = [(table, _checksum(table)) for table in map(self._by_weight, tables) if table]

    def find(self) -> list[Tensors]:
        """Each average, by the names of the model's weights."""
        own = self._weights.of_model()
        tables = [self._by_weight(table) for table in _tables(self._prepared)]
        tables += [table for table, before in self._reached if _checksum(table) != before]
        distinct = {tuple(local_part(t).data_ptr() for t in table.values()): table for table in tables if table}
        return [table for table in distinct.values() if _cosine(table, own) > _LEAST_COSINE]

    def buffers(self, averages: list[Tensors]) -> Tensors:
        """The running statistics in the modules of these `averages`, which a loop may copy, average or forget."""
        averaged = {id(tensor) for average in averages for tensor in average.values()}
        return {
            f"average.{own}": buffer
            for module in _holders(self._prepared, _DEEPEST)
            if isinstance(module, nn.Module) and not averaged.isdisjoint(map(id, module.parameters()))
            for name, buffer in module.named_buffers()
            for own in self._weights.buffers()
            if buffer.is_floating_point() and f".{name}".endswith(f".{own}")
        }

    def _by_weight(self, table: Tensors) -> Tensors:
        """Pair the tensors with the weights by name, or else in order. One vector may hold them all."""
        own = self._weights.of_model()
        trained = {id(tensor) for tensor in (*own.values(), *self._weights.held.values())}
        table = {name: t for name, t in table.items() if t.is_floating_point() and id(t) not in trained}
        paired: Tensors = {}
        for name, tensor in table.items():
            endings = (name.split(".", depth)[-1] for depth in range(name.count(".") + 1))
            if found := next((e for e in endings if e in own and own[e].shape == tensor.shape), None):
                paired.setdefault(found, tensor)
        if paired:
            return paired
        for order in (own, {name: weight for name, weight in own.items() if weight.requires_grad}):
            if [weight.shape for weight in order.values()] == [tensor.shape for tensor in table.values()]:
                return dict(zip(order, table.values(), strict=True))
            sizes = [weight.numel() for weight in order.values()]
            for flat in [tensor for tensor in table.values() if is_plain(tensor) and tensor.shape == (sum(sizes),)]:
                return {n: part.view(order[n].shape) for n, part in zip(order, flat.detach().split(sizes), strict=True)}
        return {}


def _parameters(module: nn.Module) -> Tensors:
    """Some libraries keep an average in buffers, which have no dots in their names."""
    named: Tensors = dict(module.named_parameters())
    named = named or {name: buffer for name, buffer in module.named_buffers() if buffer.ndim}
    return {WRAPPER_NAMES.sub("", name): tensor for name, tensor in named.items()}


def _holders(value: Any, depth: int) -> Iterator[nn.Module | Mapping[Any, Any]]:
    """Each module in `value`, and the contents of each list, dict or other object."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and not isinstance(value, torch.optim.Optimizer | torch.Tensor | type):
        held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        yield (held := dict(enumerate(value)) if isinstance(value, list | tuple) else held)
        yield from (holder for item in held.values() for holder in _holders(item, depth - 1))


def _tables(prepared: Any) -> Iterator[Tensors]:
    for holder in _holders(prepared, _DEEPEST):
        if isinstance(holder, nn.Module):
            yield _parameters(holder)
        else:
            yield {str(key): item for key, item in holder.items() if isinstance(item, torch.Tensor)}


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return local_part(tensor.detach()).flatten().to("cpu", torch.float64)


def _checksum(table: Tensors) -> list[float]:
    return [float(_flat(tensor).sum()) for tensor in table.values()]


def _cosine(table: Tensors, weights: Tensors) -> float:
    pairs = ((_flat(tensor), _flat(weights[name])) for name, tensor in table.items())
    sums = [torch.stack([a @ b, a @ a, b @ b]) for a, b in pairs if a.shape == b.shape]
    both, one, other = sum(sums, torch.zeros(3, dtype=torch.float64)).tolist()
    return float(both / (one * other) ** 0.5) if one * other > 0 else 0.0
