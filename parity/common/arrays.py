"""The arrays of other libraries as torch tensors."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack


def is_foreign_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not isinstance(value, torch.Tensor)


def as_tensor(array: Any) -> torch.Tensor:
    """A copy on the CPU, since the library that made the array may reuse its memory."""
    if not isinstance(array, np.ndarray):
        try:
            return from_dlpack(array).to("cpu", copy=True)
        except BufferError:  # DLPack describes one device's memory, and this array is spread over several.
            array = np.asarray(array)
    array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    # NumPy knows bfloat16 and the float8 dtypes only through ml_dtypes, whose arrays torch does not take.
    if type(array.dtype).__module__ != "numpy.dtypes" and hasattr(torch, array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def same_values(one: Any, other: Any) -> bool:
    """Whether two tensors are equal, with NaN equal to NaN."""
    if not (torch.is_tensor(one) and torch.is_tensor(other)):
        return one is other
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
