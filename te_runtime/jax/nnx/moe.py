"""The NNX module for a whole mixture-of-experts layer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.jax.axes import constrained
from te_runtime.jax.fused import mlp
from te_runtime.jax.moe import moe
from te_runtime.jax.nnx.experts import LECUN_BY_EXPERT, TwoKernels, for_groups
from te_runtime.jax.nnx.layers import sharding_options, value_of
from te_runtime.jax.nnx.state import MATRIX, KernelAxes
from te_runtime.jax.route import route

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class SelectionBias(nnx.Variable):
    """`terj.route`'s `selection_bias`. It is no Param, so optimizers leave it alone."""


class SharedExpert(TwoKernels):
    """The MLP that answers every token."""

    def _kernel_axes(self) -> dict[str, KernelAxes]:
        return dict.fromkeys(("_1", "_2"), MATRIX)

    def _fitted(self, quantizer_set: QuantizerSet | None) -> Any:
        return for_groups(quantizer_set, None)

    def __call__(self, x: Array) -> Array:
        kernels, biases, quantizer_sets = self._pairs()
        return mlp(x, kernels, biases, self.activation_type, quantizer_sets)


class MoE(TwoKernels):
    """A router, `terj.route` and `terj.moe`, with the parameters and the arguments of `Experts`.

    Args:
        shared_features: the hidden width of `shared`, an MLP whose answer every token adds
            unweighted. It has the experts' activation, `use_bias` and `quantizer_set`.
        use_router_bias: gives `router`, a float32 `nnx.Linear`, a trained bias, as in gpt-oss.
        use_selection_bias: adds `selection_bias`, a `SelectionBias` of zeros, as in DeepSeek-V3.
        score, normalize, groups, top_groups, scale: `terj.route`'s.
        router_init, shared_init: for the kernels of `router` and `shared`. Their biases start at 0.
        expert_axis: `terj.moe`'s.
        sharding: `terj.moe`'s `*_axes`.
    """

    def __init__(
        self,
        experts: int,
        top_k: int,
        features: int,
        hidden_features: int,
        *,
        shared_features: int = 0,
        use_router_bias: bool = False,
        use_selection_bias: bool = False,
        score: str = "softmax",
        normalize: bool = True,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
        activation_type: str | Sequence[str] | Callable[[Any], Any] = ("silu", "linear"),
        use_bias: bool = False,
        dtype: DTypeLike = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Any = LECUN_BY_EXPERT,
        bias_init: Any = nnx.initializers.zeros,
        router_init: Any = _LECUN_NORMAL,
        shared_init: Any = _LECUN_NORMAL,
        quantizer_set: QuantizerSet | None = None,
        expert_axis: str | None = None,
        rngs: Any,
        **sharding: Any,
    ) -> None:
        if shared_features < 0:
            raise ValueError(f"shared_features is {shared_features}; pass a width, or 0 for none")
        self.dtype, self.sharding = dtype, sharding_options(moe, sharding)
        self.top_k, self.score, self.normalize, self.scale = top_k, score, normalize, scale
        self.groups, self.top_groups, self.expert_axis = groups, top_groups, expert_axis
        self.selection_bias = (
            SelectionBias(jnp.zeros(experts, jnp.float32)) if use_selection_bias else nnx.data(None)
        )
        jax.eval_shape(self._route, jnp.zeros((1, experts)))  # to refuse wrong options now
        self.router = nnx.Linear(
            features,
            experts,
            use_bias=use_router_bias,
            dtype=jnp.float32,
            precision="highest",  # TF32 would flip close choices
            param_dtype=param_dtype,
            kernel_init=router_init,
            rngs=rngs,
        )
        both, state = (activation_type, param_dtype), (quantizer_set, rngs)
        inits = kernel_init, use_bias and bias_init
        super().__init__(experts, features, hidden_features, *both, *inits, *state)
        inits = shared_init, use_bias and nnx.initializers.zeros
        self.shared = (
            SharedExpert(None, features, shared_features, *both, *inits, *state)
            if shared_features
            else nnx.data(None)
        )

    def __call__(self, inputs: Array, *, return_routing: bool = False) -> Any:
        """The result for `inputs` of [..., features].

        With `return_routing` it is `y, (logits, experts)`, for `terj.load_balancing_loss`.
        """
        axes = dict(self.sharding)
        inputs = constrained(jnp.asarray(inputs), axes.pop("input_axes", None), "input_axes")
        x, logits = self._cast(inputs, self.dtype), self.router(inputs)
        experts, weights = self._route(logits)
        kernels, biases, quantizer_sets = self._pairs()
        y = moe(
            x,
            experts,
            weights,
            *kernels,
            *biases,
            activation=self.activation_type,
            quantizer_sets=quantizer_sets,
            expert_axis=self.expert_axis,
            **axes,
        )
        if self.shared is not None:
            y += constrained(self.shared(x), axes.get("output_axes"), "output_axes")
        return (y, (logits, experts)) if return_routing else y

    def _route(self, logits: Array) -> tuple[Array, Array]:
        names = "score", "normalize", "groups", "top_groups", "scale"
        options = {name: getattr(self, name) for name in names}
        return route(logits, self.top_k, selection_bias=value_of(self.selection_bias), **options)
