"""Which weights of two given models can be changed on both sides at once, and whether the candidate follows them."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from parity.common.arrays import same_values
from parity.common.dtypes import narrowest
from parity.examples.weights import hides_its_omission, redrawn, renamed
from parity.suite.case import StateDict
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.model import Model, is_plain


def _floating(tensors: Mapping[str, torch.Tensor]) -> StateDict:
    return {name: t for name, t in tensors.items() if is_plain(t) and t.is_floating_point() and t.element_size() > 1}


def _is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Either may have been rounded to a narrower dtype."""
    dtype = narrowest([one, other], torch.float64)
    return one is other or (
        one.shape == other.shape and same_values(*(t.detach().to("cpu", dtype) for t in (one, other)))
    )


def _sides(job: Job) -> tuple[Model, Model]:
    assert isinstance(job.case.reference, Prebuilt)
    assert isinstance(job.case.candidate, Prebuilt)
    return job.case.reference.model, job.case.candidate.model


def _their_name(job: Job, name: str) -> str:
    return renamed(name, job.case.weights) if isinstance(job.case.weights, Mapping) else name


def paired_weights(job: Job, only_blank: bool = False) -> StateDict:
    """The reference's weights that the candidate has too, with the same values."""
    ours, theirs = (_floating(side.persistent_state()) for side in _sides(job))
    return {
        name: weight
        for name, weight in ({} if callable(job.case.weights) else ours).items()
        if (not only_blank or hides_its_omission(name, weight))
        and (own := theirs.get(_their_name(job, name))) is not None
        and _is_equal(weight, own)
    }


def with_weights(job: Job, values: StateDict) -> Job:
    theirs = {_their_name(job, name): value for name, value in values.items()}
    return replace(job, changed_weights={"reference": values, "candidate": theirs})


def other_blank_values(job: Job) -> StateDict:
    """New values for the paired gains, biases, gates and statistics that are still filled with one number.

    Where the two sides name them differently, equal ones may have been paired crosswise. Those all get the same values.
    """
    (reference, candidate), paired = _sides(job), paired_weights(job, only_blank=True)
    moved = {ours for own, ours in candidate.renames.items() if not f".{own}".endswith(f".{ours}")}
    groups: dict[object, list[str]] = {}
    for name, weight in _floating(reference.persistent_state()).items():
        if hides_its_omission(name, weight):
            groups.setdefault((weight.shape, float(weight.detach().flatten()[0])), []).append(name)
    values = {}
    for names in groups.values():
        is_crosswise = any(name.rpartition(".")[0] in moved for name in names)
        for name in [] if is_crosswise and not paired.keys() >= {*names} else [n for n in names if n in paired]:
            # A variance must stay positive, whatever it is called.
            is_buffer = is_crosswise or name not in reference.parameters
            stream = "weight" if is_crosswise else name
            values[name] = redrawn(stream, paired[name].detach(), job.seed, is_buffer).to(paired[name].dtype)
    return values


def own_vectors(job: Job) -> list[str]:
    """Tensors of the candidate alone that may hold a gain or a bias as it was, folded in or copied."""
    reference, candidate = _sides(job)
    held, ours = candidate.persistent_state(), _floating(reference.state())
    paired = {id(held[_their_name(job, name)]) for name in paired_weights(job)}

    def is_own(name: str, tensor: torch.Tensor) -> bool:
        if hides_its_omission("weight", tensor):
            return not (name in ours and _is_equal(tensor, ours[name]))
        return tensor.squeeze().ndim < 2 and not any(_is_equal(tensor, other) for other in ours.values())

    return [name for name, t in _floating(candidate.state()).items() if id(t) not in paired and is_own(name, t)]


def halved_weights(job: Job) -> StateDict:
    """With every other element halved, which triggers nothing. A candidate that fails then has copied its weights."""
    parameters = _sides(job)[0].parameters
    return {
        name: weight.detach() / (1 + torch.arange(weight.numel(), device=weight.device) % 2).view(weight.shape)
        for name, weight in paired_weights(job).items()
        if name in parameters and not hides_its_omission(name, weight)
    }
