"""`jax.lax.dot_general`, with its dtypes and its derivatives, or quantized."""

from dataclasses import dataclass, replace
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
from te_runtime.jax.context import Like, as_input, weights_of
from te_runtime.jax.precision import algorithm_of, at_precision, operand_dtypes
from te_runtime.jax.products import checked_dims, product, result_dtype
from te_runtime.layers.linear import Weights
from te_runtime.layers.prequantized import Prequantized
from te_runtime.ops.gemm.dims import AxisPair

_FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)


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
        is_ready = isinstance(rhs, Prequantized)
        rhs = weights_of(rhs, None, None).kernel if is_ready else jnp.asarray(rhs)
        algorithm = algorithm_of(precision)
        dtype = _jax_dtype(lhs.dtype, rhs.dtype, preferred_element_type, algorithm)
        summed = algorithm.accumulation_type if algorithm else None
        if np.float64 in (lhs.dtype, rhs.dtype, dtype, summed, *operand_dtypes(algorithm)):
            arguments = lhs, rhs, dimension_numbers, precision, preferred_element_type
            return jax.lax.dot_general(*arguments, out_sharding=out_sharding)
        dims = checked_dims(lhs, rhs, *dimension_numbers)
        out = _unquantized(precision, dtype, dims, lhs, rhs)
    else:
        weights = weights_of(rhs, None, quantizer_set, precision=precision)
        dims = checked_dims(lhs, weights.kernel, *dimension_numbers)
        out = _layer(precision, result_dtype(lhs, preferred_element_type), dims, lhs, weights)
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


@cache
def _jax_dtype(lhs: DTypeLike, rhs: DTypeLike, preferred: DTypeLike, algorithm: Any) -> Any:
    operands = f"the operands are {lhs} and {rhs}"
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in (lhs, rhs)):
        raise TypeError(f"{operands}; for complex numbers, use jax.lax.dot_general")
    if not any(jnp.issubdtype(dtype, jnp.floating) for dtype in (lhs, rhs)):
        raise TypeError(f"{operands}; for no floats, use jax.lax.dot_general")

    def dot(lhs: Array, rhs: Array) -> Array:
        return jax.lax.dot_general(lhs, rhs, (((), ()), ((), ())), algorithm, preferred)

    return jax.eval_shape(dot, *(jax.ShapeDtypeStruct((), dtype) for dtype in (lhs, rhs))).dtype


def _unquantized(
    precision: Any, dtype: Any, dims: tuple[AxisPair, AxisPair], lhs: Array, rhs: Array
) -> Array:
    algorithm = algorithm_of(precision)
    rounded = operand_dtypes(algorithm)
    if algorithm and not rounded and not all(x.dtype.itemsize == 1 for x in (lhs, rhs)):
        raise ValueError(
            f"precision is {algorithm}, which takes FP8, but the operands are {lhs.dtype} and "
            f"{rhs.dtype}; to quantize them, pass a quantizer_set"
        )
    is_weak = all(jax.typeof(x).weak_type for x in (lhs, rhs))
    lhs, rhs = _as_float(lhs, rhs, dtype), _as_float(rhs, lhs, dtype)
    fast = at_precision(QuantizerSet(), precision).fast_accum
    dtypes = (rounded[0], rounded[1]) if rounded else (lhs.dtype, rhs.dtype)
    out = _Unquantized(Jax.now(precision), fast, dtypes, dtype, dims)(lhs, rhs)
    if not is_weak:
        return out
    return jax.lax.convert_element_type_p.bind(out, new_dtype=dtype, weak_type=True, sharding=None)


def _as_float(x: Array, other: Array, result: Any) -> Array:
    """An integer takes the result's dtype, as in JAX. Any wide dtype holds one of 8 bits."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x.astype(_holding(other.dtype) if x.dtype.itemsize == 1 else _wide(result))


def _holding(*dtypes: Any) -> Any:
    held = {each if each.itemsize > 1 else _BF16 for each in dtypes}
    return held.pop() if len(held) == 1 else _F32


def _wide(dtype: Any) -> Any:
    return dtype if find_dtype(dtype) in WIDE else _F32


@dataclass(frozen=True)
class _Unquantized:
    """A product in a dtype that holds both operands, or of two FP8 ones as they are."""

    fw: Jax
    fast_accum: bool | None
    dtypes: tuple[Any, Any]  # that the operands are rounded to
    out_dtype: Any
    dims: tuple[AxisPair, AxisPair]

    def __call__(self, lhs: Array, rhs: Array) -> Array:
        pairs = zip((lhs, rhs), self.dtypes, strict=True)
        if not self._is_fp8 and all(dtype in (x.dtype, _F32) for x, dtype in pairs):
            common = _holding(*self.dtypes)
            out = bilinear(self._layer, lhs.astype(common), rhs.astype(common))
        else:  # a layer's rule would round each gradient as it does the operand
            function = jax.custom_vjp(self._rounding)
            function.defvjp(lambda *operands: (function(*operands), operands), self._gradients)
            out = bilinear(function, lhs, rhs)
        return out.astype(self.out_dtype)

    @property
    def _is_fp8(self) -> bool:
        return all(dtype in _FP8 for dtype in self.dtypes)

    def _layer(self, lhs: Array, rhs: Array) -> Array:
        weights = Weights(None, None, QuantizerSet())
        return _over_batch(self.fw, _wide(self.out_dtype), self.dims, weights, lhs, rhs)

    def _rounding(self, lhs: Array, rhs: Array) -> Array:
        lhs, rhs = lhs.astype(self.dtypes[0]), rhs.astype(self.dtypes[1])
        if not self._is_fp8:
            return self._layer(*(x.astype(_holding(*self.dtypes)) for x in (lhs, rhs)))
        (contracting, batch), dtype, fast = self.dims, _wide(self.out_dtype), self.fast_accum
        with self.fw.restored():
            return gemm(
                lhs, rhs, None, contracting, batch_dims=batch, out_dtype=dtype, fast_accum=fast
            )

    def _gradients(self, operands: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
        with self.fw.restored():
            return self._gradient(0, operands, grad), self._gradient(1, operands, grad)

    def _gradient(self, side: int, operands: tuple[Array, Array], grad: Array) -> Array:
        """The result's gradient times the other operand, summed over that one's free axes."""
        (summed, batch), other = self.dims, 1 - side
        free = [
            tuple(axis for axis in range(x.ndim) if axis not in (*summed[i], *batch[i]))
            for i, x in enumerate(operands)
        ]
        first = len(batch[0]) + other * len(free[0])
        shared = tuple(range(first, first + len(free[other])))
        dims = (shared, free[other]), (tuple(range(len(batch[0]))), batch[other])
        dtypes = _holding(*self.dtypes), self.dtypes[other]
        transposed = replace(self, dtypes=dtypes, out_dtype=operands[side].dtype, dims=dims)
        last = [axis for _, axis in sorted(zip(summed[other], summed[side], strict=True))]
        order = np.argsort([*batch[side], *free[side], *last]).tolist()
        return Like(operands[side]).cotangent(transposed(grad, operands[other]).transpose(order))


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
