"""The three ways in which a compiled XLA program reaches a plan, on one shard."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from te_bindings import dlpack
from te_runtime.arrays.libraries import CPU, NUMPY, cupy_library
from te_runtime.arrays.transfer import download
from te_runtime.core.aliases import Array
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.layout import round_up
from te_runtime.executors.device import Device, get_device
from te_runtime.plans.binding import Binding, probe_all
from te_runtime.plans.ranges import in_range
from te_runtime.steps.program import SCRATCH_ALIGNMENT
from te_runtime.xla import cpu, private, shim
from te_runtime.xla.site import Site

_log = logging.getLogger(__name__)


def choose_route(asked: str | None, strict: bool) -> str:
    """A route that was named never falls back."""
    if shim.REFUSAL is None or asked not in (None, "ffi"):
        return asked or "ffi"
    reason = f'the "ffi" route needs the compiled shim, but {shim.REFUSAL}'
    if asked or strict:
        raise UnsupportedError(reason)
    warnings.warn(f'{reason}. Using the slower "buffer_callback" route.', stacklevel=1)
    return "buffer_callback"


def call(route: str, site: Site, gpu: Device | None, operands: Sequence[Array]) -> list[Array]:
    """The site's results. `gpu` is a device like those that will run it, or None for the CPU."""
    _log.info("lowering %s by the %r route", site.spec.op.kind, route)
    if route == "pure_callback":
        site.executable(gpu)  # refusals belong to tracing, not to the callback
        return list(_host_call.bind(*operands, site=site, gpu=gpu))
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in site.spec.outputs.values()]
    # The scratch is a result that nothing reads, so XLA reuses its memory for the next call.
    results.append(jax.ShapeDtypeStruct((site.scratch_bytes(gpu),), np.uint8))
    aliases = {"input_output_aliases": site.spec.aliases}
    if route == "ffi":
        function = jax.ffi.ffi_call(shim.TARGET, results, **aliases)
        return list(function(*operands, spec=str(site)))[:-1]
    run = partial(_run_in_place, site, gpu is not None)
    return list(buffer_callback(run, results, **aliases)(*operands))[:-1]


def _run_in_place(site: Site, on_gpu: bool, context: Any, results: Any, *operands: Any) -> None:
    capsules = [buffer.__dlpack__() for buffer in (*operands, *results)]
    *addresses, scratch = map(dlpack.address_of, capsules)
    gpu = get_device(results[-1].__dlpack_device__()[1]) if on_gpu else None
    stream = context.stream if gpu else 0
    with gpu.current() if gpu else cpu.keeping_subnormals():
        run = in_range(site.executable(gpu).run, site.spec)
        run([*addresses, round_up(scratch, SCRATCH_ALIGNMENT), stream])


def _run_through_host(site: Site, gpu: Device | None, *operands: Array) -> list[Array]:
    library, ordinal = (cupy_library(), gpu.ordinal) if gpu else (NUMPY, CPU)
    arrays = {
        name: library.upload(np.asarray(operand, order="C"), ordinal)
        for name, operand in zip(site.spec.inputs, operands, strict=True)
    }
    addresses, key = probe_all(arrays)
    with cpu.keeping_subnormals():
        binding = Binding(site.spec, site.executable(gpu), key, eager=False)
        results = binding.run(arrays, addresses, None)
    return [download(result) for result in results.values()]


def _host_results(*_: Any, site: Site, gpu: Device | None) -> list[Any]:
    return [private.ShapedArray(x.shape, x.dtype.numpy) for x in site.spec.outputs.values()]


def emit_callback(
    ctx: Any, function: Callable[..., Any], operands: Sequence[Any], token: Any = None
) -> Any:
    """Lower a host callback on every device. Returns its results, the next token and more."""
    emit, axes = private.callback.emit_python_callback, ctx.module_context.axis_context
    options = dict.fromkeys(("has_side_effect", "returns_token"), token is not None)
    options["sharding"] = private.callback._callback_op_sharding(axes, None, ctx.avals_out)
    return emit(ctx, function, token, [*operands], ctx.avals_in, ctx.avals_out, **options)


def _lower_host_call(ctx: Any, *operands: Any, site: Site, gpu: Device | None) -> Any:
    return emit_callback(ctx, partial(_run_through_host, site, gpu), operands)[0]


# jax.pure_callback, but for its copy of the operands into JAX arrays. That copy can wait for the
# very thread that runs the callback.
_host_call = Primitive("te_runtime_host_call")
_host_call.multiple_results = True
_host_call.def_abstract_eval(_host_results)
mlir.register_lowering(_host_call, _lower_host_call, cacheable=False)
