"""The step that turns group sizes into a table, which every implementation starts with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.grouping import GROUP_PADDING
from te_runtime.core.layout import ceil_div
from te_runtime.ops.grouped.problem import Problem, Provenance, factor_argument
from te_runtime.steps.program import Builder
from te_runtime.steps.spans import groups_in, span_table, table_argument, table_layout
from te_runtime.steps.step import Argument, Kernel, Launch, Memory, View

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


def most_tiles(problem: Problem, tile_rows: int) -> int:
    """A bound on the row tiles, whatever the sizes: each span may end in a partial one."""
    if problem.ragged_depth:
        return problem.groups * ceil_div(problem.rows, tile_rows)
    return min(problem.rows // tile_rows + problem.groups + 2, problem.rows)


def _integers(view: View | None) -> Argument:
    if view is None:
        return (None, 0, 0)
    return (view, view.strides[0] if view.ndim else 0, int(view.dtype is DType.I64))


@dataclass(frozen=True)
class Schedule(Kernel):
    """Fill `table`, a row of (group, start, size, first tile) for each span, and zero `counter`."""

    sizes: View
    offset: int | View
    extent: int  # of the ragged axis
    fixed_rows: int  # each group's rows if it is the depth that is ragged, else 0
    tile_rows: int
    table: View
    counter: View

    def __str__(self) -> str:
        return f"schedule {self.sizes} -> {self.table.buffer}, in tiles of {self.tile_rows} rows"

    def configured(self, config: Mapping[str, int]) -> Self:
        return replace(self, tile_rows=config["tile_rows"])

    def interpret(self, memory: Memory) -> None:
        offset = memory[self.offset].item() if isinstance(self.offset, View) else self.offset
        sizes, groups = memory[self.sizes], groups_in(self.table)
        memory[self.table][...] = span_table(
            sizes, offset, groups, self.extent, self.tile_rows, self.fixed_rows
        )
        memory[self.counter][...] = 0

    def launch(self, arch: Arch) -> Launch:
        on_device = self.offset if isinstance(self.offset, View) else None
        arguments = (
            *(_integers(self.sizes), self.sizes.size),
            *(_integers(on_device), 0 if on_device else self.offset),
            *(self.extent, self.tile_rows, ceil_div(self.fixed_rows, self.tile_rows)),
            *(table_argument(self.table), self.counter),
        )
        return Launch(_SOURCE, "schedule", 1, _THREADS, arguments)


@dataclass(frozen=True)
class MatchGroups(Kernel):
    """Fill `alpha`, and move the spans of `table` to the padded copies if those are read."""

    written = ("table", "alpha")

    provenance: Provenance
    table: View
    alpha: View

    def __str__(self) -> str:
        names = " and ".join(view.buffer for view in self.provenance.tables)
        return f"compare the groups with {names}; one that differs gives NaN"

    def interpret(self, memory: Memory) -> None:
        given, groups = self.provenance.alpha, self.alpha.size
        own, tables = memory[self.table][:groups], self.provenance.tables
        first, last = (memory[view][:groups] for view in (tables[0], tables[-1]))
        same = (own[:, 2] == first[:, 2]) & (first[:, 2] == last[:, 2])
        same &= (own[:, 2] == 0) | ((own[:, 1] == first[:, 1]) & (first == last).all(1))
        alpha = memory[given] if isinstance(given, View) else given
        memory[self.alpha][...] = np.where(same, alpha, np.nan)
        if self.provenance.padded:
            own[:, 1] = first[:, 3] * GROUP_PADDING
            own[:, 2] = first[:, 2]

    def launch(self, arch: Arch) -> Launch:
        p = self.provenance
        arguments = (
            *(table_argument(self.table), p.tables[0], p.tables[-1]),
            *(GROUP_PADDING * p.padded, factor_argument(p.alpha), self.alpha),
        )
        blocks = ceil_div(self.alpha.size, _THREADS)
        return Launch(_SOURCE, "match_groups", blocks, _THREADS, arguments)


def add_schedule(builder: Builder, problem: Problem, offset: int, tile_rows: int) -> Schedule:
    step = Schedule(
        builder["group_sizes"],
        builder.get("group_offset") or offset,
        problem.ragged_extent,
        problem.rows if problem.ragged_depth else 0,
        tile_rows,
        builder.scratch("table", table_layout(problem.groups).shape, DType.I32),
        builder.scratch("counter", (1,), DType.I32),
    )
    builder.add(step)
    if problem.provenance and isinstance(problem.alpha, View):
        builder.add(MatchGroups(problem.provenance, step.table, problem.alpha))
    return step
