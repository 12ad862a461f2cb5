"""`parity check`: from its recipe to its suite."""

import argparse
import dataclasses

from parity.cli import PASSED
from parity.cli.running import run_suites, say
from parity.common.errors import InvalidArgument
from parity.recipes.files import FileItem, is_file, write_inputs
from parity.recipes.model_item import ModelItem
from parity.recipes.models import model_suite
from parity.recipes.options import Recipe
from parity.recipes.samplers import is_sampler
from parity.search.item import Item
from parity.trace.scope import item_scope


def check(recipe: Recipe, arguments: argparse.Namespace) -> int:
    if arguments.write_inputs is not None:
        written = write_inputs(recipe, arguments.write_inputs.expanduser(), arguments.seed)
        print(f"Wrote {', '.join(written)} to {arguments.write_inputs}. Save your engine's tensors beside that.")
        return PASSED
    if arguments.update and not recipe.recording:
        raise InvalidArgument("--update writes a recording. Name its file with --recording.")
    has_run = bool(is_sampler(recipe.candidate) or recipe.recording)
    if has_run and arguments.replay is not None:
        raise InvalidArgument("--replay does not apply here, since no examples are drawn. Leave it out.")
    if not (has_run or is_file(recipe.candidate)):
        # Faults of a few percent hide in half precision's rounding.
        recipe = dataclasses.replace(recipe, dtype=tuple(dict.fromkeys(["float32", *recipe.dtype])))
    prepare = _prepare_alone if len(recipe.model) == 1 else None
    return run_suites("check", [model_suite(recipe)], arguments, prepare, arguments.update)


def _prepare_alone(item: Item) -> None:
    """With one model, a refusal ends the command before anything runs. With several, it is that model's result."""
    say(item, "loading")
    if isinstance(item, ModelItem | FileItem):
        with item_scope():
            item.prepare()
