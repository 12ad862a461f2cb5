"""Lets a solution that was written for CUDA run on a CPU, with its Triton kernels in Triton's interpreter.

The solution's own code is told that its tensors are on CUDA. It would otherwise refuse them, or take a fallback in
plain torch, and then pass without its kernel having run.
"""

import ast
import contextlib
from types import ModuleType, SimpleNamespace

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


def _texts(tree: ast.Module) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def imports_triton(tree: ast.Module) -> bool:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return any(ast.unparse(node).split()[1].partition(".")[0] == "triton" for node in imports)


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
