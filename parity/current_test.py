"""What the pytest plugin lets the rest of parity know of the running test. Outside pytest there is none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class RunningTest:
    """An ordinary test function, with pytest's options for the calls of `check` that it makes."""

    id: str
    command: str
    seed: int
    timeout: float
    max_floor: float | None
    examples: int | None
    replay: dict[str, int] | Path | None
    keeps_bundles: bool
    is_verbose: bool
    on_step: Callable[[str, str, float | None], None]
    calls: list[tuple[Any, tuple[str, dict[str, bytes]] | None]] = field(default_factory=list)
    """The result of each call, with the name and the files of its replay bundle."""
    names: list[str] = field(default_factory=list)

    def id_of_a_call(self, name: str | None) -> str:
        """The first call without a name has the test's own id, and later ones are numbered."""
        self.names.append(name or "")
        count = self.names.count(name or "")
        label = " ".join(filter(None, [name, f"#{count}" * (count > 1)]))
        return f"{self.id}::{label.replace('::', ':')}" if label else self.id


@dataclass
class Pytest:
    test: RunningTest | None = None


PYTEST = Pytest()
