"""Packed codes, integer weights, and the scales that checkpoints have."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_runtime as ter
from tests.ops.quantize.reference import held_by_bf16, quantizer, varied
from tests.support import assert_close, codes, exact

E8M0 = ml_dtypes.float8_e8m0fnu


def integers(dtype="int4", **options):
    return ter.Quantizer(dtype, "groupwise", **options)


def packed(values):
    even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return (even[..., ::2] + 16 * even[..., 1::2]).astype(np.uint8)


def on(device, *arrays):
    return [ter.asarray(array, device=device) for array in arrays]


def ones(rows, columns, device, dtype="bf16"):
    return ter.asarray(np.ones((rows, columns)), dtype, device)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(256, 384), (131, 77), (1, 1), (3, 5, 34), (0, 7)], ids=str)
def test_two_codes_share_a_byte(device, mode, shape):
    t = ter.quantize(varied(0, shape, "bf16", device), quantizer(mode))
    for copy in (t.rowwise, t.colwise):
        assert copy.shape == shape and copy.packed != (copy is t.colwise and len(shape) == 3)
        if copy.packed:
            assert_array_equal(ter.to_numpy(copy.data), packed(codes(copy.codes)))


@pytest.mark.parametrize("q", [quantizer("mxfp4"), quantizer("nvfp4"), integers(zero_point=True)])
def test_a_4_bit_weight_takes_little_over_a_quarter(q):
    weight = varied(0, (256, 512))
    w = ter.quantize(weight, q, usage="rhs_trans")
    assert 0.25 < w.nbytes / weight.nbytes < 0.29 and w.T.nbytes == w.nbytes
    assert ter.quantize(weight, q).nbytes == 2 * w.nbytes


@pytest.mark.parametrize(("dtype", "steps"), [("int4", 15), ("int8", 255)])
@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("size", [7, 32, 256, 1000])
def test_integers_are_within_half_a_step(device, dtype, steps, zero_point, size):
    weight = varied(0, (131, 301), "f32", device)
    t = ter.quantize(weight, integers(dtype, group_size=size, zero_point=zero_point))
    for copy, values in ((t.rowwise, exact(weight)), (t.colwise.T, exact(weight).T)):
        starts = np.arange(0, values.shape[1], size)
        low, high = (np.maximum.reduceat(x, starts, 1).clip(0) for x in (-values, values))
        step = (low + high) / steps if zero_point else np.maximum(low, high) / (steps // 2)
        np.testing.assert_allclose(exact(copy.scale_inv), step, 1e-6)
        error = abs(exact(copy.dequantize()) - values)
        assert (np.maximum.reduceat(error, starts, 1) <= 0.5001 * step).all()


@pytest.mark.parametrize("zero_point", [False, True])
def test_integer_blocks_that_are_zero_or_not_finite(device, zero_point):
    weight = np.array([[0, 0, 1, np.inf, np.nan, 1, -3e38, 1e38]])
    q = integers(group_size=2, zero_point=zero_point)
    values = exact(ter.quantize(ter.asarray(weight, "bf16", device), q).dequantize())[0]
    assert not values[:2].any() and np.isnan(values[2:6]).all()
    np.testing.assert_allclose(values[6:], weight[0, 6:], atol=2.2e37)


@pytest.mark.parametrize("size", [32, 100, 128, 256, 301])
@pytest.mark.parametrize("shuffled", [False, True])
def test_packed_integers_from_elsewhere(device, size, shuffled):
    rng, blocks = np.random.default_rng(0), np.arange(301) // size
    index = rng.permutation(blocks).astype(np.int32) if shuffled else blocks
    values, zeros = (rng.integers(0, 16, (130, n), np.uint8) for n in (301, blocks[-1] + 1))
    scales = rng.standard_normal(zeros.shape).astype(np.float16)
    w = ter.ScaledTensor(
        *on(device, packed(values), scales),
        "groupwise",
        packed=True,
        columns=301,
        zero_points=zeros,
        group_size=size,
        group_index=index if shuffled else None,
        dq_dtype="f32",
    )
    expected = (values.astype(float) - zeros[:, index]) * scales[:, index]
    assert_array_equal(exact(w.dequantize()), expected)
    assert_array_equal(exact(w.T.dequantize()), expected.T)
    x = varied(1, (5, 301), "bf16", device)
    assert_close(ter.gemm(x, w.T, out_dtype="f32"), exact(x) @ expected.T, noise=6e-3)


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 128), (ml_dtypes.int4, 0)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_default_zero_point(dtype, zero, axis):
    values = np.arange(-7, 8).reshape(3, 5)
    scales = np.full((1, 5) if axis == 0 else (3, 1), 2, np.float32)
    w = ter.ScaledTensor((values + zero).astype(dtype), scales, "groupwise", axis=axis)
    assert_array_equal(exact(w.dequantize()), 2 * values)


def test_an_index_of_no_block(device):
    data, scales = on(device, np.ones((2, 4), np.int8), np.ones((2, 2), np.float32))
    index = ter.asarray(np.array([0, 1, 1, 0], np.int32), device=device)
    w = ter.ScaledTensor(data, scales, "groupwise", group_size=2, group_index=index)
    index[1], index[2] = -1, 2
    assert np.isnan(exact(w.dequantize())[0]).tolist() == [False, True, True, False]


@pytest.mark.parametrize("rows", [1, 7, 64])
def test_no_sum_is_in_16_bits(device, rows):
    data, zeros = np.full((8, 512), 0x77, np.uint8), np.zeros((8, 8), np.uint8)
    scales = np.full((8, 8), 2.0**-10, np.float16)
    w = ter.ScaledTensor(*on(device, data, scales), "groupwise", packed=True, zero_points=zeros)
    x = ter.asarray(np.full((rows, 1024), 100), "f16", device)
    assert (exact(ter.gemm(x, w.T)) == 700).all()


@pytest.mark.parametrize("dtype", [np.uint8, E8M0])
def test_e8m0_scales(device, dtype):
    scales = np.array([[120, 125, 127, 130, 140]], np.uint8).view(dtype)
    w = ter.ScaledTensor(
        *on(device, np.full((1, 80), 0x22, np.uint8), scales), "mxfp4", packed=True
    )
    assert exact(ter.gemm(ones(1, 160, device), w.T, out_dtype="f32")) == 262440.25


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, E8M0])
@pytest.mark.parametrize(
    ("mode", "shape"), [("current", (1,)), ("rowwise", (32, 1)), ("block_2d", (1, 1))]
)
def test_narrow_scales_of_fp8_weights(device, dtype, mode, shape):
    scales = ter.asarray(np.full(shape, 0.25).astype(dtype), device=device)
    w = ter.ScaledTensor(ones(32, 128, device, "e4m3"), scales, mode)
    x = ter.quantize(ones(16, 128, device), quantizer("block_1d" if "block" in mode else "current"))
    with ter.options(strict=True):
        assert (exact(ter.gemm(x, w, None, (1, 1))) == 32).all()


@pytest.mark.parametrize("usage", ["rhs", "rhs_trans"])
@pytest.mark.parametrize(
    "q", [quantizer("mxfp4", n_groups=3), integers(n_groups=3, group_size=32, zero_point=True)]
)
def test_a_stack_of_experts(device, q, usage):
    weight, sizes = varied(0, (3, 135, 70), "bf16", device), [4, 0, 9]
    w = ter.quantize(weight, q, usage=usage)
    alone = ter.quantize(weight[2], q._replace(n_groups=None), usage=usage)
    assert_array_equal(exact(w.dequantize())[2], exact(alone.dequantize()))
    w = held_by_bf16(w, device) if q.group_size else w
    values, x = exact(w.dequantize()), varied(1, (13, 70), "bf16", device)
    expected = np.concatenate([exact(x)[:4] @ values[0].T, exact(x)[4:] @ values[2].T])
    assert_close(ter.grouped_gemm(x, w, sizes, transpose_rhs=True), expected)
    assert_close(ter.grouped_gemm(x, w.T, sizes), expected)


@pytest.mark.parametrize("mode", ["current", "rowwise", "block_2d", "nvfp4"])
def test_t_swaps_the_copies(mode):
    x, w = (ter.quantize(varied(i, (48, 160)), quantizer(mode)) for i in (0, 1))
    assert w.T.shape == (160, 48) and w.T.colwise.data is not None
    assert np.shares_memory(w.T.colwise.data, w.data)
    assert_array_equal(ter.gemm(x, w.T), ter.gemm(x, w, None, (1, 1)))
    assert_array_equal(w.T.T.dequantize(), w.dequantize())


@pytest.mark.parametrize("columns", [64, 33])
def test_a_product_writes_packed_codes(device, columns):
    x, w = ones(5, 16, device), varied(0, (16, columns), "e4m3", device)
    fused = ter.gemm(x, w, out_quantizer=quantizer("mxfp4"))
    apart = ter.quantize(ter.gemm(x, w, out_dtype="f32"), quantizer("mxfp4"))
    assert fused.shape == (5, columns)
    assert_array_equal(ter.to_numpy(fused.data), ter.to_numpy(apart.data))


@pytest.mark.parametrize("mode", ["rowwise", "mxfp4", "nvfp4"])
def test_a_scalar_product_is_quantized_as_one_element(mode):
    a = ter.asarray([1, 1, 2], "bf16", "cpu")
    np.testing.assert_allclose(
        exact(ter.gemm(a, a, out_quantizer=quantizer(mode)).dequantize()), [6]
    )


def test_plans_and_pickles():
    q = pickle.loads(pickle.dumps(integers(group_size=32, zero_point=True)))
    assert (q.group_size, q.zero_point) == (32, True)
    x, w = varied(0, (4, 256)), ter.quantize(varied(1, (8, 256)), integers(), usage="rhs_trans")
    plan = ter.plan_gemm(x, ter.Shape((8, 256), "int4", scaling_mode="groupwise"), None, (1, 1))
    assert_array_equal(plan(x, pickle.loads(pickle.dumps(w))), ter.gemm(x, w.T))


def test_other_gpus_need_no_fp8_for_integers():
    with ter.options(arch="sm_80"):
        w = ter.quantize(ones(8, 64, "cpu") * 7, integers())
        assert (ter.gemm(ones(2, 64, "cpu"), w.T) == 448).all()


BYTES, ONE = np.zeros((2, 16), np.uint8), np.ones((2, 1), np.float32)


@pytest.mark.parametrize(
    ("scales", "mode", "options", "message"),
    [
        (BYTES[:, :2], "nvfp4", {}, "pass packed=True"),
        (ONE, "rowwise", {"packed": True}, "packed is for 4-bit"),
        (ONE, "rowwise", {}, "integers need scaling_mode='groupwise'"),
        (ONE, "groupwise", {"packed": True, "columns": 30}, "16 bytes in each row"),
        (ONE, "groupwise", {"columns": 16}, "columns is for packed"),
        (ONE, "groupwise", {"packed": True, "axis": 0}, "use T"),
        (ONE, "groupwise", {"group_size": 0}, "group_size is 0"),
        (ONE, "groupwise", {"group_size": 8}, r"scales of shape \(2, 2\)"),
        (ONE, "groupwise", {"zero_points": BYTES}, "one value for each scale"),
        (ONE, "groupwise", {"group_index": np.ones(16, np.int32)}, "one of the 1 blocks"),
        (ONE, "groupwise", {"positions": np.ones(16, np.int32)}, "each of data's columns once"),
        (BYTES[:, :1], "mxfp4", {"zero_points": ONE}, "zero_points is for 'groupwise'"),
    ],
)
def test_what_cannot_be_wrapped(scales, mode, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ter.ScaledTensor(BYTES, scales, mode, **options)


def test_integers_are_for_weights_alone():
    x = varied(0, (8, 8))
    for call in (
        lambda: ter.gemm(x, x, out_quantizer=integers()),
        lambda: ter.normalize(x, x[0], x[0], quantizer=integers()),
        lambda: ter.quantize(x, integers(), group_sizes=[8]),
    ):
        with pytest.raises(ValueError, match="for weights"):
            call()
