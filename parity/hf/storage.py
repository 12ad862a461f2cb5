"""How a conversion stores the original's weights: in a narrower dtype, with rows of padding, or in FP8."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.errors import InvalidArgument
from parity.hf.checkpoint import Checkpoint
from parity.suite.budgets import Noise
from parity.trace.lazy import LazyWeights

PIECE = 2**22
_FP8 = torch.float8_e4m3fn


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    lazy = LazyWeights.of({"": model})
    return {name: weight.detach() for name, weight in (lazy.state() if lazy else model.state_dict()).items()}


def are_equal(value: torch.Tensor, wanted: torch.Tensor, rounded_to: torch.dtype | None = None) -> bool:
    """The two may have different dtypes, and be too large to cast whole."""
    pieces = zip(*(tensor.reshape(-1).split(PIECE) for tensor in (value, wanted)), strict=True)
    return value.shape == wanted.shape and all(
        _match(one, other.to(rounded_to or other.dtype)) for one, other in pieces
    )


def _match(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


@dataclass(frozen=True)
class Rounding:
    """The precision that a conversion has given up in its files. The reference gives up the same."""

    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """For each of the original's weights that has lost digits, the dtype in which the conversion stores it."""
    changed: frozenset[str] = frozenset()
    """Those of them that the conversion has also changed or renamed, so that they may have been rounded otherwise."""

    @classmethod
    def of(cls, before: Any, after: Any, converted: Checkpoint) -> "Rounding":
        stored = {} if converted.adapter else converted.stored()
        narrow = sorted({one.dtype for one in stored.values() if one.dtype and one.dtype.itemsize == 2}, key=str)
        values, dtypes, changed = weights_of(after), {}, set()
        for name, wanted in weights_of(before).items() if narrow else ():
            value = values.get(name) if type(before) is type(after) else None
            # A library may rename or join weights as it loads them, and then only their values show the dtype.
            options = [dtype for dtype in narrow if name not in stored or stored[name].dtype == dtype]
            dtype = next((dtype for dtype in options if value is None or are_equal(value, value, dtype)), None)
            if dtype is None or not wanted.is_floating_point() or are_equal(wanted, wanted, dtype):
                continue
            if max(map(abs, wanted.aminmax())) <= torch.finfo(dtype).max:  # An overflow is a fault.
                dtypes[name] = dtype
                changed |= set() if value is not None and are_equal(value, wanted, dtype) else {name}
        return cls(dtypes, frozenset(changed))


def drop_padding(model: Any, vocab: int) -> None:
    """Cut each weight that has an entry for each token down to the first `vocab` of them."""
    if not (vocab and getattr(text := model.config.get_text_config(decoder=True), "vocab_size", 0) > vocab):
        return
    config = copy.deepcopy(model.config)
    config.get_text_config(decoder=True).vocab_size += 1
    with torch.device("meta"):
        longer = type(model)(config).state_dict()
    state, lazy = model.state_dict(keep_vars=True), LazyWeights.of({"": model})
    cuts = {
        name: tuple(
            slice(None if own == other else vocab) for own, other in zip(w.shape, longer[name].shape, strict=True)
        )
        for name, w in state.items()
        if name in longer and w.shape != longer[name].shape
    }
    for name, cut in cuts.items():
        state[name].data = state[name].data[cut]
        sizes = vars(model.get_submodule(name.rpartition(".")[0]))
        sizes |= dict.fromkeys(sizes.keys() & {"num_embeddings", "out_features"}, vocab)
        if (sizes.get("padding_idx") or 0) >= vocab:
            sizes["padding_idx"] = None
    if lazy is not None:
        read = lazy.read
        lazy.read = lambda names: {name: values[cuts.get(name, ...)] for name, values in read(names).items()}
    text.vocab_size = vocab


def declared_noise(original: Checkpoint, converted: Checkpoint, device: str | None) -> Noise:
    """What follows from the `quantization_config` of a conversion. Only a GPU has kernels that work in FP8."""
    if not (settings := converted.quantization) or settings == original.quantization:
        return Noise()
    method = settings.get("quant_method", "an unnamed method")
    # The files of a model on the hub may be yet to come. Experts in FP4 also go by the name of fp8.
    stored = converted.stored() if converted.is_local else {}
    is_packed = any(one.dtype is None and not one.is_fp8 and n.endswith("weight") for n, one in stored.items())
    if method != "fp8" or is_packed or not converted.is_of_transformers:
        raise InvalidArgument(
            f"{converted.name} is quantized by {method}, and the command can tell rounding from faults only for "
            "transformers' fp8 in e4m3. Load both models in Python, and call parity.check with their format, as in "
            "noise=parity.Noise(weights='int4'), and with dequantize= if torch cannot read the weights."
        )
    return Noise(weights=_FP8, activations=None if (device or "cpu") == "cpu" else _FP8)


def fault_in_fp8(value: torch.Tensor, wanted: torch.Tensor, block: tuple[int, int]) -> str | None:
    """How the dequantized `value` is further from `wanted` than rounding to FP8 with a scale for each `block` is."""
    matrices = zip(*(tensor.reshape(-1, *tensor.shape[-2:]) for tensor in (value, wanted)), strict=True)
    for number, pair in enumerate(matrices):
        # The gap between the smallest numbers, if the whole matrix has one scale that was rounded up to a power of two.
        least = 2 * float(max(map(abs, pair[1].aminmax()))) * torch.finfo(_FP8).tiny * torch.finfo(_FP8).eps
        for top in range(0, len(pair[0]), block[0]):
            own, original = (_blocks(matrix[top : top + block[0]], block[1]) for matrix in pair)
            if found := _wrong_block(own, original, least / torch.finfo(_FP8).max):
                matrix = f" of matrix {number}" if value.ndim > 2 else ""
                return f"{found[1]} in the block from row {top} and column {found[0] * block[1]}{matrix}"
    return None


def _blocks(rows: torch.Tensor, width: int) -> torch.Tensor:
    """One row for each block. The last is filled up with zeros."""
    padded = F.pad(rows.float(), (0, -rows.shape[1] % width))
    return padded.view(len(rows), -1, width).transpose(0, 1).flatten(1)


def _wrong_block(own: torch.Tensor, original: torch.Tensor, least: float) -> tuple[int, str] | None:
    # A quantizer may clip the largest values, to round the others more finely.
    is_clipped = (own.abs() == own.abs().amax(1, True)) & (own * original > own.square())
    own, original = own.where(~is_clipped, 0), original.where(~is_clipped, 0)
    steps, energy = original.abs() * torch.finfo(_FP8).eps + least, original.square().sum(1).clamp(min=1e-30)
    leans = ((own - original) * original).sum(1) / energy
    scatter = (steps * original).norm(dim=1) / 12**0.5 / energy
    # Scales are often stored in half precision, after the codes were computed.
    excess = (leans.abs() - rounding_unit(torch.bfloat16)) / scatter.clamp(min=1e-30)
    for index in (excess > margins.FP8_BLOCK_SIGMAS).nonzero()[:, 0].tolist():
        # Equal values are all rounded in the same way, so they count as one.
        repeats = original[index].count_nonzero() / len(original[index].abs().unique())
        if excess[index] > margins.FP8_BLOCK_SIGMAS * repeats.sqrt():
            return index, f"is {1 + float(leans[index]):.3g} times the original, as from a wrong scale,"
    wrong = (~((own - original).abs() <= steps)).any(1).nonzero()
    return (int(wrong[0]), "is off by more than a step of FP8") if len(wrong) else None
