"""Move a model to a device as its user would, with `module.to(device)`, and afterwards put it back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from parity.trace.devices import is_on
from parity.trace.model import Model, is_plain


@contextlib.contextmanager
def moved(model: Model, device: torch.device | None) -> Iterator[None]:
    """Tensors that a function captures have no module to move them, so they are moved in place.

    They may be globals that outlive the model, which is why even a model that is used once goes back.
    """
    if device is None:
        yield
        return
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    roots = [root for root in model.roots if _must_move(root, device)]
    slots = {(m, key): t for root in model.roots for m in root.modules() for key, t in _own_tensors(m).items()}
    owned = set(map(id, slots.values()))
    state = list({id(tensor): tensor for tensor in model.state().values()}.values())
    loose = [t for t in state if id(t) not in owned and not (t.is_meta or is_on(t.device, device))]
    with contextlib.ExitStack() as undo:
        if roots or loose:
            undo.enter_context(model.borrowed(read_only=state))
            undo.callback(vars(model).update, parameters=model.parameters, buffers=model.buffers)
            for tensor in state:
                if not (is_plain(tensor) or tensor.is_meta or is_on(tensor.device, device)):
                    undo.callback(_put_back, tensor, tensor.data, dict(vars(tensor)))
            for root in roots:
                root.to(device)
            for tensor in loose:
                tensor.data = tensor.detach().to(device)
            # `to` replaces every buffer, and some parameters.
            now = {id(old): _own_tensors(module).get(key, old) for (module, key), old in slots.items()}
            model.parameters = {name: now.get(id(tensor), tensor) for name, tensor in model.parameters.items()}
            model.buffers = {name: now.get(id(tensor), tensor) for name, tensor in model.buffers.items()}
        yield


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        **{key: value for key, value in vars(module).items() if isinstance(value, torch.Tensor)},
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def _must_move(root: nn.Module, device: torch.device) -> bool:
    """A module that is there already, or whose weights are offloaded, was placed by its factory and is left alone."""
    registered = [*root.parameters(), *root.buffers()]
    if not registered:
        # Its own `to` may know of other tensors.
        return device.type != "cpu"
    return not (any(t.is_meta for t in registered) or all(is_on(t.device, device) for t in registered))


def _put_back(tensor: torch.Tensor, data: torch.Tensor, attributes: dict[str, Any]) -> None:
    """A subclass may keep its values in attributes, and may have packed them on its way to the device."""
    tensor.data = data
    vars(tensor).clear()
    vars(tensor).update(attributes)
