"""The NNX modules for a mixture's experts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.core.aliases import Array, ArrayLike, DTypeLike
from te_runtime.jax.context import map_members
from te_runtime.jax.grouped import grouped_mlp
from te_runtime.jax.nnx.freeze import freeze
from te_runtime.jax.nnx.layers import kernel_of, parameter, sharding_options, value_of
from te_runtime.jax.nnx.state import KernelAxes, Quantized, loaded, stored
from te_runtime.layers.activation import first_columns, kept

LECUN_BY_EXPERT = nnx.initializers.lecun_normal(batch_axis=(0,))


class TwoKernels(Quantized):
    """The parameters of an MLP for each expert, or of one MLP if `experts` is None."""

    def __init__(
        self,
        experts: int | None,
        features: int,
        hidden_features: int,
        activation_type: Any,
        param_dtype: DTypeLike,
        kernel_init: Any,
        bias_init: Any,
        quantizer_set: QuantizerSet | None,
        rngs: Any,
    ) -> None:
        def drawn(initializer: Any, *shape: int) -> Any:
            shape = shape if experts is None else (experts, *shape)
            return parameter(initializer, rngs, shape, param_dtype)

        (up,) = first_columns(activation_type, hidden_features, on_axis=False)
        self.activation_type, self.param_dtype = kept(activation_type), param_dtype
        self.kernel_1 = drawn(kernel_init, features, up)
        self.kernel_2 = drawn(kernel_init, hidden_features, features)
        self.bias_1, self.bias_2 = drawn(bias_init, up), drawn(bias_init, features)
        quantizers = for_groups(quantizer_set, experts)
        self.quantizers_1, self.quantizers_2 = (stored(quantizers, rngs, n) for n in (0, 1))

    def _pairs(self) -> tuple[Any, Any, Any]:
        """The kernels, the biases and the quantizer sets."""
        return (
            (kernel_of(self.kernel_1), kernel_of(self.kernel_2)),
            (value_of(self.bias_1), value_of(self.bias_2)),
            (loaded(self.quantizers_1), loaded(self.quantizers_2)),
        )

    def _cast(self, x: Array, dtype: DTypeLike) -> Array:
        return jnp.asarray(x, dtype or jnp.result_type(x, self.param_dtype))

    def _kernel_axes(self) -> dict[str, KernelAxes]:
        return dict.fromkeys(("_1", "_2"), KernelAxes((1,), (2,), (0,), grouped=True))

    def _fitted(self, quantizer_set: QuantizerSet | None) -> Any:
        return for_groups(quantizer_set, self.kernel_2.get_value().shape[-3])

    def freeze(self) -> None:
        """`terj.nnx.freeze` of this layer."""
        freeze(self)


class Experts(TwoKernels):
    """An MLP for each expert, whose activation writes the second product's quantized input.

    `kernel_1` is [experts, features, len(activation_type) * hidden_features]: a checkpoint's
    `gate_proj` columns, which are activated, then its `up_proj` columns. `kernel_2` is `down_proj`,
    as [experts, hidden_features, features]. Each gets its own copy of `quantizer_set`, with a
    delayed state for each expert. `sharding` may hold `input_axes`, `kernel_1_axes`,
    `kernel_2_axes`, `output_axes` and `collective_op_sets`. The other arguments are
    `LayerNormMLP`'s.
    """

    def __init__(
        self,
        experts: int,
        features: int,
        hidden_features: int,
        *,
        activation_type: str | Sequence[str] | Callable[[Any], Any] = ("silu", "linear"),
        use_bias: bool = False,
        dtype: DTypeLike = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Any = LECUN_BY_EXPERT,
        bias_init: Any = nnx.initializers.zeros,
        quantizer_set: QuantizerSet | None = None,
        rngs: Any,
        **sharding: Any,
    ) -> None:
        self.dtype, self.sharding = dtype, sharding_options(grouped_mlp, sharding)
        options = param_dtype, kernel_init, use_bias and bias_init, quantizer_set, rngs
        super().__init__(experts, features, hidden_features, activation_type, *options)

    def __call__(
        self, inputs: Array, group_sizes: ArrayLike, group_offset: ArrayLike = None
    ) -> Array:
        """`inputs` is [rows, features], sorted by expert. The others are `terj.grouped_dense`'s."""
        kernels, biases, quantizer_sets = self._pairs()
        return grouped_mlp(
            self._cast(inputs, self.dtype),
            kernels,
            biases,
            group_sizes,
            group_offset=group_offset,
            activation_type=self.activation_type,
            quantizer_sets=quantizer_sets,
            **dict(self.sharding),
        )


def for_groups(quantizers: Any, groups: int | None) -> Any:
    """A set that was made with no `n_groups` starts each group from its one state."""
    if not isinstance(quantizers, QuantizerSet):
        return quantizers

    def member(q: Any) -> Any:
        if q is None or q.n_groups == groups:
            return q
        if groups is None:  # one MLP starts from the first group's state
            return q._for_all_groups._replace(n_groups=None)
        if q.n_groups is not None:
            raise ValueError(f"quantizer_set has n_groups={q.n_groups}, for {groups} experts")
        if q.scale is None:
            return q._replace(n_groups=groups)
        scale, history = jnp.full(groups, q.scale), jnp.tile(q.amax_history, (groups, 1))
        return q._replace(n_groups=groups, scale=scale, amax_history=history)

    return map_members(member, quantizers)
