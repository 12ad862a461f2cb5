"""Lets a solution that was written for CUDA run on a CPU, with its Triton kernels in Triton's interpreter.

The solution's own code is told that its tensors are on CUDA. It would otherwise refuse them, or take a fallback in
plain torch, and then pass without its kernel having run.
"""

import ast
import contextlib
import functools
import importlib
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

CUDA_STAND_IN = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: "cpu",
    get_device_capability=lambda *_: (9, 0),
    get_device_properties=lambda *_: SimpleNamespace(major=9, minor=0, multi_processor_count=4),
    **dict.fromkeys(["synchronize", "set_device", "empty_cache"], lambda *_, **__: None),
    **dict.fromkeys(["device", "device_of"], contextlib.nullcontext),
)
STAND_IN_NAME = "__parity_cuda__"
_SAME_NAMES = """abs acos asin atan atan2 ceil cos cosh erf erfc erfinv exp exp2 expm1 floor fmod lgamma log log10 log1p
log2 pow rsqrt sin sinh sqrt tan tanh trunc"""
_OTHER_NAMES = {"rint": "round", "fast_expf": "exp", "fast_logf": "log", "fast_tanhf": "tanh", "fast_dividef": "div"}
_LIBDEVICE = {name: name for name in _SAME_NAMES.split()} | _OTHER_NAMES


def _texts(tree: ast.Module) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def imported(tree: ast.Module) -> list[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module]
    return [name.partition(".")[0] for name in names]


def imports_triton(tree: ast.Module) -> bool:
    return "triton" in imported(tree)


def has_cuda_source(tree: ast.Module) -> bool:
    return any(("__global__" in text and "{" in text) or text.endswith(".cu") for text in _texts(tree))


class OnTheCpu(ast.NodeTransformer):
    has_changed = False

    def _instead(self, node: ast.AST, other: ast.expr) -> ast.expr:
        self.has_changed = True
        return ast.copy_location(other, node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return self._instead(node, ast.Constant("cpu")) if node.value in ("cuda", "cuda:0") else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        for side in (node.left, *node.comparators):
            if isinstance(side, ast.Constant) and side.value == "cpu":
                side.value, self.has_changed = "no device", True
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in ("is_cuda", "is_cpu"):
            return self._instead(node, ast.Constant(node.attr == "is_cuda"))
        if ast.unparse(node.value) == "torch.cuda" and hasattr(CUDA_STAND_IN, node.attr):
            return self._instead(node, ast.Attribute(ast.Name(STAND_IN_NAME, ast.Load()), node.attr, ast.Load()))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            return self._instead(node, self.visit(node.func.value))
        return self.generic_visit(node)


def choose_configurations(module: ModuleType, choice: int) -> None:
    """Autotuning takes a GPU. Any configuration could win there, so the examples go through them by their `choice`."""
    for kernel in vars(module).values():
        while type(kernel).__name__ in ("Autotuner", "Heuristics"):
            if hasattr(kernel, "configs"):
                every = vars(kernel).setdefault("all_configs", kernel.configs)
                kernel.configs = [every[choice % len(every)]]
            kernel = kernel.fn


def provide_libdevice() -> None:
    """The interpreter lacks CUDA's library of mathematical functions, so torch's stand in for the common ones."""
    from triton.language import tensor
    from triton.runtime.interpreter import TensorHandle

    def compute(name: str, *args: Any) -> Any:
        like = max((arg for arg in args if isinstance(arg, tensor)), key=lambda arg: arg.handle.data.size)
        values = [
            torch.tensor(arg.handle.data if isinstance(arg, tensor) else getattr(arg, "value", arg)) for arg in args
        ]
        result = getattr(torch, name)(*values).numpy().astype(like.handle.data.dtype)
        return tensor(TensorHandle(result, like.handle.dtype), like.type)

    for package in ("triton.language.extra", "triton.language.extra.cuda"):
        functions = {name: functools.partial(compute, ours) for name, ours in _LIBDEVICE.items()}
        vars(importlib.import_module(f"{package}.libdevice")).update(functions)
