"""A sentence on how something was judged, which gets its words when the result is written."""

from collections.abc import Iterable
from dataclasses import dataclass

from parity.results.text import listing


@dataclass(frozen=True)
class Note:
    """Notes with one `template` are shown as one, with all their `names` in place of its `{}`."""

    template: str
    names: tuple[str, ...]


def worded(notes: Iterable[Note | str]) -> list[str]:
    """One sentence for each template, and each plain sentence once. A note without names says nothing."""
    found: dict[str, dict[str, None]] = {}
    for note in notes:
        if isinstance(note, str):
            found[note] = {}
        elif note.names:
            found.setdefault(note.template, {}).update(dict.fromkeys(note.names))
    return [text.replace("{}", listing(list(names))) if names else text for text, names in found.items()]
