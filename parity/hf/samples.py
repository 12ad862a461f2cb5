"""The inputs of a named model: from the user's files, from its own processor, or else from its config."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from parity.errors import InvalidArgument, suggest
from parity.hf import processing
from parity.hf.checkpoint import Checkpoint
from parity.hf.forms import IMAGE, Form, Medium, Tensors
from parity.hf.given import Batch, batches_in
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

    def __getstate__(self) -> dict[str, Any]:
        """Workers get their inputs ready made, and have no use for a processor."""
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def __call__(self, seed: int, batch: int = 1, seq: int = 8, padding: int = 0, part: int = 0) -> Tensors:
        """With `files`, the example is that `part` of them, whatever the sizes."""
        with quietly():
            inputs = self._given(self.batches[part], seed) if self.files else self._drawn(batch, seq, padding, seed)
        if self.with_positions and self.checkpoint.is_causal and {"position_ids"} <= self.form.takes - inputs.keys():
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
    def _named_form(self) -> Form:
        checkpoint = self.checkpoint
        with quietly():
            form = Form.of(checkpoint.sketch(), Text.of(checkpoint.config(), self._tokenizer, checkpoint.is_causal))
        if form.reads_text and form.text.ids is None and not (checkpoint.tiny or self.files):
            self.notes.append("Token ids were drawn, since the model has no tokenizer that fits it.")
        form = replace(form, generates=form.generates and self.are_prompts)
        return replace(form, medium_name=None, reads_text=True, token_types=0) if checkpoint.is_causal else form

    @cached_property
    def _processor(self) -> Any:
        form = self._named_form
        if form.medium_name is None or self.checkpoint.tiny:
            return None
        try:
            with quietly():
                processor = self.checkpoint.processor()
                made = processor and processing.processed(processor, processing.made_up(form, 2, 4, 1, 0), form)
        except Exception as error:
            self.notes.append(f"{form.medium_name} was drawn, since its processor does not run: {headline(error)}")
            return None
        if not made or form.medium_name not in made:
            self.notes.append(f"{form.medium_name} was drawn, since the model has no processor for it.")
            return None
        return processor

    @cached_property
    def form(self) -> Form:
        form = self._named_form
        are_tensors = self.files and all(rows.tensors for rows in self.batches)
        if are_tensors or (form.medium_name is None and form.reads_text):
            return form
        with quietly():
            if self._processor is not None:
                made = processing.processed(self._processor, processing.made_up(form, 1, 4, 0, 0), form)
                if made.keys() != {IMAGE} or not self.resizes:
                    return form
                form = replace(form, medium=Medium(IMAGE, (tuple(made[IMAGE].shape[1:]),)))
                return form.resizable(self.checkpoint.sketch(runnable=True))
            try:
                form = form.fitted(self.checkpoint.sketch(runnable=True))
            except InvalidArgument as error:
                raise InvalidArgument(
                    f"No inputs can be made for {self.checkpoint.name}, since {error}. Save some by name in a "
                    ".safetensors file, and give that with --inputs." + "".join(f"\n{note}" for note in self.notes)
                ) from None
        assert form.medium is not None
        return form if self.resizes else replace(form, medium=replace(form.medium, shapes=form.medium.shapes[:1]))

    def _drawn(self, batch: int, seq: int, padding: int, seed: int) -> Tensors:
        form = self.form
        if self._processor is None:
            return form(batch, seq, padding, seed)
        inputs = processing.processed(self._processor, processing.made_up(form, batch, seq, padding, seed), form)
        if form.medium is not None:
            size = form.medium.shape_for(batch, seq)[-2:]
            inputs[IMAGE] = inputs[IMAGE][..., : size[0], : size[1]].contiguous()
        if form.reads_text and "input_ids" not in inputs:
            inputs |= form.texts(batch, seq, padding, seed)
        return form.completed(inputs, batch, seq, seed)

    def _given(self, rows: Batch, seed: int) -> Tensors:
        if rows.tensors:
            return self._given_tensors(rows, seed)
        form, name = self.form, self.checkpoint.name
        medium = {IMAGE: "images", None: None}.get(form.medium_name, "sounds")
        kinds = [kind for kind in ("texts" * form.reads_text, medium) if kind]
        for kind, files in rows.files.items():
            if kind not in kinds:
                raise InvalidArgument(f"{files[0]} holds {kind}, but {name} takes {' and '.join(kinds)}. Give those.")
            if (form.text.ids if kind == "texts" else self._processor) is None or form.has_choices:
                lacks = "tokenizer" if kind == "texts" else "processor"
                why = "a tiny model has none" if self.checkpoint.tiny else f"{name} has none that fits its inputs"
                raise InvalidArgument(f"{files[0]} needs a {lacks}, and {why}. Give tensors in a .safetensors file.")
        spare = processing.made_up(form, len(rows), 8, 0, seed)
        rows = replace(rows, **{kind: getattr(rows, kind) or getattr(spare, kind) for kind in kinds})
        try:
            if self._processor is not None:
                inputs = processing.processed(self._processor, rows, form)
            else:
                inputs = form.medium.drawn(len(rows), 8, seed) if form.medium else {}
            if form.reads_text and "input_ids" not in inputs:
                inputs |= processing.tokenized(self._tokenizer, rows.texts, form, self._most_tokens)
                if inputs["input_ids"].shape[1] == self._most_tokens and not self.notes:
                    self.notes.append(f"Long texts were cut to the model's {self._most_tokens} tokens.")
        except Exception as error:
            used = listing([file for own in rows.files.values() for file in own])
            raise InvalidArgument(f"The processor of {name} cannot use {used}. {headline(error)}") from None
        return form.completed(inputs, len(rows), 8, seed)

    @cached_property
    def _most_tokens(self) -> int | None:
        """Generation needs room for a few more."""
        positions = getattr(self.checkpoint.config().get_text_config(), "max_position_embeddings", None)
        limits = [limit for limit in (positions, self._tokenizer.model_max_length) if limit and 0 < limit < 2**24]
        return min(limits) - 4 * self.form.generates if limits else None

    def _given_tensors(self, rows: Batch, seed: int) -> Tensors:
        form, (file,) = self._named_form, rows.files["tensors"]
        main, inputs = "input_ids" if form.reads_text else str(form.medium_name), {}
        for key, tensor in rows.tensors.items():
            name = main if key == "input" else key.removeprefix("input.")
            if name not in form.takes:
                raise InvalidArgument(
                    f"{file} holds {key}, which {self.checkpoint.name} does not take. {suggest(name, form.takes)}"
                )
            is_index = not tensor.is_floating_point() and tensor.dtype != torch.bool
            tensor = tensor.long() if is_index else tensor
            inputs[name] = tensor[None] if tensor.ndim == 1 and name.endswith(("_ids", "mask", "values")) else tensor
        for name, ids in inputs.items():
            if name.endswith("input_ids") and (
                ids.is_floating_point() or not ids.numel() or ids.min() < 0 or ids.max() >= form.text.vocab
            ):
                raise InvalidArgument(f"In {file}, {name} must hold whole numbers from 0 to {form.text.vocab - 1}.")
        return replace(form, token_types=0).completed(inputs, len(next(iter(inputs.values()))), 8, seed)
