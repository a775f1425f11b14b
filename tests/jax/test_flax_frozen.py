"""Training above kernels that are stored once, quantized."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import te_runtime as ter
import te_runtime.jax as terj
from tests.jax.test_flax import nnx, optax, through_orbax

MODES = ["current", "rowwise", "block_1d", "block_2d", "mxfp8", "mxfp4", "nvfp4", "groupwise"]
create = ter.QuantizerSet.create


def draw(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def error(result, expected):
    return float(jnp.linalg.norm(result - expected) / jnp.linalg.norm(expected))


def input_gradient(layer, x):
    y, backward = jax.vjp(layer, x)
    return backward(draw(9, *y.shape))[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("usage", "axis"), [("rhs", 0), ("rhs_trans", 1)])
def test_dense(mode, usage, axis):
    sets, x = create(mode), draw(0, 16, 144)
    kernel = ter.quantize(jnp.moveaxis(draw(1, 144, 48), 0, axis), sets.kernel, usage=usage)
    expected = input_gradient(lambda x: jnp.tensordot(x, kernel.dequantize(), (1, axis)), x)
    for given in (None, sets):
        dx = input_gradient(
            lambda x, s=given: terj.dense(x, kernel, None, (1, axis), quantizer_set=s), x
        )
        assert error(dx, expected) < (0.08 if given and mode == "current" else 1e-5)


def test_a_wide_gradient_goes_through_the_forward_copy():
    kernel = ter.quantize(draw(0, 64, 64), ter.Quantizer("int4", "groupwise"))
    y, backward = jax.vjp(lambda x: terj.dense(x, kernel), jnp.eye(64))
    assert (y == backward(jnp.eye(64))[0].T).all()


def test_a_gated_flax_layer_takes_a_checkpoints_kernel():
    layer, x = (
        terj.nnx.LayerNormMLP(32, 16, activation_type="swiglu", rngs=nnx.Rngs(0)),
        draw(0, 4, 32),
    )
    layer.bias_1[...] = draw(1, 2, 16)
    expected, weight = layer(x), layer.kernel_1[...].reshape(32, 32).T
    q = ter.Quantizer("int8", "groupwise")
    layer.kernel_1 = terj.nnx.Frozen(ter.quantize(weight, q, usage="rhs_trans").T)
    assert 0 < error(layer(x), expected) < 0.02


def test_a_per_channel_checkpoint_with_one_activation_scale():
    x, sets = draw(0, 16, 64), create("delayed")
    data, scales = draw(1, 48, 64).astype(jnp.float8_e4m3fn), jnp.exp(draw(2, 48, 1))
    kernel, values = ter.ScaledTensor(data, scales, "rowwise"), data.astype("f") * scales

    def layer(x, sets):
        return terj.dense(x, kernel, None, (1, 1), quantizer_set=sets)

    y, backward = jax.vjp(layer, x, sets)
    dx, seen = backward(y)
    assert error(y, x @ values.T) < 0.04 and error(dx, y @ values) < 1e-5
    assert terj.update_quantizers(sets, seen).x.amax_history.max() == abs(x).max()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_mixture(mode):
    sets, x = (create(mode, n_groups=3),) * 2, draw(0, 16, 32)
    wide = draw(1, 3, 32, 64) / 6, draw(2, 3, 32, 32) / 6
    kernels = [ter.quantize(kernel, sets[0].kernel, usage="rhs") for kernel in wide]

    def gradient(kernels, sets):
        def layer(x):
            return terj.moe(x, *terj.route(x[:, :3], 2), *kernels, quantizer_sets=sets)

        return input_gradient(layer, x)

    expected = gradient([kernel.dequantize() for kernel in kernels], (None, None))
    assert error(gradient(kernels, (None, None)), expected) < 1e-5
    assert error(gradient(kernels, sets), expected) < (0.3 if "fp4" in mode else 0.12)


@pytest.mark.parametrize("op", ["ALL_GATHER", "REDUCE_SCATTER"])
def test_a_collective_layer(op):
    sets, x = create("block_1d"), draw(0, 2, 8, 256)
    data, scales = draw(1, 256, 256).astype(jnp.float8_e4m3fn), jnp.exp(draw(2, 256, 2))
    kernel = ter.ScaledTensor(data, scales, "block_1d", dq_dtype="f32")
    ops = terj.CollectiveOpSet.create(terj.CollectiveOp[op], axis_name="tp")
    tokens, features = P(None, "tp"), P(None, None, "tp")
    specs = (tokens, P("tp"), features) if op == "ALL_GATHER" else (features, tokens, tokens)

    def layer(x, kernel):
        return terj.dense(x, kernel, None, (2, 1), collective_op_set=ops, quantizer_set=sets)

    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("tp",))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
    expected = input_gradient(lambda x: x @ kernel.dequantize().T, x)
    assert error(input_gradient(jax.jit(lambda x: mapped(x, kernel)), x), expected) < 1e-5


@pytest.mark.parametrize("spec", [P("tp"), P(None, "tp")], ids=["rows", "sum"])
def test_sharded_integers_stay_sharded(spec):
    q = ter.Quantizer("int4", "groupwise", group_size=32, zero_point=True)
    x, weight = draw(0, 8, 128), draw(1, 16, 128)
    placement = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), ("tp",)), spec)

    def layer(weight):
        return terj.dense(x, ter.quantize(weight, q, usage="rhs_trans"), None, (1, 1))

    sharded = jax.device_put(weight, placement)
    assert error(jax.jit(layer)(sharded), layer(weight)) < 1e-6
    assert "all-gather" not in jax.jit(layer).lower(sharded).compile().as_text()


def test_training_through_integer_kernels():
    x, kernel, sets = draw(0, 8, 64), draw(1, 64, 32), create("groupwise", fwd_dtype="int8")
    ours = jax.grad(lambda *a: (terj.dense(*a, quantizer_set=sets) ** 2).sum(), (0, 1))(x, kernel)
    wide = jax.grad(lambda x, kernel: ((x @ kernel) ** 2).sum(), (0, 1))(x, kernel)
    assert all(1e-4 < error(*pair) < 0.02 for pair in zip(ours, wide, strict=True))
    with pytest.raises(ValueError, match="not prequantized"):
        terj.prequantize(kernel, sets)


def frozen_mixture(mode, seed):
    model = terj.nnx.MoE(
        3, 2, 32, 32, shared_features=32, quantizer_set=create(mode), rngs=nnx.Rngs(seed)
    )
    model.freeze()
    return model


@pytest.mark.parametrize("mode", ["delayed", "nvfp4", "groupwise"])
@pytest.mark.slow
def test_only_the_router_trains_and_orbax_keeps_the_rest(mode, tmp_path):
    model, restored, x = frozen_mixture(mode, 0), frozen_mixture(mode, 1), draw(0, 16, 32)
    optimizer, before = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), model(x)
    gradients = nnx.grad(lambda model: (model(x) ** 2).sum())(model)
    assert list(gradients) == ["router"]
    optimizer.update(model, gradients)
    nnx.update(restored, through_orbax(nnx.state(model), nnx.state(restored), tmp_path))
    assert (restored(x) == model(x)).all() and (model(x) != before).any()
