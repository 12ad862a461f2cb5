"""The kernels that the `kernels` library has swapped into a model, as transformers has it do when it loads one."""

from collections.abc import Iterable

from torch import nn


def hub_kernels(modules: Iterable[nn.Module]) -> list[str]:
    """Each kind of layer or function whose forward pass was replaced, with where the replacement comes from."""
    found = set()
    for module in modules:
        for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
            if (name := getattr(type(layer), "kernel_layer_name", None)) and "forward" in vars(layer):
                home = getattr(layer.forward, "__module__", None)
                # Hooks of other libraries replace `forward` too, with wrappers of the layer's own.
                if source := vars(layer).get("_kernel_repo") or (home != type(layer).forward.__module__ and home):
                    found.add(f"{name}: {source}")
    return sorted(found)
