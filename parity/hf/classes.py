"""Which of transformers' classes a checkpoint is loaded with."""

from typing import Any

from parity.common.errors import InvalidArgument, suggest
from parity.hf.loading import import_transformers

CAUSAL, BARE = "AutoModelForCausalLM", "AutoModel"
# For a config that names no architecture, the first of these heads that its type has.
_WITH_AN_ENCODER = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")
_OTHERWISE = ("IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CTC", "CAUSAL_LM")
_OF_ONE_MEDIUM = ("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")


def class_for(config: Any, asked: str | None, wants_decoder: bool = False) -> str:
    """The name of a class in transformers. Any causal LM is loaded with the one Auto class, in every release."""
    transformers, remote = import_transformers(), getattr(config, "auto_map", None) or {}
    if asked is not None:
        if not hasattr(getattr(transformers, asked, None), "from_pretrained") or "Model" not in _lineage(asked):
            known = [name for name in dir(transformers) if "For" in name or name.endswith("Model")]
            raise InvalidArgument(f"transformers has no model class {asked!r}. {suggest(asked, known)}")
        return CAUSAL if asked == _with_head(config, "CAUSAL_LM") and not _sees_images(config) else asked
    if wants_decoder and _with_head(config, "CAUSAL_LM"):
        return CAUSAL
    for name in config.architectures or ():
        by_own_code = [auto for auto, path in remote.items() if "Model" in auto and str(path).endswith(f".{name}")]
        if by_own_code:
            return CAUSAL if CAUSAL in by_own_code else str(by_own_code[0])
        # A config that comes with the model may derive from one of transformers', and still have a model of its own.
        is_builtin = type(config).__module__.startswith("transformers.") and hasattr(transformers, name)
        if is_builtin and isinstance(config, getattr(transformers, name).config_class):
            return class_for(config, name)
    if remote:
        return CAUSAL if CAUSAL in remote else next((auto for auto in remote if "Model" in auto), BARE)
    heads: tuple[str, ...] = _WITH_AN_ENCODER if getattr(config, "is_encoder_decoder", False) else _OTHERWISE
    heads = ("CAUSAL_LM", *heads) if getattr(config, "is_decoder", False) else heads
    heads += () if getattr(config, "text_config", None) else _OF_ONE_MEDIUM
    names = (_with_head(config, head) for head in heads)
    return class_for(config, next(filter(None, names), BARE))


def _lineage(name: str) -> str:
    return " ".join(kind.__name__ for kind in getattr(import_transformers(), name).__mro__[1:])


def _sees_images(config: Any) -> bool:
    return _with_head(config, "IMAGE_TEXT_TO_TEXT") == _with_head(config, "CAUSAL_LM")


def _with_head(config: Any, head: str) -> str | None:
    kinds = getattr(import_transformers(), f"MODEL_FOR_{head}_MAPPING").get(type(config), None)
    return getattr(kinds[0] if isinstance(kinds, tuple) else kinds, "__name__", None)
