"""The rules of layers/ as JAX functions with custom derivatives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from te_runtime.api.quantizer import Quantizer
from te_runtime.core import options
from te_runtime.core.aliases import Array, Axes, DTypeLike
from te_runtime.jax.axes import constrained
from te_runtime.jax.context import Like
from te_runtime.jax.precision import is_highest
from te_runtime.layers import linear
from te_runtime.layers.block import Block, Saved
from te_runtime.layers.linear import Weights
from te_runtime.layers.norm import Inputs
from te_runtime.layers.products import Product, Role, Tensors
from te_runtime.xla import amax, private, sharding


@dataclass(frozen=True)
class Jax:
    """The `Framework` of one call. The backward pass is traced outside any `with` block, so it
    holds the settings too."""

    options: options.Options
    highest: bool
    mapped: tuple[Any, ...]  # the Explicit mesh axes of enclosing vmaps
    hidden_name: str = ""
    hidden_axes: Axes = None

    @staticmethod
    def now(precision: Any = None, **hidden: Any) -> "Jax":
        return Jax(options.current_options(), is_highest(precision), (), **hidden).here()

    def here(self) -> "Jax":
        """The same settings, under the vmaps that are open now."""
        return replace(
            self, mapped=sharding.ordered(private.get_axis_env().explicit_mesh_axis_names)
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        precision = jax.default_matmul_precision("highest" if self.highest else "default")
        mapped = private.add_explicit_mesh_axis_names(self.mapped)
        with options.restored(self.options), precision, mapped:
            yield

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        return x.astype(dtype)

    def type_of(self, x: Array, *others: Array) -> Like:
        return Like(sharding.vary(x, sharding.varying_axes(others)))

    def contract(
        self, product: Product, wanted: Role, given: Tensors, **options: Any
    ) -> tuple[Any, Any]:
        is_plain = all(isinstance(x, jax.Array) for x in given.values())
        has_epilogue = options.keys() - {"out_dtype", "fast_accum", "keep"}
        if product.communicates or has_epilogue or not is_plain:
            return product.contract(wanted, given, **options)
        return _contract(self, product, wanted, options.get("out_dtype"), given), None

    def hidden(self, x: Any) -> Any:
        if (axes := self.hidden_axes) and isinstance(x, jax.Array):
            axes = (*axes[:-1], *[None] * (x.ndim > len(axes)), axes[-1])
            x = constrained(x, axes, "dot_2_input_axes")
        name = self.hidden_name
        return jax.tree.map(lambda leaf: checkpoint_name(leaf, name), x) if name else x

    def reported(self, quantizer: Quantizer | None, seen: Array) -> Quantizer | None:
        if quantizer is None or not linear.is_delayed(quantizer):
            return None
        if seen is None:  # JAX cannot convert a symbolic zero of the amax dtype
            seen = jax.numpy.zeros(1, "float32")
        scale = amax.as_cotangent(seen, quantizer.__dict__["scale"])
        return quantizer._replace(scale=scale, amax_history=None)


def _contracted(fw: Jax, product: Product, wanted: Role, dtype: DTypeLike, given: Tensors) -> Array:
    with fw.restored():
        return product.contract(wanted, given, out_dtype=dtype)[0]


def _contract_backward(
    fw: Jax, product: Product, wanted: Role, _: DTypeLike, given: Tensors, grad: Array
) -> tuple[Tensors]:
    with fw.restored():
        return (dict.fromkeys(given) | linear.gradients(fw, product, wanted, given, grad),)


_contract = jax.custom_vjp(_contracted, nondiff_argnums=(0, 1, 2, 3))
_contract.defvjp(lambda *arguments: (_contract(*arguments), arguments[-1]), _contract_backward)


def _forward(
    fw: Jax, block: Block, inputs: Inputs, weights: tuple[Weights, ...], routing: Tensors
) -> tuple[Array, Saved]:
    with fw.restored():
        return block.forward(fw, inputs, weights, routing, training=True)


def _backward(fw: Jax, block: Block, saved: Saved, dy: Array) -> tuple[Any, ...]:
    with fw.restored():
        return *block.backward(fw, saved, dy), None


def _infer(
    fw: Jax, block: Block, inputs: Inputs, weights: tuple[Weights, ...], routing: Tensors
) -> Array:
    with fw.restored():
        return block.forward(fw, inputs, weights, routing, training=False)[0]


apply_block = jax.custom_vjp(_infer, nondiff_argnums=(0, 1))
apply_block.defvjp(_forward, _backward)
