"""Narrow weights by 16-bit activations, which the Hopper kernel decodes in registers."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_runtime as ter
from te_runtime.core.dtypes import DType
from tests.ops.quantize.reference import held_by_bf16, varied
from tests.support import Embedded, activated, assert_close, codes, exact, normal, step_kinds

FORMATS = {
    "int4": ("int4", "groupwise", {}),
    "int4, zero points, 32": ("int4", "groupwise", {"zero_point": True, "group_size": 32}),
    "int4, 48": ("int4", "groupwise", {"group_size": 48}),
    "int4, whole rows": ("int4", "groupwise", {"group_size": 5001}),
    "int8, zero points, 256": ("int8", "groupwise", {"zero_point": True, "group_size": 256}),
    "mxfp4": ("e2m1", "mxfp4", {}),
    "nvfp4": ("e2m1", "nvfp4", {}),
    "nvfp4_2d": ("e2m1", "nvfp4_2d", {}),
    "fp8 tensor": ("e5m2", "current", {}),
    "fp8 channel": ("e4m3", "rowwise", {}),
    "fp8 block_1d": ("e4m3", "block_1d", {}),
    "fp8 block_2d": ("e4m3", "block_2d", {}),
    "mxfp8": ("e4m3", "mxfp8", {}),
}
KINDS = ["int4, zero points, 32", "mxfp4", "nvfp4", "fp8 channel", "fp8 block_2d"]


@pytest.fixture(autouse=True)
def _no_fallback():
    with ter.options(strict=True):
        yield


def weights(name, shape, device, dtype="bf16", groups=True):
    """[..., N, K], and its values, which do not depend on where the kernel applies the scales."""
    q_dtype, mode, options = FORMATS[name]
    groups = shape[0] if groups and len(shape) == 3 else None
    may_round = (mode, dtype) == ("groupwise", "bf16")
    wide = varied(1, shape, "bf16" if may_round else "f32", device)
    w = ter.quantize(wide, ter.Quantizer(q_dtype, mode, n_groups=groups, **options), usage="lhs")
    w = held_by_bf16(w, device) if may_round else w
    return w, exact(w.dequantize())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_edges(device, name, dtype):
    short = (1, 1, 1), (8, 136, 288), (9, 136, 288), (17, 131, 833), (50, 264, 1120)
    for m, n, k in (*short, (100, 136, 320), (700, 392, 576)):
        (w, values), x = weights(name, (n, k), device, dtype), normal(0, (m, k), dtype, device)
        assert_close(ter.gemm(x, w, None, (1, 1), out_dtype="f32"), exact(x) @ values.T)
    assert_close(ter.gemm(x, w.T), exact(x) @ values.T)


@pytest.mark.parametrize(("scale", "most_rows"), [("bf16", 64), ("f32", 128)])
def test_few_rows_scale_their_sums_and_more_rows_round_the_weights(device, scale, most_rows):
    w = ter.quantize(varied(1, (136, 640), scale, device), ter.Quantizer("int4", "groupwise"))
    unrounded = w._replace(_dq_dtype=DType.F32).dequantize()
    for m in (3, most_rows):
        x = normal(0, (m, 640), "bf16", device)
        assert "scaling each block's sum" in ter.plan_gemm(x, w, None, (1, 1)).explain()
        y = ter.gemm(x, w, None, (1, 1), out_dtype="f32")
        assert_close(y, exact(x) @ exact(unrounded).T)
    x = normal(0, (most_rows + 1, 640), "bf16", device)
    assert "scaling each" not in ter.plan_gemm(x, w, None, (1, 1)).explain()
    expected = exact(x) @ exact(ter.asarray(exact(unrounded), "bf16")).T
    y = ter.gemm(x, w, None, (1, 1), out_dtype="f32")
    assert_close(y, expected, noise=2e-5 if scale == "bf16" else 1e-3)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("m", "k"), [(3, 352), (40, 352), (300, 352), (5, 4000)])
def test_epilogues(device, name, m, k):
    (w, values), x = weights(name, (400, k), device), normal(0, (m, k), "bf16", device)
    bias, c = normal(2, (400,), "bf16", device), normal(3, (m, 400), "f32", device)
    terms = {"alpha": 0.25, "beta": 2.0, "c": c, "out_dtype": "f32"}
    acc = 0.25 * exact(x) @ values.T + 2 * exact(c) + exact(bias)
    assert_close(ter.gemm(x, w.T, bias, **terms), acc)
    assert_close(ter.gemm(x, w.T, bias, activation="reglu", **terms), activated("reglu", acc))
    paired = ter.gemm(x, w.T, bias, epilogue=lambda a: a[..., 0::2] - a[..., 1::2], **terms)
    assert_close(paired, acc[:, 0::2] - acc[:, 1::2])
    assert_close(ter.gemm(x, w.T, bias, epilogue=lambda a: a.max(0), **terms), acc.max(0))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("sizes", "k"),
    [([3, 0, 1, 9], 288), ([1, 0, 2, 0], 4096), ([70, 0, 1, 45], 288), ([600, 0, 1, 77], 288)],
    ids=str,
)
def test_grouped_edges(device, name, sizes, k):
    w, values = weights(name, (4, 272, k), device)
    x = normal(0, (sum(sizes) + 2, k), "bf16", device)
    *parts, spare = np.split(exact(x), np.cumsum(sizes))
    acc = np.concatenate(
        [*(a @ b.T for a, b in zip(parts, values, strict=True)), 0 * spare[:, :272]]
    )
    assert_close(ter.grouped_gemm(x, w, sizes, transpose_rhs=True), acc)
    assert_close(ter.grouped_gemm(x, w.T, sizes, activation="reglu"), activated("reglu", acc))


@pytest.mark.parametrize("name", ["mxfp4", "fp8 block_2d"])
def test_a_mixture_of_experts(device, name):
    (w1, a), (w2, b) = (weights(name, shape, device) for shape in ((6, 192, 160), (6, 160, 96)))
    x = normal(0, (9, 160), "bf16", device)
    experts, shares = ter.route(normal(2, (9, 6), "f32", device), 2)
    y = ter.moe(x, experts, shares, w1, w2, transpose_kernels=True)
    chosen = ter.to_numpy(experts)
    hidden = activated("swiglu", np.einsum("tk,tjnk->tjn", exact(x), a[chosen]))
    assert_close(y, np.einsum("tj,tjk,tjnk->tn", exact(shares), hidden, b[chosen]), noise=1e-2)


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_and_several_axes(device, name):
    w, values = weights(name, (2, 128, 256), device, groups=False)
    x = normal(0, (2, 3, 7, 256), "bf16", device)
    batched = ter.gemm(x, w, None, (3, 2), batch_dims=(0, 0), out_dtype="f32")
    assert_close(batched, np.einsum("bijk,bnk->bijn", exact(x), values))
    assert_close(ter.gemm(x, w, None, (3, 2)), np.einsum("bijk,cnk->bijcn", exact(x), values))


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("code", ["e4m3", "e5m2", "int8", "uint8"])
def test_every_byte_is_decoded_exactly(device, dtype, code):
    kind = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}.get(code, code)
    data = np.diag(np.arange(256, dtype=np.uint8)).view(kind)
    values = data.astype(np.float64) - 128 * (code == "uint8")
    scales, mode = np.ones((256, 1), np.float32), "groupwise" if "int" in code else "rowwise"
    size = {"group_size": 256} if "int" in code else {}
    w = ter.ScaledTensor(*(ter.asarray(a, device=device) for a in (data, scales)), mode, **size)
    y = ter.gemm(ter.asarray(np.ones((1, 256)), dtype, device), w.T, out_dtype="f32")
    assert_array_equal(exact(y)[0], values.sum(1))


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_scales_of_any_size_and_strides(device, dtype):
    exponents = np.arange(6, 250, dtype=np.uint8).repeat(2).reshape(-1, 2)
    exponents[-1, 0] = 255
    scales = Embedded(exponents, device, order=(1, 0), steps=(-1, 3), offset=1).array
    data = Embedded(np.full((244, 32), 0x97, np.uint8), device, padding=3).array  # 6, then -0.5
    w = ter.ScaledTensor(data, scales, "mxfp4", packed=True)
    for m in (2, 20):
        y = ter.gemm(ter.asarray(np.ones((m, 64)) / 64, dtype, device), w.T, out_dtype="f32")
        assert_array_equal(exact(y)[1], [*2.75 * 2.0 ** np.arange(-121, 122), np.nan])


@pytest.mark.parametrize("name", ["int4", "fp8 block_2d"])
def test_a_rows_bits_do_not_depend_on_m_under_batch_invariance(device, name):
    w, x = weights(name, (136, 2048), device)[0], normal(0, (4200, 2048), "bf16", device)
    terms = {"bias": normal(2, (136,), "bf16", device), "alpha": 0.3, "out_dtype": "f32"}
    with ter.options(batch_invariant=True):
        rows = [codes(ter.gemm(x[:m], w.T, **terms)[0]) for m in (1, 40, 80, 200, 4200)]
    assert_array_equal(rows[1:], [rows[0]] * 4)


def test_every_variant(device):
    (w, values), x = weights("nvfp4", (392, 1088), device), normal(0, (333, 1088), "bf16", device)
    algorithms = ter.plan_gemm(x, w.T).algorithms
    assert len(algorithms) == 4
    for algorithm in algorithms:
        assert_close(ter.plan_gemm(x, w.T, algorithm=algorithm)(x, w.T), exact(x) @ values.T)


def plan_for(m, n=1024, k=8192, **options):
    w = ter.Shape((n, k), "e4m3", scaling_mode="rowwise")
    with ter.options(arch="sm_90"):
        return ter.plan_gemm(ter.Shape((m, k), "bf16"), w, None, (1, 1), **options)


def test_few_rows_split_k_and_many_dequantize():
    assert step_kinds(plan_for(1)) == ["DecodingProduct", "SeparateEpilogue"]
    assert "K split in" in plan_for(1).explain()
    assert step_kinds(plan_for(1, n=16384, activation="swiglu")) == ["DecodingProduct"]
    assert "Matmul" in step_kinds(plan_for(8192))
    assert step_kinds(plan_for(8192, implementation="hopper")) == ["DecodingProduct"]


@pytest.mark.parametrize(
    ("options", "axes", "reason"),
    [({"group_size": 24}, (1, 1), "no multiples of 16"), ({}, (1, 0), "do not run along")],
)
def test_what_is_dequantized_says_why(options, axes, reason):
    q, x = ter.Quantizer("int4", "groupwise", **options), normal(0, (4, 96), "bf16", "cpu")
    w = ter.quantize(varied(1, (96, 96)), q, usage="rhs_trans")
    with ter.options(strict=False):
        assert reason in ter.plan_gemm(x, w, None, axes).explain()
    with pytest.raises(ter.UnsupportedError, match="strict"):
        ter.gemm(x, w, None, axes)


def test_reordered_columns_cannot_be_cut():
    pytest.importorskip("te_runtime.jax")
    jax = pytest.importorskip("jax")
    data, scales = np.zeros((8, 64), np.int8), np.ones((8, 2), np.float32)
    w = ter.ScaledTensor(data, scales, "groupwise", group_size=32, positions=np.arange(64)[::-1])
    half = jax.tree.map(lambda a: a[..., : a.shape[-1] // 2], w)
    with pytest.raises(ValueError, match="32 of 64 columns"):
        ter.gemm(normal(0, (2, 32), "bf16", "cpu"), half.T)
