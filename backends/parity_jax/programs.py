"""A function or an NNX module as a pure function of its parameters and its inputs."""

import contextlib
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp

from parity.adapter import Boundary, Job, Key, RunError, asks_for, build_candidate
from parity_jax.arrays import as_array, cast
from parity_jax.weights import Weights

Visit = Callable[[Key, Any], Any]
"""Sees a value at the boundary of a module, under its key, and returns the value to go on with."""
_MARK, _RUNS = "_parity_name", itertools.count()


class Program:
    """A plain function. If it has a parameter named `params`, that gets the reference's weights by name."""

    keeps_own_weights = False

    def __init__(self, target: Any, job: Job) -> None:
        self.target, self._call = target, job.case.caller("candidate")
        self.weights: Weights | None = None
        self.params: dict[str, Any] = {}
        self._load(job)

    def _load(self, job: Job) -> None:
        if asks_for(self.target, "params"):
            self.weights = Weights(job, None)
            self.params = {name: as_array(value) for name, value in self.weights.values.items()}

    def apply(self, params: dict[str, Any], args: Any, kwargs: dict[str, Any], visit: Visit | None) -> Any:
        if self.weights is None:
            return self._called(self.target, args, kwargs)
        own = inspect.signature(self.target).parameters.values()
        filled = [p.name for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(args) + 1]
        # A case's own call gets the weights by keyword, and puts them where it likes.
        if self._call or "params" not in filled:
            return self._called(self.target, args, kwargs | {"params": params})
        place = filled.index("params")
        return self.target(*args[:place], params, *args[place:], **kwargs)

    def _called(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._call(target, *args, **kwargs) if self._call else target(*args, **kwargs)


class ModuleProgram(Program):
    """An NNX module. All work is done on copies, so the user's own is left as it was."""

    def _load(self, job: Job) -> None:
        from flax import nnx

        module = nnx.clone(self.target)
        module.train() if job.case.train else module.eval()
        variables = _variables(module)
        self.weights = weights = Weights(job, variables)
        own_params = [name for name, variable in variables.items() if isinstance(variable, nnx.Param)]
        # As with torch modules, one that was given or made from the reference keeps its weights.
        is_ready = job.is_given or asks_for(job.case.candidate, "reference")
        self.keeps_own_weights = is_ready and job.case.weights is None
        if not self.keeps_own_weights:
            _require_fit(weights, variables, own_params)
            for name in weights.values.keys() & variables.keys():
                variables[name].set_value(as_array(weights.values[name], like=variables[name].get_value()))
        for name in own_params:
            variables[name].set_value(cast(variables[name].get_value(), job.dtype))
        self.target, self.params = module, {name: variables[name].get_value() for name in own_params}

    def apply(self, params: dict[str, Any], args: Any, kwargs: dict[str, Any], visit: Visit | None) -> Any:
        from flax import nnx

        module = nnx.merge(*nnx.split(self.target), copy=True)
        variables = _variables(module)
        for name, value in params.items():
            variables[name].set_value(value)
        with _watching(module, visit) if visit else contextlib.nullcontext():
            return self._called(module, args, kwargs)


def program_of(job: Job) -> Program:
    target = build_candidate(job)
    if not callable(target) or any(kind.__module__.startswith("torch.") for kind in type(target).__mro__):
        raise RunError(f"The candidate is a {type(target).__name__}. It must be a JAX function or a Flax NNX module.")
    is_module = "flax.nnx" in sys.modules and isinstance(target, sys.modules["flax.nnx"].Module)
    return (ModuleProgram if is_module else Program)(target, job)


def _named(module: Any, kind: type) -> dict[str, Any]:
    from flax import nnx

    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(module) if isinstance(node, kind)}


def _variables(module: Any) -> dict[str, Any]:
    from flax import nnx

    return {name: v for name, v in _named(module, nnx.Variable).items() if isinstance(v.get_value(), jax.Array)}


def _require_fit(weights: Weights, variables: dict[str, Any], params: list[str]) -> None:
    problems = [f"it lacks {name}" for name in sorted(weights.trained - variables.keys())]
    problems += [f"nothing was loaded into {name}" for name in params if name not in weights.values]
    problems += [
        f"{name} has the shape {variables[name].shape}, but the weight for it has {tuple(value.shape)}"
        for name, value in weights.values.items()
        if name in variables and variables[name].shape != tuple(value.shape)
    ]
    if problems:
        raise RunError(
            f"The candidate's weights do not match the reference's: {', and '.join(problems[:4])}. Map them with "
            "weights=. A Flax kernel is the transpose of a torch weight."
        )


def _is_activation(value: Any) -> bool:
    return isinstance(value, jax.Array) and bool(jnp.issubdtype(value.dtype, jnp.floating))


@contextlib.contextmanager
def _watching(root: Any, visit: Visit) -> Iterator[None]:
    """NNX has no hooks, so the `__call__` of each class is wrapped. It acts only on the parts of this module."""
    from flax import nnx

    modules = {name: module for name, module in _named(root, nnx.Module).items() if name and callable(module)}
    calls, active, run = Counter[str](), set[str](), next(_RUNS)
    # NNX's own transformations work on copies, which keep this mark. Its number keeps them from reusing an old trace.
    for name, module in modules.items():
        setattr(module, _MARK, f"{run} {name}")

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(module: Any, *args: Any, **kwargs: Any) -> Any:
            # A subclass may call the method of its base class, which is wrapped too.
            marked_in, _, name = vars(module).get(_MARK, "").partition(" ")
            if marked_in != str(run) or name in active:
                return call(module, *args, **kwargs)
            number = calls[name]
            calls[name] += 1

            def see(tensor: str, value: Any) -> Any:
                return visit(Boundary(name, number, tensor), value) if _is_activation(value) else value

            active.add(name)
            output = call(module, *[see("input", arg) for arg in args[:1]], *args[1:], **kwargs)
            active.remove(name)
            if type(output) is tuple:
                return tuple(see(f"output[{index}]", item) for index, item in enumerate(output))
            return see("output", output)

        return __call__

    with contextlib.ExitStack() as stack:
        for kind in {type(module) for module in modules.values()}:
            stack.enter_context(patch.object(kind, "__call__", watched(kind.__call__)))
        yield
