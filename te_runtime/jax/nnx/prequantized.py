"""Prequantizing all the kernels of a model."""

from functools import partial
from typing import TypeVar

from flax import nnx

from te_runtime.jax import prequantized
from te_runtime.jax.nnx.layers import kernel_of
from te_runtime.jax.nnx.state import Quantized, loaded, over_stack

Model = TypeVar("Model", bound=nnx.Module)


def prequantize(model: Model) -> Model:
    """A model for one optimizer step, whose layers hold `terj.prequantize` of their kernels.

    It shares all other variables with `model`, which stays as it is.
    """
    model = nnx.clone(model, variables=False)
    for layer in [node for _, node in nnx.iter_graph(model) if isinstance(node, Quantized)]:
        depth = len(layer._stack())
        for suffix, axes in layer._kernel_axes().items():
            if axes.grouped:
                function = partial(prequantized.prequantize, stacked=True)
            elif axes.is_matrix:
                function = partial(prequantized.prequantize, flatten_axis=axes.flatten_axis)
            else:  # the layer moves its kernel's axes, and quantizes what results
                continue
            variable, state = (getattr(layer, name + suffix) for name in ("kernel", "quantizers"))
            kernel = over_stack(function, depth)(kernel_of(variable), loaded(state))
            setattr(layer, f"kernel{suffix}", variable.replace(kernel))
    return model
