"""An engine saves what its own layers give: the inputs of modules too, and channels in the order that it keeps them."""

from collections.abc import Mapping

import torch

from parity.common import margins
from parity.common.keys import Key
from parity.matching.boundaries import Pairing, distance, whole_values
from parity.trace.observation import Replica
from parity.trace.trace import Trace

Orders = dict[Key, torch.Tensor]
"""For some of the reference's outputs, where the engine keeps each channel."""
_FEWEST_ROWS, _MOST_ROWS = 4, 64


def _shaped(value: object, like: torch.Tensor) -> torch.Tensor | None:
    found = whole_values([Replica(value)], like.shape) if torch.is_tensor(value) and like.ndim else []
    return found[0].value if found else None


def in_the_references_order(saved: Trace, ours: Trace) -> tuple[Trace, Orders]:
    """The `saved` values with their channels put back, as those of queries and keys must be for an interleaved rotary.

    Behind a fault no channel can be recognised any more. There the orders that were found before it are tried.
    """
    outputs = {key: real for key, real in ours.items() if key.is_leaving and not key.is_gradient}
    modules = {key.module for key in outputs}
    # A block's output in another order is a fault of that block, as its neighbours would have to share the order.
    parents = {name.rsplit(".", up)[0] for name in modules for up in range(1, name.count(".") + 1)}
    result, orders, far = Trace(saved), Orders(), {}
    for own, value in saved.having("boundary").items():
        named = {k: real for k, real in outputs.items() if k.module == own.module or own.module not in modules}
        options = {key: shaped for key, real in named.items() if (shaped := _shaped(value, real)) is not None}
        if (gap := min((distance(v, outputs[key], None) for key, v in options.items()), default=0.0)) <= margins.NEAR:
            continue
        for key, shaped in options.items():
            if key.module not in parents and (order := _order_of(shaped, outputs[key])) is not None:
                result[own], orders[key] = shaped[..., order], order
                break
        else:
            far[own] = gap, options
    for own, (gap, options) in far.items():
        tried = [
            (distance(shaped[..., order], outputs[key], None), key, order)
            for key, shaped in options.items()
            for known, order in orders.items()
            if known.in_any_layer == key.in_any_layer and len(order) == shaped.shape[-1]
        ]
        if tried and (best := min(tried, key=lambda one: one[0]))[0] * margins.WORSE < gap:
            result[own], orders[best[1]] = options[best[1]][..., best[2]], best[2]
    return result, orders


def _order_of(value: torch.Tensor, real: torch.Tensor) -> torch.Tensor | None:
    theirs, ours = (t.reshape(-1, t.shape[-1])[:_MOST_ROWS].float() for t in (value, real))
    if len(ours) < _FEWEST_ROWS or distance(theirs.sort().values, ours.sort().values, None) > margins.SAME:
        return None
    order = torch.cdist(ours.T, theirs.T).argmin(1)
    is_permutation = len(order.unique()) == len(order)
    return order if is_permutation and distance(theirs[:, order], ours, None) <= margins.SAME else None


def block_of(order: torch.Tensor) -> int:
    """The size of the smallest blocks of channels that are all reordered alike, such as that of a head."""
    moves = order - torch.arange(len(order))
    sizes = (size for size in range(2, len(order) + 1) if len(order) % size == 0)
    return next(size for size in sizes if (moves.view(-1, size) == moves[:size]).all())


def with_inputs(pairing: Pairing, saved: Trace, ours: Mapping[Key, torch.Tensor], most: float) -> Pairing:
    """Pair the values that are left with inputs of modules: under the name `<module>.input`, or within `most`."""
    taken = {found[0].key for found in pairing.values()}
    inputs = {key: real for key, real in ours.items() if key.path == "input" and not key.is_gradient}
    pairing = dict(pairing)
    for own, value in saved.having("boundary").items():
        options = {
            key: shaped
            for key, real in inputs.items()
            if own not in taken and key not in pairing and (shaped := _shaped(value, real)) is not None
        }
        gaps = {key: distance(shaped, inputs[key], None) for key, shaped in options.items()}
        named = [key for key in options if own.module == f"{key.module}.input"]
        for key in named[:1] or sorted((key for key in gaps if gaps[key] <= most), key=gaps.__getitem__)[:1]:
            pairing[key] = [Replica(options[key], (), value.dtype, key=own)]
    return {key: pairing[key] for key in ours if key in pairing}
