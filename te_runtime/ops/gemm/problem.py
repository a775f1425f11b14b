"""A product in the one form that every backend takes."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.storage import PLAIN, Storage
from te_runtime.ops.gemm.epilogue import EpilogueArguments
from te_runtime.ops.groups.gather import gathered
from te_runtime.ops.groups.schedule import MatchGroups, Schedule
from te_runtime.ops.groups.table import GroupTable, table_layout
from te_runtime.ops.quantize.operand import Operand
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Memory, View


class Matrices(NamedTuple):
    """An operand as a kernel reads it: [batch, rows, K], with a batch of 1 if groups share it."""

    data: View
    scales: View | None = None  # for each matrix and block, with stride 0 where it has just one
    block: tuple[int, int] = (0, 0)  # 0 stands for all
    row_index: View | None = None  # gathers the data, though not the scales, along `gathered_axis`
    gathered_axis: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axis = self.data.shape, self.gathered_axis
        return (*shape[:axis], self.row_index.size, *shape[axis + 1 :]) if self.row_index else shape

    def values(self, memory: Memory, group: int, rows: slice, k: slice) -> HostArray:
        at: list[Any] = [min(group, self.data.shape[0] - 1), rows, k]
        if self.row_index:
            at[self.gathered_axis] = memory[self.row_index][at[self.gathered_axis]]
        values: HostArray = memory[self.data][at[0]][at[1], at[2]].astype(np.float32)
        return values * self.spread(memory, group, rows, k) if self.scales else values

    def spread(self, memory: Memory, group: int, rows: slice, k: slice) -> HostArray:
        """The scale of each of those elements."""
        if not self.scales:
            return np.ones((1, 1), np.float32)
        scales = memory[self.scales][min(group, self.scales.shape[0] - 1)].astype(np.float32)
        sides = zip(self.shape[1:], (rows, k), self.block, strict=True)
        down, across = (np.arange(n)[part] // (side or n or 1) for n, part, side in sides)
        return np.asarray(scales[np.ix_(down, across)])


@dataclass(frozen=True)
class OrderedOperand:
    """An operand, with its axes in the order batch, free, contracted."""

    operand: Operand
    axes: tuple[int, ...]  # of the tensor, not of its stored copy
    batch_axes: int
    k_axes: int
    row_index: View | None = None  # which of the tensor's rows are the operand's

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def storage(self) -> Storage:
        return self.operand.storage

    @property
    def tensor_scale(self) -> View | None:
        """The scale that one matrix has as a whole."""
        return self.operand.tensor_scale if self.storage.has_blocks else self.operand.scales

    @property
    def _stored_axes(self) -> list[int]:
        order = self.storage.order(len(self.axes))
        return [order[axis] for axis in self.axes]

    @property
    def has_k_last(self) -> bool:
        """Whether the last stored axis is the last contracted one."""
        return self._stored_axes[-1:] == [len(self.axes) - 1]

    @property
    def is_one_matrix_each(self) -> bool:
        """Whether its rows and its K are the two sides that its blocks were laid over."""
        axes, batch, storage = self._stored_axes, self.batch_axes, self.storage
        if storage.is_ragged or (storage.grouped and (batch, axes[0]) != (1, 0)):
            return False
        is_matrix = len(axes) - batch == 2 and storage.column_axes == 1 == self.k_axes
        return is_matrix or (axes == sorted(axes) and storage.column_axes == self.k_axes)

    @property
    def view(self) -> View:
        return self.operand.data.permute(self._stored_axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """As stored [batch, rows, K]."""
        stored, k = self.operand.stored_shape, len(self.axes) - self.k_axes
        shape = [stored[axis] for axis in self._stored_axes]
        sides = shape[: self.batch_axes], shape[self.batch_axes : k], shape[k:]
        return tuple(map(math.prod, sides))

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and the length of K that share a scale. None if blocks straddle a batch."""
        storage, axes = self.storage, self._stored_axes
        if storage.grouped or not (storage.has_blocks and self.batch_axes):
            rows, columns = storage.block
            return (rows, columns) if self.has_k_last else (columns, rows)
        sides: list[int] = []
        for extents, side in zip(
            storage.sides(self.operand.stored_shape), storage.block, strict=True
        ):
            if len(axes) != 3 or (len(extents) > 1 and side and extents[-1] % side):
                return None
            sides += [*[min(side, 1)] * (len(extents) - 1), side][: len(extents)]
        batch, rows, k = (sides[axis] for axis in axes)
        return (rows, k) if batch <= 1 else None

    def scales(self, builder: Builder) -> View | None:
        """As `Matrices` has them."""
        return self.operand.scales and self.like_scales(builder, self.operand.scales)

    def like_scales(self, builder: Builder, scales: View) -> View:
        storage, operand = self.storage, replace(self.operand, scales=scales)
        if storage.has_blocks and self.batch_axes and not storage.grouped:
            scales = scales.permute(self._stored_axes)
        else:
            scales = scales if storage.grouped else operand.scale_matrix(builder)
            shape = scales.shape if storage.scales_by_group else (1, *scales.shape)
            scales = scales.reshaped((*shape, 1, 1)[:3])
            scales = scales if self.has_k_last else scales.mT
        strides = (s * (n > 1) for n, s in zip(scales.shape, scales.strides, strict=True))
        return replace(scales, strides=tuple(strides))

    def matrices(self, builder: Builder) -> Matrices:
        data = builder.regrouped(self.view, self.shape)
        gathered = self.row_index, 1 + (self.axes[:1] != (0,))
        return Matrices(data, self.scales(builder), self.block or (0, 0), *gathered)

    def gathered(self, builder: Builder, *, in_kernel: bool, for_hopper: bool) -> Self:
        """Its scales as `row_index` orders them and, unless the kernel will, its data."""
        operand, index = self.operand, self.row_index
        assert index
        if operand.scales and operand.storage.has_blocks:
            scales = gathered(builder, operand.scales, index, column_major=for_hopper)
            operand = replace(operand, scales=scales)
        if in_kernel:
            return replace(self, operand=operand)
        operand = replace(operand, data=gathered(builder, operand.data, index))
        return replace(self, operand=operand, row_index=None)

    def widened(self, builder: Builder, dtype: DType, *, exactly: bool) -> Self:
        """Its values as `dtype`. `exactly` leaves the scale of the whole tensor to be applied, and
        a Hadamard transform to cancel in the product."""
        operand, storage, kept = self.operand, self.storage, exactly and self.tensor_scale
        if operand.dtype is dtype:
            return self
        if exactly:
            scales = operand.scales if storage.has_blocks else None
            storage = storage._replace(hadamard=False)
            operand = replace(operand, storage=storage, scales=scales, tensor_scale=None)
        storage = Storage(rotation=storage.rotation) if exactly else PLAIN
        wide = builder.scratch(operand.data.buffer, storage.as_stored(operand.shape), dtype)
        operand.dequantize(builder, wide.rotate(storage.rotation))
        return replace(self, operand=Operand(storage, wide, kept or None))


class Ragged(NamedTuple):
    """Groups that divide a problem's rows, or its K."""

    sizes: View
    offset: int | View
    in_k: bool
    tables: tuple[View, ...]  # of the operands that were quantized by groups, which must match
    transposed: bool = False  # the caller's groups divide the columns


@dataclass(frozen=True)
class Problem:
    """The epilogue of lhs[b] @ rhs[b].T, for each b of a batch or each group.

    FP8 operands whose K is ragged are padded, as core/grouping.py describes.
    """

    lhs: OrderedOperand
    rhs: OrderedOperand
    epilogue: EpilogueArguments
    shape: tuple[int, int, int, int]  # batch or groups, M, N and K
    ragged: Ragged | None
    backend: str | None  # the caller's choice
    attempt: int  # how many plans cuBLASLt has declined
    fast_accum: bool
    tf32: bool
    batch_invariant: bool
    partials: View | None = None  # room for the sums of K's parts, of which the result is the first

    @property
    def operands(self) -> tuple[OrderedOperand, OrderedOperand]:
        return self.lhs, self.rhs

    @property
    def has_blocks(self) -> bool:
        return self.lhs.storage.has_blocks or self.rhs.storage.has_blocks

    @property
    def ragged_k(self) -> bool:
        return bool(self.ragged and self.ragged.in_k)

    def add_table(
        self, builder: Builder, tile_rows: int, counter: View | None = None
    ) -> GroupTable:
        """The table of its row tiles. A dense problem's needs no step."""
        groups, m, _, k = self.shape
        if self.ragged is None:
            return GroupTable.uniform(groups, m, tile_rows)
        sizes, offset, in_k, *_ = self.ragged
        view = builder.scratch("table", table_layout(groups).shape, DType.I32)
        step = Schedule(sizes, offset, k if in_k else m, tile_rows, view, m * in_k, counter)
        builder.add(step)
        return step.table

    def checked_epilogue(self, builder: Builder, table: GroupTable) -> EpilogueArguments:
        """Its alpha is NaN for a group that an operand was not quantized for."""
        if not (self.ragged and self.ragged.tables):
            return self.epilogue
        checked = builder.scratch("checked_alpha", (table.count, 1, 1), DType.F32)
        alpha, padded = self.epilogue.numbers["alpha"], self.lhs.storage.is_padded
        alpha = alpha.broadcast(checked.shape) if isinstance(alpha, View) else alpha
        builder.add(MatchGroups(table, self.ragged.tables, padded, alpha, checked))
        return self.epilogue.with_alpha(checked)
