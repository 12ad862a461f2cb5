"""The settings that keep a hivemind peer on this machine. Both our environment and that of Petals load this file."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
from hivemind.p2p import P2P
from hivemind.utils.mpfuture import MPFuture

# hivemind's defaults open ports on the router, ask strangers to dial back, and look for relays.
OPTIONS: dict[str, Any] = {
    "host_maddrs": ["/ip4/127.0.0.1/tcp/0"],
    "nat_port_map": False,
    "auto_nat": False,
    "use_relay": False,
    "use_auto_relay": False,
    "use_ipfs": False,
    # The default limits are a few seconds, which a busy machine can miss.
    "startup_timeout": 120,
    "wait_timeout": 30,
}


def settle(folder: str, threads: int) -> None:
    """Keep socket files in the worker's own folder, and shared memory nameless, so that a kill leaves neither."""
    P2P._UNIX_SOCKET_PREFIX = f"/unix{folder}/"
    tempfile.tempdir = folder
    torch.multiprocessing.set_sharing_strategy("file_descriptor")
    torch.set_num_threads(threads)
    # Workers are forked after hivemind has made its locks. One that is killed holding them would hang all later ones.
    MPFuture.reset_backend()


def answer() -> None:
    """Do nothing. A reply to this call shows that the process is still running."""
