"""Gets the values at module boundaries out of `jax.checkpoint`, `jax.vmap`, `lax.map` and other transformations.

A traced value must not leave its transformation, so a callback hands it over while the program runs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.extend.core
import numpy as np

from parity.adapter import Key


def current_transformation() -> object:
    """Equal for two pieces of code that run under the same transformations."""
    home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state()


class InnerValues:
    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted, self.has_any = is_wanted, False
        self._received: dict[Key, list[Any]] = defaultdict(list)

    def send(self, key: Key, value: Any) -> None:
        if self.is_wanted:
            self.has_any = True
            jax.debug.callback(lambda array: self._received[key].append(np.array(array)), value, ordered=True)

    def take(self) -> dict[Key, list[Any]]:
        """All that was sent since the last time, for each key in the order of the loop or of the mapped axis."""
        jax.effects_barrier()
        received, self._received = self._received, defaultdict(list)
        return dict(received)


def joined(received: Mapping[Key, list[Any]], forward: Mapping[Key, list[Any]]) -> dict[Key, Any]:
    """A backward pass may compute values again, so only as many count as a `forward` pass alone gives."""
    kept = {key: parts[: len(forward[key])] for key, parts in received.items() if key in forward}
    return {key: np.stack(parts) if len(parts) > 1 else parts[0] for key, parts in kept.items()}


def renumbered(keys: Iterable[Key]) -> dict[Key, Key]:
    """JAX may trace a call that it never runs, such as the branch of a `cond` that is not taken."""
    numbers, calls, found = dict[tuple[str, int], int](), Counter[str](), {}
    for key in keys:
        if (key.module, key.call) not in numbers:
            numbers[key.module, key.call] = calls[key.module]
            calls[key.module] += 1
        found[key] = replace(key, call=numbers[key.module, key.call])
    return found
