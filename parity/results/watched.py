"""A result that knows whether its test has looked at it, so that a failure which nobody saw cannot stay green."""

import sys
from dataclasses import dataclass, field
from typing import Any

from parity.results.result import Result


@dataclass
class Looks:
    """How a test has used a result."""

    has_read: bool = False
    texts: list[str] = field(default_factory=list)
    """The messages that were made of it, once for each time."""

    def count(self, printed: str) -> bool:
        """Whether they count as looking. Printing does not, since pytest hides what a passing test has `printed`."""
        return self.has_read or any(self.texts.count(text) > printed.count(text) for text in self.texts)


def watched(result: Result, looks: Looks) -> Result:
    """A copy of `result` that tells `looks` of its use."""

    class Watched(type(result)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            looks.has_read |= name in Result.__dataclass_fields__
            return super().__getattribute__(name)

        def __str__(self) -> str:
            # pytest hides the log of a passing test too, and formats each record more than once.
            if sys._getframe(1).f_globals.get("__name__") != "logging":
                looks.texts.append(str(result))
            return str(result)

        def describe(self) -> str:
            looks.texts.append(result.describe())
            return looks.texts[-1]

        def __repr__(self) -> str:
            return repr(result)

        def __reduce_ex__(self, protocol: Any) -> Any:
            looks.has_read = True
            return Result.from_dict, (result.to_dict(),)

    copy: Result = Watched(**vars(result))
    return copy
