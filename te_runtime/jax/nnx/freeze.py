"""Quantizing a model's kernels once, for inference."""

import warnings
from functools import partial
from typing import Any

import jax
from flax import nnx

from te_runtime.api.quantize import quantize
from te_runtime.api.quantizer import Quantizer
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array
from te_runtime.jax.nnx.layers import kernel_of
from te_runtime.jax.nnx.state import Frozen, KernelAxes, Path, Quantized, dotted, loaded, over_stack
from te_runtime.jax.prequantized import wide_arrays


def freeze(model: nnx.Module) -> list[Path]:
    """Replace each quantized layer's kernels by `Frozen` ones, in place, and return their paths.

    The layers give the same results as before, from their own delayed scales if they have any.
    The wide kernels are dropped. A model with no quantizer for any kernel is an error.
    """
    layers = [(path, it) for path, it in nnx.iter_graph(model) if isinstance(it, Quantized)]
    kernels = [
        (path, layer, suffix, axes, quantizers.kernel)
        for path, layer in layers
        for suffix, axes in layer._kernel_axes().items()
        if (quantizers := loaded(getattr(layer, f"quantizers{suffix}"))) and quantizers.kernel
    ]
    if not kernels:
        raise ValueError(
            "this model has no quantizer for its kernels; give its layers a quantizer_set, or "
            "call terj.nnx.convert first"
        )
    changed = []
    for path, layer, suffix, axes, quantizer in kernels:
        kernel = wide_arrays(kernel_of(getattr(layer, f"kernel{suffix}")))
        if isinstance(kernel, ScaledTensor):
            continue
        if not axes.has_matrices:
            message = f"{dotted(path)} is not frozen, because its kernel is used as no matrix"
            warnings.warn(message, stacklevel=2)
            continue
        function = over_stack(partial(_frozen, axes), kernel.ndim - axes.ndim)
        setattr(layer, f"kernel{suffix}", Frozen(function(kernel, quantizer)))
        if hasattr(layer, "promote_dtype"):
            layer.frozen_dtype = kernel.dtype
        changed.append(path)
    return [*dict.fromkeys(changed)]


def _frozen(axes: KernelAxes, kernel: Array, quantizer: Quantizer) -> Any:
    if axes.grouped:
        return quantize(kernel, quantizer, usage="rhs")
    usage = "rhs_trans" if axes.k_last else "rhs"
    one = partial(quantize, q=quantizer, usage=usage, flatten_axis=axes.flatten_axis)
    return over_stack(one, len(axes.batch))(jax.numpy.transpose(kernel, axes.order))
