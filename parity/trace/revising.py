"""A reference that computes with other values of its weights, such as those that a candidate's file holds."""

import contextlib
import copy
from collections.abc import Callable, Iterator

import torch
from torch import nn

from parity.trace.devices import CPU
from parity.trace.lazy import LazyWeights
from parity.trace.model import Model

Revise = Callable[[str, torch.Tensor], torch.Tensor]
"""Takes a weight's name and its values as they are stored, and gives the values to compute with."""


def stored_parameters(reference: Model) -> dict[str, torch.Tensor]:
    """Those of a lazy reference are mapped from its files, and so take no memory."""
    lazy = LazyWeights.of(reference.modules)
    state = lazy.state() if lazy else reference.parameters
    return {name: state[name].detach() for name in reference.parameters}


@contextlib.contextmanager
def revised(reference: Model, revise: Revise, dtype: torch.dtype) -> Iterator[Model]:
    """A copy of the module in `dtype`, or the lazy module itself, which revises each weight whenever it reads it.

    Tied weights stay tied if their new values are equal.
    """
    if lazy := LazyWeights.of(reference.modules):
        with lazy.computing_in(dtype, CPU), lazy.revising(revise):
            yield reference
        return
    copies: dict[int, nn.Parameter] = {}
    untied: dict[str, nn.Parameter] = {}
    for name, weight in reference.parameters.items():
        new = nn.Parameter(revise(name, weight.detach()).to(weight.device, dtype), weight.requires_grad)
        if (first := copies.setdefault(id(weight), new)) is not new and not torch.equal(first, new):
            untied[name] = new
    module = copy.deepcopy(reference.modules[""], dict(copies))
    for name, new in untied.items():
        owner, _, key = name.rpartition(".")
        setattr(module.get_submodule(owner), key, new)
    model = Model(module, given=reference.given)
    model.shared = True
    del reference, weight  # The original may be freed while the copy is in use.
    yield model
