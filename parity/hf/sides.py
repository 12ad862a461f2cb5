"""The two factories of a case that compares two ways of running a named model."""

from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch

from parity.common.errors import InvalidArgument
from parity.examples.weights import redrawn
from parity.hf.attention import attend_in_pieces
from parity.hf.calling import is_autoencoder
from parity.hf.checkpoint import EAGER, MISSING, Checkpoint
from parity.hf.loading import quietly
from parity.hf.storage import Rounding, drop_padding
from parity.results.text import listing
from parity.trace.devices import CPU
from parity.trace.lazy import LazyWeights
from parity.trace.shards import distributed_like, is_dtensor


@dataclass(frozen=True)
class Reference:
    """The model with eager attention and eager experts, and with no kernels from the hub."""

    checkpoint: Checkpoint
    lazy: bool = False
    conversion: Checkpoint | None = None
    rounding: Rounding = field(default_factory=Rounding)
    """That of the `conversion`."""

    def __call__(self, dtype: torch.dtype | None) -> Any:
        return self.load(dtype)[0]

    def load(self, dtype: torch.dtype | None) -> tuple[Any, list[str]]:
        """The model, and the weights that were drawn because the checkpoint lacks them."""
        # It is the merged weights of an adapter that a conversion has rounded.
        merged = bool(self.rounding.dtypes)
        model, faults = self.checkpoint.load(dtype, merged, lazy=self.lazy, **EAGER, use_kernels=False)
        sizes = {name: weight.numel() for name, weight in model.state_dict().items()}
        missing = [name for name, fault in faults.items() if fault == MISSING]
        # A new head or an unused embedding may be absent. A hole in a language model, or a large one, is damage.
        in_trunk = any(name.startswith(f"{getattr(model, 'base_model_prefix', '')}.") for name in missing)
        is_damaged = 2 * sum(sizes.get(name, 0) for name in missing) > sum(sizes.values())
        is_damaged |= bool(missing) and not self.checkpoint.is_of_transformers
        if len(missing) < len(faults) or is_damaged or (in_trunk and self.checkpoint.is_causal):
            files = {name: f" in {stored.file.name}" for name, stored in self.checkpoint.stored().items()}
            problems = listing([f"{name}{files.get(name, '')} {fault}" for name, fault in faults.items()])
            raise InvalidArgument(
                f"The checkpoint {self.checkpoint.name} does not fit {type(model).__name__}: {problems}. Download or "
                "save it again, or name its class with --model-class. If it is a conversion to be checked, give it as "
                "--candidate."
            )
        if self.rounding.dtypes:
            self._round(model, dtype)
        draw(model, missing)
        if not self.lazy:
            attend_in_pieces(model)
        return model, missing

    def _round(self, model: Any, dtype: torch.dtype | None) -> None:
        dtypes = self.rounding.dtypes
        if (lazy := LazyWeights.of({"": model})) is None:
            # Rounding in two steps would now and then give another number.
            exact = model if dtype in (None, torch.float32) else self.checkpoint.load(None, merged=True, **EAGER)[0]
            state = model.state_dict()
            for name, weight in exact.state_dict().items():
                state[name].copy_(weight.to(dtypes.get(name, weight.dtype)))
            return
        # Rounded copies would not fit in memory, but the conversion's files are known to hold just those.
        assert self.conversion is not None
        drop_padding(other := self.conversion.load(dtype, merged=False, lazy=True, **EAGER)[0], self.checkpoint.vocab)
        own, rounded, same = lazy.read, other.lazy_weights.read, dtypes.keys() - self.rounding.changed
        lazy.read = lambda names: own(names) | rounded(same & {*names})
        for name, buffer in model.named_buffers():
            if name in same:
                buffer.copy_(other.get_buffer(name))


def draw(model: Any, names: Collection[str]) -> None:
    """Give these weights values that follow from their names. transformers draws others on every load."""
    for name, weight in model.named_parameters() if names else ():
        if name in names:
            is_gain = weight.ndim == 1 and name.endswith("weight")
            values = redrawn(name, torch.full(weight.shape, float(is_gain)), 0).to(weight.dtype)
            if weight.is_meta:
                owner, _, key = name.rpartition(".")
                setattr(model.get_submodule(owner), key, torch.nn.Parameter(values))
            else:
                weight.data.copy_(distributed_like(values, weight) if is_dtensor(weight) else values)


@dataclass(frozen=True)
class Candidate:
    """The model as its library loads it by default, but for what is set here."""

    checkpoint: Checkpoint
    attn: str | None = None
    experts: str | None = None
    compile: bool = False
    backward: bool = False
    """Whether its gradients are checked. transformers gives a model in eval mode kernels that may have none."""
    lazy: bool = False
    drawn: tuple[str, ...] = ()
    """The weights that the reference's checkpoint lacks."""
    vocab: int = 0
    """The reference's. A conversion may have more tokens, so that ranks or tiles divide them."""
    has_own_weights = True

    @property
    def kernels(self) -> dict[str, str]:
        chosen = {"attn_implementation": self.attn, "experts_implementation": self.experts}
        return {option: kernel for option, kernel in chosen.items() if kernel is not None}

    def __call__(self, dtype: torch.dtype, mesh: Any = None, device: torch.device = CPU) -> Any:
        return self.load(None, dtype, mesh, device)[0]

    def load(
        self, reference: Any, dtype: torch.dtype, mesh: Any = None, device: torch.device = CPU
    ) -> tuple[Any, dict[str, str]]:
        """The model, and the weights that its checkpoint failed to supply."""
        options: dict[str, Any] = self.kernels | ({} if mesh is None else _sharding(mesh))
        if device.type != "cpu" and (mesh is None or mesh.size() == 1):
            # transformers picks kernels for the device that it loads to, and keeps them if the model is moved later.
            options["device_map"] = {"": device}
        if self.checkpoint.tiny:
            model, faults = self.checkpoint.reloaded(reference, dtype=dtype, **options), dict[str, str]()
        elif self.checkpoint.adapter is not None:
            model, faults = self.checkpoint.load(dtype, merged=True)
            model = self.checkpoint.reloaded(model, dtype=dtype, **options)
        else:
            model, faults = self.checkpoint.load(dtype, lazy=self.lazy, **options)
        if mesh is None or mesh.size() == 1:
            drop_padding(model, self.vocab)
        elif self.vocab and (head := model.get_output_embeddings()) is not None:
            head.register_forward_hook(lambda _, args, logits: logits[..., : self.vocab])
        draw(model, self.drawn)
        faults = {name: fault for name, fault in faults.items() if name not in self.drawn}
        if self.backward and getattr(model, "use_kernels", False) and hasattr(model, "kernels_mode"):
            with quietly():
                model.kernels_mode = import_module("kernels").Mode.TRAINING
        # Wrapping the module would leave out `generate`, which calls the module inside.
        for method in () if not self.compile else ("encode", "decode") if is_autoencoder(model) else ("forward",):
            setattr(model, method, torch.compile(getattr(model, method)))
        return model, faults


class CandidateBesideReference(Candidate):
    """A tiny model takes the reference's drawn weights. A conversion's gradients may pair only by those weights."""

    def __call__(self, reference: Any, dtype: torch.dtype, mesh: Any = None, device: torch.device = CPU) -> Any:  # type: ignore[override]
        # The reference was moved to the device, where it would only take the candidate's room.
        return self.load(reference.cpu(), dtype, mesh, device)[0]


def _sharding(mesh: Any) -> dict[str, Any]:
    config = import_module("transformers.distributed").DistributedConfig
    options: dict[str, Any] = {"tp_size": mesh.size()}
    if "ep" in mesh.mesh_dim_names:
        # transformers 5.17 has only the switch.
        options |= {"ep_size": mesh.size()} if hasattr(config, "ep_size") else {"enable_expert_parallel": True}
    return {"distributed_config": config(**options)}
