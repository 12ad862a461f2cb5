"""The files that an engine's inputs, outputs and intermediate values are kept in. Nothing in one is executed."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from parity.common.arrays import as_tensor
from parity.common.errors import InvalidArgument
from parity.common.limits import require_memory
from parity.common.readers import require_no_pointer

SUFFIXES = (".safetensors", ".npz")
VERSION, VERSION_KEY, _RECORDING_KEY = 2, "parity_dump_version", "parity_recording"
_PICKLES = (".pt", ".pth", ".bin", ".pkl", ".pickle", ".ckpt")
_NO_PICKLES = "Loading a pickle can run any code, so save the tensors with safetensors or numpy.savez."


def is_meant_as_dump(file: Path) -> bool:
    return file.suffix.lower() in (*SUFFIXES, *_PICKLES) and not file.is_dir()


def read(file: Path) -> dict[str, torch.Tensor]:
    require_no_pointer(file)
    try:
        with file.open("rb") as opened:
            start = opened.read(512)
    except OSError as error:
        raise InvalidArgument(f"The dump {file} cannot be read: {error.strerror}.") from None
    # The first byte of a safetensors file may be that of a pickle too, but its ninth opens the JSON header.
    is_bare_pickle = start[:1] == b"\x80" and start[8:9] != b"{"
    if file.suffix.lower() in _PICKLES or is_bare_pickle or (start[:2] == b"PK" and b"/data.pkl" in start):
        raise InvalidArgument(f"{file} is a pickle, as torch.save writes them. {_NO_PICKLES}")
    if file.suffix.lower() not in SUFFIXES:
        raise InvalidArgument(f"{file} is no dump, since its name ends in neither .safetensors nor .npz.")
    try:
        tensors, version = _read_npz(file) if file.suffix.lower() == ".npz" else _read_safetensors(file)
    except InvalidArgument:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        raise InvalidArgument(f"The dump {file} is cut short or damaged ({error}). Save it again.") from None
    if version > VERSION:
        raise InvalidArgument(
            f"{file} is a dump of version {version}, and this pytest-parity reads up to {VERSION}. Upgrade it."
        )
    return tensors


def recording_in(file: Path) -> str | None:
    """The JSON that makes a dump a recording. Only those have the version 2."""
    if file.suffix.lower() == ".npz":
        return None
    with safetensors.safe_open(file, "pt") as opened:
        return (opened.metadata() or {}).get(_RECORDING_KEY)


def _require_room(file: Path, size: int) -> None:
    """The tensors are read, and then copied out of the file's own memory."""
    require_memory(2 * size, f"{file} holds {size / 2**30:,.2f} GiB of tensors", fix="Save fewer or smaller ones")


def _unpacked_size(archive: zipfile.ZipFile, member: str) -> int:
    """By its header, which is what NumPy allocates before it reads a byte."""
    with archive.open(member) as opened:
        is_first_format = np.lib.format.read_magic(opened) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(opened)
    return math.prod(shape) * dtype.itemsize


def _read_safetensors(file: Path) -> tuple[dict[str, torch.Tensor], int]:
    _require_room(file, file.stat().st_size)
    with safetensors.safe_open(file, "pt") as opened:
        tensors = {name: opened.get_tensor(name).clone() for name in sorted(opened.keys())}
        return tensors, int((opened.metadata() or {}).get(VERSION_KEY, 1))


def _read_npz(file: Path) -> tuple[dict[str, torch.Tensor], int]:
    tensors = {}
    with zipfile.ZipFile(file) as archive:
        _require_room(file, sum(_unpacked_size(archive, member) for member in archive.namelist()))
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            try:
                array = np.lib.format.read_array(archive.open(member), allow_pickle=False)
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                raise InvalidArgument(f"In {file}, {name} is a pickle of Python objects. {_NO_PICKLES}") from None
            if array.dtype.kind not in "biufc":
                raise InvalidArgument(
                    f"In {file}, {name} has the dtype {array.dtype}, which holds no numbers. An .npz file cannot name "
                    "bfloat16, so save that with safetensors."
                )
            tensors[name] = as_tensor(array)
    return tensors, int(tensors.pop(VERSION_KEY, 1))


def write(file: Path, tensors: Mapping[str, torch.Tensor], recording: str | None = None, replace: bool = False) -> None:
    """A file is replaced only if it is a recording, and only once the new one is whole."""
    if file.suffix.lower() not in SUFFIXES:
        raise InvalidArgument(f"{file} must end in .safetensors or .npz.")
    if replace and file.exists():
        with contextlib.suppress(OSError, safetensors.SafetensorError):
            if not recording_in(file):
                raise InvalidArgument(f"{file} is no recording, and would be lost. Choose another name, or remove it.")
    draft = file.with_name(f".{file.name}.{os.getpid()}") if replace else file
    try:
        with draft.open("wb" if replace else "xb") as opened:
            if file.suffix.lower() == ".npz":
                arrays = {name: tensor.numpy() for name, tensor in tensors.items()} | {VERSION_KEY: np.array(1)}
                np.savez(opened, **arrays)  # type: ignore[arg-type]
            else:
                facts = {VERSION_KEY: str(VERSION), _RECORDING_KEY: recording} if recording else {VERSION_KEY: "1"}
                opened.write(safetensors.torch.save(dict(tensors), facts))
        draft.replace(file)
    except OSError as error:
        raise InvalidArgument(f"{file} cannot be written: {error.strerror}. Choose another name.") from None
