"""Finds a model's weights among an optimizer's tensors, which may be master copies in a wider dtype."""

import torch

from parity.trace.model import Model
from parity.trace.shards import local_part


class TrainedWeights:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = {id(weight): name for name, weight in reversed(model.parameters.items())}
        self._first = {name: weight for name, weight in model.parameters.items() if self._names[id(weight)] == name}
        self._holders = [
            (self._names[id(weight)], module, key)
            for module in model.modules.values()
            for key, weight in module.named_parameters(recurse=False)
            if id(weight) in self._names
        ]
        self._matrices = [name for name, weight in self._first.items() if weight.ndim > 1]
        self.held: dict[str, torch.Tensor] = {}
        """The tensor that an optimizer holds for each weight."""
        self.masters: set[str] = set()

    def of_model(self) -> dict[str, torch.Tensor]:
        """Each weight once. It is looked up anew, since sharding a model replaces its parameters."""
        found = self._first | dict(self._now())
        return found | {name: weight for name, weight in self.held.items() if name not in self.masters}

    def flattened(self) -> list[str]:
        """The matrices that have lost their shape since the start."""
        now = self.of_model()
        return [name for name in self._matrices if now[name].ndim == 1]

    def untied(self) -> list[str]:
        """The weights that several modules shared at the start, and of which those now have one each."""
        now = self._now()
        last = dict(now)
        return [name for name, weight in now if weight is not last[name]]

    def _now(self) -> list[tuple[str, torch.Tensor]]:
        found = ((name, getattr(module, key, None)) for name, module, key in self._holders)
        return [(name, weight) for name, weight in found if isinstance(weight, torch.nn.Parameter)]

    def widest(self) -> dict[str, torch.Tensor]:
        return self.of_model() | self.held

    def buffers(self) -> dict[str, torch.Tensor]:
        return {name: t for name, t in self._model.persistent_state().items() if name not in self._model.parameters}

    def name_all(self, tensors: list[torch.Tensor]) -> list[str | None]:
        """The name of the weight that each of an optimizer's `tensors` is, or is a copy of."""
        own = self.of_model()
        known = self._names | {id(tensor): name for table in (own, self.held) for name, tensor in table.items()}
        self.held |= {known[id(tensor)]: tensor for tensor in tensors if id(tensor) in known}
        for tensor in [tensor for tensor in tensors if id(tensor) not in known]:
            equal = [name for name, weight in own.items() if name not in self.held and _is_copy(tensor, weight)]
            # Fresh gains are all alike. Copies are made in the model's order, and only of what is trained.
            for name in sorted(equal, key=lambda name: not own[name].requires_grad)[:1]:
                known[id(tensor)], self.held[name] = name, tensor
                self.masters.add(name)
        return [known.get(id(tensor)) for tensor in tensors]


def _is_copy(master: torch.Tensor, weight: torch.Tensor) -> bool:
    master, weight = local_part(master), local_part(weight)
    return master.shape == weight.shape and torch.equal(master.to(weight), weight)
