"""Random streams that depend on an example's seed alone and leave the user's streams as they were."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch


def generator(seed: int, purpose: str) -> torch.Generator:
    """A stream for one tensor, so that its values do not depend on which other tensors exist."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed}:{purpose}".encode()))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global streams of torch, NumPy and Python for user code."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
