"""The differentiable functions. torch.compile traces them, down to their operators."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_runtime.core.encoding import encode
from te_runtime.layers.activation import activation_for
from te_runtime.layers.linear import require_pairs
from te_runtime.torch import operators
from te_runtime.torch.arguments import Quantizers, Weight, flattened, require_tensor
from te_runtime.torch.operators import options_text


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, *, quantizer_set: Quantizers = None
) -> Tensor:
    """`torch.nn.functional.linear`, in x's dtype or that of autocast.

    Args:
        x: [..., in], in bf16, f16 or f32.
        weight: [out, in]. A tensor is cast to the result's dtype or quantized, and gets a gradient
            in its own dtype. A ScaledTensor is used as it is, and gets none.
        bias: [out].
        quantizer_set: how to quantize x, the weight and the output's gradient; by default not.
            Delayed state advances only if this is a `QuantizerState`.
    """
    dtype, layer = _dtype_of(x), flattened(x, weight, bias, quantizer_set)
    if x.ndim == 0:
        raise ValueError("x has no axes; it must be [..., in]")
    y = operators.linear(x if x.ndim > 1 else x[None], *layer, dtype, options_text())
    return y if x.ndim > 1 else y[0]


def grouped_linear(
    x: Tensor,
    weight: Weight,
    group_sizes: Tensor | Sequence[int],
    bias: Tensor | None = None,
    *,
    group_offset: int | Tensor | None = None,
    quantizer_set: Quantizers = None,
) -> Tensor:
    """`linear` for each group of x's rows, with its own weight, bias and scales.

    Rows beyond the groups are zero, take no part in any gradient, and may hold anything.

    Args:
        x: [M, in].
        weight: [G, out, in].
        group_sizes: integers, one for each expert. On a GPU the host never reads them.
        bias: [G, out].
        group_offset: the index of the weight's first expert within group_sizes.
        quantizer_set: a delayed one needs `n_groups=G`.
    """
    dtype, layer = _dtype_of(x), flattened(x, weight, bias, quantizer_set)
    sizes, offset = torch.as_tensor(group_sizes), _split(group_offset, x)
    return operators.grouped_linear(x, *layer, sizes, *offset, dtype, options_text())


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    selection_bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`ter.route`, whose weights are differentiable in `logits`.

    The choice itself has no derivative, so `selection_bias` gets no gradient.
    """
    bias = None if selection_bias is None else selection_bias.detach()
    settings = top_k, score, normalize, groups, top_groups, scale
    weights, experts = operators.route(logits, bias, *settings, options_text())
    return experts, weights


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    kernel_1: Weight,
    kernel_2: Weight,
    bias_1: Tensor | None = None,
    bias_2: Tensor | None = None,
    *,
    activation: str | Sequence[str] | Callable[[Any], Any] = "swiglu",
    transpose_kernels: bool = False,
    group_offset: int | Tensor | None = None,
    quantizer_sets: Sequence[Quantizers] = (None, None),
) -> Tensor:
    """`ter.moe`, differentiable in x, weights, kernels and biases, in x's dtype or autocast's.

    Kernels in PyTorch's order, `[E, out, in]`, need `transpose_kernels=True`. `quantizer_sets` are
    as in `grouped_linear`.
    """
    require_pairs(quantizer_sets=quantizer_sets)
    dtype = _dtype_of(x)
    first = flattened(x, kernel_1, bias_1, quantizer_sets[0])
    second = flattened(x, kernel_2, bias_2, quantizer_sets[1])
    if callable(activation):
        columns = operator.index(kernel_1.shape[-2 if transpose_kernels else -1])
        text = expression_text(activation, columns, *_captured(activation))
    else:
        text = activation if isinstance(activation, str) else ",".join(activation)
    return operators.moe(
        x.to(dtype),
        torch.as_tensor(experts, device=x.device),
        torch.as_tensor(weights, device=x.device),
        *first,
        *second,
        text,
        transpose_kernels,
        *_split(group_offset, x),
        options_text(),
    )


@torch.compiler.assume_constant_result
def expression_text(activation: Callable[[Any], Any], columns: int, *_: Any) -> str:
    return json.dumps(encode(activation_for(activation, (2,), (columns,))))


def _captured(function: Any) -> list[Any]:
    """torch.compile guards only a function's code. Reading these tells its instances apart."""
    cells = getattr(function, "__closure__", None) or ()
    return [*[id(cell) for cell in cells], f"{getattr(function, '__defaults__', None)}"]


def _dtype_of(x: Tensor) -> torch.dtype:
    """Of the operands and the result."""
    require_tensor(x, "x")
    kind = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(kind) and x.is_floating_point()
    return torch.get_autocast_dtype(kind) if is_cast and x.dtype != torch.float64 else x.dtype


def _split(offset: int | Tensor | None, x: Tensor) -> tuple[int | None, Tensor | None]:
    return (None, offset.to(x.device)) if isinstance(offset, Tensor) else (offset, None)
