"""Runs one item: example by example, or stage by stage if its reference turns out to be lazy."""

import time
from collections.abc import Callable
from dataclasses import replace

from parity.checks.backend import Backend
from parity.checks.first_run import LazyReference
from parity.common.errors import RunError
from parity.examples.example import Space
from parity.results.parts import Failure
from parity.results.result import Result
from parity.search.failure import apply_known_fault
from parity.search.inspection import add_inspection, inspect, without_spent_patterns
from parity.search.item import Item, Settings
from parity.search.search import Attempt, Search
from parity.search.streaming.stream import Stream
from parity.trace.scope import item_scope


@item_scope()
def run_item(item: Item, settings: Settings, space: Space, explore: Callable[[Attempt], object]) -> Result:
    """`explore` calls its argument with each example."""
    started, result = time.monotonic(), item.blank_result()
    try:
        inspection = inspect(item, settings, space)
        if inspection.can_run and not inspection.faults:
            result = _searched(without_spent_patterns(item, inspection), settings, space, explore)
        if result.status == "failed" and _has_widened_the_reference(item):
            # The reference as it was given is the standard, and a candidate need not be more exact than that.
            _finish(item.backend, result)
            stricter = f"To insist on more, say dtype={result.dtype!r}."
            result = _searched(replace(item, dtype=item.native_dtype), settings, space, explore)
            result.notes.append(f"Judged in the reference's own {result.dtype}. {stricter}")
        add_inspection(result, inspection, settings)
        apply_known_fault(result, item.case.known_fault)
    except RunError as error:
        result.status, result.reason, result.failure = "error", error.reason, Failure(traceback=error.detail)
    finally:
        _finish(item.backend, result)
    result.seconds = time.monotonic() - started
    return result


def _has_widened_the_reference(item: Item) -> bool:
    return item.has_guessed_dtype and item.dtype is not None and item.dtype.itemsize > item.native_dtype.itemsize


def _searched(item: Item, settings: Settings, space: Space, explore: Callable[[Attempt], object]) -> Result:
    """Only what a factory returns shows that a reference is lazy, and the first example is under way by then."""
    search = Search(item, settings, space)
    try:
        return search.summary.completed(search.run(explore))
    except LazyReference as lazy:
        reference = lazy.model
    return Stream(item, settings, reference).run(explore)


def _finish(backend: Backend, result: Result) -> None:
    try:
        backend.finish()
    except RunError as error:
        if result.status in ("passed", "known_fault"):
            result.status, result.reason, result.failure = "error", error.reason, Failure(traceback=error.detail)
        else:
            result.notes.append(f"Afterwards: {error.reason}")
