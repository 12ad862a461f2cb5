"""What a function reaches, and what hangs on its weights, is the same in this process and on ranks."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from parity_tp import TensorParallel

everywhere = pytest.mark.parametrize("backend", [parity.Local(), TensorParallel(2)], ids=lambda backend: backend.label)

LAYER = nn.Linear(4, 4)
TABLE = {"layer": LAYER}
THIS_MODULE = sys.modules[__name__]


def by_a_global(x):
    return F.linear(x, LAYER.weight, LAYER.bias)


def by_a_container(x):
    return TABLE["layer"](x)


def by_a_default(x, layer=LAYER):
    return layer(x)


def by_a_modules_function(x):
    return THIS_MODULE.by_a_global(x)


class Holder:
    layer = LAYER


class ByAClass(Holder):
    def __call__(self, x):
        return self.layer(x)


class ByAMethod:
    @staticmethod
    def run(x):
        return by_a_global(x)

    def __call__(self, x):
        return self.run(x)


@everywhere
@pytest.mark.parametrize(
    "candidate",
    [by_a_global, by_a_container, by_a_default, by_a_modules_function, ByAClass(), ByAMethod()],
    ids=lambda candidate: getattr(candidate, "__name__", type(candidate).__name__),
)
def test_weights_are_cast_and_paired_however_they_are_reached(backend, candidate):
    result = parity.assert_parity(LAYER, candidate, torch.randn(3, 4), dtype="bf16", backend=backend)
    assert {"grad(weight)", "grad(bias)"} <= {tensor.tensor for tensor in result.tensors}


def test_ranks_get_their_own_globals_back(run):
    parity.assert_parity(LAYER, by_a_global, torch.randn(3, 4), backend=TensorParallel(2))
    assert run(lambda: torch.neg, lambda: is_untouched, backend=TensorParallel(2), examples=1).passed


def is_untouched(x):
    assert globals()["LAYER"] is globals()["TABLE"]["layer"]
    return -x


def double(weight):
    weight.register_hook(lambda grad: 2 * grad)


def double_afterwards(weight):
    def hook(weight):
        weight.grad *= 2

    weight.register_post_accumulate_grad_hook(hook)


@everywhere
@pytest.mark.parametrize("hook", [double, double_afterwards])
def test_a_weights_gradient_hooks_run_once(backend, hook):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    hook((hooked := copy.deepcopy(model)).weight)
    result = parity.check(model, hooked, x, backend=backend)
    assert {comparison.tensor for comparison in result.failure.comparisons} == {"grad(weight)"}
    assert parity.check(hooked, hooked, x, backend=backend).passed
