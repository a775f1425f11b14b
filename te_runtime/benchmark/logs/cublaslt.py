"""cuBLASLt's own log, from CUBLASLT_LOG_LEVEL=2. It prints only attributes that are not default."""

import re
from collections.abc import Callable
from functools import lru_cache

from te_runtime.benchmark.epilogues import EPILOGUES, Terms
from te_runtime.benchmark.logs.fields import is_zero, known, whole
from te_runtime.benchmark.matrices import Matrix, product_of
from te_runtime.benchmark.workload import Workload
from te_runtime.core.dtypes import WIDE, DType
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.scaling import ScalingMode

START = re.compile(r"\[cublasLt\]\[")
COUNTS = True
EMPTY = "cuBLASLt logs its products with CUBLASLT_LOG_LEVEL=2"

_TRACE = "[Trace][cublasLt"
_MATMUL = re.compile(r"\w*Matmul\]")  # cuBLAS's own calls have names such as cublasLtTSTMatmul
_CALL = re.compile(
    r" Adesc=\[([^]]*)\] .*?Bdesc=\[([^]]*)\] .*?C=(\S*) .*?Ddesc=\[([^]]*)\] "
    r".*?computeDesc=\[([^]]*)\].* beta=(\S+) "
)
_ADDRESS = re.compile(r"=0[xX](?!0\b)\w+")
_DTYPES = {"R_16BF": DType.BF16, "R_16F": DType.F16, "R_32F": DType.F32}
_DTYPES |= {"R_8F_E4M3": DType.E4M3, "R_8F_E5M2": DType.E5M2, "R_4F_E2M1": DType.E2M1}
_ORDERS = {"ORDER_COL": False, "ORDER_ROW": True}
_TRANSPOSED = {"OP_N": False, "OP_T": True, "OP_C": True}
_TF32 = {"COMPUTE_32F": False, "COMPUTE_32F_PEDANTIC": False, "COMPUTE_32F_FAST_TF32": True}
_OF_16_BITS = dict.fromkeys(("COMPUTE_32F_FAST_16F", "COMPUTE_32F_FAST_16BF"), False)
_EPILOGUES = {"DEFAULT": "none", "BIAS": "bias", "DRELU": "drelu", "DGELU": "dgelu"}
_EPILOGUES |= {
    f"{name.upper()}{'_AUX' * aux}{'_BIAS' * bias}": str(Terms(bias, False, name, aux))
    for name in ("relu", "gelu")
    for aux in (False, True)
    for bias in (False, True)
}
_EPILOGUES = {f"EPILOGUE_{name}": ours for name, ours in _EPILOGUES.items()}
_SCALINGS = {  # by the modes of B, our lhs, and of A
    "SCALAR_32F by SCALAR_32F": ScalingMode.CURRENT,
    "OUTER_VEC_32F by OUTER_VEC_32F": ScalingMode.ROWWISE,
    "VEC128_32F by VEC128_32F": ScalingMode.BLOCK_1D,
    "VEC128_32F by BLK128x128_32F": ScalingMode.BLOCK_2D,
    "VEC32_UE8M0 by VEC32_UE8M0": ScalingMode.MXFP8,
    "VEC16_UE4M3 by VEC16_UE4M3": ScalingMode.NVFP4,
}
# What changes neither the operands nor the sums.
_PASSED_OVER = re.compile(r"\w+Pointer|scaleType|smCountTarget|bias\w+|epilogueAux\w+")


def reader(first: str) -> Callable[[str], list[Workload]]:
    return _products


def _products(line: str) -> list[Workload]:
    """Two threads' records may share a line."""
    products: list[Workload] = []
    for record in line.split(_TRACE)[1:]:
        if not _MATMUL.match(record):
            continue
        if not (match := _CALL.search(record)):
            raise ValueError("the call is cut short, or wrapped onto another line")
        a, b, c, d, compute, beta = match.groups()
        adds = c.lower() != "0x0" and (beta == "?" or not is_zero(beta, "beta"))
        products += _product(a, b, d, _ADDRESS.sub("=1", compute), adds)
    return products


@lru_cache(maxsize=4096)
def _product(a: str, b: str, d: str, compute: str, adds: bool) -> tuple[Workload, ...]:
    """Nothing for an empty product."""
    settings = _attributes(compute)
    (first, _), (second, _), (out, batch) = map(_matrix, (a, b, d), "ABD")
    if known(_TRANSPOSED, settings.pop("transa", "OP_N"), "transa"):
        first = first.T
    if known(_TRANSPOSED, settings.pop("transb", "OP_N"), "transb"):
        second = second.T
    if 0 in (out.rows, out.columns, first.columns):
        return ()
    terms = EPILOGUES[known(_EPILOGUES, settings.pop("epilogue", "EPILOGUE_DEFAULT"), "epilogue")]
    if out.row_major and terms.bias:
        raise UnsupportedError("a row-major D has a bias, which runs along its rows")
    is_f32 = first.dtype is DType.F32
    compute_types = _TF32 if is_f32 else _TF32 | _OF_16_BITS
    tf32 = known(compute_types, settings.pop("computeType", ""), "computeType")
    known({"MODE_HOST": 0, "MODE_DEVICE": 0}, settings.pop("pointerMode", "MODE_HOST"), "alpha")
    fast = settings.pop("fastAccumulationFlag", "0") != "0"
    scaling = _scaling(settings, first.dtype, "ab" if out.row_major else "ba")
    _require_none_left([name for name in settings if not _PASSED_OVER.fullmatch(name)])
    if out.dtype is DType.E2M1:
        raise UnsupportedError("D is FP4, which a sweep does not write")
    fields = {"scaling": scaling, "epilogue": str(terms._replace(add=adds))}
    sums = {"tf32": tf32 if is_f32 else None, "fast_accum": fast if first.dtype.is_fp8 else None}
    return (product_of(first, second, out, batch, **fields, **sums),)


def _scaling(settings: dict[str, str], dtype: DType, order: str) -> ScalingMode:
    modes = " by ".join(settings.pop(f"{it}ScaleMode", "SCALAR_32F") for it in order)
    scaling = known(_SCALINGS, modes, "the scaling")
    if dtype in WIDE or not {"aScalePointer", "bScalePointer"} & settings.keys():
        return ScalingMode.NONE
    return ScalingMode.MXFP4 if (scaling, dtype) == (ScalingMode.MXFP8, DType.E2M1) else scaling


def _attributes(text: str) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in text.split())


def _matrix(text: str, name: str) -> tuple[Matrix, int]:
    """With its batch count."""
    given = {"order": "ORDER_COL", "batchCount": "1", "stridedBatchOffset": "0"} | _attributes(text)
    sizes = ("rows", "cols", "ld", "stridedBatchOffset", "batchCount")
    rows, columns, *strides, batch = (whole(given.pop(it, ""), f"{name}'s {it}") for it in sizes)
    dtype = known(_DTYPES, given.pop("type", ""), f"{name}'s type")
    row_major = known(_ORDERS, given.pop("order"), f"{name}'s order")
    _require_none_left(list(given))
    return Matrix(rows, columns, dtype, row_major, *strides), batch


def _require_none_left(names: list[str]) -> None:
    if names:
        raise UnsupportedError(f"the call sets {names[0]!r:.40}, which a sweep cannot")
