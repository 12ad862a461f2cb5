"""Parity without a suite: one call, on modules and inputs that the user already has."""

import contextlib
import functools
import inspect
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch.nn.parameter import is_lazy

from parity.checks.backend import Backend
from parity.checks.dump import Dump, Recorded
from parity.checks.dump_files import is_meant_as_dump
from parity.checks.local import Local
from parity.checks.registry import backend_class, backend_for
from parity.common import dtypes
from parity.common.current_test import PYTEST, RunningTest
from parity.common.current_test import Call as RecordedCall
from parity.common.errors import InvalidArgument
from parity.common.paths import Inputs
from parity.common.progress import on_stderr
from parity.common.scratch import replay_folder
from parity.examples.example import Example, Space
from parity.examples.inputs import has_specs
from parity.logprobs.rollouts import Rollouts, is_rollouts_file
from parity.reference.cache import OracleCache
from parity.reports.files import write_bundle
from parity.reports.page import DisplayedResult
from parity.results.result import ParityFailure, Result
from parity.results.watched import Looks, watched
from parity.search.item import Item, Settings, SingleItem, print_if_slow
from parity.search.recorded import recording_item
from parity.search.replay import load_replay
from parity.search.run import run_item
from parity.search.sampling import sampler_item
from parity.search.suite import Suite
from parity.suite.budgets import Noise
from parity.suite.case import VARIED, Case, Tolerances, WeightMapping
from parity.suite.dims import Dim
from parity.suite.inputs import Spec
from parity.suite.training import Call, Training
from parity.trace.loading import Prebuilt
from parity.trace.model import Model

_KEPT_REPLAYS = 20
_Single = tuple[Callable[..., SingleItem], tuple[str, ...], str]
_OF_ROLLOUTS: _Single = sampler_item, ("noise",), "rollouts"
_OF_RECORDINGS: _Single = (
    recording_item,
    ("args", "kwargs", "checks", "call", "train", "ignore", "tolerance", "weights", "layers"),
    "a recording",
)


def check(
    reference: Callable[..., Any] | Dump,
    candidate: Callable[..., Any] | Dump | Rollouts | str | os.PathLike[str],
    args: Sequence[Any] | torch.Tensor | Spec = (),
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
    seed: int | None = None,
    timeout: float | None = None,
    overwrites: Sequence[str] = (),
    vary: Sequence[str] = VARIED,
    max_floor: float | None = None,
    layers: bool | None = None,
    dequantize: Callable[[Any], Mapping[str, torch.Tensor]] | None = None,
    reference_device: torch.device | str | None = None,
    training: Training | None = None,
    keep_dtype: Sequence[str] | None = None,
    name: str | None = None,
    dims: Mapping[str, int | tuple[int, int] | list[int] | Dim] | None = None,
    max_examples: int | None = None,
) -> Result:
    """Compare two modules or functions, forward and backward, with the weights that they have. Neither is modified.

    The candidate may also be a `Dump`, `Rollouts`, or whatever its `backend` runs, such as an ONNX file.
    The reference may be a `Dump` that `record` wrote.

    `dtype` casts parameters and floating inputs on both sides. This raises only for invalid arguments: look at
    `passed`, or print the result. The keyword options are those of `Case`. With `training`, `args` may be a list of
    tuples and `kwargs` a list of dicts, with one batch for each step.

    Inputs may be specs such as `parity.normal("rows 64")`, whose `dims` are drawn and shrunk as in a suite. Inside a
    test, the result goes into pytest's report under `name`, and `seed` and `timeout` default to pytest's options.
    Elsewhere they are 0 and 120 seconds.
    """
    given = dict(locals())
    __tracebackhide__ = True
    if not (backend is None or isinstance(backend, Backend)):
        raise InvalidArgument(f"backend={backend!r} must be a Backend instance, such as parity.Local('cpu').")
    if not (name is None or (isinstance(name, str) and name.strip())):
        raise InvalidArgument(f"name={name!r} must be some text that tells this call from the test's others.")
    test = PYTEST.test
    seed = (test.seed % 2**32 if test else 0) if seed is None else seed
    timeout = (test.timeout if test else 120.0) if timeout is None else timeout
    title = name or " vs ".join(map(_name_of, (reference, candidate)))
    if isinstance(candidate, str | os.PathLike) and is_rollouts_file(candidate):
        candidate = Rollouts.from_file(candidate)
    if isinstance(reference, Dump) or isinstance(candidate, Rollouts):
        kind_of_item, options, what = _OF_RECORDINGS if isinstance(reference, Dump) else _OF_ROLLOUTS
        _require_only(given, ("reference", "candidate", "name", "dtype", "max_floor", *options), what)
        single = kind_of_item(test.id_of_a_call(name) if test else title, title, reference, candidate, given)
        return _run(single, None, Settings(timeout=timeout, can_replay=False), test)
    if isinstance(candidate, str | os.PathLike) and backend is None:
        kind = backend_for(candidate)
        backend = backend_class(kind)() if kind else None
        candidate = Dump(candidate) if is_meant_as_dump(Path(candidate)) else candidate
    is_guessed = False
    if isinstance(candidate, Dump):
        if backend is not None or kwargs or not (isinstance(args, tuple | list) and not args):
            raise InvalidArgument(
                "A dump has run already, on the inputs that it holds. Give no args, kwargs or backend."
            )
        backend = Recorded(candidate)
        saved = backend.inputs_for(Model(reference).modules.values())
        args, kwargs, dtype, is_guessed = saved.args, saved.kwargs, dtype or candidate.dtype, dtype is None
    is_foreign = backend is not None and not backend.runs_modules
    for role, side in {"reference": reference, **({} if is_foreign else {"candidate": candidate})}.items():
        if not callable(side) or isinstance(side, type):
            raise InvalidArgument(
                f"{role}={side!r:.80} must be a module or a function. The candidate, which comes second, may also be "
                "the path of an ONNX file or a dump, or what its backend= runs. To compare tensors, use "
                "parity.assert_close."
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
        keep_dtype=keep_dtype,
    )
    floating = (t.dtype for t in (*first.parameters.values(), *inputs.tensors().values()) if t.is_floating_point())
    backend, is_drawn = backend or Local(), has_specs(inputs)
    if not is_drawn and (dims or max_examples is not None):
        raise InvalidArgument(
            "dims and max_examples are for inputs that are drawn, but these are all given. Pass a spec such as "
            "parity.normal('rows 64') in place of a tensor."
        )
    if is_drawn and later:
        raise InvalidArgument("Specs draw a batch for each training step by themselves. Give one tuple of them.")
    dtype = backend.dtypes[0] if dtype is None and len(backend.dtypes) == 1 else dtype
    suite = Suite([case], dims=dims, backends=[backend], max_examples=max_examples) if is_drawn else None
    item = Item(
        id=test.id_of_a_call(name) if test else case.name,
        suite_name="check",
        case=case,
        backend=backend,
        dtype=None if dtype is None else dtypes.resolve(dtype),
        native_dtype=next(floating, torch.float32),
        has_guessed_dtype=is_guessed,
        batches=[] if is_drawn else [inputs, *later],
    )
    return _run(item, suite, Settings(timeout=timeout, seed=seed, can_replay=is_drawn), test)


def _require_only(given: Mapping[str, Any], names: Sequence[str], candidate: str) -> None:
    __tracebackhide__ = True
    for name, parameter in inspect.signature(check).parameters.items():
        if name not in names and given[name] is not parameter.default:
            raise InvalidArgument(f"{name}= does not apply to {candidate}. Leave it out.")


def _run(item: Item, suite: Suite | None, settings: Settings, test: RunningTest | None) -> Result:
    """With a `suite` the examples are drawn, and otherwise there is the one that was given."""
    bundles: list[tuple[str, dict[str, bytes]]] = []
    found: list[Result] = []

    def save_bundle(target: Path, files: dict[str, bytes]) -> None:
        bundles.append((target.name, files))
        write_bundle(target, files)

    def on_progress(item: Item, news: str, so_far: Result) -> None:
        found.append(so_far)
        print_if_slow(item, news, so_far)

    folder = replay_folder()
    progress = on_stderr()
    on_step = test.on_step if test else progress.step
    settings = replace(
        settings, replay_folder=folder, save_bundle=save_bundle, on_step=on_step, on_progress=on_progress
    )
    if test is not None:
        settings = replace(settings, command=test.command, max_floor=test.max_floor, examples=test.examples)
    try:
        if isinstance(item, SingleItem):
            result = item.run(settings)
        elif suite is not None:
            result = suite.run(item, replace(settings, replay=_replay_for(item, suite, test)))
        else:
            settings = replace(settings, shared=OracleCache(keeping=True))
            result = run_item(item, settings, Space({}, {}), lambda attempt: attempt(Example({}, settings.seed)))
    except KeyboardInterrupt as interrupt:
        for so_far in found[-1:]:
            interrupt.add_note(str(so_far))
            if test is not None:
                test.calls.append(RecordedCall(so_far, so_far, Looks(), None))
        raise
    progress.clear()
    if result.failure is not None and result.failure.replay:
        with contextlib.suppress(OSError):
            for stale in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)[_KEPT_REPLAYS:]:
                shutil.rmtree(stale)
    if test is None:
        return DisplayedResult(**vars(result))
    looks, result = Looks(), DisplayedResult(**vars(result))
    returned = watched(result, looks) if result.fails else result
    test.calls.append(RecordedCall(result, returned, looks, bundles[-1] if bundles and test.keeps_bundles else None))
    return returned


def _replay_for(item: Item, suite: Suite, test: RunningTest | None) -> dict[str, int] | Path | None:
    """A test may make several calls, and `--parity-replay` is meant for only some of them."""
    if test is None or test.replay is None:
        return None
    if isinstance(test.replay, Path):
        return test.replay if load_replay(test.replay).id.partition("::")[2] == item.id.partition("::")[2] else None
    return test.replay if test.replay.keys() <= {*suite.dims, "seed"} else None


def _name_of(side: object) -> str:
    """A lambda has no name, and goes by its file and line."""
    side = side.path if isinstance(side, Dump) else side.func if isinstance(side, functools.partial) else side
    if isinstance(side, str | os.PathLike):
        return Path(side).name
    if isinstance(owner := getattr(side, "__self__", None), type) and issubclass(owner, torch.autograd.Function):
        return owner.__name__
    if (name := getattr(side, "__name__", type(side).__name__)) == "<lambda>" and (
        code := getattr(side, "__code__", None)
    ):
        return f"the lambda at {Path(code.co_filename).name}:{code.co_firstlineno}"
    return name


def _inputs(args: Any, kwargs: Any) -> Inputs:
    __tracebackhide__ = True
    if not isinstance(args, tuple | list | torch.Tensor | Spec):
        raise InvalidArgument(
            f"args is a {type(args).__name__}, but must be a tuple of arguments. Write args=(x,), or use kwargs=."
        )
    if not (kwargs is None or isinstance(kwargs, Mapping)):
        raise InvalidArgument(f"kwargs is a {type(kwargs).__name__}, but must be a dict of keyword arguments.")
    return Inputs((args,) if isinstance(args, torch.Tensor | Spec) else tuple(args), dict(kwargs or {}))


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


def assert_parity(reference: Callable[..., Any] | Dump, candidate: Any, *args: Any, **kwargs: Any) -> Result:
    """`check`, raising `ParityFailure` (an AssertionError) unless the result is a pass."""
    __tracebackhide__ = True
    result = check(reference, candidate, *args, **kwargs)
    if not result.passed:
        raise ParityFailure(result)
    return result
