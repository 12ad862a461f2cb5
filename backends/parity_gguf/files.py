"""Reads a GGUF file, or all the parts of a split one. Tensors stay on disk until they are asked for."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from parity.adapter import InvalidArgument

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_AGAIN = "Download or convert it again."


@dataclass(frozen=True)
class Stored:
    """A tensor as a matrix with all its leading axes flattened. A vector is one row."""

    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    data: Any
    is_weighted: bool
    """An importance matrix told the quantizer which columns it may neglect."""

    @property
    def block_size(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    @property
    def bits(self) -> float:
        """For each weight, with its share of the scales."""
        return 8 * gguf.GGML_QUANT_SIZES[self.kind][1] / self.block_size

    @property
    def row_count(self) -> int:
        return len(self.data)

    def values(self, rows: slice = slice(None)) -> torch.Tensor:
        try:
            with np.errstate(all="ignore"):
                return torch.tensor(gguf.dequantize(self.data[rows], self.kind))
        except NotImplementedError:
            raise InvalidArgument(
                f"{self.name} has the type {self.kind.name}, which the package gguf cannot read. Upgrade that."
            ) from None


class File:
    def __init__(self, path: Path) -> None:
        parts = _parts_of(path)
        self.path = parts[0]
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Stored] = {}
        for part in parts:
            self._read(part)
        if self.metadata.get("split.count", 1) > len(parts):
            raise InvalidArgument(
                f"{path} is one of {self.metadata['split.count']} parts, which llama.cpp finds by their names. Give "
                "them the names that they were written with, which end as in -00001-of-00002.gguf."
            )
        self.architecture: str = self.metadata.get("general.architecture", "")
        kind = self.metadata.get("general.type", "model")
        if kind != "model" or not self.tensors or self.setting("block_count") is None:
            what = f"of the type {kind!r}" if kind != "model" else "without the blocks of a language model"
            raise InvalidArgument(f"{path} is a GGUF file {what}. Give the file of the whole model.")
        self.tensors = dict(sorted(self.tensors.items(), key=lambda item: block_of(item[0]) or 0))

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def _read(self, part: Path) -> None:
        try:
            with part.open("rb") as file:
                start = file.read(4)
            if start != b"GGUF":
                raise InvalidArgument(f"{part} is no GGUF file, since it begins with {start!r}. {_AGAIN}")
            reader = _Reader(part)
            self.metadata = {name: field.contents() for name, field in reader.fields.items()} | self.metadata
        except InvalidArgument:
            raise
        except OSError as error:
            raise InvalidArgument(f"{part} cannot be read: {error.strerror}. Check the path.") from None
        except (ValueError, IndexError, KeyError) as error:
            raise InvalidArgument(
                f"{part} is cut short or damaged, or is newer than the package gguf ({error}). {_AGAIN}"
            ) from None
        if reader.byte_order == "S":
            raise InvalidArgument(f"{part} was written for the other byte order, so it cannot run here. {_AGAIN}")
        for tensor in reader.tensors:
            shape, rows = tuple(reversed(tensor.shape.tolist())), tensor.data.reshape(-1, tensor.data.shape[-1])
            is_weighted = "quantize.imatrix.file" in self.metadata and tensor.tensor_type.name != "Q8_0"
            self.tensors[tensor.name] = Stored(tensor.name, tensor.tensor_type, shape, rows, is_weighted)


class _Reader(gguf.GGUFReader):
    """It takes several slices for each token, and those of a plain array cost a tenth of a memory map's."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.asarray(value) if name == "data" else value)


def _parts_of(path: Path) -> list[Path]:
    if not (found := _PART.fullmatch(path.name)) or not path.exists():
        return [path]
    parts = [path.with_name(f"{found[1]}-{n + 1:05}-of-{found[2]}{found[3]}") for n in range(int(found[2]))]
    if absent := [part for part in parts if not part.exists()]:
        raise InvalidArgument(
            f"{path} is one of {len(parts)} parts, and {absent[0].name} is not beside it. Fetch that."
        )
    return parts or [path]


def block_of(name: str) -> int | None:
    """The number of the block that a tensor of the file, or a weight of the reference, belongs to."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None
