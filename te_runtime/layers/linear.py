"""The rule of a linear layer, dense, grouped or parallel.

Each tensor is quantized once, and the backward pass gets only the copy that it multiplies.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from te_runtime.api.quantize import quantize_values
from te_runtime.api.quantizer import Quantizer, QuantizerSet
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.dtypes import WIDE, DType, dtype_name, find_dtype
from te_runtime.core.expression import Expression
from te_runtime.core.scaling import ScalingMode, TensorUsage
from te_runtime.layers.framework import ArrayType, Framework
from te_runtime.layers.prequantized import require_fit
from te_runtime.layers.products import Product, Role, Tensors, routing_of
from te_runtime.ops.quantize.op import Quantize

_LHS, _LHS_TRANS, _RHS, _RHS_TRANS = TensorUsage


class Weights(NamedTuple):
    """A layer's own arguments, or their gradients."""

    kernel: Any  # an array, or a ScaledTensor, which is frozen: it gets no gradient
    bias: Array
    quantizers: QuantizerSet
    prequantized: ScaledTensor | None = None  # the kernel's copies, if they were made beforehand

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.kernel, ScaledTensor)

    def x_usage(self, training: bool) -> list[TensorUsage]:
        """The second copy is for the kernel's gradient."""
        return [_LHS, _LHS_TRANS] if training and not self.is_frozen else [_LHS]


class Saved(NamedTuple):
    x: Any
    kernel: Any
    quantizers: QuantizerSet
    idle_dgrad: Quantizer | None  # taken from them, if a frozen kernel needs the gradient wide
    x_amax: Array
    kernel_amax: Array
    kernel_type: ArrayType | None  # None if it is frozen
    bias_type: ArrayType | None

    @property
    def grad_usage(self) -> list[TensorUsage]:
        return [_LHS, _RHS] if self.kernel_type else [_LHS]


class Then(NamedTuple):
    """What follows a product, and may run as its epilogue: a function, and its result's cast."""

    function: Expression
    quantizer: Quantizer | None
    usage: list[TensorUsage]
    aux: Array = None


class Outcome(NamedTuple):
    """One of the two."""

    product: Array
    fused: tuple[Any, ...] | None  # the results of what follows it


def require_pairs(**pairs: Any) -> None:
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{name} must be a pair, one for each linear layer")


def is_delayed(quantizer: Quantizer | None) -> bool:
    """Only such a quantizer has a use for an amax."""
    return quantizer is not None and quantizer.scaling_mode is ScalingMode.DELAYED


def seen_by(quantizer: Quantizer | None, tensor: Any) -> Array:
    """The amax that a delayed quantizer will report, or None."""
    return tensor.amax if is_delayed(quantizer) else None


def casting(quantizer: Quantizer, copies: list[str]) -> dict[str, Any]:
    """The options with which a product's epilogue makes those copies of its result."""
    cast = Quantize(**quantizer._settings(copies), with_amax=is_delayed(quantizer))
    return {"out_dtype": None, "out_quantizer": quantizer, "cast": cast}


def narrowed(fw: Framework, grad: Array, dtype: DTypeLike) -> Array:
    """A wide result's gradient in the operands' dtype, unless f16's range might not hold it."""
    return grad if find_dtype(dtype) is DType.F16 else fw.cast(grad, dtype)


@dataclass(frozen=True)
class Linear:
    fw: Framework
    product: Product
    routing: Tensors

    @property
    def kernel_usage(self) -> list[TensorUsage]:
        """Of the forward product's copy, then of the backward's."""
        return [_RHS_TRANS, _RHS] if self.product.kernel_k_last else [_RHS, _RHS_TRANS]

    def kernel_operand(self, weights: Weights, training: bool, dtype: DTypeLike) -> Any:
        """The kernel for the products: quantized, now or beforehand, or else cast to `dtype`."""
        kernel, quantizers = weights.kernel, weights.quantizers
        if weights.is_frozen:
            return kernel
        _check(kernel, quantizers, training)
        if quantizers.kernel is None:
            return self.fw.cast(kernel, dtype)
        usage = self.kernel_usage[: 1 + training]
        if copies := weights.prequantized:
            require_fit(copies, self.product.cast_op("kernel"), tuple(kernel.shape))
            return copies if training else copies.get_tensor(usage[0])
        return self.operand("kernel", {"x": kernel}, quantizers.kernel, usage)[0]

    def operand(
        self,
        role: Role,
        arrays: Tensors,
        quantizer: Quantizer | None,
        usage: list[TensorUsage],
        function: Expression | None = None,
        *,
        column_sums: bool = False,
    ) -> tuple[Any, Array]:
        """A `Quantize` of the arrays with no work that the layer would not use, and any sums."""
        arrays = arrays if role == "kernel" else arrays | self.routing
        if quantizer is None and function is None:
            return arrays["x"], self.bias_gradient(arrays["x"]) if column_sums else None
        fused = {"function": function, "column_sums": column_sums}
        op = self.product.cast_op(role).changed(with_amax=is_delayed(quantizer), **fused)
        return quantize_values(op, arrays, quantizer, usage)

    def bias_gradient(self, grad: Array) -> Array:
        return self.fw.contract(self.product, "bias", {"y": grad, **self.routing})[0]

    def contract(
        self, wanted: Role, given: Tensors, quantizers: QuantizerSet, **options: Any
    ) -> tuple[Any, Any]:
        product, fast_accum = self.product.under(quantizers), quantizers.fast_accum
        return self.fw.contract(
            product, wanted, given | self.routing, fast_accum=fast_accum, **options
        )

    def _step(
        self,
        wanted: Role,
        given: Tensors,
        quantizers: QuantizerSet,
        dtype: DTypeLike,
        then: Then | None,
        *,
        keep: bool,
    ) -> tuple[Outcome, Any]:
        """As `contract`, with `then` fused where that is faster."""
        if then and not self.product.communicates:
            fused = self._fused(wanted, given, quantizers, then, dtype)
            if fused is not None:
                return Outcome(None, fused if isinstance(fused, tuple) else (fused,)), None
        product, gathered = self.contract(wanted, given, quantizers, keep=keep, out_dtype=dtype)
        return Outcome(product, None), gathered

    def _fused(
        self, wanted: Role, given: Tensors, quantizers: QuantizerSet, then: Then, dtype: DTypeLike
    ) -> Any:
        options = {"fast_accum": quantizers.fast_accum, "aux": then.aux, "out_dtype": dtype}
        if q := then.quantizer:
            lhs, rhs = self.product.operands(wanted, given)
            if not (isinstance(lhs, ScaledTensor) and isinstance(rhs, ScaledTensor)):
                return None  # the result's dq_dtype would follow the other operand
            if "rowwise" not in (copies := q._copies(then.usage, lhs.data)):
                return None
            options |= casting(q, copies)
        return self.product.fused(wanted, given | self.routing, then.function, **options)

    def forward(
        self, x: Any, weights: Weights, training: bool, dtype: DTypeLike, then: Then | None = None
    ) -> tuple[Outcome, Saved | None]:
        """`x` is already quantized for `x_usage`, if it is to be."""
        fw, bias, quantizers, frozen = self.fw, weights.bias, weights.quantizers, weights.is_frozen
        x_dtype = x.dq_dtype if isinstance(x, ScaledTensor) else x.dtype
        kernel = self.kernel_operand(weights, training, x_dtype)
        given = {"x": x, "kernel": kernel}
        if bias is not None:  # cuBLASLt fuses only a bias of the result's dtype
            given["bias"] = bias if self.routing else fw.cast(bias, dtype)
        y, gathered = self._step("y", given, quantizers, dtype, then, keep=training and not frozen)
        if not training:
            return y, None
        kept = None if frozen else gathered or _kept(x, _LHS_TRANS)
        return y, self.saved(weights, kernel, kept, seen_by(quantizers.x, x))

    def saved(self, weights: Weights, kernel: Any, x: Any, x_amax: Array) -> Saved:
        """Given the `kernel_operand`."""
        fw, bias, quantizers, frozen = self.fw, weights.bias, weights.quantizers, weights.is_frozen
        idle_dgrad = None
        if frozen and not kernel._serves(self.kernel_usage[1]):
            quantizers, idle_dgrad = quantizers._replace(dgrad=None), quantizers.dgrad
        if frozen and quantizers.dgrad is None:  # the forward product's copy gives the derivative
            kernel = (kernel.rowwise if self.product.kernel_k_last else kernel.colwise) or kernel
        return Saved(
            x=x,
            kernel=kernel if frozen else _kept(kernel, self.kernel_usage[1]),
            quantizers=quantizers,
            idle_dgrad=idle_dgrad,
            x_amax=x_amax,
            kernel_amax=None if frozen else seen_by(quantizers.kernel, kernel),
            kernel_type=None if frozen else fw.type_of(weights.kernel),
            bias_type=None if bias is None else fw.type_of(bias),
        )

    def backward(
        self, saved: Saved, grad: Any, sums: Array, dtype: DTypeLike, then: Then | None = None
    ) -> tuple[Outcome, Weights]:
        """From y's gradient, quantized for `grad_usage`, and its column sums. x's gradient is not
        yet summed over shards."""
        quantizers, keep = saved.quantizers, bool(saved.kernel_type)
        given = {"y": grad, "kernel": saved.kernel}
        dx, gathered = self._step("x", given, quantizers, dtype, then, keep=keep)
        given = {"x": saved.x, "y": gathered or grad}
        return dx, self.weight_gradients(saved, given, sums, seen_by(quantizers.dgrad, grad))

    def weight_gradients(
        self, saved: Saved, given: Tensors, sums: Array, grad_amax: Array
    ) -> Weights:
        """`given` has the operands of the kernel's gradient, unless that is frozen."""
        quantizers, kernel_type, dkernel = saved.quantizers, saved.kernel_type, None
        if kernel_type:
            dkernel = self.contract("kernel", given, quantizers, out_dtype=kernel_type.dtype)[0]
            dkernel = kernel_type.cotangent(dkernel)
        quantizers = quantizers._replace(dgrad=quantizers.dgrad or saved.idle_dgrad)
        seen = {"x": saved.x_amax, "kernel": saved.kernel_amax, "dgrad": grad_amax}
        reports = {n: self.fw.reported(getattr(quantizers, n), amax) for n, amax in seen.items()}
        dbias = saved.bias_type and saved.bias_type.cotangent(sums)
        return Weights(dkernel, dbias, quantizers._replace(**reports))


def gradients(
    fw: Framework, product: Product, wanted: Role, given: Tensors, grad: Array
) -> Tensors:
    """Of an unquantized `contract`. Each is another one, so this rule serves every order."""
    routing = routing_of(given)
    results: Tensors = {}
    for role in (role for role in ("x", "kernel", "y", "bias") if role in given):
        like, of = fw.type_of(given[role]), product
        if wanted == "bias":
            of, others = product.without_terms(given["y"], fw.cast(grad, like.dtype))
            others["bias"] = grad
        elif role == "bias":
            others = {"y": grad}
        else:
            others = {n: given[n] for n in ("x", "kernel", "y") if n in given and n != role}
            others[wanted] = narrowed(fw, grad, next(iter(others.values())).dtype)
        result = fw.contract(of, role, others | routing, out_dtype=like.dtype)[0]
        results[role] = like.cotangent(result)
    return results


def _kept(tensor: Any, usage: TensorUsage) -> Any:
    if isinstance(tensor, ScaledTensor):
        copy = tensor.get_tensor(usage)
        return copy if copy.amax is None else copy._replace(amax=None)
    return tensor


def _check(kernel: Array, quantizers: QuantizerSet, training: bool) -> None:
    if quantizers.kernel and find_dtype(kernel.dtype) not in WIDE:
        raise TypeError(
            f"the kernel has dtype {dtype_name(kernel.dtype)}, but only bf16, f16 and f32 can be "
            "quantized; wrap quantized data and its scales in ter.ScaledTensor"
        )
    x_rht, dgrad_rht = (bool(q and q.use_rht) for q in (quantizers.x, quantizers.dgrad))
    if training and x_rht != dgrad_rht:
        raise ValueError(
            f"use_rht is {x_rht} for the set's x and {dgrad_rht} for its dgrad, but the Hadamard "
            "transform must cancel in the kernel's gradient; give it to both quantizers or neither"
        )
