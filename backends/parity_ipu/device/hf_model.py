"""What a layer's conversions get as `hf_model`: the reference's tree of modules, with its weights but without its code.

The worker's torch and transformers are those of the Poplar SDK, which could not load the reference itself.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Mapping

import torch

if TYPE_CHECKING:
    from .request import Array


def hf_config(modules: Mapping[str, Any], path: str, dtype: str) -> SimpleNamespace:
    """The config of the module at `path`. Without one it holds only the dtype, which is the one under test."""
    kind = getattr(torch, dtype)
    return SimpleNamespace(**{**(modules[path]["config"] or {}), "dtype": kind, "torch_dtype": kind})


def hf_model(modules: Mapping[str, Any], weights: Mapping[str, Array], dtype: str, path: str = "") -> torch.nn.Module:
    children = {name.rpartition(".")[2]: name for name in modules if name and name.rpartition(".")[0] == path}
    module = torch.nn.ModuleList() if children and all(map(str.isdigit, children)) else torch.nn.Module()
    vars(module).update(modules[path]["attributes"], config=hf_config(modules, path, dtype))
    for name, source in modules[path]["weights"].items():
        if source in weights:
            module.register_parameter(name, torch.nn.Parameter(torch.tensor(weights[source]), requires_grad=False))
    for name, child in children.items():
        module.add_module(name, hf_model(modules, weights, dtype, child))
    return module
