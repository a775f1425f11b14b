"""`convert`: a model's own layers, on te_runtime."""

import sys
import warnings
from collections.abc import Callable

import torch

from te_runtime.api.quantizer import QuantizerSet, require_set
from te_runtime.arrays.pytorch import is_wrapper
from te_runtime.core.dtypes import WIDE, find_dtype
from te_runtime.torch import experts, recipes
from te_runtime.torch.frozen import Frozen
from te_runtime.torch.modules import Linear
from te_runtime.torch.state import QuantizerState


def convert(
    model: torch.nn.Module,
    quantizer_set: QuantizerSet | None,
    *,
    filter: Callable[[str, torch.nn.Module], bool] | None = None,
) -> list[str]:
    """Run a model's `nn.Linear` layers, and the experts of a transformers model, in that recipe.

    The modules change in place, so parameters, tied weights, hooks, optimizers and `state_dict`
    keys stay as they are. A layer that cannot be converted keeps working, and a warning names it.
    Converting nothing is an error.

    Args:
        model: any module, which may be a layer itself.
        quantizer_set: each layer gets its own copy. Converting again replaces it, and None turns
            quantization off.
        filter: given a layer's name and the layer, whether to convert it. By default all are.

    Returns:
        The names of the converted layers.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    quantizers = require_set(quantizer_set)
    if any(q.n_groups for _, q in recipes.members_of(quantizers)):
        raise ValueError("quantizer_set has n_groups; leave it out, as each layer gets its own")
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) or experts.is_experts(module) or _is_conv1d(module)
        if filter is None or filter(name, module)
    }
    left = {
        name: reason for name, layer in layers.items() if (reason := _refusal(layer, quantizers))
    }
    report = "".join(f"\n  {name or 'the model'}: {reason}" for name, reason in left.items())
    changed = [name for name in layers if name not in left]
    if not changed:
        passing = " that passes the filter" if filter else ""
        raise ValueError(f"the model has no nn.Linear or experts{passing} to convert{report}")
    if left:
        warnings.warn(f"convert leaves {len(left)} layer(s) as they are:{report}", stacklevel=2)
    for layer in map(layers.get, changed):
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = type(layer) if isinstance(layer, Linear) else Linear
            layer.quantizers = QuantizerState(quantizer_set, device=layer.weight.device)
        else:
            experts.convert(layer, quantizer_set)
    return changed


def _is_conv1d(module: torch.nn.Module) -> bool:
    """The linear layer of GPT-2 and its relatives in transformers."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def _refusal(layer: torch.nn.Module, quantizers: QuantizerSet) -> str:
    if _is_conv1d(layer):
        return "it is transformers' Conv1D, whose weight is [in, out]"
    if isinstance(layer, Linear) and isinstance(layer.weight, Frozen):
        return layer.weight.misfit(quantizers)
    if isinstance(layer, torch.nn.Linear) and not isinstance(layer, Linear):
        if type(layer) is torch.nn.modules.linear.NonDynamicallyQuantizableLinear:
            return "nn.MultiheadAttention reads its weight and never calls it"
        if type(layer) is not torch.nn.Linear:
            return f"it is a {type(layer).__name__}, which may do more than nn.Linear"
        if "forward" in vars(layer):
            return "its forward method has been replaced"
    for name, parameter in layer.named_parameters(recurse=False):
        if is_wrapper(type(parameter)):
            return f"its {name} is a {type(parameter).__name__}"
        if find_dtype(parameter.dtype) not in WIDE:
            return f"its {name} has dtype {parameter.dtype}, not bf16, f16 or f32"
    return experts.refusal(layer) if experts.is_experts(layer) else ""
