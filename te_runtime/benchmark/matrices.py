"""From the matrices of another library's call to the same call in te_runtime's terms."""

from typing import Any, NamedTuple

from te_runtime.benchmark.strides import Steps, Strides
from te_runtime.benchmark.workload import Workload, count
from te_runtime.core.dtypes import DType


class Matrix(NamedTuple):
    """Without `leading` or `batch_stride`, that axis is packed."""

    rows: int
    columns: int
    dtype: DType
    row_major: bool
    leading: int | None = None
    batch_stride: int | None = None

    @property
    def T(self) -> "Matrix":
        return self._replace(rows=self.columns, columns=self.rows, row_major=not self.row_major)

    def steps(self, batch: int) -> Steps:
        outer, inner = (self if self.row_major else self.T)[:2]
        leading = inner if self.leading is None or outer == 1 else self.leading
        if leading < inner:
            raise ValueError(f"a leading dimension is {leading}, less than its extent of {inner}")
        between = outer * leading if self.batch_stride is None or batch == 1 else self.batch_stride
        if between < 0:
            raise ValueError(f"a batch stride is {between}, and a sweep has no negative strides")
        if (between, leading) == (outer * inner, inner):
            return ()
        return (between, leading) if batch > 1 else (leading,)

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> "Matrix":
        """Of two or three axes. One that no GEMM can read counts as its packed copy."""
        (rows, columns), (down, across) = shape[-2:], strides[-2:]
        between = strides[0] if len(shape) == 3 and strides[0] >= 0 else None
        if across == 1 and (down >= columns or rows == 1):
            return Matrix(rows, columns, dtype, True, down, between)
        if down == 1 and (across >= rows or columns == 1):
            return Matrix(rows, columns, dtype, False, across, between)
        return Matrix(rows, columns, dtype, True)


def product_of(a: Matrix, b: Matrix, d: Matrix, batch: int = 1, **fields: Any) -> Workload:
    """d = a @ b. Our results are row-major, so a column-major one is b.T @ a.T in its memory."""
    if (a.rows, a.columns, b.columns) != (d.rows, b.rows, d.columns):
        sizes = [f"{it.rows} x {it.columns}" for it in (a, b, d)]
        raise ValueError("the sizes do not fit: {} by {} into {}".format(*sizes))
    lhs, rhs, out = (a, b, d) if d.row_major else (b.T, a.T, d.T)
    return Workload(
        count(out.rows, "M"),
        count(out.columns, "N"),
        count(lhs.columns, "K"),
        dtype=lhs.dtype,
        rhs_dtype=rhs.dtype,
        out_dtype=out.dtype,
        layout="TN"[rhs.row_major] + "TN"[lhs.row_major],
        batch=count(batch, "the batch count"),
        strides=Strides(*(it.steps(batch) for it in (lhs, rhs, out))),
        **fields,
    )
