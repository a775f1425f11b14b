"""The step of gather.cu."""

import math
from dataclasses import dataclass
from pathlib import Path

from te_runtime.core.arch import Arch
from te_runtime.core.layout import ceil_div, round_up
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Argument, Kernel, Launch, Memory, View, instantiate

_THREADS = 256
_IN_FLIGHT = 4


@dataclass(frozen=True)
class GatherRows(Kernel):
    """target = source[index] or, if it `scatters`, target[index] = source."""

    source: View
    index: View
    target: View
    scatters: bool = False

    def __str__(self) -> str:
        if self.scatters:
            return f"scatter {self.source} -> {self.target}[{self.index.buffer}]"
        return f"gather {self.source}[{self.index.buffer}] -> {self.target}"

    def interpret(self, memory: Memory) -> None:
        source, index, target = (memory[view] for view in (self.source, self.index, self.target))
        target[index if self.scatters else ...] = source if self.scatters else source[index]

    def launch(self, arch: Arch) -> Launch:
        views, (rows, columns) = (self.source, self.target), self.target.shape
        unit = size = self.target.dtype.size
        if all(view.has_dense_rows for view in views):
            unit = math.gcd(columns * size, *(view.row_alignment for view in views))
        per_unit = unit // size

        def matrix(view: View) -> Argument:
            return (view, 0, view.strides[0] // per_unit, view.strides[1], 0)

        columns, down = columns // per_unit, int(not self.target.has_dense_rows)
        return Launch(
            Path(__file__).with_suffix(".cu"),
            instantiate("gather_rows", f"Bits<{unit}>", self.scatters),
            blocks=ceil_div(rows * columns, _THREADS * _IN_FLIGHT),
            threads=_THREADS,
            arguments=(matrix(self.source), self.index, matrix(self.target), rows, columns, down),
            pdl=True,
        )


def gathered(builder: Builder, source: View, index: View, *, column_major: bool = False) -> View:
    """A copy of those rows, each of which is aligned unless they are `column_major`."""
    rows, columns = index.size, source.shape[1]
    if column_major:
        target = builder.scratch(source.buffer, (columns, rows), source.dtype).mT
    else:
        padded = builder.scratch(source.buffer, (rows, round_up(columns, 16)), source.dtype)
        target = padded.slice(1, 0, columns)
    builder.add(GatherRows(source, index, target))
    return target
