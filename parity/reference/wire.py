"""Put declared noise on the tensors that cross a wire codec, or that are quantized on their way into a module."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parity.common.errors import RunError, suggest
from parity.common.paths import Inputs, leaves, map_tensors
from parity.reference.rounding import RoundingSample
from parity.reference.shadow import Shadow
from parity.suite.budgets import Noise
from parity.trace.model import Model


def wired(
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    model: Model,
    shadow: Shadow,
    noise: Noise,
    traced: bool,
) -> Any:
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

    def cross_all(output: Any) -> Any:
        return map_tensors(output, leaves(output, ""), cross)

    with contextlib.ExitStack() as hooks:
        for name in noise.wire_after:
            if name not in model.modules:
                raise RunError(f"Noise(wire_after=...) names the module {name!r}. {suggest(name, model.modules)}")
            # The candidate's value at this boundary may be from before the wire or from after it.
            for first in (True, False) if traced else (True,):
                hooks.enter_context(
                    model.modules[name].register_forward_hook(lambda _, __, output: cross_all(output), prepend=first)
                )
        inputs = Inputs(args, kwargs).map(cross)
        return cross_all(call(inputs.args, inputs.kwargs))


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
