"""Gives a run's values the names of the reference's modules. A node belongs to the module whose weight it uses."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

import parity
from parity.adapter import FLASH_ATTENTION, QUANTIZED_CACHE, Boundary, Key, Observation, Trace, margins
from parity_gguf.files import block_of
from parity_gguf.pairing import Source
from parity_gguf.roundings import rounding_used
from parity_gguf.running import Run, Value

_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


class Nodes:
    """What one run shows of the reference's modules, and how it has rounded."""

    def __init__(self, run: Run, sources: Sequence[Source], model: Any, variation: Collection[str]) -> None:
        self._run, self._model, self._shape = run, model, run.logits.shape[:2]
        self.names: dict[str, dict[str, str]] = {}
        """For each module, the names of the nodes that are its input and its output."""
        self._trace, self._roundings = Trace(), dict[Key, Any]()
        self._routes: dict[str, torch.Tensor] = {}
        self._unsummed: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        """For the experts of a layer, each one's result for each token, and how much of that is rounding."""
        self._errors: dict[str, float] = {}
        """The modules whose outputs stand in for rounding that the reference cannot follow, with its size."""
        # A tied embedding is used in a product only as the head, which comes later.
        self._sources = {source.tensor.name: source for source in sources}
        self._read(run.values)
        for module, (results, errors) in self._unsummed.items():
            self._add_sum(module, results, errors)
        self._declare_attention(variation)
        config = model.config.get_text_config(decoder=True)
        if any("gelu" in str(value) for name, value in config.to_dict().items() if "act" in name):
            # ggml's GELU rounds its input to float16, and looks that up in a table of float16.
            for source in self._matching(r"\.ffn_(gate|up)(_\w+xps?)?\.weight"):
                self._allow(source.module, 3 * margins.FLOAT16_ERROR)

    def _read(self, values: list[Value]) -> None:
        latest: dict[str, Value] = {}
        for value in values:
            latest[value.role], source = value, self._sources.get(value.weight)
            if value.role == "named":
                self._add_named(value)
            elif value.role != "output" or source is None:
                continue
            elif value.op == "MUL_MAT_ID":
                self._add_experts(source, latest["input"], latest["experts"], value)
            elif value.op == "MUL_MAT":
                self._add_product(source, latest["input"], value)
            elif value.op == "MUL" and "norm" in value.weight and latest["input"].op not in _PRODUCTS:
                self._add(source.module, "input", latest["input"])
                self._add(source.module, "output", value)
            elif value.op == "ADD" and "output" in self.names.get(source.module, ()):
                self._add(source.module, "output", value, source.rows)

    def _add(self, module: str, side: str, value: Value, order: torch.Tensor | None = None) -> None:
        self.names.setdefault(module, {})[side] = value.name
        rows = value.rows.unflatten(0, self._shape)
        rows = rows if order is None else rows[..., order.argsort()]
        if rows.shape[2] == 1:
            self._trace[Boundary(module, 0, side)] = rows[:, :, 0]
        else:  # A norm of each head may come before or after the heads are moved in front of the tokens.
            self._trace[Boundary(module, 0, f"{side}.{module}")] = rows
            self._trace[Boundary(module, 0, f"{side}.{module} by heads")] = rows.transpose(1, 2).contiguous()

    def _add_named(self, value: Value) -> None:
        kind, number = re.findall(r"(\w+)-(\d+)", value.name)[0]
        pattern = rf"^blk\.{number}\." + ("" if kind == "l_out" else "ffn_down_exps")
        for source in self._matching(pattern)[:1]:
            block = re.sub(rf"(?<=\.{block_of(source.weight)})\..*", "", source.weight)
            self._add(block if kind == "l_out" else source.module, "output", value)

    def _add_product(self, source: Source, given: Value, result: Value) -> None:
        self._add(source.module, "input", given)
        # A router returns more than its product.
        module = self._model.get_submodule(source.module)
        if not re.search("rout|gating", type(module).__name__.lower()):
            self._add(source.module, "output", result, source.rows)
        before = given.rows.flatten(0, 1)
        after = self._rounded(source, before, result, [0] * len(before))
        self._roundings[Boundary(source.module, 0, "input")] = [] if torch.equal(before, after) else [(before, after)]

    def _rounded(self, source: Source, before: torch.Tensor, result: Value, first_rows: list[int]) -> torch.Tensor:
        """The input as the product's kernel took it."""
        after, is_exact = rounding_used(before, result.rows.flatten(0, 1), source.tensor, first_rows)
        if not is_exact and source.tensor.kind.name != "F32":
            # Some kernels keep partial sums or scales in float16.
            self._allow(source.module, margins.FLOAT16_ERROR * math.sqrt(before.shape[1] / 32))
        return after

    def _add_experts(self, source: Source, given: Value, experts: Value, result: Value) -> None:
        chosen = self._routes[source.module] = experts.rows.flatten(1)
        before = given.rows.expand(-1, chosen.shape[1], -1).flatten(0, 1)
        starts = (chosen.flatten() * source.tensor.shape[1]).tolist()
        after = self._rounded(source, before, result, starts)
        if "down" in source.tensor.name:
            # No module begins here, so this rounding is carried through to the experts' output.
            errors, count = torch.zeros(len(before), source.tensor.shape[1]), source.tensor.shape[1]
            for start in set(starts):
                rows = torch.tensor(starts) == start
                errors[rows] = (after - before)[rows] @ source.tensor.values(slice(start, start + count)).T
            self._unsummed[source.module] = result.rows, errors.view(result.rows.shape)
        else:
            each = slice(None, None, chosen.shape[1])
            self._roundings[Boundary(source.module, 0, "input")] = [(before[each], after[each])]

    def _add_sum(self, module: str, results: torch.Tensor, errors: torch.Tensor) -> None:
        """The weights with which a token's experts were added up follow from their results and the sum."""
        if (total := self._trace.get(key := Boundary(module, 0, "output"))) is None or not total.isfinite().all():
            self._allow(module, 2 * float((errors.norm() / results.norm()).nan_to_num()))
            return
        weights = results.nan_to_num().double().mT.pinverse() @ total.flatten(0, 1).double()[..., None]
        self._roundings[key] = [(total - (weights * errors).sum(1).float().view(total.shape), total)]

    def _declare_attention(self, variation: Collection[str]) -> None:
        """The cache lies inside the attention's own code. Its rounding is simulated at the last modules before that."""
        if not variation:
            return
        error = margins.Q8_0_ERROR if QUANTIZED_CACHE in variation else 2 * margins.FLOAT16_ERROR
        # With flash attention, the running sum of a float16 cache's values is in float16 too.
        is_summed_in_half = FLASH_ATTENTION in variation and QUANTIZED_CACHE not in variation
        for source in self._matching(r"\.attn_(q|k|v|kv|qkv)(_\w+)?\.weight"):
            if source.tensor.name.replace(".weight", "_norm.weight") not in self._sources:
                has_values = is_summed_in_half and "v" in source.tensor.name
                self._allow(
                    source.module, margins.FLOAT16_ERROR * math.sqrt(4 + self._shape[1] / 5) if has_values else error
                )

    def _matching(self, pattern: str) -> list[Source]:
        return [source for name, source in self._sources.items() if re.search(pattern, name)]

    def _allow(self, module: str, error: float) -> None:
        if error:
            self._errors[module] = math.hypot(error, self._errors.get(module, 0.0))

    @property
    def is_repeatable(self) -> bool:
        """Whether the watched run speaks for the usual one, in which ggml may fuse nodes."""
        return torch.equal(self._run.logits.nan_to_num(), self._run.watched_logits.nan_to_num())

    def noise(self, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        errors = {name: error for name, error in self._errors.items() if name in modules}
        if not self.is_repeatable:
            # The usual run has rounded other inputs, so only the size of that is known.
            for key, found in self._roundings.items():
                for before, after in found if key.module in modules else ():
                    error = 2 * float(((after - before).norm() / before.norm()).nan_to_num())
                    errors[key.module] = math.hypot(error, errors.get(key.module, margins.FLOAT16_ERROR))
        # The inputs and outputs of the model cross no wire.
        return (
            parity.Noise(wire=1e-12, wire_after=(*errors,), wire_errors=(*errors.values(),))
            if errors
            else parity.Noise()
        )

    def observation(self, is_watched: bool, vocab: int) -> Observation:
        logits = self._run.watched_logits if is_watched else self._run.logits
        observation = Observation.of({"output.logits": logits[..., :vocab]}, own_names=True)
        observation.trace |= self._trace if is_watched else {}
        observation.roundings, observation.routes = self._roundings, list(self._routes.values())
        return observation
