"""Parity without a suite: one call, on modules and inputs that the user already has."""

import contextlib
import getpass
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch.nn.parameter import is_lazy

from parity import dtypes
from parity.engine.item import Item, Settings
from parity.engine.running import run_item
from parity.errors import InvalidArgument
from parity.examples.example import Example, Space
from parity.execution.loading import Prebuilt
from parity.execution.model import Model
from parity.paths import Inputs
from parity.reference.cache import OracleCache
from parity.results.model import ParityFailure, Result
from parity.running.backend import Backend
from parity.running.dump import Dump, Recorded
from parity.running.dump_files import is_meant_as_dump
from parity.running.local import Local
from parity.running.registry import backend_class, backend_for
from parity.suite.budgets import Noise
from parity.suite.case import VARIED, Call, Case, Tolerances, WeightMapping
from parity.suite.training import Training

_KEPT_REPLAYS = 20


def check(
    reference: Callable[..., Any],
    candidate: Callable[..., Any] | Dump | str | os.PathLike[str],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    dtype: torch.dtype | str | None = None,
    backend: Backend | None = None,
    *,
    checks: Sequence[str] | None = None,
    weights: WeightMapping | None = None,
    call: Call | None = None,
    step: Callable[..., tuple[Any, Any]] | None = None,
    tolerance: Tolerances | None = None,
    noise: Noise | None = None,
    train: bool = False,
    ignore: Sequence[str] = (),
    missing_grads: Literal["fail", "zero"] = "fail",
    modules: Mapping[str, str] | None = None,
    seed: int = 0,
    timeout: float = 120.0,
    overwrites: Sequence[str] = (),
    vary: Sequence[str] = VARIED,
    max_floor: float | None = None,
    layers: bool | None = None,
    dequantize: Callable[[Any], Mapping[str, torch.Tensor]] | None = None,
    reference_device: torch.device | str | None = None,
    training: Training | None = None,
) -> Result:
    """Compare two modules or functions, forward and backward, with the weights that they have. Neither is modified.

    The candidate may also be a `Dump`, or whatever its `backend` runs, such as an ONNX file or a JAX function.

    `dtype` casts parameters and floating inputs on both sides. This raises only for invalid arguments: look at
    `passed`, or print the result. The keyword options are those of `Case`. With `training`, `args` may be a list of
    tuples and `kwargs` a list of dicts, with one batch for each step.
    """
    __tracebackhide__ = True
    if not (backend is None or isinstance(backend, Backend)):
        raise InvalidArgument(f"backend={backend!r} must be a Backend instance, such as parity.Local('cpu').")
    title = " vs ".join(map(_name_of, (candidate, reference)))
    if isinstance(candidate, str | os.PathLike) and backend is None:
        kind = backend_for(candidate)
        backend = backend_class(kind)() if kind else None
        candidate = Dump(candidate) if is_meant_as_dump(Path(candidate)) else candidate
    if isinstance(candidate, Dump):
        if backend is not None or kwargs or not (isinstance(args, tuple | list) and not args):
            raise InvalidArgument(
                "A dump has run already, on the inputs that it holds. Give no args, kwargs or backend."
            )
        backend = recorded = Recorded(candidate)
        args, kwargs, dtype = recorded.inputs.args, recorded.inputs.kwargs, dtype or candidate.dtype
    is_foreign = backend is not None and not backend.runs_modules
    for name, side in {"reference": reference, **({} if is_foreign else {"candidate": candidate})}.items():
        if not callable(side) or isinstance(side, type):
            raise InvalidArgument(
                f"{name}={side!r:.80} must be a module or a function. To compare tensors, use parity.assert_close."
            )
    inputs, *later = _batches(args, kwargs) if training else [_inputs(args, kwargs)]
    if not (isinstance(seed, int) and 0 <= seed < 2**32 and isinstance(timeout, int | float) and 0 < timeout < 1e6):
        raise InvalidArgument(
            f"seed={seed!r} must be a whole number from 0 to 2**32, and timeout={timeout!r} from 0 to a million "
            "seconds."
        )
    if isinstance(checks, Sequence) and "round_trip" in checks:
        raise InvalidArgument("round_trip builds a fresh reference, which takes a factory. Use a Suite.")
    first, second = Model(reference, given=True), Model(cast(Any, candidate), given=True)
    if lazy := [name for side in (first, second) for name, tensor in side.state().items() if is_lazy(tensor)]:
        raise InvalidArgument(f"{lazy[0]} belongs to a lazy module and has no values yet. Call the module once first.")
    if made := [name for side in (first, second) for name, tensor in side.state().items() if tensor.is_inference()]:
        raise InvalidArgument(f"{made[0]} was created under torch.inference_mode. Build the module outside it.")
    second.adopt_names(first, parameters=weights is None)
    case = Case(
        title,
        Prebuilt(first),
        Prebuilt(second),
        inputs,
        checks=checks,
        weights=weights,
        call=call,
        step=step,
        tolerance=tolerance,
        noise=Noise() if noise is None else noise,
        train=train,
        ignore=ignore,
        missing_grads=missing_grads,
        modules=modules or {},
        overwrites=overwrites,
        vary=vary,
        max_floor=max_floor,
        layers=layers,
        dequantize=dequantize,
        reference_device=reference_device,
        training=training,
    )
    floating = (t.dtype for t in (*first.parameters.values(), *inputs.tensors().values()) if t.is_floating_point())
    test = re.sub(r" \(\w+\)$", "", os.environ.get("PYTEST_CURRENT_TEST", ""))
    item = Item(
        id=test or case.name,
        suite_name="check",
        case=case,
        backend=backend or Local(),
        dtype=None if dtype is None else dtypes.resolve(dtype),
        native_dtype=next(floating, torch.float32),
        batches=[inputs, *later],
    )
    folder = Path(tempfile.gettempdir()) / f"parity-replays-{getpass.getuser()}"
    command = f"pytest {shlex.quote(test)}" if test else None
    settings = Settings(
        timeout=timeout, replay_folder=folder, command=command, can_replay=False, shared=OracleCache(keeping=True)
    )
    result = run_item(item, settings, Space({}, {}), lambda attempt: attempt(Example({}, seed)))
    if result.failure is not None:
        with contextlib.suppress(OSError):
            for stale in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)[_KEPT_REPLAYS:]:
                shutil.rmtree(stale)
    return result


def _name_of(side: object) -> str:
    file = side.path if isinstance(side, Dump) else side
    return Path(file).name if isinstance(file, str | os.PathLike) else getattr(side, "__name__", type(side).__name__)


def _inputs(args: Any, kwargs: Any) -> Inputs:
    __tracebackhide__ = True
    if not isinstance(args, tuple | list | torch.Tensor):
        raise InvalidArgument(
            f"args is a {type(args).__name__}, but must be a tuple of arguments. Write args=(x,), or use kwargs=."
        )
    if not (kwargs is None or isinstance(kwargs, Mapping)):
        raise InvalidArgument(f"kwargs is a {type(kwargs).__name__}, but must be a dict of keyword arguments.")
    return Inputs((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))


def _batches(args: Any, kwargs: Any) -> list[Inputs]:
    """A list of tuples, or of lists as a DataLoader gives them, holds the arguments of one step each."""
    __tracebackhide__ = True
    several = isinstance(args, list) and bool(args) and all(isinstance(batch, tuple | list) for batch in args)
    lists = [given for given, is_list in ((args, several), (kwargs, isinstance(kwargs, list) and kwargs)) if is_list]
    if len({len(given) for given in lists}) > 1:
        raise InvalidArgument(f"args has {len(args)} batches, but kwargs has {len(kwargs)}. Give as many of each.")
    return [
        _inputs(args[n] if several else args, kwargs[n] if isinstance(kwargs, list) and kwargs else kwargs)
        for n in range(len(lists[0]) if lists else 1)
    ]


def assert_parity(reference: Callable[..., Any], candidate: Any, *args: Any, **kwargs: Any) -> Result:
    """`check`, raising `ParityFailure` (an AssertionError) unless the result is a pass."""
    __tracebackhide__ = True
    result = check(reference, candidate, *args, **kwargs)
    if not result.passed:
        raise ParityFailure(result)
    return result
