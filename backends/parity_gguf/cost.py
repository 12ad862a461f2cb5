"""What a file's format costs, whether or not the file is right. No engine is needed for that."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from parity.adapter import TEXT, Model, divergence, revised
from parity_gguf.pairing import Pairing, with_parameters

_MOST_LAYERS = 5


def original_run(original: Model, tokenizer: Any, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of a fixed text, and the original's logits for them in float32."""
    ids = _text_for(original.modules[""], tokenizer, seed)
    with revised(original, lambda _, weight: weight, torch.float32) as widened:
        return ids, _logits(widened, ids)


def cost_of_format(stored: Model, pairing: Pairing, ids: torch.Tensor, wanted: torch.Tensor) -> dict[str, Any]:
    """`stored` differs from the original only in having the file's weights."""
    losses: dict[str, float] = {}

    def measure(name: str, originals: Mapping[str, torch.Tensor], module: Any, args: Any, output: Any) -> None:
        """The share of a module's output that its own weights lose."""
        widened = {key: weight.to(args[0]) for key, weight in originals.items()}
        exact = with_parameters(module, widened).forward(*args)
        if torch.is_tensor(exact) and exact.shape == output.shape and (error := (output - exact).norm()):
            losses[name] = float(error / exact.norm())

    with contextlib.ExitStack() as hooks:
        for name in {source.module for source in pairing.sources if pairing.weights[source.weight].ndim > 1}:
            if not isinstance(module := stored.modules[name], torch.nn.Embedding):
                own = {key: pairing.weights[f"{name}.{key}"] for key, _ in module.named_parameters(recurse=False)}
                hooks.enter_context(module.register_forward_hook(partial(measure, name, own), prepend=True))
        logits = _logits(stored, ids)
    most = dict(sorted(losses.items(), key=lambda item: -item[1])[:_MOST_LAYERS])
    return {**divergence(wanted[:, : logits.shape[1]], logits), "layers_that_lose_most": most}


def _text_for(model: Any, tokenizer: Any, seed: int) -> torch.Tensor:
    config = model.config.get_text_config(decoder=True)
    drawn = torch.randint(config.vocab_size, (128,), generator=torch.Generator().manual_seed(seed))
    ids = drawn if tokenizer is None else torch.tensor(tokenizer(TEXT)["input_ids"])
    return ids[None, : getattr(config, "max_position_embeddings", None)]


def _logits(side: Model, ids: torch.Tensor) -> torch.Tensor:
    with torch.no_grad(), side.borrowed(read_only=list(side.parameters.values())):
        side.set_mode(False)
        device = next((weight.device for weight in side.parameters.values() if not weight.is_meta), ids.device)
        logits: torch.Tensor = side.modules[""](input_ids=ids.to(device), use_cache=False).logits[0].cpu()
    return logits
