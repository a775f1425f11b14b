"""Collective layers and transfers: over ppermute in one process, and over our own plans in two."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import te_runtime as ter
import te_runtime.jax as terj
from te_runtime.xla.ordered import mailboxes
from te_runtime.xla.private import runtime_tokens
from tests.collective import jax_checks as checks
from tests.collective.jax_checks import GATHER, SCATTER, join
from tests.collective.support import assert_near, launch, run_checks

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


@pytest.mark.slow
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


@pytest.mark.slow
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


def mail(mesh):
    boxes = mailboxes.get(tuple(mesh.devices.flat), {}).values()
    return sum(box.qsize() for box in boxes)


def leave_a_message(mesh):
    checks.on_each(mesh, lambda x: (terj.send(x, "tp", [(0, 1)]), x)[1], np.full((2, 1), 7.0))
    jax.effects_barrier()
    assert mail(mesh)


def test_a_bootstrap_discards_unmatched_sends():
    leave_a_message(mesh := mesh_of(tp=2))
    with terj.collective_gemm_bootstrap(mesh, "tp"):
        assert not mail(mesh)
        leave_a_message(mesh)
    assert not mail(mesh)


@pytest.mark.parametrize("given", ["to shard_map", "by set_mesh", "by the arguments"])
def test_a_send_stays_on_its_mesh(given):
    def send_twice(x):
        terj.send((x, -x), "tp", [(0, 1)])
        return terj.recv(x, "tp", [(0, 1)])

    @functools.cache
    def program(mesh):
        return jax.jit(jax.shard_map(send_twice, mesh=mesh, in_specs=P("tp"), out_specs=P("tp")))

    for value, order in enumerate(([0, 1], [2, 3], [1, 0]), 1):
        mesh = Mesh(np.array(jax.devices("cpu"))[order], ("tp",))
        x = jax.device_put(np.full(2, value), NamedSharding(mesh, P("tp")))
        with jax.set_mesh(mesh if given == "by set_mesh" else None):
            run = program(mesh if given == "to shard_map" else mesh.abstract_mesh)
            assert [np.asarray(run(x))[1] for _ in range(2)] == [value, -value]
    for boxes in mailboxes.values():
        boxes.clear()


def test_a_gradient_is_not_lost_in_a_send():
    def loss(x, sent):
        terj.send(sent(x), "tp", [(0, 1)])
        return (x * terj.recv(x, "tp", [(0, 1)])).sum()

    mesh, x = mesh_of(tp=2), np.float32([[3], [5]])
    with pytest.raises(TypeError, match=r"no derivative; use terj\.sendrecv"):
        checks.on_each(mesh, lambda x: jax.grad(loss)(x, jnp.sin), x)
    stopped = checks.on_each(mesh, lambda x: jax.grad(loss)(x, jax.lax.stop_gradient), x)
    assert stopped.tolist() == [[0], [3]]


def test_a_recv_that_nothing_is_sent_to(monkeypatch):
    leave_a_message(mesh_of(tp=2))
    leave_a_message(other := Mesh(np.array(jax.devices("cpu")[2:]), ("tp",)))
    monkeypatch.setattr("te_runtime.jax.transfers.MAILBOX_SECONDS", 0.2)
    receive = functools.partial(terj.recv, axis_name="tp", perm=[(1, 0)])
    with pytest.raises(Exception, match="rank 0 timed out in recv, waiting for rank 1"):
        np.asarray(checks.on_each(mesh_of(tp=2), receive, np.ones((2, 1), np.float32)))
    runtime_tokens.clear()  # the failed call's token would fail every later one
    assert (mail(mesh_of(tp=2)), mail(other)) == (0, 1)
    mailboxes[tuple(other.devices.flat)].clear()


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


def swap(x):
    return terj.sendrecv(x, "tp", [(0, 1), (1, 0)])


def other_orders_are_refused(_):
    devices, x = np.array(jax.devices()).reshape(1, 2), np.ones((2, 2), np.float32)
    turned, backwards = Mesh(devices.T, ("tp", "dp")), Mesh(devices[:, ::-1], ("dp", "tp"))
    with terj.collective_gemm_bootstrap(Mesh(devices, ("dp", "tp")), "tp", timeout=20):
        with pytest.raises(ValueError, match=r"used on \{'tp': 2, 'dp': 1\}"):
            checks.on_each(turned, lambda x: terj.sendrecv(x, "tp", [(0, 1)]), x)
        with pytest.raises(ValueError, match="devices in another order"):
            checks.on_each(backwards, swap, x)
        x = checks.everywhere(backwards, x)
        layer = functools.partial(terj.dense, collective_op_set=GATHER)
        with pytest.raises(ValueError, match="devices in another order"):
            layer(x, x)
        with jax.set_mesh(backwards), pytest.raises(ValueError, match="devices in another order"):
            jax.jit(layer)(x, x)


def an_order_that_only_the_arguments_have(mesh):
    layer = functools.partial(terj.dense, collective_op_set=GATHER)
    specs = {"in_specs": (P("tp"), P(None, "tp")), "out_specs": P(None, "tp")}
    program = jax.jit(jax.shard_map(layer, mesh=mesh.abstract_mesh, **specs))
    x = np.eye(2, dtype=np.float32)
    checks.assert_shards_near(program(*[checks.everywhere(mesh, x)] * 2), x, 0)
    jax.effects_barrier()  # JAX cannot move a pending token to another order
    with pytest.raises(Exception, match="devices in another order"):
        program(*[checks.everywhere(Mesh(mesh.devices[::-1], ("tp",)), x)] * 2).block_until_ready()


def calls_that_differ(mesh, function, forms, message):
    """Both programs have run on both ranks before, so nothing is traced or compiled."""
    program = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("tp"), out_specs=P("tp")))
    arrays = [checks.everywhere(mesh, np.ones(*form)) for form in forms]
    jax.block_until_ready(list(map(program, arrays)))
    with pytest.raises(Exception, match=message):
        program(arrays[jax.process_index()]).block_until_ready()


DTYPES = ((2, 8), jnp.bfloat16), ((2, 8), np.float16)
SHAPES = ((4, 8), np.float32), ((8, 4), np.float32)


def product(x):
    return terj.dense(x, jnp.ones((x.shape[1], 8)), collective_op_set=GATHER)


def options_that_differ(comm):
    mesh = Mesh(np.array(jax.devices()[:: -1 if comm.rank else 1]), ("tp",))
    with pytest.raises(ValueError, match="every process must bootstrap one mesh"):
        terj.collective_gemm_bootstrap(mesh, "tp", timeout=20)


def a_trace_does_not_meet_an_eager_call(comm):
    x = jnp.ones(4)
    with pytest.raises(ValueError, match="rank 0: traced=False; rank 1: traced=True"):
        (jax.jit(comm.all_reduce) if comm.rank else comm.all_reduce)(x)
    with pytest.raises(ValueError, match=r"rank 0 sends f32\[4\] \(traced by JAX\)"):
        comm.recv(x, 0) if comm.rank else jax.jit(lambda x: comm.send(x, 1))(x)


def an_eager_call_does_not_overtake_jax(comm):
    @jax.jit
    def late(x):
        square = jnp.eye(500 + 500 * comm.rank) * x[0]
        return x + 1e-30 * (square @ square @ square).sum()

    x = jnp.full(4, comm.rank + 1.0)
    for _ in range(4):  # JAX runs it in the background once all is compiled
        pending = comm.all_reduce(late(x))
        assert comm.all_reduce(np.full(4, 10, np.float32)).tolist() == [20] * 4
        assert pending.tolist() == [3] * 4


def programs_keep_their_communicator(world):
    group, x = world.split(0), jnp.full(4, world.rank + 1.0)
    comm = weakref.proxy(group)
    programs = jax.jit(lambda x: comm.all_to_all(x)), jax.jit(lambda x: comm.all_gather(x))
    jax.block_until_ready([program(x) for program in programs])
    del group
    gc.collect()
    assert programs[0](x).tolist() == [1, 1, 2, 2]
    with pytest.raises(Exception, match=r"is in all_(to_all|gather)"):
        programs[world.rank](x).block_until_ready()


def batched_transfers(mesh):
    checks.refuses_unsound_transfers(mesh)
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    both = checks.on_each(mesh, lambda x: jax.vmap(lambda row: swap(row) + swap(x[0]))(x), x)
    checks.assert_shards_near(both, np.roll(x + x[[0, 0, 2, 2]], 2, 0), 0)


def a_communicator_takes_jax_arrays(comm):
    x = jnp.full((2, 8), comm.rank + 1.0)
    out = jax.jit(lambda x: ter.all_gather_gemm(x, x.T, comm, implementation="ring"))(x)
    assert np.asarray(out)[::2, 0].tolist() == [8 * (comm.rank + 1) * r for r in (1, 2)]


def program_that_sends(comm):
    join(comm)
    mesh = Mesh(np.array(jax.devices()), ("tp",))
    send = functools.partial(terj.send, axis_name="tp", perm=[(0, 1)])
    program = jax.jit(jax.shard_map(send, mesh=mesh, in_specs=P("tp"), out_specs=None))
    with terj.collective_gemm_bootstrap(mesh, "tp", timeout=20):
        return program.lower(np.ones((2, 8), np.float32)).as_text()


@pytest.mark.slow
def test_the_sender_and_the_receiver_compile_one_program():
    """With JAX 0.12, XLA's own collectives hang between programs that differ."""
    first, second = launch(program_that_sends, 2, "cpu")
    assert first == second


@pytest.mark.slow
def test_layers_in_two_processes(device):
    run_checks([join, bootstrapped("ring", layers), lambda _: checks.trains_the_mlp()], 2, device)


@pytest.mark.slow
def test_transfers_in_two_processes(device):
    steps = [bootstrapped(None, transfers), lambda _: checks.runs_the_pipeline()]
    run_checks([join, *steps, a_communicator_takes_jax_arrays], 2, device)


@pytest.mark.slow
def test_misuse_in_two_processes():
    steps = [other_orders_are_refused, bootstrapped(None, batched_transfers), options_that_differ]
    steps += [
        bootstrapped(None, an_order_that_only_the_arguments_have),
        bootstrapped(None, calls_that_differ, swap, DTYPES, r"is in a send of b?f16\[1, 8\], but"),
        bootstrapped(None, calls_that_differ, product, SHAPES, r"lhs=f32\[2, 8\]"),
    ]
    run_checks([join, *steps], 2, "cpu")


@pytest.mark.slow
def test_a_communicator_beside_jit():
    steps = [an_eager_call_does_not_overtake_jax, a_trace_does_not_meet_an_eager_call]
    run_checks([*steps, programs_keep_their_communicator], 2, "cpu")


@pytest.mark.gpu
def test_compiled_calls_that_differ_on_a_gpu(capfd):
    """The kernel that compares them ends the CUDA context, so nothing can follow."""

    def main(comm):
        import te_runtime.jax  # noqa: F401 (importing it inside a trace would change jit's key)

        x = [jax.device_put(np.ones(*form)) for form in DTYPES]
        program = jax.jit(comm.all_gather)
        jax.block_until_ready(list(map(program, x)))
        np.asarray(program(x[comm.rank]))

    with pytest.raises((TimeoutError, RuntimeError)):  # XLA may end the process too
        launch(main, 2, "cuda")
    assert "f16[2, 8]); the two must match. Aborting NCCL." in capfd.readouterr().err
