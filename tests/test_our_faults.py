"""A model may hold read-only containers, and a fault of parity is never laid at the model's door."""

import copy
from collections import OrderedDict, UserDict, defaultdict
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

import parity
from parity.trace.model import Model

WRITING = ("update", "clear", "extend", "append", "add", "pop", "__setitem__", "__delitem__", "__copy__")


def frozen(kind, *arguments):
    def refuse(*_):
        raise RuntimeError("It is frozen.")

    subclass = type("Frozen", (kind,), {})
    made = subclass(*arguments)
    for name in WRITING:
        setattr(subclass, name, refuse)
    return made


CONTAINERS = {
    "dict": lambda: frozen(dict, {"a": 1}),
    "ordered": lambda: frozen(OrderedDict, {"b": 1, "a": 2}),
    "default": lambda: frozen(defaultdict, list, {"a": 1}),
    "user": lambda: frozen(UserDict, {"a": 1}),
    "list": lambda: frozen(list, [1, 2]),
    "set": lambda: frozen(set, {1, 2}),
    "proxy": lambda: MappingProxyType({"a": 1}),
    "fx": lambda: immutable_dict(a=immutable_list([1])),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_model_may_hold_a_read_only_container(kind):
    reference, x = nn.Linear(8, 4), torch.randn(3, 8)
    candidate = copy.deepcopy(reference)
    reference.settings, candidate.settings = CONTAINERS[kind](), CONTAINERS[kind]()
    parity.assert_parity(reference, candidate, x)
    assert list(reference.settings) == list(CONTAINERS[kind]())
    candidate.weight.data *= 1.01
    assert parity.check(reference, candidate, x).status == "failed"


def test_what_a_run_adds_to_a_container_is_taken_out_again():
    module = nn.Identity()
    module.log, module.cache = frozen(list, [1]), OrderedDict(a=1, b=2)
    with Model(module).borrowed():
        list.append(module.log, 2)
        module.cache.move_to_end("a")
        module.cache["c"] = 3
    assert (module.log, module.cache) == ([1], OrderedDict(a=1, b=2))


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_slip_in_parity_is_called_that(monkeypatch, side):
    models, set_mode = {"reference": nn.Linear(4, 4), "candidate": nn.Linear(4, 4)}, Model.set_mode
    monkeypatch.setattr(
        Model, "set_mode", lambda self, mode: set_mode(None if self.target is models[side] else self, mode)
    )
    result = parity.check(*models.values(), torch.randn(2, 4))
    assert (result.status, "parity itself raised AttributeError" in result.reason) == ("error", True), result
    assert f"The {side} raised" not in result.reason


@pytest.mark.parametrize("broken", [lambda x: {}["absent"], lambda x, y: x, nn.Linear(3, 3), torch.add])
def test_an_error_of_the_model_is_still_its_own(broken):
    for side, models in (("reference", (broken, torch.sin)), ("candidate", (torch.sin, broken))):
        assert parity.check(*models, torch.randn(2, 4)).reason.startswith(f"The {side} raised")
