"""An out_quantizer gives the bytes of quantizing the float32 result, fused or not."""

import numpy as np
import pytest

import te_runtime as ter
from tests.ops.epilogues.support import operands, values
from tests.ops.quantize.reference import quantizer
from tests.support import codes, exact


def assert_same(fused, expected):
    np.testing.assert_array_equal(codes(fused.data), codes(expected.data))
    for name in ("scale_inv", "amax"):
        np.testing.assert_array_equal(exact(getattr(fused, name)), exact(getattr(expected, name)))


def case(activation, m, n, device):
    aux = values(3, (m, 2 * n), device=device) if activation == "dreglu" else None
    return {"activation": activation, "aux": aux}


ACTIVATIONS = pytest.mark.parametrize("activation", [None, "reglu", "dreglu"])
FUSED_MODES = pytest.mark.parametrize("mode", ["delayed", "block_1d", "block_2d"])


@ACTIVATIONS
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
@FUSED_MODES
def test_dense_edges(device, activation, dtype, mode):
    n = {None: 328, "reglu": 656, "dreglu": 384}[activation]
    x, w, _ = operands(777, n, dtype=dtype, device=device)
    options = case(activation, 777, n, device) | {"implementation": "hopper"}
    wide, q = ter.gemm(x, w, out_dtype="f32", **options), ter.Quantizer("e4m3", mode)
    for _ in range(2):  # a delayed scale is badly off at first
        fused = ter.gemm(x, w, out_quantizer=q, **options)
        assert_same(fused, ter.quantize(wide, q, usage="lhs"))
        q = q.update(fused.amax) if mode == "delayed" else q
    assert "separate" not in ter.plan_gemm(x, w, out_quantizer=q, **options).explain()


@FUSED_MODES
@pytest.mark.parametrize("ragged", "mk")
def test_grouped_edges(device, mode, ragged):
    sizes, x = [300, 0, 1, 77], values(1, (390, 32), device=device)
    rhs = values(2, (4, 32, 528) if ragged == "m" else (390, 528), device=device)
    q, options = ter.Quantizer("e4m3", mode, n_groups=4), {"activation": "reglu", "ragged": ragged}
    wide = ter.grouped_gemm(x, rhs, sizes, out_dtype="f32", **options)
    expected = ter.quantize(wide, q, usage="lhs", group_sizes=sizes if ragged == "m" else None)
    assert_same(ter.grouped_gemm(x, rhs, sizes, out_quantizer=q, **options), expected)
    plan = ter.plan_grouped_gemm(x, rhs, sizes, out_quantizer=q, **options)
    assert "separate" not in plan.explain()


@pytest.mark.parametrize("rows", [256, 200])
def test_tall_blocks_of_a_batch(device, rows):
    x, w = values(1, (3, rows, 32), device=device), values(2, (3, 32, 264), device=device)
    options = {"contracting_dims": (2, 1), "batch_dims": (0, 0), "implementation": "hopper"}
    wide, q = ter.gemm(x, w, out_dtype="f32", **options), quantizer("block_2d")
    assert_same(ter.gemm(x, w, out_quantizer=q, **options), ter.quantize(wide, q, usage="lhs"))
    explained = ter.plan_gemm(x, w, out_quantizer=q, **options).explain()
    assert ("straddle" in explained) == (rows == 200)


@pytest.mark.parametrize("mode", ["current", "rowwise", "mxfp8", "nvfp4"])
def test_the_other_modes_follow_the_kernel(device, mode):
    (x, w, _), q = operands(130, 320, device=device), quantizer(mode)
    wide = ter.gemm(x, w, activation="reglu", out_dtype="f32")
    fused = ter.gemm(x, w, activation="reglu", out_quantizer=q)
    assert_same(fused, ter.quantize(wide, q, usage="lhs"))


@FUSED_MODES
def test_an_infinity_spoils_no_other_value(device, mode):
    def function(acc, term):
        return acc + term, acc.sum(-1), acc.sum(0)

    x, w, acc = operands(40, 256, device=device)
    term, q = np.zeros((40, 256), np.float32), ter.Quantizer("e4m3", mode)
    term[3, 5] = np.inf
    options = {"epilogue": function, "epilogue_args": [ter.asarray(term, "f32", device)]}
    fused, sums, column_sums = ter.gemm(x, w, out_quantizer=q, implementation="hopper", **options)
    assert_same(fused, ter.quantize(ter.asarray(acc + term, "f32", device), q, usage="lhs"))
    np.testing.assert_array_equal(exact(sums), acc.sum(-1))
    np.testing.assert_array_equal(exact(column_sums), acc.sum(0))
