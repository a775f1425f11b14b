"""Every implementation gives the float64 result, for every ragged dimension."""

import numpy as np
import pytest

import te_runtime as ter
from tests.ops.grouped.reference import FORMS, IMPLEMENTATIONS, grouped_product, operands, shapes
from tests.support import assert_close, exact, normal

every_form = pytest.mark.parametrize(("implementation", "ragged"), FORMS)


def on(device, sizes, dtype=np.int32):
    return ter.asarray(np.array(sizes, dtype), device=device)


def swapped(x, device):
    return ter.asarray(np.ascontiguousarray(ter.to_numpy(x).swapaxes(-1, -2)), device=device)


@every_form
@pytest.mark.parametrize(
    ("sizes", "extent", "k", "other"),
    [
        ([162, 0, 2577, 446, 0, 83], 3272, 328, 392),
        ([257, 255], 512, 64, 160),
        ([0, 0, 0], 40, 64, 64),
        ([1], 8, 8, 8),
        ([3, 0, 1, 2] * 256, 1536, 16, 24),
    ],
    ids=["skewed", "257+255", "all-empty", "tiny", "1024-groups"],
)
def test_sizes(device, implementation, ragged, sizes, extent, k, other):
    lhs, rhs = operands(ragged, extent, k, other, len(sizes), device)
    out = ter.grouped_gemm(
        lhs, rhs, on(device, sizes), ragged=ragged, implementation=implementation
    )
    assert_close(out, grouped_product(lhs, rhs, sizes, ragged=ragged))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("ragged", "dtype"), [("m", "bf16"), ("m", "f16"), ("n", "bf16")])
def test_transposed_rhs(device, implementation, ragged, dtype):
    sizes = [70, 300, 5]
    lhs, rhs = operands(ragged, 375, 200, 136, 3, device, dtype)
    out = ter.grouped_gemm(
        *(lhs, swapped(rhs, device), sizes),
        ragged=ragged,
        transpose_rhs=True,
        implementation=implementation,
    )
    assert_close(out, grouped_product(lhs, rhs, sizes, ragged=ragged))


@pytest.mark.parametrize("ragged", "mk")
def test_every_tile_height_and_many_waves(device, ragged):
    sizes = list(range(1, 290, 3))
    lhs, rhs = operands(ragged, sum(sizes), 136, 520, len(sizes), device)
    out = ter.grouped_gemm(lhs, rhs, on(device, sizes), ragged=ragged, implementation="hopper")
    assert_close(out, grouped_product(lhs, rhs, sizes, ragged=ragged))


@pytest.mark.parametrize("ragged", "mk")
@pytest.mark.parametrize("index", range(1, 7))
def test_every_hopper_variant(device, ragged, index):
    sizes = [4500, 0, 17, 333]
    lhs, rhs = operands(ragged, 4900, 328, 392, 4, device)
    plan = ter.plan_grouped_gemm(lhs, rhs, sizes, ragged=ragged, algorithm=index)
    assert len(plan.algorithms) == 7
    assert plan.algorithms[index].name in plan.explain()
    assert_close(plan(lhs, rhs, sizes), grouped_product(lhs, rhs, sizes, ragged=ragged))


@every_form
def test_bias_and_alpha_come_before_the_one_rounding(device, implementation, ragged):
    sizes, alpha = [130, 0, 290, 7], [0.5, 2.0, -1.25, 3.0]
    lhs, rhs = operands(ragged, 440, 72, 144, 4, device)
    bias = normal(3, shapes(ragged, 440, 72, 144, 4)[3], "bf16", device)
    out = ter.grouped_gemm(
        lhs, rhs, sizes, bias, ragged=ragged, alpha=alpha, implementation=implementation
    )
    assert_close(out, grouped_product(lhs, rhs, sizes, bias, ragged=ragged, alpha=alpha))


@every_form
@pytest.mark.parametrize("beta", [1.0, [0.5, 1.0, 0.0, -2.0]], ids=["scalar", "per-group"])
def test_accumulating_in_float32(device, implementation, ragged, beta):
    sizes = [130, 0, 290, 7]
    lhs, rhs = operands(ragged, 440, 72, 144, 4, device)
    c = normal(3, shapes(ragged, 440, 72, 144, 4)[2], "f32", device)
    before = exact(c)
    expected = grouped_product(lhs, rhs, sizes, ragged=ragged, alpha=0.5, beta=beta, c=c)
    beta = beta if beta == 1.0 else on(device, beta, np.float32)
    terms = {"alpha": 0.5, "beta": beta, "c": c, "out": c}
    assert (
        ter.grouped_gemm(lhs, rhs, sizes, ragged=ragged, implementation=implementation, **terms)
        is c
    )
    assert_close(c, expected)
    if ragged == "k":
        np.testing.assert_array_equal(exact(c)[1], before[1])


@every_form
@pytest.mark.parametrize("kind", ["integer", "array"])
def test_group_offset(device, implementation, ragged, kind):
    sizes = [300, 20, 0, 150, 61, 9]
    lhs, rhs = operands(ragged, 544, 64, 72, 3, device)
    out = ter.grouped_gemm(
        *(lhs, rhs, on(device, sizes, np.int64)),
        ragged=ragged,
        group_offset=1 if kind == "integer" else on(device, [1]),
        num_groups=3,
        implementation=implementation,
    )
    assert_close(out, grouped_product(lhs, rhs, sizes, ragged=ragged, offset=1, groups=3))


@pytest.mark.parametrize(("implementation", "ragged"), [it for it in FORMS if it[1] != "k"])
@pytest.mark.parametrize("groups", [1, 2])
def test_c_reaches_both_edges_outside_the_groups(device, implementation, ragged, groups):
    sizes = [24, 40, 16]
    lhs, rhs = operands(ragged, 96, 64, 32, groups, device)
    c = normal(2, shapes(ragged, 96, 64, 32, groups)[2], "bf16", device)
    terms, arrays = {"c": c, "beta": 0.5, "ragged": ragged}, (lhs, rhs, on(device, sizes))
    plan = ter.plan_grouped_gemm(*arrays, group_offset=1, implementation=implementation, **terms)
    assert_close(plan(*arrays, c=c), grouped_product(lhs, rhs, sizes, offset=1, **terms))
    # The interpreter does not use the kernel's argument, which those rows index as group -1.
    _, (_, (_, group_stride, *_), *_) = plan.steps[-1].epilogue.linear
    assert group_stride == 0


@every_form
def test_nan_stays_in_its_group_and_spare_rows_are_ignored(device, implementation, ragged):
    sizes = [10, 0, 20, 5]
    lhs, rhs = operands(ragged, 64, 64, 32, 4, "cpu")
    options = {"ragged": ragged, "implementation": implementation}

    def run():
        arrays = (ter.asarray(x, device=device) for x in (lhs, rhs))
        return exact(ter.grouped_gemm(*arrays, on(device, sizes), **options))

    clean = run()
    for along_rows in {"m": [lhs], "k": [lhs, rhs], "n": [rhs.T]}[ragged]:
        along_rows[10:30], along_rows[35:50], along_rows[50:] = np.nan, np.inf, np.nan
    dirty = run()
    spoiled = {"m": np.s_[10:30], "k": np.s_[2], "n": np.s_[:, 10:30]}[ragged]
    assert np.isnan(dirty[spoiled]).all()
    dirty[spoiled] = clean[spoiled]
    np.testing.assert_array_equal(dirty, clean)
    assert not clean[{"m": np.s_[35:], "k": np.s_[1], "n": np.s_[:, 35:]}[ragged]].any()


@pytest.mark.parametrize("ragged", "mkn")
@pytest.mark.parametrize(
    ("sizes", "k", "dtype", "tf32"),
    [([1] * 32, 96, "f32", True), ([1] * 32, 96, "f32", False), ([5, 140, 3], 7, "bf16", True)],
)
def test_what_only_the_portable_kernel_takes(device, ragged, sizes, k, dtype, tf32):
    lhs, rhs = operands(ragged, sum(sizes), k, k, len(sizes), device, dtype)
    with ter.options(tf32=tf32):
        plan = ter.plan_grouped_gemm(lhs, rhs, sizes, ragged=ragged)
    assert "implementation: portable" in plan.explain()
    noise = 2e-3 if dtype == "f32" and tf32 else 2e-5
    assert_close(
        plan(lhs, rhs, sizes), grouped_product(lhs, rhs, sizes, ragged=ragged), noise=noise
    )


@every_form
@pytest.mark.parametrize(("extent", "k", "other"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_operands(device, implementation, ragged, extent, k, other):
    sizes = [extent // 2, extent // 4]
    lhs, rhs = operands(ragged, extent, k, other, 2, device)
    bias = normal(3, shapes(ragged, extent, k, other, 2)[3], "bf16", device)
    out = ter.grouped_gemm(lhs, rhs, sizes, bias, ragged=ragged, implementation=implementation)
    assert_close(out, grouped_product(lhs, rhs, sizes, bias, ragged=ragged))


@pytest.mark.parametrize("seed", range(24))
def test_random_problems_in_padded_views(device, seed):
    rng = np.random.default_rng(seed)
    implementation, ragged = FORMS[seed % len(FORMS)]
    groups, grain = int(rng.integers(1, 12)), 1 if implementation == "portable" else 8
    extent, k, other = (grain * int(rng.integers(1, most // grain)) for most in (900, 300, 420))
    sizes = rng.multinomial(extent, rng.dirichlet(np.full(groups + 1, 0.4)))[:-1]
    wide = [
        (*shape[:-1], shape[-1] + 3 * grain) for shape in shapes(ragged, extent, k, other, groups)
    ]
    parents = [normal(seed + i, shape, "bf16", device) for i, shape in enumerate(wide)]
    lhs, rhs, out, bias = (parent[..., grain : -2 * grain] for parent in parents)
    bias = bias if rng.random() < 0.5 else None
    expected = exact(parents[2])
    expected[..., grain : -2 * grain] = grouped_product(lhs, rhs, sizes, bias, ragged=ragged)
    options = {"ragged": ragged, "implementation": implementation, "out": out}
    ter.grouped_gemm(lhs, rhs, on(device, sizes), bias, **options)
    assert_close(parents[2], expected)


@pytest.mark.parametrize("implementation", ["hopper", "cublaslt", "portable"])
def test_chunks_of_experts_accumulate_in_place(device, implementation):
    sizes = [130, 0, 290, 7]
    lhs, rhs = operands("m", 440, 72, 144, 4, device)
    out = ter.asarray(np.full((440, 144), np.nan), "f32", device)
    for first, beta in ((0, on(device, [0.0, 0.0], np.float32)), (2, 0.5)):
        terms = {"group_offset": first, "beta": beta, "c": out, "out": out}
        ter.grouped_gemm(lhs, rhs[first : first + 2], sizes, implementation=implementation, **terms)
    assert_close(out, grouped_product(lhs, rhs, sizes))
