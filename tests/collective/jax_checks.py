"""Checks of the JAX layers and transfers that hold for any mesh, in one process or in several."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax_job import join_jax

import te_runtime as ter
import te_runtime.jax as terj
from tests.collective.support import assert_near
from tests.fresh_process import ROOT

GATHER = terj.CollectiveOpSet.create(terj.CollectiveOp.ALL_GATHER)
SCATTER = terj.CollectiveOpSet.create(terj.CollectiveOp.REDUCE_SCATTER)
TOLERANCES = {None: 2e-2, "nvfp4": 0.4}


def example(name):
    return runpy.run_path(str(ROOT / "scripts" / "examples" / f"{name}.py"))


def join(comm):
    if comm.device == "cpu":  # XLA's own collectives would listen at this machine's name
        from jax._src.lib import _jax

        make = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
    join_jax(comm)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.bfloat16)


def everywhere(mesh, values):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P()), values.__getitem__)


def assert_shards_near(result, expected, tolerance):
    """Each process checks what it holds."""
    assert result.shape == expected.shape
    for shard in result.addressable_shards:
        assert_near(np.asarray(shard.data), expected[shard.index], tolerance)


def with_gradients(layer):
    def run(cotangent, *operands):
        y, pull_back = jax.vjp(layer, *operands)
        cotangent = (
            jax.sharding.reshard(cotangent, jax.typeof(y).sharding)
            if any(jax.typeof(y).sharding.spec)
            else cotangent
        )
        return y, *pull_back(cotangent)

    return jax.jit(run)


def dense(mesh, collective, mode=None, tokens=(2, 128), layer=None):
    """Later tokens are larger, so that a scale which is applied to another rank's rows shows."""
    growth = np.linspace(1, 4, tokens[-1])[:, None]
    x, dy = ((normal(seed, *tokens, 128) * growth).astype(jnp.bfloat16) for seed in (0, 1))
    w, b = normal(2, 128, 128), 30 * normal(3, 128)
    quantizers = mode and ter.QuantizerSet.create(mode)

    def product(x, w, b):
        dims = (x.ndim - 1,), (0,)
        return terj.dense(x, w, b, dims, collective_op_set=collective, quantizer_set=quantizers)

    function = with_gradients(layer(product) if layer else product)
    operands = [everywhere(mesh, array) for array in (dy, x, w, b)]
    compiled = function.lower(*operands).compile()
    x, w, b, dy = (array.astype(np.float64) for array in (x, w, b, dy))
    flat = x.reshape(-1, 128), dy.reshape(-1, 128)
    expected = x @ w + b, dy @ w.T, flat[0].T @ flat[1], flat[1].sum(0)
    for result, wanted in zip(compiled(*operands), expected, strict=True):
        assert_shards_near(result, wanted, TOLERANCES.get(mode, 0.1))
    return compiled.as_text()


def on_each(mesh, function, x):
    """`function` of each device's row of x."""
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"))
    return jax.jit(mapped)(everywhere(mesh, x))


def sendrecv(mesh):
    size = mesh.shape["tp"]
    x = np.arange(1, 3 * size + 1, dtype=np.float32).reshape(size, 3)
    ring, chain = [(i, (i + 1) % size) for i in range(size)], [(i, i + 1) for i in range(size - 1)]

    def loops(x):
        x = jax.lax.scan(lambda x, _: (terj.sendrecv(x, "tp", ring), None), x, length=2)[0]
        body = lambda state: (state[0] + 1, terj.sendrecv(state[1], "tp", ring))  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] < 3, body, (0, x))[1]

    assert_shards_near(on_each(mesh, loops, x), np.roll(x, 5, 0), 0)

    def gradient(x):
        return jax.grad(
            lambda y: (jax.checkpoint(lambda y: terj.sendrecv(y, "tp", chain))(y) * x).sum()
        )(x)

    assert_shards_near(on_each(mesh, gradient, x), np.concatenate([x[1:], 0 * x[:1]]), 0)


def send_and_recv(mesh):
    """No send has a result, and the messages are large enough for the CPU to overlap calls."""
    size, perm = mesh.shape["tp"], [(0, 1)]
    x = np.ones((size, 1 << 18), np.float32)

    def exchange(x):
        for digit in (1, 2):
            terj.send(digit * x, "tp", perm)
        first, second = terj.recv(x, "tp", perm), terj.recv(x, "tp", perm)
        jax.lax.scan(
            lambda _, digit: (terj.send(digit * x, "tp", perm), None), None, jnp.arange(3.0, 6)
        )

        def append(state):
            return state[0] + 1, 10 * state[1] + terj.recv(x, "tp", perm)

        return jax.lax.while_loop(lambda state: state[0] < 3, append, (0, 10 * first + second))[1]

    assert_shards_near(on_each(mesh, exchange, x), 12345.0 * (np.arange(size) == 1)[:, None] * x, 0)


def refuses_unsound_transfers(mesh):
    x, like = np.ones((mesh.shape["tp"], 2), np.float32), jax.ShapeDtypeStruct((2,), np.float32)
    for function in (
        lambda row: terj.send(row, "tp", [(0, 1)]),
        lambda row: terj.recv(row, "tp", [(0, 1)]),
        lambda _: terj.recv(like, "tp", [(0, 1)]),
    ):
        with pytest.raises(TypeError, match="under vmap"):
            on_each(mesh, jax.vmap(function), x)
    for transfer in (terj.send, terj.recv):
        with pytest.raises(ValueError, match="cannot send to itself"):
            on_each(mesh, lambda x, transfer=transfer: transfer(x, "tp", [(0, 0)]), x)


def trains_the_mlp():
    losses = example("train_parallel_mlp")["train"]()
    assert losses[-1] < 0.6 * losses[0], losses


def runs_the_pipeline():
    error, losses = example("pipeline")["run"]()
    assert error < 5e-3
    assert losses[-1] < 0.7 * losses[0], losses
