"""Find out whether a transformers model can be decoded step by step."""

from typing import Any

import torch

from parity.common.errors import RunError
from parity.common.paths import Inputs
from parity.hf.calling import outputs
from parity.hf.loading import headline, import_transformers
from parity.suite.case import STEPPING
from parity.trace import stepping
from parity.trace.transformers_cache import step

# Sums in another order may change the earlier logits, but by less than this share of the change in the later ones.
_UNMOVED = 1e-4


@torch.no_grad()
def unfit_checks(model: Any, inputs: Inputs) -> dict[str, str]:
    """Which of `decode` and `generate` do not apply to `model`, and why. A crash in a step is for them to report."""
    kind, unfit = type(model).__name__, dict[str, str]()
    output = outputs(model, **inputs.kwargs)
    try:
        stepping.per_token(output, tuple(stepping.sequence_of(inputs)[1].shape[:2]))
    except RunError:
        return dict.fromkeys(sorted(STEPPING), f"{kind} does not return one row of logits for each token")
    try:
        step(model, None, **inputs.kwargs)
    except Exception as error:
        unfit |= {"decode": f"{kind} returns no cache"} if isinstance(error, RunError) else {}
    if type(model).generate is not import_transformers().GenerationMixin.generate:
        try:
            stepping.generate(model, None, stepping.prompts_of(inputs, batched=False)["alone"])
        except Exception as error:
            unfit["generate"] = f"{kind} has a generate of its own, which takes no plain prompt ({headline(error)})"
    return unfit


def looks_ahead(model: Any, vocab: int) -> bool:
    """Whether a token changes the logits before it, as in an encoder. No cache could give those."""
    ids = torch.arange(3, 11).view(1, -1) % vocab
    other = torch.cat([ids[:, :4], (ids[:, 4:] + 17) % vocab], 1)
    with torch.no_grad():
        one, two = (model(input_ids=row, use_cache=False).logits for row in (ids, other))
    moved = (one - two).abs()
    return bool(moved[:, :4].max() > _UNMOVED * moved[:, 4:].max())
