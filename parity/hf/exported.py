"""The reference and the inputs that fit a model which has left transformers, as a graph or as an engine's dump."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from parity.checks.runtime import Signature
from parity.common.errors import InvalidArgument, suggest
from parity.common.paths import Inputs
from parity.hf.checkpoint import Checkpoint
from parity.hf.classes import BARE, class_for
from parity.hf.final_ops import pooled_output, with_final_ops
from parity.hf.pooling import Pooling
from parity.hf.samples import Samples
from parity.hf.sides import Reference
from parity.results.text import listing


@dataclass(frozen=True)
class Exported:
    """`read_signature` says what the candidate takes and gives. It is called only once that is needed."""

    original: Checkpoint
    read_signature: Callable[[], Signature]
    files: tuple[str, ...] = ()

    @cached_property
    def signature(self) -> Signature:
        return self.read_signature()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return replace(self.original, model_class=self.original.model_class or self._fitting_class())

    @cached_property
    def pooling(self) -> Pooling | None:
        return Pooling.declared_by(self.original)

    @property
    def may_pool_in_any_way(self) -> bool:
        return (
            self.pooling is None and self.checkpoint.class_name == BARE and bool(pooled_output(self.signature, False))
        )

    def _fitting_class(self) -> str:
        """A candidate that ends in hidden states was made from the bare model, and any other from one with a head."""
        config, (name, shape) = self.original.config(), next(iter(self.signature.outputs.items()))
        has_logits = any("logits" in name for name in self.signature.outputs)
        is_wide = bool(shape) and shape[-1] == getattr(config.get_text_config(), "hidden_size", 0)
        if not has_logits and ("hidden" in name or "embedding" in name or is_wide):
            return BARE
        config.architectures = [name for name in config.architectures or () if "For" in name or "Head" in name]
        return class_for(config, None)

    @cached_property
    def _is_only_the_encoder(self) -> bool:
        has_encoder = getattr(self.checkpoint.config(), "is_encoder_decoder", False)
        gives_logits = any("logits" in name or "pred" in name for name in self.signature.outputs)
        return has_encoder and not gives_logits and "decoder_input_ids" not in self.signature.inputs

    def reference(self, dtype: torch.dtype | None) -> Any:
        if "encoder_hidden_states" in self.signature.inputs:
            raise InvalidArgument(
                "The candidate is only a decoder, since it takes encoder_hidden_states. Check the encoder's file or an "
                "export of the whole model, or call parity.check with the decoder and inputs of your own."
            )
        model, drawn = Reference(self.checkpoint).load(dtype)
        # A checkpoint that was trained with another head has no pooler, and its export has none either.
        if any(name.startswith("pooler.") for name in drawn):
            model.pooler = None
        if drawn := [name for name in drawn if not name.startswith("pooler.") and "." in name and "mask" not in name]:
            raise InvalidArgument(
                f"The candidate gives {listing(list(self.signature.outputs))}, which takes a {type(model).__name__}, "
                f"but {self.original.name} lacks {listing(drawn)}. Name the checkpoint that it was made from."
            )
        return model.get_encoder() if self._is_only_the_encoder else model

    @cached_property
    def samples(self) -> Samples:
        shapes = [shape for shape in self.signature.inputs.values() if len(shape) > 2]
        has_positions = "position_ids" in self.signature.inputs
        return Samples(self.checkpoint, self.files, has_positions, resizes=all(None in s[-2:] for s in shapes))

    def inputs(
        self, seed: int, batch: int = 1, seq: int = 8, padding: int = 0, part: int = 0
    ) -> dict[str, torch.Tensor]:
        """Those that the candidate asks for, in the sizes that it has fixed, if any."""
        asked = self.signature.inputs
        first = next(iter(asked.values()), ())
        fixed = (*(first if len(first) == 2 and self.samples.layout.reads_text else first[:1]), None, None)
        inputs = self.samples(seed, fixed[0] or batch, fixed[1] or seq, padding * ("attention_mask" in asked), part)
        optional = ["attention_mask", "token_type_ids", *(["decoder_input_ids"] if self._is_only_the_encoder else [])]
        return {name: tensor for name, tensor in inputs.items() if name in asked or name not in optional}

    def usable(self, model: Any, given: Inputs) -> dict[str, torch.Tensor]:
        """The inputs by name. A model swallows any keyword, and says little about ids that it does not have."""
        model = model.get_encoder() if self._is_only_the_encoder else model
        parameters = inspect.signature(model.forward).parameters
        takes = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        inputs, main = dict(zip(takes, given.args, strict=False)) | given.kwargs, model.main_input_name
        for name in [name for name in inputs if name not in takes]:
            unknown = f"The dump holds input.{name}, which {self.original.name} does not take."
            if main not in inputs and "inputs_embeds" not in inputs:
                raise InvalidArgument(f"{unknown} Save its main input as input.{main}.")
            raise InvalidArgument(f"{unknown} Rename it, or leave it out. {suggest(name, takes)}")
        for name, size in (("input_ids", "vocab_size"), ("token_type_ids", "type_vocab_size")):
            ids, count = inputs.get(name), getattr(model.config, size, 0)
            if ids is None or not count:
                continue
            if ids.is_floating_point() or not ids.numel() or int(ids.min()) < 0 or int(ids.max()) >= count:
                raise InvalidArgument(
                    f"In the dump, {name} must hold integers from 0 to {count - 1}, since that is all that "
                    f"{self.original.name} has. Save them as integers, and see that the engine has the same vocabulary."
                )
        return inputs

    def call(self, model: Any, *args: Any, **inputs: Any) -> Any:
        """A cache is compared only where the candidate returns one."""
        if "use_cache" in inspect.signature(model.forward).parameters:
            inputs["use_cache"] = any(name.startswith(("present", "past")) for name in self.signature.outputs)
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | inputs
        return with_final_ops(model(*args, **inputs), named, self.signature, self.pooling)
