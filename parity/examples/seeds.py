"""Random streams that depend on an example's seed alone and leave the user's streams as they were."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from parity.common.torch_internals import own_pending_cuda_seeds


def generator(seed: int, purpose: str) -> torch.Generator:
    """A stream for one tensor, so that its values do not depend on which other tensors exist."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed}:{purpose}".encode()))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global streams of torch, NumPy and Python for user code."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    started = torch.cuda.is_initialized()
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, python_state)
        undo.callback(np.random.set_state, numpy_state)
        undo.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count() if started else 0)))
        if torch.cuda.is_available():
            # Code that stays on the CPU must not have CUDA started for it.
            if not started:
                undo.enter_context(own_pending_cuda_seeds())
            torch.cuda.manual_seed_all(seed)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


def random_states() -> dict[str, int]:
    """A checksum of each global stream."""
    states = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": pickle.dumps(np.random.get_state()),
        "random": pickle.dumps(random.getstate()),
    }
    if torch.cuda.is_initialized():
        states["torch.cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return {name: zlib.crc32(state) for name, state in states.items()}
