"""The inputs of a named model: from the user's files, from its own processor, or else from its config."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from parity.common.errors import InvalidArgument, suggest
from parity.hf import processing
from parity.hf.checkpoint import Checkpoint
from parity.hf.given import Batch, batches_in
from parity.hf.input_layouts import IMAGE, InputLayout, Medium, Tensors
from parity.hf.loading import headline, quietly
from parity.hf.texts import Text
from parity.results.text import listing

MOST_ROWS = 3
"""The largest batch."""


@dataclass(frozen=True)
class Samples:
    checkpoint: Checkpoint
    files: tuple[str, ...] = ()
    with_positions: bool = False
    """Count a causal LM's positions from each row's first real token, as generation does."""
    resizes: bool = True
    are_prompts: bool = True
    """Whether a model that generates can continue these texts. Only then are they padded on the left."""
    shape: tuple[int, ...] | None = None
    """That of each row of the main input, if only one will do."""

    def __getstate__(self) -> dict[str, Any]:
        """Workers get their inputs ready made, and have no use for a processor."""
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def __call__(self, seed: int, batch: int = 1, seq: int = 8, padding: int = 0, part: int = 0) -> Tensors:
        """With `files`, the example is that `part` of them, whatever the sizes."""
        with quietly():
            inputs = self._given(self.batches[part], seed) if self.files else self._drawn(batch, seq, padding, seed)
        if self.with_positions and self.checkpoint.is_causal and {"position_ids"} <= self.layout.takes - inputs.keys():
            mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return inputs

    @cached_property
    def batches(self) -> list[Batch]:
        return batches_in(self.files, MOST_ROWS)

    @cached_property
    def notes(self) -> list[str]:
        """Where the inputs come from, if that is not what one would expect."""
        return []

    @cached_property
    def _tokenizer(self) -> Any:
        return self.checkpoint.tokenizer()

    @cached_property
    def _named_layout(self) -> InputLayout:
        checkpoint = self.checkpoint
        with quietly():
            layout = InputLayout.of(
                checkpoint.sketch(), Text.of(checkpoint.config(), self._tokenizer, checkpoint.is_causal)
            )
        if layout.reads_text and layout.text.ids is None and not (checkpoint.tiny or self.files):
            self.notes.append("Token ids were drawn, since the model has no tokenizer that fits it.")
        if "image_rotary_emb" in layout.takes and not self.files:
            self.notes.append("No image_rotary_emb was given, since only the model's pipeline can compute it.")
        layout = replace(layout, generates=layout.generates and self.are_prompts)
        return replace(layout, medium_name=None, reads_text=True, token_types=0) if checkpoint.is_causal else layout

    @cached_property
    def _processor(self) -> Any:
        layout = self._named_layout
        if layout.medium_name is None or layout.conditions or self.shape or self.checkpoint.tiny:
            return None
        try:
            with quietly():
                processor = self.checkpoint.processor()
                made = processor and processing.processed(processor, processing.made_up(layout, 2, 4, 1, 0), layout)
        except Exception as error:
            self.notes.append(f"{layout.medium_name} was drawn, since its processor does not run: {headline(error)}")
            return None
        if not made or layout.medium_name not in made:
            self.notes.append(f"{layout.medium_name} was drawn, since the model has no processor for it.")
            return None
        return processor

    @cached_property
    def layout(self) -> InputLayout:
        layout = self._named_layout
        if self.shape is not None and not self.files:
            return replace(layout, medium=Medium(str(layout.medium_name), (self.shape,)))
        are_tensors = self.files and all(rows.tensors for rows in self.batches)
        if are_tensors or (layout.medium_name is None and layout.reads_text):
            return layout
        with quietly():
            if self._processor is not None:
                made = processing.processed(self._processor, processing.made_up(layout, 1, 4, 0, 0), layout)
                if made.keys() != {IMAGE} or not self.resizes:
                    return layout
                layout = replace(layout, medium=Medium(IMAGE, (tuple(made[IMAGE].shape[1:]),)))
                return layout.resizable(self.checkpoint.sketch(runnable=True))
            try:
                layout = layout.fitted(self.checkpoint.sketch(runnable=True))
            except InvalidArgument as error:
                raise InvalidArgument(
                    f"No inputs can be made for {self.checkpoint.name}, since {error}. Save some by name in a "
                    ".safetensors file, and give that with --inputs." + "".join(f"\n{note}" for note in self.notes)
                ) from None
        assert layout.medium is not None
        return (
            layout if self.resizes else replace(layout, medium=replace(layout.medium, shapes=layout.medium.shapes[:1]))
        )

    def _drawn(self, batch: int, seq: int, padding: int, seed: int) -> Tensors:
        layout = self.layout
        if self._processor is None:
            return layout(batch, seq, padding, seed)
        inputs = processing.processed(self._processor, processing.made_up(layout, batch, seq, padding, seed), layout)
        if layout.medium is not None:
            size = layout.medium.shape_for(batch, seq)[-2:]
            inputs[IMAGE] = inputs[IMAGE][..., : size[0], : size[1]].contiguous()
        if layout.reads_text and "input_ids" not in inputs:
            inputs |= layout.texts(batch, seq, padding, seed)
        return layout.completed(inputs, batch, seq, seed)

    def _given(self, rows: Batch, seed: int) -> Tensors:
        if rows.tensors:
            return self._given_tensors(rows, seed)
        layout, name = self.layout, self.checkpoint.name
        if layout.conditions:
            file = next(iter(rows.files.values()))[0]
            raise InvalidArgument(f"{name} takes only tensors, and not {file}. Give those in a .safetensors file.")
        medium = {IMAGE: "images", None: None}.get(layout.medium_name, "sounds")
        kinds = [kind for kind in (("texts" if layout.reads_text else ""), medium) if kind]
        for kind, files in rows.files.items():
            if kind not in kinds:
                raise InvalidArgument(f"{files[0]} holds {kind}, but {name} takes {' and '.join(kinds)}. Give those.")
            if (layout.text.ids if kind == "texts" else self._processor) is None or layout.has_choices:
                lacks = "tokenizer" if kind == "texts" else "processor"
                why = "a tiny model has none" if self.checkpoint.tiny else f"{name} has none that fits its inputs"
                raise InvalidArgument(f"{files[0]} needs a {lacks}, and {why}. Give tensors in a .safetensors file.")
        spare = processing.made_up(layout, len(rows), 8, 0, seed)
        rows = replace(rows, **{kind: getattr(rows, kind) or getattr(spare, kind) for kind in kinds})
        try:
            if self._processor is not None:
                inputs = processing.processed(self._processor, rows, layout)
            else:
                inputs = layout.medium.drawn(len(rows), 8, seed) if layout.medium else {}
            if layout.reads_text and "input_ids" not in inputs:
                inputs |= processing.tokenized(self._tokenizer, rows.texts, layout, self._most_tokens)
                if inputs["input_ids"].shape[1] == self._most_tokens and not self.notes:
                    self.notes.append(f"Long texts were cut to the model's {self._most_tokens} tokens.")
        except Exception as error:
            used = listing([file for own in rows.files.values() for file in own])
            raise InvalidArgument(f"The processor of {name} cannot use {used}. {headline(error)}") from None
        return layout.completed(inputs, len(rows), 8, seed)

    @cached_property
    def _most_tokens(self) -> int | None:
        """Generation needs room for a few more."""
        positions = getattr(self.checkpoint.config().get_text_config(), "max_position_embeddings", None)
        limits = [limit for limit in (positions, self._tokenizer.model_max_length) if limit and 0 < limit < 2**24]
        return min(limits) - 4 * self.layout.generates if limits else None

    def _given_tensors(self, rows: Batch, seed: int) -> Tensors:
        layout, (file,) = self._named_layout, rows.files["tensors"]
        main, inputs = "input_ids" if layout.reads_text else str(layout.medium_name), {}
        main = layout.image_argument if main == IMAGE else main
        for key, tensor in rows.tensors.items():
            name = main if key == "input" else key.removeprefix("input.")
            if name not in layout.takes:
                raise InvalidArgument(
                    f"{file} holds {key}, which {self.checkpoint.name} does not take. {suggest(name, layout.takes)}"
                )
            is_index = not tensor.is_floating_point() and tensor.dtype != torch.bool
            tensor = tensor.long() if is_index else tensor
            inputs[name] = tensor[None] if tensor.ndim == 1 and name.endswith(("_ids", "mask", "values")) else tensor
        for name, ids in inputs.items():
            if name.endswith("input_ids") and (
                ids.is_floating_point() or not ids.numel() or ids.min() < 0 or ids.max() >= layout.text.vocab
            ):
                raise InvalidArgument(f"In {file}, {name} must hold whole numbers from 0 to {layout.text.vocab - 1}.")
        return replace(layout, token_types=0).completed(inputs, len(next(iter(inputs.values()))), 8, seed)
