"""Declared noise that is put on at the boundaries of modules: a wire codec, quantized inputs, and autocast."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from parity.common.errors import RunError, suggest
from parity.common.paths import leaves, map_tensors
from parity.reference.rounding import RoundingSample
from parity.reference.shadow import Shadow
from parity.suite.budgets import Noise
from parity.trace.job import Job
from parity.trace.model import Model

T = TypeVar("T")


def over_the_wire(value: T, shadow: Shadow) -> T:
    """Each floating tensor in `value` as the other end receives it. Its gradient comes back the same way."""

    def sent(tensor: torch.Tensor) -> torch.Tensor:
        received = tensor.clone()
        shadow.disturb(received, RoundingSample.transmit)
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

    def after(_: torch.nn.Module, args: object, output: object) -> object:
        return over_the_wire(output, shadow)

    with contextlib.ExitStack() as hooks:
        for name in noise.wire_after:
            if name not in model.modules:
                raise RunError(f"Noise(wire_after=...) names the module {name!r}. {suggest(name, model.modules)}")
            # The candidate's value at this boundary may be from before the wire or from after it.
            for first in (True, False) if job.hooked else (True,):
                hooks.enter_context(model.modules[name].register_forward_hook(after, prepend=first))
        for root in model.roots if job.is_training else ():
            hooks.enter_context(
                root.register_forward_pre_hook(lambda _, *call: over_the_wire(call, shadow), with_kwargs=True)
            )
            hooks.enter_context(root.register_forward_hook(after))
        yield


@contextlib.contextmanager
def quantizing_inputs(model: Model, shadow: Shadow) -> Iterator[None]:
    def quantize(_: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].numel()):
            return None
        shadow.disturb(quantized := args[0].clone(), RoundingSample.quantize_activations)
        return quantized, *args[1:]

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(model.modules.values()):
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(quantize))
        yield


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
