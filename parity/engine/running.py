"""Runs one item: example by example, or stage by stage if its reference turns out to be lazy."""

from collections.abc import Callable

from parity.engine.item import Item, Settings
from parity.engine.scope import item_scope
from parity.engine.search import Attempt, Search
from parity.engine.streaming.stream import Stream
from parity.examples.example import Space
from parity.results.model import Result
from parity.running.runner import LazyReference


@item_scope()
def run_item(item: Item, settings: Settings, space: Space, explore: Callable[[Attempt], object]) -> Result:
    """`explore` calls its argument with each example."""
    try:
        return Search(item, settings, space).run(explore)
    except LazyReference as lazy:
        reference = lazy.model
    return Stream(item, settings, reference).run(explore)
