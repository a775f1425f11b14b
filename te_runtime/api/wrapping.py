"""Checking data that is already quantized, with its scales, for `ScaledTensor`'s constructor."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from te_runtime.api import dispatch
from te_runtime.api.shape import as_array, describe
from te_runtime.arrays.transfer import to_host
from te_runtime.arrays.views import as_bytes, from_bytes
from te_runtime.core.aliases import Array, ArrayLike
from te_runtime.core.dtypes import SCALES, DType, dtype_name, find_dtype
from te_runtime.core.layout import ceil_div
from te_runtime.core.scaling import ScalingMode
from te_runtime.core.storage import PLAIN, Storage
from te_runtime.ops.quantize.convert import Convert
from te_runtime.ops.quantize.operand import data_dtypes, require_groupwise, require_scales
from te_runtime.plans.spec import require_dtype, require_scalar, require_shape

STACKING = (
    "For grouped_gemm's weights, pass n_groups. For another stack of matrices, make "
    "jax.tree.map(lambda *a: jnp.stack(a), *[ScaledTensor(d[i], s[i], ...) for i in range(n)]) "
    "and map over that"
)


def as_scale(value: ArrayLike, name: str, groups: int | None = None) -> Array:
    """One float32, or one for each group, in an array of any library. Only numbers are checked."""
    if isinstance(value, Real):
        with np.errstate(over="ignore"):
            scale = np.full(groups or 1, value, np.float32)
        if not 0 < scale[0] < np.inf:
            raise ValueError(f"{name} is {value}; it must be a positive, finite float32")
        return scale
    layouts = {name: describe(value, name)}
    if groups is None:
        require_scalar(layouts, name)
    else:
        require_dtype(layouts, name, (DType.F32,))
        require_shape(layouts, name, (groups,), "one value for each group")
    return as_array(value, name)


def group_size_for(mode: ScalingMode, size: Any, **groupwise: Any) -> int | None:
    """`groupwise` has that mode's other options, which no other mode takes."""
    if mode is not ScalingMode.GROUPWISE:
        for name, value in (groupwise | {"group_size": size}).items():
            if value is not None:
                raise ValueError(f"{name} is for 'groupwise', but scaling_mode is {mode.value!r}")
        return None
    size = mode.recipe.block[1] if size is None else size
    if not isinstance(size, Integral) or not 0 < int(size) < 1 << 62:
        raise ValueError(f"group_size is {size!r}; it must be 1 or more, or a whole row's length")
    return int(size)


def as_codes(data: Array, mode: ScalingMode, *, packed: bool) -> Array:
    data, name = as_array(data, "data"), dtype_name(getattr(data, "dtype", None))
    if packed and not mode.recipe.q_dtypes[0].is_4_bit:
        raise ValueError(f"packed is for 4-bit codes, but scaling_mode is {mode.value!r}")
    if "int" in name and not (mode.recipe.is_fp4 or mode is ScalingMode.GROUPWISE):
        raise TypeError(
            f"data has dtype {name}, but {mode.value!r} takes e4m3 or e5m2; integers need "
            "scaling_mode='groupwise'"
        )
    if name in ("int4", "uint4") and not packed:
        data = data.astype(np.int8)
    elif find_dtype(data.dtype) is DType.E2M1 and not packed:
        data = as_bytes(data)
    require_dtype({"data": describe(data, "data")}, "data", data_dtypes(mode.value, packed=packed))
    return data


def storage_of(
    shape: tuple[int, ...], mode: ScalingMode, axis: int, groups: int | None, transposed: bool
) -> Storage:
    ndim, is_1d = len(shape), mode.recipe.block[0] == 1
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis is {axis}, but data has {ndim} axes")
    if groups is not None:
        if ndim != 3 or shape[0] != groups:
            raise ValueError(
                f"n_groups is {groups!r}, but data has shape {shape}, not [n_groups, R, C]"
            )
        if axis % 3 == 0:
            raise ValueError(f"axis is {axis}, but a stack's blocks run along one of its last two")
        along_rows = axis % 3 == 1 and is_1d
        return Storage.of(mode.value, along_rows=along_rows, grouped=True, transposed=transposed)
    if transposed:
        raise ValueError("transposed is for a stack, so it needs n_groups")
    if mode.is_per_tensor:
        return PLAIN
    if axis % ndim == ndim - 1:
        return Storage(mode.value)
    if axis % ndim:
        raise ValueError(f"axis is {axis}; blocks run along the first or the last axis, so move it")
    return Storage(mode.value, ndim - 1, along_rows=is_1d)


def with_packing(
    storage: Storage, shape: tuple[int, ...], packed: bool, columns: int | None
) -> Storage:
    if not packed:
        if columns is not None:
            raise ValueError("columns is for packed=True")
        return storage
    if storage.along_rows or storage.column_axes != 1:
        raise ValueError(
            "packed codes have their blocks along the last axis; wrap them so, and use T"
        )
    if columns is not None and ceil_div(columns, 2) != shape[-1]:
        raise ValueError(f"columns is {columns}, but data has {shape[-1]} bytes in each row")
    return storage._replace(packed=True, odd=bool(columns and columns % 2))


def scales_of(data: Array, storage: Storage, scales: Any, of_tensor: Any) -> tuple[Array, Array]:
    """Of the blocks, and NVFP4's second factor or None."""
    groups = data.shape[0] if storage.grouped else None
    if storage.recipe.two_level:
        of_tensor = as_scale(1.0 if of_tensor is None else of_tensor, "tensor_scale_inv", groups)
    elif of_tensor is not None:
        mode = storage.mode if storage.has_blocks else "per-tensor"
        raise ValueError(f"tensor_scale_inv is for NVFP4, but scaling_mode is {mode!r}")
    if not storage.has_blocks:
        scales = scales if isinstance(scales, Real) else _typed(scales, storage)
        return as_scale(scales, "scale_inv", groups), None
    shaped = _stack_scales if storage.grouped else _block_scales
    scales = shaped(_typed(scales, storage), storage.unpacked(tuple(data.shape)), storage)
    layouts = {"data": describe(data, "data"), "scale_inv": describe(scales, "scale_inv")}
    require_scales(layouts, "data", "scale_inv", storage, groups or 1)
    return scales, of_tensor


def as_permutation(positions: Array, group_index: Array) -> Array:
    values = to_host(positions)
    if group_index is not None:
        raise ValueError("positions makes the blocks runs of data, so it takes no group_index")
    if values.ndim != 1 or (np.sort(values) != np.arange(len(values))).any():
        raise ValueError("positions must name each of data's columns once")
    return values.astype(np.int32)


def groupwise_parts(
    data: Array, storage: Storage, scales: Array, zero_points: Array, index: Array, positions: Array
) -> tuple[Array, ...]:
    given = {"data": data, "scale_inv": scales, "zero_points": zero_points}
    given |= {"group_index": index, "positions": positions}
    arrays = {name: as_array(x, name) for name, x in given.items() if x is not None}
    if zero_points is not None:
        arrays["zero_points"] = _as_column(arrays["zero_points"], tuple(scales.shape))
    require_groupwise({n: describe(x, n) for n, x in arrays.items()}, tuple(given), storage)
    if (storage.indexed or storage.permuted) and (data.ndim != 2 or storage.along_rows):
        name = "group_index" if storage.indexed else "positions"
        raise ValueError(f"{name} is for one matrix, with its blocks along the last axis")
    if isinstance(index, np.ndarray) and ((index < 0) | (index >= scales.shape[-1])).any():
        raise ValueError(f"group_index must name one of the {scales.shape[-1]} blocks of a row")
    return arrays.get("zero_points"), arrays.get("group_index"), positions


def _as_column(values: Array, shape: tuple[int, ...]) -> Array:
    """One value for each row may come as a vector."""
    return values.reshape(shape) if (*values.shape, 1) == shape else values


def _typed(scales: Array, storage: Storage) -> Array:
    """One-byte scales may come as their bytes, and float32 ones in a narrower type."""
    scales, wanted = as_array(scales, "scale_inv"), storage.recipe.scale_dtype
    given = find_dtype(scales.dtype)
    if given is DType.U8 and wanted.size == 1:
        return from_bytes(scales, wanted)
    if wanted is DType.F32 and given is not wanted and given in SCALES:
        return dispatch.apply(Convert(wanted), {"x": scales})["out"]
    return scales


def _stack_scales(scales: Array, stored: tuple[int, ...], storage: Storage) -> Array:
    shape = storage.scale_shape(stored, stored[0])
    if 0 in storage.block and tuple(scales.shape) == (shape[0], shape[1] * shape[2]):
        scales = scales.reshape(shape)
    layouts = {"scale_inv": describe(scales, "scale_inv")}
    require_shape(layouts, "scale_inv", shape, f"the {storage.mode} scales of each matrix")
    return scales


def _block_scales(scales: Array, stored: tuple[int, ...], storage: Storage) -> Array:
    shape, given = storage.scale_shape(stored), tuple(scales.shape)
    is_vector = len(given) == 1 and 1 in storage.matrix(shape) and given[0] == math.prod(shape)
    if given != shape and (given == storage.matrix(shape) or is_vector):
        return scales.reshape(shape)
    if given != shape and len(stored) > 2 and storage.column_axes == 1:
        raise ValueError(
            f"scale_inv has shape {given}, but data's leading axes merge into rows: it is one "
            f"{storage.matrix(stored)} matrix, with unpadded scales of shape "
            f"{storage.matrix(shape)}. {STACKING}"
        )
    twice = storage.scale_shape((*stored[:-1], 2 * stored[-1]))
    if given == twice != shape and storage.recipe.q_dtypes[0].is_4_bit and not storage.packed:
        raise ValueError(
            f"scale_inv has shape {given}, which suits twice the columns of data, {stored}; "
            "if each byte holds two codes, pass packed=True"
        )
    return scales
