"""What the name of a runtime's output says about which of the reference's it is meant to be."""

import functools
import re
from collections.abc import Collection, Sequence

_SYNONYMS = {"k": "key", "v": "value", "present": "cache", "past": "cache"}
_EMPTY = ("out", "output", "result")
# So many letters make one word of `pooled` and `pooler`, or of `embeds` and `embedding`.
_STEM = 4


def bare(name: str) -> str:
    return name.removeprefix("output.")


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The stems of the words that say what the tensor is. `output_1` and `output[0]` have none."""
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("key_values", "cache"))
    singular = [word.lower().removesuffix("s") for word in found]
    return tuple(_SYNONYMS.get(word, word)[:_STEM] for word in singular if word and word not in _EMPTY)


def likeness(path: str, name: str) -> float:
    """The share of their words that both have."""
    return len({*words(path)} & {*words(name)}) / max(len({*words(path), *words(name)}), 1)


def by_position(paths: Sequence[str], names: Collection[str]) -> list[tuple[str, str]]:
    """`output[1]` is the second output. `output_1` may be the first, so such names count only as a full series."""
    if len(names) == len(paths) and all(name.lower().startswith("out") and _is_numbered(name) for name in names):
        return list(zip(paths, sorted(names, key=_numbers), strict=True))
    return [(path, name) for index, path in enumerate(paths) if (name := f"output[{index}]") in names]


def ruled_out(name: str, paths: Sequence[str], names: Collection[str]) -> set[str]:
    """Those of the reference's `paths` that `name`, one of the runtime's `names`, clearly does not mean.

    Such a path differs from another in just one word or in its number, and `name` has the other's.
    """
    own, series = {*words(name)}, _series(name, names)
    kinds = {words(path) for path in paths}
    wrong = set()
    for kind in kinds:
        members = sorted((path for path in paths if words(path) == kind), key=_numbers)
        changes = [[(a, b) for a, b in zip(kind, k, strict=True) if a != b] for k in kinds if len(k) == len(kind)]
        if any(len(change) == 1 and own & {*change[0]} == {change[0][1]} for change in changes):
            wrong |= {*members}
        # An exporter numbers its values as it likes, so numbers count only in a series as long as the reference's.
        elif own & {*kind} and len(members) == len(series) and all(map(_numbers, series)):
            wrong |= {*members} - {members[series.index(name)]}
    return wrong


def _series(name: str, names: Collection[str]) -> list[str]:
    return sorted((other for other in names if words(other) == words(name)), key=_numbers)


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def _is_numbered(name: str) -> bool:
    return not words(name) and bool(_numbers(name))
