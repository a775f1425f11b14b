"""Collective layers and transfers: over ppermute in one process, and over our own plans in two."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import te_runtime as ter
import te_runtime.jax as terj
from te_runtime.jax.bootstrap import mailboxes
from tests.collective import jax_checks as checks
from tests.collective.jax_checks import GATHER, SCATTER, join
from tests.collective.support import assert_near, run_checks

BOTH = pytest.mark.parametrize("collective", [GATHER, SCATTER], ids=["gather", "scatter"])


def mesh_of(kind=AxisType.Auto, **shape):
    devices = np.array(jax.devices("cpu")[: np.prod([*shape.values()])])
    return Mesh(devices.reshape(*shape.values()), tuple(shape), axis_types=(kind,) * len(shape))


@BOTH
@pytest.mark.parametrize("mode", [None, "current", "delayed"])
def test_each_tensor_travels_once_and_round_the_ring(collective, mode):
    text = checks.dense(mesh_of(tp=4), collective, mode)
    assert "collective-permute" in text
    assert "all-gather" not in text


@pytest.mark.parametrize(
    ("collective", "mode"),
    [(GATHER, "mxfp8"), (SCATTER, "block_2d"), (GATHER, "rowwise"), (SCATTER, "nvfp4")],
)
def test_row_and_block_scales(collective, mode):
    checks.dense(mesh_of(tp=2), collective, mode, tokens=(2, 256))


@pytest.mark.parametrize(
    ("collective", "kind", "tokens"),
    [(GATHER, AxisType.Auto, (64,)), (SCATTER, AxisType.Explicit, (2, 32))],
)
def test_beside_data_parallelism(collective, kind, tokens):
    with jax.set_mesh(mesh := mesh_of(kind, dp=2, tp=2)):
        checks.dense(mesh, collective, tokens=tokens)


def without_shared_scales(mesh, collective):
    """With check_vma off, each shard is quantized by itself."""
    specs = (P(None, "tp"), P(None, "tp"), P("tp")), P(None, None, "tp")
    if collective is SCATTER:
        specs = (P(None, None, "tp"), P("tp"), P()), P(None, "tp")
    layer = jax.shard_map(mesh=mesh, in_specs=specs[0], out_specs=specs[1], check_vma=False)
    checks.dense(mesh, collective, "current", layer=layer)


@BOTH
def test_inside_a_shard_map_with_a_scale_for_each_rank(collective):
    without_shared_scales(mesh_of(tp=2), collective)


@BOTH
def test_delayed_quantizers_see_the_amax_of_all_shards_under_checkpoint(collective):
    x, w = checks.normal(0, 8, 16), checks.normal(1, 16, 16)
    x[5, 9] = 100

    @jax.checkpoint
    def loss(quantizers, x, w):
        y = terj.dense(x, w, collective_op_set=collective, quantizer_set=quantizers)
        return 3 * y.astype(jnp.float32).sum()

    quantizers = ter.QuantizerSet.create("delayed")
    with jax.set_mesh(mesh_of(tp=4)):
        seen = jax.jit(jax.grad(loss))(quantizers, x, w)
    assert (seen.x.scale.item(), seen.dgrad.scale.item()) == (100, 3)
    assert seen.kernel.scale.item() == np.abs(w).max()


@pytest.mark.parametrize("name", ["layernorm_dense", "layernorm_mlp"])
def test_fused_layers_match_their_plain_forms(name):
    def layer(gather, scatter, x, gamma, beta, up, down, up_bias, down_bias):
        if name == "layernorm_dense":
            y = terj.layernorm_dense(x, up, gamma, beta, up_bias, collective_op_set=gather)
        else:
            y = terj.layernorm_mlp(
                *(x, gamma, beta, (up, down), (up_bias, down_bias), "layernorm"),
                transpose_batch_sequence=True,
                activation_type=("silu", "linear"),
                collective_op_sets=(gather, scatter),
            )
        return jnp.sin(y / 50).sum()

    shapes = (8, 4, 16), (16,), (16,), (16, 2, 8), (8, 16), (2, 8), (16,)
    arrays = [checks.normal(seed, *shape).astype(np.float32) for seed, shape in enumerate(shapes)]
    both = jax.jit(jax.value_and_grad(layer, range(2, 9)), static_argnums=(0, 1))
    expected = both(None, None, *arrays)
    with jax.set_mesh(mesh_of(dp=2, tp=2)):
        assert "collective_permute" in both.lower(GATHER, SCATTER, *arrays).as_text()
        results = both(GATHER, SCATTER, *arrays)
    for result, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert_near(result, np.asarray(wanted), 1e-4)


@pytest.mark.parametrize(
    "check", [checks.sendrecv, checks.send_and_recv, checks.refuses_unsound_transfers]
)
def test_transfers(check):
    check(mesh_of(tp=4))


@pytest.mark.parametrize("check", [checks.trains_the_mlp, checks.runs_the_pipeline])
def test_examples(check):
    if jax.default_backend() != "cpu":
        pytest.skip("the examples take the default devices; with a GPU, two processes run them")
    check()


def test_bad_arguments():
    x, mesh = np.ones((4, 4), np.float32), mesh_of(a=2, b=2)
    with pytest.raises(ValueError, match=r"use CollectiveOpSet\.create"):
        terj.CollectiveOpSet(terj.CollectiveOp.ALL_GATHER, terj.CollectiveOp.ALL_GATHER)
    with pytest.raises(ValueError, match="here it can be ALL_GATHER or NONE"):
        terj.layernorm_dense(x, x, x[0], x[0], collective_op_set=SCATTER)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="say which is tensor-parallel"):
        terj.dense(x, x, collective_op_set=GATHER)
    with jax.set_mesh(mesh_of(dp=2)), pytest.raises(ValueError, match="say which is tensor-par"):
        terj.dense(x, x, collective_op_set=GATHER)
    with jax.set_mesh(mesh_of(tp=2)), pytest.raises(ValueError, match="size 3, which 2 ranks"):
        terj.dense(x[:3], x, collective_op_set=GATHER)
    with pytest.raises(ValueError, match=r"inside a jax\.shard_map"):
        terj.send(x, "tp", [(0, 1)])
    for perm, message in (([(0, 100)], "indices 0 to 1"), ([(0, 1), (1, 1)], "destination twice")):
        with pytest.raises(ValueError, match=message):
            checks.on_each(
                mesh_of(tp=2), functools.partial(terj.sendrecv, axis_name="tp", perm=perm), x
            )


def leave_a_message(mesh):
    checks.on_each(mesh, lambda x: (terj.send(x, "tp", [(0, 1)]), x)[1], np.full((2, 1), 7.0))
    jax.effects_barrier()
    assert mailboxes


def test_a_bootstrap_discards_unmatched_sends():
    leave_a_message(mesh := mesh_of(tp=2))
    with terj.collective_gemm_bootstrap(mesh, "tp"):
        assert not mailboxes
        leave_a_message(mesh)
    assert not mailboxes


def test_a_recv_that_nothing_is_sent_to(monkeypatch):
    leave_a_message(mesh_of(tp=2))
    monkeypatch.setattr("te_runtime.jax.transfers.MAILBOX_SECONDS", 0.2)
    receive = functools.partial(terj.recv, axis_name="tp", perm=[(1, 0)])
    with pytest.raises(Exception, match="rank 0 timed out in recv, waiting for rank 1"):
        np.asarray(checks.on_each(mesh_of(tp=2), receive, np.ones((2, 1), np.float32)))
    from jax._src.dispatch import runtime_tokens

    runtime_tokens.clear()  # the failed call's token would fail every later one
    assert not mailboxes


def bootstrapped(implementation, check, *arguments):
    def run(comm):
        mesh = Mesh(np.array(jax.devices()), ("tp",))
        with terj.collective_gemm_bootstrap(mesh, "tp", implementation=implementation, timeout=20):
            check(mesh, *arguments)

    return run


def layers(mesh):
    for collective, mode in ((GATHER, None), (SCATTER, "current")):
        text = checks.dense(mesh, collective, mode)
        assert text.count('custom_call_target="te_runtime_ordered"') == 2
        assert "collective-permute" not in text
        assert "all-gather" not in text
    without_shared_scales(mesh, GATHER)


def transfers(mesh):
    checks.sendrecv(mesh)
    checks.send_and_recv(mesh)


def other_orders_are_refused(_):
    devices, x = np.array(jax.devices()).reshape(1, 2), np.ones((2, 2), np.float32)
    turned, backwards = Mesh(devices.T, ("tp", "dp")), Mesh(devices[:, ::-1], ("dp", "tp"))
    with terj.collective_gemm_bootstrap(Mesh(devices, ("dp", "tp")), "tp", timeout=20):
        with pytest.raises(ValueError, match=r"used on \{'tp': 2, 'dp': 1\}"):
            checks.on_each(turned, lambda x: terj.sendrecv(x, "tp", [(0, 1)]), x)
        x = checks.everywhere(backwards, x)
        layer = functools.partial(terj.dense, collective_op_set=GATHER)
        with pytest.raises(ValueError, match="devices in another order"):
            layer(x, x)
        with jax.set_mesh(backwards), pytest.raises(ValueError, match="devices in another order"):
            jax.jit(layer)(x, x)


def batched_transfers(mesh):
    checks.refuses_unsound_transfers(mesh)
    swap = functools.partial(terj.sendrecv, axis_name="tp", perm=[(0, 1), (1, 0)])
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    both = checks.on_each(mesh, lambda x: jax.vmap(lambda row: swap(row) + swap(x[0]))(x), x)
    checks.assert_shards_near(both, np.roll(x + x[[0, 0, 2, 2]], 2, 0), 0)


def a_communicator_takes_jax_arrays(comm):
    x = jnp.full((2, 8), comm.rank + 1.0)
    out = jax.jit(lambda x: ter.all_gather_gemm(x, x.T, comm, implementation="ring"))(x)
    assert np.asarray(out)[::2, 0].tolist() == [8 * (comm.rank + 1) * r for r in (1, 2)]


def test_layers_in_two_processes(device):
    run_checks([join, bootstrapped("ring", layers), lambda _: checks.trains_the_mlp()], 2, device)


def test_transfers_in_two_processes(device):
    steps = [bootstrapped(None, transfers), lambda _: checks.runs_the_pipeline()]
    run_checks([join, *steps, a_communicator_takes_jax_arrays], 2, device)


def test_misuse_in_two_processes():
    run_checks([join, other_orders_are_refused, bootstrapped(None, batched_transfers)], 2, "cpu")
