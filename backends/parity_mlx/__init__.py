"""Runs a function or a module of MLX, forward and backward. docs/mlx.md shows how."""

import copy
import importlib.util
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import parity
from parity.adapter import (
    Backend,
    Boundary,
    Job,
    Key,
    Observation,
    RunError,
    as_tensor,
    asks_for,
    build_candidate,
    deadline,
    leaves,
    listing,
    reference_weights,
    renamed,
    to_candidate,
    wants_gradient,
)

__all__ = ["MLX"]

_ABSENT = importlib.util.find_spec("mlx") is None
mx: Any = None if _ABSENT else importlib.import_module("mlx.core")
nn: Any = None if _ABSENT else importlib.import_module("mlx.nn")
_FORMATS = {"mxfp4": "fp4", "nvfp4": "fp4", "mxfp8": "float8_e4m3fn"}


@dataclass
class Port:
    """A private copy of the candidate. Its modules and weights go by the names that torch would give them."""

    target: Any
    modules: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """The module that holds each weight, and its key there."""

    @property
    def quantized(self) -> dict[str, Any]:
        return {name: module for name, (module, key) in self.weights.items() if key == "weight" and "scales" in module}


class MLX(Backend):
    """Runs on MLX's default device. A quantized layer is judged on its dequantized weights."""

    name = "mlx"
    checks = ("forward", "backward", "batch")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    varies = ("values", "masks", "weights")
    runs_modules = False

    def unavailable(self) -> str | None:
        return "mlx is not installed. Install it: pip install 'pytest-parity[mlx]'" if _ABSENT else None

    def details(self) -> dict[str, Any]:
        return {"device": "cpu" if _ABSENT else mx.default_device().type.name}

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        quantized = _port_of(job).quantized.values()
        return _format_of(min(quantized, key=lambda module: module.bits)) if quantized else parity.Noise()

    def load_candidate(self, job: Job) -> Port:
        port = _port_of(job)
        # As with torch modules, one that was given or made from the reference keeps its weights.
        if port.modules and not (
            job.case.weights is None and (job.is_given or asks_for(job.case.candidate, "reference"))
        ):
            _load(port, to_candidate(reference_weights(job), job.case.weights))
        if port.modules and job.dtype:
            port.target.set_dtype(getattr(mx, str(job.dtype).removeprefix("torch.")))
        return port

    def run(self, candidate: Port, job: Job) -> list[Observation]:
        with deadline(job.timeout, "The candidate"):
            observation = _observe(candidate, job)
        originals, mapping = reference_weights(job), job.case.weights or {}
        if callable(mapping):
            return [observation]
        for name, weight in originals.items():
            # A tied head has no weight of its own here.
            names = [renamed(other, mapping) for other in (name, *originals) if originals[other] is weight]
            if module := next(filter(None, map(candidate.quantized.get, names)), None):
                stored = module.weight, module.scales, module.get("biases")
                values = mx.dequantize(*stored, module.group_size, module.bits, module.mode)
                observation.dequantized[name], observation.formats[name] = as_tensor(values), _format_of(module)
        return [observation]


def _format_of(module: Any) -> parity.Noise:
    """The scales of the floating formats are so coarse that neighbouring groups often share one."""
    if module.mode in _FORMATS:
        return parity.Noise(weights=_FORMATS[module.mode])
    return parity.Noise(weights=f"int{module.bits}", group_size=module.group_size)


def _port_of(job: Job) -> Port:
    if not callable(target := build_candidate(job)) or isinstance(target, torch.nn.Module):
        raise RunError(f"The candidate is a {type(target).__name__}. It must be a function or a module of MLX.")
    if not isinstance(target, nn.Module):
        used = inspect.getclosurevars(target)[:2] if inspect.isfunction(target) else ()
        if names := [name for scope in used for name, value in scope.items() if isinstance(value, nn.Module)]:
            raise RunError(
                f"The candidate is a function around the module {names[0]}, whose weights and layers cannot be seen "
                "through it. Give the module itself, and the function as call={'candidate': lambda module, x: ...}."
            )
        return Port(target)
    port = Port(copy.deepcopy(target).train(job.case.train))
    modules = dict(port.target.named_modules())
    # Only MLX's Sequential puts "layers" before its indices.
    lists = [f"{name}.layers".lstrip(".") for name, module in modules.items() if isinstance(module, nn.Sequential)]
    for own, module in sorted(modules.items()):
        parts = own.split(".")
        name = ".".join(part for n, part in enumerate(parts) if ".".join(parts[: n + 1]) not in lists)
        port.modules[name] = module
        keys = [key for key, value in module.items() if isinstance(value, mx.array) and not key.startswith("_")]
        packing = ("scales", "biases") if "scales" in module else ()
        port.weights |= {f"{name}.{key}".lstrip("."): (module, key) for key in keys if key not in packing}
    return port


def _is_kernel(module: Any, key: str) -> bool:
    """torch keeps a convolution's kernel as (out, in, *window), and MLX as (out, *window, in)."""
    return key == "weight" and isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)


def _load(port: Port, weights: Mapping[str, torch.Tensor]) -> None:
    if lacking := [name for name in port.weights if name not in weights]:
        raise RunError(f"The reference has no weight for the candidate's {listing(lacking)}. Map it with weights=.")
    for name, (module, key) in port.weights.items():
        value = mx.array(
            (weights[name].movedim(1, -1) if _is_kernel(module, key) else weights[name]).contiguous().cpu()
        )
        parts = mx.quantize(value, module.group_size, module.bits, module.mode) if name in port.quantized else [value]
        if parts[0].shape != module[key].shape:
            shapes = f"has the shape {module[key].shape}, and the reference's gives {parts[0].shape}"
            raise RunError(f"The candidate's {name} {shapes}. Convert it with weights=.")
        module.update(dict(zip((key, "scales", "biases"), parts, strict=False)))


def _is_floating(value: object) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def _watch(name: str, module: Any, calls: Counter[str], visit: Callable[[Key, Any], Any]) -> None:
    """MLX has no hooks, so the module gets a class of its own."""
    kind = type(module)

    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        number = calls[name]
        calls[name] += 1
        first = [visit(Boundary(name, number, "input"), arg) for arg in args[:1]]
        output = kind.__call__(self, *first, *args[1:], **kwargs)
        if type(output) is tuple:
            return tuple(visit(Boundary(name, number, f"output[{n}]"), part) for n, part in enumerate(output))
        return visit(Boundary(name, number, "output"), output)

    object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {"__call__": watched}))


def _observe(port: Port, job: Job) -> Observation:
    tensors, calls, call = job.inputs.tensors(), Counter[str](), job.case.caller("candidate")
    inputs = {path: mx.array(tensor.detach().cpu().contiguous()) for path, tensor in tensors.items()}
    seen: dict[Key, Any] = {}
    # All that gets a gradient. That of a zero which is added at a boundary is the gradient that passes the boundary.
    sources = {Key("input_grad", path): inputs[path] for path in inputs if wants_gradient(job, path, tensors[path])}
    sources |= {Key("grad", name): m[key] for name, (m, key) in port.weights.items() if _is_floating(m[key])}

    def visit(key: Key, value: Any) -> Any:
        if not _is_floating(value):
            return value
        seen[key] = value
        return value + sources.get(key.to("boundary_grad"), 0)

    def forward() -> Any:
        calls.clear()
        for name, (module, key) in port.weights.items():
            module[key] = sources.get(Key("grad", name), module[key])
        given = job.inputs.map(lambda path, _: sources.get(Key("input_grad", path), inputs[path]))
        return call(port.target, *given.args, **given.kwargs) if call else port.target(*given.args, **given.kwargs)

    for name, module in port.modules.items() if job.hooked else ():
        if name and callable(module):
            _watch(name, module, calls, visit)
    outputs = dict(leaves(forward(), "output"))
    # A language model of MLX returns bare logits, where transformers names them.
    has_own_names = [*outputs] == ["output"] and "output" not in job.dtypes
    observation = Observation.of(outputs, own_names=True)
    observation.has_own_names = has_own_names
    observation.trace |= {key: as_tensor(value) for key, value in seen.items()}
    incoming = {path: grad for path, grad in job.output_grads.items() if path in outputs}
    if has_own_names and job.output_grads:
        fitting = [grad for grad in job.output_grads.values() if grad.shape == outputs["output"].shape]
        incoming = observation.output_grads = {"output": fitting[0]} if fitting else {}
    if not incoming or any(grad.shape != outputs[path].shape for path, grad in incoming.items()):
        return observation
    sources |= {key.to("boundary_grad"): mx.zeros_like(value) for key, value in reversed(seen.items())}

    def differentiated(*values: Any) -> list[Any]:
        sources.update(zip(sources, values, strict=True))
        roots = dict(leaves(forward(), "output"))
        return [roots[path] for path in incoming]

    cotangents = [mx.array(grad.contiguous()).astype(outputs[path].dtype) for path, grad in incoming.items()]
    grads = mx.vjp(differentiated, list(sources.values()), cotangents)[1] if sources else []
    for key, grad in zip(sources, map(as_tensor, grads), strict=True):
        observation.trace[key] = (
            grad.movedim(-1, 1) if key.role == "grad" and _is_kernel(*port.weights[key.path]) else grad
        )
    observation.parameters = list(observation.weight_grads)
    return observation
