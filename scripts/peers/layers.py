"""JAX layers beside XLA: the forward pass and both gradients, with quantization in the time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import te_runtime as ter
import te_runtime.jax as terj
from peers import grouped, xla_fp8
from peers.dense import SHAPES
from peers.jitted import Programs, compiled, normal, timed
from peers.support import check, summary
from te_runtime.benchmark.table import render
from te_runtime.core.aliases import Array

MODES = ("delayed", "current", "rowwise", "block_1d", "block_2d", "mxfp8", "nvfp4_2d")
# The FP8 peer is by definition three cuBLASLt calls. XLA still times their algorithms, but takes
# minutes less when it neither tries Triton kernels nor checks each candidate's result.
_ON_CUBLASLT = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 2}
_UNIT_SCALES = (np.float32(1),) * 3


def _with_gradients(layer: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """The last arguments are the output's gradient and the quantizers."""
    *inputs, dy, quantizers = arguments
    y, backward = jax.vjp(layer, *inputs, quantizers)
    return y, *backward(dy)


def _settled(step: Callable[..., Any], data: tuple[Array, ...], sets: Any) -> Callable[[], Any]:
    """The call with the state that one step leaves. A fresh delayed scale would be cast twice."""
    sets = jax.device_put(sets)
    return partial(step, *data, terj.update_quantizers(sets, step(*data, sets)[-1]))


def _ours(x: Array, w: Array, quantizers: Any) -> Any:
    return terj.dense(x, w, quantizer_set=quantizers)


def _tune(m: int, n: int, k: int) -> None:
    """XLA times cuBLASLt's algorithms as it compiles; this is our equivalent."""
    products = ((m, "e4m3", n, "e4m3", k), (m, "e5m2", k, "e4m3", n), (k, "e4m3", n, "e5m2", m))
    for rows, lhs, columns, rhs, inner in products:
        shapes = (
            ter.Shape((r, inner), d, scaling_mode="current")
            for r, d in ((rows, lhs), (columns, rhs))
        )
        ter.plan_gemm(*shapes, contracting_dims=(1, 1), fast_accum=True).autotune()


def _xla_programs(m: int, n: int, k: int) -> Programs:
    data = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n), (m, n))]
    return {
        "bf16": (partial(_with_gradients, lambda x, w, _: x @ w), (*data, None)),
        "current": (xla_fp8.layer, (*data, None)),
        "delayed": (xla_fp8.layer, (*data, _UNIT_SCALES)),
    }


def _candidates(shape: tuple[int, int, int]) -> dict[str, Callable[[], Any]]:
    m, n, k = shape
    xla = compiled(_xla_programs(*shape), _ON_CUBLASLT)
    for name, program in xla.items():
        count = program.as_text().count('target="__cublas$lt$matmul$f8"')
        if count != (0 if name == "bf16" else 3):
            print(f"WARNING: XLA's {name} has {count} FP8 products, and is no fair peer")
    data = normal(m, k), normal(k, n), normal(m, n)
    states = {"bf16": None, "current": None, "delayed": jax.device_put(_UNIT_SCALES)}
    calls = {f"XLA {name}": partial(xla[name], *data, it) for name, it in states.items()}
    sets = {f"fast {mode}": ter.QuantizerSet.create(mode, fast_accum=True) for mode in MODES[:2]}
    sets |= {mode: ter.QuantizerSet.create(mode) for mode in MODES}
    ours = jax.jit(partial(_with_gradients, _ours))
    return calls | {name: _settled(ours, data, it) for name, it in sets.items()}


def dense() -> None:
    print("Beside XLA's FP8, with fast accumulation and tuned algorithms on both sides:")
    ratios = {"current": [], "delayed": []}
    for shape in sorted(SHAPES[:5], key=math.prod):
        _tune(*shape)
        us, noise = timed(_candidates(shape), "XLA bf16")
        name, bf16 = "x".join(map(str, shape)), us["XLA bf16"]
        for mode, values in ratios.items():
            values.append(us[f"XLA {mode}"] / us[f"fast {mode}"])
        each = (f"{mode} {us[f'fast {mode}']:.0f} us, {it[-1]:.3f}x" for mode, it in ratios.items())
        print(f"{name:16} {'; '.join(each)}; noise {noise:.1%}")
        each = (f"{mode} {bf16 / us[mode]:.2f}x" for mode in MODES)
        print(f"  at our defaults, over XLA's bf16 ({bf16:.0f} us): {', '.join(each)}")
    print(*(summary(mode, values) for mode, values in ratios.items()), sep="; ")


def _xla_mlp(x: Array, gamma: Array, up: Array, down: Array, _: Any) -> Any:
    wide = x.astype(jnp.float32)
    normed = (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * gamma).astype(
        x.dtype
    )
    hidden = jnp.einsum("th,haf->taf", normed, up)
    return (jax.nn.silu(hidden[:, 0]) * hidden[:, 1]) @ down


def _our_mlp(x: Array, gamma: Array, up: Array, down: Array, quantizers: Any) -> Any:
    options = {"activation_type": ("silu", "linear"), "quantizer_sets": quantizers}
    return terj.layernorm_mlp(x, gamma, None, (up, down), None, "rmsnorm", **options)


def mlp() -> None:
    tokens, width, hidden = 8192, 4096, 14336
    kernels = (
        normal(width, 2, hidden, scale=width**-0.5),
        normal(hidden, width, scale=hidden**-0.5),
    )
    data = normal(tokens, width), jnp.ones(width, jnp.bfloat16), *kernels, normal(tokens, width)
    create = partial(ter.QuantizerSet.create, "delayed")
    sets = {"bf16": None, "delayed": create(), "delayed, fast": create(fast_accum=True)}
    states = {"XLA bf16": None} | {name: jax.device_put((it, it)) for name, it in sets.items()}
    steps = compiled(
        {
            name: (partial(_with_gradients, _our_mlp if state else _xla_mlp), (*data, state))
            for name, state in states.items()
        }
    )
    calls = {name: _settled(step, data, states[name]) for name, step in steps.items()}
    us, noise = timed(calls, "XLA bf16")
    each = (f"{name} {us[name]:.0f} us, {us['XLA bf16'] / us[name]:.3f}x" for name in sets)
    print(
        f"RMSNorm and SwiGLU, {tokens} tokens, {width} -> {hidden}: XLA bf16 "
        f"{us['XLA bf16']:.0f} us; {'; '.join(each)}; noise {noise:.1%}"
    )

    def saved(mode: str) -> int:
        sets = ter.QuantizerSet.create(mode)
        backward = jax.eval_shape(
            lambda x, w: jax.vjp(_ours, x, w, sets)[1], data[0], data[2][:, 0]
        )
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward))

    shares = ", ".join(f"{mode} {saved(mode) / saved('none'):.3f}" for mode in MODES)
    print(f"What dense saves for its backward pass, as a share of BF16's: {shares}")


def _grouped_data(name: str) -> tuple[Array, Array, Array]:
    problem = grouped.problem_of(name)
    x, w = (normal(*it.shape) for it in problem.shapes[:2])
    return x, w, jnp.asarray(problem.sizes)


def ragged_dot() -> None:
    """The forward pass alone, on two shapes: XLA's own is too slow to time on all."""
    for name in ("mixtral_up", "decode"):
        data, functions = _grouped_data(name), {"XLA": jax.lax.ragged_dot, "ours": terj.ragged_dot}
        calls = {label: partial(jax.jit(f), *data) for label, f in functions.items()}
        check(*(torch.from_dlpack(call()) for call in calls.values()), 5e-3)
        theirs, ours = (timing.seconds * 1e6 for timing in ter.bench(calls).timings)
        print(f"{name}: terj.ragged_dot {ours:.0f} us, XLA {theirs:.0f} us, {theirs / ours:.1f}x")


def experts() -> None:
    @jax.jit
    def step(x: Array, w: Array, sizes: Array, dy: Array, quantizers: Any) -> tuple[Any, ...]:
        def layer(x: Array, w: Array, quantizers: Any) -> Array:
            return terj.grouped_dense(x, w, sizes, quantizer_set=quantizers)

        return _with_gradients(layer, x, w, dy, quantizers)

    table = []
    for name, (groups, rows, _, n) in grouped.SHAPES.items():
        data = *_grouped_data(name), normal(rows, n)
        create = partial(ter.QuantizerSet.create, n_groups=groups)
        sets = {"bf16": None} | {mode: create(mode) for mode in MODES[:5]}
        sets |= {f"{mode}, fast": create(mode, fast_accum=True) for mode in MODES[:3]}
        calls = {label: _settled(step, data, it) for label, it in sets.items()}
        us, noise = timed(calls, "bf16")
        bf16, *others = us.values()
        table.append([name, f"{bf16:.0f}", *(f"{bf16 / it:.2f}" for it in others), f"{noise:.1%}"])
    print("Speed over our own BF16. A fast set accumulates fast in all three products.")
    print(render(["shape", "bf16, us", *list(sets)[1:], "noise"], table))
