"""The numbers behind a failure's pictures, pooled by their maximum: they stay small, and one bad value shows."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from parity.checks.layers import LayerVerdict
from parity.checks.trial import Trial
from parity.common.dtypes import name_of
from parity.common.keys import Key, Role
from parity.diagnosis.modules import usage as layer_usage
from parity.diagnosis.modules import wrong_modules
from parity.matching.pair import Pair
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.norms import as_real, size_of
from parity.results.parts import OFF_SCALE, Comparison, Failure, HeatMap, Profile, shortened
from parity.verdict.judge import judge

MOST_ROWS, MOST_COLUMNS = 24, 48
_NOT_COMPARED = -1.0
_STAGES: dict[Role, str] = {
    "loss": "loss",
    "grad": "gradients",
    "update": "updates",
    "average": "averages",
    "state": "optimizer",
    "buffer": "buffers",
    "weight": "weights",
}


def add_held(failure: Failure, trial: Trial) -> None:
    """The tensors that were right in every check and on every rank, each at its worst."""
    wrong, held = {comparison.tensor for comparison in trial.mismatches}, dict[str, Comparison]()
    for comparison in sorted(trial.verdict.comparisons, key=lambda comparison: -(comparison.usage or 0)):
        if comparison.tensor not in wrong:
            held.setdefault(comparison.tensor, replace(comparison, ranks=[]))
    failure.hold(list(held.values()))


def drawable(trial: Trial) -> list[Pair]:
    """The failing tensors that can be laid over the reference's."""
    return [
        pair
        for pair in trial.failing_pairs()
        if isinstance(pair.expected, Expected | ExpectedExactly)
        and (pair.structure is None or pair.structure[0] == "nonfinite")
    ]


def add_tensors(failure: Failure, trial: Trial) -> None:
    """Draw the worst tensor of each check. If an output is wrong, the others only echo it."""
    worst: dict[str, Pair] = {}
    for pair in [pair for pair in drawable(trial) if pair.check != "decode"]:
        worst[pair.check] = max(worst.get(pair.check, pair), pair, key=_usage)
    for pair in [worst["forward"]] if "forward" in worst else worst.values():
        shares = _shares(pair)
        if shares.numel() > 1:
            failure.heat_maps.append(_heat_map(pair, shares, _sizes(failure, trial)))
        if len(ranks := dict(sorted(_by_rank(trial, pair)))) > 1:
            _add_profile(failure, trial, "rank", {f"rank {rank}": usage for rank, usage in ranks.items()}, pair.path)


def add_decoding(failure: Failure, trial: Trial) -> tuple[str, int] | None:
    """Draw the first wrong schedule. Return its name and its first wrong position, for the diagnosis to tell."""
    for pair in [pair for pair in drawable(trial) if pair.check == "decode"][:1]:
        steps = (shares := _shares(pair)).transpose(0, 1).flatten(1).amax(1).clamp(min=0).tolist()
        _add_profile(failure, trial, "step", {f"position {i}": usage for i, usage in enumerate(steps)}, pair.path)
        if shares.numel() > 1 and not any(c.check == "forward" for c in trial.mismatches):
            failure.heat_maps.append(_heat_map(pair, shares, _sizes(failure, trial)))
        return next(((pair.path, position) for position, usage in enumerate(steps) if usage > 1), None)
    return None


def add_layers(failure: Failure, trial: Trial, layers: LayerVerdict) -> None:
    """A module that only shows the fault of another rank's is drawn as it did on the rank where it was right."""
    blamed, usages = wrong_modules(layers), dict[Key, list[float]]()
    for pair in layers.pairs:
        if (pair.structure or ("nonfinite",))[0] == "nonfinite":
            usages.setdefault(pair.key, []).append(layer_usage(pair))
    for kind in ("forward", "backward"):
        own = {key: ranks for key, ranks in usages.items() if key.is_gradient == (kind == "backward")}
        shares = {str(key): (max if layers.owners[key] in blamed else min)(ranks) for key, ranks in own.items()}
        if len(shares) > 1:
            _add_profile(failure, trial, kind, shares)


def _sizes(failure: Failure, trial: Trial) -> dict[str, int]:
    return {name: trial.job.options[name] for name in failure.example if name != "seed"}


def _usage(pair: Pair) -> float:
    comparison = judge(pair)
    return comparison.usage if comparison.usage is not None else 0.0 if comparison.passed else math.inf


def _shares(pair: Pair) -> torch.Tensor:
    """Each element's error as a share of what one element is allowed, in the shape of the reference's tensor."""
    expected = pair.expected
    if isinstance(expected, ExpectedExactly):
        shares = torch.where(expected.wrong(pair.actual), math.inf, 0.0)
    elif pair.tolerance is None:
        shares = expected.gaps(pair.actual).abs_().div_(expected.allowed().peak)
    else:
        actual, wanted = as_real(pair.actual).double(), as_real(expected.real).double()
        shares = (actual - wanted).abs() / (pair.tolerance.atol + pair.tolerance.rtol * wanted.abs())
    # What is NaN by now is an equal pair of values that has no difference or no budget.
    shares = shares.nan_to_num_(0.0, math.inf)
    if isinstance(expected, Expected) and (misplaced := expected.misplaced(pair.actual)) is not None:
        shares = shares.masked_fill_(misplaced, math.inf)
    if expected.valid is not None:
        shares = shares.where(expected.valid, _NOT_COMPARED)
    return shares.amax(-1) if expected.real.is_complex() else shares


def _heat_map(pair: Pair, shares: torch.Tensor, example: dict[str, int]) -> HeatMap:
    plane = shares.reshape(-1, shares.shape[-1])
    block = [-(-size // most) for size, most in zip(plane.shape, (MOST_ROWS, MOST_COLUMNS), strict=True)]
    pooled = torch.nn.functional.max_pool2d(plane[None], block, ceil_mode=True)[0]
    return HeatMap(
        tensor=pair.path,
        ranks=list(pair.replica.ranks),
        example=example,
        shape=list(shares.shape),
        block=block,
        cells=[[None if share == _NOT_COMPARED else shortened(share) for share in row] for row in pooled.tolist()],
    )


def _by_rank(trial: Trial, shown: Pair) -> Iterator[tuple[int, float]]:
    """A rank answers for its own copy or shard. The error of a sum over ranks belongs to none of them."""
    for pair in trial.verdict.pairs:
        if (pair.check, pair.path) != (shown.check, shown.path):
            continue
        if not pair.replica.shards or (pair.structure and pair.structure[0] != "nonfinite"):
            yield from ((rank, _usage(pair)) for rank in pair.replica.ranks)
        elif all(shard.share is None for shard in pair.replica.shards):
            shares = _shares(pair)
            for rank, shard in zip(pair.replica.ranks, pair.replica.shards, strict=True):
                if (own := _shard(shares, shard.positions)).numel():
                    yield rank, max(float(own.max()), _rms_share(pair, shard.positions))


def _shard(whole: torch.Tensor, positions: Mapping[int, torch.Tensor]) -> torch.Tensor:
    for dim, indices in positions.items():
        whole = whole.index_select(dim, indices[indices >= 0])
    return whole


def _rms_share(pair: Pair, positions: Mapping[int, torch.Tensor]) -> float:
    if not isinstance(pair.expected, Expected) or pair.tolerance is not None:
        return 0.0
    return size_of(_shard(pair.expected.gaps(pair.actual), positions)) / pair.expected.allowed()


def _add_profile(failure: Failure, trial: Trial, kind: str, usages: Mapping[str, float], tensor: str = "") -> None:
    example, dtype = _sizes(failure, trial), name_of(trial.runner.dtype)
    failure.profiles.append(Profile.of(kind, usages, tensor=tensor, example=example, dtype=dtype))


def by_step_and_stage(comparisons: Iterable[Comparison]) -> list[Profile]:
    """The worst share of a budget in each stage of each training step, if there are any."""
    worst: dict[tuple[int, int], float] = {}
    for comparison in [c for c in comparisons if c.key.step]:
        share = max(comparison.usage or 0.0, 0.0) if comparison.passed or (comparison.usage or 0) > 1 else OFF_SCALE
        if comparison.key.role in _STAGES:
            place = comparison.key.step, list(_STAGES).index(comparison.key.role)
            worst[place] = max(worst.get(place, 0.0), share)
    titles = list(_STAGES.values())
    points = {f"step {step}: {titles[stage]}": shortened(worst[step, stage]) for step, stage in sorted(worst)}
    return [Profile(kind="training", points=points)] if points else []


def by_depth(comparisons: Iterable[Comparison]) -> list[Profile]:
    """For a pass, the share of its budget that each module's boundary used, in the order in which they ran."""
    usages: dict[str, dict[str, float]] = {"forward": {}, "backward": {}}
    for comparison in [c for c in comparisons if c.check == "layers" and c.usage is not None]:
        usages["backward" if comparison.key.is_gradient else "forward"][comparison.tensor] = comparison.usage or 0.0
    return [Profile.of(kind, shares) for kind, shares in usages.items() if len(shares) > 1]
