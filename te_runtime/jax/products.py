"""`dense`, and the product of any axes that it shares with `dot_general`."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.sharding import PartitionSpec

from te_runtime.api.product import axis_pair
from te_runtime.api.quantizer import QuantizerSet
from te_runtime.core.aliases import Array, ArrayLike, Axes, DTypeLike
from te_runtime.core.dtypes import WIDE, as_dtype
from te_runtime.jax.adapter import Jax, apply_block
from te_runtime.jax.axes import constrained
from te_runtime.jax.collective import EITHER, CollectiveOp, CollectiveOpSet, Placement, forward_of
from te_runtime.jax.context import as_input, weights_of
from te_runtime.layers.block import Block
from te_runtime.layers.linear import Weights
from te_runtime.layers.norm import Inputs
from te_runtime.layers.products import Dense
from te_runtime.ops.collective.base import resized
from te_runtime.ops.gemm.dims import AxisPair, Dims, normalized


def dense(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike = None,
    contracting_dims: Any = ((-1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Axes = None,
    kernel_axes: Axes = None,
    output_axes: Axes = None,
    collective_op_set: CollectiveOpSet | None = None,
    quantizer_set: QuantizerSet | None = None,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """x @ kernel + bias in x's dtype, differentiable in all three and in delayed quantizers.

    Args:
        kernel: an array, what `prequantize` made of one, or a ScaledTensor, which gets no gradient.
        bias: shaped like the kernel's free axes.
        contracting_dims: as in jax.lax.dot_general; by default x's last and the kernel's first.
        transpose_batch_sequence: a collective shards x's first free axis, not its second.
        input_axes, kernel_axes, output_axes: shardings, by mesh axes or Flax's logical names.
        collective_op_set: gather x's tokens before the product, or scatter the sum after it. The
            kernel is then sharded along its last free axis, or its first contracted one.
        quantizer_set: how to quantize x, the kernel and the output's gradient; by default not.
        precision: Precision.HIGHEST keeps float32 operands out of TF32. Precision.DEFAULT, if
            it is passed, turns on FP8's fast accumulation.
        preferred_element_type: the result's dtype, if it is not to be x's.
    """
    op = forward_of(collective_op_set, "collective_op_set", *EITHER)
    x = constrained(as_input(x), input_axes, "input_axes")
    weights = weights_of(kernel, bias, quantizer_set, kernel_axes, precision)
    dims = checked_dims(x, weights.kernel, contracting_dims, ((), ()))[0]
    place = Placement.of(x, x.ndim - len(dims[0]), transpose_batch_sequence, collective_op_set)
    dtype = result_dtype(x, preferred_element_type)
    layer = partial(product, Jax.now(precision), dtype, dims, place=place, op=op)
    if place and not place.inside:
        y = place.mapped(layer, (x, weights), *_shardings(place, op, dims, x, weights))
    else:
        y = layer(x, weights)
    return constrained(y, output_axes, "output_axes")


def result_dtype(x: Array, preferred: DTypeLike) -> DTypeLike:
    as_dtype(x.dtype, "x's dtype", WIDE)
    return as_dtype(preferred or x.dtype, "the result's dtype", WIDE).numpy


def _shardings(
    place: Placement, op: CollectiveOp, dims: AxisPair, x: Array, weights: Weights
) -> tuple[Any, PartitionSpec]:
    """Of a collective layer's operands, and of its result."""
    free = [axis for axis in range(weights.kernel.ndim) if axis not in dims[1]]
    if sorted(dims[0]) != list(range(place.token_axes, x.ndim)) or not (free and dims[0]):
        raise ValueError(
            f"contracting_dims is {dims}; a collective layer contracts x's last axes with some of "
            "the kernel's"
        )
    ndim = place.token_axes + len(free)
    if op.is_all_gather:
        return (place.tokens(x.ndim), place.weights(weights, free[-1], op)), place.tokens(ndim, -1)
    x_axis, kernel_axis = min(zip(*dims, strict=True))
    operands = place.tokens(x.ndim, x_axis), place.weights(weights, kernel_axis, op)
    return operands, place.tokens(ndim)


def checked_dims(
    x: Array, kernel: Array, contracting: Any, batch: Any
) -> tuple[AxisPair, AxisPair]:
    ranks = x.ndim, kernel.ndim
    contracting = normalized(axis_pair(contracting, "contracting_dims"), ranks, "contracting_dims")
    batch = normalized(axis_pair(batch, "batch_dims"), ranks, "batch_dims")
    Dims.of(x.shape, kernel.shape, contracting, batch)
    return contracting, batch


def product(
    fw: Jax,
    dtype: DTypeLike,
    dims: AxisPair,
    x: Array,
    weights: Weights,
    place: Placement | None = None,
    op: CollectiveOp = CollectiveOp.NONE,
) -> Array:
    """Bring the operands into the order that `Dense` takes. The usual ones already have it."""
    kernel, bias, pairs = weights.kernel, weights.bias, sorted(zip(dims[1], dims[0], strict=True))
    k, count = tuple(axis for axis, _ in pairs), len(pairs)
    x = jnp.moveaxis(x, [axis for _, axis in pairs], range(x.ndim - count, x.ndim))
    first, last = tuple(range(count)), tuple(range(kernel.ndim - count, kernel.ndim))
    if k not in (first, last):
        if weights.is_frozen or weights.prequantized:
            raise ValueError("a quantized kernel must have its contracted axes first or last")
        kernel, k = jnp.moveaxis(kernel, k, first), first
    shape = (*x.shape[: x.ndim - count], *(n for a, n in enumerate(kernel.shape) if a not in k))
    if weights.prequantized and count in (0, kernel.ndim):
        raise ValueError("a prequantized kernel needs a contracted and a free axis; add one of 1")
    if not weights.is_frozen:  # every side of a quantized matrix needs an axis
        if count == 0:
            x, kernel, k, count = x[..., None], kernel[None], (0,), 1
        if kernel.ndim == count:
            kernel, bias = kernel[..., None], None if bias is None else bias[None]
    plain = Dense(kernel_ndim=kernel.ndim, k_axes=count, kernel_k_last=k != tuple(range(count)))
    block = Block((place.parallel(plain, op) if place else plain,), dtype)
    inputs = Inputs(x if x.ndim > count else x[None])
    y = apply_block(fw, block, inputs, (weights._replace(kernel=kernel, bias=bias),), {})
    if place:
        shape = resized(shape, place.axis, y.shape[place.axis])
    return y if y.shape == shape else y.reshape(shape)
