"""An out_quantizer inside the kernel, for the scales that a tile can know by itself."""

import math
from dataclasses import dataclass, replace
from typing import Self

from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.expression import LANES, lane_shape, whole_shape
from te_runtime.core.layout import Layout
from te_runtime.ops.gemm.epilogue import EpilogueArguments
from te_runtime.ops.quantize.codes import block_shift
from te_runtime.ops.quantize.planner import QuantizePlanner
from te_runtime.ops.quantize.sinks import CastBlocks, CastTensor
from te_runtime.ops.quantize.tilings import Batched, Found, Tiling
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Argument, Memory, View, instantiate, matrix_argument

BLOCK = 128


def refusal(epilogue: EpilogueArguments) -> str | None:
    quantize, out = epilogue.quantize, epilogue.function.results[0]
    assert quantize
    columns = lane_shape(epilogue.shape, epilogue.function.pairing("acc"))[-1:]
    height, width = quantize.recipe.block
    if not ("scale" in epilogue.views or width == BLOCK):
        return f"the hopper kernel makes delayed and 128-block scales, not {quantize.mode} ones"
    if quantize.colwise and (quantize.groups is not None or width):
        return "the hopper kernel transposes only the codes of one matrix with one scale"
    first, end = epilogue.product_split
    is_stacked = quantize.groups is None and math.prod(epilogue.shape[:first]) > 1
    if height == BLOCK and is_stacked and math.prod(epilogue.shape[first:end]) % BLOCK:
        return "blocks of the result would straddle the matrices of its batch"
    multiple = BLOCK if width and LANES[out.pairing] == 2 else 8
    codes = epilogue.views["out"]
    is_laid_out = epilogue.column_axes and codes.is_row_major and codes.is_packed
    if out.pairing in ("interleaved", "pairs") or not is_laid_out or columns[0] % multiple:
        return f"the hopper kernel quantizes runs of {multiple} neighbouring columns"
    return None


@dataclass(frozen=True)
class FusedCast:
    """The quantizer's own sink takes the first result, whose lanes lie side by side."""

    sink: CastTensor | CastBlocks
    tiling: Tiling

    @staticmethod
    def of(builder: Builder, epilogue: EpilogueArguments) -> "FusedCast":
        """Adds the steps that must come before the kernel."""
        assert epilogue.quantize
        function = epilogue.function
        base = lane_shape(epilogue.shape, function.pairing("acc"))[epilogue.ragged :]
        layout = Layout.of(whole_shape(base, function.results[0].pairing), DType.F32)
        part = epilogue.quantize_part(builder, View.whole("values", layout))
        planner = QuantizePlanner(epilogue.quantize, part)
        return FusedCast(planner.sink_of_another_kernel(), planner.tiling)

    @property
    def has_blocks(self) -> bool:
        return isinstance(self.sink, CastBlocks)

    @property
    def is_tall(self) -> bool:
        """Whether a block is a whole tile, which must then be measured first."""
        return isinstance(self.sink, CastBlocks) and self.sink.recipe.block[0] == BLOCK

    def again(self, may_recast: View | None) -> Self:
        """For a second run, which does nothing unless a delayed scale was badly off."""
        assert isinstance(self.sink, CastTensor)
        return replace(self, sink=self.sink.again(may_recast and self.tiling.each(may_recast)))

    def feed(self, memory: Memory, rows: HostArray) -> None:
        """The rows of all groups, back to back."""
        for span in self.tiling.spans(memory):
            first = span.start if self.tiling.table.view else span.group * span.size
            self.tiling.feed(memory, self.sink, span, rows[first:][: span.size], DType.F32)

    def cpp(self, codes: tuple[View, ...]) -> tuple[str, Argument]:
        """As gemm/casts.cuh has it, given the rowwise copy's lanes."""
        sink, lanes = self.sink, tuple(map(matrix_argument, codes))
        by_group = int(self.tiling.table.count > 1)
        amax = sink.amax.views, by_group
        if isinstance(sink, CastBlocks):
            assert sink.rowwise
            scales = self._lanes(sink.rowwise.scales, codes)
            name = instantiate("BlockCast", sink.q_dtype, len(codes), self.is_tall)
            shift = 0 if self.tiling.table.view else block_shift(sink.recipe.block[0])
            return name, (lanes, amax, scales, shift, sink.rule.argument)
        transposed = self._lanes(sink.colwise and sink.colwise.mT, codes, transpose=True)
        name = instantiate("TensorCast", sink.q_dtype, len(codes), bool(sink.colwise))
        return name, (lanes, amax, transposed, sink.scale_argument, self.tiling.table.count)

    def _lanes(
        self, matrix: View | None, codes: tuple[View, ...], transpose: bool = False
    ) -> Argument:
        """A matrix with the result's rows, by lane, batch and row."""
        if matrix is None:
            return (matrix_argument(None),) * len(codes)
        if isinstance(matrix, Batched) and matrix.found is Found.BY_ROW:
            matrix = replace(matrix, strides=(0, *matrix.strides[1:]))
        elif matrix.ndim == 2:
            batch, (rows, columns) = codes[0].shape[0], matrix.shape
            matrix = matrix.reshaped((batch, rows // batch, columns))
        views = (matrix.lane("halves" if len(codes) == 2 else None, i) for i in range(len(codes)))
        return tuple(matrix_argument(view.mT if transpose else view) for view in views)
