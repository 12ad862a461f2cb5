"""What the name of a runtime's output says about which of the reference's it is meant to be."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

_SYNONYMS = {"k": "key", "v": "value", "present": "cache", "past": "cache"}
_EMPTY = ("out", "output", "result")
# So many letters make one word of `pooled` and `pooler`, or of `embeds` and `embedding`.
_STEM = 4
Words = tuple[str, ...]


def bare(name: str) -> str:
    return name.removeprefix("output.")


@functools.lru_cache(2**16)
def words(name: str) -> Words:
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
        return list(zip(paths, in_order(names), strict=True))
    return [(path, name) for index, path in enumerate(paths) if (name := f"output[{index}]") in names]


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted so that `layer.2` comes before `layer.10`."""
    return sorted(names, key=lambda name: (words(name), _numbers(name), name))


def containers(path: str) -> list[str]:
    """The path of each container around this one, the outermost first, and then `path` itself."""
    return [path[: found.start()] for found in re.finditer(r"[.\[]|$", path)]


class Meanings:
    """Tells which of the reference's `paths` each of the runtime's `names` clearly does not mean."""

    def __init__(self, paths: Iterable[str], names: Iterable[str]) -> None:
        self._paths, self._names = _series(paths), _series(names)
        self._rivals: dict[tuple[Words, Words], set[str]] = defaultdict(set)
        """For the words before and after one place in a path, the words that any path has in that place."""
        for kind in self._paths:
            for place, word in enumerate(kind):
                self._rivals[kind[:place], kind[place + 1 :]].add(word)

    def rules_out(self, path: str, name: str) -> bool:
        """Whether `path` differs from another in just one word or in its number, and `name` has the other's."""
        kind, own = words(path), {*words(name)}
        if any(word not in own and own & self._rivals[kind[:n], kind[n + 1 :]] for n, word in enumerate(kind)):
            return True
        ours, theirs = self._paths[kind], self._names[words(name)]
        # An exporter numbers its values as it likes, so numbers count only in a series as long as the reference's.
        is_series = bool(own & {*kind}) and len(ours) == len(theirs) and bool(_numbers(next(iter(theirs))))
        return is_series and ours[path] != theirs[name]


def _series(names: Iterable[str]) -> dict[Words, dict[str, int]]:
    """The names that have the same words, each with its place among them."""
    series: dict[Words, dict[str, int]] = defaultdict(dict)
    for name in in_order(names):
        series[words(name)][name] = len(series[words(name)])
    return series


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def _is_numbered(name: str) -> bool:
    return not words(name) and bool(_numbers(name))
