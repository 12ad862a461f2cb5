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
        self._finalizer = weakref.finalize(self, _remove, self.path)
        _replace_handlers(signal.SIG_DFL, _remove_all_and_end)

    def cleanup(self) -> None:
        self._finalizer()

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
    return Path(tempfile.gettempdir(), f"parity-replays-{getpass.getuser()}")


def make_private(folder: Path) -> None:
    """Make a folder that only its owner can read. In a shared place, anyone may have put one there, or a link."""
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or (hasattr(os, "getuid") and found.st_uid != os.getuid()):
        raise PermissionError("it is a link, or belongs to someone else. Remove it, or set TMPDIR to another folder.")
    folder.chmod(0o700)
