"""The reference and the inputs that fit a text model which has left transformers, as a graph or as an engine's dump."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from parity.errors import InvalidArgument
from parity.examples.seeds import generator
from parity.hf.checkpoint import EAGER, Checkpoint
from parity.hf.loading import import_transformers
from parity.hf.sides import Prompts
from parity.results.text import listing
from parity.running.backend import Signature

_CAUSAL, _BARE = "AutoModelForCausalLM", "AutoModel"


@dataclass(frozen=True)
class Exported:
    """`read_signature` says what the candidate takes and gives. It is called only once that is needed."""

    original: Checkpoint
    read_signature: Callable[[], Signature]

    @cached_property
    def signature(self) -> Signature:
        return self.read_signature()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return replace(self.original, auto_class=self._fitting_class())

    def _fitting_class(self) -> str:
        """A candidate that ends in hidden states was made from the bare model, and any other from one with a head."""
        transformers, config = import_transformers(), replace(self.original, auto_class=_BARE).config()
        if config.is_encoder_decoder or not hasattr(text := config.get_text_config(), "vocab_size"):
            raise InvalidArgument(
                f"{self.original.name} is a {config.model_type!r} model, and the command can make inputs for a file "
                "only if it holds a text encoder or a causal LM. Call parity.check with inputs of your own."
            )
        name, shape = next(iter(self.signature.outputs.items()))
        named = {"logits" in name for name in self.signature.outputs}
        width = shape[-1] if shape else None
        if True not in named and ("hidden" in name or "embedding" in name or width == getattr(text, "hidden_size", 0)):
            return _BARE
        own = next((name for name in config.architectures or () if hasattr(transformers, name)), None)
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        bare = transformers.MODEL_MAPPING.get(type(config), None)
        if own and own not in (getattr(kind, "__name__", "") for kind in (causal, bare)):
            return str(own)
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        return "AutoModelForMaskedLM" if is_masked else _CAUSAL

    def reference(self, dtype: torch.dtype | None) -> Any:
        model, faults = self.checkpoint.load(dtype, **EAGER, use_kernels=False)
        # A checkpoint that was trained with another head has no pooler, and its export has none either.
        if any(name.startswith("pooler.") for name in faults):
            model.pooler, faults = None, {name: how for name, how in faults.items() if not name.startswith("pooler.")}
        if faults:
            raise InvalidArgument(
                f"The candidate gives {listing(list(self.signature.outputs))}, which takes a {type(model).__name__}, "
                f"but in {self.original.name} {listing([f'{name} {how}' for name, how in faults.items()])}. Name the "
                "checkpoint that it was made from."
            )
        return model

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.checkpoint)

    def inputs(self, batch: int, seq: int, padding: int, seed: int) -> dict[str, torch.Tensor]:
        """Those that the candidate asks for, in the sizes that it has fixed, if any."""
        asked = self.signature.inputs
        fixed = (*next(iter(asked.values()), ()), None, None)
        batch, seq = fixed[0] or batch, fixed[1] or seq
        inputs = self._prompts(batch, seq, padding if "attention_mask" in asked else 0, seed)
        mask = inputs.pop("attention_mask")
        if "attention_mask" in asked:
            inputs["attention_mask"] = mask if self.checkpoint.auto_class == _CAUSAL else mask.flip(1)
        if "token_type_ids" in asked:
            kinds = getattr(self.checkpoint.config(), "type_vocab_size", 1) or 1
            inputs["token_type_ids"] = torch.randint(kinds, mask.shape, generator=generator(seed, "token_type_ids"))
        if "position_ids" in asked:
            inputs["position_ids"] = (inputs.get("attention_mask", mask).cumsum(1) - 1).clamp(min=0)
        return inputs

    def call(self, model: Any, *args: Any, **inputs: Any) -> Any:
        """A cache is compared only where the candidate returns one."""
        if "use_cache" in inspect.signature(model.forward).parameters:
            inputs["use_cache"] = any(name.startswith(("present", "past")) for name in self.signature.outputs)
        return model(*args, **inputs)
