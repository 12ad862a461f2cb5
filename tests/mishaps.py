"""What can happen to a worker process. This imports no torch, since the IPU's worker loads it too."""

import ctypes
import os
import signal
import time


def flood():
    while True:
        os.write(1, b"chatter " * 8191 + b"\n")


def exit_leaving_a_child():
    if not os.fork():
        time.sleep(1000)
    os._exit(3)


# Each with the words that its error must have.
MISHAPS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
    "stopped": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "has been stopped by a signal"),
    "segfault": (lambda: ctypes.string_at(0), "was killed by SIGSEGV"),
    "exit": (exit_leaving_a_child, "exited with code 3"),
    "flood": (flood, "timed out"),
    "hang": (lambda: time.sleep(1000), "timed out"),
}


def strike(name):
    if "PARITY_WORKER" in os.environ:
        MISHAPS[name][0]()
