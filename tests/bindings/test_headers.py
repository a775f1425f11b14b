"""The bindings against the installed headers, of whichever CUDA major."""

import ctypes
import re
from enum import IntEnum

import jax
import ml_dtypes
import numpy as np
import pytest

from te_bindings import cublaslt, cublaslt_shapes, dlpack, driver, nccl
from tests.bindings import headers

MODULES = (cublaslt, dlpack, driver, nccl)

# Where the prefix does not follow from the class's name, as CUBLASLT_POINTER_MODE_ does.
PREFIXES = {
    cublaslt.Status: "CUBLAS_STATUS_",
    cublaslt.DataType: "CUDA_",
    cublaslt.ComputeType: "CUBLAS_",
    cublaslt.Operation: "CUBLAS_OP_",
    cublaslt.MatrixScale: "CUBLASLT_MATMUL_MATRIX_SCALE_",
    cublaslt.DescAttribute: "CUBLASLT_MATMUL_DESC_",
    cublaslt.LayoutAttribute: "CUBLASLT_MATRIX_LAYOUT_",
    cublaslt.PreferenceAttribute: "CUBLASLT_MATMUL_PREF_",
    cublaslt.AlgoAttribute: "CUBLASLT_ALGO_CONFIG_",
    cublaslt.AlgoCapability: "CUBLASLT_ALGO_CAP_",
    cublaslt.ClusterShape: "CUBLASLT_CLUSTER_",
    dlpack.DeviceType: "kDL",
    dlpack.DataTypeCode: "kDL",
    nccl.DataType: "nccl",
    nccl.RedOp: "nccl",
    nccl.Result: "nccl",
}
# Where the C name is not the class's own.
STRUCT_NAMES = {
    cublaslt.Algo: "cublasLtMatmulAlgo_t",
    cublaslt.HeuristicResult: "cublasLtMatmulHeuristicResult_t",
    nccl.UniqueId: "ncclUniqueId",
    nccl.Config: "ncclConfig_t",
    driver.LaunchAttribute: "CUlaunchAttribute",
    driver.LaunchConfig: "CUlaunchConfig",
}
FIRST_MEMBERS = {"gridDim": "gridDimX", "blockDim": "blockDimX"}  # of arrays that C spells out
WIDE_TYPES = {"size_t", "int64_t", "uint64_t", "cuuint64_t", "CUdeviceptr", "cudaStream_t"}


def prefix_of(enum):
    return PREFIXES.get(enum, f"CUBLASLT{re.sub('(?=[A-Z])', '_', enum.__name__).upper()}_")


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_enum_values(module):
    conditions = [
        f"{prefix_of(enum)}{name} == {member.value}"
        for enum in headers.members(module, IntEnum)
        for name, member in enum.__members__.items()
        if not name.startswith("Float8")  # newer than CuPy's dlpack.h
    ]
    conditions += [f"{name} == {it}" for name, it in vars(module).items() if name.startswith("CU")]
    headers.assert_in_cpp(module, conditions)


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("MATMUL_TILE", cublaslt_shapes.TILES),
        ("MATMUL_STAGES", cublaslt_shapes.STAGES),
        ("CLUSTER_SHAPE", cublaslt_shapes.CLUSTERS),
    ],
)
def test_the_names_of_shapes(prefix, names):
    """An older header may end sooner, and a newer one later."""
    pairs = re.findall(rf"CUBLASLT_{prefix}_(\d\w+)\s*=\s*(\d+)", headers.source(cublaslt))
    declared = {int(value): name for name, value in pairs}
    common = range(min(max(declared), max(names)) + 1)
    assert [names.get(it) for it in common] == [declared.get(it) for it in common]


@pytest.mark.parametrize("name", ["Float8_e4m3fn", "Float8_e5m2", "Float8_e8m0fnu"])
def test_fp8_codes_are_those_that_jax_exports(name):
    array = jax.device_put(np.ones(4, getattr(ml_dtypes, name.lower())), jax.devices("cpu")[0])
    capsule = array.__dlpack__()
    assert dlpack.tensor_of(capsule).dtype.code == dlpack.DataTypeCode[name]


def width_of(module, declaration):
    """In bytes. Whatever is no pointer, handle or sized integer is an int or an enum."""
    if "*" in declaration or "[" in declaration:
        return 8
    kind = declaration.split()[-2]
    if kind == "ncclUniqueId":
        return ctypes.sizeof(nccl.UniqueId)
    if kind in WIDE_TYPES or re.search(
        rf"typedef[^;{{]*\*\s*{kind}\s*[;)]", headers.source(module)
    ):
        return 8
    return 1 if kind == "char" else 4


@pytest.mark.parametrize(
    ("module", "name"),
    [
        pytest.param(module, name, id=name)
        for module in (cublaslt, driver, nccl)
        for name in module.library.signatures
    ],
)
def test_signatures(module, name):
    declared = [width_of(module, item) for item in headers.parameters(module, name)]
    assert [ctypes.sizeof(ctype) for ctype in module.library.signatures[name]] == declared


def test_the_driver_for_cuda_12_0_has_every_function():
    text = headers.paths(driver)[0].with_name("cudaTypedefs.h").read_text()
    for symbol in driver.library.signatures:
        name, _, revision = symbol.partition("_v")
        releases = sorted(set(map(int, re.findall(rf"PFN_{name}_v(\d+)\)", text))))
        assert releases[min(int(revision or 1), len(releases)) - 1] <= 12000, symbol


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_struct_sizes_and_offsets(module):
    conditions = []
    for struct in headers.members(module, ctypes.Structure):
        name = STRUCT_NAMES.get(struct, struct.__name__)
        relation = ">=" if struct is nccl.Config else "=="  # NCCL appends fields to it
        conditions.append(f"sizeof({name}) {relation} {ctypes.sizeof(struct)}")
        for field, ctype in struct._fields_:
            first = FIRST_MEMBERS.get(field, field)
            conditions.append(f"offsetof({name}, {first}) == {getattr(struct, field).offset}")
            if first == field:
                conditions.append(f"sizeof({name}::{field}) == {ctypes.sizeof(ctype)}")
    headers.assert_in_cpp(module, conditions)
