"""Finds the weight of the reference that each tensor of a file was made from, and how a converter lays it out."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch

from parity.adapter import margins
from parity_gguf.files import File, Stored, block_of
from parity_gguf.settings import ROTARY_TENSORS

Weights = Mapping[str, torch.Tensor]
# transformers rotates channel i of a head with i + d/2 in these, and llama.cpp rotates 2i with 2i + 1.
_INTERLEAVED = ("llama", "granite", "granitemoe", "minicpm", "olmo", "smollm3", "arcee", "mistral3", "deci")
_SAMPLED_COLUMNS = 256


@dataclass(frozen=True)
class Source:
    """`tensor` is made of the `rows` of the reference's `weight`, or of all of them, with an `offset` added.

    Leading axes are flattened, and a vector counts as a column.
    """

    tensor: Stored
    weight: str
    rows: torch.Tensor | None = None
    is_transposed: bool = False
    offset: float = 0.0

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def has_tokens(self) -> bool:
        return self.tensor.name.startswith(("token_embd.", "output."))

    def as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        width = weight.shape[-1] if len(self.tensor.shape) > 1 else 1
        return weight.T if self.is_transposed else weight.reshape(-1, width)

    def wanted(self, weight: torch.Tensor, rows: slice) -> torch.Tensor:
        """What these rows of the tensor should hold."""
        picked = self.as_matrix(weight)[rows if self.rows is None else self.rows[rows]]
        return picked.to("cpu", torch.float32) + self.offset

    def held(self, rows: slice) -> torch.Tensor:
        return self.tensor.values().T[rows] if len(self.tensor.shape) == 1 else self.tensor.values(rows)

    def row_count(self, weight: torch.Tensor) -> int:
        """How many rows both sides have. A converter may pad a vocabulary, or drop its padding."""
        own = self.tensor.shape[0] if len(self.tensor.shape) == 1 else self.tensor.row_count
        return min(own, len(self.as_matrix(weight) if self.rows is None else self.rows))

    def fits(self, weight: torch.Tensor) -> bool:
        matrix, shape = self.as_matrix(weight), self.tensor.shape
        if matrix.shape[1] != (shape[-1] if len(shape) > 1 else 1):
            return False
        rows = len(matrix if self.rows is None else self.rows)
        return rows * matrix.shape[1] == math.prod(shape) or self.has_tokens

    def distance(self, weight: torch.Tensor) -> float:
        """The relative error of the first rows."""
        rows = slice(min(self.row_count(weight), 256))
        wanted = self.wanted(weight, rows)
        return float((self.held(rows) - wanted).norm() / wanted.norm().clamp(min=1e-30))


def interleaving(rows: int, heads: int) -> torch.Tensor:
    """The order that brings channel i of each head beside channel i + d/2."""
    return torch.arange(rows).view(heads, 2, -1).transpose(1, 2).flatten()


def order_by_value(source: Source, weight: torch.Tensor) -> torch.Tensor | None:
    """If the tensor holds the weight's rows in some order, then for each of its rows the weight's."""
    if weight.ndim != 2 or len(source.as_matrix(weight)) != source.tensor.row_count or source.tensor.row_count > 2**15:
        return None
    columns = slice(_SAMPLED_COLUMNS)
    held, wanted = source.held(slice(None))[:, columns], source.as_matrix(weight)[:, columns].to("cpu", torch.float32)
    order = torch.cat([torch.cdist(piece, wanted).argmin(1) for piece in held.split(1024)])
    return order if len(order.unique()) == len(order) else None


def with_parameters(module: torch.nn.Module, values: Weights) -> torch.nn.Module:
    """A shallow copy that has these `values` as its own parameters. Call its `forward`, which runs no hooks."""
    other = copy.copy(module)
    vars(other).update(values)
    return other


class Pairing:
    """Names come from the table of the package gguf. What that does not know is paired by value within its block."""

    def __init__(self, file: File, model: Any, weights: Weights) -> None:
        self._file, self._model, self.weights = file, model, weights
        architectures = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        kind = architectures.get(file.architecture, gguf.MODEL_ARCH.LLAMA)
        self._names = gguf.get_tensor_name_map(kind, file.setting("block_count"))
        self.sources: list[Source] = []
        self.missing: dict[str, str] = {}
        """The weights whose tensors have a known name that the file lacks, with that name."""
        self.reordered: list[str] = []
        """The tensors whose order of rows was found by value, so that only a run can confirm it."""
        for weight in weights:
            self._pair_by_name(weight)
        for tensor in self.unpaired_tensors:
            self._pair_by_value(tensor)
        self._follow_other_orders()

    @property
    def unpaired_tensors(self) -> list[Stored]:
        known = {*ROTARY_TENSORS, *(source.tensor.name for source in self.sources)}
        return [tensor for name, tensor in self._file.tensors.items() if name not in known]

    @property
    def unpaired_weights(self) -> list[str]:
        paired = {source.weight for source in self.sources}
        return [name for name in self.weights if name not in paired]

    def _tensor_name(self, weight: str) -> str | None:
        owner, _, key = weight.rpartition(".")
        if self._model.get_submodule(owner) is self._model.get_output_embeddings():
            return f"output.{key}"
        inner = weight.replace("language_model.", "")
        for name in (weight, inner, inner.partition(".")[2]):
            if found := self._names.get_name(name, try_suffixes=(".weight", ".bias")):
                return found if found.endswith((".weight", ".bias", "_a")) else f"{found}.weight"
        return None

    def _pair_by_name(self, weight: str) -> None:
        tensors, name = self._file.tensors, self._tensor_name(weight)
        if name == "output.weight" and name not in tensors:
            name = "token_embd.weight" if self._is_tied(weight) else name
        if name not in tensors and self.weights[weight].ndim == 3 and weight.endswith(".gate_up_proj"):
            halves = torch.arange(self.weights[weight].shape[:2].numel()).view(len(self.weights[weight]), 2, -1)
            for half, part in enumerate(("gate", "up")):
                if (own := f"blk.{block_of(weight)}.ffn_{part}_exps.weight") in tensors:
                    self.sources.append(Source(tensors[own], weight, halves[:, half].flatten()))
                else:
                    self.missing[weight] = own
        elif name in tensors:
            self.sources.append(self._laid_out(tensors[name], weight))
        elif name:
            self.missing[weight] = name

    def _is_tied(self, head: str) -> bool:
        embeddings = [source.weight for source in self.sources if source.tensor.name == "token_embd.weight"]
        return any(torch.equal(self.weights[name], self.weights[head]) for name in embeddings)

    def _laid_out(self, tensor: Stored, weight: str) -> Source:
        module = self._model.get_submodule(weight.rpartition(".")[0])
        is_matrix = self.weights[weight].ndim == 2
        source = Source(tensor, weight, is_transposed=is_matrix and type(module).__name__ == "Conv1D")
        if "norm" in tensor.name and weight.endswith("weight") and _adds_one(module, self.weights[weight]):
            return replace(source, offset=1.0)
        if self._file.architecture in _INTERLEAVED and re.search(r"\.attn_[qk]\.", tensor.name):
            config, rows = self._model.config.get_text_config(decoder=True), len(self.weights[weight])
            size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            return replace(source, rows=interleaving(rows, rows // size))
        return source

    def _pair_by_value(self, tensor: Stored) -> None:
        weights = [name for name in self.unpaired_weights if block_of(name) == block_of(tensor.name)]
        options = [self._laid_out(tensor, name) for name in weights]
        gaps = [(one.distance(self.weights[one.weight]), one) for one in options if one.fits(self.weights[one.weight])]
        if gaps and (best := min(gaps, key=lambda gap: gap[0]))[0] <= margins.NEAR:
            self.sources.append(best[1])
            self.missing.pop(best[1].weight, None)

    def _follow_other_orders(self) -> None:
        """Other architectures regroup the rows of their queries, keys or fused projections in ways of their own."""
        orders = {source.module: order for source, order in self._other_orders()}
        for number, source in enumerate(self.sources):
            if source.module in orders and source.fits(self.weights[source.weight]):
                self.sources[number] = replace(source, rows=orders[source.module])
                self.reordered.append(source.tensor.name)

    def _other_orders(self) -> Iterator[tuple[Source, torch.Tensor]]:
        for source in self.sources if self._file.architecture not in _INTERLEAVED else ():
            weight = self.weights[source.weight]
            is_suspect = re.search(r"\.attn_(q|k|qkv)\.weight", source.tensor.name) and source.fits(weight)
            if is_suspect and source.distance(weight) > margins.NEAR:
                order = order_by_value(source, weight)
                yield from () if order is None else [(source, order)]


def dequantized(known: Sequence[Source], name: str, weight: torch.Tensor) -> torch.Tensor:
    """The reference's `weight` with the values that the file holds for it."""
    sources = [source for source in known if source.weight == name and source.fits(weight)]
    if not sources:
        return weight
    result = weight.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    matrix = sources[0].as_matrix(result)
    for source in sources:
        for rows in pieces(source.row_count(weight), matrix.shape[1]):
            matrix[rows if source.rows is None else source.rows[rows]] = source.held(rows) - source.offset
    return result[: sources[0].row_count(weight)] if sources[0].has_tokens else result


def pieces(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows that are small enough to be worked on in the processor's cache."""
    step = max(2**19 // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _adds_one(norm: torch.nn.Module, gain: torch.Tensor) -> bool:
    """llama.cpp multiplies by the gain as it is stored, where some models multiply by one more than theirs."""
    zeros = {name: torch.zeros(weight.shape) for name, weight in norm.named_parameters(recurse=False)}
    try:
        return bool(with_parameters(norm, zeros).forward(torch.arange(float(gain.numel())).view(1, *gain.shape)).any())
    except (TypeError, RuntimeError):  # It takes further arguments, such as a gate.
        return False
