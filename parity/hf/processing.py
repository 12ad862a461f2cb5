"""Inputs that a model's own tokenizer or processor makes, from given or from made-up texts, images and sounds."""

import contextlib
import math
from importlib import import_module
from typing import Any

import torch

from parity.examples.seeds import generator
from parity.hf.given import Batch, Chat, Sound
from parity.hf.input_layouts import IMAGE, InputLayout, Tensors
from parity.hf.texts import TEXT
from parity.trace.stepping import TOKENS_AFTER_MEDIA

_RATE, _HEIGHT, _WIDTH = 16_000, 240, 320


def made_up(layout: InputLayout, batch: int, seq: int, padding: int, seed: int) -> Batch:
    """The last row is shorter by so much `padding`. Lengths count words, or fortieths of a second."""
    stream, words = generator(seed, "media"), TEXT.split()
    lengths = [seq] * (batch - 1) + [seq - padding % seq]
    starts = torch.randint(len(words), (batch,), generator=stream).tolist()
    texts: list[str | Chat] = [
        " ".join(words[(s + n) % len(words)] for n in range(length + TOKENS_AFTER_MEDIA))
        for s, length in zip(starts, lengths, strict=True)
    ]
    return Batch(
        texts=texts * layout.reads_text,
        images=[_image(stream) for _ in lengths if layout.medium_name == IMAGE],
        sounds=[_sound(0.4 + length / 40, stream) for length in lengths if layout.medium_name not in (IMAGE, None)],
    )


def _image(stream: torch.Generator) -> Any:
    """Patches of colour with finer and finer detail, as a photograph has."""
    layers = (torch.randn(1, 3, size, size, generator=stream) / size**0.5 for size in (3, 9, 27, 81))
    values = sum(
        (torch.nn.functional.interpolate(layer, (_HEIGHT, _WIDTH), mode="bilinear") for layer in layers),
        torch.zeros(()),
    )
    pixels = (255 * (2 * values[0]).sigmoid()).byte().permute(1, 2, 0).contiguous()
    return import_module("PIL.Image").fromarray(pixels.numpy())


def _sound(seconds: float, stream: torch.Generator) -> Sound:
    """A gliding tone with overtones, which swells and fades over some noise, as a voice does."""
    time, (pitch, pace) = torch.arange(int(seconds * _RATE)) / _RATE, torch.rand(2, generator=stream)
    phase = 2 * math.pi * (100 + 120 * pitch) * (time + 0.1 * time**2)
    voice = sum((phase * n).sin() / n for n in range(1, 12)) * (time * (6 + 8 * pace)).sin() ** 2
    return Sound(0.1 * voice + 0.01 * torch.randn(len(time), generator=stream), _RATE)


def tokenized(tokenizer: Any, texts: list[str | Chat], layout: InputLayout, most: int | None) -> Tensors:
    """Many tokenizers of causal LMs have no token to pad with, so the rows are padded here."""
    cut = {"truncation": most is not None, "max_length": most}
    # A chat template writes the special tokens itself.
    rows = [
        tokenizer(_text(one, tokenizer), add_special_tokens=isinstance(one, str), **cut)["input_ids"] for one in texts
    ]
    side, tensors = "left" if layout.generates else "right", [torch.tensor(row, dtype=torch.long) for row in rows]
    return {
        name: torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=fill, padding_side=side)
        for name, parts, fill in (
            ("input_ids", tensors, layout.text.pad or 0),
            ("attention_mask", [torch.ones_like(row) for row in tensors], 0),
        )
    }


def processed(processor: Any, rows: Batch, layout: InputLayout) -> Tensors:
    """All that has to do with the medium, which includes the text where tokens stand for the medium in it."""
    token = getattr(processor, "image_token" if rows.images else "audio_token", None)
    if token is not None and layout.reads_text:
        if processor.tokenizer.pad_token is None:
            processor.tokenizer.pad_token_id = layout.text.pad or 0
        texts = [_text(one, processor if processor.chat_template else processor.tokenizer) for one in rows.texts]
        texts = [text if str(token) in text else f"{token}{text}" for text in texts]
        media = {"images": [[image] for image in rows.images]} if rows.images else {"audio": _waves(processor, rows)}
        return _tensors(processor(text=texts, **media, padding=True, padding_side="left", return_tensors="pt"))
    if rows.images:
        extractor = getattr(processor, "image_processor", processor)
        with contextlib.suppress(ValueError, RuntimeError):
            return _tensors(extractor(rows.images, return_tensors="pt"))
        # It keeps each image's proportions.
        return _tensors(extractor([image.resize(rows.images[0].size) for image in rows.images], return_tensors="pt"))
    extractor, waves = getattr(processor, "feature_extractor", processor), _waves(processor, rows)
    options = {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}
    if getattr(extractor, "return_attention_mask", False) and "attention_mask" in layout.takes:
        with contextlib.suppress(ValueError):
            return _tensors(extractor(waves, **options))
        return _tensors(extractor(waves, padding=True, **options))
    with contextlib.suppress(ValueError):  # It may pad every row to one fixed length.
        return _tensors(extractor(waves, **options))
    # A model that takes no mask hears its padding, so its rows must be equally long.
    return _tensors(extractor([wave[: min(map(len, waves))] for wave in waves], **options))


def _text(prompt: str | Chat, preparer: Any) -> str:
    return prompt if isinstance(prompt, str) else prompt.text_for(preparer)


def _waves(processor: Any, rows: Batch) -> list[Any]:
    return [sound.at(getattr(processor, "feature_extractor", processor).sampling_rate) for sound in rows.sounds]


def _tensors(features: Any) -> Tensors:
    return {name: value for name, value in features.items() if torch.is_tensor(value)}
