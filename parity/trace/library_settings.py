"""Settings of cuDNN, cuBLAS and oneDNN that would otherwise add rounding nobody declared, or refuse a backward pass."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from parity.suite.training import Side
from parity.trace.job import Job
from parity.trace.model import Model

_TORCHS_RNNS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


@contextlib.contextmanager
def library_settings(model: Model, job: Job, side: Side) -> Iterator[None]:
    """Those of CUDA hold wherever there is a GPU, since the run itself may be the first to use it."""
    with contextlib.ExitStack() as undo:
        if side == "reference":
            _multiply_in_full_precision(undo)
        if torch.cuda.is_available():
            if side == "reference" or not job.case.noise.tf32:
                _without_cudnn_tf32(undo)
            _prepare_rnns(undo, model.modules.values(), job, side)
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        _multiply_in_full_precision(undo)
        yield


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _multiply_in_full_precision(undo: contextlib.ExitStack) -> None:
    """Narrower products in the reference would count as its own error, and widen every budget."""
    onednn: Any = torch.backends.mkldnn
    switches = [torch.backends.cuda.matmul, onednn.matmul, onednn.conv, onednn.rnn]
    before = [(switch, switch.fp32_precision) for switch in switches]
    if not (narrow := [switch for switch, precision in before if precision in ("tf32", "bf16")]):
        return
    for switch, precision in before:
        undo.callback(_restore_precision, switch, precision)
    # Reading torch's older switch raises unless it agrees with these, and the reference may read it.
    with contextlib.suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for switch in narrow:
        switch.fp32_precision = "ieee"


def _restore_precision(switch: Any, precision: str) -> None:
    """A switch that is "none" reads as the one that it inherits from, and must go on following that."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def _without_cudnn_tf32(undo: contextlib.ExitStack) -> None:
    """cuDNN alone uses TF32 without being asked.

    torch has an old switch and new ones for that, and reading the old one raises unless they all agree. So only the new
    ones are read here, and all are set, since the candidate's libraries may read either.
    """
    cudnn: Any = torch.backends.cudnn
    before = [(kind, kind.fp32_precision) for kind in (cudnn.conv, cudnn.rnn)]
    if any(precision == "tf32" for _, precision in before):
        for kind, precision in before:
            undo.callback(_restore_precision, kind, precision)
        undo.callback(setattr, cudnn, "allow_tf32", True)
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"


def _prepare_rnns(undo: contextlib.ExitStack, modules: Iterable[nn.Module], job: Job, side: Side) -> None:
    """cuDNN's RNNs keep what their backward pass needs only in training mode, in a form that has no float64 twin."""
    for rnn in modules:
        if not (isinstance(rnn, nn.RNNBase) and any(weight.is_cuda for weight in rnn.parameters())):
            continue
        refuses = "backward" in job.checks and not rnn.training
        if side == "reference" or (refuses and type(rnn).forward not in _TORCHS_RNNS):
            _set(undo, torch.backends.cudnn, "enabled", False)
        elif refuses:
            # Training mode without dropout computes what eval mode does, and still with cuDNN's kernels.
            _set(undo, rnn, "training", True)
            _set(undo, rnn, "dropout", 0.0)
