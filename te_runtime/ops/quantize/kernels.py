"""The steps of kernels.cu."""

from dataclasses import dataclass
from pathlib import Path

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.ops.groups.reduce import ReduceRows
from te_runtime.ops.groups.table import Span
from te_runtime.ops.quantize.codes import Codes
from te_runtime.ops.quantize.sinks import CastTensor, Measure, Sink, Store
from te_runtime.ops.quantize.sources import Source
from te_runtime.ops.quantize.tilings import TILE, OfGroups, Tiling, of_group
from te_runtime.steps.copy import TILE_THREADS
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Argument, Kernel, Launch, Memory, View, instantiate


@dataclass(frozen=True)
class _Pass(Kernel):
    written = ("sink", "partial_sums")

    source: Source
    sink: Sink
    tiling: Tiling

    def refusal(self, arch: Arch) -> str | None:
        quantized = self.source.uses_fp8 or hasattr(self.sink, "q_dtype")
        return arch.fp8_refusal() if quantized else None

    def _interpret(self, memory: Memory, span: Span, partial_sums: View | None = None) -> None:
        values = of_group(self.source, span).values(memory)[: span.size]
        for tile in range(self.tiling.table.tiles_each or -(-span.size // TILE)):
            if partial_sums:
                rows = values[tile * TILE : (tile + 1) * TILE]
                memory[partial_sums][span.first_tile + tile] = rows.sum(0)
        self.tiling.feed(memory, self.sink, span, values, self.source.dtype)

    def _launch(self, name: str, blocks: int, *more: Argument, pdl: bool = False) -> Launch:
        parts = self.source.cpp, self.sink.cpp(self.source.dtype), self.tiling.cpp
        return Launch(
            Path(__file__).with_suffix(".cu"),
            instantiate(name, *(type_name for type_name, _ in parts)),
            blocks=blocks,
            threads=TILE_THREADS,
            arguments=(*(value for _, value in parts), *more),
            pdl=pdl,
            generated=self.source.generated,
        )


@dataclass(frozen=True)
class MapTiles(_Pass):
    """One pass from a source into a sink. `partial_sums` gets the column sums of each 128 rows."""

    partial_sums: View | None = None

    def __str__(self) -> str:
        plain = "dequantize" if isinstance(self.source, Codes | OfGroups) else "compute"
        verb = {Measure: "amax of", Store: plain}.get(type(self.sink), "quantize")
        sums = ", with column sums" * bool(self.partial_sums)
        return f"{self.tiling}{verb} {self.source} {self.sink}{sums}"

    def interpret(self, memory: Memory) -> None:
        for span in self.tiling.spans(memory):
            self._interpret(memory, span, self.partial_sums)

    def launch(self, arch: Arch) -> Launch:
        backwards = int(not isinstance(self.sink, Measure))
        return self._launch("map_tiles", self.tiling.tiles, backwards, self.partial_sums)


@dataclass(frozen=True)
class RecastTiles(_Pass):
    """Cast again if a delayed scale was badly off. `first` is each copy as that scale left it.

    Unless those are the sink's own memory, the values are cast again either way.
    """

    sink: CastTensor
    first: tuple[View | None, View | None]

    def __str__(self) -> str:
        again = f"quantize {self.source} again {self.sink}"
        return f"{self.tiling}if the delayed scale is badly off, {again}"

    def interpret(self, memory: Memory) -> None:
        pairs = zip(self.first, (self.sink.rowwise, self.sink.colwise), strict=True)
        in_place = all(memory.address(a) == memory.address(b) for a, b in pairs if a and b)
        for span in self.tiling.spans(memory):
            sink = of_group(self.sink, span)
            sink.settle_scale(memory)
            if not (in_place and sink.keeps_given_scale(memory)):
                self._interpret(memory, span)

    def launch(self, arch: Arch) -> Launch:
        tiles = self.tiling.tiles
        return self._launch("recast_tiles", min(tiles, arch.sm_count), *self.first, tiles, pdl=True)


def add_pass(
    builder: Builder, source: Source, sink: Sink, tiling: Tiling, column_sums: View | None = None
) -> None:
    if not (column_sums and column_sums.size):
        builder.add(MapTiles(source, sink, tiling))
        return
    partial = builder.scratch("partial_sums", (max(tiling.row_tiles, 1), tiling.columns), DType.F32)
    builder.add(MapTiles(source, sink, tiling, partial))
    sums = column_sums.reshaped((tiling.table.count, tiling.columns))
    builder.add(ReduceRows(partial, sums, tiling.table))
