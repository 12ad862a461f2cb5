"""The reference and the inputs that fit a model which has left its library, as a graph or as an engine's dump."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from parity.checks.runtime import Signature
from parity.common.errors import InvalidArgument, suggest
from parity.common.paths import Inputs
from parity.examples.seeds import generator
from parity.hf.calling import LATENTS, input_names, is_autoencoder, is_of_transformers, main_input, outputs
from parity.hf.checkpoint import Checkpoint
from parity.hf.classes import BARE, class_for
from parity.hf.final_ops import pooled_output, with_final_ops
from parity.hf.loading import quietly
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
    lazy: bool = False

    @cached_property
    def signature(self) -> Signature:
        return self.read_signature()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if not self.original.is_of_transformers:
            return self.original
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
        if "encoder_hidden_states" in self.signature.inputs and self.original.is_of_transformers:
            raise InvalidArgument(
                "The candidate is only a decoder, since it takes encoder_hidden_states. Check the encoder's file or an "
                "export of the whole model, or call parity.check with the decoder and inputs of your own."
            )
        model, drawn = Reference(self.checkpoint, self.lazy).load(dtype)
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
        samples = Samples(self.checkpoint, self.files, has_positions, resizes=all(None in s[-2:] for s in shapes))
        if self.original.is_of_transformers or self._is_only_the_decoder:
            return samples
        # Only the first input has the size of the image, and a file that has fixed that takes no other.
        row = next(iter(self.signature.inputs.values()), ())[1:]
        fixed = tuple(size for size in row if size)
        return replace(samples, resizes=None in row[-2:], shape=fixed if row and fixed == row else None)

    @cached_property
    def _is_only_the_decoder(self) -> bool:
        """A VAE is exported as two files."""
        name, shape = next(iter(self.signature.inputs.items()), ("", ()))
        if self.original.is_of_transformers or not is_autoencoder(model := self.checkpoint.sketch()):
            return False
        channels = model.config.get("in_channels")
        return "latent" in name or name == "z" or shape[1:2] not in ((), (None,), (channels,))

    def _fitted(self, seed: int, batch: int, seq: int, padding: int, part: int) -> dict[str, torch.Tensor]:
        """Those of a diffusers or timm model. An export may take one timestep, or one table of ids, for all rows."""
        asked = self.signature.inputs
        first, text = next(iter(asked.values()), ()), asked.get("encoder_hidden_states", ())
        batch, seq = next(iter(first), None) or batch, next(iter(text[1:]), None) or seq
        inputs = self.samples(seed, batch, seq, padding * any(name.endswith("mask") for name in asked), part)
        if self._is_only_the_decoder and LATENTS not in inputs:
            with quietly():
                latents = outputs(self.checkpoint.sketch(), **{n: t.to("meta") for n, t in inputs.items()})[LATENTS]
            sizes = [fixed or size for fixed, size in zip(first, latents.shape, strict=False)]
            return {LATENTS: torch.randn(sizes, generator=generator(seed, LATENTS))}
        for name, shape in asked.items():
            if name in inputs and len(shape) == inputs[name].ndim - 1:
                inputs[name] = inputs[name][0]
            elif name in inputs and shape == (1,):
                inputs[name] = inputs[name][:1]
        return {name: tensor for name, tensor in inputs.items() if name in asked or not name.endswith("mask")}

    def inputs(
        self, seed: int, batch: int = 1, seq: int = 8, padding: int = 0, part: int = 0
    ) -> dict[str, torch.Tensor]:
        """Those that the candidate asks for, in the sizes that it has fixed, if any."""
        if not self.original.is_of_transformers:
            return self._fitted(seed, batch, seq, padding, part)
        asked = self.signature.inputs
        first = next(iter(asked.values()), ())
        fixed = (*(first if len(first) == 2 and self.samples.layout.reads_text else first[:1]), None, None)
        inputs = self.samples(seed, fixed[0] or batch, fixed[1] or seq, padding * ("attention_mask" in asked), part)
        optional = ["attention_mask", "token_type_ids", *(["decoder_input_ids"] if self._is_only_the_encoder else [])]
        return {name: tensor for name, tensor in inputs.items() if name in asked or name not in optional}

    def usable(self, model: Any, given: Inputs) -> dict[str, torch.Tensor]:
        """The inputs by name. A model swallows any keyword, and says little about ids that it does not have."""
        model = model.get_encoder() if self._is_only_the_encoder else model
        takes = input_names(model)
        inputs, main = dict(zip(takes, given.args, strict=False)) | given.kwargs, main_input(model)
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
        if not is_of_transformers(model):
            found = outputs(model, **dict(zip(input_names(model), args, strict=False)) | inputs)
            return self._held_by_file(found) if is_autoencoder(model) else found
        if "use_cache" in inspect.signature(model.forward).parameters:
            inputs["use_cache"] = any(name.startswith(("present", "past")) for name in self.signature.outputs)
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | inputs
        return with_final_ops(model(*args, **inputs), named, self.signature, self.pooling)

    def _held_by_file(self, found: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A file of a VAE with one output has the image or the latents, whatever it calls them. Their channels tell."""
        shape, *others = self.signature.outputs.values()
        fitting = [name for name, tensor in found.items() if shape[1:2] == tensor.shape[1:2]]
        names = [name for name in fitting if name in self.signature.outputs] or fitting[-1:]
        return found if others or not names else {names[0]: found[names[0]]}
