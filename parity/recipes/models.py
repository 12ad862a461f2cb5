"""From a recipe to a suite of named models."""

import functools
import math
from dataclasses import replace
from pathlib import Path

from parity.checks.backend import Backend
from parity.checks.inspection import is_setting
from parity.checks.local import Local
from parity.common.errors import InvalidArgument
from parity.hf.calling import outputs
from parity.hf.checkpoint import Checkpoint
from parity.hf.loading import PRELOAD
from parity.hf.samples import Samples
from parity.hf.sides import Candidate, CandidateBesideReference, Reference
from parity.recipes.backends import backends_of
from parity.recipes.factories import noise_of
from parity.recipes.files import file_suite, is_file
from parity.recipes.interpreter import OtherInterpreter
from parity.recipes.model_item import ModelCase, ModelItem
from parity.recipes.options import MODEL_CHECKS, Recipe
from parity.recipes.recorded import recording_suite
from parity.recipes.samplers import is_sampler, sampler_suite
from parity.recipes.sizes import drawn_sizes
from parity.results.result import Result
from parity.search.item import Item, Settings
from parity.search.suite import Suite
from parity.suite.case import Case
from parity.trace.scope import item_scope


class ModelSuite(Suite):
    _item_class = ModelItem

    @item_scope()
    def run(self, item: Item, settings: Settings) -> Result:
        assert isinstance(item, ModelItem)
        return item.run(functools.partial(super().run, item, settings))


def model_suite(recipe: Recipe) -> Suite:
    """This reads no model, so that collecting a file of them is quick and needs no network.

    With an empty `recipe.dtype`, it is float32 or that of a dump.
    """
    if recipe.tiny and recipe.candidate:
        raise InvalidArgument("--tiny draws its own weights, so it would not look at those of --candidate. Drop one.")
    if recipe.candidate and len(recipe.model) > 1:
        raise InvalidArgument("A candidate is the conversion of one model. Give each pair a case of its own.")
    if recipe.recording:
        return recording_suite(recipe, _title(recipe.model[0]))
    if is_sampler(recipe.candidate):
        return sampler_suite(recipe, _title(recipe.model[0]))
    if is_file(recipe.candidate):
        return file_suite(recipe, _title(recipe.model[0]))
    recipe.require_only(vars(recipe).keys() - {"tokens"}, "a candidate that is no server")
    recipe = replace(recipe, dtype=recipe.dtype or Recipe.dtype)
    backends = backends_of(recipe, preload=PRELOAD)
    for backend in backends:
        _require_honoured(recipe, backend)
    parts = math.lcm(*(backend.sizes.get("world_size", 1) for backend in backends))
    cases = [_case(recipe, model, parts) for model in recipe.model]
    return ModelSuite(cases, **drawn_sizes(recipe), backends=backends, dtypes=recipe.dtype)


def _require_honoured(recipe: Recipe, backend: Backend) -> None:
    if not backend.runs_modules:
        raise InvalidArgument(
            f"The backend {backend.name} needs a candidate that was written for it, so it cannot take a model by its "
            "name. Choose another, or write a suite."
        )
    whole = isinstance(backend, Local | OtherInterpreter) or "mesh" in backend.offers or backend.mixture_of_experts
    if recipe.compile and not whole:
        raise InvalidArgument(
            f"The backend {backend.name} cannot honour --compile, as it may take the model apart. Leave one out."
        )
    for check in recipe.checks or ():
        if check not in backend.checks:
            able = ", ".join(check for check in MODEL_CHECKS if check in backend.checks)
            raise InvalidArgument(f"The backend {backend.name} cannot do the check {check}. Choose among {able}.")


def _case(recipe: Recipe, model: str, parts: int) -> Case:
    def checkpoint(name: str) -> Checkpoint:
        return Checkpoint(name, recipe.tiny, recipe.set, recipe.trust_remote_code, parts, recipe.model_class)

    original = checkpoint(model)
    converted = checkpoint(recipe.candidate) if recipe.candidate else original
    words = [
        f"{_title(model)} vs {_title(recipe.candidate)}" if recipe.candidate else _title(model),
        *(["tiny"] if recipe.tiny else []),
        *filter(None, [recipe.attn, recipe.experts]),
        *(["compiled"] if recipe.compile else []),
    ]
    backward = "backward" in recipe.wanted_checks
    candidate = CandidateBesideReference if recipe.tiny or (recipe.candidate and backward) else Candidate
    return ModelCase(
        ", ".join(words),
        Reference(original),
        candidate(converted, recipe.attn, recipe.experts, recipe.compile, backward),
        Samples(original, recipe.inputs, with_positions="batch" in recipe.wanted_checks),
        checks=recipe.wanted_checks,
        call=outputs,
        noise=noise_of(recipe.noise),
        redraw=None if recipe.tiny else False,
        ignore=[pattern for pattern in recipe.ignore if not is_setting(pattern)],
        max_floor=recipe.max_floor,
        layers=recipe.layers,
        reference_device=recipe.reference_device,
        recipe=replace(recipe, model=(model,)),
    )


def _title(name: str) -> str:
    """Ids stay the same wherever a folder of models is checked out."""
    path = Path(name)
    return "/".join(path.parts[-2:]).lstrip("/") if path.is_absolute() else name
