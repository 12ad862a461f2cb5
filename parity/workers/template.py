"""The process that workers are forked from.

It imports torch once and never runs an op, because a process that has run one hangs when forked. It ends with its
parent, and takes its workers along. In another environment it runs on Python 3.8 and imports only what it is told to.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from parity.common.errors import as_run_error
from parity.workers import channel

# Workers import the user's test file, which most often imports pytest.
_PRELOAD = ("parity.adapter", "parity.search.suite", "torch._dynamo", "torch.distributed.tensor.parallel", "pytest")
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
# After a call whose messages exceed this size, the garbage collector runs, to free tensors in reference cycles.
_LARGE_BYTES = 2**25
_MOST_LOG_BYTES, _KEPT_LOG_BYTES = 2**22, 2**15


def main(descriptor: str, folder: str, codec: str, *preload: str) -> None:
    """`codec` is the module of this package that reads and writes messages."""
    control, parent = socket.socket(fileno=int(descriptor)), os.getppid()
    children: dict[int, str] = {}
    gc.disable()
    messages = importlib.import_module(f"parity.workers.{codec}")
    for name in (*(_PRELOAD if codec == "shipping" else ()), *preload):
        # A worker that needs a module that cannot be imported will say so itself.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
        if name in preload and (_has_started_cuda() or _has_started_jax()):
            # Neither survives a fork. So start afresh without this module, and let each worker import it.
            dropped = len(preload) - preload.index(name)
            os.execv(sys.executable, sys.orig_argv[:-dropped])
    # A worker's collector would walk all these objects again and again, and copy each page that it touches.
    gc.freeze()
    gc.enable()
    try:
        while os.getppid() == parent:
            for child, log in children.items():
                _trim(child, log)
            if not select.select([control], [], [], _POLL_SECONDS)[0]:
                continue
            mark, descriptors = channel.receive_descriptors(control, 1)
            if not mark:
                return
            request = json.loads(bytes(channel.receive(control)[0]))
            if "end" in request:
                children.pop(request["end"], None)
                answer = _end(request["end"])
            elif answer := os.fork():
                children[answer] = request["log"]
                os.close(descriptors[0])
            else:
                control.close()
                _become_worker(socket.socket(fileno=descriptors[0]), request, messages)
            channel.send(control, [str(answer).encode()])
    finally:
        for child in children:
            _end(child)
        shutil.rmtree(folder, ignore_errors=True)


def _has_started_cuda() -> bool:
    """Some packages start it when they are imported, as torchao does. transformers imports that if it is installed."""
    return "torch.cuda" in sys.modules and bool(sys.modules["torch.cuda"].is_initialized())


def _has_started_jax() -> bool:
    """Its threads start with its first array. It has no public way to ask, so an unknown version counts as started."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(getattr(bridge, "backends_are_initialized", lambda: True)())


def _trim(child: int, log: str) -> None:
    """Keep only the end of a long log, so that a worker that floods its output cannot fill the disk."""
    with contextlib.suppress(OSError):
        if os.stat(log).st_size > _MOST_LOG_BYTES:
            with _paused(child), open(log, "a+b", buffering=0) as file:
                file.seek(-_KEPT_LOG_BYTES, os.SEEK_END)
                end = file.read(_KEPT_LOG_BYTES)
                file.truncate(0)
                file.write(end)


@contextlib.contextmanager
def _paused(child: int) -> Iterator[None]:
    """What a worker printed while its log is cut would be lost, and that may be its last words."""
    os.kill(child, signal.SIGSTOP)
    try:
        if sys.platform == "linux":
            os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        os.kill(child, signal.SIGCONT)


def _end(child: int) -> int:
    """Kill a worker and whatever it started, and return its exit code. Until it is reaped, its id cannot be reused."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _become_worker(connection: socket.socket, request: dict[str, Any], messages: Any) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        log, stacks = (os.open(request[name], os.O_WRONLY | os.O_CREAT | os.O_APPEND) for name in ("log", "stacks"))
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=True)
        os.environ.clear()
        os.environ.update(request["environment"])
        if connection.family != socket.AF_UNIX:
            # Only a socket pair is sure to have our parent at its other end, so nothing else may carry pickles.
            messages = importlib.import_module("parity.workers.named")
        _serve(connection, request["name"], messages)
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _serve(connection: socket.socket, name: str, messages: Any) -> None:
    while True:
        header, *frames = channel.receive(connection)
        size = sum(map(len, frames))
        try:
            messages.enter(json.loads(bytes(header)))
            function, args = messages.loads(frames)
            del frames
            # Imports are done, so the call's own time limit starts now.
            channel.send(connection, [])
            reply = messages.dumps((None, function(*args)))[0]
        except BaseException as error:
            reply = messages.dumps((time.time(), as_run_error(error, name)))[0]
        function = args = header = None  # type: ignore[assignment]
        channel.send(connection, reply)
        size += sum(memoryview(frame).nbytes for frame in reply)
        del reply
        if size > _LARGE_BYTES:
            gc.collect()
