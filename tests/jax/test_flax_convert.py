"""`terj.nnx.convert` and `freeze`, on models that are written with Flax's own layers."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import te_runtime as ter
from tests.jax.layers import MODES, assert_near, draw, noise, terj
from tests.jax.test_flax import nnx, optax, through_orbax
from tests.jax.test_flax_defaults import linen, seeds
from tests.xla.support import call_sites

create = ter.QuantizerSet.create
CURRENT, NORMAL = create("current"), nnx.initializers.normal(1.0)

# How to build each layer, and its input's shape.
LAYERS = {
    "linear": (partial(nnx.Linear, 32, 16), (2, 8, 32)),
    "heads": (partial(nnx.LinearGeneral, 32, (2, 16)), (2, 8, 32)),
    "two axes": (partial(nnx.LinearGeneral, (2, 16), 32, axis=(-1, 1)), (4, 2, 4, 16)),
    "batch axis": (partial(nnx.LinearGeneral, 32, 16, batch_axis={0: 2}), (2, 8, 32)),
    "einsum": (partial(nnx.Einsum, "btd,ndh->bhtn", (2, 32, 16), (16, 2)), (2, 8, 32)),
    "einsum, k last": (partial(nnx.Einsum, "...d,fd->...f", (16, 32), (16,)), (2, 8, 32)),
    "einsum, batch": (partial(nnx.Einsum, "ted,def->tef", (32, 2, 16), (2, 16)), (8, 2, 32)),
    "lora": (partial(nnx.LoRALinear, 32, 16, lora_rank=2, b_initializer=NORMAL), (16, 32)),
}


def build(name, **options):
    make, shape = LAYERS[name]
    return make(bias_init=NORMAL, rngs=nnx.Rngs(0), **options), jnp.asarray(draw(shape)[0])


class Model(nnx.Module):
    def __init__(self, seed=0, **options):
        options["rngs"] = nnx.Rngs(seed)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, **options)
        self.head = nnx.Linear(32, 16, **options)

    def __call__(self, x):
        return self.head(x + self.attention(x))


PATHS = [*(("attention", name) for name in ("key", "out", "query", "value")), ("head",)]
X = draw((2, 8, 32))[0]


def loss(model, x):
    return (model(x).astype(jnp.float32) ** 2).mean()


@nnx.jit
def run(model, x):
    return model(x)


@nnx.jit
def both_passes(model, x):
    return model(x), nnx.grad(loss, argnums=(0, 1))(model, x)


@nnx.jit
def step(model, optimizer, x):
    value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, terj.nnx.DIFFERENTIABLE))(
        model, x
    )
    optimizer.update(model, grads)
    terj.update_quantizers(model, grads)
    return value


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_follows_flax(device, name):
    layer, x = build(name, precision="highest")
    expected = both_passes(layer, x)
    assert terj.nnx.convert(layer, create("none")) == [()]
    assert_near(both_passes(layer, x), expected, 1e-5)
    terj.nnx.convert(layer, CURRENT)
    results = both_passes(layer, x)
    assert_near(results, expected, 0.15)
    assert abs(results[0] - expected[0]).max() > 1e-2


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_each_layer_keeps_its_dtypes(name, dtype):
    layer, x = build(name, dtype=dtype)
    expected = nnx.eval_shape(both_passes, layer, x.astype(jnp.bfloat16))
    terj.nnx.convert(layer, CURRENT)
    results = nnx.eval_shape(both_passes, layer, x.astype(jnp.bfloat16))
    assert jax.tree.leaves(results) == jax.tree.leaves(expected)


@pytest.mark.parametrize("mode", ["current", "delayed"])
def test_a_converted_linear_makes_the_calls_of_our_own(mode):
    def sites(layer):
        return call_sites(jax.value_and_grad(loss, (0, 1)), layer, X)

    theirs = nnx.Linear(32, 16, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    terj.nnx.convert(theirs, create(mode))
    ours = terj.nnx.Linear(32, 16, dtype=jnp.bfloat16, quantizer_set=create(mode), rngs=nnx.Rngs(0))
    assert sites(theirs) == sites(ours) != []


def test_parameters_stay_and_converting_again_changes_the_recipe_or_turns_it_off():
    model = Model()
    before, graph = run(model, X), nnx.graphdef(model)
    variables = {path: it for path, it in nnx.iter_graph(model) if isinstance(it, nnx.Param)}
    assert terj.nnx.convert(model, None) == []
    assert terj.nnx.convert(model, create("delayed")) == PATHS
    assert len(nnx.to_flat_state(nnx.state(model, terj.nnx.QuantizerState))) == 5
    assert terj.nnx.convert(model, CURRENT) == PATHS
    now = {path: it for path, it in nnx.iter_graph(model) if isinstance(it, nnx.Variable)}
    assert now.keys() == variables.keys() and all(now[path] is variables[path] for path in now)
    assert isinstance(model.attention.query, nnx.LinearGeneral)
    fresh = Model()
    terj.nnx.convert(fresh, CURRENT)
    assert (run(model, X) == run(fresh, X)).all() and (run(model, X) != before).any()
    assert terj.nnx.convert(model, None) == PATHS
    assert nnx.graphdef(model) == graph and (run(model, X) == before).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MODES, "mxfp4", "groupwise"])
def test_restore_convert_train_and_freeze(device, mode, tmp_path):
    saved, model = Model(1, dtype=jnp.bfloat16), Model(dtype=jnp.bfloat16)
    nnx.update(model, through_orbax(nnx.state(saved), nnx.state(model), tmp_path))
    optimizer = nnx.Optimizer(model, optax.sgd(0.2), wrt=nnx.Param)
    terj.nnx.convert(model, create(mode))
    assert_near(
        run(model, X), run(saved, X), 0.3 if mode in ("mxfp4", "groupwise") else noise(mode)
    )
    losses = [step(model, optimizer, X) for _ in range(3)]
    assert losses[2] < 0.9 * losses[0]
    if mode == "delayed":
        history = model.attention.query.quantizers.get_value().x.amax_history
        assert (history == abs(X.astype(jnp.bfloat16)).max()).sum() == 3
    before = run(model, X)
    assert terj.nnx.freeze(model) == PATHS
    assert_near(run(model, X), before, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mode", ["delayed", "block_2d", "groupwise"])
def test_each_layer_freezes(device, name, mode, casts):
    layer, x = build(name)
    terj.nnx.convert(layer, create(mode))
    before = run(layer, x)
    if mode != "groupwise":
        assert_near(run(terj.nnx.prequantize(layer), x), before, 0)
    assert terj.nnx.freeze(layer) == [()] and terj.nnx.freeze(layer) == []
    assert isinstance(layer.kernel, terj.nnx.Frozen)
    casts.clear()
    assert_near(layer(x), before, 1e-6)
    assert len(casts) <= (mode != "groupwise")


def test_a_set_for_experts_is_refused_before_any_change():
    layer, _ = build("linear")
    with pytest.raises(ValueError, match="only experts take"):
        terj.nnx.convert(layer, create("delayed", n_groups=2))
    assert type(layer) is nnx.Linear


def test_a_frozen_layer_keeps_its_dtype_and_its_kernel():
    layer, x = build("linear", use_bias=False)
    terj.nnx.convert(layer, CURRENT)
    terj.nnx.freeze(layer)
    assert layer(x.astype(jnp.bfloat16)).dtype == np.float32
    terj.nnx.convert(layer, None)
    assert_near(layer(x), x @ layer.kernel.get_value().dequantize(), 1e-6)


def test_a_frozen_layer_that_cannot_take_the_recipe_is_left_working():
    model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=nnx.Rngs(seed)) for seed in range(2)))
    for layer, mode in zip(model.layers, ("groupwise", "rowwise"), strict=True):
        terj.nnx.convert(layer, create(mode))
    terj.nnx.freeze(model)
    expected = model(X)
    with pytest.warns(UserWarning, match="layers.0: its frozen groupwise kernel"):
        assert terj.nnx.convert(model, CURRENT) == [("layers", 1)]
    assert_near(model(X), expected, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["delayed", "rowwise"])
def test_our_own_layers_change_recipe_and_freeze(mode):
    def model(recipe):
        options = {"quantizer_set": recipe, "rngs": nnx.Rngs(0)}
        return nnx.Sequential(
            terj.nnx.Linear(32, 32, **options),
            terj.nnx.LayerNormLinear(32, 32, **options),
            terj.nnx.LayerNormMLP(32, 16, activation_type="swiglu", **options),
            terj.nnx.MoE(3, 2, 32, 16, shared_features=16, **options),
        )

    converted, built = model(create("nvfp4")), model(create(mode))
    paths = terj.nnx.convert(converted, create(mode))
    assert len(paths) == 5 and type(converted.layers[3].router) is nnx.Linear
    assert_near(jax.tree.leaves(converted), jax.tree.leaves(built), 0)
    expected = run(built, X)
    assert_near(run(converted, X), expected, 0)
    assert terj.nnx.freeze(converted) == paths
    assert_near(run(converted, X), expected, 0)
    assert terj.nnx.convert(built, None) == paths
    assert_near(run(built, X), run(model(None), X), 0)


class Scanned(nnx.Module):
    def __init__(self):
        def layer(key):
            return nnx.LinearGeneral(32, 32, rngs=nnx.Rngs(key))

        self.layers = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x) * 2, out_axes=nnx.Carry)(x, self.layers)


@pytest.mark.slow
def test_layers_that_are_stacked_for_a_scan():
    model = Scanned()
    plain = run(model, X)
    terj.nnx.convert(model, create("nvfp4"))
    assert len({*model.layers.quantizers.get_value().dgrad.seed.ravel().tolist()}) == 3
    terj.nnx.convert(model, create("delayed"))
    step(model, nnx.Optimizer(model, optax.sgd(0.0), wrt=nnx.Param), X)
    scales = model.layers.quantizers.get_value().x.scale.ravel()
    assert scales[0] > scales[1] > scales[2]
    before = run(model, X)
    assert_near(before, plain, 0.1)
    assert_near(run(terj.nnx.prequantize(model), X), before, 0)
    terj.nnx.freeze(model)
    assert_near(run(model, X), before, 0)


def test_each_layer_gets_a_seed_of_its_own():
    def found(seed):
        terj.nnx.convert(model := Model(), create("nvfp4", seed=seed))
        return seeds(nnx.state(model))

    assert found(0) == found(0) and len({*found(0), *found(1)}) == 10


@pytest.mark.slow
def test_shardings_stay():
    with jax.set_mesh(jax.make_mesh((2,), ("tp",), devices=jax.devices("cpu")[:2])):
        metadata = {"out_sharding": (None, "tp", None)}
        layer = nnx.LinearGeneral(32, (2, 16), kernel_metadata=metadata, rngs=nnx.Rngs(0))
        optimizer, expected = nnx.Optimizer(layer, optax.sgd(0.1), wrt=nnx.Param), run(layer, X)
        terj.nnx.convert(layer, create("delayed"))
        y = run(layer, X)
        step(layer, optimizer, X)
    assert y.sharding.spec == expected.sharding.spec
    assert_near(y, expected, 0.1)
    assert layer.kernel[...].sharding.spec == P(None, "tp", None)
    assert layer.kernel.get_metadata("out_sharding") == metadata["out_sharding"]


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * x @ self.kernel[...]


class Named(nnx.Linear):
    def describe(self):
        return "mine"


def test_layers_that_cannot_be_converted_are_left_and_reported():
    rngs = nnx.Rngs(0)
    left = (
        Doubled(32, 32, rngs=rngs),
        nnx.Linear(32, 32, dot_general=terj.dot_general, rngs=rngs),
        nnx.Linear(32, 32, param_dtype=jnp.complex64, rngs=rngs),
    )
    model = nnx.Sequential(Named(32, 32, rngs=rngs), *left)
    with pytest.warns(UserWarning, match=r"(?s)1: Doubled has.*2: .*dot_general.*3: .*complex64"):
        assert terj.nnx.convert(model, CURRENT) == [("layers", 0)]
    assert model.layers[0].describe() == "mine" and model(X).shape == X.shape
    assert (pickle.loads(pickle.dumps(model.layers[0]))(X) == model.layers[0](X)).all()
    with pytest.raises(ValueError, match=r"(?s)matched no layer.*own __call__"):
        terj.nnx.convert(nnx.Sequential(*left), CURRENT)


def test_the_filter_and_the_refusals():
    model = Model()
    with pytest.raises(ValueError, match="convert first"):
        terj.nnx.freeze(model)
    with pytest.raises(ValueError, match="5 were filtered out"):
        terj.nnx.convert(model, CURRENT, filter=lambda path, layer: False)
    with pytest.raises(ValueError, match="has 0 linear layers"):
        terj.nnx.convert(nnx.LayerNorm(4, rngs=nnx.Rngs(0)), CURRENT)
    with pytest.raises(TypeError, match=r"QuantizerSet\.create"):
        terj.nnx.convert(model, "current")
    with pytest.raises(TypeError, match=r"use terj\.quantized"):
        terj.nnx.convert(linen.Dense(4), CURRENT)
    assert terj.nnx.convert(model, CURRENT, filter=lambda path, _: "head" not in path) == PATHS[:4]
    assert type(model.head) is nnx.Linear


def test_a_kernel_that_is_no_matrix_is_not_frozen():
    layer = nnx.Einsum("btd,dfs->btf", (32, 16, 2), rngs=nnx.Rngs(0))
    expected = layer(X)
    terj.nnx.convert(layer, CURRENT)
    with pytest.warns(UserWarning, match="not frozen"):
        assert terj.nnx.freeze(layer) == []
    assert_near(layer(X), expected, 0.1)


def test_quantized_takes_a_linen_models_projections_and_not_its_scores():
    model = linen.MultiHeadDotProductAttention(2)
    variables = model.init(jax.random.key(0), X)
    apply = terj.quantized(model.apply, CURRENT)
    found = apply.explain(variables, X)
    assert [dot.scope.rpartition("/")[2] for dot in found.taken] == ["query", "key", "value", "out"]
    assert len(found.left) == 2
    assert_near(jax.jit(apply)(variables, X), model.apply(variables, X), 0.15)
