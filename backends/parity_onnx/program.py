"""One graph, ready to run against one reference: its sessions, and its weights under the reference's names."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

import parity
from parity.adapter import Comparison, Job
from parity_onnx.activations import Grid, Loss, losses_at
from parity_onnx.branches import along, conditions
from parity_onnx.embeddings import wrong_rows
from parity_onnx.feeds import Feeds
from parity_onnx.graph import Graph
from parity_onnx.quantization import Quantization, rounds_blocks
from parity_onnx.rewrites import can_undo_clipping, with_codes_as_values, with_values_before_rounding, without_clipping
from parity_onnx.roundings import Rounding, feeds_only, roundings_in, simple_modules
from parity_onnx.sessions import CPU, Session, Settings, products_saturate
from parity_onnx.weight_pairing import pair_weights

Modules = Mapping[str, torch.nn.Module]


class Candidate:
    """A graph as it was given. It stands for one `Program` for each way in which its inputs choose branches."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self._settings = graph, settings
        self._programs: dict[object, Program] = {}

    def program(self, feeds: Feeds, modules: Modules) -> "Program":
        if (chosen := conditions(self.graph, feeds.values)) not in self._programs:
            taken = along(self.graph, dict(chosen)) if chosen else self.graph
            self._programs[chosen] = Program(self.graph, taken, self._settings, modules)
        return self._programs[chosen]


class Program:
    """The graph runs `whole`. All that is read from it is read from `graph`, which has only the branches taken."""

    def __init__(self, whole: Graph, graph: Graph, settings: Settings, modules: Modules) -> None:
        self._whole, self.graph, self._settings = whole, graph, settings
        self.quantization = quantization = Quantization(graph)
        paired, plain = pair_weights(quantization.weights, modules) if quantization.weights else ({}, {})
        self.dequantized = plain | {name: stored.values for name, stored in paired.items()}
        self.formats = {name: parity.Noise(weights=s.format, group_size=s.group_size) for name, s in paired.items()}
        self.wrong_rows: list[Comparison] = list(wrong_rows(graph, modules))
        self._owners = simple_modules(paired, modules)
        self._unquantized = [name for name in modules if _matrices(name, modules) <= plain.keys()]
        # Where a dynamic quantizer only feeds such modules, the reference quantizes their inputs itself.
        self._sites = [
            site
            for site in quantization.sites
            if site.grid or (site.is_outermost and not feeds_only(graph, site.node, self._owners))
        ]
        self._sessions: dict[tuple[str, str], Session] = {}
        self._modules, self._rounds_blocks = list(modules), {"none": False}
        self.can_undo_clipping = can_undo_clipping(graph, self._sites)

    @property
    def may_saturate(self) -> bool:
        return self.quantization.can_saturate and CPU in self._settings.names and products_saturate()

    @cached_property
    def shows_optimized_values(self) -> bool:
        """A last bit that differs changes a code of the next quantizer, and soon the two runs have little in common.

        So the values of such a graph are taken after optimizing, and the layers then speak for the plain run too.
        """
        return self.quantization.is_dynamic and not self.quantization.is_static and self._settings.names == [CPU]

    def _kept(self, purpose: str, level: str, start: Callable[[], Session]) -> Session:
        if (purpose, level) not in self._sessions:
            self._sessions[purpose, level] = start()
        return self._sessions[purpose, level]

    def session(self, level: str) -> Session:
        return self._kept("plain", level, lambda: Session(self._whole, self._settings, level))

    def _unclipped(self) -> Session:
        return self._kept(
            "unclipped", "none", lambda: Session(without_clipping(self.graph, self._sites), self._settings, "none")
        )

    def without_clipping(self, outputs: dict[str, Any], feeds: Feeds, job: Job) -> tuple[dict[str, Any], float]:
        """The `outputs` less what clipping does to them, and the largest share by which it moves one.

        Whatever an optimized kernel does wrong stays in them.
        """
        free, clipped = (s.run(feeds.values, job.timeout) for s in (self._unclipped(), self.session("none")))
        corrected, cost = dict(outputs), 0.0
        for name, value in outputs.items():
            if isinstance(value, np.ndarray) and value.shape == free[name].shape == clipped[name].shape:
                moved = value
                if value.dtype.kind == "f":
                    with np.errstate(invalid="ignore"):
                        moved, shift = free[name] + (value - clipped[name]), free[name] - clipped[name]
                    cost = max(cost, _size(shift) / (_size(free[name]) or 1.0))
                corrected[name] = np.where(value == clipped[name], free[name], moved)
        return corrected, cost

    def exposed(self, level: str, timeout: float, unclipped: bool) -> Session:
        """A session with every value as an output. Optimizing would otherwise fuse away those that are looked at."""
        level = level if self.shows_optimized_values else "none"

        def start() -> Session:
            if level != "none":
                graph = Session(self.graph, self._settings, level).optimized(timeout)
            else:
                graph = self._unclipped().graph if unclipped else with_codes_as_values(self.graph, self._sites)
            return Session(graph, self._settings, "none", graph.with_every_value_as_output)

        return self._kept("exposed and unclipped" if unclipped else "exposed", level, start)

    def optimizing_rounds_inputs(self, level: str, timeout: float) -> bool:
        """onnxruntime fuses a product with the DequantizeLinear of its weight, into a kernel for int8 inputs."""
        if level not in self._rounds_blocks:
            nodes = [node for part in self.graph.with_bodies() for node in part.nodes]
            may = self._settings.names == [CPU] and any(node.op_type == "DequantizeLinear" for node in nodes)
            self._rounds_blocks[level] = (
                may
                and not (self.quantization.rounds_blocks or self.quantization.is_dynamic)
                and rounds_blocks(Session(self.graph, self._settings, level).optimized(timeout))
            )
        return self._rounds_blocks[level]

    def roundings(self, graph: Graph, values: Mapping[str, Any]) -> dict[str, Sequence[Rounding]]:
        """Products that overflow are left to the wider budget of simulated rounding, which allows for a little."""
        if not (self.quantization.is_dynamic or self.quantization.rounds_blocks):
            return dict.fromkeys(self._modules if any(self._rounds_blocks.values()) else (), ())
        if self.may_saturate:
            return {}
        weights = {stored.source: stored for stored in self.quantization.weights}
        return {**dict.fromkeys(self._unquantized, ()), **roundings_in(graph, values, self._owners, weights)}

    def grids(self, feeds: Feeds) -> dict[str, Grid]:
        """The calibrated ranges of the reference's inputs, by path."""
        return {feeds.paths[site.value]: site.grid for site in self._sites if site.grid and site.value in feeds.paths}

    def losses(self, feeds: Feeds, job: Job) -> list[Loss]:
        """What each of the graph's quantizers loses on these inputs. This runs the graph."""
        if not self._sites:
            return self.quantization.constants
        probed = partial(with_values_before_rounding, self.graph, self._sites)
        session = self._kept("probed", "none", lambda: Session(self.graph, self._settings, "none", probed))
        values = session.run(feeds.values, job.timeout)
        return [*losses_at(self._sites, values), *self.quantization.constants]


def _size(values: Any) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)].astype(np.float64)))


def _matrices(name: str, modules: Modules) -> set[str]:
    own = modules[name].named_parameters(name)
    return {path for path, weight in own if weight.ndim > 1}
