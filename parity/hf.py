"""Loading transformers' models, and stepping through them. No other part of parity imports transformers."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

from parity.errors import RunError, Skip

if TYPE_CHECKING:
    import torch

__all__ = ["pretrained"]

# What models call their cache, by version and by architecture.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def pretrained(name: str, auto_class: str = "AutoModelForCausalLM", **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name, **options)`, skipping the item where that cannot be had.

    Only a missing package or a hub that cannot be reached skips. A wrong name or a damaged checkpoint is an error.
    """
    try:
        import transformers
    except ImportError:
        raise Skip(f"{name} needs transformers: pip install 'pytest-parity[hf]'") from None
    load = getattr(transformers, auto_class).from_pretrained
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        # Factories run for every example, so the hub is asked only for what the cache lacks.
        return load(name, **{"local_files_only": _is_cached(name, auto_class), **options})
    except Exception as error:
        if cause := _network_failure(error):
            raise Skip(f"{name} is not in the cache and cannot be downloaded ({cause})") from None
        raise
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def _is_cached(name: str, auto_class: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    file = (
        "tokenizer.json"
        if "Tokenizer" in auto_class
        else "config.json"
        if "Config" in auto_class
        else "model.safetensors"
    )
    try:
        return all(isinstance(try_to_load_from_cache(name, needed), str) for needed in (file, "config.json"))
    except ValueError:  # A folder, not a name on the hub.
        return False


def _network_failure(error: BaseException | None) -> str | None:
    while error is not None:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if (
            kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "TransportError", "ConnectionError"}
            or status in (403, 429)
            or status >= 500
        ):
            return f"{type(error).__name__}: {str(error).splitlines()[0][:160] if str(error) else ''}"
        error = error.__cause__ or error.__context__
    return None


def is_model(target: object) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(getattr(target, "_orig_mod", target), transformers.PreTrainedModel)


def step(model: Any, cache: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """One cached call as a user would make it: no positions, and no mask unless there is padding."""
    accepted = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    name = next((name for name in _CACHE_NAMES if name in accepted), None)
    kwargs.pop("labels", None)
    if kwargs.get("attention_mask") is not None and kwargs["attention_mask"].all():
        del kwargs["attention_mask"]
    output = model(*args, **kwargs, use_cache=True, **({name: cache} if name else {}))
    cache = next((output[key] for key in _CACHE_NAMES if key in output), None)
    if name is None or cache is None:
        raise RunError(f"{type(model).__name__} takes or returns no cache, so it cannot decode. Leave that check out.")
    return output, cache


def generate(model: Any, ids: torch.Tensor, mask: torch.Tensor | None, count: int) -> Any:
    """Exactly `count` greedy tokens, whatever sampling, penalties and end tokens the checkpoint asks for."""
    import transformers

    model = getattr(model, "_orig_mod", model)
    theirs = model.generation_config
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, use_cache=True)
    try:
        return model.generate(ids, attention_mask=ids.new_ones(ids.shape) if mask is None else mask)[:, ids.shape[1] :]
    finally:
        model.generation_config = theirs
