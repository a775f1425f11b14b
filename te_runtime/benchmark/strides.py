"""Matrices with gaps between their rows or batch entries, as logs and programs have them."""

import re
from typing import NamedTuple

import numpy as np

from te_runtime.api.convert import asarray
from te_runtime.arrays.tensor import Tensor
from te_runtime.arrays.transfer import shared_bits
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import HostArray
from te_runtime.executors.nvrtc import import_cupy

Steps = tuple[int, ...]  # in elements, of every stored axis but the last; empty if packed


class Strides(NamedTuple):
    lhs: Steps = ()
    rhs: Steps = ()
    out: Steps = ()

    def __str__(self) -> str:
        """Such as "lhs=272", or with a batch "rhs=0:64 out=8192:128"."""
        pairs = self._asdict().items()
        return " ".join(f"{name}={':'.join(map(str, steps))}" for name, steps in pairs if steps)

    @staticmethod
    def parse(text: str) -> "Strides":
        found = {}
        for word in text.lower().split():
            match = re.fullmatch(r"(lhs|rhs|out)=([0-9]{1,12}(?::[0-9]{1,12})?)", word)
            if not match or match[1] in found:
                raise ValueError(f"strides is {text!r}; write it like lhs=272 out=8192:128")
            found[match[1]] = tuple(map(int, match[2].split(":")))
        return Strides(**found)


def in_elements(shape: tuple[int, ...], steps: Steps) -> Steps | None:
    """The strides of all axes, or None for a packed array."""
    if steps and (len(steps) != len(shape) - 1 or steps[-1] < shape[-1]):
        raise ValueError(f"the strides {':'.join(map(str, steps))} do not fit the shape {shape}")
    return (*steps, 1) if steps else None


def strided(x: HostArray, steps: Steps, device: str | None) -> Array:
    """A copy on the device that has those strides. Where entries overlap, the last one stays."""
    strides = in_elements(x.shape, steps)
    if strides is None:
        return asarray(x, device=device)
    flat = np.zeros(1 + sum((n - 1) * s for n, s in zip(x.shape, strides, strict=True)), x.dtype)
    in_bytes = tuple(stride * x.itemsize for stride in strides)
    np.ndarray(x.shape, x.dtype, flat.view("u1").data, strides=in_bytes)[...] = x
    placed = asarray(flat, device=device)
    bits = shared_bits(placed)[0]
    if isinstance(bits, np.ndarray):
        return np.ndarray(x.shape, x.dtype, bits.view("u1").data, strides=in_bytes)
    view = import_cupy().ndarray(x.shape, bits.dtype, bits.data, in_bytes)
    return Tensor(view, placed._dtype) if isinstance(placed, Tensor) else view
