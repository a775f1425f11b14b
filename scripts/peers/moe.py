"""The whole mixture-of-experts layer under `jax.jit`, with the router inside the time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import te_runtime as ter
import te_runtime.jax as terj
from peers.jitted import Programs, compiled, normal, timed
from peers.support import device_copy, summary
from te_runtime.benchmark.table import render
from te_runtime.core.aliases import Array
from te_runtime.jax.grouped import grouped_mlp


class Shape(NamedTuple):
    tokens: int
    features: int
    hidden: int
    experts: int
    top_k: int


SHAPES = {
    "qwen3": Shape(8192, 2048, 768, 128, 8),
    "fine": Shape(24576, 1536, 256, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "oss": Shape(16384, 2880, 2880, 32, 4),
}
Layer = Callable[..., Array]


def _logits(x: Array, router: Array, skew: Array) -> Array:
    return x @ router + jnp.asarray(skew, x.dtype)


@jax.custom_vjp
def _permuted(rows: Array, order: Array, inverse: Array) -> Array:
    return rows[order]


_permuted.defvjp(
    lambda rows, order, inverse: (rows[order], inverse),
    lambda inverse, grad: (grad[inverse], None, None),
)


def _unfused(top_k: int, skew: Array, x: Array, router: Array, *kernels: Array, sets: Any) -> Array:
    """As a JAX user writes it around `nnx.Experts`."""
    logits = jax.lax.optimization_barrier(_logits(x, router, skew))  # rounded, as ours are
    weights, experts = jax.lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), top_k)
    weights /= weights.sum(-1, keepdims=True)
    order = jnp.argsort(experts.ravel())
    inverse, sizes = jnp.argsort(order), jnp.bincount(experts.ravel(), length=len(skew))
    rows = _permuted(jnp.repeat(x, top_k, axis=0), order, inverse)
    options = {"activation_type": "swiglu", "group_offset": None, "quantizer_sets": sets}
    rows = grouped_mlp(rows, kernels, (None, None), sizes, **options)
    rows = _permuted(rows, inverse, order).reshape(*weights.shape, -1)
    return (rows * weights[..., None]).sum(1).astype(x.dtype)


def _fused(top_k: int, skew: Array, x: Array, router: Array, *kernels: Any, sets: Any) -> Array:
    choices = terj.route(_logits(x, router, skew), top_k)
    return terj.moe(x, *choices, *kernels, quantizer_sets=sets)


def _forward(layer: Layer, skew: Array, arrays: Any, sets: Any) -> tuple[Array]:
    return (layer(skew, *arrays, sets=sets),)


def _step(layer: Layer, skew: Array, arrays: Any, sets: Any, dy: Array) -> tuple[Any, ...]:
    def of_wide(wide: Any, sets: Any) -> Array:
        pairs = zip(arrays, wide, strict=True)
        given = (a.with_wide(w) if isinstance(a, terj.Prequantized) else w for a, w in pairs)
        return layer(skew, *given, sets=sets)

    y, backward = jax.vjp(of_wide, terj.wide_arrays(arrays), sets)
    (dx, drouter, *dkernels), of_sets = backward(dy)
    return y, dx, *dkernels, drouter, of_sets


def _arrays(shape: Shape) -> tuple[Array, ...]:
    tokens, features, hidden, experts, _ = shape
    return (
        normal(tokens, features),
        normal(features, experts, scale=features**-0.5),
        normal(experts, features, 2 * hidden, scale=features**-0.5),
        normal(experts, hidden, features, scale=hidden**-0.5),
    )


def _prequantized(arrays: tuple[Array, ...], sets: Any) -> tuple[Any, ...]:
    return *arrays[:2], *map(terj.prequantize, arrays[2:], sets)


def _sets(shape: Shape, mode: str, **options: Any) -> Any:
    return jax.device_put((ter.QuantizerSet.create(mode, n_groups=shape.experts, **options),) * 2)


def _calls(programs: Programs) -> dict[str, partial[Any]]:
    return {name: partial(f, *programs[name][1]) for name, f in compiled(programs).items()}


def _with_skewed(calls: dict[str, partial[Any]], experts: int) -> dict[str, partial[Any]]:
    """The experts' priors are those of the grouped products' skewed sizes."""
    skew = jnp.log(np.random.default_rng(0).dirichlet(np.full(experts, 2.0)))
    pair = (calls["unfused"], calls["fused"])
    return {name: partial(f.func, skew, *f.args[1:]) for name, f in zip(calls, pair, strict=False)}


def _compare(title: str, calls_for: Callable[[Shape], dict[str, partial[Any]]]) -> None:
    """The first two candidates are "unfused" and "fused"; the others are in FP8."""
    rows, ratios = [], {}
    for name, shape in SHAPES.items():
        calls = calls_for(shape)
        us, noise = timed(calls, "unfused")
        skewed = timed(_with_skewed(calls, shape.experts), "unfused")[0]
        unfused, fused = us.pop("unfused"), us.pop("fused")
        speeds = {"fused": unfused / fused, "skewed": skewed["unfused"] / skewed["fused"]}
        for label, speed in (speeds | {label: fused / it for label, it in us.items()}).items():
            ratios.setdefault(label, []).append(speed)
        cells = (f"{each[-1]:.3f}" for each in ratios.values())
        rows.append([name, f"{unfused:.0f}", f"{fused:.0f}", *cells, f"{noise:.1%}"])
    print(f"{title}: speed of BF16 over unfused, and of FP8 over fused BF16")
    print(render(["shape", "unfused, us", "fused, us", *ratios, "noise"], rows))
    print(*(summary(label, each) for label, each in ratios.items()), sep="\n")


def _programs(shape: Shape, function: Callable[..., Any], arrays: Any, fp8: Any, *rest: Any) -> Any:
    skew, wide = jnp.zeros(shape.experts), (arrays, (None, None))
    unfused, fused = (partial(function, partial(f, shape.top_k)) for f in (_unfused, _fused))
    programs = {"unfused": (unfused, wide)} | {
        name: (fused, given) for name, given in ({"fused": wide} | fp8).items()
    }
    return {name: (f, (skew, *given, *rest)) for name, (f, given) in programs.items()}


def forward() -> None:
    def calls_for(shape: Shape) -> dict[str, partial[Any]]:
        arrays, sets = _arrays(shape), _sets(shape, "block_2d")
        fp8 = {"block_2d, prequantized": (_prequantized(arrays, sets), sets)}
        return _calls(_programs(shape, _forward, arrays, fp8))

    _compare("Forward", calls_for)


def step() -> None:
    def calls_for(shape: Shape) -> dict[str, partial[Any]]:
        arrays, dy = _arrays(shape), normal(shape.tokens, shape.features)
        fp8 = {}
        for name, fast in (("delayed", None), ("fast", True)):
            sets = _sets(shape, "delayed", fast_accum=fast)
            fp8 |= {name: (arrays, sets), f"{name}, pre": (_prequantized(arrays, sets), sets)}
        calls = _calls(_programs(shape, _step, arrays, fp8, dy))
        for name in fp8:  # a step in steady state needs no second cast
            skew, given, sets, _ = calls[name].args
            sets = terj.update_quantizers(sets, calls[name]()[-1])
            calls[name] = partial(calls[name].func, skew, given, sets, dy)
        print(f"{shape} keeps {_kept(shape, arrays) / 2**20:.1f} MiB beyond input and weights")
        return calls

    _compare("Step", calls_for)


def _kept(shape: Shape, arrays: tuple[Array, ...]) -> int:
    layer = partial(_fused, shape.top_k, np.zeros(shape.experts, "f"), sets=(None, None))
    kept = jax.tree.leaves(jax.eval_shape(lambda *given: jax.vjp(layer, *given)[1], *arrays))
    return sum(x.size * x.dtype.itemsize for x in kept) - sum(x.nbytes for x in arrays)


def few_tokens() -> None:
    moved = 1 << 30  # in a graph, so large a copy is much slower
    copy_rate = moved / ter.bench({"copy": device_copy(moved)}).timings[0].seconds / 1e6
    rows, shares = [], []
    for name, shape in SHAPES.items():
        x, *weights = _arrays(shape)
        for tokens in (16, 128):
            arrays = x[:tokens], *weights
            us, noise = timed(_calls(_programs(shape, _forward, arrays, {})), "unfused")
            chosen = len(np.unique(terj.route(_logits(*arrays[:2], 0), shape.top_k)[0]))
            read = sum(kernel.nbytes for kernel in weights[1:]) * chosen / shape.experts
            shares.append(read / us["fused"] / copy_rate)
            cells = (f"{it:.0f}" for it in us.values())
            rows.append([f"{name}, {tokens}", *cells, f"{shares[-1]:.1%}", f"{noise:.1%}"])
        torch.cuda.empty_cache()
    print(render(["tokens", "unfused, us", "fused, us", "share of a copy", "noise"], rows))
    print(summary(f"share of a copy's {copy_rate / 1e6:.2f} TB/s", shares))


def mxfp4() -> None:
    rows, speeds = [], []
    for name, shape in SHAPES.items():
        x, router, *kernels = _arrays(shape)
        quantizer = ter.Quantizer("e2m1", "mxfp4", n_groups=shape.experts)
        narrow = [ter.quantize(kernel, quantizer, usage="rhs") for kernel in kernels]
        for tokens in (16, 128):
            frozen = {"mxfp4": ((x[:tokens], router, *narrow), (None, None))}
            programs = _programs(shape, _forward, (x[:tokens], router, *kernels), frozen)
            del programs["fused"]
            us, noise = timed(_calls(programs), "unfused")
            speeds.append(us["unfused"] / us["mxfp4"])
            rows.append([f"{name}, {tokens}", *(f"{it:.0f}" for it in us.values()), f"{noise:.1%}"])
        torch.cuda.empty_cache()
    print(render(["tokens", "unfused BF16, us", "MXFP4, us", "noise"], rows))
    print(summary("MXFP4 over unfused BF16", speeds))
