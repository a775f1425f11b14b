"""The CUTLASS profiler's CSV, or its whole output. It has a line for each kernel of a problem."""

import re
from collections.abc import Callable

from te_runtime.benchmark.files import delimiter_of
from te_runtime.benchmark.logs.fields import cells_of, is_zero, known, whole
from te_runtime.benchmark.matrices import Matrix, product_of
from te_runtime.benchmark.workload import Workload
from te_runtime.core.dtypes import DType
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.scaling import ScalingMode

START = re.compile(r"\bOperationKind\b", re.IGNORECASE)
COUNTS = False
EMPTY = "run the profiler with --operation=gemm"

_DTYPES = {"bf16": DType.BF16, "f16": DType.F16, "f32": DType.F32, "tf32": DType.F32}
_DTYPES |= {"e4m3": DType.E4M3, "fe4m3": DType.E4M3, "e5m2": DType.E5M2, "fe5m2": DType.E5M2}
_ROW_MAJOR = {"row": True, "t": True, "column": False, "col": False, "n": False}
_KINDS = dict.fromkeys(("gemm", "universal"))


def reader(first: str) -> Callable[[str], list[Workload]]:
    delimiter = delimiter_of(first)
    header: list[str] = []

    def products(line: str) -> list[Workload]:
        """A header may come again, in an appended run or for another kind of operation."""
        cells = [cell.lower() for cell in cells_of(line, delimiter)]
        if "operationkind" in cells:
            header[:] = cells
        elif sum(map(bool, cells)) > 1 and not cells[0].startswith("# "):
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells under {len(header)} columns")
            return [_product(dict(zip(header, cells, strict=False)))]
        return []

    return products


def _product(row: dict[str, str]) -> Workload:
    known(_KINDS, row["operationkind"], "the operation")
    known(_KINDS, row.get("gemm_kind", "gemm"), "gemm_kind")
    if missing := [name for name in "mnkabc" if name not in row]:
        raise ValueError(f"the header has no column {missing[0]}")
    m, n, k, batch = (whole(row.get(it, "1"), it) for it in ("m", "n", "k", "batch_count"))

    def matrix(name: str, rows: int, columns: int) -> Matrix:
        element, _, order = row[name].partition(":")
        dtype = known(_DTYPES, element, f"{name.upper()}'s type")
        leading = whole(row[f"ld{name}"], f"ld{name}") if row.get(f"ld{name}") else None
        row_major = known(_ROW_MAJOR, order, f"{name.upper()}'s layout")
        return Matrix(rows, columns, dtype, row_major, leading or None)

    a, b, d = matrix("a", m, k), matrix("b", k, n), matrix("d" if "d" in row else "c", m, n)
    if a.dtype.size != b.dtype.size:
        raise UnsupportedError(f"{a.dtype} by {b.dtype} has scales that the line does not give")
    adds = not (is_zero(row.get("beta", "0"), "beta") or row["c"].startswith("void"))
    on_tensor_cores = {"simt": False, "tensorop": True}.get(row.get("op_class", ""))
    fields = {"scaling": ScalingMode.NONE, "epilogue": "add" if adds else "none"}
    tf32 = on_tensor_cores if a.dtype is DType.F32 else None
    return product_of(a, b, d, batch, **fields, tf32=tf32)
