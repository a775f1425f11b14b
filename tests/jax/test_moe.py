"""The gradients of `terj.moe`, and what it keeps for them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_runtime as ter
import te_runtime.jax as terj
from tests.ops.epilogues.support import clamped_swiglu, swiglu
from tests.ops.moe.mixture import Case, assert_near, case, gradients, reference


def step(given, dy, sets=(None, None), **options):
    """The result, the gradients of the arrays, and those of the sets."""

    def layer(arrays, sets):
        x, *others = arrays
        return terj.moe(x, given.experts, *others, quantizer_sets=sets, **options)

    y, backward = jax.vjp(layer, (given.x, *given[2:]), sets)
    of_arrays, of_sets = backward(dy)
    return y, jax.tree.leaves(of_arrays), of_sets


def check(given, device, tolerance, sets=(None, None), transposed=False, activation=swiglu):
    dy = np.random.default_rng(1).standard_normal(given.x.shape).astype(given.x.dtype)
    options = {"transpose_kernels": transposed, "activation": activation}
    arguments = jax.device_put((given.transposed() if transposed else given, dy, sets), device)
    y, grads, of_sets = jax.jit(partial(step, **options))(*arguments)
    if transposed:
        grads[2:4] = (grad.swapaxes(1, 2) for grad in grads[2:4])
    expected = reference(given, activation), *gradients(given, dy, activation)
    for index, (result, wanted) in enumerate(zip((y, *grads), expected, strict=True)):
        rows = (1, -1) if index == 2 else wanted.shape  # one token's few weights may cancel
        assert_near(np.asarray(result).reshape(rows), wanted.reshape(rows), tolerance)
    return of_sets


@pytest.mark.parametrize(
    ("shape", "transposed"),
    [
        ((500, 136, 72, 3, 2), False),
        ((500, 136, 72, 3, 2), True),
        ((3, 320, 200, 6, 2), False),
        ((3, 320, 200, 6, 2), True),
        ((150, 64, 1040, 2, 2), False),
        ((150, 64, 1040, 2, 2), True),
        ((0, 64, 32, 2, 2), False),
        ((40, 21, 13, 3, 1), False),
    ],
)
def test_edges(device, jax_device, shape, transposed):
    given = case(*shape, biases=transposed, dtype=jnp.bfloat16)
    check(given, jax_device, 8e-3, transposed=transposed)


@pytest.mark.parametrize(("activation", "lanes"), [(clamped_swiglu, 2), (np.tanh, 1)])
def test_functions_in_float32(device, jax_device, activation, lanes):
    with jax.default_matmul_precision("highest"):
        check(
            case(60, 32, 24, 3, 2, biases=True, lanes=lanes),
            jax_device,
            1e-5,
            activation=activation,
        )


@pytest.mark.parametrize(
    ("mode", "fast_accum"),
    [
        ("delayed", None),
        ("block_2d", None),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("delayed", True),
                ("current", None),
                ("rowwise", True),
                ("block_1d", None),
            ]
        ),
    ],
)
def test_fp8(device, jax_device, mode, fast_accum):
    given = case(300, 272, 144, 3, 2, biases=True, dtype=jnp.bfloat16)
    sets = (ter.QuantizerSet.create(mode, n_groups=3, fast_accum=fast_accum),) * 2
    of_sets = check(given, jax_device, 0.1, sets, transposed=bool(fast_accum))
    if mode == "delayed":
        first, second = terj.update_quantizers(jax.device_put(sets, jax_device), of_sets)
        assert np.allclose(first.x.scale, 448 / np.abs(given.x.astype("f")).max())
        for member in (first.kernel, first.dgrad, second.x, second.kernel, second.dgrad):
            assert member.scale.shape == (3,) and (np.asarray(member.scale) > 10).all()


def test_the_weight_of_a_choice_of_no_expert_has_no_gradient():
    kernels = np.ones((2, 1, 1), "f"), np.array([1, 2], "f").reshape(2, 1, 1)
    ids, ones = np.array([[1, -1], [-1, -1]]), np.ones((2, 1), "f")
    given = Case(ones, ids, np.full((2, 2), 0.5, "f"), *kernels, None, None)
    y, grads, _ = step(given, ones, activation="relu")
    assert y.tolist() == [[1], [0]] and grads[1].tolist() == [[2, 0], [0, 0]]


def test_a_clamp_stops_both_gradients():
    def clamped(h):
        gate, up = np.minimum(h[..., :1], 10), np.clip(h[..., 1:], -10, 10)
        return gate / (1 + np.exp(-gate)) * up

    one = np.ones((1, 1), "f")
    given = Case(
        one, np.zeros((1, 1), "i"), one, np.array([[[20, -30]]], "f"), one[None], None, None
    )
    y, grads, _ = step(given, one, activation=clamped)
    assert y.item() == pytest.approx(-99.9955, abs=1e-4) and not grads[2].any()


def test_every_run_has_the_same_bits(device, jax_device):
    given = jax.device_put(case(512, 64, 32, 8, 5, biases=True, dtype=jnp.bfloat16), jax_device)
    compiled = jax.jit(step)
    first, *others = (compiled(given, given.x) for _ in range(40 if device == "cuda" else 2))
    assert all(same_bits(first, other) for other in others)


def test_it_keeps_the_pre_activation_and_the_routing():
    given = case(64, 128, 32, 4, 2, dtype=jnp.bfloat16)[:5]
    kept = jax.eval_shape(lambda *arrays: jax.vjp(terj.moe, *arrays)[1], *given)
    inputs = sum(given[index].nbytes for index in (0, 3, 4))
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))
    assert total - inputs == 128 * (2 * 32 * 2 + 3 * 4) + 4 * 4


def test_frozen_kernels_pass_the_gradient_on():
    given, sets = (
        case(40, 128, 128, 3, 2, dtype=jnp.bfloat16),
        ter.QuantizerSet.create("block_2d", n_groups=3),
    )
    frozen = [ter.quantize(jnp.asarray(kernel), sets.kernel) for kernel in given[3:5]]

    def loss(x, weights):
        y = terj.moe(x, given.experts, weights, *frozen, quantizer_sets=(sets, sets))
        return (y * given.x).astype("f").sum()

    results = jax.grad(loss, (0, 1))(given.x, given.weights)
    for result, expected in zip(results, gradients(given, given.x), strict=False):
        assert_near(result.reshape(1, -1), expected.reshape(1, -1), 0.05)


def same_bits(results, expected):
    return jax.tree.all(jax.tree.map(np.array_equal, results, expected))


@pytest.mark.parametrize("mode", ["delayed", "block_2d"])
@pytest.mark.parametrize("transposed", [False, True])
def test_prequantized_kernels_change_no_bit(mode, transposed):
    given = case(40, 136, 72, 3, 2, dtype=jnp.bfloat16)
    given = given.transposed() if transposed else given
    sets = (ter.QuantizerSet.create(mode, n_groups=3),) * 2

    def loss(ready, kernels, sets):
        options = {"quantizer_sets": sets, "transpose_kernels": transposed}
        return (terj.moe(*given[:3], *map(ready, kernels, sets), **options) * given.x).sum()

    run = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    assert same_bits(*(run(f, given[3:5], sets) for f in (terj.prequantize, lambda k, _: k)))


def test_a_kernel_whose_experts_share_a_scale_is_refused():
    given, quantizer = case(4, 16, 16, 3, 2), ter.Quantizer("e4m3", "current")
    with pytest.raises(ValueError, match="n_groups=3"):
        terj.moe(*given[:4], ter.quantize(given.kernel_2, quantizer))


def test_vmap_over_layers_with_their_own_routing():
    cases = [case(12, 16, 8, 3, 2, biases=True)]
    cases.append(jax.tree.map(lambda array: array[::-1], cases[0])._replace(x=cases[0].x))
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *cases)
    results = jax.jit(jax.vmap(step))(stacked, stacked.x)
    for index, given in enumerate(cases):
        own = jax.tree.map(lambda array, index=index: array[index], results)
        assert same_bits(own, jax.jit(step)(given, given.x))


def test_checkpoint_keeps_only_the_inputs():
    given = case(12, 16, 8, 3, 2)[:5]
    y, backward = jax.vjp(jax.checkpoint(terj.moe), *given)
    assert {leaf.shape for leaf in jax.tree.leaves(backward)} <= {array.shape for array in given}
    assert same_bits(backward(y), jax.vjp(terj.moe, *given)[1](y))


def test_an_exported_step_takes_other_routing():
    pytest.importorskip("flatbuffers")
    given = case(12, 16, 8, 3, 2, biases=True)
    function = jax.jit(lambda *arrays: step(Case(*arrays), arrays[0])[:2])
    allowed = [jax.export.DisabledSafetyCheck.custom_call("te_runtime")]
    blob = jax.export.export(function, disabled_checks=allowed)(*given).serialize()
    given = given._replace(experts=given.experts[::-1])
    assert same_bits(jax.export.deserialize(blob).call(*given), function(*given))


def test_a_fresh_delayed_set_and_ids_beyond_int32_on_the_host():
    given, sets = case(8, 32, 16, 3, 2), (ter.QuantizerSet.create("delayed", n_groups=3),) * 2
    assert_near(terj.moe(*given, quantizer_sets=sets), reference(given), 0.1)
    assert not terj.moe(*given._replace(experts=given.experts.astype(np.int64) + 2**32 + 1)).any()
