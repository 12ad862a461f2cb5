"""Run one stage of a lazy model: from the output of one block to that of a later one.

The model's own forward pass runs each time, so that it makes its own masks and rotary tables. The blocks before the
stage return at once, and the pass is cut off where the stage ends.
"""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from parity.common.errors import RunError
from parity.common.paths import Inputs, leaves, map_tensors
from parity.trace.lazy import LazyWeights, Rows, StandIn
from parity.trace.model import Model

_EXAMPLE = "the number of the example"


@dataclass(frozen=True)
class Stage:
    """With no block to start `after`, it starts at the model's inputs. With no `until`, it ends at its outputs."""

    after: str | None = None
    until: str | None = None
    rows: slice | None = None
    """The rows of the output head that it covers, if not all."""

    @property
    def is_whole(self) -> bool:
        return self.after is None and self.until is None

    def __str__(self) -> str:
        if self.rows is not None:
            return f"rows {self.rows.start} to {self.rows.stop - 1} of the head"
        return "the whole model" if self.is_whole else self.until or "the head"

    def inputs(self, inputs: Inputs, example: int, hidden: torch.Tensor | None) -> Inputs:
        """The arguments for a part of a model. `hidden` is the output of the block that it starts after."""
        if self.is_whole:
            return inputs
        return Inputs(inputs.args, {**inputs.kwargs, _EXAMPLE: example, **({self.after: hidden} if self.after else {})})


class _StageEnded(Exception):
    pass


class BlockResult(NamedTuple):
    output: Any
    shared: dict[int | str, dict[Any, Any]]
    """What the dicts among its arguments held afterwards. Blocks pass on keys and values that they share that way."""


def _dicts_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, MutableMapping[Any, Any]]:
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {key: value for key, value in arguments if isinstance(value, MutableMapping)}


def hidden_state(output: object) -> tuple[str, torch.Tensor]:
    """The first floating tensor that a block returned, with its path."""
    for path, leaf in leaves(output, "output"):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            return path, leaf
    raise RunError("A block returned no floating tensor, so the model cannot be checked a block at a time.")


class StagedModel:
    """One side of a check that goes through the stages in order. `call` is the case's way of calling `model`."""

    def __init__(self, model: Model, weights: LazyWeights, call: Callable[..., Any] | None) -> None:
        self.model, self.weights = model, weights
        self._call = model.target if call is None else partial(call, model.target)
        self._leading: set[str] = set()
        self._tokens: list[torch.Tensor] = []
        stack = next(iter(weights.blocks), "").rpartition(".")[0]
        self._outside = {
            name: module for name, module in model.modules.items() if not f"{name}.".startswith(f"{stack}.")
        }
        self.shares_state = False
        """Some block gets a tensor that has a gradient, other than the hidden state of the one before."""
        self._started_from: dict[int, BlockResult] = {}
        self.ended_with: dict[int, BlockResult] = {}
        """For each example, what the last block of the present stage returned."""

    def find_leading_modules(self, examples: Sequence[Inputs]) -> None:
        """Note which modules run or lend weights before the first block, and which tokens the embedding looks up."""

        def note(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if name in self.weights.blocks:
                self.weights.lent |= {leaf.owner for _, leaf in leaves((args, kwargs), "") if isinstance(leaf, StandIn)}
                raise _StageEnded
            self._leading.add(name)
            self._tokens += [args[0].flatten().cpu()] if name == self.weights.embedding and args else []

        self.weights.lent.clear()
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for name, module in self.model.modules.items():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(note, name), prepend=True, with_kwargs=True)
                )
            for inputs in examples:
                with contextlib.suppress(_StageEnded):
                    self._run(inputs)
        self._leading |= self.weights.lent
        if self.weights.embedding in self.weights.lent:  # Other code may use any of its rows.
            self._tokens = []

    def find_shared_gradients(self, inputs: Inputs) -> None:
        """Note whether the second block gets more that has a gradient than a hidden state, as from an encoder."""

        def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            tensors = {id(leaf) for _, leaf in leaves((args, kwargs), "") if getattr(leaf, "requires_grad", False)}
            self.shares_state |= len(tensors) > 1
            raise _StageEnded

        if len(blocks := list(self.weights.blocks)) > 1:
            hook = self.weights.blocks[blocks[1]].register_forward_pre_hook(note, prepend=True, with_kwargs=True)
            with hook, self.part(Stage(until=blocks[0])), torch.enable_grad(), contextlib.suppress(_StageEnded):
                self._run(inputs)

    @contextlib.contextmanager
    def part(self, stage: Stage, backward: bool = False, every_token: bool = False) -> Iterator[Model]:
        """The modules of `stage` with their weights. The embedding has only the rows in use, or `every_token`'s.

        The whole model holds its weights only for a `backward` pass. Otherwise each block reads them when it is called.
        """
        if stage.is_whole:
            with self.weights.holding(None if backward else ()):
                yield Model(self.model.target, parts={"": self.weights.model} if backward else {})
            return
        names, weights, rows = self._modules_of(stage), self.weights, dict[str, Rows]()
        if weights.embedding in names and self._tokens and not every_token:
            rows[str(weights.embedding)] = torch.cat(self._tokens).unique()
        if stage.rows is not None:
            rows[str(weights.head)] = stage.rows
        with weights.holding(names, rows):
            parts: dict[str, nn.Module | torch.Tensor] = {}
            for name in names:
                module = self.model.modules[name]
                # Only the weights of a module around the blocks belong to this stage, and not its children.
                parts |= (
                    dict(module.named_parameters(name, recurse=False)) if self._holds_blocks(name) else {name: module}
                )
            yield Model(partial(self._run_stage, stage), parts=parts)

    def size_of(self, stage: Stage) -> int:
        """The number of weights that a stage computes with, which is a measure of the time that it takes."""
        sizes = {
            name: sum(self.weights.model.get_parameter(weight).numel() for weight in self.weights.names[name])
            for name in self._modules_of(stage)
            if name in self.weights.names and name != self.weights.embedding
        }
        if stage.rows is not None:
            width = self.weights.model.get_parameter(f"{self.weights.head}.weight").shape[1]
            sizes[str(self.weights.head)] = width * (stage.rows.stop - stage.rows.start)
        return sum(sizes.values()) or 1

    def judged_earlier(self, stage: Stage) -> list[str]:
        """The leading modules, whose inputs come from the first stage."""
        return [name for name in self._modules_of(stage) if name in self._leading] if stage.after else []

    def go_on(self) -> None:
        """The next stage starts where the present one has ended."""
        shared = [result.shared for result in self.ended_with.values()]
        self.shares_state |= any(torch.is_tensor(leaf) for _, leaf in leaves(shared, ""))
        self._started_from, self.ended_with = self.ended_with, {}

    def _holds_blocks(self, name: str) -> bool:
        return any(block.startswith(f"{name}.".lstrip(".")) for block in self.weights.blocks)

    def _span(self, stage: Stage) -> tuple[list[str], list[str]]:
        """The blocks before `stage`, and those in it."""
        blocks = list(self.weights.blocks)
        start = 0 if stage.after is None else blocks.index(stage.after) + 1
        return blocks[:start], blocks[start : None if stage.until is None else blocks.index(stage.until) + 1]

    def _modules_of(self, stage: Stage) -> list[str]:
        """A leading module without weights, such as the rotary table, is part of every stage, since each reads it."""
        names = []
        for name, module in self._outside.items():
            has_weights = name in self.weights.names
            if not (has_weights or next(module.children(), None) is None):
                continue
            if (stage.after is None or not has_weights) if name in self._leading else stage.until is None:
                names.append(name)
        return [*names, *self._span(stage)[1]]

    def _run(self, inputs: Inputs) -> Any:
        inputs = inputs.map(lambda _, tensor: tensor.to(self.weights.device))
        return self._call(*inputs.args, **inputs.kwargs)

    def _run_stage(self, stage: Stage, *args: Any, **kwargs: Any) -> Any:
        example, hidden, called = kwargs.pop(_EXAMPLE), kwargs.pop(stage.after or "", None), set()
        # If anything but the next block reads the output of an earlier one, the NaN shows it.
        unknown = None if hidden is None else torch.full_like(hidden, torch.nan, device=self.weights.device)

        def skip(name: str, *args: Any, **kwargs: Any) -> Any:
            if name in called:
                raise RunError(f"{name} runs more than once, so the model cannot be checked a block at a time.")
            called.add(name)
            (earlier, shared), value = self._started_from[example], unknown
            if name == stage.after:
                value = hidden.to(self.weights.device)
                for key, held in _dicts_among(args, kwargs).items():
                    held.update({entry: item for entry, item in shared[key].items() if entry not in held})
            path = hidden_state(earlier)[0]
            return map_tensors(earlier, leaves(earlier, "output"), lambda at, other: value if at == path else other)

        def end(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            # The first run of an example is the plain one. Later ones may have hooks or other values.
            if example not in self.ended_with:
                result = output, {key: dict(held) for key, held in _dicts_among(args, kwargs).items()}
                self.ended_with[example] = BlockResult(
                    *map_tensors(result, leaves(result, ""), lambda _, t: t.detach().clone())
                )
            raise _StageEnded(hidden_state(output)[1])

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.weights.skipping({name: partial(skip, name) for name in self._span(stage)[0]}))
            if stage.until is not None:
                stack.enter_context(self.weights.blocks[stage.until].register_forward_hook(end, with_kwargs=True))
            try:
                output = self._run(Inputs(args, kwargs))
            except _StageEnded as ended:
                return {stage.until: ended.args[0]}
        if stage.until is not None:
            raise RunError(f"{stage.until} never ran, so the model cannot be checked a block at a time.")
        return output
