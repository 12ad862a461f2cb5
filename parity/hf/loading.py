"""`from_pretrained`, for factories that run many times and on machines with no network."""

import contextlib
import functools
import logging
import os
import posixpath
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from parity.common.errors import InvalidArgument, ParityError, Skip, without_secrets
from parity.common.readers import require_no_pointer
from parity.hf.offloading import load_lazily
from parity.hf.weight_files import stored_in
from parity.results.coverage import Gap
from parity.trace.scope import current_scope

PRELOAD = ("transformers.modeling_utils",)
"""Workers start sooner from a process that has imported this."""
_LONGEST_CAUSE = 300
_CONFIG = "config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# By a pattern for the name of the class. A plain processor may have a tokenizer inside it.
_MAIN_FILES = {"Tokenizer|(?<!Image)Processor": TOKENIZER_FILES, "Processor|FeatureExtractor": PROCESSOR_FILES}


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Skip(f"transformers cannot be imported ({error}). Install it: pip install 'pytest-parity[hf]'") from None
    return transformers


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Leaves the hub's own bars alone, since a download is worth one."""
    bars, hub = import_transformers().logging, import_module("huggingface_hub.utils")
    with contextlib.ExitStack() as stack:
        if bars.is_progress_bar_enabled():
            downloads = not hub.are_progress_bars_disabled()
            bars.disable_progress_bar()
            stack.callback(bars.enable_progress_bar)
            if downloads:
                hub.enable_progress_bars()
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hold back the libraries' warnings, for a caller that looks at the outcome itself."""
    with _without_progress_bars(), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, {"transformers", "diffusers", "timm"} & sys.modules.keys()):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def pretrained(
    name: str,
    auto_class: str = "AutoModelForCausalLM",
    *,
    lazy: bool = False,
    skip_if_unreachable: bool = False,
    **options: Any,
) -> Any:
    """`transformers.<auto_class>.from_pretrained(name, **options)`, for a factory that runs many times.

    A model that cannot be had is an error. With `skip_if_unreachable`, the item is skipped instead if the cause is a
    hub that cannot be reached. A `lazy` model leaves its weights on disk, and is checked a block at a time.
    """
    if lazy:
        if os.path.isdir(name):
            stored_in(Path(name, options.get("subfolder", "")))
        whole = functools.partial(pretrained, name, auto_class, skip_if_unreachable=skip_if_unreachable)
        return load_lazily(whole, options)
    load = getattr(import_transformers(), auto_class).from_pretrained
    with _without_progress_bars():
        follow_the_hub(name, options)
        if _may_be_cached(name, auto_class, options):
            with contextlib.suppress(Exception):
                return load(name, **options, local_files_only=True)
        try:
            return load(name, **options)
        except Exception as error:
            if (explained := _explained(name, error, options, skip_if_unreachable)) is not None:
                raise explained from None
            raise


def follow_the_hub(name: str, options: Mapping[str, Any]) -> None:
    """Point the cache at the commit that the hub has now, which is the one that users get. This asks once per item."""
    import huggingface_hub as hub

    revision, cache, token = (options.get(key) for key in ("revision", "cache_dir", "token"))
    scope, is_pinned = current_scope(), re.fullmatch("[0-9a-f]{40}", revision or "")
    if os.path.exists(name) or is_pinned or options.get("local_files_only") or hub.constants.HF_HUB_OFFLINE:
        return
    config = posixpath.join(options.get("subfolder") or "", _CONFIG)
    if (asked := (f"{name}/{config}", revision, cache)) in scope.asked:
        return
    scope.asked.add(asked)
    try:
        # A download falls back on the cache without a word, and this does not.
        commit = hub.get_hf_file_metadata(hub.hf_hub_url(name, config, revision=revision), token=token).commit_hash
    except hub.errors.EntryNotFoundError:
        commit = None
    except Exception as error:
        why = f"the hub did not answer ({headline(error):.160}), so a copy in the cache was used"
        scope.gaps.append(Gap.unavailable(f"the current commit of {name}", why))
        return
    cached = hub.try_to_load_from_cache(name, config, cache_dir=cache, revision=revision)
    if not (isinstance(cached, str) and Path(cached).parent.name == commit):
        with contextlib.suppress(hub.errors.EntryNotFoundError):
            hub.hf_hub_download(name, config, revision=revision, cache_dir=cache, token=token)


def _may_be_cached(name: str, auto_class: str, options: Mapping[str, Any]) -> bool:
    """Whether to try the cache alone first.

    A model whose files are missing raises an error. A tokenizer or a processor is built empty or with default settings
    instead, so the cache must hold each of its main files, or the hub's answer that there is no such file.
    """
    if os.path.exists(name) or options.keys() & {"local_files_only", "force_download"}:
        return False
    files = [file for kind, own in _MAIN_FILES.items() if re.search(kind, auto_class) for file in own]
    exists = {file: known_to_exist(name, file, options) for file in files}
    if ("Tokenizer" in auto_class or exists.get("tokenizer_config.json")) and not exists["tokenizer.json"]:
        return False  # The vocabulary is then in files whose names only the tokenizer's class knows.
    return None not in exists.values()


def known_to_exist(name: str, file: str, options: Mapping[str, Any]) -> bool | None:
    """What the cache has recorded about a file of a model on the hub. None if the hub was never asked for it."""
    from huggingface_hub import try_to_load_from_cache

    where = {key: options[key] for key in ("revision", "cache_dir") if key in options}
    with contextlib.suppress(ValueError):  # That is no name on the hub.
        found = try_to_load_from_cache(name, posixpath.join(options.get("subfolder") or "", file), **where)
        return None if found is None else isinstance(found, str)
    return None


def _explained(name: str, error: Exception, options: Mapping[str, Any], may_skip: bool) -> ParityError | None:
    """What to raise in place of `error`, if the hub refused the request or could not be reached."""
    from huggingface_hub import HfApi, errors

    causes = list(_causes(error))
    if os.path.isdir(name):
        require_no_pointer(*sorted(Path(name, options.get("subfolder") or "").glob("*")))
    if "does not appear to have" in str(error) and not (os.path.exists(name) or options.get("local_files_only")):
        # transformers says that too of weights that it was refused or could not fetch.
        try:
            HfApi().auth_check(name, token=options.get("token"))
        except Exception as refusal:
            causes += [refusal] if isinstance(refusal, errors.GatedRepoError) or _is_unreachable(refusal) else []
    if any(isinstance(cause, errors.GatedRepoError) or _status(cause) == 403 for cause in causes):
        return InvalidArgument(
            f"The hub refuses to hand out {name}, which may be gated. Ask for access on its page, then log in with "
            "`hf auth login` or set HF_TOKEN, with a token that may read gated models."
        )
    for cause in causes:
        if isinstance(cause, errors.LocalEntryNotFoundError) or _is_unreachable(cause):
            text = f"{name} is not in the cache and cannot be downloaded ({headline(cause):.180})"
            fix = "Check its name and the network, or give a folder that holds it."
            return Skip(text) if may_skip else InvalidArgument(f"{text}. {fix}")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _is_unreachable(error: BaseException) -> bool:
    """The hub's releases use different HTTP libraries, so their errors go by name."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & {"TransportError", "ConnectionError"}) or _status(error) == 429 or _status(error) >= 500


def headline(error: BaseException) -> str:
    """An exception in one line, for a message that shows no traceback."""
    text = " ".join(without_secrets(str(error)).split())
    text = text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."
    return text if isinstance(error, ParityError) else f"{type(error).__name__}: {text}"
