"""Suites of named models whose items draw no examples: those of a sampler and of a recording."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from parity.common.errors import InvalidArgument, RunError, Skip
from parity.hf.checkpoint import Checkpoint
from parity.hf.loading import quietly
from parity.recipes.options import Recipe
from parity.results.result import Result
from parity.search.item import Item, Settings, SingleItem
from parity.search.suite import Suite
from parity.suite.case import Case
from parity.trace.scope import item_scope


def checkpoint_of(recipe: Recipe) -> Checkpoint:
    name = recipe.model[0]
    return Checkpoint(name, recipe.tiny, recipe.set, recipe.trust_remote_code, model_class=recipe.model_class)


@dataclass(frozen=True, eq=False)
class RecipeCase(Case):
    """Its item loads both sides by itself, as the `recipe` says."""

    recipe: Recipe = field(kw_only=True)

    @classmethod
    def of(cls, title: str, recipe: Recipe, **options: Any) -> Self:
        shared = {name: getattr(recipe, name) for name in ("known_fault", "max_floor", "reference_device")}
        return cls(title, lambda: None, lambda: None, (), recipe=recipe, **shared, **options)


class SingleSuite(Suite):
    @item_scope()
    def run(self, item: Item, settings: Settings) -> Result:
        assert isinstance(item, SingleItem)
        try:
            with quietly():
                return item.run(settings)
        except (Skip, InvalidArgument, RunError) as error:
            status: Any = "skipped" if isinstance(error, Skip) else "error"
            return replace(item.blank_result(), status=status, reason=getattr(error, "reason", str(error)))
