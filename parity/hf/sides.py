"""The factories, inputs and call of a case that compares two ways of running a causal LM."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from parity.errors import InvalidArgument
from parity.examples.inputs import require_room_for_inputs
from parity.examples.seeds import generator
from parity.execution.devices import CPU
from parity.hf.attention import attend_in_pieces
from parity.hf.checkpoint import EAGER, Checkpoint, reloaded
from parity.hf.loading import quietly
from parity.results.text import listing

_TEXT = (
    "A cat sat on a mat, and it stayed there until the sun had crossed the kitchen floor and climbed the far wall. "
    "Nobody in the house thought of moving it, least of all the dog, who had tried that once in 2019.\n\n"
    "Floating-point addition is not associative: (0.1 + 0.2) + 0.3 != 0.1 + (0.2 + 0.3), so two correct programs may "
    'disagree. "By how much?" is the only useful question.\n\n'
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Am Abend regnete es über München, et le lendemain il a fait très beau."
)


@dataclass(frozen=True)
class Reference:
    """The model with eager attention and eager experts, and with no kernels from the hub."""

    checkpoint: Checkpoint
    lazy: bool = False

    def __call__(self, dtype: torch.dtype | None) -> Any:
        model, faults = self.checkpoint.load(dtype, lazy=self.lazy, **EAGER, use_kernels=False)
        if faults:
            files = {name: f" in {stored.file.name}" for name, stored in self.checkpoint.stored().items()}
            problems = listing([f"{name}{files.get(name, '')} {fault}" for name, fault in faults.items()])
            raise InvalidArgument(
                f"The checkpoint {self.checkpoint.name} does not fit {type(model).__name__}: {problems}. Download or "
                "save it again. If it is a conversion to be checked, give it as --candidate."
            )
        if not self.lazy:
            attend_in_pieces(model)
        return model


@dataclass(frozen=True)
class Candidate:
    """The model as transformers loads it by default, but for what is set here."""

    checkpoint: Checkpoint
    attn: str | None = None
    experts: str | None = None
    compile: bool = False
    backward: bool = False
    """Whether its gradients are checked. transformers gives a model in eval mode kernels that may have none."""
    lazy: bool = False

    @property
    def kernels(self) -> dict[str, str]:
        chosen = {"attn_implementation": self.attn, "experts_implementation": self.experts}
        return {option: kernel for option, kernel in chosen.items() if kernel is not None}

    def __call__(self, reference: Any, dtype: torch.dtype, mesh: Any = None, device: torch.device = CPU) -> Any:
        """Asking for `reference` also keeps its weights from being loaded over those of a converted checkpoint."""
        # The reference was moved to the device, where it would only take the candidate's room.
        return self.load(reference.cpu(), dtype, mesh, device)[0]

    def load(
        self, reference: Any, dtype: torch.dtype, mesh: Any = None, device: torch.device = CPU
    ) -> tuple[Any, dict[str, str]]:
        """The model, and the weights that its checkpoint failed to supply."""
        options: dict[str, Any] = self.kernels | ({} if mesh is None else _sharding(mesh))
        if device.type != "cpu" and (mesh is None or mesh.size() == 1):
            # transformers picks kernels for the device that it loads to, and keeps them if the model is moved later.
            options["device_map"] = {"": device}
        if self.checkpoint.tiny:
            model, faults = reloaded(reference, dtype=dtype, **options), dict[str, str]()
        else:
            model, faults = self.checkpoint.load(dtype, lazy=self.lazy, **options)
        if self.backward and getattr(model, "use_kernels", False) and hasattr(model, "kernels_mode"):
            with quietly():
                model.kernels_mode = import_module("kernels").Mode.TRAINING
        if self.compile:
            # Wrapping the module would leave out `generate`, which calls the module inside.
            model.forward = torch.compile(model.forward)
        return model, faults


class StandaloneCandidate(Candidate):
    """For a streamed check, where no whole reference is to be built beside it."""

    has_own_weights = True

    def __call__(self, dtype: torch.dtype, mesh: Any = None, device: torch.device = CPU) -> Any:  # type: ignore[override]
        return self.load(None, dtype, mesh, device)[0]


def _sharding(mesh: Any) -> dict[str, Any]:
    config = import_module("transformers.distributed").DistributedConfig
    options: dict[str, Any] = {"tp_size": mesh.size()}
    if "ep" in mesh.mesh_dim_names:
        # transformers 5.17 has only the switch.
        options |= {"ep_size": mesh.size()} if hasattr(config, "ep_size") else {"enable_expert_parallel": True}
    return {"distributed_config": config(**options)}


@dataclass(frozen=True)
class Prompts:
    """Rows of real text, or of drawn ids where there is no tokenizer."""

    checkpoint: Checkpoint

    @cached_property
    def text(self) -> list[int] | None:
        return self.checkpoint.tokenized(_TEXT)

    def __call__(self, batch: int, seq: int, padding: int, seed: int) -> dict[str, torch.Tensor]:
        """The last row has so much `padding`, on the left: a causal model never looks at padding on the right."""
        require_room_for_inputs([(batch, seq)] * 2)
        stream = generator(seed, "input.input_ids")
        if self.text is None:
            ids = torch.randint(self.checkpoint.vocab, (batch, seq), generator=stream)
        else:
            starts = torch.randint(len(self.text), (batch, 1), generator=stream)
            ids = torch.tensor(self.text)[(starts + torch.arange(seq)) % len(self.text)]
        mask = torch.ones_like(ids)
        mask[-1, : padding % seq] = 0
        return {"input_ids": ids, "attention_mask": mask}


def logits(model: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    """Caches are laid out as each implementation likes, so they are checked by what is decoded from them."""
    return {"logits": model(**inputs, use_cache=False).logits}
