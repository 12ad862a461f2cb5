"""A problem's file, which has the reference as `Model`, and `get_init_inputs` and `get_inputs` for its arguments."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parity.common.errors import InvalidArgument, suggest
from parity.common.paths import Inputs, leaves
from parity.examples.inputs import REGIMES
from parity.examples.seeds import seeded
from parity.kernels import sources
from parity.kernels.sources import Sizes
from parity.suite.inputs import normal

# A size is halved only while it is above the first number. Where that is not enough, the others follow.
_LEAST_SIZES = (32, 16, 8, 4)
_MOST_GROUPS = 4
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.Tensor.uniform_, torch.Tensor.normal_)


@dataclass(frozen=True)
class Problem:
    file: Path
    sizes: Sizes = field(default_factory=dict)
    """Those that differ from the file's."""

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file, "sizes": self.sizes}

    @cached_property
    def module(self) -> ModuleType:
        module = sources.run(self.file, self.sizes, emulated=not torch.cuda.is_available())
        for name in ("Model", "get_inputs", "get_init_inputs"):
            if not callable(getattr(module, name, None)):
                fix = "It has ModelNew, so give the problem first." if hasattr(module, "ModelNew") else "Add it."
                raise InvalidArgument(f"{self.file} is no problem, since it has no {name}. {fix}")
        return module

    def build(self, kind: Any = None) -> nn.Module:
        """The reference, or a model of another `kind` with the same arguments."""
        model: nn.Module = (kind or self.module.Model)(*self.module.get_init_inputs())
        return model

    def own_inputs(self) -> Inputs:
        given = self.module.get_inputs()
        return Inputs(tuple(given) if isinstance(given, list | tuple) else (given,), {}).map(
            lambda _, t: t.cpu() if t.is_cuda else t
        )

    def inputs(self, seed: int, wider: int) -> Inputs:
        """The `wider` ones come from the same code with other random numbers, so that their structure is kept."""
        if not wider:
            return self.own_inputs()
        with _WiderDraws(self._ranges, REGIMES[seed % len(REGIMES)]) as draws:
            inputs = self.own_inputs()
        # Numbers that are used as they were drawn have no structure, so hard values can be tried there too.
        return inputs.map(lambda _, t: normal(tuple(t.shape)) if any(t is free for free in draws.free()) else t)

    @cached_property
    def _ranges(self) -> dict[int, str]:
        """For each call that draws random numbers, the widest range in which the reference stays finite."""

        def share_finite(ranges: dict[int, str]) -> tuple[float, int]:
            with seeded(0), torch.no_grad():
                with _WiderDraws(ranges, (4.0, 0.0)) as draws:
                    inputs = self.own_inputs()
                try:
                    outputs = [t for _, t in leaves(self.build()(*inputs.args), "") if torch.is_tensor(t)]
                except Exception:
                    return -1.0, len(draws.made)
            return sum(float(t.isfinite().sum()) / max(t.numel(), 1) for t in outputs), len(draws.made)

        (own, count), ranges = share_finite({}), dict[int, str]()
        for number in range(count):
            wider = (ranges | {number: kind} for kind in ("signed", "small", "positive"))
            ranges = next((tried for tried in wider if share_finite(tried)[0] >= own), ranges)
        return ranges

    @property
    def has_wider_inputs(self) -> bool:
        return bool(self._ranges)

    @cached_property
    def outline(self) -> "Outline":
        """It takes no memory, unless the model's work depends on its values."""
        try:
            with torch.device("meta"):
                return Outline.of(replace(self))
        except NotImplementedError:
            return Outline.of(self)
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
        return Outline.of(self)

    def resized(self, sizes: Sizes) -> Self:
        known = sources.sizes_in(sources.parse(self.file))
        for name, size in sizes.items():
            if name not in known or type(size) is not int:
                raise InvalidArgument(f"{self.file} has no size {name} that could be {size!r}. {suggest(name, known)}")
        return replace(self, sizes={**self.sizes, **sizes})

    def shrunk(self, most: int) -> Self:
        """Halve its largest sizes until its tensors have at `most` so many elements, as far as it still runs."""
        problem, written = self, sources.sizes_in(sources.parse(self.file))
        sizes = {name: size for name, size in written.items() if name not in self.sizes}
        groups = {name: math.gcd(n, _MOST_GROUPS) for name, n in sizes.items() if n > _MOST_GROUPS and "groups" in name}
        if groups and problem.outline.elements > most:
            # Groups of one channel each would leave a norm nothing to do.
            problem = problem._if_it_runs(groups) or problem
            sizes |= problem.sizes
        for least in _LEAST_SIZES:
            fixed: set[str] = set()
            while problem.outline.elements > most and (
                free := [n for n in sizes if n not in fixed and sizes[n] > least]
            ):
                name = max(free, key=sizes.__getitem__)
                # Sizes that are equal may have to stay so.
                for names in ([name], [other for other in free if sizes[other] == sizes[name]]):
                    smaller = problem._if_it_runs(halved := dict.fromkeys(names, sizes[name] // 2))
                    if smaller is not None and smaller.outline.elements < problem.outline.elements:
                        problem, sizes = smaller, sizes | halved
                        break
                else:
                    fixed.add(name)
        return problem

    def _if_it_runs(self, sizes: Sizes) -> Self | None:
        problem = replace(self, sizes={**self.sizes, **sizes})
        try:
            return None if problem.outline.has_empty_tensors else problem
        except Exception:
            return None


@dataclass(frozen=True)
class Outline:
    elements: int
    """Those of the weights, the inputs and all that the forward pass computes."""
    has_empty_tensors: bool
    has_dropout: bool
    buffers: list[str]

    @classmethod
    def of(cls, problem: Problem) -> Self:
        with seeded(0), torch.no_grad():
            model, inputs = problem.build(), problem.own_inputs()
            with _Watching() as seen:
                model(*inputs.args)
        sizes = [*seen.sizes, *(t.numel() for t in (*model.state_dict().values(), *inputs.tensors().values()))]
        return cls(sum(sizes), 0 in sizes, seen.has_dropout, [name for name, _ in model.named_buffers()])


class _Watching(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.has_dropout = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.sizes += [result.numel()] if isinstance(result, torch.Tensor) else []
        self.has_dropout |= "dropout" in getattr(func, "__name__", "") and bool((kwargs or {}).get("p", 1))
        return result


class _WiderDraws(TorchFunctionMode):
    """Gives other values to those calls for random numbers that `ranges` names.

    Signed and positive ones get the scale and the offset of the `regime`. Small ones keep their size, with either sign.
    """

    def __init__(self, ranges: dict[int, str], regime: tuple[float, float]) -> None:
        super().__init__()
        self._ranges, self._regime = ranges, regime
        self.made: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _DRAWS:
            if kind := self._ranges.get(len(self.made)):
                wider = (torch.randn_like(result) + self._regime[1]) * self._regime[0]
                ranges = {"signed": wider, "small": result * wider.sign(), "positive": wider.abs()}
                result.detach().copy_(ranges[kind].detach())
            self.made.append((result, result.detach().clone()))
        return result

    def free(self) -> list[torch.Tensor]:
        """Those that may take any values, and have not been changed in place."""
        return [
            t for n, (t, was) in enumerate(self.made) if self._ranges.get(n) == "signed" and t.ndim and t.equal(was)
        ]
