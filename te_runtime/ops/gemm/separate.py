"""The step of separate.cu: an epilogue that follows its product as a generated kernel."""

from dataclasses import dataclass
from pathlib import Path

from te_runtime.core.arch import Arch
from te_runtime.core.layout import ceil_div
from te_runtime.ops.gemm.bound import BoundEpilogue, bind
from te_runtime.ops.gemm.epilogue import EpilogueArguments
from te_runtime.ops.gemm.generate import generate
from te_runtime.ops.gemm.reductions import Reductions
from te_runtime.ops.groups.table import GroupTable
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Kernel, Launch, Memory, View

_TILE_ROWS, _FEWEST_TILE_ROWS = 64, 8
_TILE_COLUMNS = 128
_THREADS = 128
_MOST_EXTENT = (1 << 31) - 2 * _TILE_COLUMNS


@dataclass(frozen=True)
class SeparateEpilogue(Kernel):
    written = ("epilogue",)

    epilogue: BoundEpilogue
    table: GroupTable
    tile_rows: int

    def __str__(self) -> str:
        return f"epilogue {self.epilogue}"

    def refusal(self, arch: Arch) -> str | None:
        if max(self.epilogue.shape) > _MOST_EXTENT:
            return "an epilogue takes sizes below 2^31; split the product"
        return arch.fp8_refusal() if any(view.dtype.is_fp8 for view in self.views) else None

    def interpret(self, memory: Memory) -> None:
        self.epilogue.interpret(memory, self.table, lambda _: None)

    def launch(self, arch: Arch) -> Launch:
        text, value = generate(self.epilogue)
        columns = self.epilogue.shape[2]
        return Launch(
            Path(__file__).with_suffix(".cu"),
            f"separate_epilogue<Generated, {self.tile_rows}>",
            blocks=self.table.most_tiles(self.tile_rows) * ceil_div(columns, _TILE_COLUMNS),
            threads=_THREADS,
            arguments=(value, self.table.argument, columns),
            pdl=True,
            generated=text,
        )


def tile_rows(parts: int) -> int:
    """A product is split only if it is small, and then short tiles are needed to fill the card."""
    return _FEWEST_TILE_ROWS if parts > 1 else _TILE_ROWS


def add_separate_epilogue(
    builder: Builder,
    epilogue: EpilogueArguments,
    *parts: View,
    table: GroupTable | None = None,
) -> None:
    """The product is the sum of `parts`, which have alpha in them. Ragged rows need a `table`."""
    bound, rows = bind(builder, epilogue.with_alpha(1.0), parts, fused=False), tile_rows(len(parts))
    table = table or GroupTable.uniform(
        epilogue.shape[0] if epilogue.ragged else bound.shape[0], bound.shape[1], rows
    )
    reductions = Reductions(builder, table, rows, _THREADS // 32, epilogue.ragged)
    kernel = SeparateEpilogue(reductions.attached(bound), table, rows)
    for step in (*[kernel] * all(bound.shape), *reductions.steps):
        builder.add(step)
