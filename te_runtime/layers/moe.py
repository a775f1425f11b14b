"""The rule of a mixture-of-experts layer.

Each choice of an expert becomes a row, but the products gather those rows from the tokens. A row's
weight goes onto its activation, so that the backward pass needs neither product's result again.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from te_runtime.api import dispatch
from te_runtime.api.quantize import quantize_values
from te_runtime.api.quantizer import Quantizer
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.dtypes import WIDE, DType, as_dtype, find_dtype
from te_runtime.core.expression import Expression, lane_shape, whole_shape
from te_runtime.core.scaling import TensorUsage
from te_runtime.layers import linear
from te_runtime.layers.activation import (
    activation_for,
    weighted_epilogue,
    weighted_gradient_epilogue,
)
from te_runtime.layers.framework import ArrayType, Framework
from te_runtime.layers.linear import Linear, Weights, casting, is_delayed, seen_by
from te_runtime.layers.products import Grouped, Role, Tensors, require_own_scales
from te_runtime.ops.gemm.hopper import MOST_GATHERED_WIDTH
from te_runtime.ops.moe.combine import Combine, Unsort
from te_runtime.ops.moe.sort import Sort
from te_runtime.ops.quantize.op import Quantize

_LHS, _LHS_TRANS, _RHS, _ = TensorUsage


class Tokens(NamedTuple):
    """The layer's inputs, or their gradients."""

    x: Array  # [..., H]
    experts: Array  # [..., top_k]
    weights: Array
    group_offset: Array = None  # if it is on the device


class Saved(NamedTuple):
    x: Array
    pre_activation: Array
    rows: Tensors  # what `Sort` gave
    layers: tuple[linear.Saved, linear.Saved]
    bias_2: Array
    weights_type: ArrayType


@dataclass(frozen=True)
class Mixture:
    product: Grouped
    activation: Expression
    group_offset: int | None
    out_dtype: DTypeLike

    @staticmethod
    def of(
        tokens: Tokens,
        weights: tuple[Weights, ...],
        activation: Any,
        transpose_kernels: bool,
        group_offset: int | None,
    ) -> "Mixture":
        """For those arrays, whose shapes it checks. The result has x's dtype."""
        as_dtype(tokens.x.dtype, "x's dtype", WIDE)
        _check_tokens(tokens)
        shapes = [tuple(each.kernel.shape) for each in weights]
        if any(len(shape) != 3 for shape in shapes):
            raise ValueError(
                f"the kernels have shapes {shapes}; each needs three axes, experts first"
            )
        for each in weights:
            require_own_scales(each.kernel)
        experts, columns = shapes[0][0], shapes[0][2 - transpose_kernels]
        function = activation_for(activation, (math.prod(tokens.experts.shape),), (columns,))
        _check_weights(weights, function, tokens.x.shape[-1], transpose_kernels)
        product = Grouped(groups=experts, kernel_k_last=transpose_kernels)
        return Mixture(product, function, group_offset, tokens.x.dtype)

    def forward(
        self, fw: Framework, tokens: Tokens, weights: tuple[Weights, ...], training: bool
    ) -> tuple[Array, Saved | None]:
        x, dtype, (first, second) = _matrix(tokens.x), tokens.x.dtype, weights
        rows = self._sorted(tokens)
        layer = self._layer(fw, rows)
        kernels = [layer.kernel_operand(each, training, dtype) for each in weights]
        given = _by_token(layer, "x", x, first.quantizers.x, rows) | {"kernel": kernels[0]}
        hidden, pre_activation = self._activated(layer, given, rows, weights, dtype, training)
        of_second = {"x": hidden, "kernel": kernels[1]}
        y = layer.contract("y", of_second, second.quantizers, out_dtype=dtype)[0]
        arrays = {"rows": y, "places": rows["places"]}
        if second.bias is not None:
            arrays |= {"bias": second.bias} | _taken(rows, "row_groups", "row_weights")
        else:
            del rows["row_groups"]
        out = dispatch.apply(Combine(as_dtype(self.out_dtype, "out_dtype")), arrays)["out"]
        out = out.reshape(*tokens.x.shape[:-1], out.shape[-1])
        if not training:
            return out, None
        layers = (
            layer.saved(first, kernels[0], None, seen_by(first.quantizers.x, given["x"])),
            layer.saved(second, kernels[1], None, seen_by(second.quantizers.x, hidden)),
        )
        weights_type = fw.type_of(tokens.weights)
        return out, Saved(tokens.x, pre_activation, rows, layers, second.bias, weights_type)

    def backward(
        self, fw: Framework, saved: Saved, dy: Array
    ) -> tuple[Tokens, tuple[Weights, ...]]:
        """`dy` is rounded to x's dtype."""
        rows, first, dtype = saved.rows, saved.layers[0], saved.x.dtype
        layer, leading = self._layer(fw, rows), saved.x.shape[:-1]
        dz, dweights, dbias, of_second = _through_second(
            layer, self.activation, saved, _matrix(fw.cast(dy, dtype))
        )
        dz = layer.operand("y", {"x": dz}, first.quantizers.dgrad, first.grad_usage)[0]
        given = {"y": dz, "kernel": first.kernel}
        by_row = layer.contract("x", given, first.quantizers, out_dtype=dtype)[0]
        arrays = {"rows": by_row, "places": rows["places"]}
        dx = dispatch.apply(Combine(as_dtype(dtype, "x's dtype")), arrays)["out"]
        if first.kernel_type:
            given |= _by_row(layer, "x", _matrix(saved.x), first.quantizers.x, rows, _LHS_TRANS)
        of_first = layer.weight_gradients(first, given, dbias, seen_by(first.quantizers.dgrad, dz))
        dx = fw.type_of(saved.x).cotangent(dx.reshape(saved.x.shape))
        dweights = saved.weights_type.cotangent(dweights.reshape(*leading, dweights.shape[-1]))
        return Tokens(dx, None, dweights), (of_first, of_second)

    def _sorted(self, tokens: Tokens) -> Tensors:
        arrays = {"experts": _matrix(tokens.experts), "weights": _matrix(tokens.weights)}
        if tokens.group_offset is not None:
            arrays["group_offset"] = tokens.group_offset
        return dict(dispatch.apply(Sort(self.product.groups, self.group_offset), arrays))

    def _layer(self, fw: Framework, rows: Tensors) -> Linear:
        return Linear(fw, self.product, _taken(rows, "group_sizes"))

    def _activated(
        self,
        layer: Linear,
        given: Tensors,
        rows: Tensors,
        weights: tuple[Weights, ...],
        dtype: DTypeLike,
        training: bool,
    ) -> tuple[Any, Array]:
        """The second product's operand and, for training, the pre-activation.

        Nothing hides a promoted product's epilogue, so its activation costs less in the cast.
        """
        first, quantizer = weights[0], weights[1].quantizers.x
        options = {"fast_accum": first.quantizers.fast_accum, "out_dtype": dtype}
        is_quantized = all(isinstance(given[role], ScaledTensor) for role in ("x", "kernel"))
        given = given | {"bias": first.bias}
        if quantizer and is_quantized and _is_promoted(given["x"], first.quantizers.fast_accum):
            z = layer.contract("y", given, first.quantizers, out_dtype=dtype)[0]
            arrays = {"x": z, "row_factors": rows["row_weights"]}
            return layer.operand("x", arrays, quantizer, [_LHS], self.activation)[0], z
        if quantizer and is_delayed(quantizer) and is_quantized:  # a block cast is faster apart
            options, quantizer = options | casting(quantizer, ["rowwise"]), None
        given |= _taken(rows, "group_sizes", "row_weights")
        function = weighted_epilogue(self.activation, dtype, training)
        results = self.product.followed_by("y", given, function, **options)
        hidden, pre_activation = results if training else (results, None)
        return layer.operand("x", {"x": hidden}, quantizer, [_LHS])[0], pre_activation


def _is_promoted(x: ScaledTensor, fast_accum: bool | None) -> bool:
    """Whether Hopper's kernel adds x's product up outside the tensor cores. No plan can be asked,
    since sizes may be symbolic."""
    recipe = x.scaling_mode.recipe
    return recipe.scale_dtype is DType.F32 and (bool(recipe.block[1]) or not fast_accum)


def _through_second(
    layer: Linear, activation: Expression, saved: Saved, dy: Array
) -> tuple[Array, Array, Array, Weights]:
    """The gradients of the pre-activation, the router's weights, the first bias, and the second
    layer's weights."""
    rows, (first, second) = saved.rows, saved.layers
    quantizers, is_trained = second.quantizers, bool(second.kernel_type)
    grad = _by_token(layer, "y", dy, quantizers.dgrad, rows)
    if is_trained and not quantizers.dgrad and _hidden_width(layer, second) > MOST_GATHERED_WIDTH:
        arrays = {"x": dy, "x_rows": rows["tokens"]} | layer.routing  # one copy for both products
        grad = {"y": quantize_values(layer.product.cast_op("y"), arrays, None, None)[0]}
    amax = seen_by(quantizers.dgrad, grad["y"])
    given = grad | {"kernel": second.kernel}
    dz, by_row, *others = layer.product.followed_by(
        "x",
        given | _taken(rows, "group_sizes", "row_weights"),
        weighted_gradient_epilogue(activation, is_trained, bool(first.bias_type)),
        aux=saved.pre_activation,
        out_dtype=dy.dtype,
        fast_accum=quantizers.fast_accum,
    )
    arrays, sums = {"values": by_row, "places": rows["places"]}, None
    if second.bias_type:
        arrays |= {"bias": saved.bias_2, "grad": dy} | _taken(rows, "row_groups")
        op = replace(layer.product.cast_op("y"), rowwise=False, column_sums=True)
        weighted = {"x": dy, "x_rows": rows["tokens"], "row_factors": rows["row_weights"]}
        sums = quantize_values(op, weighted | layer.routing, None, None)[1]
    if is_trained:
        grad = _by_row(layer, "y", dy, quantizers.dgrad, rows, _RHS) if quantizers.dgrad else grad
        hidden = layer.operand("x", {"x": others[0]}, quantizers.x, [_LHS_TRANS])[0]
        given = grad | {"x": hidden}
    dweights = dispatch.apply(Unsort(), arrays)["out"]
    dbias = others[-1] if first.bias_type else None
    return dz, dweights, dbias, layer.weight_gradients(second, given, sums, amax)


def _hidden_width(layer: Linear, second: linear.Saved) -> int:
    return int(second.kernel.shape[1 + layer.product.kernel_k_last])


def _by_token(
    layer: Linear, role: Role, x: Array, quantizer: Quantizer | None, rows: Tensors
) -> Tensors:
    """An operand whose rows are gathered. A token is quantized once, for all its experts, unless
    its scales are shared with its neighbours in each group."""
    if quantizer is None or quantizer.scaling_mode.recipe.block[0] > 1:
        return _by_row(layer, role, x, quantizer, rows, _LHS)
    op = Quantize(with_amax=is_delayed(quantizer))
    codes = quantize_values(op, {"x": x}, quantizer._for_all_groups, _LHS)[0]
    return {role: codes, f"{role}_rows": rows["tokens"]}


def _by_row(
    layer: Linear,
    role: Role,
    x: Array,
    quantizer: Quantizer | None,
    rows: Tensors,
    usage: TensorUsage,
) -> Tensors:
    """An operand that is gathered by its cast, each group on its own, or else by the product."""
    if quantizer is None:
        return {role: x, f"{role}_rows": rows["tokens"]}
    return {role: layer.operand(role, {"x": x, "x_rows": rows["tokens"]}, quantizer, [usage])[0]}


def _taken(tensors: Tensors, *names: str) -> Tensors:
    return {name: tensors[name] for name in names}


def _matrix(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _check_tokens(tokens: Tokens) -> None:
    x, experts, weights = (tuple(array.shape) for array in tokens[:3])
    if not (x and experts) or experts[:-1] != x[:-1] or weights != experts:
        raise ValueError(
            f"x has shape {x}, experts {experts} and weights {weights}; for an x of [..., H], "
            "both must be [..., top_k], as route gives them"
        )
    if find_dtype(tokens.experts.dtype) in WIDE:
        raise TypeError(
            f"experts has dtype {tokens.experts.dtype}; route's ids come before its weights"
        )


def _check_weights(
    weights: tuple[Weights, ...], activation: Expression, features: int, transposed: bool
) -> None:
    def stack(rows: int, columns: int) -> tuple[int, ...]:
        return (experts, columns, rows) if transposed else (experts, rows, columns)

    experts, pairing = weights[0].kernel.shape[0], activation.pairing("acc")
    columns, out = (each.kernel.shape[2 - transposed] for each in weights)
    if pairing and columns % 2:
        raise ValueError(f"the activation pairs kernel_1's columns, but there are {columns}")
    (hidden,) = whole_shape(lane_shape((columns,), pairing), activation.results[0].pairing)
    expected = {
        "kernel_1": (weights[0].kernel, stack(features, columns)),
        "kernel_2": (weights[1].kernel, stack(hidden, out)),
        "bias_1": (weights[0].bias, (experts, columns)),
        "bias_2": (weights[1].bias, (experts, out)),
    }
    for name, (array, shape) in expected.items():
        if array is not None and tuple(array.shape) != shape:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but must have {shape}: x has {features} "
                f"features, the activation makes {hidden} columns of kernel_1's {columns}, and "
                f"transpose_kernels is {transposed}"
            )
