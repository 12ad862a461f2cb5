"""Build the two sides of a case from its factories, and load the example's weights into them."""

import contextlib
import copy
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from parity.common.dtypes import narrowest
from parity.common.errors import RunError, suggest
from parity.common.limits import require_memory
from parity.common.paths import grad_of, matches
from parity.common.torch_internals import cpu_as_accelerator
from parity.examples.inputs import rounded
from parity.examples.seeds import seeded
from parity.examples.weights import is_blank, redrawn, renamed, replaceable, to_candidate
from parity.suite.case import Case, StateDict
from parity.suite.factories import asks_for, call_by_name
from parity.suite.layouts import layout_of
from parity.suite.training import Side
from parity.trace.devices import CPU, as_current
from parity.trace.job import Job
from parity.trace.lazy import LazyWeights
from parity.trace.model import Model, is_plain, under_first_names
from parity.trace.moving import moved
from parity.trace.scope import current_scope
from parity.trace.shards import Mesh, distributed_like, is_dtensor

_NORM_STATE = ("running_mean", "running_var", "weight", "bias")
# The upper half of a seed, by which `_OtherSeeds` knows its own.
_RESEEDED = 0x5EED
# A pretrained reference with so many weights is loaded once for an item, and not for each example.
_WORTH_KEEPING = 2**22


class Prebuilt:
    """Stands where a factory would, for a module or function that comes with its own weights."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self) -> Callable[..., Any]:
        return self.model.target


def require_room_for(weights: Iterable[torch.Tensor], backward: bool) -> None:
    """Each side holds the weights and, going backward, their gradients. The reference's come with their truth."""
    held = {id(weight): weight for weight in weights if is_plain(weight) and weight.is_cpu}.values()
    needed = sum(2 * w.nbytes + (2 * w.nbytes + 2 * w.numel()) * (backward and w.requires_grad) for w in held)
    require_memory(needed, f"The reference has {sum(weight.numel() for weight in held):,} parameters")


@contextlib.contextmanager
def _refusing_what_cannot_fit() -> Iterator[None]:
    """A module registers each weight before it fills it, which is when the memory is really taken."""
    sizes: dict[int, int] = {}

    def count(module: object, name: str, weight: torch.Tensor | None) -> None:
        if weight is not None and is_plain(weight) and weight.is_cpu and not torch.nn.parameter.is_lazy(weight):
            sizes[id(weight)] = weight.nbytes
            weakref.finalize(weight, sizes.pop, id(weight), None)
            if weight.nbytes >= 2**20:
                total = sum(list(sizes.values()))
                require_memory(2 * total, f"A factory has made {total / 2**30:,.1f} GiB of weights so far")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _build(job: Job, side: Side, provided: Mapping[str, Any], seed: int, may_be_lazy: bool = False) -> Model:
    factory = getattr(job.case, side)
    provided = {**job.options, "dtype": job.dtype, "device": torch.device(job.reference_device or CPU), **provided}
    with contextlib.ExitStack() as cleanup:
        with as_current(provided["device"]), seeded(seed), _refusing_what_cannot_fit():
            if inspect.isgeneratorfunction(factory):
                target = cleanup.enter_context(call_by_name(contextlib.contextmanager(factory), provided))
            else:
                target = call_by_name(factory, provided)
        if not callable(target):
            raise RunError(
                f"The {side} factory returned a {type(target).__name__}. It must return the module or function to call."
            )
        model = Model(target)
        if not may_be_lazy and (lazy := LazyWeights.of(model.modules)):
            cleanup.enter_context(lazy.computing_in(job.dtype, CPU))
            cleanup.enter_context(lazy.holding())
            model = Model(target)
        model.cleanup = cleanup.pop_all()
    return model


def _cast(model: Model, job: Job, side: Side, keep: set[int] | None = None) -> None:
    """A factory that asks for `dtype` and uses it decides for itself which parameters have it."""
    decides = asks_for(getattr(job.case, side), "dtype")
    if not (decides and any(p.dtype == job.dtype and id(p) not in (keep or ()) for p in model.parameters.values())):
        model.cast(job.dtype, job.cast_buffers, keep or ())


class _OtherSeeds(TorchFunctionMode):
    """Whenever torch has been seeded, seeds it differently before the next op.

    A factory that seeds torch itself would otherwise build the same weights twice, and look like it loads a checkpoint.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (seed := torch.initial_seed()) >> 32 != _RESEEDED:
            torch.default_generator.manual_seed((_RESEEDED << 32) + (seed + 1) % 2**32)
        return func(*args, **(kwargs or {}))


class Survey(NamedTuple):
    """What a second build under another seed has revealed about a reference."""

    redrawn: set[str]
    is_cached: bool
    """Its factory hands out one object."""
    is_pretrained: bool
    """It is large, and the same in every build."""


_surveys: weakref.WeakKeyDictionary[Case, dict[tuple[str, ...], Survey]] = weakref.WeakKeyDictionary()


def survey(job: Job, reference: Model) -> Survey:
    known = _surveys.setdefault(job.case, {})
    names = tuple(reference.parameters)
    if names not in known:
        with seeded(0), _OtherSeeds():
            other = _build(job, "reference", {}, job.seed + 1)
        with other.cleanup:
            cached = bool({id(p) for p in other.parameters.values()} & {id(p) for p in reference.parameters.values()})
            redraw = job.case.redraw
            chosen = (
                replaceable(reference.parameters, other.parameters) if redraw is None else set(names if redraw else ())
            )
            known[names] = Survey(chosen, cached, not chosen and _is_large_and_equal(reference.state(), other.state()))
    found = known[names]
    if found.redrawn or (not names and job.case.redraw is not False):
        # Whether a buffer is blank may depend on the sizes, so this is asked of each example.
        buffers = {name: reference.buffers[name] for name in reference.stored if name in reference.buffers}
        blank = {name for name, buffer in buffers.items() if name.rpartition(".")[2] in _NORM_STATE or is_blank(buffer)}
        return found._replace(redrawn=found.redrawn | blank)
    return found


def _is_large_and_equal(one: StateDict, other: StateDict) -> bool:
    if one.keys() != other.keys() or not all(map(is_plain, one.values())):
        return False
    return sum(t.numel() for t in one.values()) >= _WORTH_KEEPING and all(torch.equal(one[n], other[n]) for n in one)


def load_reference(job: Job) -> Model:
    """The reference, on the CPU in the tested dtype, with the job's weights or else with newly drawn ones."""
    factory, kept = job.case.reference, current_scope().references
    if isinstance(factory, Prebuilt):
        return factory.model
    asked = repr([(name, value) for name, value in job.options.items() if asks_for(factory, name)])
    purpose = job.case, asked, job.dtype, job.cast_buffers, job.reference_device
    if purpose in kept and not job.weights:
        return kept[purpose]
    model = _build(job, "reference", {}, job.seed, may_be_lazy=True)
    if LazyWeights.of(model.modules):
        return model
    found = survey(job, model)
    if found.is_cached:
        model = Model(copy.deepcopy(model.target))
    with torch.no_grad():
        for name, tensor in under_first_names(model.weights()).items():
            if name in found.redrawn and tensor.is_floating_point():
                tensor.copy_(redrawn(name, tensor, job.seed, buffer=name in model.buffers))
    _cast(model, job, "reference")
    if job.weights:
        _copy_in(model.weights(), job.weights)
    elif found.is_pretrained and not found.redrawn and not inspect.isgeneratorfunction(factory):
        kept.clear()
        kept[purpose] = model
    model.shared = True
    return model


def load_candidate(
    job: Job, *, device: torch.device = CPU, mesh: Mesh | None = None, offers: Mapping[str, Any] | None = None
) -> Model:
    """The candidate with the job's weights. Its factory may ask for any of the `offers` by name."""
    case, provided = job.case, {**(offers or {}), "device": device}
    if isinstance(case.candidate, Prebuilt):
        if not case.candidate.model.is_streamed and LazyWeights.of(case.candidate.model.modules):
            raise RunError(
                "A lazy candidate runs only beside a lazy reference that has the same blocks, in this process and on "
                "the CPU. Load it without lazy=True."
            )
        return case.candidate.model
    with cpu_as_accelerator() if mesh is not None and device.type == "cpu" else contextlib.nullcontext():
        return _candidate(job, provided, mesh)


def build_candidate(job: Job) -> Any:
    """Whatever the candidate's factory returns, or what `check` was given, for a backend that loads it by itself."""
    factory, provided = job.case.candidate, {**job.options, "dtype": job.dtype, "device": CPU}
    if asks_for(factory, "reference"):
        provided["reference"] = _private_reference(job, CPU).target
    with seeded(job.seed):
        return call_by_name(factory, provided)


def require_options_for_file(job: Job, file: str, takes_weights: bool = False) -> None:
    """A stored candidate is neither called nor loaded, so the options that say how could only be ignored."""
    case = job.case
    if isinstance(case.call, Mapping) and "candidate" in case.call:
        raise RunError(f"call= has a function for the candidate, but {file} is not called. Keep only the reference's.")
    if callable(case.weights) and not takes_weights:
        raise RunError(f"weights= is a function, but {file} has its own weights, and is given none. Leave it out.")


def reference_weights(job: Job) -> StateDict:
    """Under `parity.check` the job has no weights, since a torch candidate has its own, so take the reference's."""
    if not isinstance(job.case.reference, Prebuilt):
        return job.weights
    weights = job.case.reference.model.weights()
    cast = {id(weight): rounded(weight, job.dtype) for weight in weights.values()}
    return {name: cast[id(weight)] for name, weight in weights.items()}


def distances_of_weights(candidate: Model, job: Job) -> dict[str, float | None]:
    """How far each weight is from the reference's, as a share of the smaller of the two. None if it is not there."""
    distances: dict[str, float | None] = {}
    mapping = job.case.weights or {}
    for name, wanted in reference_weights(job).items() if isinstance(mapping, Mapping) else ():
        if (own := candidate.parameters.get(renamed(name, mapping))) is None:  # type: ignore[arg-type]
            distances[name] = None
        elif is_plain(own) and is_plain(wanted) and own.shape == wanted.shape and own.is_floating_point():
            ours, theirs = (
                t.detach().to("cpu", narrowest([own, wanted], torch.float32)).float() for t in (wanted, own)
            )
            distances[name] = float((ours - theirs).norm() / min(ours.norm(), theirs.norm()).clamp(min=1e-30))
    return distances


def lazy_candidate(job: Job) -> Model | None:
    """The candidate, if it is lazy. It has the weights of its own checkpoint."""
    factory = job.case.candidate
    if asks_for(factory, "reference"):
        return None
    model = (
        factory.model if isinstance(factory, Prebuilt) else _build(job, "candidate", {"device": CPU}, job.seed, True)
    )
    if LazyWeights.of(model.modules):
        return model
    model.cleanup.close()
    return None


def _candidate(job: Job, provided: Mapping[str, Any], mesh: Mesh | None) -> Model:
    case = job.case
    if not asks_for(case.candidate, "reference"):
        model = _build(job, "candidate", provided, job.seed)
        _cast(model, job, "candidate")
        if not (getattr(case.candidate, "has_own_weights", False) or LazyWeights.of(model.modules)):
            _load_by_name(model, job, mesh)
        return model
    before = _private_reference(job, provided["device"])
    model = _build(job, "candidate", {**provided, "reference": before.target}, job.seed)
    model.cleanup.enter_context(before.cleanup)
    # The factory may have replaced the reference's parameters in place, as parallelize_module does.
    after = Model(before.target)
    _cast(model, job, "candidate", keep={id(tensor) for tensor in before.state().values()})
    model.adopt_names(before, after, parameters=case.weights is None)
    return model


def _private_reference(job: Job, device: torch.device) -> Model:
    model = _build(job, "reference", {}, job.seed)
    if job.cached_reference:
        model = Model(copy.deepcopy(model.target))
    _cast(model, job, "reference")
    if not LazyWeights.of(model.modules):
        _copy_in(model.weights(), job.weights)
    model.cleanup.enter_context(moved(model, device))
    model.set_mode(job.mode)
    return model


def _copy_in(targets: StateDict, values: StateDict) -> None:
    shapes = [{name: tuple(tensor.shape) for name, tensor in table.items()} for table in (targets, values)]
    if shapes[0] != shapes[1]:
        differing = sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()})
        raise RunError(
            f"The reference that was built does not fit this example's weights, at: {', '.join(differing)}. "
            "Its factory must build the same model whenever it is given the same dims."
        )
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(values[name])


def _load_by_name(model: Model, job: Job, mesh: Mesh | None) -> None:
    values, targets = to_candidate(job.weights, job.case.weights), model.state()
    loaded = {id(targets[name]) for name in values if name in targets}
    used = {id(value) for name, value in values.items() if name in targets}
    lacking = [
        name for name, value in values.items() if id(value) not in used and isinstance(value, torch.nn.Parameter)
    ]
    if callable(job.case.weights):
        lacking = [
            name for name, value in values.items() if id(value) not in used and name not in job.weights
        ] + lacking
    unloaded = [name for name, tensor in model.parameters.items() if id(tensor) not in loaded]
    # A stage of a pipeline holds only some of the weights. One that no rank holds shows when its gradient is due.
    if mesh is not None and mesh.size > 1 and not unloaded:
        lacking = []
    if lacking or unloaded:
        problems = [f"it lacks {', '.join(dict.fromkeys(lacking))}"] if lacking else []
        problems += [f"nothing was loaded into {', '.join(unloaded)}"] if unloaded else []
        raise RunError(
            f"The candidate's weights do not match the reference's: {', and '.join(problems)}. Map the names with "
            "Case(weights=...), or let the factory ask for `reference` and copy the weights itself."
        )
    with torch.no_grad():
        for name in values.keys() & targets.keys():
            value, target, layout = values[name].detach(), targets[name], layout_of(job.case.layout, name)
            if mesh is not None and layout is not None and not is_dtensor(target):
                mesh.shard(target, tuple(value.shape), layout, name)
                value = mesh.split(value, layout, name)
            if value.shape != target.shape:
                raise RunError(
                    f"The candidate's {name} has the shape {tuple(target.shape)}, but the weight for it has "
                    f"{tuple(value.shape)}. Convert it with Case(weights=...), or declare its shards with layout=."
                    + _idle_layouts(job, list(values)),
                    shrinkable=True,
                )
            target.copy_(distributed_like(value, target) if is_dtensor(target) else value)


def _idle_layouts(job: Job, weights: list[str]) -> str:
    names = [name for tensor in (*weights, *job.shapes) for name in (tensor, grad_of(tensor))]
    return "".join(
        f" layout= names {pattern!r}, which matches no tensor. {suggest(pattern, weights)}"
        for pattern in job.case.layout
        if not any(matches(pattern, name) for name in names)
    )
