"""Compares the settings of a converted checkpoint with the original's. Short examples reach few of them."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from parity.checks.inspection import Difference
from parity.common.errors import InvalidArgument
from parity.hf.calling import PlainConfig, config_of, generates
from parity.hf.checkpoint import Checkpoint
from parity.hf.loading import headline
from parity.hf.pooling import Pooling
from parity.hf.sizes import kind_of
from parity.results.coverage import Gap

# Fields of a config that change no result of inference.
_BOOKKEEPING = re.compile(
    r"^_|version$|^(architectures|model_type|auto_map|(torch_)?dtype|use_cache|return_dict|label2id|pretraining_tp)$"
    r"|^(output|summary|initializer|init|mask_time|mask_feature|chunk_size_feed)_|drop|^tie_|_implementation$"
    r"|^(quantization_config|task_specific_params|gradient_checkpointing)$|loss|jitter"
)
# Fields that act alike on every token, and that a conversion may make up for in the weights. The examples judge those.
_ALWAYS_AT_WORK = re.compile(r"act(ivation)?(_fn|_function)?$|multiplier$|(?<!rope)_scal(e|ar|ing)$|^scale_|bias$")
_SIZES = ("vocab", "depth", "heads", "shared_heads", "within_head", "inner", "width")
# Another architecture has other fields. If it has none for one of these, that limit is simply gone.
_LIMITS = re.compile(r"^(sliding_window|attention_chunk_size|clip_qkv)$|softcap")
_OF_GENERATION_ONLY_HOW = re.compile(r"^_|version$|cache|compile|^(output|return)_")
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def config_differences(before: Any, after: Any) -> Iterator[Difference]:
    """`before` and `after` are the two models. A field counts unless it is known not to."""
    is_same_kind = type(before) is type(after)
    wanted, own = (_flat(config_of(model).to_dict()) for model in (before, after))
    declared = {name for model in (before, after) for name in _declared_fields(config_of(model))}
    for path in sorted(wanted.keys() | own.keys()):
        *parts, name = path.split(".")
        values = [_comparable(path, fields) for fields in (own, wanted)]
        if values[0] == values[1] or any(map(_BOOKKEEPING.search, (*parts, name))) or _is_only_added(name, values[1]):
            continue
        if (_ALWAYS_AT_WORK.search(name) or kind_of(name) in _SIZES) and "rope" not in path:
            continue
        # A config keeps any key that it is given, such as a note of the tool that saved it.
        is_read = is_same_kind and (name in declared or "rope" in path or _is_mentioned(name, before))
        if (
            is_read
            or _LIMITS.search(name)
            or (path in wanted and path in own and name in declared)
            or "rope_param" in path
        ):
            yield Difference.of(f"config.{path}", own.get(path), wanted.get(path))


def _flat(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        is_part = isinstance(value, Mapping) and name != "id2label"
        flat |= _flat(value, f"{prefix}{name}.") if is_part else {f"{prefix}{name}": value}
    return flat


def _declared_fields(config: Any) -> set[str]:
    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    own = {
        *(vars(config) if isinstance(config, PlainConfig) else inspect.signature(type(config)).parameters),
        "id2label",
        "problem_type",
    }
    return own.union(*(_declared_fields(part) for part in parts if part is not None))


def _is_mentioned(name: str, model: Any) -> bool:
    source = inspect.getsource(sys.modules[type(model).__module__])
    return bool(re.search(rf"""config(\.|, ["']){re.escape(name)}\b""", source))


def _comparable(path: str, fields: Mapping[str, Any]) -> Any:
    """One spelling for all the values that mean the same."""
    value, (holder, _, name) = fields.get(path), path.rpartition(".")
    if name.endswith(("eos_token_id", "suppress_tokens")) and value is not None:
        return {*value} if isinstance(value, list | tuple) else {value}
    positions = fields.get(f"{holder}.max_position_embeddings".lstrip("."))
    if name == "sliding_window" and value and positions and value >= positions:
        return None
    if name == "problem_type":  # The other kinds follow from the number of labels.
        return value == "multi_label_classification"
    if name == "layer_types" and value:
        return {*value} if len({*value}) == 1 else value  # Another depth is judged by its effect.
    if name == "id2label" and all(label == f"LABEL_{key}" for key, label in (value or {}).items()):
        return None
    return None if value is False else [*value] if isinstance(value, tuple) else value


def _is_only_added(name: str, wanted: object) -> bool:
    """A conversion may name a token to pad with, or labels, where the original has none."""
    return wanted is None and name in ("pad_token_id", "id2label")


def generation_differences(before: Any, after: Any) -> Iterator[Difference]:
    """The check `generate` is greedy and has a fixed length, so it sees none of these."""
    if not (generates(before) and generates(after)):
        return
    # transformers has no public way to ask what a setting that is left unset comes to.
    defaults: dict[str, Any] = getattr(before.generation_config, "_get_default_generation_params", dict)()
    wanted, own = (
        defaults | {name: value for name, value in model.generation_config.to_dict().items() if value is not None}
        for model in (before, after)
    )
    idle = () if wanted.get("do_sample") or own.get("do_sample") else _OF_SAMPLING
    for name in sorted(wanted.keys() | own.keys()):
        is_idle = name in idle or _OF_GENERATION_ONLY_HOW.search(name) or _is_only_added(name, wanted.get(name))
        if not is_idle and _comparable(name, own) != _comparable(name, wanted):
            yield Difference.of(f"generation_config.{name}", own.get(name), wanted.get(name))


def pooling_differences(original: Checkpoint, converted: Checkpoint) -> Iterator[Difference | Gap]:
    wanted, own = Pooling.declared_by(original), Pooling.declared_by(converted)
    if wanted is not None and own is None:
        yield Gap.unavailable("pooling", "the candidate has no modules.json")
    elif wanted is not None and own != wanted:
        yield Difference("pooling", f"is {own}, and the original's is {wanted}")
    ours, theirs = (side.read_json("sentence_bert_config.json") or {} for side in (original, converted))
    for name in [name for name in ("max_seq_length", "do_lower_case") if name in ours and name in theirs]:
        if theirs[name] != ours[name]:
            yield Difference.of(f"pooling.{name}", theirs[name], ours[name])


def processor_differences(original: Checkpoint, converted: Checkpoint) -> Iterator[Difference | Gap]:
    """The settings with which images and sounds are prepared."""
    try:
        processor = original.processor()
    except InvalidArgument as error:
        yield Gap.unavailable("processor", f"the original's does not load here ({headline(error)})")
        return
    if processor is None:
        return
    try:
        other = converted.processor()
    except InvalidArgument as error:
        yield Difference("processor", f"does not load ({headline(error)})")
        return
    if other is None:
        yield Gap.unavailable("processor", "the candidate has none")
        return
    wanted, own = (_processor_settings(one) for one in (processor, other))
    for name in sorted(wanted.keys() & own.keys()):
        if _comparable(name, own) != _comparable(name, wanted) and not re.search(r"^_|_(type|class)$|^auto_map", name):
            yield Difference.of(f"processor.{name}", own[name], wanted[name])


def _processor_settings(processor: Any) -> dict[str, Any]:
    parts: list[Any] = [
        processor,
        *(getattr(processor, name, None) for name in ("image_processor", "feature_extractor")),
    ]
    settings = {name: value for part in parts if hasattr(part, "to_dict") for name, value in part.to_dict().items()}
    return {name: value for name, value in _flat(settings).items() if not hasattr(value, "shape")}
