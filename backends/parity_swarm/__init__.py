"""Models whose blocks are served by a swarm, for pytest-parity. hivemind is imported only in worker processes."""

from parity_swarm.backend import Swarm
from parity_swarm.checkpoint import load_blocks
from parity_swarm.petals_backend import Petals

__all__ = ["Petals", "Swarm", "load_blocks"]
