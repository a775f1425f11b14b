"""What only a GPU shows: sizes that the host never reads, graphs, and what gets compiled."""

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.executors import nvrtc
from tests.ops.grouped.reference import FORMS, IMPLEMENTATIONS, grouped_product, operands
from tests.support import assert_close, exact, normal, poisoned_gpu_memory

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _poison():
    with poisoned_gpu_memory():
        yield


@pytest.mark.parametrize(("implementation", "ragged"), FORMS)
@pytest.mark.parametrize(
    ("sizes", "clamped"), [([40, 40], [40, 24]), ([-1, 65], [0, 64]), ([2**62, 2**62], [64, 0])]
)
def test_device_sizes_are_clamped(implementation, ragged, sizes, clamped):
    lhs, rhs = operands(ragged, 64, 32, 48, 2, "cuda")
    given = ter.asarray(np.array(sizes), device="cuda")
    out = ter.grouped_gemm(lhs, rhs, given, ragged=ragged, implementation=implementation)
    assert_close(out, grouped_product(lhs, rhs, clamped, ragged=ragged))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_graph_follows_new_sizes(implementation):
    import cupy

    x, w = operands("m", 256, 128, 192, 4, "cuda")
    dy, sizes = normal(3, (256, 192), "bf16", "cuda"), ter.asarray(np.full(4, 64, np.int32))

    def layer():
        return (
            ter.grouped_gemm(x, w, sizes, implementation=implementation),
            ter.grouped_gemm(dy, w, sizes, transpose_rhs=True, implementation=implementation),
            ter.grouped_gemm(
                x,
                dy,
                sizes,
                ragged="k",
                implementation=implementation.replace("cublaslt", "hopper"),
            ),
        )

    layer()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y, dx, dw = layer()
        graph = stream.end_capture()
        new = [0, 200, 1, 55]
        sizes.set(np.array(new, np.int32), stream)
        for _ in range(5):
            graph.launch(stream)
        stream.synchronize()
    assert_close(y, grouped_product(x, w, new))
    assert_close(dx, grouped_product(dy, w.transpose(0, 2, 1), new))
    assert_close(dw, grouped_product(x, dy, new, ragged="k"))


@pytest.mark.parametrize("ragged", "mk")
def test_new_row_counts_compile_nothing(monkeypatch, ragged):
    ter.grouped_gemm(*operands(ragged, 4096, 64, 64, 2, "cuda"), [1, 2], ragged=ragged)
    monkeypatch.setattr(nvrtc, "cached_kernel", lambda *_: pytest.fail("a kernel was loaded"))
    for rows in (1, 77, 20000):
        lhs, rhs = operands(ragged, rows, 64, 64, 2, "cuda")
        sizes = [rows // 3, rows - rows // 3]
        out = ter.grouped_gemm(lhs, rhs, sizes, ragged=ragged)
        assert_close(out, grouped_product(lhs, rhs, sizes, ragged=ragged))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_the_last_expert_lies_beyond_2_to_the_31(implementation):
    import cupy

    bits = cupy.zeros((64, 4096, 14336), np.uint16)
    x, last = normal(1, (40, 4096), "bf16", "cuda"), normal(2, (4096, 64), "bf16", "cuda")
    bits[-1, :, -64:] = last.view(np.uint16)
    sizes = [0] * 63 + [40]
    y = ter.grouped_gemm(x, bits.view(x.dtype), sizes, implementation=implementation)
    assert_close(y[:, -64:], exact(x) @ exact(last))
    if implementation != "cublaslt":
        options = {"ragged": "k", "out": bits.view(x.dtype), "implementation": implementation}
        dw = ter.grouped_gemm(x, y, sizes, **options)
        assert_close(dw[-1, :, -64:], exact(x).T @ exact(y[:, -64:]))


def test_autotune_stores_a_variant_that_plain_calls_use():
    lhs, rhs = operands("m", 600, 256, 264, 3, "cuda")
    sizes = [500, 0, 100]
    tuned = ter.plan_grouped_gemm(lhs, rhs, sizes).autotune()
    fresh = ter.plan_grouped_gemm(lhs, rhs, sizes)
    assert fresh.algorithm == tuned.algorithm
    assert "tuned" in fresh.explain()
    assert_close(tuned(lhs, rhs, sizes), grouped_product(lhs, rhs, sizes))


def test_host_sizes_outlive_the_call_on_a_given_stream():
    import cupy

    x, w = operands("m", 64, 32, 32, 2, "cuda")
    big, stream = normal(3, (4096, 4096), "bf16", "cuda"), cupy.cuda.Stream(non_blocking=True)
    ter.grouped_gemm(x, w, [1, 1])
    spent = ter.gemm(big, big)
    cupy.cuda.Device().synchronize()
    for _ in range(200):
        ter.gemm(big, big, out=spent, stream=stream)
    all_sizes = ([64, 0], [0, 64])
    results = [ter.grouped_gemm(x, w, sizes, stream=stream) for sizes in all_sizes]
    stream.synchronize()
    for result, sizes in zip(results, all_sizes, strict=True):
        assert_close(result, grouped_product(x, w, sizes))


@pytest.mark.parametrize("mode", ["current", "rowwise", "block_2d"])
def test_a_graph_of_an_fp8_layer_follows_new_sizes(mode):
    import cupy

    x, w = operands("m", 256, 128, 192, 4, "cuda")
    dy, sizes = normal(3, (256, 192), "bf16", "cuda"), ter.asarray(np.full(4, 64, np.int32))
    q = ter.QuantizerSet.create(mode, n_groups=4)

    def layer():
        x8, w8 = ter.quantize(x, q.x, group_sizes=sizes), ter.quantize(w, q.kernel)
        dy8 = ter.quantize(dy, q.dgrad, group_sizes=sizes)
        return (
            ter.grouped_gemm(x8, w8, sizes),
            ter.grouped_gemm(dy8, w8, sizes, transpose_rhs=True),
            ter.grouped_gemm(x8, dy8, sizes, ragged="k"),
        )

    layer()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        replayed = layer()
        graph = stream.end_capture()
        sizes.set(np.array([0, 200, 1, 55], np.int32), stream)
        for _ in range(5):
            graph.launch(stream)
        stream.synchronize()
    for result, expected in zip(replayed, layer(), strict=True):
        np.testing.assert_array_equal(exact(result), exact(expected))
    assert not exact(replayed[2])[0].any()


@pytest.mark.parametrize("mode", ["current", "block_1d"])
@pytest.mark.parametrize("ragged", "mk")
@pytest.mark.parametrize(("sizes", "clamped"), [([40, 40], [40, 24]), ([-1, 65], [0, 64])])
def test_device_sizes_are_clamped_in_fp8(mode, ragged, sizes, clamped):
    def product(sizes):
        q, pair = ter.Quantizer("e4m3", mode), operands(ragged, 64, 32, 48, 2, "cuda")
        quantized = (ter.quantize(x, q, group_sizes=sizes) for x in pair)
        return exact(ter.grouped_gemm(*quantized, sizes, ragged=ragged))

    result = product(ter.asarray(np.array(sizes), device="cuda"))
    assert np.isfinite(result).all()
    np.testing.assert_array_equal(result, product(clamped))


@pytest.mark.parametrize("algorithm", [0, 4])
def test_tiles_of_different_depths_while_scales_crowd_the_loads(algorithm):
    """A warp that read its tile too late would take another's, and write nothing or hang."""
    sizes = np.random.default_rng(0).integers(1, 500, 48).tolist()
    q = ter.Quantizer("e4m3", "block_1d", n_groups=len(sizes))
    x = ter.quantize(normal(1, (sum(sizes), 2048), "bf16", "cuda"), q, group_sizes=sizes)
    on_device = ter.asarray(np.array(sizes, np.int32), device="cuda")
    plan = ter.plan_grouped_gemm(x, x, on_device, ragged="k", out_dtype="f16", algorithm=algorithm)
    first = plan(x, x, on_device)
    assert all((plan(x, x, on_device) == first).all() for _ in range(200))


def test_the_last_fp8_expert_lies_beyond_2_to_the_31():
    import cupy

    bits = cupy.zeros((64, 4096, 14336), np.uint16)
    x, last = normal(1, (40, 4096), "bf16", "cuda"), normal(2, (4096, 128), "bf16", "cuda")
    bits[-1, :, -128:] = last.view(np.uint16)
    q, sizes = ter.QuantizerSet.create("block_2d", n_groups=64), [0] * 63 + [40]
    x8 = ter.quantize(x, q.x, group_sizes=sizes)
    y = ter.grouped_gemm(x8, ter.quantize(bits.view(x.dtype), q.kernel, usage="rhs"), sizes)
    alone = ter.quantize(last, ter.Quantizer("e4m3", "block_2d")).dequantize()
    assert_close(y[:, -128:], exact(x8.dequantize()) @ exact(alone), noise=2e-3)
