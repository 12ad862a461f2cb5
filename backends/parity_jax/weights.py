"""Carries weights from the reference's names and layouts to Flax's, and gradients back."""

from collections.abc import Collection, Mapping

import torch

from parity.adapter import Job, reference_weights, renamed, to_candidate

# What Flax's layers call the tensors of torch's.
_FLAX_NAMES = {"weight": ("kernel", "scale", "embedding"), "running_mean": ("mean",), "running_var": ("var",)}


class Weights:
    """`values` are the reference's weights under the candidate's names. `names` are those that the candidate has."""

    def __init__(self, job: Job, names: Collection[str] | None) -> None:
        mapping, weights = job.case.weights, reference_weights(job)
        self.values: dict[str, torch.Tensor] = {}
        self.trained: set[str] = set()
        """The candidate's names for the reference's parameters."""
        self._keys: dict[str, tuple[str, list[int]]] = {}
        if callable(mapping):
            with torch.enable_grad():
                self.values = to_candidate(weights, mapping)
            self.trained = {name for name, value in self.values.items() if value.requires_grad}
            return
        for name, value in weights.items():
            key = renamed(name, mapping or {})
            owner, dot, leaf = key.rpartition(".")
            options = [key, *(owner + dot + other for other in _FLAX_NAMES.get(leaf, ()))]
            own = next((option for option in options if names is None or option in names), key)
            # torch keeps a kernel as (out, in, *window), and Flax as (*window, in, out).
            is_kernel = own.rpartition(".")[2] == "kernel" and not name.endswith("kernel") and value.ndim > 1
            order = [*range(2, value.ndim), 1, 0] if is_kernel else list(range(value.ndim))
            self.values[own], self._keys[own] = value.permute(order), (key, order)
            self.trained |= {own} if value.requires_grad else set()

    def as_mapped(self, grads: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The gradients as the case's `weights=` names them and lays them out."""
        mapped = {}
        for name, grad in grads.items():
            key, order = self._keys.get(name, (name, []))
            mapped[key] = (
                grad.permute(sorted(range(grad.ndim), key=order.__getitem__)) if len(order) == grad.ndim else grad
            )
        return mapped
