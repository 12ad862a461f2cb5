"""From a recipe that names a recording to a suite, which holds the model to that."""

from dataclasses import replace
from pathlib import Path

import torch

from parity.checks.local import Local
from parity.common.errors import InvalidArgument, Skip
from parity.common.paths import Inputs
from parity.examples.seeds import seeded
from parity.hf.calling import outputs
from parity.hf.checkpoint import Checkpoint
from parity.hf.samples import Samples
from parity.hf.sides import Candidate, Reference, draw
from parity.recipes.options import Recipe
from parity.recipes.single import RecipeCase, SingleSuite, checkpoint_of
from parity.results.result import Result
from parity.search.item import Settings
from parity.search.recorded import RecordingItem
from parity.search.snapshots import recording_at
from parity.search.suite import Suite
from parity.trace.devices import CPU
from parity.trace.loading import Prebuilt
from parity.trace.model import Model

_OPTIONS = {"model", "recording", "dtype", "device", "attn", "experts", "tiny", "set", "trust_remote_code", "checks"}
_OPTIONS |= {"model_class", "inputs", "seq", "ignore", "max_floor", "layers", "known_fault"}


class NamedRecordingItem(RecordingItem):
    case: RecipeCase

    def run(self, settings: Settings) -> Result:
        recipe, file = self.case.recipe, Path(str(self.case.recipe.recording)).expanduser()
        if why := self.backend.unavailable():
            raise Skip(why)
        checkpoint = checkpoint_of(recipe)
        samples = Samples(checkpoint, recipe.inputs)
        if len(samples.batches) > 1:
            raise InvalidArgument("A recording is of one call, so give at most three texts or one file of tensors.")
        # Unless the inputs are named, they are those in the recording, whatever today's tokenizer would make.
        is_named = settings.update or recipe.inputs or recipe.seq != Recipe.seq
        inputs = samples(0, seq=recipe.seq) if is_named else {}
        options = {"checks": recipe.checks, "call": outputs, "layers": recipe.layers}
        flag = "--update" if (settings.command or "").startswith("parity") else "--parity-update"
        dump = None if settings.update else recording_at(file, flag, False, outputs, inputs, options)
        self.dtype = self.dtype if recipe.dtype or dump is None else dump.dtype
        model = self._model(checkpoint)
        inputs = {name: t.to(self.dtype) if t.is_floating_point() else t for name, t in inputs.items()}
        dump = dump or recording_at(file, flag, True, model, inputs, options)
        dump.how_to_update = f"run it again with {flag}"
        subject = Prebuilt(Model(model, given=True))
        case = replace(self.case, reference=lambda: dump, candidate=subject, inputs=Inputs((), inputs))
        result = RecordingItem.run(replace(self, case=case, dtype=None), settings)
        result.notes[:0] = [f"Wrote {file}."] if settings.update else []
        return result

    def _model(self, checkpoint: Checkpoint) -> torch.nn.Module:
        recipe = self.case.recipe
        with seeded(0):
            reference, drawn = Reference(checkpoint).load(None)
            # Another release may initialize a tiny model differently.
            draw(reference, dict(reference.named_parameters()) if recipe.tiny else ())
            candidate = Candidate(checkpoint, recipe.attn, recipe.experts, drawn=tuple(drawn))
            device = torch.device(recipe.device or CPU)
            model: torch.nn.Module = candidate.load(reference, self.dtype or torch.float32, device=device)[0]
        return model.to(device)


class RecordingSuite(SingleSuite):
    _item_class = NamedRecordingItem


def recording_suite(recipe: Recipe, title: str) -> Suite:
    recipe.require_only(_OPTIONS, "a recording")
    if len(recipe.model) > 1 or len(recipe.dtype) > 1:
        raise InvalidArgument("A recording is of one model in one dtype. Give each a file of its own.")
    options = {"checks": recipe.checks, "ignore": recipe.ignore, "layers": recipe.layers, "call": outputs}
    case = RecipeCase.of(f"{Path(str(recipe.recording)).name} vs {title}", recipe, **options)
    return RecordingSuite([case], backends=[Local(recipe.device)], dtypes=recipe.dtype or Recipe.dtype)
