"""Runs a problem's or a solution's file as a module, with other values for the sizes at its top level."""

import ast
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.common.errors import InvalidArgument
from parity.kernels import emulation

Sizes = Mapping[str, int]
"""By name. The elements of a tuple are `shape[0]`, `shape[1]` and so on."""


def parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), str(file))
    except OSError as error:
        raise InvalidArgument(f"{file} cannot be read: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise InvalidArgument(
            f"{file} is not Python ({error}). Save only the code, in UTF-8 and without Markdown's fences."
        ) from None


def with_helpers(file: Path, seen: tuple[Path, ...] = ()) -> list[Path]:
    """The files beside it that it imports, each after those that it needs, and then itself."""
    beside = [file.with_name(f"{name}.py") for name in emulation.imported(parse(file))]
    helpers = [one for one in beside if one.is_file() and one not in (*seen, file)]
    return [*dict.fromkeys(one for helper in helpers for one in with_helpers(helper, (*seen, file))), file]


def _literals(tree: ast.Module) -> Iterator[tuple[list[str], int, ast.AST]]:
    """Each whole number that is assigned at the top level, with its names and the node that it is written in."""

    def within(targets: list[Any], value: ast.expr) -> Iterator[tuple[list[str], int, ast.AST]]:
        nodes = list(ast.walk(value))
        if isinstance(value, ast.Tuple | ast.List):
            for n, element in enumerate(value.elts):
                own = [t.elts[n : n + 1] if isinstance(t, ast.Tuple) else [f"{_name(t)}[{n}]"] for t in targets]
                yield from within([target for some in own for target in some], element)
        elif all(isinstance(node, ast.Constant | ast.BinOp | ast.operator) for node in nodes):
            number = eval(compile(ast.Expression(value), "", "eval"))
            yield from [([*map(_name, targets)], number, value)] if type(number) is int else []

    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            yield from within(statement.targets, statement.value)
        elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
            yield from within([statement.target], statement.value)


def _name(target: ast.expr | str) -> str:
    return target if isinstance(target, str) else ast.unparse(target)


def sizes_in(tree: ast.Module) -> dict[str, int]:
    return {name: number for names, number, _ in _literals(tree) for name in names}


def run(file: Path, sizes: Sizes, emulated: bool) -> ModuleType:
    """The code keeps its file and its line numbers, by which Triton reads a kernel's source."""
    tree = emulation.OnTheCpu().visit(parse(file)) if emulated else parse(file)
    changed = {id(node): sizes[name] for own, _, node in _literals(tree) for name in own if name in sizes}

    class Resize(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return (
                ast.copy_location(ast.Constant(changed[id(node)]), node) if id(node) in changed else super().visit(node)
            )

    module = ModuleType(f"parity_kernel_{abs(hash(file))}")
    vars(module).update({emulation.STAND_IN_NAME: emulation.CUDA_STAND_IN}, __file__=str(file))
    sys.modules[module.__name__] = module
    exec(compile(ast.fix_missing_locations(Resize().visit(tree)), str(file), "exec", dont_inherit=True), vars(module))
    return module
