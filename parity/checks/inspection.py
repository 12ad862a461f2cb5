"""What a stored candidate and its original are found to differ in, without running an example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parity.results.coverage import Gap

SETTINGS = ("config", "generation_config", "tokenizer", "processor", "pooling")
"""What the name of a setting begins with."""


def is_setting(subject: str) -> bool:
    return subject.partition(".")[0] in SETTINGS


@dataclass(frozen=True)
class Difference:
    """`subject` is a weight, or a setting such as `config.sliding_window`. `how` completes a sentence about it."""

    subject: str
    how: str
    fault: bool = True
    """False if it may be meant and the examples show its effect, as with a norm that was folded into a matrix."""

    @classmethod
    def of(cls, subject: str, own: object, wanted: object) -> "Difference":
        return cls(subject, f"is {own!r:.120} and not {wanted!r:.120}")


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The outcome of holding a file's settings and weights against the reference's."""

    checks: Sequence[str] = ()
    """The names of what was compared, such as "weights"."""
    found: Sequence[Difference | Gap] = ()
    notes: Sequence[str] = ()
    cost: Mapping[str, Any] = field(default_factory=dict)
    """What the file's format loses, in the fields of a result's `quantization`."""
    can_run: bool = True
    """False if no example can be run. A gap must then say why."""

    @property
    def faults(self) -> list[Difference]:
        return [one for one in self.found if isinstance(one, Difference) and one.fault]
