"""Other programs' lists of products."""

import tracemalloc

import pytest

import te_runtime as ter
from te_runtime.benchmark.grid import Grid
from te_runtime.benchmark.sources import workloads
from tests.benchmark.support import quick_sweep


def call(a=(64, 48, 64), b=(64, 32, 64), d=(48, 32, 48), compute="transa=OP_T", **changes):
    """A line of cuBLASLt's log. A matrix is its rows, columns and leading dimension."""
    given = {"types": ["16BF"] * 3, "more": [""] * 3, "beta": 0, "at": 16} | changes
    a, b, d = (
        "[type=R_{} rows={} cols={} ld={}{}]".format(kind, *sizes, more)
        for kind, sizes, more in zip(given["types"], (a, b, d), given["more"], strict=True)
    )
    return (
        f"[2026-01-01 00:00:00][cublasLt][7][Trace][{given.get('name', 'cublasLtMatmul')}] "
        f"A=0X{given['at']:X} Adesc={a} B=0X20 Bdesc={b} C=0X30 Cdesc={d} D=0X30 Ddesc={d} "
        f"computeDesc=[computeType=COMPUTE_32F scaleType=R_32F {compute}] algo=[algoId=21] "
        f"workSpace=0X0 workSpaceSizeInBytes=0 beta={given['beta']} outOfPlace=0 stream=0X0\n"
    )


TUNABLE = (
    "Validator,PT_VERSION,2.11.0\nGemmTunableOp_BFloat16_TN,tn_48_32_64_ld_64_64_48,Default,1\n"
)
CUTLASS = "Problem,Provider,OperationKind,Operation,gemm_kind,m,n,k,A,B,C,D,beta,batch_count\n"
KERNEL = "1,CUTLASS,gemm,it,universal,48,32,64,bf16:{},bf16:{},bf16:{},bf16:{},0,1\n"
DEEPBENCH = "Times\n---\n  m  n  k  a_t  b_t  precision  time (usec)\n  48  32  64  1  0  half  9\n"
SAME = {
    "cublaslt": "step 1\n" + call(),
    "tunableop": TUNABLE,
    "cutlass": "CSV Results:\n\n" + CUTLASS + KERNEL.format("row", *["column"] * 3) * 2,
    "deepbench": DEEPBENCH,
}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return ter.Calls.load(tmp_path / "log", **options)

    return load


@pytest.mark.parametrize("kind", SAME)
def test_column_major_sizes_swap_however_the_file_was_saved(load, kind):
    text = SAME[kind]
    saved = [text.replace("\n", "\r\n\r\n"), text.replace("\n", "\r"), text.replace(",", ";")]
    for content in [text, text.rstrip(), *saved, *map(text.encode, ["utf-16", "utf-8-sig"])]:
        assert [(it.m, it.n, it.k, it.layout) for it in load(content)] == [(32, 48, 64, "TN")]


@pytest.mark.parametrize("transa", "NT")
@pytest.mark.parametrize("transb", "NT")
def test_our_call_to_cublaslt_is_the_one_in_the_log(load, transa, transb):
    a = (64, 48, 80) if transa == "T" else (48, 64, 80)
    b = (32, 64, 96) if transb == "T" else (64, 32, 96)
    line = call(a, b, (48, 32, 56), f"transa=OP_{transa} transb=OP_{transb}")
    (case,) = Grid().cases(workloads(load(line)))
    with ter.options(arch="sm_90"):
        (step,) = case.problem.plan(*case.problem.shapes).steps
    made = step.descriptor
    assert (made["TRANSA"], made["TRANSB"]) == (transa, transb)
    assert [[made[it][key] for key in ("ROWS", "COLS", "LD")] for it in "ABD"] == [
        [*a],
        [*b],
        [48, 32, 56],
    ]


def test_all_that_a_cublaslt_log_says(load, device):
    strided = [f" batchCount=3 stridedBatchOffset={step}" for step in (0, 2560, 2000)]
    scaled = "transa=OP_T aScalePointer=0x{:x} bScalePointer=0x8 fastAccumulationFlag=1"
    fp8 = {"types": ["8F_E4M3", "8F_E5M2", "16F"]}
    blocks = {"a": (128, 128, 128), "b": (128, 32, 128), "d": (128, 32, 128)}
    modes = " aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F"
    calls = load(
        "[2026-01-01 00:00:00][cublasLt][7][Api][cublasLtMatmul] A=0X0 Adesc=0X5\n"
        + call(name="cublasLtTSTMatmul").rstrip()
        + call(at=32)
        + call(compute="transa=OP_T epilogue=EPILOGUE_GELU_AUX_BIAS biasPointer=0x40", beta=1)
        + call(b=(64, 32, 80), more=strided)
        + call(compute=scaled.format(64), **fp8)
        + call(compute=scaled.format(128), **fp8)
        + call(compute=scaled.format(64) + modes, **fp8, **blocks)
        + call(types=["32F"] * 3)
        + call((48, 64, 64), (64, 32, 32), (48, 32, 32), "", more=[" order=ORDER_ROW"] * 3)
    )
    rows = quick_sweep(calls, device=device, savings=False)
    assert [(row.m, row.precision, row.form, row.count, row.correct) for row in rows] == [
        (32, "bf16", "TN", 2, True),
        (32, "bf16", "TN, bias_add_gelu_aux", 1, True),
        (32, "bf16", "TN, batch 3, strides lhs=2560:80 rhs=0:64 out=2000:48", 1, True),
        (32, "e5m2 x e4m3 current -> f16", "TN, fast accumulation", 2, True),
        (32, "e5m2 x e4m3 block_2d -> f16", "TN, fast accumulation", 1, True),
        (32, "f32", "TN, no TF32", 1, True),
        (48, "bf16", "NN", 1, True),
    ]


def test_the_other_operations_of_tunableop(load):
    bias, batched, scaled = load(
        "GemmAndBiasTunableOp_Half_TN,tn_48_32_64_ld_72_64_48\n"
        "GemmStridedBatchedTunableOp_tf32_NT,nt_48_32_64_B_5_ld_48_32_48\n"
        "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_BFloat16_TN,"
        "tn_48_32_64_ld_64_64_48_rw_1_bias_None\n"
    )
    assert (bias.dtype, bias.epilogue, bias.strides) == ("f16", "bias", "rhs=72")
    assert (batched.batch, batched.layout, batched.tf32, batched.strides) == (5, "NT", True, None)
    assert (scaled.dtype, scaled.rhs_dtype, scaled.scaling) == ("e5m2", "e4m3", "rowwise")


def test_a_row_major_result_of_cutlass_swaps_nothing(load):
    (it,) = load(CUTLASS + KERNEL.format("row", "column", "row", "row"))
    assert (it.m, it.n, it.layout) == (48, 32, "TN")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (call() + call()[:300], "line 2: the call is cut short"),
        (call(types=["64F"] * 3), "line 1: A's type is 'R_64F'.*--skip-unsupported"),
        (call(compute="transa=OP_T epilogue=EPILOGUE_BGRADB"), "epilogue is 'EPILOGUE_BGRADB'"),
        (call(compute="transa=OP_T fillMode=LOWER"), "sets 'fillMode'"),
        (call(compute=""), "the sizes do not fit"),
        (call(a=(64, 48, 8)), "leading dimension is 8"),
        (call().replace("Trace", "Api"), "CUBLASLT_LOG_LEVEL=2"),
        (TUNABLE + "GemmTunableOp_Half_TN,tn_48_32_64_ld_6", "line 3.*cut short"),
        (TUNABLE + "GemmTunableOp_Half_TN,tn_48_32_6", "line 3.*cut short"),
        (TUNABLE.replace("BFloat16", "double"), "line 2: the type is 'double'"),
        (CUTLASS + "1,CUTLASS,gemm,it", "line 2: it has 4 cells under 14"),
        (SAME["cutlass"].replace(",gemm,", ",conv2d,"), "line 4: the operation is 'conv2d'"),
        (SAME["cutlass"].replace(",48,", ",4.800,"), "m is '4.800'"),
        (DEEPBENCH.replace("half", "int8"), "line 4: the precision is 'int8'"),
    ],
    ids=lambda it: it[:30],
)
def test_what_cannot_be_read_exactly_is_refused(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_unsupported_lines_are_skipped_only_when_asked_and_aloud(load):
    with pytest.warns(UserWarning, match="skipping 2 line.*R_8I"):
        assert len(load(call(types=["8I"] * 3) * 2 + call(), skip_unsupported=True)) == 1


@pytest.mark.slow
def test_a_long_log_takes_little_memory(load, tmp_path):
    load(call())
    with (tmp_path / "long").open("w") as file:
        file.write("the program's own output\n" * 50_000)
        for at in range(30_000):
            file.write(call(compute=f"transa=OP_T biasPointer=0x{at + 1:x}", at=at))
    tracemalloc.start()
    try:
        (only,) = ter.Calls.load(tmp_path / "long")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert only.count == 30_000
    assert peak < (tmp_path / "long").stat().st_size / 2
