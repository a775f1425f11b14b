"""cuBLASLt, for CUDA 12 and 13. Enum members drop the header's prefix."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import (
    byref,
    c_float,
    c_int,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any, ClassVar, Self

from te_bindings.library import Library, load_nvidia_library


class Status(IntEnum):
    INVALID_VALUE = 7
    NOT_SUPPORTED = 15


class DataType(IntEnum):
    R_32F = 0
    R_16F = 2
    R_16BF = 14
    R_8F_E4M3 = 28
    R_8F_E5M2 = 29
    R_4F_E2M1 = 33


class ComputeType(IntEnum):
    COMPUTE_32F = 68
    COMPUTE_32F_FAST_TF32 = 77


class Operation(IntEnum):
    N = 0
    T = 1


class PointerMode(IntEnum):
    HOST = 0
    DEVICE = 1


class BatchMode(IntEnum):
    POINTER_ARRAY = 1


class MatrixScale(IntEnum):
    SCALAR_32F = 0
    VEC16_UE4M3 = 1
    VEC32_UE8M0 = 2
    OUTER_VEC_32F = 3
    VEC128_32F = 4
    BLK128x128_32F = 5


class ReductionScheme(IntEnum):
    NONE = 0
    COMPUTE_TYPE = 2
    MASK = 7


class Epilogue(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36
    GELU_AUX = 160
    GELU_AUX_BIAS = 164
    DGELU = 192


class Attribute(IntEnum):
    """An attribute's id together with its C type, which serves every get and set."""

    ctype: Any

    def __new__(cls, value: int, ctype: Any) -> Self:
        member = int.__new__(cls, value)
        member._value_ = value
        member.ctype = ctype
        return member


class DescAttribute(Attribute):
    POINTER_MODE = 2, c_int32
    TRANSA = 3, c_int32
    TRANSB = 4, c_int32
    EPILOGUE = 7, c_uint32
    BIAS_POINTER = 8, c_void_p
    EPILOGUE_AUX_POINTER = 11, c_void_p
    EPILOGUE_AUX_LD = 12, c_int64
    EPILOGUE_AUX_BATCH_STRIDE = 13, c_int64
    SM_COUNT_TARGET = 15, c_int32
    A_SCALE_POINTER = 17, c_void_p
    B_SCALE_POINTER = 18, c_void_p
    D_SCALE_POINTER = 20, c_void_p
    AMAX_D_POINTER = 21, c_void_p
    EPILOGUE_AUX_DATA_TYPE = 22, c_int32
    FAST_ACCUM = 25, c_int8
    BIAS_DATA_TYPE = 26, c_int32
    A_SCALE_MODE = 31, c_int32
    B_SCALE_MODE = 32, c_int32


class LayoutAttribute(Attribute):
    BATCH_COUNT = 5, c_int32
    STRIDED_BATCH_OFFSET = 6, c_int64
    BATCH_MODE = 8, c_uint32


class PreferenceAttribute(Attribute):
    MAX_WORKSPACE_BYTES = 1, c_uint64
    REDUCTION_SCHEME_MASK = 3, c_uint32
    MIN_ALIGNMENT_A_BYTES = 5, c_uint32
    MIN_ALIGNMENT_B_BYTES = 6, c_uint32
    MIN_ALIGNMENT_C_BYTES = 7, c_uint32
    MIN_ALIGNMENT_D_BYTES = 8, c_uint32


class AlgoAttribute(Attribute):
    ID = 0, c_int32
    TILE_ID = 1, c_uint32
    SPLITK_NUM = 2, c_int32
    REDUCTION_SCHEME = 3, c_uint32
    CTA_SWIZZLING = 4, c_uint32
    CUSTOM_OPTION = 5, c_uint32
    STAGES_ID = 6, c_uint32
    INNER_SHAPE_ID = 7, c_uint16
    CLUSTER_SHAPE_ID = 8, c_uint16


class AlgoCapability(IntEnum):
    TILE_IDS = 6
    CUSTOM_OPTION_MAX = 7
    STAGES_IDS = 13


class ClusterShape(IntEnum):
    """Those of up to eight blocks, which every Hopper GPU can launch."""

    SHAPE_1x1x1 = 2
    SHAPE_2x1x1 = 3
    SHAPE_1x2x1 = 5
    SHAPE_2x2x1 = 6
    SHAPE_4x1x1 = 4
    SHAPE_1x4x1 = 8
    SHAPE_4x2x1 = 7
    SHAPE_2x4x1 = 9


def _get(name: str, owner: object, attribute: Attribute) -> int:
    cell, written = attribute.ctype(), c_size_t()
    library.call(name, owner, attribute, byref(cell), ctypes.sizeof(cell), byref(written))
    return cell.value or 0


class Algo(ctypes.Structure):
    _fields_ = (("data", c_uint64 * 8),)

    def get(self, attribute: AlgoAttribute) -> int:
        return _get("cublasLtMatmulAlgoConfigGetAttribute", byref(self), attribute)

    def set(self, attribute: AlgoAttribute, value: int) -> bool:
        """False if the library refuses the value."""
        cell, name = attribute.ctype(value), "cublasLtMatmulAlgoConfigSetAttribute"
        return library.status(name, byref(self), attribute, byref(cell), ctypes.sizeof(cell)) == 0

    def choices(self, capability: AlgoCapability) -> list[int]:
        """A capability's 32-bit values; none if the library has no answer."""
        name, written = "cublasLtMatmulAlgoCapGetAttribute", c_size_t()
        failed = library.status(name, byref(self), capability, None, 0, byref(written))
        if failed or not written.value:
            return []
        values = (c_uint32 * (written.value // 4))()
        library.call(name, byref(self), capability, values, ctypes.sizeof(values), byref(written))
        return list(values)


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", Algo),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


def _describe_status(status: int) -> str:
    function = library.symbol("cublasLtGetStatusName")
    function.restype = ctypes.c_char_p
    return str(function(status).decode())


_P = c_void_p
_SET = [_P, c_int, _P, c_size_t]
_GET = [*_SET, _P]
library: Library = Library(
    "cuBLAS",
    lambda: load_nvidia_library("cublasLt"),
    {
        "cublasLtCreate": [_P],
        "cublasLtMatmulDescCreate": [_P, c_int, c_int],
        "cublasLtMatmulDescDestroy": [_P],
        "cublasLtMatmulDescSetAttribute": _SET,
        "cublasLtMatmulDescGetAttribute": _GET,
        "cublasLtMatrixLayoutCreate": [_P, c_int, c_uint64, c_uint64, c_int64],
        "cublasLtMatrixLayoutDestroy": [_P],
        "cublasLtMatrixLayoutSetAttribute": _SET,
        "cublasLtMatrixLayoutGetAttribute": _GET,
        "cublasLtMatmulPreferenceCreate": [_P],
        "cublasLtMatmulPreferenceDestroy": [_P],
        "cublasLtMatmulPreferenceSetAttribute": _SET,
        "cublasLtMatmulPreferenceGetAttribute": _GET,
        "cublasLtMatmulAlgoConfigGetAttribute": _GET,
        "cublasLtMatmulAlgoConfigSetAttribute": _SET,
        "cublasLtMatmulAlgoCapGetAttribute": _GET,
        "cublasLtMatmulAlgoCheck": [_P] * 8,
        "cublasLtMatmulAlgoGetHeuristic": [*[_P] * 7, c_int, _P, _P],
        "cublasLtMatmul": [*[_P] * 14, c_size_t, _P],
    },
    _describe_status,
)


def version() -> int:
    """The library's version, as major * 10000 + minor * 100 + patch."""
    function = library.symbol("cublasLtGetVersion")
    function.restype = c_size_t
    return int(function())


def create_handle() -> int:
    return library.query("cublasLtCreate", c_void_p)


class _Opaque:
    """An object that the library allocates, since its size differs between versions."""

    prefix: ClassVar[str]

    def __init__(self, *arguments: int, attributes: Mapping[Any, int] | None = None) -> None:
        self.handle = library.query(f"{self.prefix}Create", c_void_p, *arguments)
        # At exit, another thread may still be inside a call that uses the object.
        weakref.finalize(self, library.status, f"{self.prefix}Destroy", self.handle).atexit = False
        for attribute, value in (attributes or {}).items():
            self.set(attribute, value)

    def set(self, attribute: Attribute, value: int) -> None:
        cell, name = attribute.ctype(value), f"{self.prefix}SetAttribute"
        library.call(name, self.handle, attribute, byref(cell), ctypes.sizeof(cell))

    def get(self, attribute: Attribute) -> int:
        return _get(f"{self.prefix}GetAttribute", self.handle, attribute)


class MatmulDesc(_Opaque):
    """Created from a compute type and a scale type."""

    prefix = "cublasLtMatmulDesc"


class MatrixLayout(_Opaque):
    """Created from a data type, rows, columns and a leading dimension."""

    prefix = "cublasLtMatrixLayout"


class Preference(_Opaque):
    prefix = "cublasLtMatmulPreference"


def heuristic(
    handle: int, desc: MatmulDesc, layouts: list[MatrixLayout], preference: Preference, count: int
) -> list[HeuristicResult]:
    """Up to `count` algorithms for layouts A, B, C and D, best first; none if it is refused."""
    results, found = (HeuristicResult * count)(), c_int()
    name = "cublasLtMatmulAlgoGetHeuristic"
    objects = [item.handle for item in (desc, *layouts, preference)]
    status = library.status(name, handle, *objects, count, results, byref(found))
    if status in (Status.INVALID_VALUE, Status.NOT_SUPPORTED):
        return []
    library.check(name, status)
    return [result for result in results[: found.value] if result.state == 0]


def check_algorithm(
    handle: int, desc: MatmulDesc, layouts: list[MatrixLayout], algo: Algo
) -> HeuristicResult:
    """What the heuristic would say of `algo`. A nonzero `state` says why it cannot run."""
    result, objects = HeuristicResult(), [item.handle for item in (desc, *layouts)]
    status = library.status("cublasLtMatmulAlgoCheck", handle, *objects, byref(algo), byref(result))
    result.state = status or result.state
    result.algo = algo  # the library leaves this field alone
    return result
