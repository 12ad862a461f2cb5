"""Finds what stands for one of the reference's tensors in a run of the candidate."""

from dataclasses import replace

import torch

from parity.common import margins
from parity.common.arrays import same_values
from parity.common.keys import Key
from parity.matching.seen import Seen
from parity.reference.expectations import Expectations
from parity.reference.expected import Expected
from parity.trace.observation import Replica
from parity.trace.training.steps import start_of


def counterparts(key: Key, expected: Expectations, seen: Seen) -> list[tuple[Key, Replica]]:
    """Each replica with the key to show it under. Where there is none, one that is `absent` stands in."""
    wanted, found = expected.trace[key], seen.replicas(key)
    if key.role == "loss":
        found = _whole_loss(found, wanted)
    elif key.role in ("update", "average"):
        found = changes(key, seen)
    elif key.role in ("state", "buffer"):
        shape = getattr(wanted.real, "shape", None)
        found = [replica for replica in found if getattr(replica.value, "shape", None) == shape]
    elif key.role == "grad" and not key.step:
        # The summed gradient of a tied weight is expected under each of its names that the candidate trains.
        aliases = [replace(key, path=name) for name in expected.aliases_of(key.path)]
        if trained := [alias for alias in aliases if any(r.value is not None for r in seen.replicas(alias))]:
            return [(alias, replica) for alias in trained for replica in seen.replicas(alias)]
    return [(key, replica) for replica in found or [Replica(None, absent=True)]]


def changes(key: Key, seen: Seen) -> list[Replica]:
    """How far a weight or its average has moved in a step. The value itself would hide that behind its own size."""
    starts = {replica.ranks: replica.value for replica in seen.replicas(start_of(key, seen.trace))}
    found = []
    for end in seen.replicas(key.to("after") if key.role == "update" else key):
        if torch.is_tensor(start := starts.get(end.ranks)) and getattr(end.value, "shape", None) == start.shape:
            wide = torch.promote_types(start.dtype, torch.float32)
            found.append(replace(end, value=end.value.to(wide) - start.to(wide), dtype=None))
    return found


def _whole_loss(found: list[Replica], wanted: Expected) -> list[Replica]:
    """Each rank may return the whole loss or that of its own part of the batch, or none if it is an early stage."""
    found = [replica for replica in found if torch.as_tensor(replica.value).numel() == wanted.real.numel()]
    if not found:
        return []
    values = torch.stack([torch.as_tensor(r.value, dtype=torch.float64).reshape(wanted.real.shape) for r in found])
    if all(same_values(values[0], value) for value in values):
        wholes = [values[0], values.sum(0)]
    else:
        wholes = [values.mean(0), values.sum(0), values.unique(dim=0).sum(0)]
    # A failure should show the loss that was most likely meant, which is the first.
    fitting = [whole for whole in wholes if wanted.error_of(whole).rms < margins.FITTING_LOSS * wanted.size.rms]
    best = min(fitting or wholes[:1], key=lambda whole: wanted.error_of(whole).rms)
    return [Replica(best, tuple(rank for replica in found for rank in replica.ranks))]
