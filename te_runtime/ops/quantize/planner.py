"""The steps of a Quantize: perhaps a pass that measures, then one that casts."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from te_runtime.core.dtypes import DType
from te_runtime.core.expression import Expression, Load
from te_runtime.ops.groups.schedule import Schedule
from te_runtime.ops.groups.table import table_layout
from te_runtime.ops.quantize.clear import ClearSpare, add_zeros
from te_runtime.ops.quantize.kernels import RecastTiles, add_pass
from te_runtime.ops.quantize.norm import normalized
from te_runtime.ops.quantize.norm_kernels import NormalizeRows
from te_runtime.ops.quantize.norm_tiles import add_one_pass, takes_one_pass
from te_runtime.ops.quantize.rules import ScaleRule
from te_runtime.ops.quantize.sinks import (
    Amax,
    BlockCopy,
    CastBlocks,
    CastTensor,
    Measure,
    Sink,
    Store,
)
from te_runtime.ops.quantize.sources import Gathered, Mapped, Normalized, Plain, Source
from te_runtime.ops.quantize.tilings import TILE, Tiling, group_tiling, map_views
from te_runtime.steps.copy import Fill
from te_runtime.steps.program import Builder
from te_runtime.steps.step import View

if TYPE_CHECKING:
    from te_runtime.ops.quantize.op import Quantize


class QuantizePlanner:
    def __init__(self, op: "Quantize", builder: Builder) -> None:
        self.op, self.builder, self.arrays = op, builder, builder.views
        self.shape, self.storages = op.shape(self.arrays), op.storages(self.arrays)
        self.sides = ("rowwise", "colwise")  # which copies the sink's two are
        self.measured: dict[str, View] = {}
        if op.groups is None:
            sides = self.shape[: op.flatten_axis], self.shape[op.flatten_axis :]
            self.shape = tuple(map(math.prod, sides))
            self.tiling = Tiling.of(*self.shape)
        else:
            tiling = group_tiling(self.shape, op.count(self.arrays), self._add_table())
            self.tiling = replace(tiling, line_scales=op.recipe.block == (1, 0))

    def plan(self) -> None:
        op, builder = self.op, self.builder
        self._clear_spare()
        if not self.tiling.table.count:
            return
        source = self._source()
        self.measure(source)
        if op.norm:
            assert isinstance(source, Normalized) and not self.measured
            if takes_one_pass(source, builder.arch):
                add_one_pass(builder, source, op.epsilon, self.sink())
                return
            if source.x.size:
                builder.add(NormalizeRows(source, op.epsilon, None, None, Amax()))
        if op.measure_only and not op.recast:
            return
        sink = self.sink()
        if not (op.recast and op.measured):
            add_pass(builder, source, sink, self.tiling, builder.get("sums"))
        if op.recast and not op.measure_only:
            assert isinstance(sink, CastTensor)
            a, b = (self._codes(side, "first_") for side in self.sides)
            earlier = a or sink.rowwise, b or sink.colwise
            again = sink.again(self._each("may_recast"))
            builder.add(RecastTiles(source, again, self.tiling, earlier))

    def sink_of_another_kernel(self) -> CastTensor | CastBlocks:
        """For a mode that need not measure first. That kernel then takes the place of `plan`."""
        self._clear_spare()
        self._find_room()
        sink = self.sink()
        assert isinstance(sink, CastTensor | CastBlocks)
        return sink

    def _add_table(self) -> View | None:
        builder, sizes = self.builder, self.arrays.get("group_sizes")
        if sizes is None:
            return None
        layout = table_layout(self.op.count(self.arrays))
        table = builder.get("table") or builder.scratch("table", layout.shape, layout.dtype)
        offset = builder.get("group_offset") or self.op.group_offset or 0
        builder.add(Schedule(sizes, offset, self.shape[0], TILE, table))
        return table

    def _clear_spare(self) -> None:
        def present(*names: str) -> tuple[View, ...]:
            return tuple(view for view in map(self.builder.get, names) if view and view.size)

        divided = present("out", "rowwise", "rowwise_scales")
        padded = present("colwise", *["colwise_scales"] * (self.op.recipe.block != (1, 0)))
        if self.tiling.table.view and (divided or padded):
            self.builder.add(ClearSpare(self.tiling, divided, padded))

    def _source(self) -> Source:
        op, builder = self.op, self.builder
        if op.function:
            return map_views(self._mapped(op.function), self.tiling.matrix)
        if "gamma" in self.arrays:
            return normalized(builder, op.zero_centered_gamma)
        if index := builder.get("x_rows"):
            columns = index.reshaped((index.size, 1)), builder.get("row_factors")
            index, factors = (view and self.tiling.matrix(view) for view in columns)
            assert index
            return Gathered(builder["x"], index, factors)
        x = builder.regrouped(builder["x"], self.shape)
        plain = not (op.column_sums or op.hadamard or "seed" in self.arrays) and op.groups is None
        if op.q_dtype and plain and not x.has_dense_rows and x.mT.has_dense_rows:
            x, self.sides = x.mT, ("colwise", "rowwise")  # it is read along its own rows
            self.tiling = Tiling.of(*x.shape)
        return Plain(self.tiling.matrix(x))

    def _mapped(self, function: Expression) -> Source:
        builder, (out,), (rows, columns) = self.builder, function.results, self.shape
        arrays = {"acc": builder.get("grad") or builder["x"], "aux": builder["x"]}
        each = rows, columns // len(out.lanes)

        def matrix(load: Load) -> View:
            return builder.regrouped(arrays[load.name].lane(load.pairing, load.lane), each)

        first, *others = map(matrix, function.loads)
        source = Mapped(first, tuple(others), function, builder.get("row_factors"))
        if len(out.lanes) == 1 or (each[1] % 8 == 0 and out.pairing != "interleaved"):
            return source
        both = builder.scratch("values", self.shape, source.dtype)  # the lanes meet inside a pack
        for lane, node in enumerate(out.lanes):
            alone = function._replace(results=(out._replace(lanes=(node,)),))
            target = both.lane("interleaved" if out.pairing == "interleaved" else "halves", lane)
            add_pass(builder, replace(source, function=alone), Store(target), Tiling.of(*each))
        return Plain(both)

    def _find_room(self) -> None:
        """For what the mode must know."""
        op, builder = self.op, self.builder
        for name, layout in op.measurements(self.arrays).items():
            view = builder.get(name) or builder.scratch(name, layout.shape, layout.dtype)
            self.arrays[name] = view
            storage = self.storages.get(name.removesuffix("_line_amax"))
            self.measured[name] = (
                self.tiling.scales(view, storage) if storage else self.tiling.each(view)
            )

    def measure(self, source: Source) -> None:
        """Measure what the mode must know, unless the cast itself will."""
        op, builder = self.op, self.builder
        self._find_room()
        if self.measured and not (op.measured or op.recast):
            add_zeros(builder, *map(self.arrays.get, dict.fromkeys(("amax", *self.measured))))
            amax = Amax(self._each("amax"), self.measured.get("finite_amax"))
            rows, columns = (self.measured.get(f"{side}_line_amax") for side in self.sides)
            sink = Measure(amax, rows, columns, self.measured.get("colwise_amax"))
            add_pass(builder, source, sink, self.tiling)

    def sink(self) -> Sink:
        op, builder = self.op, self.builder
        if op.q_dtype is None:
            out = builder.get("out")
            return Store(out and self.tiling.matrix(out.reshaped(self.shape)))
        rule, amax = ScaleRule(op.q_dtype.max, op.margin, op.power_of_two), Amax()
        if op.recast or not self.measured:
            amax = Amax(self._each("amax"), self._each("finite_amax"))
            add_zeros(builder, *() if op.measured else amax.views)
        if op.recipe.block != (0, 0):
            return CastBlocks(
                op.q_dtype,
                op.recipe,
                rowwise=self._block_copy(self.sides[0]),
                colwise=self._block_copy(self.sides[1]),
                rule=rule,
                hadamard=op.hadamard,
                seed=builder.get("seed"),
                amax=amax,
                seed_by_group=op.seed_by_group,
            )
        rowwise, colwise = (self._codes(side, "first_" * op.measure_only) for side in self.sides)
        groups = (self.tiling.table.count,)
        scale_inv = builder.get("scale_inv") or builder.scratch("scale_inv", groups, DType.F32)
        return CastTensor(
            op.q_dtype,
            rowwise=rowwise,
            colwise=colwise,
            scale=self._each("scale"),
            measured=None if op.recast else self.measured.get(op.measurement),
            rule=rule,
            amax=amax,
            scale_inv=self.tiling.each(scale_inv),
        )

    def _each(self, name: str) -> View | None:
        view = self.arrays.get(name)
        return view and self.tiling.each(self.builder.contiguous(view))

    def _codes(self, side: str, prefix: str = "") -> View | None:
        codes = self.builder.get(prefix + side)
        if codes and self.op.groups is None:
            shape = self.shape if side == "rowwise" else self.shape[::-1]
            return self.builder.regrouped_result(codes, self.storages[side].data_shape(shape))
        return codes and self.tiling.codes(codes, self.storages[side])

    def _block_copy(self, side: str) -> BlockCopy | None:
        codes = self._codes(side)
        if codes is None:
            return None
        scales, storage = self.builder[f"{side}_scales"], self.storages[side]
        by_lines = self.op.recipe.block == (1, 0)
        if scales.size and by_lines and (storage.is_padded or not self.builder[side].size):
            self.builder.add(Fill(scales, why="empty rows still have a scale"))
        names = (f"{side}_line_amax", f"{side}_amax", self.op.measurement)
        measured = next((self.measured[name] for name in names if name in self.measured), None)
        of_tensor = self._each(f"{side}_tensor_scale")
        scales = self.tiling.scales(scales, storage)
        return BlockCopy(codes, scales, measured, of_tensor, storage.packed)
