"""Holds a file's metadata against the original's config."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from parity.adapter import Difference, Gap
from parity_gguf.files import File

# What each setting is, its keys in the file, and the names that configs have for it.
_SETTINGS = (
    ("the norms' epsilon", ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
     ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")),
    ("the number of layers", ("block_count",), ("num_hidden_layers",)),
    ("the width", ("embedding_length",), ("hidden_size",)),
    ("the number of heads", ("attention.head_count",), ("num_attention_heads",)),
    ("the number of key-value heads", ("attention.head_count_kv", "attention.head_count"), ("num_key_value_heads",)),
    ("the size of a head", ("attention.key_length",), ("qk_head_dim", "head_dim")),
    ("the number of experts", ("expert_count",), ("num_local_experts", "num_experts", "n_routed_experts")),
    ("the number of experts for a token", ("expert_used_count",), ("num_experts_per_tok",)),
)  # fmt: skip
# llama.cpp works these out, or has them built in for some architectures. The arithmetic shows whether rightly.
_IMPLIED = ("qk_head_dim", "head_dim", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
# A file that lacks one of these has no such limit.
_LIMITS = {"attn_logit_softcapping": "attention's soft cap", "final_logit_softcapping": "the logits' soft cap"}
_YARN = {"original_max_position_embeddings": "original_context_length", "factor": "factor"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
_USUAL_BASE = 10000.0
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def setting_differences(file: File, model: Any) -> Iterator[Difference | Gap]:
    config = model.config.get_text_config(decoder=True)
    for what, keys, names in _SETTINGS:
        own = next((value for key in keys if (value := file.setting(key)) is not None), None)
        name = next((name for name in names if getattr(config, name, None) is not None), None)
        # Latent attention is stored as one wide head, which the config does not describe.
        is_latent = "head" in what and file.setting("attention.kv_lora_rank")
        if name and not is_latent and (own is not None or name not in _IMPLIED):
            extra = file.setting("nextn_predict_layers", 0) if "block_count" in keys else 0
            yield from _compare(name, what, own - extra if own and extra else own, getattr(config, name))
    for name, what in _LIMITS.items():
        yield from _compare(name, what, file.setting(name) or None, getattr(config, name, None))
    positions = getattr(config, "max_position_embeddings", None)
    yield from _window(file, config, positions or math.inf)
    yield from _rotary(file, model, getattr(config, "rope_parameters", None) or {})
    if positions and file.setting("context_length", positions) != positions:
        how = f"is {file.setting('context_length')}, and the original's is {positions}"
        yield Difference("config.max_position_embeddings", how, fault=False)


def _compare(name: str, what: str, own: Any, wanted: Any) -> Iterator[Difference]:
    """The file keeps numbers in float32, and may repeat one for each layer."""
    own, wanted = (value[0] if isinstance(value, list) and len({*value}) == 1 else value for value in (own, wanted))
    are_numbers = all(isinstance(value, int | float) for value in (own, wanted))
    if not (math.isclose(own, wanted, rel_tol=1e-6) if are_numbers else own == wanted):
        shown = ["not set" if v is None else f"{v:.7g}" if isinstance(v, float) else v for v in (own, wanted)]
        yield Difference(f"config.{name}", f"({what}) is {shown[0]}, and the original's is {shown[1]}")


def _window(file: File, config: Any, positions: float) -> Iterator[Difference]:
    kinds = getattr(config, "layer_types", None)
    slides = [kind == "sliding_attention" for kind in kinds or ()]
    wanted = getattr(config, "sliding_window", None) if any(slides) or not kinds else None
    own, wanted = (w if w and w < positions else None for w in (file.setting("attention.sliding_window"), wanted))
    # Some converters copy a window that no layer has, and llama.cpp leaves that unused too.
    if wanted or own != getattr(config, "sliding_window", None):
        yield from _compare("sliding_window", "the attention window", own, wanted)
    if wanted and kinds and (pattern := file.setting("attention.sliding_window_pattern")):
        if not isinstance(pattern, list):  # Of so many layers, the first or the last has no window.
            pattern = [n % pattern != (pattern - 1 if slides[0] else 0) for n in range(len(slides))]
        yield from _compare("layer_types", "the layers with a window", pattern, slides)


def _rotary(file: File, model: Any, parameters: Mapping[str, Any]) -> Iterator[Difference | Gap]:
    local, parameters = parameters.get("sliding_attention") or {}, parameters.get("full_attention", parameters) or {}
    if (base := parameters.get("rope_theta")) is None:
        return
    yield from _compare("rope_theta", "the rotary base", file.setting("rope.freq_base", _USUAL_BASE), base)
    if own := local and file.setting("rope.freq_base_swa"):
        yield from _compare("rope_theta", "the rotary base of the layers with a window", own, local["rope_theta"])
    kind = parameters.get("rope_type", "default")
    factor = file.setting("rope.scaling.factor") or file.setting("rope.scale_linear") or 1.0
    own_kind = file.setting("rope.scaling.type", "linear")
    if "yarn" in (kind, own_kind):
        yield from _compare("rope_parameters.rope_type", "the rotary scaling", own_kind * (factor != 1) or None, kind)
        for name, key in _YARN.items() if kind == own_kind else ():
            own = file.setting(f"rope.scaling.{key}")
            yield from _compare(f"rope_parameters.{name}", "of the rotary scaling", own, parameters.get(name, own))
        for name, usual in _YARN_DEFAULTS.items() if kind == own_kind else ():
            own = file.setting(f"rope.scaling.yarn_{name}", usual)
            yield from _compare(f"rope_parameters.{name}", "of the rotary scaling", own, parameters.get(name) or usual)
    elif kind == "longrope":
        name, own = "original_max_position_embeddings", file.setting("rope.scaling.original_context_length")
        yield from _compare(name, "where the long rotary factors begin", own, parameters.get(name, own))
        for length in ("short", "long"):
            wanted_factors = torch.tensor(parameters[f"{length}_factor"])
            yield from _factors(_factors_in(file, f"rope_factors_{length}.weight"), wanted_factors)
    elif (frequencies := _frequencies(model)) is None:
        yield Gap.unavailable("config.rope_parameters", "the reference keeps no table of its rotary frequencies")
    else:
        channels = 2 * len(frequencies)
        own_channels = file.setting("rope.dimension_count", channels)
        yield from _compare("rope_parameters", "the rotated channels of a head", own_channels, channels)
        plain = base ** -(torch.arange(len(frequencies), dtype=torch.float64) / len(frequencies))
        own_factors = _factors_in(file, "rope_freqs.weight") * (1.0 if own_kind == "none" else factor)
        yield from _factors(own_factors, plain / frequencies)


def _frequencies(model: Any) -> torch.Tensor | None:
    tables = {name.rpartition(".")[2]: table for name, table in model.named_buffers()}
    table: torch.Tensor | None = tables.get("full_attention_inv_freq", tables.get("inv_freq"))
    return None if table is None else table.cpu()


def _factors_in(file: File, name: str) -> torch.Tensor:
    return file.tensors[name].values()[0] if name in file.tensors else torch.ones(1)


def _factors(own: torch.Tensor, wanted: torch.Tensor) -> Iterator[Difference]:
    """By how much each frequency is slowed. Its effect shows only at positions that no example reaches."""
    subject, what = "config.rope_parameters", "(the rotary scaling)"
    if len(own) not in (1, len(wanted)):
        yield Difference(subject, f"{what} has {len(own)} factors, and the original's has {len(wanted)}")
        return
    # A model that was cast as a whole has rounded its table to half precision.
    own, wanted = own.expand(len(wanted)).clamp(max=1e20), wanted.clamp(max=1e20)
    for n in (~torch.isclose(own, wanted.to(own), rtol=2**-7)).nonzero()[-1:, 0].tolist():
        yield Difference(subject, f"{what} slows frequency {n} by {own[n]:.4g}, and the original's by {wanted[n]:.4g}")
