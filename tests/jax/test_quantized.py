"""`terj.quantized` gives what the same function gives when it is written with our layers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_runtime as ter
from tests.jax.layers import assert_near, both_passes, draw, jitted, terj
from tests.xla.support import call_sites

create = ter.QuantizerSet.create
CURRENT = create("current")
# It quantizes only the kernel, so swapped roles would show.
WEIGHTS = create("groupwise", group_size=32)


def dense(x, w, recipe=CURRENT):
    return terj.dense(x, w, quantizer_set=recipe)


def products(function, *arguments):
    return [site for site in call_sites(function, *arguments) if "gemm" in site["op"]]


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda x, w: (f(x, w), 0), x, jnp.stack([w, w]))[0],
    "cond": lambda f: lambda x, w: jax.lax.cond(x[0, 0] < 100, f, lambda x, _: x, x, w),
    "nested": lambda f: jax.jit(WRAPPERS["scan"](jax.checkpoint(jax.jit(f)))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_through_transformations(device, wrapper):
    def model(dot):
        return WRAPPERS[wrapper](lambda x, w: jax.nn.relu(dot(x, w)))

    *arrays, dy = draw((16, 32), (32, 32), (16, 32))
    ours = jitted(terj.quantized(model(jnp.dot), CURRENT), arrays, dy)
    assert_near(ours, jitted(model(dense), arrays, dy), 1e-6)


def test_an_eager_loop_with_arguments_and_results_that_are_no_arrays():
    def model(x, w, *, count, name, dot=jnp.dot):
        carry = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, dot(c[1], w)), (0, x))
        return {"name": name, "y": [carry[1]] * count}

    x, w = draw((16, 32), (32, 32))
    result = terj.quantized(model, CURRENT)(x, w, count=2, name="a")
    assert result["name"] == "a"
    assert_near(result["y"], model(x, w, count=2, name="a", dot=dense)["y"], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual", "summed"])
def test_on_a_mesh(kind):
    def model(dot):
        if kind == "summed":
            return partial(jnp.dot, out_sharding=P("a")) if dot is jnp.dot else dot
        if kind == "Manual":
            return jax.shard_map(dot, in_specs=(P("a"), P()), out_specs=P("a"))
        return dot

    *arrays, dy = draw((16, 32), (32, 32), (16, 32))
    expected = jitted(dense, arrays, dy)
    types = (AxisType.Auto if kind == "Auto" else AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), types, devices=jax.devices("cpu")[:2])):
        specs = [P(None, "a"), P("a")] if kind == "summed" else [P("a"), P()]
        arrays = jax.device_put(arrays, specs)
        results = jitted(terj.quantized(model(jnp.dot), CURRENT), arrays, dy)
    assert_near(results, expected, 1e-6)
    assert results[0].sharding.spec[0] == "a"


@pytest.mark.parametrize("mode", ["current", "block_2d"])
def test_ragged_dot(device, mode):
    *arrays, dy = draw((24, 32), (3, 32, 16), (24, 16))
    sizes, recipe = jnp.array([10, 0, 14]), create(mode)
    ours = terj.quantized(lambda x, w: jax.lax.ragged_dot(x, w, sizes), recipe)
    expected = jitted(lambda x, w: terj.ragged_dot(x, w, sizes, quantizer_set=recipe), arrays, dy)
    assert_near(jitted(ours, arrays, dy), expected, 0)


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: x @ p["w"],
        lambda p, x: jnp.einsum("btd,df->fbt", x, p["w"]).transpose(1, 2, 0),
        lambda p, x: jnp.einsum("df,btd->btf", p["w"], x),
        lambda p, x: jnp.einsum("btd,fd->fbt", x, p["w"].T).transpose(1, 2, 0),
        lambda p, x: jax.vmap(jax.vmap(lambda row: p["w"].T @ row))(x),
        lambda p, x: jax.jit(lambda w, x: jax.vmap(jax.vmap(lambda row: w @ row))(x))(p["w"].T, x),
    ],
    ids=["matmul", "swapped by einsum", "kernel first", "both last", "vmap", "vmap in jit"],
)
def test_the_kernel_is_found_on_either_side(model):
    x, w = draw((2, 4, 64), (64, 16))
    assert_near(terj.quantized(model, WEIGHTS)({"w": w}, x), dense(x, w, WEIGHTS), 1e-6)


def test_the_filter_may_name_the_kernel():
    x, w = draw((8, 64), (64, 16))
    named = terj.quantized(lambda x, w: (w.T @ x.T).T, WEIGHTS, filter=lambda *_: "lhs")
    assert_near(named(x, w), dense(x, w, WEIGHTS), 1e-6)


@jax.custom_jvp
def custom(x, w):
    return x @ w


custom.defjvps(lambda dx, _, x, w: dx @ w, None)


def attention(x, w):
    with jax.named_scope("query"):
        q = x @ w
    scores = jnp.einsum("btd,bsd->bts", q, x)
    positions = jnp.einsum("t,s->ts", x[0, :, 0], x[0, :, 1])
    counts = jnp.ones((4, 4), int) @ jnp.ones((4, 4), int)
    with jax.named_scope("head"):
        return jax.jit(custom)(q, w).sum() + (scores + positions + counts).sum() + (q @ w).sum()


def test_what_is_taken_and_what_is_left():
    arrays = draw((2, 4, 16), (16, 16))
    function = terj.quantized(attention, CURRENT)
    found = function.explain(*arrays)
    assert [(dot.scope, dot.rhs) for dot in found.taken] == [
        ("query", (16, 16)),
        ("head", (16, 16)),
    ]
    reasons = "batch dimension", "sums nothing", "only bf16", "inside a custom_jvp"
    assert all(part in dot.reason for part, dot in zip(reasons, found.left, strict=True))
    assert "dot_general float32[2, 4, 16] x float32[16, 16] in query: taken" in str(found)
    assert len(products(function, *arrays)) == 2


def test_a_filter_replaces_the_default():
    def choose(lhs, rhs, dims, scope):
        return lhs.ndim == 3 and rhs[-1] == 16 and "head" not in scope

    function = terj.quantized(attention, CURRENT, filter=choose)
    arrays = draw((2, 4, 16), (16, 16))
    assert [dot.dims[1] for dot in function.explain(*arrays).taken] == [((), ()), ((0,), (0,))]
    assert_near(function(*arrays), attention(*arrays), 0.1)


def test_refusals():
    arrays = draw((2, 4, 16), (2, 16, 16))
    with pytest.raises(ValueError, match=r"(?s)took no product.*batch dimension"):
        terj.quantized(jnp.matmul, CURRENT)(*arrays)
    for mode in ("delayed", "nvfp4"):
        with pytest.raises(ValueError, match=r"has state.*'current'.*'block_2d'") as caught:
            terj.quantized(jnp.dot, create(mode))
        assert "'delayed', '" not in str(caught.value).partition("choose from")[2]
    with pytest.raises(TypeError, match=r"QuantizerSet\.create"):
        terj.quantized(jnp.dot, "current")


def test_a_gradient_inside_is_left_with_a_warning():
    function = terj.quantized(jax.value_and_grad(lambda x, w: jnp.sin(x @ w).sum()), CURRENT)
    with pytest.warns(UserWarning, match="to the loss"):
        assert len(products(function, *draw((8, 16), (16, 16)))) == 1


def test_dtypes_stay_and_accumulation_stays_precise():
    function = terj.quantized(partial(jnp.dot, precision="default"), CURRENT)
    x, w = draw((8, 16), (16, 16))
    assert function(x.astype(jnp.bfloat16), w).dtype == np.float32
    assert [site["options"]["fast_accum"] for site in products(function, x, w)] == [False]


def test_jaxs_policy_inside_still_saves_the_product():
    policy = jax.checkpoint_policies.dots_saveable
    model = terj.quantized(jax.checkpoint(lambda x, w: jnp.sin(x @ w), policy=policy), CURRENT)
    *arrays, dy = draw((16, 32), (32, 32), (16, 32))
    assert len(products(partial(both_passes, model), arrays, dy)) == 3


def test_explain_takes_shapes_for_arrays():
    function = terj.quantized(lambda params, x: jax.vmap(lambda r: params["w"] @ r)(x), CURRENT)
    arrays = {"w": jnp.ones((16, 32))}, jnp.ones((8, 32))
    (dot,) = function.explain(*jax.eval_shape(lambda: arrays)).taken
    assert dot.kernel == "lhs" and [dot] == function.explain(*arrays).taken


def test_numpy_arrays_may_come_by_keyword():
    x, w = map(np.asarray, draw((16, 32), (32, 32)))
    assert_near(terj.quantized(lambda x, w: x @ w, CURRENT)(x=x, w=w), dense(x, w), 1e-6)
