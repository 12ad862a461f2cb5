"""Python's collector counts objects and is blind to the size of tensors, so large examples are collected by hand."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """Collect now. Later collections then need not go through all the objects that the libraries hold."""
    gc.collect()
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
