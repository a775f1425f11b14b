"""A product that a policy saves runs once in the forward pass and twice in the backward."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import te_runtime as ter
from tests.jax.layers import assert_near, both_passes, draw, jitted, mlp, mlp_inputs, terj
from tests.xla.support import call_sites

POLICIES = ["dots_saveable", "dots_with_no_batch_dims_saveable"]
create = ter.QuantizerSet.create


def checkpointed(layer, name):
    policy = name and getattr(terj.checkpoint_policies, name)
    return jax.checkpoint(lambda *arrays: jnp.sin(layer(*arrays)), policy=policy)


def count(layer, name, arrays):
    function = checkpointed(layer, name)
    step = partial(both_passes, function), arrays, jnp.ones(jax.eval_shape(function, *arrays).shape)
    theirs = re.findall(r"stablehlo\.dot_general", jax.jit(step[0]).lower(*step[1:]).as_text())
    return len(theirs) + sum("gemm" in site["op"] for site in call_sites(*step))


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("mode", [None, "current"])
@pytest.mark.parametrize("kind", ["dense", "einsum", "grouped"])
def test_layers_are_saved(kind, mode, name):
    layer = {
        "dense": lambda x, w, **options: terj.dense(x, w[0], **options),
        "einsum": lambda x, w, **options: terj.einsum("td,edf->etf", x, w, **options),
        "grouped": partial(terj.grouped_dense, group_sizes=jnp.array([6, 10])),
    }[kind]
    layer, arrays = partial(layer, quantizer_set=mode and create(mode)), draw((16, 32), (2, 32, 32))
    assert (count(layer, name, arrays), count(layer, None, arrays)) == (3, 4)


@pytest.mark.parametrize("way", ["jax", "unquantized", "current"])
def test_only_one_policy_saves_a_batch(way):
    quantizers = create("current") if way == "current" else None
    einsum = jnp.einsum if way == "jax" else partial(terj.einsum, quantizer_set=quantizers)
    layer, arrays = partial(einsum, "btd,bsd->bts"), draw((2, 16, 32), (2, 16, 32))
    assert [count(layer, name, arrays) for name in POLICIES] == [3, 4]


@pytest.mark.parametrize("name", POLICIES)
def test_jaxs_own_products_are_saved(name):
    assert count(jnp.dot, name, draw((16, 32), (32, 32))) == 3


@pytest.mark.slow
def test_a_block_keeps_its_results_and_amaxes(device):
    arrays, dy = mlp_inputs((16,), 32, 32)
    arrays = [*arrays, (create("delayed"),) * 2]
    assert (count(mlp, POLICIES[1], arrays), count(mlp, None, arrays)) == (6, 8)
    saved, plain = (jitted(checkpointed(mlp, name), arrays, dy) for name in (POLICIES[1], None))
    assert_near(saved, plain, 1e-6)


@pytest.mark.slow
def test_a_mixture_is_saved():
    def layer(x, kernel_1, kernel_2):
        return terj.moe(x, *terj.route(x[:, :3], 2), kernel_1, kernel_2)

    arrays = draw((16, 32), (3, 32, 32), (3, 16, 32))
    assert (count(layer, POLICIES[1], arrays), count(layer, None, arrays)) == (6, 8)
