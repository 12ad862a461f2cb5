"""A solution's file, whose `ModelNew` is built only in a worker process and takes the reference's weights there."""

import contextlib
import copy
import functools
import itertools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrize

from parity.checks.local import Local
from parity.common.errors import InvalidArgument
from parity.common.paths import leaves
from parity.examples.seeds import seeded
from parity.kernels import emulation, launches, sources, weights
from parity.kernels.problems import Problem
from parity.results.coverage import Gap
from parity.trace.model import Model, under_first_names
from parity.workers.supervisor import Workers

_MOST_EXCHANGES = 64
_EXCHANGES: dict[Path, dict[str, str]] = {}


@dataclass(frozen=True)
class Solution:
    """The factory of the candidate. An `emulated` one is told that the CPU is a GPU."""

    file: Path
    problem: Problem
    emulated: bool
    backward: bool
    folds: bool = False
    """Whether it computes from its weights as it is built. It must then make the reference's own, from its seed."""

    def __call__(self, reference: nn.Module, device: torch.device) -> nn.Module:
        seed = torch.initial_seed()
        if self.file not in _EXCHANGES:
            with seeded(0):
                _EXCHANGES[self.file] = self._best_exchange(device)
        return self._built(seed, Model(reference), _EXCHANGES[self.file]).to(device)

    def unpaired(self) -> tuple[list[str], list[str]]:
        """Its tensors that may have been computed from the reference's, and constants that it may hold as numbers."""
        own, fresh = self._fresh(0)
        paired = {name: theirs for name, theirs, _ in weights.pairs(_tensors(own), _tensors(fresh))}
        tensors = [name for name, t in _tensors(own).items() if name not in paired and t.is_floating_point()]
        lost = {name: weight for name, weight in fresh.named_parameters() if name not in paired.values()}
        return tensors, [name for name, weight in lost.items() if weights.constant_of(weight) not in (None, 0, 1)]

    def _fresh(self, seed: int) -> tuple[nn.Module, nn.Module]:
        """The solution and the reference, as the seed makes them."""
        modules = _modules(self.file, tuple(self.problem.sizes.items()), self.emulated)
        for module in modules if self.emulated else ():
            emulation.choose_configurations(module, seed)
        with seeded(seed):
            reference = self.problem.build()
        with seeded(seed):
            return self.problem.build(modules[-1].ModelNew), reference

    def _best_exchange(self, device: torch.device) -> dict[str, str]:
        """Where values and names leave open which weight is which, take the way that comes nearest."""
        own, reference = self._fresh(0)
        paired = {name: theirs for name, theirs, _ in weights.pairs(_tensors(own), _tensors(reference))}
        ways = list(itertools.islice(weights.exchanges(paired, dict(reference.named_parameters())), _MOST_EXCHANGES))
        if len(ways) == 1:
            return {}
        for name in ways[0]:
            reference.get_parameter(name).detach().uniform_(0.5, 1.5)
        inputs = self.problem.own_inputs()

        def outputs(model: nn.Module) -> torch.Tensor:
            with seeded(0), torch.no_grad():
                made = model.to(device)(*inputs.map(lambda _, t: t.to(device, copy=True)).args)
            return torch.cat([t.flatten().double() for _, t in leaves(made, "") if torch.is_tensor(t)])

        # The real run tells what is wrong with a solution that raises.
        with contextlib.suppress(Exception):
            expected, source = outputs(copy.deepcopy(reference)), Model(reference)
            errors = [float((outputs(self._built(0, source, way)) - expected).abs().nansum()) for way in ways]
            return ways[errors.index(min(errors))]
        return {}

    def _built(self, seed: int, source: Model, exchange: dict[str, str]) -> nn.Module:
        model, fresh = self._fresh(seed)
        pairs = list(weights.pairs(_tensors(model), _tensors(fresh)))
        if self.folds:
            with seeded(seed):
                model = weights.with_other_gains(functools.partial(self.problem.build, type(model)))
        own = _tensors(model)
        for name, theirs, arrange in pairs:
            target = own[name]
            weight, layout = source.state()[exchange.get(theirs, theirs)].detach(), _Layout(arrange, target.shape)
            target.detach().copy_(layout(weight))
            if self.backward and isinstance(target, nn.Parameter) and not target.equal(weight.to(target)):
                # Its gradient must come in the reference's layout.
                owner, _, leaf = name.rpartition(".")
                target.data = weight.to(target, copy=True)
                parametrize.register_parametrization(model.get_submodule(owner), leaf, layout, unsafe=True)
        return model


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return under_first_names(Model(model).state())


class _Layout(nn.Module):
    """From a weight of the reference to the solution's form of it."""

    def __init__(self, arrange: weights.Arrange, shape: torch.Size) -> None:
        super().__init__()
        self._arrange, self._shape = arrange, shape

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return self._arrange(weight).reshape(self._shape).contiguous()


@functools.cache
def _modules(file: Path, sizes: tuple[tuple[str, int], ...], emulated: bool) -> list[ModuleType]:
    """Its helpers, and then itself."""
    sys.path.insert(0, str(file.parent))
    files = sources.with_helpers(file)
    if any(emulation.imports_triton(sources.parse(one)) for one in files):
        launches.watch(emulated)
    helpers = [sys.modules.setdefault(one.stem, sources.run(one, dict(sizes), emulated)) for one in files[:-1]]
    module = sources.run(file, dict(sizes), emulated)
    launches.expect([*helpers, module])
    if not callable(getattr(module, "ModelNew", None)):
        raise InvalidArgument(f"{file} is no solution, since it has no ModelNew. Give its class that name.")
    return [*helpers, module]


class Isolated(Local):
    """Each item has a worker of its own, since one solution may change torch for the next."""

    def __init__(self, device: str, interprets: bool) -> None:
        super().__init__(device, isolated=True)
        self._interprets = interprets

    def worker(self) -> Workers:
        if self._workers is None or not self._workers.alive:
            self.finish()
            # Triton reads this as it is imported, which is before the worker is forked.
            with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if self._interprets else {}):
                self._workers = Workers({"The solution": {}}, preload=[__name__] if self._interprets else [])
        return self._workers

    def gaps(self) -> list[Gap]:
        if self._workers is None or not self._workers.alive:
            return []
        (gaps,) = self._workers.call(launches.gaps, timeout=60, doing="listing its launches")
        return list(gaps)

    def finish(self) -> None:
        if self._workers is not None:
            self._workers.close()
        super().finish()
