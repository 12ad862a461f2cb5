"""Brings what an earlier release stored up to date, as it is read. No other code knows the earlier forms."""

import re
from typing import Any

_OLD_PAIR = re.compile(r"(?<=::)([^:]+?) against ([^,\[]+)")


def upgraded_result(stored: Any) -> Any:
    """One entry of a report's `results`. Whatever is damaged is left for the reader to report."""
    if not isinstance(stored, dict):
        return stored
    result = {**stored, "backend_label": stored.get("backend_label") or stored.get("backend")}
    if isinstance(result.get("id"), str):
        result["id"] = _upgraded_id(result["id"], str(result.get("case")))
    # The first release stored the floor of each tensor, and not which of them is the result's.
    if "floor_at" not in result and isinstance(tensors := result.get("tensors"), list):
        floors = [t for t in tensors if isinstance(t, dict) and isinstance(t.get("allowed"), int | float)]
        setters = [t for t in floors if t["allowed"] and min(t["allowed"], 1.0) == result.get("detection_floor")]
        result["floor_at"] = min(setters, key=lambda t: t["allowed"]).get("tensor", "") if setters else ""
    return result


def upgraded_bundle(index: dict[str, Any]) -> dict[str, Any]:
    """The `replay.json` of a bundle. The first release varied nothing, and its inputs were all contiguous."""
    return {"strides": {}, "variation": (), **index, "id": _upgraded_id(index["id"], index["message"])}


def _upgraded_id(old: str, title: str) -> str:
    """A conversion's id used to say "candidate against reference", while its `title` said "reference vs candidate"."""
    found = _OLD_PAIR.search(old)
    return old.replace(found[0], new) if found and (new := f"{found[2]} vs {found[1]}") in title else old
