"""The texts, images, sounds and tensors that `--inputs` names."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from parity.checks import dump_files
from parity.common.errors import InvalidArgument, TooLarge
from parity.common.limits import require_memory
from parity.common.readers import require_no_pointer
from parity.results.text import listing

# A value is read, and then copied a few times on its way through a tokenizer or a processor.
_BYTES_EACH = 8
_KEYS = ("text", "messages", "prompt")
_SUFFIXES = {
    "texts": (".txt", ".json", ".jsonl"),
    "images": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "sounds": (".wav", ".flac", ".ogg", ".mp3"),
    "tensors": dump_files.SUFFIXES,
}


@dataclass(frozen=True)
class Sound:
    samples: torch.Tensor
    rate: int

    def at(self, rate: int) -> Any:
        """Both sides get the same samples, so plain interpolation is good enough."""
        count = max(round(len(self.samples) * rate / self.rate), 1)
        return torch.nn.functional.interpolate(self.samples[None, None], count, mode="linear")[0, 0].numpy()


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any
    place: str
    """Where it stands in its file."""

    def text_for(self, preparer: Any) -> str:
        """By the chat template of a tokenizer or a processor. Unless it ends in an answer, it asks for one."""
        if not preparer.chat_template:
            raise InvalidArgument(f'{self.place} holds messages, and it has no chat template. Give a "text" there.')
        asks = self.messages[-1]["role"] != "assistant"
        try:
            text = preparer.apply_chat_template(
                self.messages, tools=self.tools, tokenize=False, add_generation_prompt=asks
            )
        except Exception as error:
            raise InvalidArgument(f"Its chat template refuses {self.place}: {error}") from None
        return str(text)


@dataclass
class Batch:
    """The rows of one example. A kind that was not given is empty."""

    texts: list[str | Chat] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    sounds: list[Sound] = field(default_factory=list)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    """For each kind, the files that these rows came from."""

    def __len__(self) -> int:
        return max(len(self.texts), len(self.images), len(self.sounds))


def batches_in(files: Sequence[str], rows: int) -> list[Batch]:
    """A file of tensors is one batch. Texts, images and sounds are taken side by side, and the fewer are repeated."""
    batches, found = [], dict[str, list[tuple[str, Any]]]()
    for file in (Path(name).expanduser() for name in files):
        kind = next((kind for kind, suffixes in _SUFFIXES.items() if file.suffix.lower() in suffixes), None)
        if not file.is_file():
            raise InvalidArgument(
                f"--inputs names {file}, which is {'a folder' if file.is_dir() else 'not there'}. Name a file."
            )
        require_no_pointer(file)
        if kind == "tensors" or dump_files.is_meant_as_dump(file):
            if not (tensors := dump_files.read(file)):
                raise InvalidArgument(f"{file} holds no tensor. Save the model's inputs in it, by name.")
            batches.append(Batch(tensors=tensors, files={"tensors": [str(file)]}))
        elif kind is None:
            known = ", ".join(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
            raise InvalidArgument(f"The name of {file} does not say what it holds. Give a file that ends in {known}.")
        else:
            found.setdefault(kind, []).extend((str(file), item) for item in _read(kind, file))
    count = max(map(len, found.values()), default=0)
    for start in range(0, count, rows):
        chosen = {
            kind: [own[n % len(own)] for n in range(start, min(start + rows, count))] for kind, own in found.items()
        }
        batch = Batch(files={kind: list(dict.fromkeys(file for file, _ in own)) for kind, own in chosen.items()})
        vars(batch).update({kind: [item for _, item in own] for kind, own in chosen.items()})
        batches.append(batch)
    return batches


def _read(kind: str, file: Path) -> list[Any]:
    try:
        items = {"texts": _texts, "images": _image, "sounds": _sound}[kind](file)
    except TooLarge:
        raise
    except ImportError as error:
        raise InvalidArgument(
            f"Reading {file} needs {error.name}. Install it: pip install 'pytest-parity[hf]'"
        ) from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{file} is not UTF-8. Save it in that encoding.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{file} cannot be read as {kind}: {str(error).rstrip('.')}. Save it again.") from None
    if not items:
        raise InvalidArgument(f"{file} is empty, so there is nothing to run the model on.")
    return items


def _require_room(file: Path, count: int, what: str) -> None:
    require_memory(_BYTES_EACH * count, f"{file} holds {count:,} {what}", fix="Give a smaller file")


def _texts(file: Path) -> list[Any]:
    _require_room(file, file.stat().st_size, "bytes of text")
    data, suffix = file.read_bytes(), file.suffix.lower()
    source = data.decode(json.detect_encoding(data))
    lines = {f"line {n}": line.strip() for n, line in enumerate(re.split(r"\r\n?|\n", source), 1) if line.strip()}
    # `datasets` writes JSON Lines whatever the file's name is.
    if suffix == ".json" and lines and not (len(lines) > 1 and _is_one_entry(next(iter(lines.values())))):
        values = json.loads(source)
        return [_prompt(one, f"entry {n}") for n, one in enumerate(values if isinstance(values, list) else [values], 1)]
    return [_prompt(line if suffix == ".txt" else _parsed(line, place), place) for place, line in lines.items()]


def _is_one_entry(line: str) -> bool:
    with contextlib.suppress(ValueError):
        return json.loads(line) is not None
    return False


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None


def _prompt(entry: Any, place: str) -> str | Chat:
    value = next((entry[key] for key in _KEYS if entry.get(key)), None) if isinstance(entry, dict) else entry
    if isinstance(value, str) and value.strip() and "\0" not in value:
        return value
    if not (value and isinstance(value, list)):
        keys = f" It has {listing(list(entry))}" if entry and isinstance(entry, dict) else ""
        raise ValueError(f'{place} must be a text, or in JSON an object with "text", "prompt" or "messages".{keys}')
    if not all(isinstance(one, dict) and "role" in one and {"content", "tool_calls"} & one.keys() for one in value):
        raise ValueError(f'in {place}, each message must be an object with a "role" and a "content"')
    return Chat(value, entry.get("tools") if isinstance(entry, dict) else None, place)


def _image(file: Path) -> list[Any]:
    images = import_module("PIL.Image")
    try:
        opened = images.open(file)
    except images.DecompressionBombError as error:
        raise ValueError(error) from None
    with opened as image:
        _require_room(file, 3 * image.width * image.height, "values")
        return [import_module("PIL.ImageOps").exif_transpose(image).convert("RGB")]


def _sound(file: Path) -> list[Any]:
    header = import_module("soundfile").info(file)
    _require_room(file, header.frames * header.channels, "samples")
    samples, rate = import_module("soundfile").read(file, dtype="float32", always_2d=True)
    return [Sound(torch.from_numpy(samples).mean(1), rate)] if len(samples) else []
