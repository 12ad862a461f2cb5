"""One side of a comparison: something to call, and the state that it holds."""

from __future__ import annotations

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from parity.common.errors import our_own_work
from parity.common.torch_internals import WRAPPER_NAMES, gradient_hooks, is_persistent, keeping_gradient_hooks
from parity.examples.inputs import rounded
from parity.examples.weights import renamed
from parity.trace.capture import captured

LARGE = 2**18


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def is_large(tensor: torch.Tensor) -> bool:
    """Whether it is worth some trouble not to copy `tensor`."""
    return is_plain(tensor) and tensor.numel() >= LARGE


def under_first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each tensor once, though it may be tied to others."""
    first = {id(tensor): name for name, tensor in reversed([*tensors.items()])}
    return {name: tensor for name, tensor in tensors.items() if first[id(tensor)] == name}


class Model:
    """A module or function with its modules, parameters and buffers by name. A tied parameter has all its names.

    A `given` one is the user's own object, which is cast anew for each run. A `shared` one outlives a run, so each
    run must leave it as it was. `parts` are the modules of a lazy model that hold their weights for now, by name.
    """

    def __init__(
        self, target: Callable[..., Any], given: bool = False, parts: dict[str, nn.Module | torch.Tensor] | None = None
    ) -> None:
        self.is_streamed = parts is not None
        self.target, self.given, self.shared = target, given, given or self.is_streamed
        self.cleanup = contextlib.ExitStack()
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        self.stored: set[str] = set()
        """The buffers that a checkpoint would hold."""
        self._follow_dtype: set[str] = set()
        self._holders: dict[str, tuple[nn.Module, str]] = {}
        self.renames: dict[str, str] = {}
        """The reference's names for the modules that hold its paired parameters."""
        with our_own_work():
            roots, self._bindings = captured(target) if parts is None else (parts, [])
        self.roots = [root for root in roots.values() if isinstance(root, nn.Module)]
        for name, root in roots.items():
            if isinstance(root, nn.Module):
                self._add_module("" if len(self.roots) == 1 and parts is None else name, root)
        for name, root in roots.items():
            if isinstance(root, torch.Tensor) and not any(root is held for held in self.state().values()):
                trained = (root.requires_grad and (given or root.is_leaf)) or isinstance(root, nn.Parameter)
                (self.parameters if trained else self.buffers)[name] = root
                self._follow_dtype.add(name)

    def __getstate__(self) -> dict[str, Any]:
        """A tensor is pickled without its gradient hooks, which may well scale or reduce the gradient."""
        return {"attributes": vars(self), "hooks": [(t, gradient_hooks(t)) for t in self.state().values()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        for tensor, hooks in state["hooks"]:
            for register in hooks.keys() - gradient_hooks(tensor).keys():
                for hook in hooks[register]:
                    getattr(tensor, register)(hook)

    def _add_module(self, prefix: str, root: nn.Module) -> None:
        if isinstance(root, nn.parallel.DistributedDataParallel | nn.DataParallel):
            root = root.module
        for wrapped, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            path = WRAPPER_NAMES.sub("", wrapped).rstrip(".")
            self.modules.setdefault(path, module)
            parameters = dict(module.named_parameters(path, recurse=False, remove_duplicate=False))
            self.parameters.update(parameters)
            attributes = {key: value for key, value in vars(module).items() if isinstance(value, torch.Tensor)}
            for key, buffer in {**attributes, **dict(module.named_buffers(recurse=False))}.items():
                name = f"{path}.{key}".lstrip(".")
                (self.parameters if buffer.is_leaf and buffer.requires_grad else self.buffers)[name] = buffer
                if key not in attributes and is_persistent(module, key):
                    self.stored.add(name)
                    self._holders[name] = module, key
                    if parameters:
                        self._follow_dtype.add(name)

    def state(self) -> dict[str, torch.Tensor]:
        return {**self.parameters, **self.buffers}

    def weights(self) -> dict[str, torch.Tensor]:
        """What a checkpoint would hold."""
        return {**self.parameters, **{name: self.buffers[name] for name in sorted(self.stored)}}

    def persistent_state(self) -> dict[str, torch.Tensor]:
        """The weights and the captured tensors as they are now, each once. Other buffers are private caches."""
        state = dict(self.parameters)
        for name in sorted((self.stored | self._follow_dtype) & self.buffers.keys()):
            # A module may update a buffer by assigning a new tensor.
            now = getattr(*self._holders[name], None) if name in self._holders else self.buffers[name]
            if isinstance(now, torch.Tensor):
                state.setdefault(renamed(name, self.renames), now)
        return under_first_names(state)

    def ties(self) -> list[list[str]]:
        """The groups of names that stand for one parameter."""
        groups: dict[int, list[str]] = {}
        for name, parameter in self.parameters.items():
            groups.setdefault(id(parameter), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def cast(self, dtype: torch.dtype | None, all_buffers: bool, keep: Collection[int] = ()) -> None:
        """Cast parameters, and the stored buffers that sit beside parameters, as batch-norm statistics do.

        Other buffers, such as rotary tables, keep their precision as under `from_pretrained(dtype=...)`.
        """
        for name, tensor in self.state().items():
            follows = all_buffers or name in self.parameters or name in self._follow_dtype
            if follows and is_plain(tensor) and id(tensor) not in keep:
                data = tensor.detach()
                if (cast := rounded(data, dtype)) is not data:
                    tensor.data = cast

    def set_mode(self, train: bool | None) -> None:
        """With None, each module stays in the mode that it has."""
        for root in () if train is None else self.roots:
            with contextlib.suppress(NotImplementedError):  # An exported program has its mode built in.
                # A model that is in training mode already may have parts that were frozen on purpose. One
                # that is in eval mode already may have been given kernels that `eval` would swap.
                modes = [module.training for module in root.modules() if hasattr(module, "training")]
                if modes and (not modes[0] if train else any(modes)):
                    root.train(bool(train))

    @contextlib.contextmanager
    def borrowed(self, read_only: Collection[torch.Tensor] = ()) -> Iterator[None]:
        """Work on copies of all but the `read_only` tensors, then put back values, gradients, modes and caches."""
        tensors = {id(t): (t, t.detach(), t.grad if _holds_grad(t) else None) for t in self.state().values()}
        modules = [module for root in self.roots for module in root.modules()]
        # A scripted module keeps its mode outside its attributes, and a frozen one has none.
        attributes = [(module, getattr(module, "training", None), dict(vars(module))) for module in modules]
        containers = [
            (value, _contents(value))
            for _, _, held in attributes
            for value in held.values()
            if issubclass(type(value), dict | list | set)  # A proxy may only claim to be one.
        ]
        # The large weights of a streamed model are read anew for each stage, so nobody sees what a run does to them.
        uncopied = set(map(id, (*read_only, *filter(is_large, self.parameters.values() if self.is_streamed else ()))))
        try:
            for tensor, data, _ in tensors.values():
                if _holds_grad(tensor):
                    tensor.grad = None
                if is_plain(tensor) and id(tensor) not in uncopied:
                    tensor.data = data.clone()
            with contextlib.ExitStack() as undo:
                undo.enter_context(keeping_gradient_hooks(self.parameters.values()))
                for weight in [weight for weight in self.parameters.values() if weight.is_leaf]:
                    undo.callback(setattr, weight, "requires_grad", weight.requires_grad)
                for binding in self._bindings:
                    binding.enforce(undo)
                yield
        finally:
            for tensor, data, grad in tensors.values():
                if _holds_grad(tensor):
                    tensor.grad = None
                if is_plain(tensor):
                    tensor.data = data
                if grad is not None:
                    tensor.grad = grad
            for module, training, held in attributes:
                vars(module).clear()
                vars(module).update(held)
                if training is not None:
                    module.training = training
            for container, contents in containers:
                _put_back(container, contents)

    def adopt_names(self, *references: Model, parameters: bool) -> None:
        """Take the reference's names for modules and, if asked, for parameters.

        A pair is the same object, or has the same name, or (parameters only) has the same values.
        """
        mine = {id(module) for module in self.modules.values()}
        self.modules |= {name: module for name, module in references[0].modules.items() if id(module) in mine}
        if parameters:
            own = {id(tensor): name for name, tensor in reversed(self.parameters.items())}
            self.parameters = self._paired_parameters([reference.parameters for reference in references])
            self.renames = {
                own[id(tensor)].rpartition(".")[0]: name.rpartition(".")[0]
                for name, tensor in reversed(self.parameters.items())
                if id(tensor) in own and name in references[0].parameters
            }

    def _paired_parameters(self, tables: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        state = self.state()
        mine = {id(tensor) for tensor in state.values()}
        paired = {name: tensor for table in tables for name, tensor in table.items() if id(tensor) in mine}

        def free() -> dict[str, torch.Tensor]:
            taken = {id(tensor) for tensor in paired.values()}
            return {name: tensor for name, tensor in state.items() if id(tensor) not in taken}

        paired |= {name: tensor for name, tensor in free().items() if name in tables[0] and name not in paired}
        for name, wanted in tables[0].items():
            if name not in paired and not any(tables[0].get(other) is wanted for other in paired):
                # Fresh gains are all ones, so among equal values the name that ends most alike decides.
                equal = {own: tensor for own, tensor in free().items() if _same_values(tensor, wanted)}
                if equal:
                    paired[name] = equal[max(equal, key=lambda own: _shared_ending(own, name))]
        return {name: tensor for name, tensor in free().items() if name in self.parameters} | paired


def _builtin_kind(container: object) -> Any:
    """A subclass may forbid copying or writing, as a frozen config does. The methods of this base class never do."""
    return next(kind for kind in (OrderedDict, dict, list, set) if isinstance(container, kind))


def _contents(container: Any) -> list[Any]:
    """Those of a mapping are its keys and values in turn."""
    kind = _builtin_kind(container)
    items = kind.items(container) if issubclass(kind, dict) else [kind.__iter__(container)]
    return [part for item in items for part in item]


def _put_back(container: Any, contents: list[Any]) -> None:
    """Its own methods come first, since it may keep an index. One that the run has not changed is left alone."""
    if len(now := _contents(container)) == len(contents) and all(map(operator.is_, now, contents)):
        return
    for kind in (type(container), _builtin_kind(container)):
        with contextlib.suppress(Exception):
            kind.clear(container)
            if isinstance(container, dict):
                for key, value in zip(contents[::2], contents[1::2], strict=True):
                    kind.__setitem__(container, key, value)
            else:
                (kind.extend if isinstance(container, list) else kind.update)(container, contents)
            return


def _shared_ending(one: str, other: str) -> int:
    """How many parts at the end of two names are the same, if one name ends in the whole of the other."""
    shorter, longer = sorted((one, other), key=len)
    return shorter.count(".") + 1 if f".{longer}".endswith(f".{shorter}") else 0


def _holds_grad(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf or tensor.retains_grad


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (is_plain(a) and is_plain(b) and a.shape == b.shape):
        return False
    return torch.equal(a.detach().cpu(), b.detach().cpu().to(a.dtype))
