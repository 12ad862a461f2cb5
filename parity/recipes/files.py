"""From a recipe whose candidate is a file, such as an ONNX graph or an engine's dump, to a suite."""

import dataclasses
import glob
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from parity.checks import dump_files
from parity.checks.backend import Backend
from parity.checks.dump import Dump, Recorded
from parity.checks.registry import backend_for
from parity.checks.runtime import Signature
from parity.common.dtypes import name_of
from parity.common.errors import InvalidArgument, RunError, Skip
from parity.common.paths import Inputs
from parity.common.readers import require_no_pointer
from parity.examples.inputs import require_room_for_inputs
from parity.hf.checkpoint import EAGER
from parity.hf.exported import Exported
from parity.hf.extent import extent_of
from parity.hf.loading import quietly
from parity.hf.samples import MOST_ROWS, Samples
from parity.recipes.backends import backends_of
from parity.recipes.factories import noise_of
from parity.recipes.memory import must_stream, require_room_beside_file
from parity.recipes.options import Recipe
from parity.recipes.single import checkpoint_of
from parity.recipes.sizes import drawn_sizes
from parity.results.result import Result
from parity.search.item import Item, Settings
from parity.search.suite import Suite
from parity.suite.case import Case
from parity.trace.scope import item_scope

# These say how transformers is to run a candidate, which a file has no use for.
_NOT_FOR_FILES = ("attn", "experts", "compile", "tiny", "python", "world_size", "tokens")


def is_file(candidate: str | None) -> bool:
    path = Path(candidate or ".")
    return not path.is_dir() and (dump_files.is_meant_as_dump(path) or backend_for(path) is not None)


@dataclasses.dataclass(frozen=True, eq=False)
class FileCase(Case):
    exported: Exported = dataclasses.field(kw_only=True)
    recipe: Recipe = dataclasses.field(kw_only=True)


class FileItem(Item):
    case: FileCase

    def prepare(self) -> None:
        """Raise for what cannot be checked as asked, and fetch the weights outside any time limit."""
        if why := self.backend.unavailable():
            raise Skip(f"The backend {self.backend.name} cannot run here: {why}")
        exported, recipe = self.case.exported, self.case.recipe
        exported.checkpoint.require_sound_files()
        if isinstance(self.case.inputs, Inputs):
            batches = [exported.usable(exported.checkpoint.sketch(), self.case.inputs)]
        else:
            require_room_for_inputs([(1, recipe.seq)] * 2)
            rows, parts = MOST_ROWS if recipe.max_examples else 1, range(len(exported.samples.batches) or 1)
            batches = [exported.inputs(0, rows, recipe.seq, part=part) for part in parts]
        outline, extent = exported.checkpoint.outline(**EAGER), extent_of(batches, exported.checkpoint)
        recipe = replace(recipe, checks=self.checks, dtype=(name_of(self.dtype),))
        if not self.backend.inspects:
            require_room_beside_file(recipe, outline, extent)
        elif must_stream(recipe, outline, 0, extent):
            exported = replace(exported, lazy=True)
            self.case = replace(self.case, reference=exported.reference)
        exported.reference(None)


class FileSuite(Suite):
    _item_class = FileItem

    @item_scope()
    def run(self, item: Item, settings: Settings) -> Result:
        assert isinstance(item, FileItem)
        try:
            item.prepare()
        except (Skip, InvalidArgument, RunError) as error:
            status: Any = "skipped" if isinstance(error, Skip) else "error"
            return replace(item.blank_result(), status=status, reason=getattr(error, "reason", str(error)))
        with quietly():
            result = super().run(item, settings)
        result.notes[:0] = item.case.exported.samples.notes
        if item.case.exported.may_pool_in_any_way:
            result.not_checked["pooling"] = "the checkpoint declares none, so any of the usual ones was accepted"
        result.details["model_class"] = item.case.exported.checkpoint.class_name
        return result


def file_suite(recipe: Recipe, title: str) -> Suite:
    """`recipe.dtype` is empty where none was asked for."""
    file, usual = Path(str(recipe.candidate)).expanduser(), Recipe(model=())
    recipe.require_only(vars(usual).keys() - _NOT_FOR_FILES, f"a file such as {file}")
    # A graph's weights may lie beside it, under a longer name.
    require_no_pointer(file, *sorted(file.parent.glob(f"{glob.escape(file.name)}[._]data*")))
    kind = backend_for(file)
    if recipe.inputs and not kind:
        raise InvalidArgument(f"{file} holds the inputs that it was made from. Leave --inputs out.")
    if recipe.backend not in (usual.backend, (kind,)) or ((recipe.device or recipe.llama_cpp) and not kind):
        raise InvalidArgument(f"{file} says by itself where it runs. Leave --backend, --device and --llama-cpp out.")
    dump = None if kind else Dump(file)
    backend: Backend = Recorded(dump) if dump else backends_of(replace(recipe, backend=(str(kind),)))[0]
    if recipe.stream is not None and not backend.inspects:
        raise InvalidArgument(f"--stream does not apply to a file such as {file}. Leave it out.")
    recipe = replace(recipe, seq=max(recipe.seq, backend.fewest_tokens))
    if not {*(recipe.checks or ())} <= {*backend.checks}:
        raise InvalidArgument(f"Only {' and '.join(backend.checks)} can be checked of {file}. Leave --checks out.")

    def signature() -> Signature:
        if (found := backend.signature(file)) is None:
            raise InvalidArgument(f"The backend {backend.name} runs no files. Write a suite for it.")
        return found

    exported = Exported(checkpoint_of(recipe), signature, recipe.inputs)
    case = FileCase(
        f"{title} vs {file.name}",
        exported.reference,
        lambda: file,
        _as_batch(backend.inputs) if isinstance(backend, Recorded) else exported.inputs,
        call={"reference": exported.call},
        checks=recipe.checks,
        noise=noise_of(recipe.noise),
        redraw=False,
        known_fault=recipe.known_fault,
        max_floor=recipe.max_floor,
        layers=recipe.layers,
        reference_device=recipe.reference_device,
        ignore=recipe.ignore,
        exported=exported,
        recipe=recipe,
    )
    if dump:
        return FileSuite([case], examples=[{}], max_examples=0, backends=[backend], dtypes=recipe.dtype or [dump.dtype])
    sizes = drawn_sizes(recipe, is_one_sequence=bool(backend.fewest_tokens))
    return FileSuite([case], **sizes, backends=[backend], dtypes=recipe.dtype or usual.dtype)


def _as_batch(inputs: Inputs) -> Inputs:
    """An engine that runs one sequence at a time has no axis for the batch."""

    def is_one_sequence(path: str, tensor: torch.Tensor) -> bool:
        return tensor.ndim == 1 and not tensor.is_floating_point() and not path.endswith(("timestep", "class_labels"))

    return inputs.map(lambda path, tensor: tensor[None] if is_one_sequence(path, tensor) else tensor)


def write_inputs(recipe: Recipe, file: Path, seed: int) -> dict[str, torch.Tensor]:
    """Write one row of inputs for an engine to read, under the names that its dump is to keep."""
    inputs = Samples(checkpoint_of(recipe), recipe.inputs)(seed, seq=recipe.seq)
    # An engine that knows nothing of masks and token types can leave them out only if they are the defaults.
    needed = {
        name: t for name, t in inputs.items() if name != "token_type_ids" and not (name.endswith("mask") and t.all())
    }
    tensors = {f"input.{name}": tensor.contiguous() for name, tensor in needed.items()}
    dump_files.write(file, tensors)
    return tensors
