"""A model whose weights stay in its checkpoint's files, except while they are in use."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from parity.common.errors import RunError
from parity.common.limits import require_memory
from parity.common.torch_internals import without_dispatch_modes

Rows = torch.Tensor | slice
Reader = Callable[[Collection[str]], dict[str, torch.Tensor]]
"""Gives weights by name, as they are stored. They are mapped from their files, and so take no memory of their own."""
_DESCRIBING = ("__get__", "size", "dim", "numel", "is_floating_point")


class StandIn(nn.Parameter):
    """Has the shape, dtype and device of an absent weight of the module `owner`. Any use of its values reads them."""

    owner: str
    like: torch.Tensor
    fetch: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def filled(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(filled, value))
            return value.fetch() if isinstance(value, StandIn) else value

        describes = getattr(func, "__name__", "") in _DESCRIBING and isinstance(args[0], StandIn)
        if describes and not torch.is_tensor(answer := func(args[0].like, *args[1:], **(kwargs or {}))):
            return answer
        return func(*filled(args), **{key: filled(value) for key, value in (kwargs or {}).items()})


class LazyWeights:
    """Takes charge of the parameters of `model` that are on the meta device, and becomes its `lazy_weights`.

    Each block, and each other module that has weights, reads them when it is called and drops them when it returns.
    A weight outside the blocks is also read when other code uses it without calling its module.
    `embedding` and `head` name the two matrices that have a row for each token.
    """

    def __init__(self, model: nn.Module, read: Reader, embedding: str | None, head: str | None) -> None:
        self.model, self.read, self.embedding, self.head = model, read, embedding, head
        self.blocks = blocks_of(model)
        self.device = torch.device("cpu")
        self.names: dict[str, list[str]] = defaultdict(list)
        """The names of the weights of each block, and of each other module that has some of its own."""
        for name, weight in model.named_parameters(remove_duplicate=False):
            if weight.is_meta:
                block = next((block for block in self.blocks if name.startswith(f"{block}.")), None)
                self.names[block or name.rpartition(".")[0]].append(name)
        self.names = dict(self.names)
        self._calls: list[tuple[str, contextlib.ExitStack]] = []
        self._skipped: Collection[str] = ()
        self._tokens: torch.Tensor | None = None
        self._revise: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, values: values
        self.lent: set[str] = set()
        """The modules whose weights other code has used."""
        inside = tuple(f"{block}." for block in self.blocks)
        # `generate` calls an encoder by itself, so any module outside the blocks may be the outermost call.
        outside = [name for name, _ in model.named_modules() if not name.startswith(inside)]
        for name in dict.fromkeys([*outside, *self.names]):
            model.get_submodule(name).register_forward_pre_hook(partial(self._before, name))
            model.get_submodule(name).register_forward_hook(partial(self._after, name), always_call=True)
        vars(model)["lazy_weights"] = self

    @classmethod
    def of(cls, modules: Mapping[str, nn.Module]) -> LazyWeights | None:
        """Those of the top-level one of these `modules`, if it has them."""
        found = {
            name: vars(module)["lazy_weights"] for name, module in modules.items() if "lazy_weights" in vars(module)
        }
        if inner := [name for name, weights in found.items() if weights.model is not modules.get("")]:
            raise RunError(
                f"{inner[0]} was loaded with lazy=True, but is only a part of the model. Give the lazy model itself, "
                "and say how to call it with call=, or load it without lazy=True."
            )
        return found.get("")

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint would hold, in the dtypes in which it is stored. Tied weights are one object."""
        stored, made = self.read([name for names in self.names.values() for name in names]), dict[int, torch.Tensor]()
        state = self.model.state_dict(keep_vars=True)
        for name in state.keys() & stored.keys():
            state[name] = made.setdefault(id(state[name]), nn.Parameter(stored[name], state[name].requires_grad))
        return state

    @contextlib.contextmanager
    def computing_in(self, dtype: torch.dtype | None, device: torch.device) -> Iterator[None]:
        """A model that has some weights of `dtype` was loaded in it, and keeps the others as they are."""
        weights = [weight for weight in self.model.parameters() if weight.is_floating_point()]
        with contextlib.ExitStack() as undo:
            for weight in weights if dtype and all(weight.dtype != dtype for weight in weights) else ():
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.to(dtype)
            for weight in [weight for weight in weights if not weight.is_meta and weight.device != device]:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.to(device)
            for module in self.model.modules():
                for key, buffer in module.named_buffers(recurse=False):
                    _replace(undo, module, key, buffer.to(device))
            _replace(undo, self, "device", device)
            yield

    @contextlib.contextmanager
    def revising(self, revise: Callable[[str, torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Compute with `revise(name, stored)` in place of each weight that is read."""
        with contextlib.ExitStack() as undo:
            _replace(undo, self, "_revise", revise)
            yield

    @contextlib.contextmanager
    def holding(
        self, modules: Collection[str] | None = None, rows: Mapping[str, Rows] | None = None, frozen: bool = False
    ) -> Iterator[None]:
        """Give these `modules`, or all, their weights. The embedding and the head may get only some of their `rows`."""
        rows, made = rows or {}, dict[tuple[str, int], nn.Parameter]()
        names = [name for module in (self.names if modules is None else modules) for name in self.names.get(module, ())]
        with contextlib.ExitStack() as undo:
            with without_dispatch_modes():
                stored = self.read([name for name in names if self._is_absent(self.model.get_parameter(name))])
                self._require_room({name: t for name, t in stored.items() if name.rpartition(".")[0] not in rows})
                for name, values in stored.items():
                    owner, _, key = name.rpartition(".")
                    if self._is_absent(blank := self.model.get_parameter(name)):
                        # A module that is tied to the embedding must not get only the embedding's rows.
                        if (tie := owner if owner in rows else "", id(blank)) not in made:
                            values = self._revise(name, values)
                            values = (values[rows[owner]] if owner in rows else values).to(self.device, blank.dtype)
                            made[tie, id(blank)] = nn.Parameter(values, blank.requires_grad and not frozen)
                        _replace(undo, self.model.get_submodule(owner), key, made[tie, id(blank)])
            if self.embedding is not None and isinstance(tokens := rows.get(self.embedding), torch.Tensor):
                embedding, known = self.model.get_submodule(self.embedding), tokens.tolist()
                padding = embedding.padding_idx
                _replace(undo, embedding, "padding_idx", known.index(padding) if padding in known else None)
                _replace(undo, self, "_tokens", tokens.to(self.device))
            yield

    @contextlib.contextmanager
    def skipping(self, results: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        """These blocks read no weights, and return what their function in `results` does."""
        with contextlib.ExitStack() as undo:
            _replace(undo, self, "_skipped", results.keys())
            for name, result in results.items():
                attributes = vars(self.blocks[name])
                undo.callback(attributes.update, {key: attributes[key] for key in attributes.keys() & {"forward"}})
                undo.callback(attributes.pop, "forward")
                attributes["forward"] = result
            yield

    def _is_absent(self, weight: torch.Tensor) -> bool:
        return weight.is_meta or isinstance(weight, StandIn)

    def _place_stand_ins(self, undo: contextlib.ExitStack) -> None:
        for name in (name for owner in self.names.keys() - self.blocks.keys() for name in self.names[owner]):
            if (blank := self.model.get_parameter(name)).is_meta:
                owner, _, key = name.rpartition(".")
                with without_dispatch_modes():
                    like = torch.zeros((), dtype=blank.dtype, device=self.device).expand(blank.shape)
                    stand_in = StandIn(like, False)
                vars(stand_in).update(owner=owner, like=like, fetch=partial(self._lend, name, blank.dtype))
                _replace(undo, self.model.get_submodule(owner), key, stand_in)

    def _lend(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        self.lent.add(name.rpartition(".")[0])
        with without_dispatch_modes():
            self._require_room(stored := self.read([name]))
            return nn.Parameter(self._revise(name, stored[name]).to(self.device, dtype), False)

    def _require_room(self, stored: Mapping[str, torch.Tensor]) -> None:
        blanks = {id(weight := self.model.get_parameter(name)): (weight, t) for name, t in stored.items()}
        cast = [blank for blank, values in blanks.values() if blank.dtype != values.dtype]
        count = sum(blank.numel() for blank in cast)
        require_memory(
            sum(b.nbytes for b in cast), f"{count:,} parameters must be held in another dtype than is stored"
        )

    def _before(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._calls.append((name, held := contextlib.ExitStack()))
        if name in self._skipped:
            return None
        ids = args[0] if name == self.embedding and args else None
        if len(self._calls) == 1:
            self._place_stand_ins(held)
        if name in self.names and self._is_absent(self.model.get_parameter(self.names[name][0])):
            held.enter_context(self.holding([name], None if ids is None else {name: ids.unique().cpu()}, frozen=True))
        if ids is None or self._tokens is None:
            return None
        if not torch.isin(ids, self._tokens).all():
            raise RunError(f"{name} got other tokens than in its first call, and holds no rows for them.")
        return torch.searchsorted(self._tokens, ids.contiguous()), *args[1:]

    def _after(self, name: str, *_: object) -> None:
        if self._calls and self._calls[-1][0] == name:
            self._calls.pop()[1].close()


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the `ModuleList` that has the most weights."""
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    name = max(stacks, key=lambda name: sum(weight.numel() for weight in stacks[name].parameters()), default=None)
    return {} if name is None else {f"{name}.{key}": block for key, block in stacks[name].named_children()}


def _replace(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
