"""Declared noise that is put on at the boundaries of modules: a wire codec, quantized inputs, and autocast."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from parity.common import margins
from parity.common.errors import RunError, suggest
from parity.common.keys import Key
from parity.common.paths import leaves, map_tensors
from parity.common.torch_internals import without_dispatch_modes
from parity.reference.rounding import RoundingSample
from parity.reference.shadow import Shadow
from parity.suite.budgets import Noise
from parity.trace.job import Job
from parity.trace.model import Model
from parity.trace.pins import Roundings

T = TypeVar("T")


def over_the_wire(value: T, shadow: Shadow, error: float | None = None) -> T:
    """Each floating tensor in `value` as the other end receives it. Its gradient comes back the same way."""

    def sent(tensor: torch.Tensor) -> torch.Tensor:
        received = tensor.clone()
        shadow.disturb(received, partial(RoundingSample.transmit, error=error))
        return received

    def cross(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        received = sent(tensor)
        if received.requires_grad:
            received.register_hook(sent)
        return received

    return map_tensors(value, leaves(value, ""), cross)


@contextlib.contextmanager
def wiring_modules(model: Model, shadow: Shadow, noise: Noise, job: Job) -> Iterator[None]:
    """In training it is the user's step that calls the model, so the model's own inputs and outputs get hooks too."""

    def after(_: torch.nn.Module, args: object, output: object, error: float | None = None) -> object:
        return over_the_wire(output, shadow, error)

    with contextlib.ExitStack() as hooks:
        for name, error in itertools.zip_longest(noise.wire_after, noise.wire_errors):
            if name not in model.modules:
                raise RunError(f"Noise(wire_after=...) names the module {name!r}. {suggest(name, model.modules)}")
            # The candidate's value at this boundary may be from before the wire or from after it.
            for first in (True, False) if job.hooked else (True,):
                hooks.enter_context(
                    model.modules[name].register_forward_hook(partial(after, error=error), prepend=first)
                )
        for root in model.roots if job.is_training else ():
            hooks.enter_context(
                root.register_forward_pre_hook(lambda _, *call: over_the_wire(call, shadow), with_kwargs=True)
            )
            hooks.enter_context(root.register_forward_hook(after))
        yield


@contextlib.contextmanager
def quantizing_inputs(model: Model, shadow: Shadow | None, known: Mapping[Key, Roundings]) -> Iterator[None]:
    """A module's input gets the error that the candidate is `known` to have made there. Any other is simulated.

    The same goes for an output, where the error was made inside the module.
    """

    def quantize(roundings: Roundings | None, _: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].numel()):
            return None
        if roundings and (error := _error_made_on(args[0], roundings)) is not None:
            return args[0] + error, *args[1:]
        if shadow is None or roundings == []:
            return None
        shadow.disturb(quantized := args[0].clone(), RoundingSample.quantize_activations)
        return quantized, *args[1:]

    def add_error(roundings: Roundings, _: torch.nn.Module, args: object, output: Any) -> Any:
        error = _error_made_on(output, roundings) if torch.is_tensor(output) else None
        return None if error is None else output + error

    with contextlib.ExitStack() as hooks:
        for key in [key for key in known if not key.is_input]:
            hook = partial(add_error, known[key])
            hooks.enter_context(model.modules[key.module].register_forward_hook(hook, prepend=True))
        of_modules = {model.modules[key.module]: list(found) for key, found in known.items() if key.is_input}
        for module in dict.fromkeys(model.modules.values()):
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(partial(quantize, of_modules.get(module))))
        yield


def _error_made_on(value: torch.Tensor, roundings: Roundings) -> torch.Tensor | None:
    """Rounding `value` anew would fall the other way at near-ties, so the error is taken from the call most like it."""
    with without_dispatch_modes():
        own = value.detach().cpu().reshape(-1)
        fitting = [(before.reshape(-1), after.reshape(-1)) for before, after in roundings if before.numel() == len(own)]
        before, after = min(fitting, key=lambda pair: float((pair[0] - own).norm()), default=(None, own))
        if before is None or not (before - own).norm() <= margins.NEAR * own.norm():
            return None
        return (after - before).to(value).view(value.shape)


@contextlib.contextmanager
def under_autocast(model: Model, device: str, dtype: torch.dtype) -> Iterator[None]:
    """The code around the model may say `autocast(enabled=False)` for the reference. Inside the model, that stands."""

    def turn_on(*_: object) -> None:
        if not torch.is_autocast_enabled(device):
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, dtype)

    with torch.autocast(device, dtype), contextlib.ExitStack() as hooks:
        for root in [root for root in model.roots if not isinstance(root, torch.jit.ScriptModule)]:
            hooks.enter_context(root.register_forward_pre_hook(turn_on))
        yield
