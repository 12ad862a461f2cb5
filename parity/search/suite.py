"""A suite as the items that it stands for."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from parity.checks.backend import Backend
from parity.checks.local import Local
from parity.common.dtypes import name_of
from parity.examples.example import Space
from parity.examples.shrinking import profile_examples, search
from parity.results.result import Result
from parity.search import replay
from parity.search.item import Item, Settings, option_text
from parity.search.run import run_item
from parity.search.search import Attempt
from parity.suite.declaration import Declaration


class Suite(Declaration[Backend]):
    """Gives one test item per case, backend, dtype and grid point when it stands at the top level of a test file.

    `examples` always run, and Hypothesis draws `max_examples` more from `dims`.
    """

    _backend_class, _default_backend, _item_class = Backend, Local, Item

    def items(self, prefix: str, suite_name: str, seen: Counter[str]) -> Iterator[list[Item]]:
        """The items, in groups that differ only in their backend. `seen` counts ids, to number those that repeat."""
        for case, dtype, point in itertools.product(self.cases, self.dtypes, self.grid_points()):
            values = [f"{name}={option_text(value)}" for name, value in point.items()]
            title, group = case.name.replace("[", "(").replace("]", ")"), []
            for backend in self.backends:
                name = f"{title}[{'-'.join([backend.label, name_of(dtype), *values])}".replace("::", ":")
                seen[name] += 1
                number = f"-{seen[name]}" if seen[name] > 1 else ""
                group.append(self._item_class(f"{prefix}::{name}{number}]", suite_name, case, backend, dtype, point))
            yield group

    def run(self, item: Item, settings: Settings) -> Result:
        backends = filter(None, (*self.backends, item.backend, getattr(item.case.training, "resume_on", None)))
        world_sizes = sorted({backend.sizes.get("world_size", 1) for backend in backends})
        space = Space(self.dims, {**item.backend.sizes, **item.point}, world_sizes)
        count = next(n for n in (settings.examples, self.max_examples, profile_examples()) if n is not None)

        settings = replace(settings, total=len(self.examples) + count if settings.replay is None else 1)
        if isinstance(settings.replay, Path):
            # The bundle's own incoming gradients must not be taken for those that another backend drew.
            settings = replace(settings, shared=None)

        def explore(attempt: Attempt) -> None:
            if settings.replay is None:
                search(space, self.examples, count, settings.seed, attempt, item.free_dims(self.dims))
            else:
                attempt(*replay.resume(settings.replay, space, item.id))

        return run_item(item, settings, space, explore)
