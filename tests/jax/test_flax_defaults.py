"""The Flax layers are right with nothing but their default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_runtime as ter
from tests.jax.layers import draw, terj

nnx = pytest.importorskip("flax.nnx")
linen = pytest.importorskip("flax.linen")
NVFP4 = ter.QuantizerSet.create("nvfp4")


def seeds(tree):
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, ter.QuantizerSet))
    return [node.dgrad.seed.item() for node in nodes if isinstance(node, ter.QuantizerSet)]


def test_each_layer_draws_its_seed_and_leaves_the_parameters_alone():
    def build(seed, recipe=NVFP4):
        options = {"quantizer_set": recipe, "rngs": nnx.Rngs(seed)}
        return nnx.Sequential(
            terj.nnx.Linear(16, 16, **options),
            terj.nnx.LayerNormLinear(16, 16, **options),
            terj.nnx.LayerNormMLP(16, 16, **options),
            terj.nnx.Experts(2, 16, 16, **options),
        )

    first, again, other = (seeds(nnx.state(build(seed))) for seed in (0, 0, 1))
    assert first == again and len({*first, *other}) == 12
    states = (nnx.state(build(0, recipe), nnx.Param) for recipe in (NVFP4, None))
    jax.tree.map(np.testing.assert_array_equal, *states)


def test_each_linen_layer_draws_its_seed():
    hook = terj.linen.dot_general_cls(NVFP4)
    model = linen.Sequential([linen.Dense(16, dot_general_cls=hook) for _ in range(2)])
    found = [seeds(model.init(jax.random.key(seed), jnp.ones((16, 16)))) for seed in (0, 1)]
    assert len({*found[0], *found[1]}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "highest"}], ids=str)
@pytest.mark.parametrize("mode", ["none", "block_1d"])
def test_float32_parameters_get_float32_gradients(mode, options):
    recipe = ter.QuantizerSet.create(mode)
    layer = terj.nnx.Linear(
        8, 8, dtype=jnp.bfloat16, quantizer_set=recipe, rngs=nnx.Rngs(0), **options
    )
    grads = nnx.grad(lambda m: m(jnp.ones((257, 8))).astype(jnp.float32).sum())(layer)
    assert (grads.kernel[0, 0], grads.bias[0]) == (257, 257)  # bf16 has no 257


@pytest.mark.slow
def test_a_checkpoints_projections_by_name():
    x, gate_proj, up_proj, down_proj = draw((6, 8), (12, 8), (12, 8), (8, 12))

    def reference(x):
        return (jax.nn.silu(x @ gate_proj.T) * (x @ up_proj.T)) @ down_proj.T

    experts = terj.nnx.Experts(1, 8, 12, rngs=nnx.Rngs(0))
    experts.kernel_1[...] = jnp.concatenate([gate_proj.T, up_proj.T], -1)[None]
    experts.kernel_2[...] = jnp.asarray(down_proj.T)[None]
    np.testing.assert_allclose(experts(x, jnp.array([6])), reference(x), atol=1e-4)

    options = {"activation_type": ("silu", "linear"), "norm_type": "rmsnorm", "use_bias": False}
    block = terj.nnx.LayerNormMLP(8, 12, **options, rngs=nnx.Rngs(0))
    block.kernel_1[...] = jnp.stack([gate_proj.T, up_proj.T], 1)
    block.kernel_2[...] = jnp.asarray(down_proj.T)
    normed = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(block(x), reference(normed), atol=1e-4)


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "Experts"])
def test_assigning_a_recipe_is_refused(kind):
    layer = getattr(terj.nnx, kind)(*[4] * (2 + (kind == "Experts")), rngs=nnx.Rngs(0))
    for name in ("quantizer_set", "quantizers" if "Linear" in kind else "quantizers_2"):
        with pytest.raises(AttributeError, match="cannot be assigned"):
            setattr(layer, name, NVFP4)


def test_assigning_a_dot_general_is_refused():
    layer = nnx.clone(terj.nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    with pytest.raises(AttributeError, match="has its own dot_general"):
        layer.dot_general = terj.dot_general


def test_a_name_that_flaxs_rules_lack():
    x = jnp.ones((8, 8))
    with linen.logical_axis_rules([("batch", None)]):
        terj.dense(x, x, input_axes=("batch", None))
        with pytest.raises(ValueError, match="input_axes names 'btach'"):
            terj.dense(x, x, input_axes=("btach", None))
