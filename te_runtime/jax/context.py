"""A layer's arguments as the rules take them, and cotangents of the right type."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from te_runtime.api.quantizer import Quantizer, QuantizerSet, require_set
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array, ArrayLike, Axes, DTypeLike
from te_runtime.core.dtypes import WIDE, find_dtype
from te_runtime.jax.axes import constrained
from te_runtime.jax.precision import at_precision
from te_runtime.layers.linear import Weights
from te_runtime.layers.prequantized import Prequantized, require_shape, with_data
from te_runtime.xla import sharding


@jax.tree_util.register_static
class Like:
    """An array's type, as a residual that holds no memory."""

    def __init__(self, x: Array) -> None:
        aval = jax.typeof(x)
        self.dtype: np.dtype[Any] = aval.dtype
        self._sharding, self._varying = aval.sharding, sharding.varying_axes([x])
        self._key = self.dtype, self._sharding, self._varying

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Like) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def cotangent(self, gradient: Array) -> Array:
        """Summed over the shard_map axes on which the array was replicated, and sharded like it."""
        if extra := sharding.ordered(sharding.varying_axes([gradient]) - self._varying):
            gradient = jax.lax.psum(gradient, extra)
        gradient = sharding.vary(gradient.astype(self.dtype), self._varying)
        if tuple(jax.typeof(gradient).sharding.spec) == tuple(self._sharding.spec):
            return gradient
        mesh = (
            jax.typeof(gradient).sharding.mesh if self._sharding.mesh.empty else self._sharding.mesh
        )
        return jax.sharding.reshard(gradient, self._sharding.update(mesh=mesh))


def without_history(quantizer: Quantizer | None) -> Quantizer | None:
    """A layer should save only the scale, unless the history says whether a given one stands."""
    if quantizer is None or quantizer.recast is None:
        return quantizer
    return quantizer._replace(amax_history=None)


def map_members(change: Callable[[Any], Any], quantizers: QuantizerSet) -> QuantizerSet:
    return quantizers._replace(**{n: change(getattr(quantizers, n)) for n in quantizers._leaves})


def working_set(quantizers: QuantizerSet | None) -> QuantizerSet:
    return map_members(without_history, require_set(quantizers))


def has_state(quantizer_set: QuantizerSet | None) -> bool:
    return bool(jax.tree.leaves(working_set(quantizer_set)))


def as_operand(value: ArrayLike) -> Array:
    if isinstance(value, ScaledTensor):
        return jax.tree.map(jax.numpy.asarray, value)
    if value is None:
        return None
    if jax.numpy.iscomplexobj(array := jax.numpy.asarray(value)):
        raise TypeError(f"a layer's parameters must be real, but one has dtype {array.dtype}")
    return array


def as_input(x: ArrayLike) -> Array:
    if isinstance(x, ScaledTensor):
        raise TypeError(
            "a layer quantizes its input itself, by quantizer_set; to multiply a ScaledTensor, "
            "use ter.gemm or ter.grouped_gemm"
        )
    return jax.numpy.asarray(x)


def with_codes_as(dtype: DTypeLike, copies: ScaledTensor | None) -> ScaledTensor | None:
    """jax.grad takes no integers, so a Prequantized holds FP4's uint8 codes as 8-bit floats."""
    if copies is None or not copies.scaling_mode.recipe.is_fp4:
        return copies
    return with_data(copies, lambda data, _: jax.lax.bitcast_convert_type(data, dtype))


def weights_of(
    kernel: ArrayLike,
    bias: ArrayLike,
    quantizers: QuantizerSet | None,
    kernel_axes: Axes = None,
    precision: Any = None,
) -> Weights:
    quantizers, copies = at_precision(working_set(quantizers), precision), None
    if isinstance(kernel, Prequantized):
        kernel, copies = kernel.wide, as_operand(kernel._copies_for(quantizers.kernel))
    kernel = constrained(as_operand(kernel), kernel_axes, "kernel_axes")
    if copies:
        require_shape(copies, kernel.shape)
    if copies and kernel_axes is not None:  # a product shards the scales as it finds the codes
        axes = tuple(kernel_axes)
        copies = with_data(copies, lambda x, at: constrained(x, at.as_stored(axes), "kernel_axes"))
    if (bias := as_operand(bias)) is not None and find_dtype(bias.dtype) not in WIDE:
        bias = bias.astype(np.float32)
    return Weights(kernel, bias, quantizers, with_codes_as(np.uint8, copies))
