"""The ways to hand PopXL code to the backend. Each names that code by its file, which only the worker imports."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from parity.adapter import FileFunction, InvalidArgument


class Candidate:
    def __init__(self, function: str, export: Callable[..., Any] | None, caller: str) -> None:
        if not (export is None or callable(export)):
            raise InvalidArgument(f"export={export!r} must be a function from the variables to a state dict.")
        self.function, self.export = _locate(function, caller), export
        self.__name__ = function

    def __call__(self, *inputs: object) -> Self:
        """A candidate is its own factory."""
        if inputs:
            raise InvalidArgument(f"{self.__name__} is PopXL code, which only the backend parity_ipu.IPU can run.")
        return self


class Graph(Candidate):
    """The part of a layer that one shard computes, as "file.py:function". The backend builds the Ir around it.

    `all_reduce` names the tensors to sum over the shards, as in `["output", "grad(input)"]`. `then` is a second
    function, which continues from the summed output. `export` converts the variables back for `round_trip`.
    """

    def __init__(
        self,
        function: str,
        *,
        all_reduce: Sequence[str] = (),
        then: str | None = None,
        export: Callable[..., Any] | None = None,
    ) -> None:
        caller = sys._getframe(1).f_code.co_filename
        super().__init__(function, export, caller)
        if not (isinstance(all_reduce, list | tuple) and all(isinstance(name, str) for name in all_reduce)):
            raise InvalidArgument(f"all_reduce={all_reduce!r} must be a list of names: ['output', 'grad(input)'].")
        self.all_reduce, self.then = tuple(all_reduce), None if then is None else _locate(then, caller)


class Program(Candidate):
    """A function, as "file.py:function", that builds a whole Ir and returns it with its streams and variables."""

    def __init__(self, function: str, *, export: Callable[..., Any] | None = None) -> None:
        super().__init__(function, export, sys._getframe(1).f_code.co_filename)


class Layer(Candidate):
    """A `popxl_addons.Module`, as "file.py:Class", with its own conversions of the weights.

    `config` names a function that makes the class's first argument. `hf_mapping` and `to_hf` name its static methods,
    or functions as "file.py:function". With `flatten`, the layer gets its inputs as (batch * seq, ...).
    """

    def __init__(
        self,
        layer: str,
        *,
        config: str | None = None,
        hf_mapping: str = "hf_mapping",
        to_hf: str | None = "to_hf",
        flatten: bool = True,
    ) -> None:
        caller = sys._getframe(1).f_code.co_filename
        super().__init__(layer, None, caller)
        if not isinstance(flatten, bool):
            raise InvalidArgument(f"flatten={flatten!r} must be True or False.")

        def conversion(name: object) -> str | FileFunction:
            return name if isinstance(name, str) and name.isidentifier() else _locate(name, caller)

        self.options = {
            "config": None if config is None else _locate(config, caller),
            "hf_mapping": conversion(hf_mapping),
            "to_hf": None if to_hf is None else conversion(to_hf),
            "flatten": flatten,
        }
        self.root = next(folder for folder in self.function.file.parents if not (folder / "__init__.py").exists())
        """The folder above the layer's package, from which an application's modules import each other."""


def _locate(function: object, caller: str) -> FileFunction:
    """A relative path starts beside the file that gives it, or for a notebook's cell in the working directory."""
    if not isinstance(function, str):
        raise InvalidArgument(
            f"{function!r} must be a string such as 'graphs.py:attention'. PopXL code runs in another interpreter, so "
            "it goes into a file of its own that does not import torch."
        )
    file, colon, name = function.rpartition(":")
    beside = Path(caller).parent / file
    is_beside = colon and (beside.is_file() or (Path(caller).is_file() and not Path(file).is_file()))
    return FileFunction(f"{beside}:{name}" if is_beside else function)
