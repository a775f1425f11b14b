"""Group sizes and offsets, from however the caller gives them to arrays beside the data."""

import operator
import sys
from collections.abc import Iterable

import numpy as np

from te_runtime.api import shape
from te_runtime.api.shape import Shape
from te_runtime.arrays.libraries import CPU, Traced, is_jax, signature_of
from te_runtime.arrays.transfer import place_beside, to_host
from te_runtime.core.aliases import Array, ArrayLike
from te_runtime.core.dtypes import HostArray, dtype_name

_SHOWN_SIZES = 16
_MOST_ID = np.iinfo(np.int32).max


def stacked(values: ArrayLike) -> ArrayLike:
    """A list that holds JAX values, as jit makes of a list argument, as one JAX array."""
    if isinstance(values, list | tuple) and any(map(is_jax, values)):
        return sys.modules["jax"].numpy.asarray(values)
    return values


def widened(sizes: ArrayLike) -> ArrayLike:
    """JAX integers of any type as one that the kernel reads. Anything else stays as it is."""
    if not (is_jax(sizes) and sizes.dtype.kind in "iu") or sizes.dtype in (np.int32, np.int64):
        return sizes
    return sizes.clip(max=min(np.iinfo(sizes.dtype).max, np.iinfo(np.int32).max)).astype(np.int32)


def as_array(sizes: ArrayLike) -> ArrayLike:
    return widened(stacked(sizes))


def is_on_host(value: ArrayLike, name: str) -> bool:
    if isinstance(value, Shape | Traced) or is_jax(value):
        return False
    return not hasattr(value, "__dlpack__") or signature_of(value, name)[1] == CPU


def beside(values: HostArray, data: Array, name: str) -> Array:
    if isinstance(data, Shape):
        return Shape(values.shape, values.dtype)
    return place_beside(values, data, name)


def placed(value: ArrayLike, data: Array, name: str) -> Array:
    """Ids or weights beside the data. Those on the host may be lists, or have any real dtype."""
    if not is_on_host(value := as_array(value), name):
        return shape.as_array(value, name)
    host = to_host(value)
    if host.dtype.kind in "iu":
        host = host.clip(max=min(np.iinfo(host.dtype).max, _MOST_ID)).astype(np.int64)
        host = host.clip(min=-1).astype(np.int32)
    return beside(host.astype(np.float32) if host.dtype == np.float64 else host, data, "x")


def host_sizes(group_sizes: ArrayLike) -> HostArray:
    sizes = to_host(group_sizes)
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise TypeError(
            f"group_sizes holds {dtype_name(sizes.dtype)} in shape {sizes.shape}; "
            "it must be a vector of integers"
        )
    return sizes


def shown(values: Iterable[int]) -> str:
    values = list(values)
    return str(values) if len(values) <= _SHOWN_SIZES else f"{values[:_SHOWN_SIZES]}..."


def require_within(sizes: HostArray, extent: int) -> None:
    values = sizes.tolist()
    if min(values, default=0) < 0 or sum(values) > extent:
        raise ValueError(
            f"group_sizes is {shown(values)}, with least {min(values)} and sum {sum(values)}; "
            f"none may be negative, and the sum may not exceed the {extent} that they divide"
        )


def edges_of(sizes: HostArray, offset: int | None, groups: int) -> tuple[int, ...]:
    """Where each of the groups starts, and where the last ends."""
    first = offset or 0
    return tuple(np.cumsum([0, *sizes.tolist()])[first : first + groups + 1].tolist())


def split_offset(value: ArrayLike, arrays: dict[str, Array]) -> int | None:
    """An offset on the host as a number. One on the device goes into `arrays`."""
    if value is None:
        return None
    if not is_on_host(value, "group_offset"):
        arrays["group_offset"] = widened(value)
        return None
    try:
        return operator.index(to_host(value).item())
    except (TypeError, ValueError):
        raise TypeError(f"group_offset is {value!r}; it must be one integer") from None
