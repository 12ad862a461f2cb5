"""The fixture `parity_snapshot`."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import pytest

import parity
from parity.plugin.options import OPTIONS


@pytest.fixture
def parity_snapshot(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Asserts that `model(*args)` gives what this test has recorded. --parity-update writes the recordings."""
    uses = Counter[str]()

    def assert_unchanged(model: Callable[..., Any], args: Any = (), *, name: str | None = None, **options: Any) -> Any:
        __tracebackhide__ = True
        from parity.search.snapshots import recording_at

        label = ".".join(filter(None, [*request.node.nodeid.split("::")[1:], name]))
        uses[label] += 1
        label += f".{uses[label]}" if uses[label] > 1 else ""
        # Tests whose names differ only in signs or in letter case must not share a file.
        if (stem := re.sub(r"[^a-z0-9_.]+", "-", label.lower())[:100]) != label:
            stem = f"{stem.strip('-')}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
        file = request.path.parent / "recordings" / request.path.stem / f"{stem}.safetensors"
        dump = recording_at(file, "--parity-update", request.config.stash[OPTIONS].update, model, args, options)
        dump.how_to_update = "run the test with --parity-update"
        return parity.assert_parity(dump, model, args, name=name, **options)

    return assert_unchanged
