"""Nested values as trees of tagged JSON, for replay bundles and for peers that must not be sent a pickle.

None, whole numbers and text stand for themselves. Any other value is an object with one key, its tag, as in
`{"tuple": [1, {"float": "0.5"}]}`. Workers in other environments import this, so it runs on a bare Python 3.8.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tagged:
    """How a value of the caller's own kind is written: under a `tag`, as `content` that is encoded in turn."""

    tag: str
    content: Any


def encode_tree(value: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert` sees all but numbers, text and None. It returns a `Tagged` or a plain value, or raises a TypeError."""
    if not (value is None or isinstance(value, (int, float, str))):
        value = convert(value)
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, Tagged):
        return {value.tag: encode_tree(value.content, convert)}
    if isinstance(value, Mapping):
        return {"dict": [[encode_tree(key, convert), encode_tree(item, convert)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [encode_tree(item, convert) for item in value]}
    raise TypeError(f"a {type(value).__name__} is no JSON value, tuple, array, tensor or FileFunction")


def decode_tree(node: Any, readers: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`readers` has a function for each of the caller's own tags, which rebuilds the value from its content."""
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "float":
        return float(content)
    if tag == "dict":
        return {decode_tree(key, readers): decode_tree(item, readers) for key, item in content}
    if tag in ("list", "tuple"):
        return (list if tag == "list" else tuple)(decode_tree(item, readers) for item in content)
    return readers[tag](decode_tree(content, readers))
