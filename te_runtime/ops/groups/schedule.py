"""The steps of schedule.cu, which turn group sizes into a table on the device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.grouping import GROUP_PADDING
from te_runtime.core.layout import ceil_div
from te_runtime.ops.groups.table import GroupTable, groups_in, span_table
from te_runtime.steps.step import Argument, Kernel, Launch, Memory, View

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


def factor_argument(factor: float | View) -> Argument:
    """The `Factor` struct. A view's first axis runs over the groups."""
    if isinstance(factor, View):
        return (factor, factor.strides[0], factor.shape[0], 0.0)
    return (None, 0, 1, factor)


def integers_argument(view: View | None) -> Argument:
    if view is None:
        return (None, 0, 0)
    return (view, view.strides[0] if view.ndim else 0, int(view.dtype is DType.I64))


@dataclass(frozen=True)
class Schedule(Kernel):
    """Fill `target` with the spans of the groups, and zero any `counter`."""

    written = ("target", "counter")

    sizes: View
    offset: int | View
    extent: int  # of the ragged axis
    tile_rows: int
    target: View
    fixed_rows: int = 0  # each group's rows if it is K that is ragged
    counter: View | None = None  # of a persistent kernel, whose variant then sets `tile_rows`

    def __str__(self) -> str:
        return f"schedule {self.sizes} -> {self.target.buffer}, in tiles of {self.tile_rows} rows"

    @property
    def table(self) -> GroupTable:
        tiles_each = ceil_div(self.fixed_rows, self.tile_rows)
        return GroupTable(groups_in(self.target), self.extent, self.target, tiles_each)

    def configured(self, config: Mapping[str, int]) -> Self:
        return replace(self, tile_rows=config["tile_rows"]) if self.counter else self

    def interpret(self, memory: Memory) -> None:
        offset = memory[self.offset].item() if isinstance(self.offset, View) else self.offset
        sizes, groups = memory[self.sizes], groups_in(self.target)
        memory[self.target][...] = span_table(
            sizes, offset, groups, self.extent, self.tile_rows, self.fixed_rows
        )

    def launch(self, arch: Arch) -> Launch:
        on_device = self.offset if isinstance(self.offset, View) else None
        sizes = integers_argument(self.sizes), self.sizes.size
        offset = integers_argument(on_device), 0 if on_device else self.offset
        arguments = (*sizes, *offset, self.tile_rows, self.table.argument, self.counter)
        return Launch(_SOURCE, "schedule", 1, _THREADS, arguments, pdl=True)


@dataclass(frozen=True)
class MatchGroups(Kernel):
    """Copy `alpha` to `checked`, as NaN for a group that an operand's own table has elsewhere.

    If the operands are `padded`, the spans of `table` move to where the groups lie in them.
    """

    written = ("table", "checked")

    table: GroupTable
    operand_tables: tuple[View, ...]
    padded: bool
    alpha: float | View
    checked: View

    def __str__(self) -> str:
        names = " and ".join(view.buffer for view in self.operand_tables)
        return f"compare the groups with {names}; one that differs gives NaN"

    def interpret(self, memory: Memory) -> None:
        assert self.table.view
        tables = self.table.view, self.operand_tables[0], self.operand_tables[-1]
        own, first, last = (memory[view][: self.table.count] for view in tables)
        same = (own[:, 2] == first[:, 2]) & (first[:, 2] == last[:, 2])
        same &= (own[:, 2] == 0) | ((own[:, 1] == first[:, 1]) & (first == last).all(1))
        alpha = memory[self.alpha].ravel() if isinstance(self.alpha, View) else self.alpha
        memory[self.checked][:, 0, 0] = np.where(same, alpha, np.nan)
        if self.padded:
            own[:, 1] = first[:, 3] * GROUP_PADDING
            own[:, 2] = first[:, 2]

    def launch(self, arch: Arch) -> Launch:
        tables = self.table.argument, self.operand_tables[0], self.operand_tables[-1]
        arguments = (
            *tables,
            GROUP_PADDING * self.padded,
            factor_argument(self.alpha),
            self.checked,
        )
        blocks = ceil_div(self.table.count, _THREADS)
        return Launch(_SOURCE, "match_groups", blocks, _THREADS, arguments)
