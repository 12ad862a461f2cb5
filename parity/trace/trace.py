"""The one record of tensors, whichever side they come from."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from parity.common.keys import Key, Role


class Trace(dict[Key, Any]):
    """Values by their keys, in the order in which they arose.

    One rank's trace holds tensors and shards, that of all ranks a list of replicas for each key, and the reference's
    what is expected. An output may also be a plain value, and a gradient None.
    """

    def add(self, role: Role, values: Mapping[str, Any], **place: Any) -> None:
        """Add `values` by their paths. `place` holds further fields of their keys."""
        self.update({Key(role, path, **place): value for path, value in values.items()})

    def having(self, *roles: Role, step: int | None = None) -> "Trace":
        return Trace({key: value for key, value in self.items() if key.role in roles and step in (None, key.step)})

    def without(self, *roles: Role) -> "Trace":
        return Trace({key: value for key, value in self.items() if key.role not in roles})

    def named(self, role: Role, step: int = 0) -> dict[str, Any]:
        """The values of one role by their paths."""
        return {key.path: value for key, value in self.having(role, step=step).items()}


class RoleView(MutableMapping[str, Any]):
    """The values of one role by their paths. Changes go to the trace."""

    def __init__(self, trace: Trace, role: Role) -> None:
        self._trace, self._role = trace, role

    def __getitem__(self, path: str) -> Any:
        return self._trace[Key(self._role, path)]

    def __setitem__(self, path: str, value: Any) -> None:
        self._trace[Key(self._role, path)] = value

    def __delitem__(self, path: str) -> None:
        del self._trace[Key(self._role, path)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._trace.named(self._role))

    def __len__(self) -> int:
        return len(self._trace.named(self._role))
