"""The ways in which an engine commonly ends a model that transformers' own class leaves to its caller."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from parity.compare.outputs import OF_LAST_TOKEN
from parity.running.backend import Signature


def with_endings(output: Any, inputs: Mapping[str, Any], signature: Signature) -> Any:
    """`output`, with the last token's logits or with pooled embeddings if the candidate's `signature` has such."""
    if not isinstance(output, Mapping):
        return output
    logits, hidden, tokens = output.get("logits"), output.get("last_hidden_state"), inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    if logits is not None and logits.ndim == 3 and tokens is not None and logits.shape[:2] == tokens.shape:
        if _has_one_token(signature, logits.shape):
            return {**output, f"logits{OF_LAST_TOKEN}": _last(logits, _real_tokens(logits, mask))}
    elif hidden is not None and hidden.ndim == 3 and any(_is_pooled(*own, output) for own in signature.outputs.items()):
        real = _real_tokens(hidden, mask)
        mean = (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        pooled = {"first_token": hidden[:, 0], "mean_of_tokens": mean, "final_token": _last(hidden, real)}
        return {**output, **pooled, **{f"normalized_{name}": F.normalize(one, dim=-1) for name, one in pooled.items()}}
    return output


def _has_one_token(signature: Signature, due: torch.Size) -> bool:
    """An axis for the tokens whose size is left open may hold any number of them."""
    rows, _, width = due
    shape = next((own for name, own in signature.outputs.items() if "logits" in name or name == "output"), ())
    return shape in [(width,), *((batch, *one, width) for batch in (rows, None) for one in ((), (1,)))]


def _is_pooled(name: str, shape: tuple[int | None, ...], output: Mapping[str, Any]) -> bool:
    """Any other name may stand for the model's own pooler, which a plain first token must not pass for."""
    says_so = re.search("sentence|embed|mean|cls", name.lower()) and not re.search("token_emb|pooler", name.lower())
    return bool(says_so) and len(shape) in (1, 2) and name not in output


def _real_tokens(values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None or mask.shape != values.shape[:2]:
        return torch.ones(values.shape[:2], dtype=torch.bool, device=values.device)
    return mask.bool()


def _last(values: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    rows, positions = (torch.arange(size, device=values.device) for size in real.shape)
    return values[rows, (real * positions).amax(1)]
