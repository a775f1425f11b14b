"""A problem as XLA compiles it."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from te_runtime.benchmark.graphs import Timed, host_bytes
from te_runtime.benchmark.mixture import Mixture
from te_runtime.benchmark.peers.task import Entry, Task
from te_runtime.benchmark.problems import Grouped, Problem
from te_runtime.core.activations import GATED
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, DType, HostArray, common_dtype
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.scaling import ScalingMode

_FP8_CALL = "$f8"  # in the name of cuBLASLt's FP8 custom call
# XLA still times its candidates on random data, but does not compare their results: the sweep does.
_GPU_OPTIONS = {"xla_gpu_autotune_level": 2}
_RAGGED = {  # the contracted axes, lhs's ragged axis, and rhs's group axes
    "forward": (((1,), (1,)), [0], [0]),
    "dgrad": (((1,), (2,)), [0], [0]),
    "wgrad": (((0,), (0,)), [0], []),
}
# JAX's caches keep something of every shape. Clearing them also makes the caller's functions
# compile again, so only a long sweep does it.
_PROBLEMS_PER_CLEARING = 128
_prepared = itertools.count(1)


def prepare(task: Task) -> tuple[Entry, HostArray]:
    """One program multiplies every set of operands, so that one dispatch serves them all."""
    _require_same_product(task)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU
    import jax

    if next(_prepared) % _PROBLEMS_PER_CLEARING == 0:
        jax.clear_caches()
    device, arrays = _device(task), task.arrays()
    sets = [jax.device_put(arrays, device) for _ in task.sets]
    product = _product(task)  # JAX's caches may outlive the row, so this holds none of its arrays
    lowered = jax.jit(lambda sets: [product(**it) for it in sets]).lower(sets)
    program = lowered.compile(_GPU_OPTIONS if task.device else None)
    if task.device and task.is_fp8 and _FP8_CALL not in program.as_text():
        raise UnsupportedError("it did not compile this product to cuBLASLt's FP8 GEMM")
    _require_room(program, device)
    call = partial(program, sets)
    out = np.asarray(call()[0][0])
    host_seconds = min(_dispatch_seconds(call) for _ in range(5)) if task.device else 0.0
    return Entry(Timed(call, len(sets)), host_seconds), out


def _require_same_product(task: Task) -> None:
    problem = task.problem
    task.require_comparable()
    if problem.math_dtype in WIDE or isinstance(problem, Mixture):
        return
    if isinstance(problem, Grouped):
        raise UnsupportedError("ragged_dot takes no quantized groups")
    if not (problem.scaling.is_per_tensor or problem.scaling is ScalingMode.ROWWISE):
        raise UnsupportedError("dot_general takes no block scales")


def _require_room(program: Any, device: Any) -> None:
    """ragged_dot may expand to groups x rows, and XLA's allocator keeps what it has taken."""
    needed = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
    if needed > (device.memory_stats() or {}).get("bytes_limit", host_bytes()) / 4:
        raise UnsupportedError(f"it would take {needed / 2**30:,.1f} GiB of temporary memory")


def _device(task: Task) -> Any:
    import jax

    if not task.device:
        return jax.local_devices(backend="cpu")[0]
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise UnsupportedError("this JAX has no CUDA support") from None
    for device in devices:
        if device.local_hardware_id == task.device.ordinal:
            return device
    raise UnsupportedError(f"JAX does not see GPU {task.device.ordinal}")


def _dispatch_seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    results = call()
    seconds = time.perf_counter() - start
    results[-1][0].block_until_ready()
    return seconds


def _product(task: Task) -> Callable[..., Any]:
    from jax import lax

    problem = task.problem
    # XLA reads the default precision as fast accumulation for FP8, and as TF32 for float32.
    is_f32 = problem.math_dtype is DType.F32
    fast = problem.fast_accum if task.is_fp8 else problem.uses_tf32 or not is_f32
    options = {
        "precision": lax.Precision.DEFAULT if fast else lax.Precision.HIGHEST,
        "preferred_element_type": common_dtype([problem.out_dtype], DType.F32).numpy,
    }
    if isinstance(problem, Mixture):
        return partial(_mixture, problem, options)
    return partial(_grouped if isinstance(problem, Grouped) else _dense, problem, options)


def _dense(problem: Any, options: dict[str, Any], lhs: Array, rhs: Array, **rest: Array) -> Any:
    """Scaling comes after the product: XLA runs the form that dequantizes first in bf16."""
    import jax

    out = jax.lax.dot_general(lhs, rhs, (problem.contracting_dims, problem.batch_dims), **options)
    if "lhs_scale" in rest:
        stack = out.shape[:-2]
        by_row = (*stack, -1, 1), (*stack, 1, -1)
        rows, columns = ((), ()) if problem.scaling.is_per_tensor else by_row
        scale = rest.pop("lhs_scale").reshape(rows) * rest.pop("rhs_scale").reshape(columns)
        out = out * scale.astype(out.dtype)
    return _finished(problem, out, **rest)


def _grouped(
    problem: Any, options: dict[str, Any], lhs: Array, rhs: Array, sizes: Array, **terms: Array
) -> Any:
    import jax

    contracted, ragged, groups = _RAGGED["dgrad" if problem.transposes_rhs else problem.layer_pass]
    numbers = jax.lax.RaggedDotDimensionNumbers((contracted, ((), ())), ragged, groups)
    out = jax.lax.ragged_dot_general(lhs, rhs, sizes, numbers, **options)
    if problem.has_bias:
        terms["bias"] = jax.numpy.repeat(terms["bias"], sizes, 0, total_repeat_length=problem.m)
    return _finished(problem, out, **terms)


def _mixture(problem: Mixture, options: dict[str, Any], x: Array, **arrays: Array) -> list[Array]:
    """Sort the tokens by expert, multiply twice, and bring them back."""
    import jax
    import jax.numpy as jnp

    experts, weights = arrays["experts"].ravel(), arrays["weights"]
    order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=problem.groups)
    rows = jax.lax.ragged_dot(x[order // problem.top_k], arrays["kernel_1"], sizes, **options)
    rows = _activated(problem.activation, rows)
    rows = jax.lax.ragged_dot(rows, arrays["kernel_2"], sizes, **options)
    rows = rows[jnp.argsort(order)].reshape(*weights.shape, -1)
    return [(rows * weights[..., None]).sum(1).astype(x.dtype)]


def _finished(problem: Problem, out: Array, aux: Array = None, **added: Array) -> list[Array]:
    """The result, and the pre-activation if that is one too."""
    import jax

    out, dtype = sum(added.values(), out), problem.out_dtype
    if aux is None:
        y = _activated(problem.activation, out)
    else:
        (y,) = jax.vjp(partial(_activated, str(problem.activation)[1:]), aux)[1](out)
    y = y.clip(-dtype.max, dtype.max).astype(dtype.numpy) if dtype.is_fp8 else y
    return [y, *[out] * problem.terms.aux]


def _activated(name: str | None, x: Array) -> Array:
    import jax

    if name in GATED:
        gate, up = jax.numpy.split(x, 2, axis=-1)
        return _activated(GATED[name], gate) * up
    others: dict[str, Any] = {
        "gelu_erf": partial(jax.nn.gelu, approximate=False),
        "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
        "squared_relu": lambda x: jax.nn.relu(x) ** 2,
    }
    return (others.get(name) or getattr(jax.nn, name))(x) if name else x
