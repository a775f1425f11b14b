"""A Flax layer on a mesh gives what it gives on one device, and communicates as it was asked."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_runtime as ter
from tests.collective.jax_checks import GATHER, SCATTER, terj
from tests.jax.layers import assert_near, draw
from tests.jax.test_collective import mesh_of

nnx = pytest.importorskip("flax.nnx")
linen = pytest.importorskip("flax.linen")

PAIR = {"collective_op_sets": (GATHER, SCATTER)}
COLUMNS = {"kernel_axes": (None, "tp")}
CASES = [
    ("Linear", {"collective_op_set": GATHER}, "collective-permute"),
    ("Linear", {"collective_op_set": SCATTER}, "collective-permute"),
    ("Linear", {**COLUMNS, "input_axes": ["dp", None]}, "all-reduce"),
    ("LayerNormLinear", {"collective_op_set": GATHER}, "collective-permute"),
    ("LayerNormLinear", COLUMNS, "all-reduce"),
    ("LayerNormMLP", PAIR, "collective-permute"),
    (
        "LayerNormMLP",
        {"kernel_1_axes": (None, None, "tp"), "kernel_2_axes": ("tp", None)},
        "all-reduce",
    ),
    ("Experts", PAIR, "reduce-scatter"),
    (
        "Experts",
        {"kernel_1_axes": (None, None, "tp"), "kernel_2_axes": (None, "tp", None)},
        "all-reduce",
    ),
]


def run(name, **options):
    """The loss with its gradients, and the compiled program."""
    options |= {"use_bias": True, "bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    options |= {"activation_type": "swiglu"} if name == "LayerNormMLP" else {}
    experts = [3] * (name == "Experts")
    graph, state = nnx.split(getattr(terj.nnx, name)(*experts, 8, 12, **options))

    def loss(state, x):
        return jnp.sin(nnx.merge(graph, state)(x, *[[7, 0, 6]] * len(experts))).sum()

    arguments = state, *draw((16, 8))
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arguments).compile()
    return compiled(*arguments), compiled.as_text()


plain = functools.cache(lambda name: run(name)[0])


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("name", "options", "word"), CASES, ids=[f"{name}-{word}" for name, _, word in CASES]
)
@pytest.mark.slow
def test_nnx_layers(name, options, word, kind):
    with jax.set_mesh(mesh_of(kind, dp=2, tp=2)):
        results, text = run(name, **options)
    assert word in text
    assert_near(results, plain(name), 1e-5)


def test_an_unknown_sharding_argument_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"kernel_axes is no argument.*kernel_1_axes"):
        terj.nnx.LayerNormMLP(8, 8, kernel_axes=(None, "tp"), rngs=nnx.Rngs(0))


def test_a_linen_layer_is_sharded_by_its_kernel():
    x, w = draw((16, 8), (8, 12))
    hook = terj.linen.dot_general_cls(ter.QuantizerSet.create("current"))
    apply = jax.jit(linen.Dense(12, use_bias=False, dot_general_cls=hook).apply)
    expected = apply({"params": {"kernel": w}}, x)
    with jax.set_mesh(mesh_of(tp=2)):
        y = apply({"params": {"kernel": jax.device_put(w, P(None, "tp"))}}, x)
    assert y.sharding.spec == P(None, "tp")
    assert_near(y, expected, 1e-6)


def test_gated_experts_that_the_ranks_cannot_share_are_refused():
    experts = terj.nnx.Experts(3, 8, 3, rngs=nnx.Rngs(0), **PAIR)
    with jax.set_mesh(mesh_of(tp=2)), pytest.raises(ValueError, match=r"hidden axis.*2 ranks"):
        experts(*draw((16, 8)), [7, 0, 6])
