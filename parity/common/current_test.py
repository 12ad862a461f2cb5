"""What the pytest plugin lets the rest of parity know of the running test. Outside pytest there is none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(eq=False)
class Call:
    """One call of `check`. `returned` is the copy of its `result` that the test got, and `looks` how that was used."""

    result: Any
    returned: Any
    looks: Any
    bundle: tuple[str, dict[str, bytes]] | None
    """The name and the files of its replay bundle."""
    fixture: object = None
    """The fixture that made it, for as long as that lasts, if later tests share it."""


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
    calls: list[Call] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def id_of_a_call(self, name: str | None) -> str:
        """The first call without a name has the test's own id, and later ones are numbered."""
        self.names.append(name or "")
        count = self.names.count(name or "")
        label = " ".join(filter(None, [name, (f"#{count}" if count > 1 else "")]))
        return f"{self.id}::{label.replace('::', ':')}" if label else self.id


@dataclass
class Pytest:
    test: RunningTest | None = None
    suites: list[tuple[object, str, int]] | None = None
    """While a test file is imported, each suite that is declared, with the file and the line that led to it."""


PYTEST = Pytest()
