"""Pairs the tensors at the boundaries of the reference's modules with the candidate's: by name, and then by value."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from parity.common import margins
from parity.common.keys import BOUNDARIES, Key
from parity.examples.weights import renamed
from parity.reference.padding import token_mask
from parity.trace.observation import Observation, Replica, keys_in, replicas_of
from parity.trace.trace import Trace

Call = tuple[str, int, int]
"""A module, the number of its call, and the training step."""
Pairing = dict[Key, list[Replica]]
"""For each of the reference's boundaries, the candidate's whole values in the reference's shape."""
_BySize = dict[tuple[int, int], dict[Call, torch.Tensor]]
_SAMPLED = 4096
_DEEPEST_PREFIX = 4


def pair_boundaries(
    ours: Mapping[Key, torch.Tensor],
    observed: Sequence[Observation],
    renames: Mapping[str, str],
    masks: Sequence[torch.Tensor],
) -> Pairing:
    """`ours` holds the reference's values from a plain run, and `renames` the names that the case maps."""
    observed = [_with_whole_batches(own, ours) if own.steps else own for own in observed]
    mine, theirs = _by_call(ours), _by_call(keys_in(observed, *BOUNDARIES))
    renames = renames or _rebased({call[0] for call in mine}, {call[0] for call in theirs})
    pairing: Pairing = {}

    def pair(call: Call, other: Call, most: float) -> Pairing:
        """The tensors of two calls. One that is further away than `most` does not pair."""
        found: Pairing = {}
        for key in mine[call]:
            # The two sides may take further inputs in another order, so only their values can pair them.
            if key.is_further_input and key.is_gradient:
                primal = found.get(key.to("boundary"), [Replica(None)])[0].key
                same = alike = [own for own in theirs[other] if own.is_gradient and own.to("boundary") == primal]
            else:
                # A module may return its result alone on one side, and in a tuple on the other.
                alike = [own for own in theirs[other] if _place(own) == _place(key)]
                same = [own for own in alike if own.path == key.path and not key.is_further_input]
            real, valid = ours[key], token_mask(ours[key].shape, masks)
            options = [
                [replace(replica, key=own) for replica in option]
                for own in same or alike
                for option in _layouts(replicas_of(observed, own), real.shape)
            ]
            if len(options) > 1 or (options and (most < math.inf or not same)):
                gap, best = min(((distance(o[0].value, real, valid), o) for o in options), key=lambda d: d[0])
                is_main = key.path in ("input", "output", "output[0]")
                options = [best] if gap <= (most if same or is_main else margins.NEAR) else []
            if options:
                found[key] = options[0]
        return found

    taken = set()
    for call in mine:
        if (other := (renamed(call[0], renames), *call[1:])) in theirs and (found := pair(call, other, math.inf)):
            pairing |= found
            taken.add(other)
    unpaired = {call: keys for call, keys in mine.items() if not any(key in pairing and key.is_leaving for key in keys)}
    untaken = {call: keys for call, keys in theirs.items() if call not in taken}
    for call, others in _nearest_calls(unpaired, untaken, ours, observed[0].trace, masks):
        fullest = max([pair(call, other, margins.NEAR) for other in others], key=len)
        pairing |= fullest
    return {key: pairing[key] for key in ours if key in pairing}


def _with_whole_batches(own: Observation, ours: Mapping[Key, torch.Tensor]) -> Observation:
    """Where the reference calls a module once in a step, further calls of the candidate are its micro-batches."""
    parts: dict[Key, dict[int, torch.Tensor]] = defaultdict(dict)
    for key, value in own.trace.having(*BOUNDARIES).items():
        is_called_once = replace(key, call=0) in ours and replace(key, call=1) not in ours
        parts[replace(key, call=0) if is_called_once else key][key.call] = value
    trace = Trace()
    for key, calls in parts.items():
        values = [calls[call] for call in sorted(calls)]
        fits = all(torch.is_tensor(value) and value.ndim and value.shape[1:] == values[0].shape[1:] for value in values)
        # A second call on the whole batch is none, as in a step that looks ahead.
        is_split = len(values) > 1 and fits and sum(value.numel() for value in values) <= ours[key].numel()
        trace[key] = torch.cat(values) if is_split else values[0]
    return replace(own, trace=trace)


def within_a_step(pairing: Pairing, ours: Mapping[Key, torch.Tensor]) -> Pairing:
    """Of the boundaries of one training step, those that mean the same on both sides.

    A step function may feed its batch in another order, and then no boundary does. It may also give all gradients a
    common factor: a scaler's, or the number of ranks that average. The weights' gradients show whether that is taken
    out again. Only a power of two can be divided out here without rounding.
    """
    kept: Pairing = {}
    for backward in (False, True):
        keys = [key for key in pairing if key.is_gradient == backward]
        if (first := next((key for key in keys if ours[key].any()), None)) is None:
            break
        value, real = _sample(pairing[first][0].value), _sample(ours[first])
        factor = float((value.norm() / real.norm()).log2().round().exp2()) if backward else 1.0
        if not (0 < factor < math.inf and distance(value / factor, real, None) <= margins.SAME):
            break
        kept |= {key: [_divided(replica, factor) for replica in pairing[key]] for key in keys}
    return {key: kept[key] for key in pairing if key in kept}


def _divided(replica: Replica, factor: float) -> Replica:
    if factor != 1 and replica.dtype == torch.float16:  # It would underflow, which is what the factor prevents.
        replica = replace(replica, value=replica.value.float(), dtype=torch.float32)
    return replace(replica, value=replica.value / factor)


def is_private(replicas: Sequence[Replica]) -> bool:
    """Whether each rank works on something else here, as on the tokens of its own experts."""
    return any(distance(other.value, replicas[0].value, None) > margins.NEAR for other in replicas[1:])


def whole_values(found: list[Replica], shape: torch.Size) -> list[Replica]:
    """What the ranks hold, taken as replicas or else as shards of a tensor of `shape`. Empty if it is neither."""
    return next(_layouts(found, shape), [])


def _place(key: Key) -> tuple[bool, bool, bool]:
    return key.is_gradient, key.is_leaving, key.is_further_input


def _by_call(keys: Iterable[Key]) -> dict[Call, list[Key]]:
    calls = defaultdict(list)
    for key in keys:
        calls[key.module, key.call, key.step].append(key)
    return dict(calls)


def _rebased(mine: set[str], theirs: set[str]) -> dict[str, str]:
    """The prefix that a wrapper such as PEFT has put before the names of either side."""

    def prefixes(names: set[str]) -> list[str]:
        return sorted({".".join(name.split(".")[:depth]) for name in names for depth in range(1, _DEEPEST_PREFIX)})

    if 2 * len(mine & theirs) >= min(len(mine), len(theirs)) and len(mine & theirs) > 1:
        return {}
    options = [{}, *({"": prefix} for prefix in prefixes(theirs)), *({prefix: ""} for prefix in prefixes(mine))]
    return max(options, key=lambda option: len({renamed(name, option) for name in mine} & theirs))


def _layouts(found: list[Replica], shape: torch.Size) -> Iterator[list[Replica]]:
    """Each way in which what the ranks hold can make a tensor of `shape`. Inside a model nothing declares a layout."""
    if not all(isinstance(r.value, torch.Tensor) and r.value.is_floating_point() for r in found):
        return
    distinct: list[Replica] = []
    for replica in found:
        if not any(replica.value.shape == r.value.shape and torch.equal(replica.value, r.value) for r in distinct):
            distinct.append(replica)
    values, ranks = [r.value for r in distinct], tuple(rank for r in found for rank in r.ranks)
    wholes = [distinct if len(distinct) > 1 else [Replica(values[0], ranks, distinct[0].dtype)]]
    if len(found) > 1 and len({value.shape for value in values}) == 1:
        total = torch.stack([r.value for r in found]).double().sum(0)
        wholes += [[Replica(whole, ranks, values[0].dtype)] for whole in (total, total / len(found))[: len(values)]]
    for parts in {len(parts): parts for parts in (values, [r.value for r in found]) if len(parts) > 1}.values():
        for dim in range(parts[0].ndim):
            fits = len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) == 1
            if fits and sum(part.numel() for part in parts) == math.prod(shape):
                wholes.append([Replica(torch.cat(parts, dim), ranks, values[0].dtype)])
    for whole in wholes:
        sizes = {r.value.shape for r in whole}
        if len(sizes) == 1 and (size := sizes.pop()).numel() == math.prod(shape):
            # Leading axes may have been flattened, or the sequence may come before the batch.
            if size == shape or size[-1:] == shape[-1:] or len(size) == 1:
                yield [Replica(r.value.reshape(shape), r.ranks, r.dtype) for r in whole]
            if len(shape) > 2 and size == (shape[1], shape[0], *shape[2:]) and min(shape[:2]) > 1:
                yield [Replica(r.value.transpose(0, 1).contiguous(), r.ranks, r.dtype) for r in whole]


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    step = tensor.numel() // _SAMPLED
    # An odd step does not keep to a few channels.
    return tensor.reshape(-1)[:: step | 1].double().nan_to_num(0.0, 0.0, 0.0)


def distance(value: torch.Tensor, real: torch.Tensor, valid: torch.Tensor | None) -> float:
    weight = 1 if valid is None else _sample(valid)
    return float(((_sample(value) - _sample(real)) * weight).norm() / (_sample(real) * weight).norm().clamp(min=1e-300))


def distances(
    values: Sequence[torch.Tensor], reals: Sequence[torch.Tensor], valid: Sequence[torch.Tensor | None]
) -> torch.Tensor:
    """The `distance` of every value from every real, which all have one size. There is a row for each real."""
    others, rows = torch.stack([_sample(value) for value in values]), []
    for real, mask in zip(reals, valid, strict=True):
        weight = 1 if mask is None else _sample(mask)
        own = _sample(real) * weight
        rows.append((others * weight - own).norm(dim=1) / own.norm().clamp(min=1e-300))
    return torch.stack(rows)


def _nearest_calls(
    mine: Mapping[Call, list[Key]],
    theirs: Mapping[Call, list[Key]],
    ours: Mapping[Key, torch.Tensor],
    seen: Trace,
    masks: Sequence[torch.Tensor],
) -> Iterator[tuple[Call, list[Call]]]:
    """The calls whose first outputs are near, and nearer to each other than to any other.

    This is not one to one, since a module often returns the very tensor that its last child did.
    """

    def outputs(calls: Mapping[Call, list[Key]], trace: Mapping[Key, object]) -> _BySize:
        by_size: _BySize = defaultdict(dict)
        for call, held in calls.items():
            first = next((trace.get(key) for key in held if key.is_leaving and not key.is_gradient), None)
            if isinstance(first, torch.Tensor) and first.numel() > 1:
                by_size[first.numel(), call[2]][call] = first
        return by_size

    candidates = outputs(theirs, seen)
    for size, reals in outputs(mine, ours).items():
        if not candidates[size]:
            continue
        valid = [token_mask(real.shape, masks) for real in reals.values()]
        table = distances(list(candidates[size].values()), list(reals.values()), valid)
        # Zeros are like any other zeros, and so pair with nothing.
        table[[not real.any() for real in reals.values()]] = math.inf
        mutual = (table <= table.amin(0, True)) & (table <= table.amin(1, True)) & (table <= margins.NEAR)
        for call, row in zip(reals, mutual.tolist(), strict=True):
            if found := list(itertools.compress(candidates[size], row)):
                yield call, found
