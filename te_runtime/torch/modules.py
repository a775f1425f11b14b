"""`Linear`."""

from typing import Any, Self

import torch

from te_runtime.api.quantize import quantize
from te_runtime.api.quantizer import Quantizer, QuantizerSet, require_quantizer
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.torch import recipes
from te_runtime.torch.frozen import Frozen
from te_runtime.torch.functional import linear
from te_runtime.torch.state import QuantizerState


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `linear`, with the same parameters and `state_dict`.

    Args:
        quantizer_set: how to quantize. The layer keeps its own `QuantizerState` as `quantizers`.
    """

    weight: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        quantizer_set: QuantizerSet | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.quantizers = QuantizerState(quantizer_set, device=self.weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "quantizer_set":
            raise AttributeError("to change the recipe, call tert.convert(layer, quantizer_set)")
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, quantizer_set=self.quantizers)

    def freeze(self, weight: Quantizer | ScaledTensor) -> Self:
        """Replace the weight by a narrow one, which gets no gradient and is held in buffers.

        Args:
            weight: a quantizer for the layer's own weight, or an [out, in] ScaledTensor of any
                library, such as `ter.load_checkpoint` gives.
        """
        if not isinstance(weight, ScaledTensor):
            quantizer = require_quantizer(weight, "weight")
            if isinstance(self.weight, Frozen):
                raise ValueError("this layer is frozen, so it has no wide weight to quantize")
            weight = quantize(self.weight.detach(), quantizer, usage="rhs_trans")
        if weight.shape != tuple(self.weight.shape):
            raise ValueError(
                f"the weight has shape {weight.shape}; this layer's is {tuple(self.weight.shape)}"
            )
        frozen = Frozen(weight, None if self.weight.device.type == "meta" else self.weight.device)
        if reason := frozen.misfit(recipes.parsed(self.quantizers.recipe)):
            raise ValueError(
                f"this layer cannot be frozen so: {reason}; to keep its input wide, first call "
                "tert.convert(layer, None)"
            )
        del self.weight
        self.weight = frozen
        return self
