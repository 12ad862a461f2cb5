"""One stage of a streamed item, as an item of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from parity.common.dtypes import rounding_unit
from parity.examples.example import Example, Space
from parity.examples.variations import Variation
from parity.search.item import Item
from parity.search.streaming.candidates import Candidate, Sides, plain_run
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.observation import Opaque, output_leaves
from parity.trace.stages import Stage


@dataclass
class StageItem(Item):
    jobs: Mapping[int, Job] = field(default_factory=dict)
    """By the seed of their example."""

    @property
    def checks(self) -> tuple[str, ...]:
        return next(iter(self.jobs.values())).checks

    @property
    def may_keep_dtypes(self) -> bool:
        return False

    def job(self, example: Example, timeout: float, variation: Variation = (), space: Space | None = None) -> Job:
        return self.jobs[example.seed]


class GivenExamples(Space):
    def enlarged(self, example: Example) -> Example:
        """Another example would have to be taken through all the earlier stages."""
        return example


def stage_item(item: Item, candidate: Candidate, stage: Stage, sides: Sides, checks: tuple[str, ...]) -> StageItem:
    case = replace(sides.case, reference=Prebuilt(sides.reference), checks=None, known_fault=None)
    uncompared = []
    if not stage.is_whole:
        # The blocks have been paired, which is as much as `layers=True` insists on.
        case = replace(case, call=None, layers=None if case.layers else case.layers)
        uncompared = list(candidate.uncompared)
    if stage.after and not stage.until:
        hidden = candidate.values_for(stage, 0)[0]
        outputs = output_leaves(plain_run("reference", sides.reference, stage, candidate.jobs[0], 0, hidden))
        uncompared += [path for path, value in outputs.items() if _is_unknown(value)]
    jobs, earlier = {}, tuple(candidate.reference.judged_earlier(stage))
    for number, job in enumerate(candidate.jobs):
        hidden, grads = candidate.values_for(stage, number)
        job = replace(job, case=case, checks=checks, weights={}, uncompared=tuple(uncompared), judged_earlier=earlier)
        jobs[job.seed] = replace(job, inputs=stage.inputs(job.inputs, number, hidden), output_grads=grads)
    # The residual stream hides a module's error from the block's output, though that has a low floor.
    coarse = rounding_unit(item.dtype or item.native_dtype) >= rounding_unit(torch.float16)
    tries_layers = not stage.is_whole and (coarse or bool(item.case.layers))
    return StageItem(
        item.id, item.suite_name, case, sides.backend, item.dtype, item.point, item.native_dtype, tries_layers, jobs
    )


def _is_unknown(output: object) -> bool:
    """Whether the last stage returned it of the blocks that it skipped, as their hidden states or their cache."""
    return isinstance(output, Opaque) or (isinstance(output, torch.Tensor) and bool(output.isnan().all()))
