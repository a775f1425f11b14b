"""PyTorch TunableOp's results, and its list of untuned products. Both are column-major."""

import re
from collections.abc import Callable
from functools import lru_cache, partial

from te_runtime.benchmark.files import delimiter_of
from te_runtime.benchmark.logs.fields import cells_of, known
from te_runtime.benchmark.matrices import Matrix, product_of
from te_runtime.benchmark.workload import Workload
from te_runtime.core.dtypes import DType
from te_runtime.core.scaling import ScalingMode

START = re.compile(r"^\W*(Validator\W+PT_VERSION|\w+TunableOp_[\w:<>]+\W+[nt]{2}_\d)")
COUNTS = False
EMPTY = "TunableOp writes them as a program runs with PYTORCH_TUNABLEOP_ENABLED=1"

_OPERATION = re.compile(r"(\w+)TunableOp_(.+)_([NT]{2})")
_SIGNATURE = re.compile(
    r"([nt]{2})_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld_(\d+)_(\d+)_(\d+))?"
    r"(?:_rw_([01]))?(?:_bias_(\w+))?"
)
_TYPE = re.compile(r"Float\d_[^_]+|[^_]+")
_OPERATIONS = {"Gemm": 1, "GemmAndBias": 1, "GemmStridedBatched": 1, "ScaledGemm": 3}  # types
_DTYPES = {"BFloat16": DType.BF16, "Half": DType.F16, "float": DType.F32, "tf32": DType.F32}
_DTYPES |= {"Float8_e4m3fn": DType.E4M3, "Float8_e5m2": DType.E5M2}


def reader(first: str) -> Callable[[str], list[Workload]]:
    return partial(_products, delimiter_of(first))


def _products(delimiter: str, line: str) -> list[Workload]:
    operation, signature, solution, *_ = *cells_of(line, delimiter), "", "", ""
    if not (operation or signature) or operation.startswith(("Validator", "#", "```", "\x1a")):
        return []
    if signature and not solution and "_ld_" not in signature:  # old results have no ld
        raise ValueError(f"{signature!r:.60} has no leading dimensions, so it may be cut short")
    return [_product(operation, signature)]


@lru_cache(maxsize=4096)
def _product(operation: str, signature: str) -> Workload:
    head, sizes = _OPERATION.fullmatch(operation), _SIGNATURE.fullmatch(signature)
    if not (head and sizes and head[3].lower() == sizes[1]):
        raise ValueError(f"{operation!r:.60} with {signature!r:.60} is no product, or is cut short")
    kind, types = head[1], _TYPE.findall(head[2])
    if len(types) != known(_OPERATIONS, kind, "the operation"):
        raise ValueError(f"{operation!r:.60} has {len(types)} types")
    if (kind == "GemmStridedBatched") != bool(sizes[5]):
        raise ValueError(f"the batch count of {signature!r:.60} does not fit {kind}")
    a, b, d = [known(_DTYPES, name, "the type") for name in types * 3][:3]
    m, n, k, batch = (int(it or 1) for it in sizes.groups()[1:5])
    lda, ldb, ldc = (int(it) if it else None for it in sizes.groups()[5:8])
    scaling = ScalingMode.ROWWISE if sizes[9] == "1" else ScalingMode.CURRENT
    has_bias = kind == "GemmAndBias" or sizes[10] not in (None, "None")
    return product_of(
        Matrix(m, k, a, sizes[1][0] == "t", lda),
        Matrix(k, n, b, sizes[1][1] == "t", ldb),
        Matrix(m, n, d, False, ldc),
        batch,
        scaling=scaling if kind == "ScaledGemm" else ScalingMode.NONE,
        epilogue="bias" if has_bias else "none",
        tf32=types[0] == "tf32" if a is DType.F32 else None,
    )
