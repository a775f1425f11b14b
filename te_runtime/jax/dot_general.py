"""`jax.lax.dot_general`, with its dtypes and its derivatives, or quantized."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_runtime.api.gemm import gemm
from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array, ArrayLike, DTypeLike
from te_runtime.core.dtypes import WIDE, find_dtype
from te_runtime.jax.adapter import Jax
from te_runtime.jax.bilinear import bilinear
from te_runtime.jax.context import as_input, weights_of
from te_runtime.jax.precision import algorithm_of, at_precision, operand_dtypes
from te_runtime.jax.products import checked_dims, product, result_dtype
from te_runtime.layers.linear import Weights
from te_runtime.ops.gemm.dims import AxisPair

_FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
    *,
    out_sharding: Any = None,
    quantizer_set: QuantizerSet | None = None,
) -> Array:
    """`jax.lax.dot_general` for floats. lhs is the layer's input and rhs its kernel.

    Without a `quantizer_set` it has JAX's result dtypes, and leaves float64 to XLA. With one, it
    takes bf16, f16 and f32, and the result has lhs's dtype by default. Where nothing is quantized,
    it has derivatives of any order in both modes.
    """
    lhs = as_input(lhs)
    if quantizer_set is None and not isinstance(rhs, ScaledTensor):
        rhs = weights_of(rhs, None, None).kernel
        algorithm = algorithm_of(precision)
        dtype = _jax_dtype(lhs.dtype, rhs.dtype, preferred_element_type, algorithm)
        if np.float64 in (lhs.dtype, rhs.dtype, dtype, *operand_dtypes(algorithm)):
            arguments = lhs, rhs, dimension_numbers, precision, preferred_element_type
            return jax.lax.dot_general(*arguments, out_sharding=out_sharding)
        dims = checked_dims(lhs, rhs, *dimension_numbers)
        out = _unquantized(precision, dtype, dims, *_rounded(algorithm, lhs, rhs))
    else:
        weights = weights_of(rhs, None, quantizer_set, precision=precision)
        dims = checked_dims(lhs, weights.kernel, *dimension_numbers)
        out = _layer(precision, result_dtype(lhs, preferred_element_type), dims, lhs, weights)
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


@cache
def _jax_dtype(lhs: DTypeLike, rhs: DTypeLike, preferred: DTypeLike, algorithm: Any) -> Any:
    if not any(jnp.issubdtype(dtype, jnp.floating) for dtype in (lhs, rhs)):
        raise TypeError(f"the operands are {lhs} and {rhs}; for no floats, use jax.lax.dot_general")
    if jnp.issubdtype(lhs, jnp.complexfloating):
        raise TypeError(f"lhs has dtype {lhs}; for complex numbers, use jax.lax.dot_general")

    def dot(lhs: Array, rhs: Array) -> Array:
        return jax.lax.dot_general(lhs, rhs, (((), ()), ((), ())), algorithm, preferred)

    return jax.eval_shape(dot, *(jax.ShapeDtypeStruct((), dtype) for dtype in (lhs, rhs))).dtype


def _rounded(algorithm: Any, lhs: Array, rhs: Array) -> tuple[Array, Array]:
    if dtypes := operand_dtypes(algorithm):
        return lhs.astype(dtypes[0]), rhs.astype(dtypes[1])
    if algorithm and not all(x.dtype.itemsize == 1 for x in (lhs, rhs)):
        raise ValueError(
            f"precision is {algorithm}, which takes FP8, but the operands are {lhs.dtype} and "
            f"{rhs.dtype}; to quantize them, pass a quantizer_set"
        )
    return lhs, rhs


def _unquantized(
    precision: Any, dtype: Any, dims: tuple[AxisPair, AxisPair], lhs: Array, rhs: Array
) -> Array:
    """In a dtype that holds both operands. Two FP8 ones go to the tensor cores as they are."""
    floats = [x.dtype for x in (lhs, rhs) if jnp.issubdtype(x.dtype, jnp.floating)]
    held = {each if each.itemsize > 1 else np.dtype(jnp.bfloat16) for each in floats}
    common = held.pop() if len(held) == 1 else np.dtype(np.float32)
    wide = dtype if find_dtype(dtype) in WIDE else np.dtype(np.float32)
    fw, plain = Jax.now(precision), QuantizerSet()

    def widened(lhs: Array, rhs: Array) -> Array:
        function = partial(_over_batch, fw, wide, dims, Weights(None, None, plain))
        return bilinear(function, lhs.astype(common), rhs.astype(common))

    if lhs.dtype not in _FP8 or rhs.dtype not in _FP8:
        return widened(lhs, rhs).astype(dtype)

    def narrow(lhs: Array, rhs: Array) -> Array:
        fast = at_precision(plain, precision).fast_accum
        with fw.restored():
            return gemm(
                lhs, rhs, None, dims[0], batch_dims=dims[1], out_dtype=wide, fast_accum=fast
            )

    differentiable = jax.custom_jvp(narrow)
    differentiable.defjvps(
        lambda tangent, _, lhs, rhs: widened(tangent, rhs),
        lambda tangent, _, lhs, rhs: widened(lhs, tangent),
    )
    return differentiable(lhs, rhs).astype(dtype)


def _layer(
    precision: Any, dtype: Any, dims: tuple[AxisPair, AxisPair], x: Array, weights: Weights
) -> Array:
    if dims[1][0] and (weights.is_frozen or weights.prequantized):
        raise ValueError(
            "a kernel that is already quantized takes no batch dimensions; use jax.vmap"
        )
    function = partial(_over_batch, Jax.now(precision), dtype, dims, weights)
    quantizers = weights.quantizers
    if weights.is_frozen or quantizers.x or quantizers.kernel or quantizers.dgrad:
        return function(x, weights.kernel)
    return bilinear(function, x, weights.kernel)


def _over_batch(
    fw: Jax, dtype: Any, dims: tuple[AxisPair, AxisPair], weights: Weights, x: Array, kernel: Array
) -> Array:
    """Each entry of the batch is a layer of its own, with `kernel` in place of the weights'."""
    contracting, batch = dims

    def remaining(side: int) -> tuple[int, ...]:
        return tuple(a - sum(b < a for b in batch[side]) for a in contracting[side])

    def one(x: Array, kernel: Array) -> Array:
        own = weights._replace(kernel=kernel)
        return product(fw.here(), dtype, (remaining(0), remaining(1)), x, own)

    function = one
    for _ in batch[0]:
        function = jax.vmap(function)
    if batch[0]:
        x, kernel = (
            jnp.moveaxis(it, a, range(len(a))) for it, a in zip((x, kernel), batch, strict=True)
        )
    return function(x, kernel)
