"""What the reference ignores of its inputs, such as padding and the unused slots of a cache."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.paths import Inputs
from parity.examples.seeds import generator
from parity.reference.expectations import Twinned
from parity.reference.padding import padding_masks, token_mask, with_other_padding
from parity.reference.probing import probe
from parity.reference.run import ReferenceRun
from parity.suite.budgets import Noise
from parity.trace.job import Job
from parity.trace.model import Model


def ignores_its_padding(reference: Model, job: Job) -> bool:
    """A reference that only counts the tokens of a row is right for one kind of padding, and reads any other."""
    other = replace(job, inputs=with_other_padding(job.inputs, padding_masks(job.inputs, job.padding)))
    return _is_same(probe(reference, job), probe(reference, other), job)


def poisoned(reference: Model, job: Job, in_float16: bool) -> tuple[Inputs, dict[str, str]]:
    """The inputs with NaN in the rows that the reference ignores, or else large values, and which input got which."""
    inputs, poisons, clean = job.inputs, dict[str, str](), probe(reference, job)
    size = margins.POISON_FLOAT16 if in_float16 else margins.POISON
    for path, unused in _rows_without_gradient(reference, job).items():

        def filled(values: torch.Tensor | float, within: Inputs = inputs, path: str = path) -> Inputs:
            return within.map(lambda own, t: t.where(~unused, values).to(t.dtype) if own == path else t)  # noqa: B023

        def is_ignored(changed: Inputs) -> bool:
            return _is_same(clean, probe(reference, replace(job, inputs=changed)), job)

        large = size * torch.randn(inputs.tensors()[path].shape, generator=generator(job.seed, f"poison {path}"))
        # A row that a maximum or a ReLU has left out counts again with other values.
        if is_ignored(filled(large)) and is_ignored(filled(-large)):
            takes_nan = is_ignored(filled(math.nan))
            inputs, poisons[path] = filled(math.nan if takes_nan else large), "NaN" if takes_nan else "large values"
    return inputs, poisons


def _rows_without_gradient(reference: Model, job: Job) -> dict[str, torch.Tensor]:
    """Of each drawn input. Without a mask, a matrix of which only some rows are read is a table, and not a cache."""
    masks, both = padding_masks(job.inputs, job.padding), replace(job, checks=("forward", "backward"))
    run = ReferenceRun(reference, both, None, Noise()).observe(lambda _, output: token_mask(output.real.shape, masks))
    found = {}
    for path, grad in run.input_grads.items():
        if path in job.specs and isinstance(grad, Twinned) and grad.real.ndim >= (2 if masks else 3):
            is_per_token = any(mask.shape == grad.real.shape for mask in masks)
            unused = grad.real == 0 if is_per_token else (grad.real == 0).all(-1, keepdim=True)
            if unused.any() and not unused.all():
                found[path] = unused
    return found


def _is_same(one: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor], job: Job) -> bool:
    """Whether two runs give the same outputs for the real tokens, up to the order of their sums."""
    masks = padding_masks(job.inputs, job.padding)
    for path, output in one.items():
        if path not in other or other[path].shape != output.shape:
            return False
        valid = token_mask(output.shape, masks)
        first, second = (t if valid is None else t[valid] for t in (output, other[path]))
        if not (first.is_floating_point() and first.numel()):
            allowed = 0.0
        else:
            allowed = margins.ROUNDING_UNITS * rounding_unit(first.dtype) * float(first.nan_to_num(0, 0, 0).abs().max())
        if not torch.isclose(first, second, rtol=0.0, atol=allowed).all():
            return False
    return True
