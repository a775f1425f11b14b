"""Make the ranks of `ter.launch` one JAX job, with one device each."""

import socket

import jax
import numpy as np

import te_runtime as ter


def join_jax(comm: ter.Communicator) -> None:
    """Call it on every rank, before JAX has run anything."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ports = ter.asarray(np.int32([probe.getsockname()[1]]), device=comm.device)
    address = f"127.0.0.1:{ter.to_numpy(comm.all_gather(ports))[0]}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_platforms", comm.device)
    gpus = None if comm.device == "cpu" else [ports.device.id]
    jax.distributed.initialize(
        address, comm.size, comm.rank, gpus, "deactivate", coordinator_bind_address=address
    )
