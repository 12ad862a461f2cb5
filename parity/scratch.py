"""Folders in the system's temporary folder. They may hold weights, so only their owner can read them."""

import contextlib
import getpass
import os
import shutil
import signal
import stat
import tempfile
import weakref
from pathlib import Path

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_owners: dict[Path, int] = {}
"""For each scratch folder, the process that made it. A forked child must leave its parent's alone."""


class ScratchFolder:
    """A new folder that is removed by `cleanup`, with this object, or when the process exits or is terminated."""

    def __init__(self, purpose: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=f"parity-{purpose}-"))
        _owners[self.path] = os.getpid()
        self.cleanup = weakref.finalize(self, _remove, self.path)
        _replace_handlers(signal.SIG_DFL, _remove_all_and_end)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.cleanup()


def _remove(folder: Path) -> None:
    if _owners.get(folder) == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)
        del _owners[folder]
    if not _owners:
        # A handler in Python cannot run while a kernel is stuck, so it stays no longer than it must.
        _replace_handlers(_remove_all_and_end, signal.SIG_DFL)


def _remove_all_and_end(number: int, _: object) -> None:
    for folder in list(_owners):
        _remove(folder)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _replace_handlers(old: object, new: object) -> None:
    """A program that handles these signals itself exits in the usual way, which removes the folders too."""
    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) is old:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(number, new)  # type: ignore[arg-type]


def replay_folder() -> Path:
    """Where this user's replay bundles go if there is no report or cache to keep them in."""
    folder = Path(tempfile.gettempdir(), f"parity-replays-{getpass.getuser()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        # Anyone may have made a folder or a link of that name.
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and (not hasattr(os, "getuid") or found.st_uid == os.getuid()):
            folder.chmod(0o700)
            return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
