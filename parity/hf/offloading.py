"""`from_pretrained` with every weight left on disk, by transformers' and accelerate's own offloading."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any
from unittest import mock

from torch import nn

from parity.common.errors import InvalidArgument
from parity.common.scratch import ScratchFolder
from parity.hf.attention import attend_in_pieces
from parity.hf.weight_files import ShardReader, wrong_shape
from parity.results.text import listing
from parity.trace.lazy import LazyWeights


def load_lazily(load: Callable[..., Any], options: dict[str, Any]) -> Any:
    """What `load(**options)` returns, with a lazy model in it."""
    if chosen := sorted(options.keys() & {"device_map", "offload_folder", "distributed_config", "tp_plan"}):
        raise InvalidArgument(f"lazy=True leaves every weight on disk, so it cannot go with {chosen[0]}=. Drop one.")
    # Weights that transformers rearranges as it loads, such as a layer's experts, are written there once.
    scratch, reader = ScratchFolder("weights"), ShardReader({})
    weakref.finalize(reader, scratch.cleanup)
    folder = str(scratch.path)
    # accelerate warns that the weights are on disk.
    with mock.patch.object(logging.getLogger("accelerate.big_modeling"), "disabled", True), _made_weights() as made:
        loaded = load(**options | {"output_loading_info": True}, device_map={"": "disk"}, offload_folder=folder)
    model, report = loaded if isinstance(loaded, tuple) else (loaded, {})
    loaded = loaded if options.get("output_loading_info") else model
    if not hasattr(model, "get_output_embeddings"):
        raise InvalidArgument(f"lazy=True is for a model, but this is a {type(model).__name__}. Leave it out.")
    hooks: Any = (getattr(module, "_hf_hook", None) for module in model.modules())
    reader.index = next(hook.weights_map.dataset.index for hook in hooks if getattr(hook, "offload", False))
    _index_tied_weights(model, reader.index)
    unstored = _let_go_of_absent_weights(model)
    absent = [name for name in unstored if name in report["missing_keys"]]
    if absent and not isinstance(loaded, tuple):
        raise InvalidArgument(
            f"The checkpoint lacks {listing(absent)}, which lazy=True would read from it. Load it with the class that "
            "it was saved from, or without lazy=True."
        )
    # accelerate's hooks would read a whole embedding to look up a few rows, and keep no weight for its gradient.
    import_module("accelerate.hooks").remove_hook_from_module(model, recurse=True)
    for module in model.modules():
        if getattr(module.forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)
    # The others are not meant to be stored, since transformers computes them, as it does sinusoidal positions.
    for owner, _, key in (name.rpartition(".") for name in unstored if name not in absent):
        if (weight := made.get((module := model.get_submodule(owner), key))) is not None:
            setattr(module, key, weight)
    misfits = list(_misfits(model, reader))
    if isinstance(loaded, tuple) and options.get("ignore_mismatched_sizes"):
        loaded[1]["mismatched_keys"] = [*loaded[1]["mismatched_keys"], *misfits]
    elif misfits:
        name, stored, wanted = misfits[0]
        raise InvalidArgument(
            f"{name} in {reader.index[name]['safetensors_file']} {wrong_shape(stored, wanted)}. Download or save the "
            "model again."
        )
    names = {id(module): name for name, module in model.named_modules()}
    embedding, head = None, model.get_output_embeddings()
    with contextlib.suppress(NotImplementedError):  # A convolutional network has none.
        embedding = model.get_input_embeddings()
    LazyWeights(
        model,
        reader,
        names.get(id(embedding)) if isinstance(embedding, nn.Embedding) else None,
        names.get(id(head)) if type(head) is nn.Linear else None,
    )
    attend_in_pieces(model)
    return loaded


def _index_tied_weights(model: Any, index: Any) -> None:
    """A checkpoint may hold a tied weight under any of its names, and transformers indexes only some of the others."""
    for target, source in [*model.get_expanded_tied_weights_keys(all_submodels=True).items()] * 2:
        if entry := index.get(source) or index.get(target):
            index.setdefault(source, entry)
            index.setdefault(target, entry)


@contextlib.contextmanager
def _made_weights() -> Iterator[dict[tuple[nn.Module, str], nn.Parameter]]:
    """Keep the weights that modules are given in memory, which accelerate drops with the rest."""
    made = {}

    def keep(module: nn.Module, key: str, weight: nn.Parameter) -> None:
        if not weight.is_meta:
            made[module, key] = weight

    with nn.modules.module.register_module_parameter_registration_hook(keep):
        yield made


def _let_go_of_absent_weights(model: nn.Module) -> list[str]:
    """Name the weights that transformers made. accelerate has dropped them, and would fail to bring them back."""
    absent = []
    for prefix, module in model.named_modules():
        hook: Any = getattr(module, "_hf_hook", None)
        devices = getattr(hook, "original_devices", {})
        for name, weight in module.named_parameters(recurse=False):
            if (
                weight.is_meta
                and devices.get(name, weight.device) != weight.device
                and hook.weights_map.get(name) is None
            ):
                absent.append(f"{prefix}.{name}".lstrip("."))
                del devices[name]
    return absent


def _misfits(model: nn.Module, reader: ShardReader) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """transformers does not look at the shape of a weight that it leaves on disk."""
    wanted = {name: weight.shape for name, weight in model.named_parameters() if name in reader.index}
    for name, stored in reader(wanted).items():
        if stored.shape != wanted[name]:
            yield name, tuple(stored.shape), tuple(wanted[name])
