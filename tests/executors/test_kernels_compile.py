"""NVRTC compiles every kernel for every architecture, which takes no GPU."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.core import activations
from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.layout import Layout
from te_runtime.core.storage import Storage
from te_runtime.executors import nvrtc, watchdog
from te_runtime.ops.collective.op import GemmReduceScatter
from te_runtime.ops.collective.plain import AllReduce
from te_runtime.ops.moe.combine import Combine, Unsort
from te_runtime.ops.moe.route import Route, RouteGradient, Weighting
from te_runtime.ops.moe.sort import Sort
from te_runtime.ops.quantize.convert import Convert
from te_runtime.ops.quantize.groupwise import QuantizeGroupwise
from te_runtime.ops.quantize.norm import Normalize, NormGradient
from te_runtime.ops.quantize.op import Quantize
from te_runtime.ops.quantize.state import UpdateDelayed
from te_runtime.plans.prepare import build_program
from te_runtime.plans.spec import Spec
from te_runtime.steps.step import Kernel, Launch

BF16, F16, F32, E4M3, E5M2 = DType.BF16, DType.F16, DType.F32, DType.E4M3, DType.E5M2
ARCHS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
MATMUL = ((1,), (0,))
SCALAR = Layout.of((1,), F32)
ROW = Layout.of((64,), F32)
LARGE_NORM = {"x": Layout.of((4096, 4096), BF16), "gamma": Layout.of((4096,), F32)}
INDEX = Layout.of((64,), DType.I32)
PLACES = Layout.of((16, 4), DType.I32)
HALVES = Layout.of((64, 2, 64), BF16)
SWIGLU = activations.forward("silu", "stacked")
ONE = np.ones(1, np.float32)
INT4 = Storage("groupwise", packed=True, group_size=32)


def matrix(dtype, rows=64, columns=64):
    return Layout.of((rows, columns), dtype)


def sample(op, **arrays):
    return Spec.of(op, arrays)


def dense(dtype, mode=None, **options):
    operand = ter.Shape((64, 64), dtype, scaling_mode=mode)
    with ter.options(arch="sm_100" if mode == "nvfp4" else "sm_90"):
        return ter.plan_gemm(operand, operand, **options)._spec


def unpacked_fp4():
    operand = ter.Shape((64, 64), "e2m1", strides=(64, 1), scaling_mode="nvfp4")
    with ter.options(arch="sm_100"):
        return ter.plan_gemm(operand, operand, None, (1, 1))._spec


def grouped(dtype, rhs, tf32=True, **options):
    operands = ter.Shape((64, 64), dtype), ter.Shape(rhs, dtype)
    with ter.options(arch="sm_90", tf32=tf32):
        return ter.plan_grouped_gemm(*operands, ter.Shape((2,), "i32"), **options)._spec


def grouped_fp8(mode, rhs, **options):
    rows = ter.Shape((64, 64), "e5m2", scaling_mode=mode.replace("2d", "1d"))
    weights = ter.Shape(rhs, "e4m3", scaling_mode=mode)
    with ter.options(arch="sm_90"):
        return ter.plan_grouped_gemm(rows, weights, ter.Shape((2,), "i32"), **options)._spec


def by_groups(q_dtype, **options):
    op = Quantize(q_dtype, groups=2, colwise=True, **options)
    arrays = {"x": matrix(BF16, 64, 128)} | ({"grad": matrix(BF16)} if op.function else {})
    return sample(op, **arrays, group_sizes=Layout.of((2,), DType.I32))


def decoding(rows, dtype, *quantizer, **options):
    w = ter.quantize(ter.asarray(np.ones((256, 256)), dtype, "cpu"), ter.Quantizer(*quantizer))
    with ter.options(arch="sm_90"):
        x = ter.Shape((rows, 256), dtype)
        return ter.plan_gemm(x, w, implementation="hopper", **options)._spec


def gathered(spec, name="lhs_rows"):
    return Spec.of(spec.op, spec.inputs | {name: INDEX})


# A new kernel needs a row whose plan launches it.
SAMPLES = {
    "traced collective": sample(AllReduce(size=2, rank=0, traced=True), x=ROW),
    "current scaling": sample(Quantize(E4M3, True, True, -1, 0.0, False), x=matrix(BF16)),
    "delayed scaling": sample(
        Quantize(E5M2, True, True, -1, 0.0, False), x=matrix(F32), scale=SCALAR
    ),
    "recast": sample(
        Quantize(E4M3, True, True, recast=True, measurement="finite_amax"),
        x=matrix(BF16),
        scale=SCALAR,
    ),
    "grouped recast": sample(
        Quantize(E5M2, groups=2, colwise=True, function=activations.named("dswiglu"), recast=True),
        x=matrix(BF16, 64, 128),
        grad=matrix(BF16),
        group_sizes=Layout.of((2,), DType.I32),
        scale=Layout.of((2,), F32),
    ),
    "f16 transform": sample(
        Quantize(DType.E2M1, True, True, mode="nvfp4", hadamard=True), x=matrix(F16)
    ),
    "scale update": sample(
        UpdateDelayed(E4M3, 0.0, False, False),
        amax=SCALAR,
        scale=SCALAR,
        amax_history=Layout.of((16,), F32),
    ),
    "dequantize": sample(Convert(F16), x=matrix(E5M2), x_scale=SCALAR),
    "transposing cast": sample(Convert(BF16, Storage(rotation=1)), x=matrix(F32)),
    "fp8 transpose": dense("e4m3"),
    "alpha on the device": dense("f32", beta=2.0, c=ter.Shape((64, 64), "f32"), alpha=ONE),
    "separate epilogue": dense(
        "bf16",
        bias=ter.Shape((64,), "f32"),
        c=ter.Shape((64, 64), "f16"),
        activation="relu",
        return_aux=True,
        alpha=ONE,
        beta=1.0,
    ),
    "fused swiglu": dense("bf16", activation="swiglu", return_aux=True, implementation="hopper"),
    "fused reductions": dense(
        "bf16",
        epilogue=lambda acc: (np.tanh(acc), acc.sum(0), acc.max(1), acc.min()),
        implementation="hopper",
    ),
    **{
        f"fused {mode} cast": dense(
            "e4m3",
            activation="swiglu",
            out_quantizer=ter.Quantizer("e4m3", mode),
            fast_accum=True,
            implementation="hopper",
        )
        for mode in ("delayed", "block_1d")
    },
    "fused gradient": dense(
        "e4m3", activation="dgeglu", aux=ter.Shape((64, 128), "bf16"), implementation="hopper"
    ),
    **{
        f"{mode} blocks": sample(Quantize(q_dtype, True, True, mode=mode), x=matrix(dtype))
        for mode, q_dtype, dtype in (
            ("rowwise", E4M3, BF16),
            ("block_1d", E4M3, BF16),
            ("block_2d", E5M2, F32),
            ("mxfp8", E4M3, BF16),
            ("nvfp4_2d", DType.E2M1, F16),
        )
    },
    "nvfp4 gradients": sample(
        Quantize(DType.E2M1, True, True, mode="nvfp4", hadamard=True), x=matrix(BF16), seed=SCALAR
    ),
    "nvfp4 dequantize": sample(
        Convert(BF16, Storage("nvfp4", hadamard=True, rotation=1)),
        x=matrix(DType.U8),
        x_scale=matrix(E4M3, 64, 4),
    ),
    "nvfp4 product": dense("e2m1", "nvfp4", contracting_dims=(1, 1)),
    "swiglu": sample(Quantize(E4M3, True, True, function=SWIGLU), x=HALVES),
    "geglu gradient": sample(
        Quantize(
            E5M2,
            colwise=True,
            flatten_axis=1,
            function=activations.gradient(activations.forward("gelu", "stacked")),
            column_sums=True,
        ),
        x=HALVES,
        grad=matrix(BF16),
        scale=SCALAR,
    ),
    "norm": sample(
        Normalize(True, False, 0.0, ("rowwise", "amax"), E4M3),
        x=matrix(BF16),
        gamma=ROW,
        scale=SCALAR,
    ),
    "norm into blocks": sample(
        Quantize(E4M3, True, True, mode="mxfp8"), x=matrix(BF16), gamma=ROW, rsigma=ROW
    ),
    "large norm": sample(
        Normalize(True, False, 0.0, ("colwise", "amax"), E4M3), **LARGE_NORM, scale=SCALAR
    ),
    "large norm into blocks": sample(
        Quantize(E4M3, True, True, mode="mxfp8", norm="rmsnorm"), **LARGE_NORM
    ),
    "norm gradient": sample(
        NormGradient(False), x=matrix(BF16), grad=matrix(BF16), gamma=ROW, mu=ROW, rsigma=ROW
    ),
    "norm gradient of long rows": sample(
        NormGradient(False),
        **dict.fromkeys(("x", "grad"), matrix(BF16, 64, 16384)),
        gamma=Layout.of((16384,), F32),
        mu=ROW,
        rsigma=ROW,
    ),
    "mxfp4": sample(Quantize(DType.E2M1, True, True, mode="mxfp4"), x=matrix(BF16)),
    "fp4 that is not packed": unpacked_fp4(),
    "int4": sample(QuantizeGroupwise(DType.I4, INT4, True), x=matrix(BF16)),
    "int8": sample(QuantizeGroupwise(DType.I8, INT4._replace(packed=False), False), x=matrix(F16)),
    "int4 by an index": sample(
        Convert(F16, INT4._replace(indexed=True)),
        x=matrix(DType.U8, 64, 32),
        x_scale=matrix(F16, 64, 2),
        x_zero_points=matrix(DType.U8, 64, 2),
        x_group_index=INDEX,
    ),
    "int8 experts": sample(
        Convert(BF16, INT4._replace(packed=False, grouped=True, transposed=True)),
        x=Layout.of((2, 64, 64), DType.I8),
        x_scale=Layout.of((2, 64, 2), BF16),
    ),
    "mxfp4 weights": decoding(1, "bf16", "e2m1", "mxfp4", activation="swiglu"),
    "nvfp4 weights": decoding(64, "f16", "e2m1", "nvfp4"),
    "int4 weights": decoding(16384, "f16", "int4", "groupwise"),
    "fp8 weights": decoding(16384, "bf16", "e4m3", "block_2d"),
    "tall blocks": dense(
        "bf16", out_quantizer=ter.Quantizer("e4m3", "block_2d"), implementation="hopper"
    ),
    "e8m0 scales": sample(Convert(F32), x=matrix(DType.E8M0)),
    "routing": sample(Route(8), logits=matrix(BF16, 64, 128)),
    "routing by groups": sample(
        Route(8, Weighting(sigmoid=True), 4, 2), logits=matrix(F32), selection_bias=ROW
    ),
    "routing among the most experts": sample(
        Route(40, Weighting(normalize=False)), logits=matrix(F16, 64, 4096)
    ),
    "routing gradient": sample(
        RouteGradient(Weighting(normalize=False)),
        logits=matrix(BF16),
        experts=matrix(DType.I32, 64, 8),
        grad=matrix(F32, 64, 8),
    ),
    "sort": sample(Sort(8), experts=matrix(DType.I32, 4096, 2), weights=matrix(F32, 4096, 2)),
    "combine": sample(Combine(BF16), rows=matrix(BF16), places=PLACES),
    "unsort": sample(
        Unsort(), values=ROW, places=PLACES, bias=matrix(F32), grad=matrix(BF16), row_groups=INDEX
    ),
    "gathered rows": gathered(grouped("bf16", (2, 64, 64), activation="swiglu")),
    "fp8 blocks in halves": grouped_fp8("block_2d", (2, 64, 256), activation="swiglu"),
    "gathered along k": gathered(grouped("bf16", (64, 64), ragged="k")),
    "rhs gathered along k": gathered(grouped("bf16", (64, 64), ragged="k"), "rhs_rows"),
    "gathered by a copy": gathered(grouped("f32", (2, 64, 64))),
    "gathered by a cast": gathered(by_groups(E4M3, mode="block_1d"), "x_rows"),
    "sum of partials": sample(
        GemmReduceScatter(MATMUL, implementation="ring", size=4, rank=0),
        lhs=matrix(BF16),
        rhs=matrix(BF16),
        bias=Layout.of((64,), F32),
    ),
    "grouped forward": grouped("bf16", (2, 64, 64)),
    "grouped dgrad": grouped("f16", (2, 64, 64), transpose_rhs=True, out_dtype="f32"),
    "grouped wgrad": grouped("bf16", (64, 64), ragged="k"),
    "grouped on cuBLASLt": grouped("bf16", (2, 64, 64), implementation="cublaslt"),
    "grouped tf32": grouped("f32", (2, 64, 64)),
    "grouped float32": grouped("f32", (2, 64, 64), tf32=False),
    "grouped current scaling": by_groups(E4M3),
    "grouped row scales": by_groups(E4M3, mode="rowwise"),
    "grouped blocks": by_groups(E4M3, mode="block_2d"),
    "grouped swiglu gradient": by_groups(
        E4M3, mode="block_1d", function=activations.named("dswiglu"), column_sums=True
    ),
    "fp8 grouped, fast": grouped_fp8("rowwise", (2, 64, 64), fast_accum=True),
    "fp8 grouped, promoted": grouped_fp8("current", (2, 64, 64), out_dtype="f16", fast_accum=False),
    "fp8 grouped, blocks": grouped_fp8("block_2d", (2, 64, 64)),
    "fp8 grouped wgrad": grouped_fp8("block_1d", (64, 64), ragged="k", out_dtype="f32"),
    "fp8 grouped, dequantized": grouped_fp8("mxfp8", (64, 64), ragged="k"),
}


def kernels(spec, arch):
    program = build_program(spec, arch)
    variants = (
        program.variants
        if spec in (SAMPLES["grouped forward"], SAMPLES["fp8 grouped, blocks"])
        else ()
    )
    steps = [step for each in (program, *map(program.configured, variants)) for step in each.steps]
    return [step.launch(arch) for step in steps if isinstance(step, Kernel)]


def all_kernels(arch):
    def uses_fp8(spec):
        return any(layout.dtype.size == 1 for layout in (spec.inputs | spec.outputs).values())

    def runs(spec):
        needs_hopper = getattr(spec.op, "backend", None) == "hopper"
        return (arch.family.fp8 or not uses_fp8(spec)) and (
            arch.name == "sm_90" or not needs_hopper
        )

    launches = [watchdog.beat(0, 0)]  # the executor adds it to every plan that communicates
    launches += [each for spec in filter(runs, SAMPLES.values()) for each in kernels(spec, arch)]
    return list({(each.source, each.entry, each.generated): each for each in launches}.values())


@pytest.fixture
def _nvrtc():
    try:
        nvrtc.version()
    except ter.UnsupportedError as error:
        pytest.skip(str(error))


def test_the_samples_launch_every_kernel():
    definition = r"__global__\s+void\s+(?:__\w+__\s*\((?:[^()]|\([^()]*\))*\)\s*)*(\w+)"
    defined = set()
    for path in Path(ter.__file__).parent.rglob("*.cu"):
        text = re.sub("//.*", "", path.read_text())
        names = re.findall(definition, text)
        assert len(names) == text.count("__global__"), path
        defined.update((path, name) for name in names)
    launched = all_kernels(Arch.named("sm_90")) + all_kernels(Arch.named("sm_100"))
    assert defined == {(each.source, each.entry.partition("<")[0]) for each in launched}


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize(
    ("arch", "launch"),
    [
        pytest.param(arch, launch, id=f"{arch.name}-{launch.entry}")
        for arch in map(Arch.named, ARCHS)
        for launch in all_kernels(arch)
    ],
)
@pytest.mark.slow
def test_compiles(arch, launch):
    cubin, report = nvrtc.compile_kernel(launch, arch)
    assert cubin.image.startswith(b"\x7fELF")
    assert cubin.symbol.encode() in cubin.image
    if arch.name == "sm_90":
        # The memory-bound kernels trade a few spilled words for one more resident block.
        # How many depends on the compiler's version.
        # NVRTC 13.5 also spills some in the 40-register warps that fetch 1-D block scales for
        # both operands of a grouped product. Those run eight steps ahead of the multiplication.
        flags = ("kBlockScales", "kRowScales", "kColumnScales")
        has_1d_blocks = all(f"{flag} = true" in launch.generated for flag in flags)
        allowed = 48 if launch.source.parent.name == "quantize" or has_1d_blocks else 0
        # So do the warps that gather along K.
        allowed = max(
            allowed, 16 * bool(re.search("(?s)RaggedK = t.*Gathers.hs = t", launch.generated))
        )
        # And in the epilogue of a promoted product, outside its main loop.
        allowed = 64 if "PromotingMainloop, FusedStore" in launch.entry else allowed
        assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= allowed, report
        assert "Performance Loss" not in report  # as when wgmma instructions are serialised


def launch_of(source, entry="store<1>", generated=""):
    return Launch(source, entry, 1, 1, (), generated=generated)


@pytest.mark.usefixtures("_nvrtc")
class TestDiskCache:
    ARCH = Arch.named("sm_90")

    @pytest.fixture
    def source(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TE_RUNTIME_CACHE", str(tmp_path / "cache"))
        path = tmp_path / "store.cu"
        path.write_text("template <int N> __global__ void store(int* p) { *p = N; }")
        return path

    def test_a_kernel_is_compiled_once(self, source, monkeypatch):
        first = nvrtc.cached_kernel(launch_of(source), self.ARCH)
        monkeypatch.delattr(nvrtc, "compile_kernel")
        assert nvrtc.cached_kernel(launch_of(source), self.ARCH) == first

    def test_those_who_ask_at_once_share_one_compilation(self, source, monkeypatch):
        compile_kernel, calls = nvrtc.compile_kernel, []

        def slowly(*request):
            calls.append(time.sleep(0.2))
            return compile_kernel(*request)

        monkeypatch.setattr(nvrtc, "compile_kernel", slowly)
        with ThreadPoolExecutor(4) as pool:
            cubins = set(pool.map(partial(nvrtc.cached_kernel, launch_of(source)), [self.ARCH] * 4))
        assert len(cubins) == len(calls) == 1

    def test_entry_arch_and_source_each_have_their_own(self, source, tmp_path):
        edited = tmp_path / "edited" / source.name
        edited.parent.mkdir()
        edited.write_text(source.read_text().replace("= N", "= -N"))
        requests = [
            (launch_of(source), self.ARCH),
            (launch_of(source, "store<2>"), self.ARCH),
            (launch_of(source), Arch.named("sm_89")),
            (launch_of(edited), self.ARCH),
            *(
                (launch_of(source, "store<n>", f"constexpr int n = {n};"), self.ARCH)
                for n in (3, 4)
            ),
        ]
        assert len({nvrtc.cached_kernel(*request) for request in requests}) == len(requests)

    @pytest.mark.parametrize(
        "damage",
        [
            lambda content: b"",
            lambda content: content[: len(content) // 2],
            lambda content: content[:-1] + bytes([content[-1] ^ 1]),
            lambda content: np.random.default_rng(0).bytes(len(content)),
        ],
        ids=["empty", "truncated", "one bit", "noise"],
    )
    def test_a_damaged_file_is_rebuilt(self, source, tmp_path, damage):
        first = nvrtc.cached_kernel(launch_of(source), self.ARCH)
        (path,) = (tmp_path / "cache" / "kernels").iterdir()
        content = path.read_bytes()
        path.write_bytes(damage(content))
        assert nvrtc.cached_kernel(launch_of(source), self.ARCH) == first
        assert path.read_bytes() == content

    def test_a_cache_that_cannot_be_written(self, source, tmp_path):
        (tmp_path / "cache").write_text("a file where the folder should be")
        assert nvrtc.cached_kernel(launch_of(source), self.ARCH).image.startswith(b"\x7fELF")

    def test_a_compile_error_carries_the_log(self, source):
        with pytest.raises(ter.CudaError, match=r"(?s)absent.*undefined"):
            nvrtc.cached_kernel(launch_of(source, "absent"), self.ARCH)
