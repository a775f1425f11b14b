"""Train a tensor- and sequence-parallel MLP, with each transfer hidden behind a product.

    python scripts/examples/train_parallel_mlp.py             one process, all its devices
    python scripts/examples/train_parallel_mlp.py --ranks 2   a process for each rank

Tokens are sharded outside the block, and the hidden features inside it.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_job import join_jax

import te_runtime as ter
import te_runtime.jax as terj

BATCH, SEQUENCE, HIDDEN, WIDE = 2, 64, 64, 256
COLLECTIVES = tuple(
    map(
        terj.CollectiveOpSet.create,
        (terj.CollectiveOp.ALL_GATHER, terj.CollectiveOp.REDUCE_SCATTER),
    )
)


def loss_of(weights, x, target, quantizers):
    y = terj.layernorm_mlp(
        *(x, weights["gamma"], None, (weights["up"], weights["down"]), None, "rmsnorm"),
        activation_type=("silu", "linear"),
        collective_op_sets=COLLECTIVES,
        quantizer_sets=quantizers,
    )
    return jnp.mean(jnp.square(y.astype(jnp.float32) - target))


@jax.jit
def step(weights, x, target, quantizers):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, target, quantizers)
    return jax.tree.map(lambda w, g: w - 2.0 * g, weights, gradients), loss


def train(steps=8, scaling="current"):
    """The loss at each step."""
    mesh, rng = Mesh(np.array(jax.devices()), ("tp",)), np.random.default_rng(0)

    def sharded(values, *axes, dtype=np.float32):
        sharding = NamedSharding(mesh, P(*axes))
        return jax.make_array_from_callback(
            values.shape, sharding, values.astype(dtype).__getitem__
        )

    weights = {
        "gamma": sharded(np.ones(HIDDEN)),
        "up": sharded(rng.normal(0, HIDDEN**-0.5, (HIDDEN, 2, WIDE)), None, None, "tp"),
        "down": sharded(rng.normal(0, WIDE**-0.5, (WIDE, HIDDEN)), "tp"),
    }
    tokens = rng.normal(size=(BATCH, SEQUENCE, HIDDEN))
    x = sharded(tokens, None, "tp", dtype=jnp.bfloat16)
    target = sharded(np.tanh(tokens[..., ::-1]), None, "tp")
    quantizers, losses = (ter.QuantizerSet.create(scaling),) * 2, []
    with terj.collective_gemm_bootstrap(mesh, "tp", implementation="ring"):
        for _ in range(steps):
            weights, loss = step(weights, x, target, quantizers)
            losses.append(float(loss))
    return losses


def on_each_rank(comm):
    join_jax(comm)
    return train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int)
    ranks = parser.parse_args().ranks
    for number, loss in enumerate(ter.launch(on_each_rank, ranks)[0] if ranks else train()):
        print(f"step {number}: loss {loss:.4f}")
