"""The NNX modules over `dense`, `layernorm_dense` and `layernorm_mlp`."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from te_runtime.api.quantize import norm_op
from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.jax.fused import layernorm_dense, layernorm_mlp
from te_runtime.jax.nnx.state import MATRIX, KernelAxes, Quantized, loaded, stored
from te_runtime.jax.prequantized import wide_arrays
from te_runtime.jax.products import dense
from te_runtime.layers.activation import first_columns, kept
from te_runtime.layers.prequantized import Prequantized

_LECUN_NORMAL = nnx.initializers.lecun_normal()
_PROMOTE_DTYPE = inspect.signature(nnx.Linear.__init__).parameters["promote_dtype"].default


def value_of(variable: Any) -> Any:
    return None if variable is None else variable[...]


def kernel_of(variable: Any) -> Any:
    value = variable.get_value()
    return value if isinstance(value, ScaledTensor | Prequantized) else variable[...]


def _is_sharding(name: str) -> bool:
    return name.endswith("_axes") or name.startswith(("collective_op_set", "transpose_batch"))


def sharding_options(function: Callable[..., Array], given: dict[str, Any]) -> tuple[Any, ...]:
    """Those of the function's arguments that place it on a mesh, as a static attribute."""
    known = list(filter(_is_sharding, inspect.signature(function).parameters))
    if unknown := given.keys() - known:
        raise TypeError(
            f"{min(unknown)} is no argument of this layer, nor one of {', '.join(known)}"
        )
    return tuple((name, tuple(x) if isinstance(x, list) else x) for name, x in given.items())


def promoted(layer: Any, inputs: Array) -> tuple[Array, Any, Array]:
    """The input, the kernel and the bias of a layer that has Flax's `promote_dtype`."""
    kernel, bias = kernel_of(layer.kernel), value_of(layer.bias)
    frozen, plain = isinstance(kernel, ScaledTensor), wide_arrays(kernel)
    if frozen:  # it takes part in choosing the dtype if it did before `freeze`
        plain = jnp.zeros((), layer.frozen_dtype) if hasattr(layer, "frozen_dtype") else None
    x, *cast = layer.promote_dtype((inputs, plain, bias), dtype=layer.dtype)
    if layer.promote_dtype is _PROMOTE_DTYPE:  # the product casts, and gradients are not rounded
        return x, kernel, bias
    return x, kernel if frozen else cast[0], cast[1]


class Linear(Quantized, nnx.Linear):
    """`nnx.Linear`, with its arguments and parameters, quantized by `quantizer_set`.

    It also takes `terj.dense`'s `*_axes`, `collective_op_set` and `transpose_batch_sequence`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        quantizer_set: QuantizerSet | None = None,
        **options: Any,
    ) -> None:
        if "dot_general" in options:
            raise TypeError("this layer has its own dot_general; for another, use nnx.Linear")
        sharding = {name: options.pop(name) for name in [*filter(_is_sharding, options)]}
        super().__init__(in_features, out_features, **options)
        self.sharding = sharding_options(dense, sharding)
        self.quantizers = stored(quantizer_set, options["rngs"])

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        y = dense(
            *promoted(self, inputs),
            quantizer_set=loaded(self.quantizers),
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
            **dict(self.sharding),
        )
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class _Normed(Quantized):
    """A norm's parameters. As in Flax, they take part in choosing the dtype."""

    def __init__(
        self,
        features: int,
        norm_type: str,
        zero_centered_gamma: bool,
        epsilon: float,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
    ) -> None:
        centred = norm_op(norm_type, zero_centered_gamma, epsilon, None).centred
        self.gamma = nnx.Param(jnp.full(features, 0 if zero_centered_gamma else 1, param_dtype))
        self.beta = nnx.Param(jnp.zeros(features, param_dtype)) if centred else nnx.data(None)
        self.norm = norm_type, zero_centered_gamma, epsilon
        self.dtype = dtype

    def _cast(self, x: Array) -> Any:
        return jnp.asarray(x, self.dtype or jnp.result_type(x, self.gamma[...]))


class LayerNormLinear(_Normed):
    """A norm and a linear layer, where the norm's kernel writes the quantized input.

    The arguments are those of `terj.layernorm_dense` and `nnx.Linear`. To shard a parameter, wrap
    its initializer in `nnx.with_partitioning`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        norm_type: str = "layernorm",
        zero_centered_gamma: bool = False,
        epsilon: float = 1e-6,
        use_bias: bool = True,
        dtype: DTypeLike = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Any = _LECUN_NORMAL,
        bias_init: Any = nnx.initializers.zeros,
        quantizer_set: QuantizerSet | None = None,
        rngs: Any,
        **sharding: Any,
    ) -> None:
        super().__init__(in_features, norm_type, zero_centered_gamma, epsilon, dtype, param_dtype)
        self.sharding = sharding_options(layernorm_dense, sharding)
        self.kernel = parameter(kernel_init, rngs, (in_features, out_features), param_dtype)
        self.bias = parameter(use_bias and bias_init, rngs, (out_features,), param_dtype)
        self.quantizers = stored(quantizer_set, rngs)

    def __call__(self, inputs: Array) -> Array:
        return layernorm_dense(
            self._cast(inputs),
            kernel_of(self.kernel),
            self.gamma[...],
            value_of(self.beta),
            value_of(self.bias),
            *self.norm,
            quantizer_set=loaded(self.quantizers),
            **dict(self.sharding),
        )


class LayerNormMLP(_Normed):
    """A norm, a linear layer to `hidden_features`, an activation, and a linear layer back.

    The arguments are those of `terj.layernorm_mlp` and `LayerNormLinear`. Each linear layer gets
    its own copy of `quantizer_set`. `kernel_1` is [features, len(activation_type),
    hidden_features], and its initializer is called with the last two axes merged. They stay
    merged for a function, unless it is gated by halves.
    `kernel_1_metadata` and `kernel_2_metadata` go to `nnx.Param`, to shard the kernels.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation_type: str | Sequence[str] | Callable[[Any], Any] = ("gelu",),
        norm_type: str = "layernorm",
        zero_centered_gamma: bool = False,
        epsilon: float = 1e-6,
        use_bias: bool = True,
        dtype: DTypeLike = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Any = _LECUN_NORMAL,
        bias_init: Any = nnx.initializers.zeros,
        kernel_1_metadata: dict[str, Any] | None = None,
        kernel_2_metadata: dict[str, Any] | None = None,
        quantizer_set: QuantizerSet | None = None,
        rngs: Any,
        **sharding: Any,
    ) -> None:
        super().__init__(features, norm_type, zero_centered_gamma, epsilon, dtype, param_dtype)
        hidden = first_columns(activation_type, hidden_features, on_axis=True)
        self.activation_type = kept(activation_type)
        self.sharding = sharding_options(layernorm_mlp, sharding)
        up = kernel_init(rngs.params(), (features, math.prod(hidden)), param_dtype)
        down = kernel_init(rngs.params(), (hidden_features, features), param_dtype)
        self.kernel_1 = nnx.Param(up.reshape(features, *hidden), **kernel_1_metadata or {})
        self.kernel_2 = nnx.Param(down, **kernel_2_metadata or {})
        self.bias_1 = parameter(use_bias and bias_init, rngs, hidden, param_dtype)
        self.bias_2 = parameter(use_bias and bias_init, rngs, (features,), param_dtype)
        self.quantizers_1, self.quantizers_2 = (stored(quantizer_set, rngs, n) for n in (0, 1))

    def _kernel_axes(self) -> dict[str, KernelAxes]:
        extra = self.kernel_1.get_value().ndim - self.kernel_2.get_value().ndim
        return {"_1": KernelAxes((0,), tuple(range(1, 2 + extra))), "_2": MATRIX}

    def __call__(self, inputs: Array) -> Array:
        return layernorm_mlp(
            self._cast(inputs),
            self.gamma[...],
            value_of(self.beta),
            (kernel_of(self.kernel_1), kernel_of(self.kernel_2)),
            (value_of(self.bias_1), value_of(self.bias_2)),
            *self.norm,
            activation_type=self.activation_type,
            quantizer_sets=(loaded(self.quantizers_1), loaded(self.quantizers_2)),
            **dict(self.sharding),
        )


def parameter(initializer: Any, rngs: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return nnx.Param(initializer(rngs.params(), shape, dtype)) if initializer else nnx.data(None)
