"""The words for numbers, names and parts of a result, which messages and reports share."""

import shlex
from collections.abc import Mapping, Sequence
from decimal import Decimal

from parity.results.parts import Comparison, Failure


def percent(share: float | None) -> str:
    """Every share has this one unit, so that an error can be held against its allowance at a glance."""
    if share is None:
        return "n/a"
    if 1e-9 < share < 1e-4:
        return f"{Decimal(f'{share * 100:.2g}'):f}%"
    return f"{share * 100:,.0f}%" if 1 <= share < 1e4 else f"{share * 100:.3g}%"


def example_text(example: Mapping[str, int]) -> str:
    return ",".join(f"{name}={value}" for name, value in example.items())


def ranks_text(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def listing(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def title(comparison: Comparison) -> str:
    return comparison.tensor + (f" on {ranks_text(comparison.ranks)}" if comparison.ranks else "")


def command_without_bundle(failure: Failure) -> str | None:
    """The command for a reader on another machine, who can draw the example again from its sizes and seed."""
    option = f"--parity-replay={shlex.quote(failure.replay or '')}"
    return failure.command and failure.command.replace(option, f"--parity-replay={example_text(failure.example)}")
