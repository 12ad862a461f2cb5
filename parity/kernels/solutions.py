"""A solution's file, whose `ModelNew` is built only in a worker process and takes the reference's weights there."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrize

from parity.checks.local import Local
from parity.common.errors import InvalidArgument
from parity.examples.seeds import seeded
from parity.kernels import emulation, sources
from parity.kernels.problems import Problem
from parity.trace.model import Model, under_first_names
from parity.workers.supervisor import Workers

_Arrange = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Solution:
    """The factory of the candidate. An `emulated` one is told that the CPU is a GPU."""

    file: Path
    problem: Problem
    emulated: bool
    backward: bool
    takes_weights: bool = True
    """Otherwise it keeps those that it makes from the reference's seed, as KernelBench has it."""

    def __call__(self, reference: nn.Module, device: torch.device) -> nn.Module:
        seed = torch.initial_seed()
        return self._paired(seed, Model(reference) if self.takes_weights else None)[0].to(device)

    def unpaired(self) -> list[str]:
        """Its tensors that are none of the reference's. They may have been computed from those, once and for all."""
        return self._paired(0, None)[1]

    def _paired(self, seed: int, source: Model | None) -> tuple[nn.Module, list[str]]:
        module = _module(self.file, tuple(self.problem.sizes.items()), self.emulated)
        if self.emulated:
            emulation.choose_configurations(module, seed)
        with seeded(seed):
            fresh = Model(self.problem.build())
        with seeded(seed):
            model = self.problem.build(module.ModelNew)
        own = under_first_names(Model(model).state())
        for name, theirs, arrange in _pairs(own, under_first_names(fresh.state())):
            target = own.pop(name)
            if source is None:
                continue
            weight, layout = source.state()[theirs].detach(), _Layout(arrange, target.shape)
            target.detach().copy_(layout(weight))
            if self.backward and isinstance(target, nn.Parameter) and not target.equal(weight.to(target)):
                # Its gradient must come in the reference's layout.
                owner, _, leaf = name.rpartition(".")
                target.data = weight.to(target, copy=True)
                parametrize.register_parametrization(model.get_submodule(owner), leaf, layout, unsafe=True)
        return model, [name for name, tensor in own.items() if tensor.is_floating_point() and tensor.numel() > 1]


class _Layout(nn.Module):
    """From a weight of the reference to the solution's form of it."""

    def __init__(self, arrange: _Arrange, shape: torch.Size) -> None:
        super().__init__()
        self._arrange, self._shape = arrange, shape

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return self._arrange(weight).reshape(self._shape).contiguous()


@functools.cache
def _module(file: Path, sizes: tuple[tuple[str, int], ...], emulated: bool) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    module = sources.run(file, dict(sizes), emulated)
    if not callable(getattr(module, "ModelNew", None)):
        raise InvalidArgument(f"{file} is no solution, since it has no ModelNew. Give its class that name.")
    return module


def _pairs(own: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> Iterator[tuple[str, str, _Arrange]]:
    """Both sides were built from one seed, so a weight may be known by its values, whatever its name and layout."""
    own, free = dict(own), dict(theirs)

    def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a.numel() == b.numel() and a.detach().cpu().flatten().equal(b.detach().cpu().to(a.dtype).flatten())

    def words(name: str) -> set[str]:
        return {*name.replace("gamma", "weight").replace("beta", "bias").replace("_", ".").split(".")}

    def layouts(other: torch.Tensor) -> Iterator[_Arrange]:
        for order in itertools.permutations(range(other.ndim)):
            yield functools.partial(torch.permute, dims=order)

    tests: list[Callable[[str, str], Any]] = [
        lambda a, b: a == b and next((f for f in layouts(free[b]) if equal(own[a], f(free[b]))), None),
        lambda a, b: next((f for f in layouts(free[b]) if equal(own[a], f(free[b]))), None),
        # It may have drawn its initial values in another order, or in another way.
        lambda a, b: a == b and own[a].shape == free[b].shape and torch.clone,
        lambda a, b: isinstance(own[a], nn.Parameter) and own[a].shape == free[b].shape and torch.clone,
    ]
    for test in tests:
        for name, other in sorted(itertools.product(own, free), key=lambda pair: -len(words(pair[0]) & words(pair[1]))):
            if (
                name in own
                and other in free
                and own[name].numel() == free[other].numel()
                and (how := test(name, other))
            ):
                yield name, other, how
                del own[name], free[other]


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

    def finish(self) -> None:
        if self._workers is not None:
            self._workers.close()
        super().finish()
