"""Watches a worker's Triton kernels, since a solution that falls back on torch shows nothing about them."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from parity.kernels import emulation
from parity.results.coverage import Gap

_defined: list[str] = []
_outcomes: list[Exception | None] = []


def watch(emulated: bool) -> None:
    from triton.runtime.jit import KernelInterface

    def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            try:
                result = original(kernel, grid)(*args, **kwargs)
            except Exception as error:
                _outcomes.append(error)
                raise
            _outcomes.append(None)
            return result

        return launch

    original, KernelInterface.__getitem__ = KernelInterface.__getitem__, launcher
    if emulated:
        emulation.provide_libdevice()


def expect(modules: Iterable[ModuleType]) -> None:
    for module in modules:
        kinds = {name: [base.__name__ for base in type(value).__mro__] for name, value in vars(module).items()}
        _defined.extend(name for name, bases in kinds.items() if "KernelInterface" in bases)


def gaps() -> list[Gap]:
    if error := next(filter(None, _outcomes), None):
        why = f"a launch raised {error!r}, and the solution went on without it"
        return [Gap.undecided("its Triton kernel", why, "Repair the kernel, and let its errors through.")]
    why, remedy = "the solution never launched one", "Launch it in forward, or delete it."
    return [Gap.undecided("its Triton kernel", why, remedy)] if _defined and not _outcomes else []
