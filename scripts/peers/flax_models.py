"""A transformer block's step: Flax's layers after `convert`, beside the block written with ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import te_runtime as ter
import te_runtime.jax as terj
from peers.jitted import compiled, timed
from te_runtime.core.aliases import Array

MODES = ("current", "delayed")
HEAD = 128
# XLA then takes seconds, not minutes, over the BF16 products.
_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 2}


def _attend(q: Array, k: Array, v: Array, **_: Any) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


class Attention(nnx.Module):
    """`nnx.MultiHeadAttention` from plain linear layers."""

    def __init__(self, width: int, linear: Callable[..., nnx.Module]) -> None:
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))

    def __call__(self, x: Array) -> Array:
        layers = self.query, self.key, self.value
        heads = (layer(x).reshape(*x.shape[:2], -1, HEAD) for layer in layers)
        return self.out(_attend(*heads).reshape(x.shape))


class Block(nnx.Module):
    """With a recipe it has our layers, and otherwise Flax's."""

    def __init__(self, width: int, hidden: int, recipe: ter.QuantizerSet | None = None) -> None:
        options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        self.norm_1, self.norm_2 = nnx.RMSNorm(width, **options), nnx.RMSNorm(width, **options)
        options["use_bias"] = False
        if recipe:
            linear = partial(terj.nnx.Linear, quantizer_set=recipe, **options)
            self.attention = Attention(width, linear)
        else:
            linear = partial(nnx.Linear, **options)
            options |= {"decode": False, "attention_fn": _attend, "keep_rngs": False}
            self.attention = nnx.MultiHeadAttention(width // HEAD, width, **options)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.norm_1(x))
        h = self.norm_2(x)
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


def _apply(graph: Any, state: Any, x: Array) -> Array:
    return nnx.merge(graph, state)(x)


def _step(apply: Callable[..., Array], state: Any, x: Array, dy: Array) -> tuple[Any, ...]:
    y, backward = jax.vjp(apply, state, x)
    grads, dx = backward(dy)
    return y, dx, grads["down"]["kernel"].get_value(), grads


def converted(batch: int = 16, length: int = 512, width: int = 4096, hidden: int = 14336) -> None:
    models = {"Flax bf16": Block(width, hidden)}
    for mode in MODES:
        recipe = ter.QuantizerSet.create(mode)
        models[f"ours, {mode}"] = Block(width, hidden, recipe)
        models[f"converted, {mode}"] = nnx.clone(models["Flax bf16"])
        terj.nnx.convert(models[f"converted, {mode}"], recipe)
    applies = {name: partial(_apply, nnx.graphdef(model)) for name, model in models.items()}
    models["terj.quantized, current"] = models["Flax bf16"]
    current = ter.QuantizerSet.create("current")
    applies["terj.quantized, current"] = terj.quantized(applies["Flax bf16"], current)
    data = [*jax.random.normal(jax.random.key(0), (2, batch, length, width), jnp.bfloat16)]
    programs = {n: (partial(_step, applies[n]), (nnx.state(it), *data)) for n, it in models.items()}
    steps = compiled(programs, _OPTIONS)
    for name, model in models.items():  # so that delayed scales need no recast
        terj.update_quantizers(model, steps[name](nnx.state(model), *data)[-1])
    calls = {name: partial(steps[name], nnx.state(model), *data) for name, model in models.items()}
    us, noise = timed(calls, "Flax bf16")
    print(f"Attention and SwiGLU, {batch} x {length} tokens, {width} -> {hidden}, all gradients:")
    for name, time in us.items():
        own = us.get(f"ours, {name.rpartition(' ')[2]}")
        beside = f", {time / own - 1:+.1%} time over ours" if own and "ours" not in name else ""
        print(f"{name:24} {time:8.0f} us, {us['Flax bf16'] / time:.3f}x bf16{beside}")
    print(f"noise {noise:.1%}")
