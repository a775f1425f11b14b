"""Norms that measure and cast in one pass, against the same norm followed by `quantize`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_runtime as ter
from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.layout import Layout
from te_runtime.ops.quantize import norm_tiles
from te_runtime.ops.quantize.op import Quantize
from te_runtime.plans.prepare import build_program, forget_choices
from te_runtime.plans.spec import Spec
from tests.ops.quantize.reference import assert_same_tensor, quantizer
from tests.ops.quantize.test_fused import norm_inputs
from tests.support import Embedded, codes, exact


@pytest.fixture
def passes(monkeypatch):
    """One pass is taken also where it is slower. The list gets each such step that is planned."""
    steps, make = [], norm_tiles.NormalizeTiles
    monkeypatch.setattr(norm_tiles, "_LEAST_BYTES", 1)
    monkeypatch.setattr(norm_tiles, "_LEAST_CASTING", 0)
    monkeypatch.setattr(norm_tiles, "NormalizeTiles", lambda *a: steps.append(a) or make(*a))
    forget_choices()
    yield steps
    forget_choices()


def check(arrays, mode, usage=None):
    q = quantizer(mode, **{"scale": 30.0} if mode == "delayed" else {})
    options = {"norm_type": "rmsnorm" if arrays[2] is None else "layernorm", "epsilon": 0.01}
    out, *expected = ter.normalize(*arrays, **options)
    fused, *statistics = ter.normalize(*arrays, **options, quantizer=q, usage=usage)
    assert_same_tensor(fused, ter.quantize(out, q, usage=usage))
    for ours, theirs in zip(statistics, expected, strict=True):
        assert (ours is theirs is None) or (codes(ours) == codes(theirs)).all()
    return fused


@pytest.mark.parametrize("mode", ["delayed", "mxfp8", "block_2d"])
@pytest.mark.parametrize(
    ("shape", "norm_type", "usage"),
    [
        ((2, 128, 1024), "layernorm", None),
        ((131, 1160), "rmsnorm", None),
        ((1, 5120), "layernorm", None),
        ((136, 3072), "layernorm", None),
        ((129, 8200), "layernorm", "lhs_trans"),
        ((9, 16256), "rmsnorm", None),
        ((3, 16384), "layernorm", None),
    ],
    ids=str,
)
def test_the_codes_and_statistics_are_those_of_two_steps(
    device, passes, mode, shape, norm_type, usage
):
    check(norm_inputs(shape, norm_type, "bf16", device), mode, usage)
    assert passes


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["delayed", "mxfp8"])
def test_many_more_tiles_than_run_at_once(passes, mode):
    arrays = norm_inputs((2600, 7168), "layernorm", "bf16", "cuda")
    for _ in range(2):
        check(arrays, mode)
    assert passes


def test_rows_with_gaps_between_them_and_rows_that_are_not_finite(device, passes):
    x, gamma, _ = norm_inputs((140, 1032), "rmsnorm", "bf16", "cpu")
    x[3], x[130, 7], x[131, 9] = 0, np.nan, np.inf  # an infinity makes rsigma zero
    arrays = Embedded(x, device, padding=24).array, ter.asarray(gamma, device=device), None
    broken = np.isnan(exact(check(arrays, "delayed").dequantize())).any(1)
    assert_array_equal(np.flatnonzero(broken), [130, 131])
    assert passes


def test_under_jit_and_vmap(device, passes):
    jax = pytest.importorskip("jax")
    x, gamma, beta = norm_inputs((2, 40, 1024), "layernorm", "bf16", "cpu")

    def one(x):
        out, mu, _ = ter.normalize(x, gamma, beta, quantizer=quantizer("mxfp8"))
        return out.dequantize(), mu

    values, mu = jax.jit(jax.vmap(one))(jax.device_put(x, jax.devices(device)[0]))
    assert passes
    np.testing.assert_allclose(mu, exact(x).mean(-1), rtol=1e-4)
    plain = exact(ter.normalize(x, gamma, beta)[0])
    assert np.linalg.norm(exact(values) - plain) < 0.05 * np.linalg.norm(plain)


@pytest.mark.parametrize(
    ("shape", "dtype", "arch", "expected"),
    [
        ((4096, 4096), DType.BF16, "sm_90", True),
        ((4096, 4096), DType.F16, "sm_90", True),
        ((4095, 4096), DType.BF16, "sm_90", False),
        ((4096, 5120), DType.BF16, "sm_90", True),
        ((4096, 4608), DType.BF16, "sm_90", False),
        ((4096, 8188), DType.BF16, "sm_90", False),
        ((65536, 1016), DType.BF16, "sm_90", False),
        ((4096, 16392), DType.BF16, "sm_90", False),
        ((4096, 4096), DType.F32, "sm_90", False),
        ((4096, 4096), DType.BF16, "sm_89", False),
    ],
)
def test_which_norms_take_one_pass(shape, dtype, arch, expected):
    arrays = {"x": Layout.of(shape, dtype), "gamma": Layout.of(shape[1:], dtype)}
    spec = Spec.of(Quantize(DType.E4M3, mode="mxfp8", norm="rmsnorm"), arrays)
    steps = build_program(spec, Arch.named(arch)).steps
    assert any(isinstance(step, norm_tiles.NormalizeTiles) for step in steps) == expected
