"""Integer weights: codes that are packed into 32-bit words, and their groups."""

import numpy as np

from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.checkpoints.shard import Stored
from te_runtime.core.dtypes import HostArray, pack_nibbles, unpack_nibbles
from te_runtime.core.layout import ceil_div


def words(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def as_bytes(packed: HostArray, codes: int, bits: int) -> HostArray:
    """Rows of words as rows of bytes, less their padding. The first code is in the lowest bits."""
    padded = np.ascontiguousarray(packed).view(np.uint8)
    return np.ascontiguousarray(padded[:, : ceil_div(codes * bits, 8)])


def unpacked(packed: HostArray, codes: int, bits: int) -> HostArray:
    """Rows of words as rows with one code in each byte."""
    data = as_bytes(packed, codes, bits)
    return data if bits == 8 else unpack_nibbles(data)[:, :codes]


def group_index(stored: Stored, group_size: int) -> HostArray | None:
    """Each column's group, or None if the groups are consecutive runs after all."""
    index = stored.read()
    in_order = np.arange(len(index)) // group_size
    if index.min() < 0 or index.max() > in_order[-1]:
        raise ValueError(
            f"{stored.name} runs from {index.min()} to {index.max()}, but the groups are numbered "
            f"0 to {in_order[-1]}"
        )
    return None if (index == in_order).all() else index.astype(np.int32)


def groupwise(
    data: HostArray,
    scales: HostArray,
    zero_points: HostArray | None,
    *,
    columns: int,
    packed: bool,
    group_size: int,
    index: HostArray | None = None,
) -> ScaledTensor:
    """Scales and zero points are `[out, groups]`, with any strides."""
    positions = None
    if index is not None and (np.sort(index) == np.arange(columns) // group_size).all():
        order = np.argsort(index, kind="stable")  # which makes the groups runs, as the kernel needs
        data, index, positions = _columns(data, order, packed), None, np.argsort(order)
    return ScaledTensor(
        data,
        np.ascontiguousarray(scales),
        "groupwise",
        packed=packed,
        columns=columns if packed else None,
        zero_points=None if zero_points is None else np.ascontiguousarray(zero_points),
        group_size=group_size,
        group_index=index,
        positions=positions,
    )


def _columns(data: HostArray, order: HostArray, packed: bool) -> HostArray:
    if not packed:
        return data.take(order, 1)
    parts = np.array_split(data, 16)  # so that little is unpacked at once
    return np.concatenate([pack_nibbles(unpack_nibbles(rows).take(order, 1)) for rows in parts])
