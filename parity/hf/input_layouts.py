"""The layout of a model's inputs, worked out from its config and from the names of its arguments.

transformers declares no shapes. So the few in use are proposed in turn, and the model is run to see which it takes.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity.common.errors import InvalidArgument
from parity.examples.seeds import generator
from parity.hf import denoising
from parity.hf.calling import config_of, generates, input_names, is_of_transformers, main_input, outputs
from parity.hf.loading import headline
from parity.hf.texts import Text
from parity.trace.stepping import TOKENS_AFTER_MEDIA
from parity.trace.transformers_cache import MEDIA

Tensors = dict[str, torch.Tensor]
Shape = tuple[int, ...]
IMAGE = "pixel_values"
_SAMPLES, _FRAMES, _PIXELS = 4000, 48, 64


@dataclass(frozen=True)
class Medium:
    """An image or a sound for each row."""

    name: str
    shapes: tuple[Shape, ...]
    """Those that one row can have, the usual one first."""
    extras: Mapping[str, Shape] = field(default_factory=dict)
    """Integers that go with each row, such as the size of its image."""
    is_packed: bool = False
    """The rows' patches follow each other, with no axis for the batch."""

    def shape_for(self, batch: int, seq: int) -> Shape:
        return self.shapes[(batch + seq - 1) % len(self.shapes)]

    def drawn(self, batch: int, seq: int, seed: int) -> Tensors:
        values = torch.randn(batch, *self.shape_for(batch, seq), generator=generator(seed, f"input.{self.name}"))
        extras = {name: torch.tensor([sizes] * batch) for name, sizes in self.extras.items()}
        return {self.name: values.flatten(0, 1) if self.is_packed else values, **extras}


@dataclass(frozen=True)
class InputLayout:
    takes: frozenset[str]
    """The names of the model's arguments."""
    text: Text
    reads_text: bool
    medium_name: str | None
    generates: bool
    """It continues its input text, which is therefore padded on the left."""
    decoder_start: int | None = None
    token_types: int = 0
    has_choices: bool = False
    medium: Medium | None = None
    placeholders: tuple[int, ...] = ()
    """The tokens that stand for the medium in the text."""
    answer_type: int = 0
    """The token type of what it generates. Tokens of another type may see later ones, and cannot be fed in steps."""
    image_argument: str = IMAGE
    conditions: denoising.Conditions | None = None
    """What a diffusers model takes beside its noisy sample."""

    @classmethod
    def of(cls, model: Any, text: Text) -> "InputLayout":
        """As far as names tell. `fitted` finds the shape of the medium."""
        config, takes, main = model.config, frozenset(input_names(model)), main_input(model)
        if isinstance(config, Mapping):
            return cls(takes, Text(0), False, main, False, conditions=denoising.Conditions.of(model))
        if not is_of_transformers(model):
            return cls(takes, Text(0), False, IMAGE, False, image_argument=main)
        has_encoder = bool(getattr(config, "is_encoder_decoder", False))
        reads_text = (
            "input_ids" in takes
            and bool(text.vocab)
            and (main == "input_ids" or not has_encoder or hasattr(config, "text_config"))
        )
        start = None
        if has_encoder and "decoder_input_ids" in takes:
            holders = [config, config.get_text_config(decoder=True)]
            tokens = (getattr(c, f"{kind}_token_id", None) for kind in ("decoder_start", "bos", "pad") for c in holders)
            start = next((token for token in tokens if isinstance(token, int) and token < text.vocab), 0)
        return cls(
            takes,
            text,
            reads_text,
            next((name for name in (main, *MEDIA) if name in MEDIA and name in takes), None),
            generates=generates(model) and not has_encoder,
            decoder_start=start,
            token_types=getattr(config, "type_vocab_size", 0) or 0,
            has_choices=type(model).__name__.endswith("ForMultipleChoice"),
            answer_type=_answer_type(model) if model.can_generate() and "token_type_ids" in takes else 0,
        )

    def __call__(self, batch: int, seq: int, padding: int, seed: int) -> Tensors:
        inputs = self.texts(batch, seq, padding, seed) if self.reads_text else {}
        inputs |= self.medium.drawn(batch, seq, seed) if self.medium else {}
        inputs |= self.conditions.drawn(inputs[str(self.medium_name)], seq, padding, seed) if self.conditions else {}
        return self.completed(inputs, batch, seq, seed)

    def texts(self, batch: int, seq: int, padding: int, seed: int) -> Tensors:
        if self.has_choices:
            options = [self.text.rows(batch, seq, padding, seed + n, left=False) for n in range(2)]
            return {name: torch.stack([option[name] for option in options], 1) for name in options[0]}
        if not self.placeholders:
            return self.text.rows(batch, seq, padding, seed, left=self.generates)
        marks, gap = torch.tensor(self.placeholders), padding % seq
        ids = self.text.run_of(batch, len(marks) + seq + TOKENS_AFTER_MEDIA, seed)
        mask = torch.ones_like(ids)
        mask[-1, :gap] = 0
        for number, row in enumerate(ids):
            row[gap * (number == batch - 1) :][: len(marks)] = marks
        types = {name: (ids == marks.mode().values).long() for name in self.takes if name.endswith("token_type_ids")}
        return {"input_ids": ids, "attention_mask": mask, **types}

    def completed(self, inputs: Tensors, batch: int, seq: int, seed: int) -> Tensors:
        """Add what else the model needs, and leave out what it does not take."""
        ids = inputs.get("input_ids")
        inputs = {self.image_argument if name == IMAGE else name: value for name, value in inputs.items()}
        if ids is not None and self.token_types > 1 and "token_type_ids" not in inputs:
            inputs["token_type_ids"] = (torch.arange(ids.shape[-1]) > ids.shape[-1] // 2).long().expand_as(ids).clone()
        if self.answer_type and "token_type_ids" in inputs:
            inputs["token_type_ids"] = inputs["token_type_ids"].clone()
            inputs["token_type_ids"][:, -TOKENS_AFTER_MEDIA - 1 :] = self.answer_type
        if self.decoder_start is not None and "decoder_input_ids" not in inputs:
            # With the encoder's length, the decoder's positions could not be told from those that are padded.
            length = seq // 2 + 2
            length += ids is not None and length == ids.shape[1]
            inputs["decoder_input_ids"] = self.text.run_of(batch, length, seed, "decoder_input_ids")
            inputs["decoder_input_ids"][:, 0] = self.decoder_start
        return {
            name: value
            for name, value in inputs.items()
            if name in self.takes or (name == "attention_mask" and self.generates)
        }

    def fitted(self, model: Any) -> "InputLayout":
        """With the first layout of the medium that `model` runs on."""
        if self.medium_name is None and not self.reads_text:
            raise InvalidArgument(f"its main input is {model.main_input_name}, which is no text, image or sound")
        problems = []
        for medium in self._proposals(model) if self.medium_name else [None]:
            try:
                layout = replace(self, medium=medium, placeholders=self._placeholders(model, medium))
                run(model, layout(2, 9, 2, 0))
            except Exception as error:
                problems.append(error)
            else:
                return layout.resizable(model)
        raise InvalidArgument(f"it runs on none of the usual inputs ({headline(problems[0])})")

    def _proposals(self, model: Any) -> Iterator[Medium]:
        name = str(self.medium_name)
        if self.conditions is None:
            return _proposals(model.config, name, self.takes)
        return (Medium(name, (shape,)) for shape in denoising.sample_shapes(config_of(model).to_dict()))

    def resizable(self, model: Any) -> "InputLayout":
        """With the other sizes of the medium that `model` runs on."""
        if self.medium is None or self.medium.extras or self.placeholders:
            return self
        shapes = [self.medium.shapes[0]]
        for shape in denoising.larger(shapes[0]) if self.conditions else _other_shapes(model.config, self.medium):
            with contextlib.suppress(Exception):
                run(model, replace(self, medium=replace(self.medium, shapes=(shape,)))(1, 4, 0, 0))
                shapes.append(shape)
        return replace(self, medium=replace(self.medium, shapes=tuple(shapes)))

    def _placeholders(self, model: Any, medium: Medium | None) -> tuple[int, ...]:
        kind = "image" if self.medium_name == IMAGE else "audio"
        token = _field(model.config, f"{kind}_token_id", f"{kind}_token_index") if self.reads_text else None
        if medium is None or token is None:
            return ()
        holder = next(part for part in (model, model.base_model) if hasattr(part, f"get_{kind}_features"))
        with torch.no_grad():
            found = getattr(holder, f"get_{kind}_features")(**_moved(medium.drawn(1, 1, 0), model))
        features = getattr(found, "pooler_output", found)
        count = sum(part.shape[:-1].numel() for part in ([features] if torch.is_tensor(features) else features))
        start = _field(model.config, "vision_start_token_id")
        return (*([] if start is None else [start]), *[token] * count)


def run(model: Any, inputs: Tensors) -> None:
    with torch.no_grad():
        outputs(model.eval(), **_moved(inputs, model))


def _answer_type(model: Any) -> int:
    """The type that `generate` gives to the token after a prompt of type 0. transformers has no public way to ask."""
    with contextlib.suppress(Exception):
        types = {"token_type_ids": torch.zeros(1, 1, dtype=torch.long)}
        return int(model._update_model_kwargs_for_generation({}, types)["token_type_ids"][0, -1])
    return 0


def _moved(inputs: Tensors, model: Any) -> Tensors:
    return {name: tensor.to(next(model.parameters()).device) for name, tensor in inputs.items()}


def _field(config: Any, *names: str) -> Any:
    """The first of these that the config, or its part for images or sounds, has."""
    parts = ("vision_config", "audio_config", "encoder", "backbone_config")
    holders = [*(getattr(config, part, None) for part in parts), config]
    found = (getattr(holder, name, None) for name in names for holder in holders)
    return next((value for value in found if value is not None), None)


def _pair(size: Any, default: int) -> Shape:
    return (
        tuple(size[-2:])
        if isinstance(size, list | tuple) and len(size) > 1
        else (size if type(size) is int else default,) * 2
    )


def _proposals(config: Any, name: str, takes: frozenset[str]) -> Iterator[Medium]:
    if name != IMAGE:
        bins = _field(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size")
        # A convolution halves the frames before they get their positions.
        frames = [2 * (_field(config, "max_source_positions") or 0), _field(config, "max_length")]
        shapes: list[Shape] = [(_SAMPLES,), (1, _SAMPLES)] if name == "input_values" else []
        for count in filter(None, [_FRAMES, *frames] if bins else []):
            shapes += [(bins, count), (count, bins)]
        yield from (Medium(name, (shape,)) for shape in shapes or [(80, _FRAMES)])
        return
    channels, size = _field(config, "num_channels", "in_channels") or 3, _pair(_field(config, "image_size"), _PIXELS)
    if "image_grid_thw" in takes:
        values = channels * (_field(config, "temporal_patch_size") or 1) * _field(config, "patch_size") ** 2
        yield Medium(name, ((24, values),), {"image_grid_thw": (1, 4, 6)}, is_packed=True)
    # A video has frames, and an image may be cut into tiles.
    for leading in ((), (_field(config, "num_frames") or 1,), (2,), (3,)):
        for extras in [{}, {"image_sizes": size}][: 1 + ("image_sizes" in takes)]:
            yield Medium(name, ((*leading, channels, *size),), extras)


def _other_shapes(config: Any, medium: Medium) -> list[Shape]:
    shape = medium.shapes[0]
    if medium.name != IMAGE:
        axis = -1 if len(shape) == 1 or shape[1] in (_SAMPLES, _FRAMES) else 0
        return [(*shape[:axis], shape[axis] * n // 8, *shape[axis:][1:]) for n in (5, 7)]
    (*leading, height, width), patch = shape, _pair(_field(config, "patch_size"), 8)[0]
    step = patch * max(height // 7 // patch, 1)
    sizes = [(height - step, width - 2 * step), (height - 2 * step, width - 2 * step)]
    return [(*leading, *size) for size in sizes if min(size) > 0]
