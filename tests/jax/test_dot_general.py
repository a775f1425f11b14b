"""`terj.dot_general` and `terj.einsum` take what JAX's own take, and give the same."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import DotAlgorithm, DotAlgorithmPreset
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_runtime as ter
from tests.jax.layers import assert_near, both_passes, draw, jitted, terj
from tests.support import exact
from tests.xla.support import call_sites, integers

MATMUL, BATCHED = (((1,), (0,)), ((), ())), (((2,), (0,)), ((0,), (2,)))
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
create = ter.QuantizerSet.create


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        *((BF16, F32, None), (F16, BF16, None), (F32, F32, BF16), (jnp.int8, BF16, None)),
        *((E4M3, E5M2, F32), (E5M2, E5M2, BF16), (E4M3, E4M3, None), (E4M3, F16, None)),
        (jnp.float8_e4m3fnuz, jnp.float8_e4m3fnuz, F32),
    ],
)
def test_dtypes_under_strict_promotion(device, lhs, rhs, preferred):
    x, w = integers(0, (16, 4), lhs), integers(1, (4, 16), rhs)
    with jax.numpy_dtype_promotion("strict"):
        y = terj.dot_general(x, w, MATMUL, None, preferred)
    theirs = partial(
        jax.lax.dot_general, dimension_numbers=MATMUL, preferred_element_type=preferred
    )
    assert y.dtype == jax.eval_shape(theirs, x, w).dtype
    np.testing.assert_array_equal(exact(y), exact(x) @ exact(w))


def test_bare_fp8_is_multiplied_as_it_is_and_has_gradients(device):
    x, w, dy = integers(0, (16, 16), E4M3), integers(1, (16, 16), E5M2), integers(2, (16, 16))
    dot = partial(terj.dot_general, dimension_numbers=MATMUL, preferred_element_type=F32)
    (site,) = call_sites(dot, x, w)
    assert "e4m3" in str(site) and "e5m2" in str(site)
    _, dx, dw = jitted(dot, [x, w], dy)
    x, w, dy = map(exact, (x, w, dy))
    assert_near((dx, dw), ((dy @ w.T).astype(E4M3), (x.T @ dy).astype(E5M2)), 0)


@pytest.mark.parametrize(
    ("precision", "rounded"),
    [
        ("F32_F32_F32", F32),
        (DotAlgorithmPreset.BF16_BF16_F32_X6, F32),
        (DotAlgorithmPreset.BF16_BF16_F32, BF16),
        ("F16_F16_F32", F16),
        (DotAlgorithm(BF16, BF16, F32), BF16),
    ],
    ids=str,
)
def test_an_algorithm_rounds_the_operands(device, precision, rounded):
    x, w = draw((16, 32), (32, 16))
    results = [terj.dot_general(x, w, MATMUL, precision)]
    if isinstance(precision, str):
        with jax.default_matmul_precision(precision):
            results.append(terj.dot_general(x, w, MATMUL))
    assert all(y.dtype == F32 for y in results)
    assert_near(results, [exact(x.astype(rounded)) @ exact(w.astype(rounded))] * len(results), 1e-6)


@pytest.mark.parametrize("precision", ["BF16_BF16_F32", "F16_F16_F32"])
@pytest.mark.parametrize(
    ("dims", "shapes"),
    [
        (MATMUL, [(4, 8), (8, 3)]),
        ((((3, 0), (1, 2)), ((1,), (3,))), [(2, 3, 4, 5), (6, 5, 2, 3)]),
    ],
)
def test_an_algorithm_does_not_round_the_gradients(device, precision, dims, shapes):
    """The operands fit both dtypes, and the gradients fit neither."""
    arrays = [integers(seed, shape, F32) * 31 for seed, shape in enumerate(shapes)]
    plain = partial(jax.lax.dot_general, dimension_numbers=dims, precision="highest")
    dy = integers(2, jax.eval_shape(plain, *arrays).shape, F32) * 31 * 64
    ours = partial(terj.dot_general, dimension_numbers=dims, precision=precision)
    assert_near(jitted(ours, arrays, dy), jitted(plain, arrays, dy), 0)


def test_bare_fp8_has_a_linear_transpose(device):
    x, w, dy = integers(0, (4, 8), E4M3), integers(1, (8, 2), E4M3), integers(2, (4, 2), F32)
    (dx,) = jax.linear_transpose(lambda x: terj.dot_general(x, w, MATMUL, None, F32), x)(dy)
    assert_near(dx, (exact(dy) @ exact(w).T).astype(E4M3), 0)


@pytest.mark.parametrize(("dtype", "value"), [(BF16, 257), (F16, 2**17), (E4M3, 257)])
def test_an_integer_operand_is_converted_to_the_results_dtype(device, dtype, value):
    x, w = jnp.ones((2, 2), dtype), jnp.full((2, 2), value, jnp.int32)
    for operands in ((x, w), (w, x)):
        assert (terj.dot_general(*operands, MATMUL, None, F32) == 2 * value).all()


def test_weak_operands_give_a_weak_result():
    weak, strong = jnp.full((2, 2), 2.0), jnp.ones((2, 2), F32)
    dot = partial(terj.dot_general, dimension_numbers=MATMUL)
    for function in (dot, jax.jit(dot)):
        assert (function(weak, weak) + jnp.ones((), BF16)).dtype == BF16
        assert (function(weak, strong) + jnp.ones((), BF16)).dtype == F32
    assert (jax.grad(lambda x: dot(x, x).sum())(weak) == 8).all()


@pytest.mark.parametrize("fast", [False, True])
def test_an_fp8_algorithm_says_how_to_accumulate(fast):
    precision = "ANY_F8_ANY_F8_F32" + "_FAST_ACCUM" * fast
    dot = partial(terj.dot_general, dimension_numbers=MATMUL, precision=precision)
    (site,) = call_sites(dot, *[integers(0, (16, 16), E4M3)] * 2)
    assert site["options"]["fast_accum"] == fast
    with pytest.raises(ValueError, match="takes FP8"):
        dot(*draw((4, 4), (4, 4)))


def test_float64_keeps_its_digits_and_integers_are_refused():
    x, w = draw((4, 8), (8, 4), dtype=np.float64)
    with jax.enable_x64():
        assert_near(terj.dot_general(x, w, MATMUL), x @ w, 1e-14)
    wide_sum = partial(terj.dot_general, precision=DotAlgorithm(F32, F32, np.float64))
    assert "te_runtime" not in str(jax.make_jaxpr(lambda x, w: wide_sum(x, w, MATMUL))(x, w))
    with pytest.raises(TypeError, match=r"use jax\.lax\.dot_general"):
        terj.dot_general(x.astype(int), w.astype(int), MATMUL)
    for operands in ((x * 1j, w), (x, w * 1j), (x * 1j, w * 1j)):
        with pytest.raises(TypeError, match=r"for complex numbers, use jax\.lax\.dot_general"):
            terj.dot_general(*operands, MATMUL)


DERIVATIVES = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of jvp": lambda f: jax.grad(lambda *a: jax.jvp(f, a, a)[1], (0, 1)),
    "grad of grad": lambda f: jax.grad(lambda *a: (jax.grad(f)(*a) ** 2).sum(), (0, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("case", ["matrix", "batch", "empty set"])
def test_derivatives_in_both_modes(device, derivative, case):
    dims, shapes = (
        (BATCHED, [(2, 3, 4), (4, 3, 2)]) if case == "batch" else (MATMUL, [(3, 4), (4, 2)])
    )
    ours = partial(terj.dot_general, quantizer_set=create("none") if case == "empty set" else None)

    def through(dot):
        function = DERIVATIVES[derivative](lambda x, w: jnp.sin(dot(x, w, dims, "highest")).sum())
        return jax.jit(function)(*draw(*shapes))

    assert_near(through(ours), through(jax.lax.dot_general), 1e-5)


def test_a_step_has_three_products_of_ours():
    step = partial(both_passes, partial(terj.dot_general, dimension_numbers=MATMUL))
    arguments = draw((8, 8), (8, 8)), jnp.ones((8, 8))
    assert len(call_sites(step, *arguments)) == 3
    assert "stablehlo.dot" not in jax.jit(step).lower(*arguments).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual", "vmap"])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("F16_F16_F32", 1e-2)])
def test_both_modes_on_a_mesh(kind, precision, tolerance):
    def results(dot, x, w):
        def layer(x, w):
            if kind == "vmap":
                return jax.vmap(lambda x: dot(x[None], w, MATMUL)[0])(x)
            return dot(x, w, MATMUL)

        if kind == "Manual":
            layer = jax.shard_map(layer, in_specs=(P("data"), P()), out_specs=P("data"))
        loss = jax.grad(lambda *a: jnp.sin(layer(*a)).sum(), (0, 1))
        return jax.jit(lambda *a: jax.jvp(loss, a, a))(x, w)

    types = (AxisType.Auto if kind == "Auto" else AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), types, devices=jax.devices("cpu")[:2])):
        arrays = jax.device_put(draw((8, 4), (4, 6)), [P("data"), P()])
        ours = results(partial(terj.dot_general, precision=precision), *arrays)
        assert_near(ours, results(jax.lax.dot_general, *arrays), tolerance)


EQUATIONS = {
    "btd,dnh->btnh": ((2, 3, 8), (8, 2, 4)),
    "btd,dnh->bnth": ((2, 3, 8), (8, 2, 4)),
    "btd,ndh->nhbt": ((2, 3, 8), (2, 8, 4)),
    "btnh,hnd->btd": ((2, 3, 2, 4), (4, 2, 8)),
    "ebd,edf->bef": ((2, 3, 8), (2, 8, 4)),
    "...d,fd->...f": ((2, 3, 8), (4, 8)),
    "...ij,...jk": ((2, 1, 3, 8), (4, 8, 5)),
    "cb, ba": ((3, 8), (8, 4)),
    "iij,jkl->ik": ((3, 3, 8), (8, 4, 2)),
    "ij,jk->ik": ((3, 8), (1, 4)),
    "i,j->ji": ((3,), (4,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_and_its_gradients(device, equation):
    arrays = [integers(seed, shape) for seed, shape in enumerate(EQUATIONS[equation])]
    plain = partial(jnp.einsum, equation)
    dy = integers(2, jax.eval_shape(plain, *arrays).shape)
    for quantizers in (None, create("current", power_of_two=True)):  # which small integers survive
        ours = partial(terj.einsum, equation, quantizer_set=quantizers)
        assert_near(jitted(ours, arrays, dy), jitted(plain, arrays, dy), 0)


@pytest.mark.parametrize("equation", [*EQUATIONS][:6])
def test_einsum_keeps_the_roles(equation):
    x, kernel = map(jnp.full, EQUATIONS[equation], (4.0, 0.125))
    loss = jax.grad(lambda q: terj.einsum(equation, x, kernel, quantizer_set=q).sum())
    seen = jax.jit(loss)(create("delayed"))
    assert (seen.x.scale.item(), seen.kernel.scale.item()) == (4, 0.125)


def test_einsum_takes_kernels_that_are_already_quantized():
    (x, kernel), recipe = draw((2, 3, 32), (32, 2, 8)), create("rowwise")
    layer = partial(terj.einsum, "btd,dnh->bnth", x, quantizer_set=recipe)
    frozen = ter.quantize(kernel, recipe.kernel, usage="rhs", flatten_axis=1)
    for ready in (frozen, terj.prequantize(kernel, recipe, flatten_axis=1)):
        assert (layer(ready) == layer(kernel)).all()
    with pytest.raises(ValueError, match="already quantized"):
        terj.einsum("btd,dnh->bth", x, frozen)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk,kl->il", "two operands"),
        ("ijk,jl->il", r"x has shape \(3, 8\)"),
        ("ij,kj->ik", "'j' is 8 in x"),
        ("ij,jk->iz", "subscripts is 'ij,jk->iz'"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(ValueError, match=message):
        terj.einsum(equation, *draw((3, 8), (8, 4)))
