"""Find out whether a transformers model can be decoded step by step."""

from typing import Any

import torch

from parity.errors import RunError
from parity.execution.transformers_cache import step

# Sums in another order may change the earlier logits, but by less than this share of the change in the later ones.
_UNMOVED = 1e-4


def hands_out_its_cache(model: Any) -> bool:
    try:
        with torch.no_grad():
            step(model, None, input_ids=torch.tensor([[1, 2]]))
    except Exception as error:
        # Any other error is for the check to report.
        return not isinstance(error, RunError)
    return True


def looks_ahead(model: Any, vocab: int) -> bool:
    """Whether a token changes the logits before it, as in an encoder. No cache could give those."""
    ids = torch.arange(3, 11).view(1, -1) % vocab
    other = torch.cat([ids[:, :4], (ids[:, 4:] + 17) % vocab], 1)
    with torch.no_grad():
        one, two = (model(input_ids=row, use_cache=False).logits for row in (ids, other))
    moved = (one - two).abs()
    return bool(moved[:, :4].max() > _UNMOVED * moved[:, 4:].max())
