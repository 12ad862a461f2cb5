"""Records the discrete choices of a candidate. This runs only after a mismatch, so a pass keeps its fusions."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parity.common.torch_internals import uncompiled, without_dispatch_modes
from parity.trace.model import is_plain

_CHOOSERS = frozenset({"argmax", "argmin", "argsort", "max", "min", "sort", "topk"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})


class Probe(TorchFunctionMode):
    """Records the indices that top-k and the like return, and the floating dtypes of all results.

    A mask that holds the latest such scores against a threshold is a choice too. It is kept as +1 and -1.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[torch.Tensor] = []
        self.dtypes: set[torch.dtype] = set()
        self.of_scores: set[int] = set()
        """The ids of the choices among floating scores. The others only put integers in order."""
        self._ranked: torch.Size | None = None
        self.draws: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _generators()
        result = func(*args, **(kwargs or {}))
        last = result[-1] if isinstance(result, tuple) and result else result
        if used := {
            device: zlib.crc32(before.get(device, b"")) for device, _ in _generators().items() - before.items()
        }:
            kind = getattr(func, "__name__", "").strip("_").removesuffix("_like")
            layout = (
                (last.shape, last.stride(), last.dtype) if isinstance(last, torch.Tensor) and is_plain(last) else ()
            )
            self.draws.append((kind, *layout, used))
        if isinstance(last, torch.Tensor):
            if last.is_floating_point():
                self.dtypes.add(last.dtype)
            elif (name := getattr(func, "__name__", "").strip("_")) in _CHOOSERS and is_plain(last):
                self.choices.append(last.clone())
                if args and _are_scores(args[:1]):
                    self._ranked = args[0].shape
                    self.of_scores.add(id(self.choices[-1]))
            elif name in _COMPARISONS and is_plain(last) and last.shape == self._ranked and _are_scores(args[:1]):
                self.choices.append(last.to(torch.int8) * 2 - 1)
        return result


def _generators() -> dict[str, bytes]:
    """The state of each device's generator. Two devices draw other numbers from the same seed."""
    with without_dispatch_modes():
        cuda = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
        return {device: state.numpy().tobytes() for device, state in {"cpu": torch.get_rng_state(), **cuda}.items()}


class StepProbe(Probe):
    """Records, if it is `on`, the choices of a candidate that is fed a sequence in chunks."""

    def __init__(self, on: bool) -> None:
        super().__init__()
        self._on = on
        self._starts: list[int] = []

    @contextlib.contextmanager
    def watching(self, target: Any, step: Callable[..., Any] | None) -> Iterator[tuple[StepProbe, Any]]:
        """Gives the `step` to use. Without one the model steps by itself, and each call of it is a chunk."""

        def mark(*_: object) -> None:
            self._starts.append(len(self.choices))

        def marked(*args: Any, **kwargs: Any) -> Any:
            mark()
            return step and step(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            if self._on:
                stack.enter_context(self)
                if step is None and isinstance(target, nn.Module):
                    stack.enter_context(uncompiled(target).register_forward_pre_hook(mark))
            yield self, marked if self._on and step else step

    def take(self, batch: int, sizes: list[int]) -> list[torch.Tensor]:
        """Each choice per token since the last take, as (batch, seq, picks). Chunks beyond `sizes` are one token."""
        chunks = [self.choices[start:end] for start, end in itertools.pairwise([*self._starts, len(self.choices)])]
        self._starts.clear()
        per_token = [
            [
                c.cpu().reshape(batch, size, -1)
                for c in chunk
                if id(c) in self.of_scores and _is_per_token(c, batch, size)
            ]
            for chunk, size in zip(chunks, itertools.chain(sizes, itertools.repeat(1)), strict=False)
        ]
        return [_concatenated(parts) for parts in zip(*per_token, strict=False)]


def _is_per_token(choice: torch.Tensor, batch: int, size: int) -> bool:
    return choice.numel() > 0 and (choice.shape[:2] == (batch, size) or choice.shape[:1] == (batch * size,))


def _concatenated(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """An early token that picks among earlier ones has few to pick. A full pass makes up the count with masked ones."""
    width = max(part.shape[-1] for part in parts)
    filled = [torch.cat([p, torch.arange(p.shape[-1], width).expand(*p.shape[:2], -1)], -1) for p in parts]
    return torch.cat(filled, 1)


def _are_scores(operands: tuple[Any, ...]) -> bool:
    return all(isinstance(operand, torch.Tensor) and operand.is_floating_point() for operand in operands)
