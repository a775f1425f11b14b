"""Giving a model's layers a recipe, in place."""

import math
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from te_runtime.api.quantizer import Quantizer, QuantizerSet, require_set
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, find_dtype
from te_runtime.core.scaling import require_one_family
from te_runtime.jax.context import has_state
from te_runtime.jax.nnx.converted import KINDS, Converted, converted_class
from te_runtime.jax.nnx.moe import MoE
from te_runtime.jax.nnx.state import Path, Quantized, QuantizerState, dotted, loaded, over_stack
from te_runtime.jax.serialization import own_copy

# LoRALinear adds its adapter to what Linear's own call returns.
_KNOWN_CALLS = [kind.__call__ for kind in (*KINDS, nnx.LoRALinear)]
_HOOKS = {"dot_general": jax.lax.dot_general, "dot_general_cls": None, "einsum_op": jnp.einsum}


def convert(
    model: nnx.Module,
    quantizer_set: QuantizerSet | None,
    *,
    filter: Callable[[Path, nnx.Module], Any] | None = None,
) -> list[Path]:
    """Quantize a model's linear layers, in place, and return the paths of those that changed.

    It takes `nnx.Linear`, `nnx.LinearGeneral` and `nnx.Einsum`, and so attention's projections, and
    the layers of `terj.nnx`. Their parameters stay as they are. A layer that cannot be converted
    stays as it is, with a warning, and a conversion that matches no layer is an error.

    Args:
        quantizer_set: the recipe, which replaces any earlier one and its state. Each layer gets
            its own copy. None turns quantization off.
        filter: `filter(path, layer)` says whether to convert a layer. A path is a tuple of
            attribute names and indices, as in `nnx.iter_graph`.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, and no nnx.Module; for Linen or any other JAX "
            "function, use terj.quantized"
        )
    layers = _matching(model, quantizer_set, filter)
    if quantizer_set is None:
        layers = [(path, layer) for path, layer in layers if _is_quantized(layer)]
    # Whatever can fail comes before the first change.
    states = [_states(path, layer, quantizer_set) for path, layer in layers]
    for (_, layer), state in zip(layers, states, strict=True):
        _install(layer, state, off=quantizer_set is None)
    return [path for path, _ in layers]


def _matching(
    model: nnx.Module, quantizer_set: QuantizerSet | None, filter: Any
) -> list[tuple[Path, Any]]:
    of_input, nodes = require_set(quantizer_set).x, list(nnx.iter_graph(model))
    routers = {id(node.router) for _, node in nodes if isinstance(node, MoE)}
    layers = [
        it for it in nodes if isinstance(it[1], (Quantized, *KINDS)) and id(it[1]) not in routers
    ]
    chosen = [(path, layer) for path, layer in layers if filter is None or filter(path, layer)]
    left = {path: reason for path, layer in chosen if (reason := _refusal(layer, of_input))}
    report = "".join(f"\n  {dotted(path)}: {reason}" for path, reason in left.items())
    if len(left) == len(chosen):
        raise ValueError(
            f"terj.nnx.convert matched no layer: the model has {len(layers)} linear layers, of "
            f"which {len(layers) - len(chosen)} were filtered out and {len(left)} cannot be "
            f"converted. For products in other modules, use terj.quantized.{report}"
        )
    if left and quantizer_set is not None:
        warnings.warn(f"terj.nnx.convert left these layers as they are:{report}", stacklevel=3)
    return [(path, layer) for path, layer in chosen if path not in left]


def _refusal(layer: Any, of_input: Quantizer | None) -> str | None:
    if isinstance(layer, Quantized):
        return _misfit(layer, of_input) if of_input else None
    if type(layer).__call__ not in _KNOWN_CALLS:
        return f"{type(layer).__name__} has its own __call__"
    for name, default in _HOOKS.items():
        if getattr(layer, name, None) not in (None, default):
            return f"it has its own {name}"
    if taken := [name for name in ("quantizers", "sharding", "original") if hasattr(layer, name)]:
        return f"it already has an attribute {taken[0]!r}"
    if not isinstance(layer.kernel, nnx.Variable):
        return "its kernel is no nnx.Variable"
    kernel = layer.kernel.get_value()
    dtypes = layer.dtype, layer.preferred_element_type
    for dtype in dtypes if isinstance(kernel, ScaledTensor) else (kernel.dtype, *dtypes):
        if dtype is not None and find_dtype(jnp.dtype(dtype)) not in WIDE:
            return f"it uses {jnp.dtype(dtype)}, and only bf16, f16 and f32 can be quantized"
    return None


def _misfit(layer: Quantized, of_input: Quantizer) -> str | None:
    for suffix in layer._kernel_axes():
        kernel = getattr(layer, f"kernel{suffix}").get_value()
        if not isinstance(kernel, ScaledTensor):
            continue
        mode = kernel.scaling_mode.value
        try:
            require_one_family(of_input.scaling_mode.value, mode)
        except ValueError:
            return f"its frozen {mode} kernel does not go with the recipe's {of_input}"
    return None


def _is_quantized(layer: Any) -> bool:
    if isinstance(layer, Converted) or not isinstance(layer, Quantized):
        return isinstance(layer, Converted)
    return any(loaded(getattr(layer, f"quantizers{suffix}")) for suffix in layer._kernel_axes())


def _states(path: Path, layer: Any, quantizer_set: QuantizerSet | None) -> dict[str, Any]:
    """The layer's new attributes. Stochastic rounding's seeds follow from its path."""
    if not isinstance(layer, Quantized):
        layer = nnx.clone(layer, variables=False)
        _become(layer, converted_class(layer.__class__))
    quantizers, stack = layer._fitted(quantizer_set), layer._stack()
    names = [f"quantizers{suffix}" for suffix in layer._kernel_axes()]
    if not has_state(quantizers):
        return dict.fromkeys(names, nnx.static(jax.tree.structure(quantizers)))

    def copy(key: Array) -> Any:
        return own_copy(quantizers, lambda: key)

    def state(name: str) -> Any:
        key = jax.random.key(zlib.crc32(dotted((*path, name)).encode()))
        keys = jax.random.split(key, math.prod(stack)).reshape(stack)
        return nnx.data(QuantizerState(over_stack(copy, len(stack))(keys)))

    return {name: state(name) for name in names}


def _install(layer: Any, attributes: dict[str, Any], *, off: bool) -> None:
    """A layer with a frozen kernel cannot go back to Flax's class, which takes only arrays."""
    if (
        off
        and isinstance(layer, Converted)
        and not isinstance(layer.kernel.get_value(), ScaledTensor)
    ):
        del layer.quantizers
        _become(layer, layer.original)
        return
    if not isinstance(layer, Quantized):
        _become(layer, converted_class(layer.__class__))
    for name, value in attributes.items():
        if hasattr(layer, name):
            delattr(layer, name)
        setattr(layer, name, value)


def _become(layer: Any, cls: type) -> None:
    """Flax's own `__setattr__` would record the class as one more attribute."""
    object.__setattr__(layer, "__class__", cls)
