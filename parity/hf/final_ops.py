"""The ways in which an engine commonly ends a model that transformers' own class leaves to its caller."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from parity.checks.runtime import Signature
from parity.hf.pooling import Pooling
from parity.matching.output_pairing import OF_LAST_TOKEN
from parity.matching.outputs import POOLED

_USUAL = {"first_token": "cls", "mean_of_tokens": "mean", "final_token": "lasttoken"}


def with_final_ops(output: Any, inputs: Mapping[str, Any], signature: Signature, declared: Pooling | None) -> Any:
    """`output`, with the last token's logits or with a pooled embedding if the candidate's `signature` has such.

    That is the pooling that the checkpoint has `declared`. Without one, the candidate may give any of the usual ones.
    """
    if not isinstance(output, Mapping):
        return output
    logits, hidden, tokens = output.get("logits"), output.get("last_hidden_state"), inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    if logits is not None and logits.ndim == 3 and tokens is not None and logits.shape[:2] == tokens.shape:
        if _has_one_token(signature, logits.shape):
            return {**output, f"logits{OF_LAST_TOKEN}": Pooling(("lasttoken",))(logits, _real_tokens(logits, mask))}
    elif hidden is not None and hidden.ndim == 3 and (name := pooled_output(signature, declared is not None, output)):
        real = _real_tokens(hidden, mask)
        if declared is not None:
            return {**output, name: declared(hidden, real)} if declared.can_be_computed else output
        usual = {f"{kind}{POOLED}": Pooling((mode,))(hidden, real) for kind, mode in _USUAL.items()}
        return {**output, **usual, **{f"normalized_{kind}": F.normalize(one, dim=-1) for kind, one in usual.items()}}
    return output


def _has_one_token(signature: Signature, wanted: torch.Size) -> bool:
    """An axis for the tokens whose size is left open may hold any number of them."""
    rows, _, width = wanted
    shape = next((own for name, own in signature.outputs.items() if "logits" in name or name == "output"), ())
    return shape in [(width,), *((batch, *one, width) for batch in (rows, None) for one in ((), (1,)))]


def pooled_output(signature: Signature, is_declared: bool, own: Collection[str] = ()) -> str | None:
    """The candidate's output that has one vector for each text, if that is not among the model's `own`.

    Unless the checkpoint declares a pooling, its name must say so. Any other name may stand for the model's own
    pooler, which a plain first token must not pass for.
    """
    rows = {shape[0] for shape in signature.inputs.values() if len(shape) > 1} | {None}
    for name, shape in signature.outputs.items():
        has_one_each = len(shape) == 1 or (len(shape) == 2 and shape[0] in rows)
        says_so = re.search("sentence|embed|mean|cls", name.lower()) and len(shape) in (1, 2)
        if (says_so or (is_declared and has_one_each)) and name not in own and not re.search("token_emb|pooler", name):
            return name
    return None


def _real_tokens(values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None or mask.shape != values.shape[:2]:
        return torch.ones(values.shape[:2], dtype=torch.bool, device=values.device)
    return mask.bool()
