"""Dtypes and tensors in PyTorch's terms."""

from functools import cache
from typing import Any

import torch

from te_runtime.arrays.tensor import bits_of
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.dtypes import DType, as_dtype


@cache
def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, as_dtype(dtype, "dtype", tuple(DType)).numpy.name)


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """Operators take and give FP8 as bytes, since PyTorch's checks cannot compare it."""
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return from_bits(tensor, bits_dtype(tensor.dtype))


def from_bits(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return bits if bits.dtype == dtype else bits.view(dtype)


def as_tensor(array: Array) -> torch.Tensor:
    """An array of any library, on the same memory unless that is read-only."""
    if isinstance(array, torch.Tensor):
        return array
    dtype = torch_dtype(array.dtype)
    bits: Any = bits_of(array).view(f"i{dtype.itemsize}")
    is_writable = getattr(getattr(bits, "flags", None), "writeable", True)
    return torch.from_dlpack(bits if is_writable else bits.copy()).view(dtype)
