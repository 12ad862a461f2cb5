"""Backends by their entry points. Options reach them by the names of their constructors' parameters."""

import inspect
from typing import Any

from parity.checks.backend import Backend
from parity.checks.local import Local
from parity.checks.registry import backend_class
from parity.common.errors import InvalidArgument
from parity.recipes.interpreter import OtherInterpreter
from parity.recipes.options import Placement

_OPTIONS = ("world_size", "device", "python", "llama_cpp")


def backends_of(placement: Placement, **wishes: Any) -> list[Backend]:
    """Pass each option to the backends that take it, and refuse one that none takes. `wishes` are never refused."""
    kinds = [backend_class(name) for name in placement.backend]
    kinds = [OtherInterpreter if kind is Local and placement.python else kind for kind in kinds]
    accepted = {kind: inspect.signature(kind).parameters for kind in kinds}
    given = {name: getattr(placement, name) for name in _OPTIONS if getattr(placement, name)}
    for name, value in given.items():
        # Backends with and without ranks may be mixed, but ignoring a device or an interpreter would mislead.
        lacking = [kind.name for kind in kinds if name not in accepted[kind]]
        if lacking and (name != "world_size" or (len(lacking) == len(kinds) and value != (1,))):
            raise InvalidArgument(
                f"The backend {lacking[0]} cannot honour --{name.replace('_', '-')}. Leave it out, or choose a backend "
                "that takes it: `parity backends` lists each one's options."
            )
    backends = []
    for kind in kinds:
        options = {name: value for name, value in (wishes | given).items() if name in accepted[kind]}
        for size in options.pop("world_size", [None]):
            try:
                backends.append(kind(**options, **({} if size is None else {"world_size": size})))
            except TypeError as error:
                raise InvalidArgument(f"The backend {kind.name} can be set up only in Python: {error}.") from None
    return backends


def options_of(kind: type[Backend]) -> list[str]:
    accepted = {*inspect.signature(kind).parameters, *(["python"] if kind is Local else [])}
    return [name for name in _OPTIONS if name in accepted]
