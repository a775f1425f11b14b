"""A mesh whose two devices belong to two processes, which share one GPU."""

import socket
import subprocess
import sys
import time
import traceback
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_runtime as ter
from tests.fresh_process import ROOT, child_environment
from tests.jax.layers import assert_near, both_passes, draw, terj

DEADLINE_SECONDS = 140
ROWS, COLUMNS = P("a"), P(None, "a")
DATA, SPLIT_K, FSDP = (ROWS, P(), ROWS), (COLUMNS, ROWS, P()), (ROWS, ROWS, ROWS)  # x, kernel, y
CASES = [
    ("auto", "current", SPLIT_K),
    ("auto", "delayed", FSDP),
    ("explicit", "delayed", SPLIT_K),
    ("explicit", "block_2d", FSDP),
    ("shard_map", "current", DATA),
    ("shard_map", "delayed", DATA),
]


def check(kind, mode, specs):
    x, w, bias, dy = draw((256, 256), (256, 128), 128, (256, 128), dtype=jax.numpy.bfloat16)
    x[200, 200] = dy[3, 5] = 20  # each amax is on one process only

    def layer(x, w, bias, quantizers):
        return terj.dense(x, w, bias, quantizer_set=quantizers)

    def step(function, x, w, bias, dy):
        return both_passes(function, [x, w, bias, ter.QuantizerSet.create(mode)], dy)

    references = jax.device_get(jax.jit(partial(step, layer))(x, w, bias, dy))
    if kind == "shard_map":
        layer = jax.shard_map(layer, in_specs=(*specs[:2], P(), P()), out_specs=specs[2])
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("a",), axis_types=(axis_type,))
    arrays = [
        jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, spec), a.__getitem__)
        for a, spec in zip((x, w, bias, dy), (*specs[:2], P(), specs[2]), strict=True)
    ]
    with jax.set_mesh(mesh):
        results = jax.jit(partial(step, layer))(*arrays)
    for result, reference in zip(*map(jax.tree.leaves, (results, references)), strict=True):
        (shard,) = result.addressable_shards
        assert_near(shard.data, reference[shard.index], 0.01)


def main(rank, address):
    jax.distributed.initialize(
        address, 2, rank, [0], coordinator_bind_address=address, initialization_timeout=60
    )
    for case in CASES:
        try:
            check(*case)
            print("passed", case, flush=True)
        except Exception:  # the other cases are still worth their time
            print("FAILED", case, traceback.format_exc()[-1500:], flush=True)
    jax.distributed.shutdown()


def run_ranks(folder):
    """Each rank's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in child_environment().items() if "proxy" not in k.lower()}
    environment |= {
        "JAX_PLATFORMS": "cuda",  # the CPU backend would open sockets of its own
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
    }
    logs, ranks = [folder / f"rank{rank}.txt" for rank in range(2)], []
    deadline = time.monotonic() + DEADLINE_SECONDS
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, "-m", __name__, str(rank), address]
                own = environment | {"NCCL_HOSTID": f"rank{rank}"}  # or NCCL refuses a shared GPU
                ranks.append(subprocess.Popen(command, env=own, stdout=file, stderr=file, cwd=ROOT))
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in ranks]
            if any(statuses) or None not in statuses:
                break
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
    return [(process.wait(), log.read_text()) for process, log in zip(ranks, logs, strict=True)]


@pytest.mark.gpu
def test_a_dense_layer_across_two_processes(tmp_path):
    ranks = run_ranks(tmp_path)
    report = "\n".join(f"status {status}\n{output[-8000:]}" for status, output in ranks)
    assert [(s, output.count("passed (")) for s, output in ranks] == [(0, len(CASES))] * 2, report


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
