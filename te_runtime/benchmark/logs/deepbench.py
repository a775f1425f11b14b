"""The table that DeepBench's gemm_bench prints. Its calls are cuBLAS's, so column-major."""

import re
from collections.abc import Callable

from te_runtime.benchmark.logs.fields import known, whole
from te_runtime.benchmark.matrices import Matrix, product_of
from te_runtime.benchmark.workload import Workload
from te_runtime.core.dtypes import DType

START = re.compile(r"^\W*m\W+n\W+k\W+a_t\W+b_t\W+precision\b", re.IGNORECASE)
COUNTS = False
EMPTY = "there is no row below its header"

_DTYPES = {"half": DType.F16, "float": DType.F32}
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def reader(first: str) -> Callable[[str], list[Workload]]:
    return _products


def _products(line: str) -> list[Workload]:
    cells = re.findall(r'[^\s,;|"]+', line.lower())
    if not (cells and cells[0][0].isdigit()):  # a title, a rule or the header
        return []
    if len(cells) < 6 or not _FLAGS.keys() >= set(cells[3:5]):
        raise ValueError("it is not m, n, k, a_t, b_t and a precision, or is cut short")
    m, n, k = map(whole, cells, "mnk")
    dtype = known(_DTYPES, cells[5], "the precision")
    a, b = Matrix(m, k, dtype, _FLAGS[cells[3]]), Matrix(k, n, dtype, _FLAGS[cells[4]])
    return [product_of(a, b, Matrix(m, n, dtype, False))]
