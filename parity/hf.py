"""Loading from the Hugging Face hub in factories. This is the only part of parity that imports transformers."""

from __future__ import annotations

from typing import Any

from parity.errors import Skip

__all__ = ["pretrained"]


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
