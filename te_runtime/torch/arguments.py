"""A layer's weight, bias and quantizers as an operator takes them: a list of tensors, and a text
that says what they are."""

from functools import lru_cache
from typing import Any, TypeAlias

import torch

from te_runtime.api.quantizer import QuantizerSet, require_set
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.layers.linear import Weights
from te_runtime.torch import frozen, recipes
from te_runtime.torch.frozen import Frozen
from te_runtime.torch.state import QuantizerState
from te_runtime.torch.tensors import as_bits, from_bits
from te_runtime.torch.tracing import Traced

Weight: TypeAlias = torch.Tensor | ScaledTensor
Quantizers: TypeAlias = QuantizerSet | QuantizerState | None
Trained: TypeAlias = tuple[bool, bool]  # whether the weight needs a gradient, and the bias


def require_tensor(value: Any, name: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")


def flattened(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, quantizers: Quantizers
) -> tuple[list[torch.Tensor], str]:
    """torch.compile traces this."""
    if isinstance(weight, Frozen):
        form, tensors = weight.form, weight.tensors()
    elif isinstance(weight, ScaledTensor):
        form, tensors = frozen.taken_apart(weight)
    else:
        require_tensor(weight, "the weight")
        if not weight.is_floating_point():
            raise TypeError(
                f"the weight has dtype {weight.dtype}; wrap quantized data and its scales in "
                "ter.ScaledTensor"
            )
        form, tensors = "", {"weight": weight}
    if bias is not None:
        require_tensor(bias, "the bias")
        tensors["bias"] = bias
    if isinstance(quantizers, QuantizerState):
        recipe = quantizers.recipe
        tensors.update(quantizers.tensors())
    else:
        recipe = _NO_RECIPE if quantizers is None else recipes.text_of(require_set(quantizers))
    tensors.update(recipes.drawn_seeds(recipe, x))
    names = " ".join([f"{name}:{tensor.dtype}" for name, tensor in tensors.items()])
    arrays = [it if name in ("weight", "bias") else as_bits(it) for name, it in tensors.items()]
    return arrays, f"{names}|{form}|{recipe}"


_NO_RECIPE = recipes.text_of(QuantizerSet())
_STATE = [f"{member}_{it}" for member in recipes.MEMBERS for it in ("scale", "amax_history")]


@lru_cache(maxsize=256)
def _parsed(text: str) -> tuple[dict[str, torch.dtype], list[str], str, str]:
    """The tensors' dtypes, the names of those that are state, the form and the recipe."""
    names, form, recipe = text.split("|")
    pairs = (it.split(":torch.") for it in names.split())
    dtypes = {name: getattr(torch, dtype) for name, dtype in pairs}
    return dtypes, [name for name in _STATE if name in dtypes], form, recipe


class Layer:
    """What `flattened` gave, inside the operator."""

    def __init__(self, tensors: list[torch.Tensor], text: str) -> None:
        self.tensors, self.text = tensors, text
        self._dtypes, state, self._form, self.recipe = _parsed(text)
        self._tensors = named = dict(zip(self._dtypes, tensors, strict=True))
        self.weight, self.bias = named.get("weight"), named.get("bias")
        self.state = {name: named[name] for name in state} if state else {}

    @property
    def trained(self) -> Trained:
        weight, bias = self.weight, self.bias
        return weight is not None and weight.requires_grad, bias is not None and bias.requires_grad

    def require_state_beside(self, x: torch.Tensor) -> None:
        if self.state and (device := next(iter(self.state.values())).device) != x.device:
            raise ValueError(
                f"x is on {x.device}, but the layer's delayed state is on {device}; move its "
                "QuantizerState with .to(), or convert the model after loading its weights"
            )

    def weights(self, is_traced: bool) -> Weights:
        wrap: Any = Traced.of_weight if is_traced else from_bits
        arrays = {name: wrap(it, self._dtypes[name]) for name, it in self._tensors.items()}
        quantizers = recipes.parsed(self.recipe)
        if is_traced or self.state or "seeds" in arrays:  # a trace's uploads must not be kept
            members = {}
            for name, q in recipes.members_of(quantizers):
                state = recipes.state_of(name, q, self._tensors)
                members[name] = q._replace(**{k: wrap(it, it.dtype) for k, it in state.items()})
            quantizers = quantizers._replace(**members)
        kernel = frozen.put_together(self._form, arrays) if self._form else arrays["weight"]
        return Weights(kernel, arrays.get("bias"), quantizers)
