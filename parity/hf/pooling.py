"""How a text's tokens become one embedding, as sentence-transformers records it beside a checkpoint."""

import posixpath
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from parity.common.errors import InvalidArgument
from parity.hf.checkpoint import Checkpoint

# Each mode by the switch that older releases write for it, in the order in which several are concatenated.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    then: tuple[str, ...] = ()
    """The modules that follow, such as `Normalize`."""

    @classmethod
    def declared_by(cls, checkpoint: Checkpoint) -> "Pooling | None":
        try:
            modules = [(m["type"].rpartition(".")[2], m["path"]) for m in checkpoint.read_json("modules.json") or ()]
            if "Pooling" not in (kinds := [kind for kind, _ in modules]):
                return None
            place = kinds.index("Pooling")
            config = checkpoint.read_json(posixpath.join(modules[place][1], "config.json"))
            modes = config.get("pooling_mode") or [
                m for m, switch in _MODES.items() if config.get(f"pooling_mode_{switch}")
            ]
        except (LookupError, TypeError, AttributeError):
            raise InvalidArgument(
                f"In {checkpoint.name}, modules.json or the config.json of its pooling is damaged or missing. Download "
                "or save the model again."
            ) from None
        return cls((modes,) if isinstance(modes, str) else tuple(modes), tuple(kinds[place + 1 :]))

    def __str__(self) -> str:
        return ", then ".join([" and ".join(self.modes), *self.then])

    @property
    def can_be_computed(self) -> bool:
        return bool(self.modes) and {*self.modes} <= _MODES.keys() and {*self.then} <= {"Normalize"}

    def __call__(self, hidden: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """`real` is False at the padding of each row."""
        pooled = torch.cat([_pooled(mode, hidden, real) for mode in self.modes], -1)
        return F.normalize(pooled, dim=-1) if self.then else pooled


def _pooled(mode: str, hidden: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    rows, positions = (torch.arange(size, device=hidden.device) for size in real.shape)
    if mode in ("cls", "lasttoken"):
        return hidden[rows, real.int().argmax(1) if mode == "cls" else (real * positions).amax(1)]
    if mode == "max":
        return hidden.masked_fill(~real[..., None], -torch.inf).amax(1)
    weights = (real * (positions + 1) if mode == "weightedmean" else real).to(hidden.dtype)
    total = weights.sum(1, keepdim=True)
    return (hidden * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
