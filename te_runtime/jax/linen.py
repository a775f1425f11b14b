"""The hook that gives Flax Linen's own layers a quantized product."""

from functools import partial
from typing import Any

import jax
from flax import linen

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.core.aliases import Array
from te_runtime.jax.context import has_state
from te_runtime.jax.dot_general import dot_general
from te_runtime.jax.serialization import own_copy, with_state

__all__ = ["COLLECTION", "DotGeneral", "dot_general_cls"]

COLLECTION = "quantizers"
_LAYERS = (linen.Dense, linen.DenseGeneral)


class DotGeneral(linen.Module):
    """`terj.dot_general`, with any state of `quantizer_set` in the collection "quantizers"."""

    quantizer_set: QuantizerSet | None = None

    @linen.compact
    def __call__(self, lhs: Array, rhs: Array, *args: Any, **kwargs: Any) -> Array:
        quantizers = self.quantizer_set
        if quantizers and has_state(quantizers):
            draw_key = partial(self.make_rng, "params")
            variable = self.variable(COLLECTION, "quantizer_set", own_copy, quantizers, draw_key)
            quantizers = with_state(quantizers, variable.value, "/".join(self.path))
        layer = self.parent
        if type(layer) in _LAYERS and layer.promote_dtype is linen.Dense.promote_dtype:
            kernel = linen.unbox(layer.get_variable("params", "kernel"))
            if kernel.dtype == "float32" != rhs.dtype:
                # The values of Flax's cast, but in float32, so that the gradient is not rounded.
                rhs = kernel + jax.lax.stop_gradient(rhs - kernel)
                quantizers = quantizers or QuantizerSet()  # None would widen lhs too
        return dot_general(lhs, rhs, *args, **kwargs, quantizer_set=quantizers)


def dot_general_cls(quantizer_set: QuantizerSet | None = None) -> partial[DotGeneral]:
    """The `dot_general_cls` for `nn.Dense` and `nn.DenseGeneral`. Each layer gets its own state."""
    return partial(DotGeneral, quantizer_set)
