"""One run of llama.cpp on some rows of token ids, with the values that went into and came out of its nodes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from parity.adapter import FLASH_ATTENTION, HALF_CACHE, QUANTIZED_CACHE, ScratchFolder
from parity_gguf.build import Build

# From this many tokens on, a batch goes to other kernels, such as those of BLAS.
LARGE_BATCH = 32
_SMALL_BATCH, _STEPS = 8, 3
FULL_SCHEDULE = LARGE_BATCH + 1 + _SMALL_BATCH + _STEPS
_DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32}


class Value(NamedTuple):
    role: str
    """The "input", the "output" or the "experts" of a node, or one that was "named" in a known way."""
    op: str
    weight: str
    """The tensor of the file that the node computes with, if any."""
    name: str
    rows: torch.Tensor
    """One for each token."""


@dataclass
class Run:
    logits: torch.Tensor
    watched_logits: torch.Tensor
    values: list[Value] = field(default_factory=list)
    """In the order of the graph."""
    devices: Sequence[str] = ()


def schedule(tokens: int) -> list[int]:
    """The sizes of the batches: a prompt, a short batch after it, and single steps on the cache."""
    spare = tokens - LARGE_BATCH - 1 if tokens > LARGE_BATCH + 1 else tokens // 2
    steps = min(_STEPS, spare)
    short = min(_SMALL_BATCH, spare - steps)
    return [size for size in (tokens - short - steps, short, *[1] * steps) if size]


def run(
    build: Build, file: Path, ids: torch.Tensor, variation: Collection[str], replaced: Sequence[object], timeout: float
) -> Run:
    """`replaced` is empty, or holds a key of the file and the whole number that it is to have."""
    has_flash = FLASH_ATTENTION in variation
    keys = "q8_0" if QUANTIZED_CACHE in variation else "f16" if HALF_CACHE in variation else "f32"
    # Only flash attention can read quantized values.
    settings = torch.get_num_threads(), int(has_flash), keys, "f16" if keys == "q8_0" and not has_flash else keys
    ends: dict[str, list[torch.Tensor]] = {"logits": [], "watched": []}
    batches: list[list[Value]] = [[]]
    devices = []
    for row in ids:
        given = " ".join(" ".join(map(str, [len(part), *part.tolist()])) for part in row.split(schedule(len(row))))
        with ScratchFolder("nodes") as folder:
            lines = build.drive(["run", file, folder / "values", *settings, *replaced], given.encode(), timeout)
            saved = np.memmap(folder / "values", mode="r")
            for role, *fields in lines:
                if role == "device":
                    devices += fields
                elif role in ends:
                    offset, *shape = map(int, fields)
                    ends[role].append(torch.tensor(np.ndarray(shape, np.float32, saved, offset)))
                    batches += [[]] if role == "watched" else []
                else:
                    batches[-1].append(_value(role, fields, saved))
    sizes = [len(logits) for logits in ends["watched"]]
    logits, watched = (torch.cat(parts).unflatten(0, ids.shape) for parts in ends.values())
    return Run(logits, watched, _joined(batches[:-1], sizes), sorted({*devices}))


def _value(role: str, fields: Sequence[str], saved: np.ndarray) -> Value:
    op, weight, name, kind, *numbers = fields
    offset, *axes = map(int, numbers)
    values = torch.tensor(np.ndarray(axes[::2], _DTYPES[kind], saved, offset, axes[1::2]))
    # The copy of a tensor on another device has that device's name before its own, and a number after it.
    weight, name = (re.sub(r"^\w+#|#\d+$", "", text) for text in (weight, name))
    return Value(role, op, weight, name, values.long() if kind == "i32" else values.float())


def _joined(batches: Sequence[list[Value]], sizes: Sequence[int]) -> list[Value]:
    """The values that every batch has, with the rows of all. A graph may take another path for a single token."""
    found: dict[tuple[str, str, str, str, int], list[Value]] = {}
    for number, (batch, size) in enumerate(zip(batches, sizes, strict=True)):
        for value in batch:
            if not value.rows.numel() % (size * value.rows.shape[-1]):
                place = value.role, value.op, value.weight, value.name if value.role == "named" else ""
                parts = next(p for n in range(len(batch)) if len(p := found.setdefault((*place, n), [])) <= number)
                parts.append(value._replace(rows=value.rows.reshape(size, -1, value.rows.shape[-1])))
    whole = [parts for parts in found.values() if len(parts) == len(batches)]
    return [parts[0]._replace(rows=torch.cat([part.rows for part in parts])) for parts in whole]
