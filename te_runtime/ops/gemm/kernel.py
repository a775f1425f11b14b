"""What the project's own product kernels share: their arguments, and their NumPy twin."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from te_runtime.core.dtypes import HostArray
from te_runtime.core.grouping import GROUP_PADDING
from te_runtime.core.layout import round_up
from te_runtime.ops.gemm.bound import BoundEpilogue
from te_runtime.ops.gemm.problem import Matrices
from te_runtime.ops.groups.table import GroupTable, Span
from te_runtime.steps.matmul import host_product
from te_runtime.steps.step import Kernel, Memory


@dataclass(frozen=True)
class ProductKernel(Kernel):
    written: ClassVar[tuple[str, ...]] = ("epilogue",)

    lhs: Matrices
    rhs: Matrices
    epilogue: BoundEpilogue
    table: GroupTable
    batch_invariant: bool

    @property
    def ragged_k(self) -> bool:
        return bool(self.table.view and self.table.tiles_each)

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.lhs.shape[1], self.rhs.shape[1], self.lhs.shape[2]

    @property
    def dtypes(self) -> str:
        return " x ".join(dict.fromkeys(str(x.data.dtype) for x in (self.lhs, self.rhs)))

    @property
    def summary(self) -> str:
        count, (m, n, k) = self.table.count, self.mnk
        groups = f"{count} groups of {'K' if self.ragged_k else 'M'}, "
        batch = groups if self.table.view else f"batch={count} " * (count > 1)
        operands = (x.data.buffer for x in (self.lhs, self.rhs) if x.row_index)
        sizes = f"{batch}M={m} N={n} K={k}{''.join(f', gathering {name}' for name in operands)}"
        return f"{sizes}, {self.dtypes}, {self.epilogue}:{self.epilogue.out.dtype}"

    def interpret(self, memory: Memory) -> None:
        self.epilogue.interpret(memory, self.table, partial(self._product, memory))

    def _product(self, memory: Memory, span: Span) -> HostArray:
        rows, k = (slice(None), span.rows) if self.ragged_k else (span.rows, slice(None))
        if self.ragged_k and self.lhs.data.dtype.is_fp8:  # the kernel may multiply the padding
            k = slice(k.start, round_up(k.stop, GROUP_PADDING))
        lhs = self.lhs.values(memory, span.group, rows, k)
        rhs = self.rhs.values(memory, span.group, slice(None), k)
        return host_product(lhs, rhs.T, by_rows=self.batch_invariant)
