"""`from_pretrained`, for factories that run many times and on machines with no network."""

import contextlib
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from parity.errors import ParityError, Skip

PRELOAD = ("transformers.modeling_utils",)
"""Workers start sooner from a process that has imported this."""
_LONGEST_CAUSE = 300


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Skip(f"transformers cannot be imported ({error}). Install it: pip install 'pytest-parity[hf]'") from None
    return transformers


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Leaves the hub's own bars alone, since a download is worth one."""
    logging, hub = import_transformers().logging, import_module("huggingface_hub.utils")
    with contextlib.ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            downloads = not hub.are_progress_bars_disabled()
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
            if downloads:
                hub.enable_progress_bars()
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' warnings, for a caller that looks at the outcome itself."""
    logging = import_transformers().logging
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with _without_progress_bars(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)


def pretrained(name: str, auto_class: str = "AutoModelForCausalLM", **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name, **options)`, skipping the item where that cannot be had.

    Only a missing package or a hub that cannot be reached skips. A wrong name or a damaged checkpoint is an error.
    """
    load = getattr(import_transformers(), auto_class).from_pretrained
    try:
        with _without_progress_bars():
            # Factories run for every example, so the hub is asked only for what the cache lacks.
            return load(name, **{"local_files_only": _is_cached(name, auto_class), **options})
    except Exception as error:
        if cause := _network_failure(error):
            raise Skip(f"{name} is not in the cache and cannot be downloaded ({cause})") from None
        raise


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


def headline(error: BaseException) -> str:
    """An exception in one line, for a message that shows no traceback."""
    text = " ".join(str(error).split())
    text = text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."
    return text if isinstance(error, ParityError) else f"{type(error).__name__}: {text}"
