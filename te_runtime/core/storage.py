"""How one copy of a tensor lies in memory, with its scales."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from te_runtime.core.encoding import spec_value
from te_runtime.core.grouping import padded_rows
from te_runtime.core.layout import ceil_div
from te_runtime.core.scaling import RECIPES, Recipe

T = TypeVar("T")

# A name for each axis of an array. Axes of one name are sharded alike, and None is never sharded.
Labels: TypeAlias = tuple[str | None, ...]


@spec_value
class Storage(NamedTuple):
    """A copy is one matrix of its flattened axes, or is `grouped`: each group has its own scales.

    Groups are the matrices of a [G, R, C] stack, or divide the rows of an [M, K] matrix.
    Transposed, those are [G, C, R] and [K, padded_rows]. The default serves a plain array too.

    A `stored` shape counts codes. The data's own shape differs from it only if it is `packed`.
    """

    mode: str = "current"  # which stands for every per-tensor mode
    column_axes: int = 1  # how many of one matrix's stored axes make its columns
    along_rows: bool = False  # the recipe's block is transposed
    hadamard: bool = False
    rotation: int = 0  # how many of one matrix's leading stored axes are the tensor's last
    grouped: bool = False
    transposed: bool = False  # of groups
    rows: int | None = None  # M, where groups divide it
    packed: bool = False  # a byte holds two neighbours of the last axis, the first in its low half
    odd: bool = False  # and each row's last byte holds only one
    group_size: int | None = None  # the length of a groupwise block
    indexed: bool = False  # an array names each column's block
    permuted: int = 0  # the number of columns, if an array names each one's position in the data

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(mode: str, **fields: Any) -> "Storage":
        if RECIPES[mode].block != (0, 0):
            return Storage(mode, **fields)
        return Storage(**fields)._replace(column_axes=1, along_rows=False)

    @staticmethod
    def from_format1(rotation: int = 0, blocks: Any = None, grouping: Any = None) -> "Storage":
        if not grouping:
            return Storage(*blocks or ())._replace(rotation=rotation)
        names = "rows", "transposed", "hadamard", "along_rows"
        return Storage.of(grouping[0], grouped=True, **dict(zip(names, grouping[1:], strict=False)))

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.mode]

    @property
    def has_blocks(self) -> bool:
        """Whether its scales are finer than a tensor's or a group's."""
        return self.mode != "current"

    @property
    def is_ragged(self) -> bool:
        return self.rows is not None

    @property
    def is_padded(self) -> bool:
        return self.transposed and self.is_ragged

    @property
    def block(self) -> tuple[int, int]:
        """The stored rows and columns that one stored scale serves; 0 stands for all.

        Unpadded groups start at any row, so there a 2-D block repeats its scale for each row.
        """
        rows, columns = (1, self.group_size) if self.group_size else self.recipe.block
        if self.is_ragged and not self.transposed:
            return min(rows, 1), columns
        return (columns, rows) if self.along_rows else (rows, columns)

    @property
    def scales_by_group(self) -> bool:
        """Whether the scales' first axis is the group. Otherwise they lie as the data does."""
        return self.grouped and (not self.is_ragged or self.block[self.transposed] == 0)

    def order(self, ndim: int) -> tuple[int, ...]:
        """The stored axis that holds each of the tensor's."""
        if self.transposed:
            return (*range(ndim - 2), ndim - 1, ndim - 2)
        return tuple((axis + self.rotation) % ndim for axis in range(ndim))

    def as_stored(self, of_axes: tuple[T, ...]) -> tuple[T, ...]:
        """Something for each of the tensor's axes, in the stored order."""
        order = self.order(len(of_axes))
        return tuple(of_axes[order.index(axis)] for axis in range(len(order)))

    def packing(self, shape: tuple[int, ...]) -> "Storage":
        """For 4-bit codes of such a tensor. A matrix's rows cannot have gaps inside them."""
        odd = bool(self.stored_shape(shape, 1)[-1] % 2)
        fits = self.column_axes == 1 or (self.column_axes > 1 and not odd)
        return self._replace(packed=True, odd=odd) if fits else self

    def unpacked(self, data: tuple[int, ...]) -> tuple[int, ...]:
        """The stored shape, from that of this copy's data."""
        return (*data[:-1], 2 * data[-1] - int(self.odd)) if self.packed else data

    def data_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return (*stored[:-1], ceil_div(stored[-1], 2)) if self.packed else stored

    def shape(self, data: tuple[int, ...]) -> tuple[int, ...]:
        """The tensor's shape, from that of this copy's data."""
        stored = self.unpacked(data)
        if self.transposed and self.rows is not None:
            return self.rows, stored[0]
        return tuple(stored[axis] for axis in self.order(len(stored)))

    def stored_shape(self, shape: tuple[int, ...], groups: int) -> tuple[int, ...]:
        if self.is_padded:
            return shape[1], padded_rows(shape[0], groups)
        return self.as_stored(shape)

    def sides(self, stored: tuple[T, ...]) -> tuple[tuple[T, ...], tuple[T, ...]]:
        """The axes of a matrix's rows, and of its columns."""
        if self.grouped:
            return stored[-2:-1], stored[-1:]
        split = len(stored) - self.column_axes
        return stored[:split], stored[split:]

    def matrix(self, stored: tuple[int, ...]) -> tuple[int, int]:
        rows, columns = map(math.prod, self.sides(stored))
        return rows, columns

    def scale_shape(self, stored: tuple[int, ...], groups: int = 1) -> tuple[int, ...]:
        """A scale for each block, unpadded, along the data's own axes where the blocks allow."""
        if not self.has_blocks:
            return (groups if self.grouped else 1,)
        rows, columns = map(_scale_side, self.sides(stored), self.block)
        return (groups,) * self.scales_by_group + rows + columns

    def labels(self, stored: tuple[int, ...], labels: Labels) -> tuple[Labels, Labels]:
        """The data's sharding labels, less those that would cut a block, and the scales'."""
        stack = labels[:1] if self.grouped and not self.is_ragged else ()
        if not self.has_blocks:
            return labels, stack or (None,)
        labels = (*labels[:-1], None) if self.odd or self.indexed or self.permuted else labels
        rows, columns = map(_label_side, self.sides(stored), self.sides(labels), self.block)
        by_group = (stack or (None,)) * self.scales_by_group
        return stack + rows[0] + columns[0], by_group + rows[1] + columns[1]

    def operand_labels(
        self, name: str, data_shape: tuple[int, ...], labels: Labels
    ) -> tuple[Labels, dict[str, Labels]]:
        """Those of the tensor's labels that can stay, and the labels of the operand's arrays."""
        labels = (None, *labels[1:]) if self.is_ragged else labels
        data, scales = self.labels(self.unpacked(data_shape), self.as_stored(labels))
        arrays = {name: data} | (
            {f"{name}_scale": scales} if self.has_blocks or self.grouped else {}
        )
        arrays |= {f"{name}_tensor_scale": labels[:1]} if self.grouped else {}
        arrays |= {f"{name}_zero_points": scales} if self.group_size else {}
        return tuple(label if label in data else None for label in labels), arrays


PLAIN = Storage()


def _scale_side(extents: tuple[int, ...], block: int) -> tuple[int, ...]:
    if block == 0 or not extents:
        return (1,) * len(extents)
    if extents[-1] % block == 0:
        return (*extents[:-1], extents[-1] // block)
    return (*(1 for _ in extents[:-1]), ceil_div(math.prod(extents), block))


def _label_side(extents: tuple[int, ...], labels: Labels, block: int) -> tuple[Labels, Labels]:
    none: Labels = (None,) * len(extents)
    if block == 0 or not extents:
        return labels, none
    if extents[-1] % block == 0:
        return labels, labels
    if math.prod(extents) % block == 0:  # blocks straddle the axes, so only the first can be cut
        return (labels[0], *none[1:]), (*none[1:], labels[0])
    return none, none
