"""Finds the user's llama.cpp, and runs a small program that is compiled against it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from parity.adapter import InvalidArgument, RunError, ScratchFolder

INSTALL = "Install it, as with `conda install -c conda-forge llama.cpp`, or name its folder with --llama-cpp"
_PROGRAMS = ("llama-cli", "llama-server", "llama-completion", "llama-quantize")
_COMPILE_SECONDS, _LOG_LINES = 300, 20


class Absent(InvalidArgument):
    """There is no llama.cpp to run. The text completes a sentence that begins with "since"."""


class Build:
    """One installation of llama.cpp, or one build in its source tree."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix = prefix.expanduser().resolve()
        folders = [prefix / name for name in ("lib", "lib64", "bin", "build/bin")] + [*prefix.glob("lib/*-gnu"), prefix]
        libraries = [folder for folder in folders if any(folder.glob("libllama.[sd]*"))]
        roots = [root for root in (prefix, *prefix.parents[:2]) if (root / "include/llama.h").exists()]
        if not (libraries and roots):
            lacking = "the header include/llama.h" if libraries else "the shared library libllama"
            raise Absent(f"{prefix} does not have {lacking}, which is needed to run llama.cpp. {INSTALL}")
        self._libraries, self._headers = libraries[0], [roots[0] / "include", roots[0] / "ggml/include"]
        self._compiler = shlex.split(os.environ.get("CC") or "cc")
        if not shutil.which(self._compiler[0]):
            raise Absent("there is no C compiler to read llama.cpp's nodes with. Install one, or name it in CC")
        self._folder = ScratchFolder("llama")

    @classmethod
    def on_path(cls) -> "Build":
        if (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)) is None:
            raise Absent(f"there is no llama.cpp on PATH. {INSTALL}")
        return cls(Path(program).resolve().parent.parent)

    @cached_property
    def _driver(self) -> Path:
        """The layout of llama.cpp's structures changes between builds, so only its own headers can be trusted."""
        driver, folders = self._folder.path / "driver", {"LIBRARIES": self._libraries, "PROGRAMS": self.prefix / "bin"}
        command = [
            *(*self._compiler, "-O1", str(Path(__file__).with_name("driver.c")), "-o", str(driver)),
            *(f"-I{folder}" for folder in self._headers),
            *(f"-D{name}={json.dumps(str(folder), ensure_ascii=False)}" for name, folder in folders.items()),
            *(f"-L{self._libraries}", "-Xlinker", "-rpath", "-Xlinker", str(self._libraries)),
            *("-lllama", "-lggml", "-lggml-base"),
            # Its libraries may need a newer C++ library than the compiler has, which they find by themselves.
            *(["-Wl,--allow-shlib-undefined"] if sys.platform == "linux" else []),
        ]
        doing = f"Compiling against the llama.cpp in {self.prefix}, which must be from September 2025 or later,"
        _output_of(command, b"", _COMPILE_SECONDS, doing)
        return driver

    def drive(self, arguments: Sequence[object], given: bytes, timeout: float) -> list[list[str]]:
        """The fields of each line that the driver prints."""
        output = _output_of([str(self._driver), *map(str, arguments)], given, timeout, "llama.cpp")
        return [line.split("\t") for line in output.decode(errors="replace").splitlines()]


def _output_of(command: Sequence[str], given: bytes, timeout: float, doing: str) -> bytes:
    # ggml and BLAS each have a pool of threads, and the idle one would spin on the cores that the other needs.
    variables = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    try:
        done = subprocess.run(command, input=given, env=variables, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise RunError(f"{doing} did not finish within {timeout:g} s. Raise the time limit.") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it printed nothing"]
        cause = next((line for line in lines if "error" in line or "ASSERT" in line), lines[-1])
        raise RunError(f"{doing} failed with status {done.returncode}: {cause[:300]}", "\n".join(lines[-_LOG_LINES:]))
    return done.stdout
