"""What besides a model's code and weights can change its results, and which weights it had."""

import math
import platform
import sys
from collections.abc import Mapping, Sequence

import torch

from parity.trace.model import Model, is_plain, under_first_names

_LIBRARIES = ("torch", "numpy")
_WIDTH, _PROJECTIONS = 1024, 8
# Two machines may draw the same initial weights differently in their last digit.
_SAME_WEIGHTS = 1e-6


def environment_of(model: Model, device: torch.device) -> dict[str, str]:
    """The packages are those that the model's classes come from, beside torch and NumPy."""
    homes = {type(module).__module__.partition(".")[0] for module in model.modules.values()}
    packages = [name for name in (*_LIBRARIES, *sorted(homes)) if hasattr(sys.modules.get(name), "__version__")]
    facts = {name: sys.modules[name].__version__ for name in packages}
    facts |= {
        "python": platform.python_version(),
        "platform": f"{platform.system()} on {platform.machine()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "float32 products": (
            torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
        ).matmul.fp32_precision,
    }
    if attention := getattr(getattr(model.target, "config", None), "_attn_implementation", None):
        facts["attention"] = attention
    return {name: str(value) for name, value in facts.items()}


def sketches_of(model: Model) -> dict[str, list[float]]:
    """A few fixed projections of each weight. They show a change and its size, without the room of a copy."""
    right = _waves(_WIDTH, _PROJECTIONS)
    sketches = {}
    for name, weight in under_first_names(model.persistent_state()).items():
        if is_plain(weight) and not weight.is_quantized:
            values = (torch.view_as_real(weight) if weight.is_complex() else weight).detach().flatten().cpu()
            total = torch.zeros(_PROJECTIONS, dtype=torch.double)
            for number, piece in enumerate(values.split(_WIDTH**2)):
                piece = torch.nn.functional.pad(piece.double().nan_to_num(0.5, 1.5, -1.5), (0, -len(piece) % _WIDTH))
                rows = piece.view(-1, _WIDTH)
                total += ((rows @ right) * _waves(len(rows), _PROJECTIONS, 1 + number * _WIDTH)).sum(0)
            sketches[name] = total.tolist()
    return sketches


def _waves(rows: int, columns: int, start: int = 0) -> torch.Tensor:
    """Numbers that look random, and that no release of a random generator can change."""
    places = torch.arange(start * columns, (start + rows) * columns, dtype=torch.double)
    return (places.remainder(65521) ** 2 + 0.5).cos().view(rows, columns)


def changed_weights(then: Mapping[str, Sequence[float]], now: Mapping[str, Sequence[float]]) -> list[str]:
    return [
        name
        for name in {**then, **now}
        if name not in then
        or name not in now
        or math.dist(then[name], now[name]) > _SAME_WEIGHTS * math.hypot(*then[name])
    ]
