"""Writes a transformers model as a GGUF file, so that faults can be planted in it before it is saved."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gguf
import torch

_ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "gemma2": "gemma2"}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def interleaved(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Within each head, the rows of the two halves in turn."""
    halves = weight.view(heads, -1, weight.shape[1]).chunk(2, dim=1)
    return torch.stack(halves, dim=2).view(weight.shape)


@dataclass
class Conversion:
    architecture: str
    metadata: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of(cls, model: Any, tokenizer: Any = None, pre: str = "gpt-2") -> Self:
        config, kind = model.config, _ARCHITECTURES[model.config.model_type]
        settings = {key: value for key, name in _KEYS.items() if (value := getattr(config, name, None))}
        settings["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
        metadata = {f"{kind}.{key}": value for key, value in settings.items()} | _vocabulary(tokenizer, pre)
        architecture = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
        names, tensors = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
        for name, parameter in model.named_parameters():
            weight = parameter.detach().float()
            if name.endswith("gate_up_proj"):
                for part, half in zip(("gate", "up"), weight.chunk(2, dim=1), strict=True):
                    tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
                continue
            if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = interleaved(weight, len(weight) // config.head_dim)
            own = f"{names[name.removesuffix('.weight')]}.weight"
            tensors[own] = weight + 1 if kind == "gemma2" and weight.ndim == 1 else weight
        return cls(kind, metadata, tensors)

    def changed(self, **changes: Any) -> Self:
        """A copy with other tensors or metadata. None leaves one out."""
        parts = [dict(self.metadata), dict(self.tensors)]
        for name, value in changes.items():
            parts[name.endswith(".weight")][name] = value
        return type(self)(self.architecture, *({k: v for k, v in part.items() if v is not None} for part in parts))

    def save(self, path: Path, kind: str = "F16", **options: Any) -> Path:
        """`kind` is one of the types that the package gguf can write. The `options` are its writer's."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            own_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, own_type)
        for name, tensor in self.tensors.items():
            own = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or "gate_inp" in name else kind]
            writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), own), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _vocabulary(tokenizer: Any, pre: str) -> dict[str, Any]:
    """That of a byte-level BPE."""
    if tokenizer is None:
        return {"tokenizer.ggml.model": "none"}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.get_added_vocab()
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [int(gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL) for token in tokens],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    template = {"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | template


def quantized(file: Path, kind: str, *options: str) -> Path:
    """By the llama-quantize on PATH."""
    target = file.with_name(f"{file.stem}-{kind}.gguf")
    subprocess.run(["llama-quantize", *options, file, target, kind], check=True, capture_output=True)
    return target
