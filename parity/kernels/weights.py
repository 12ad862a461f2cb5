"""Finds the reference's weights among a solution's tensors, and gives constant ones other values."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn

Arrange = Callable[[torch.Tensor], torch.Tensor]


def pairs(own: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> Iterator[tuple[str, str, Arrange]]:
    """Both sides were built from one seed, so a weight may be known by its values, whatever its name and layout."""
    own, free = dict(own), dict(theirs)

    def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a.numel() == b.numel() and a.detach().cpu().flatten().equal(b.detach().cpu().to(a.dtype).flatten())

    def words(name: str) -> set[str]:
        return {*name.replace("gamma", "weight").replace("beta", "bias").replace("_", ".").split(".")}

    def layouts(other: torch.Tensor) -> Iterator[Arrange]:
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


def constant_of(weight: torch.Tensor) -> float | None:
    values = weight.detach().flatten()
    return float(values[0]) if values.is_floating_point() and len(values) and values.eq(values[0]).all() else None


def exchanges(paired: Mapping[str, str], weights: Mapping[str, torch.Tensor]) -> Iterator[dict[str, str]]:
    """The ways to exchange weights that begin alike, such as two biases of zeros, unless their names tell."""
    alike: dict[object, list[str]] = {}
    for name, weight in weights.items():
        if name in paired.values() and (value := constant_of(weight)) is not None:
            alike.setdefault((value, weight.numel()), []).append(name)
    groups = [names for names in alike.values() if any(paired.get(name) != name for name in names)]
    for orders in itertools.product(*(itertools.islice(itertools.permutations(names), 24) for names in groups)):
        yield dict(zip(itertools.chain(*groups), itertools.chain(*orders), strict=True))


def with_other_gains(build: Callable[[], nn.Module]) -> nn.Module:
    """Weights that would be all ones or all zeros are not. That holds from the start, in case they get folded."""

    def fill(value: float, weight: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(torch.initial_seed() + int(value))
        weight.detach().copy_(value + 0.3 * torch.randn(weight.numel(), generator=generator).view(weight.shape))
        return weight

    with contextlib.ExitStack() as patches:
        for value, name in enumerate(("zeros_", "ones_")):
            patches.enter_context(mock.patch.object(nn.init, name, functools.partial(fill, value)))
        model = build()
    for weight in model.parameters():
        if (constant := constant_of(weight)) is not None and constant in (0, 1):
            fill(constant, weight)
    return model
