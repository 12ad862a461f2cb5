"""Settings of torch's CUDA libraries that would otherwise add rounding nobody declared, or refuse a backward pass."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from parity.execution.job import Job
from parity.execution.model import Model
from parity.suite.case import Side

_TORCHS_RNNS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


@contextlib.contextmanager
def cuda_settings(model: Model, job: Job, side: Side) -> Iterator[None]:
    """They hold wherever there is a GPU, since the run itself may be the first to use it."""
    with contextlib.ExitStack() as undo:
        if torch.cuda.is_available():
            if side == "reference" or not job.case.noise.tf32:
                _without_cudnn_tf32(undo)
            # TF32 in the reference would count as its own error, and widen every budget.
            if side == "reference" and torch.backends.cuda.matmul.fp32_precision == "tf32":
                _set(undo, torch.backends.cuda.matmul, "fp32_precision", "ieee")
            _prepare_rnns(undo, model.modules.values(), job, side)
        yield


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _without_cudnn_tf32(undo: contextlib.ExitStack) -> None:
    """cuDNN alone uses TF32 without being asked.

    torch has an old switch and new ones for that, and reading the old one raises unless they all agree. So only the new
    ones are read here, and all are set, since the candidate's libraries may read either.
    """
    cudnn: Any = torch.backends.cudnn
    before = [(kind, kind.fp32_precision) for kind in (cudnn.conv, cudnn.rnn)]
    if any(precision == "tf32" for _, precision in before):
        for kind, precision in before:
            undo.callback(setattr, kind, "fp32_precision", precision)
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
