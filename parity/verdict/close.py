"""`torch.testing.assert_close`, without its full-size temporaries when tensors match, and listing every mismatch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from parity.common.arrays import as_tensor, is_foreign_array
from parity.trace.model import is_plain

# torch's defaults, as (rtol, atol).
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_CHUNK = 2**17


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Assert that `|actual - expected| <= atol + rtol * |expected|`, with torch's defaults and verdicts."""
    __tracebackhide__ = True
    options: dict[str, Any] = {"check_device": check_device, "check_dtype": check_dtype, "check_layout": check_layout}
    options.update(allow_subclasses=allow_subclasses, equal_nan=equal_nan, check_stride=check_stride)
    mismatches = []
    for path, one, other in _pairs(actual, expected, ""):
        if not _plainly_close(one, other, rtol, atol):
            try:
                torch.testing.assert_close(one, other, rtol=rtol, atol=atol, **options)
            except AssertionError as error:
                mismatches.append(f"At {path}: {error}" if path else str(error))
    if mismatches:
        text = "\n\n".join(([f"{len(mismatches)} items differ."] if len(mismatches) > 1 else []) + mismatches)
        raise AssertionError(text if msg is None else msg if isinstance(msg, str) else msg(text))


def _pairs(actual: Any, expected: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield the pairs of leaves in matching containers. Those that differ are yielded whole, for torch to judge."""
    keys: Any = None
    if isinstance(actual, Mapping) and isinstance(expected, Mapping) and actual.keys() == expected.keys():
        keys = actual.keys()
    elif all(isinstance(side, Sequence) and not isinstance(side, str) for side in (actual, expected)):
        keys = range(len(actual)) if len(actual) == len(expected) else None
    if keys is None:
        sides = [actual, expected]
        # torch has its own rules for NumPy arrays, and knows no others.
        if any(is_foreign_array(side) and not isinstance(side, np.ndarray) for side in sides):
            sides = [as_tensor(side) if is_foreign_array(side) else side for side in sides]
        yield path, sides[0], sides[1]
    for key in keys or ():
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _plainly_close(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> bool:
    """True only where torch would certainly agree. This does torch's arithmetic, a cache-sized chunk at a time."""
    if not (
        isinstance(actual, torch.Tensor) and type(actual) is type(expected) and is_plain(actual) and is_plain(expected)
    ):
        return False
    kinds = [(t.dtype, t.device.type, t.is_nested or (t.shape, t.stride())) for t in (actual, expected)]
    if actual.is_nested or kinds[0] != kinds[1] or actual.dtype not in _DEFAULTS or not actual.is_cpu:
        return False
    order = sorted(range(actual.ndim), key=actual.stride, reverse=True)
    actual, expected = (side.detach().permute(order) for side in (actual, expected))
    # Autograd may give zeros that have no memory.
    if not (actual.is_contiguous() and actual.data_ptr() and expected.data_ptr()):
        return False
    if rtol is None and atol is None:
        rtol, atol = _DEFAULTS[actual.dtype]
    if not (isinstance(rtol, int | float) and isinstance(atol, int | float) and rtol >= 0 and atol >= 0):
        return False
    for one, other in zip(*(t.view(-1).split(_CHUNK) for t in (actual, expected)), strict=True):
        inside = not one.numel() or (one - other).abs_().sub_((other * rtol).abs_().add_(atol)).max() < 0
        if not (inside or torch.isclose(one, other, rtol=rtol, atol=atol).all()):
            return False
    return True
