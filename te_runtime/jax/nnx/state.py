"""Where an NNX layer keeps its quantizers, and how they advance."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from flax import nnx

from te_runtime.api.quantizer import Quantizer, QuantizerSet, require_set
from te_runtime.core.aliases import Array, PyTree
from te_runtime.jax.context import has_state
from te_runtime.jax.serialization import own_copy
from te_runtime.jax.state import update_quantizers
from te_runtime.xla import amax

Path: TypeAlias = tuple[str | int, ...]  # of a layer in a model


class QuantizerState(nnx.Variable):
    """A layer's QuantizerSet, if that has state. It is no Param, so optimizers leave it alone."""

    def update_from_state(self, variable_state: PyTree) -> None:
        """`nnx.grad` writes its arguments back, but the amax dtype must not outlive it."""
        inside = any(leaf.dtype == amax.AMAX for leaf in jax.tree.leaves(self.get_raw_value()))
        if not inside:
            variable_state = jax.tree.map(amax.as_float, variable_state)
        super().update_from_state(variable_state)


class Frozen(nnx.Variable):
    """A kernel that is a ScaledTensor. It is no Param, so gradients and optimizers leave it out."""


DIFFERENTIABLE = nnx.Any(nnx.Param, QuantizerState)
"""The filter to differentiate by, since a delayed quantizer reports its amax as its gradient."""


class KernelAxes(NamedTuple):
    """The roles of the axes of one layer's kernel."""

    contracted: tuple[int, ...]
    free: tuple[int, ...]
    batch: tuple[int, ...] = ()
    grouped: bool = False  # the one batch axis counts experts
    reduced: tuple[int, ...] = ()  # an einsum sums them, or takes their diagonal, beforehand

    @property
    def ndim(self) -> int:
        return len(self.batch + self.contracted + self.free + self.reduced)

    @property
    def has_matrices(self) -> bool:
        """Whether it can be quantized before the call."""
        return bool(self.contracted and self.free and not self.reduced)

    @property
    def is_matrix(self) -> bool:
        """Whether it is one, with its axes as they lie."""
        return self.has_matrices and not self.batch and self.order == tuple(range(self.ndim))

    @property
    def order(self) -> tuple[int, ...]:
        """Of the axes as they are quantized: batch axes first, and contracted ones at an end."""
        k_last = self.batch + self.free + self.contracted
        return (
            k_last
            if k_last == tuple(range(self.ndim))
            else self.batch + self.contracted + self.free
        )

    @property
    def k_last(self) -> bool:
        return self.order[-1] in self.contracted

    @property
    def flatten_axis(self) -> int:
        """Where its contracted and its free axes meet, in that order and without the batch."""
        return len(self.free if self.k_last else self.contracted)


MATRIX = KernelAxes((0,), (1,))


class Quantized(nnx.Module):
    """A layer that has a `quantizer_set` for each of its kernels."""

    def _kernel_axes(self) -> dict[str, KernelAxes]:
        """By what follows "kernel" and "quantizers" in the attributes' names."""
        return {"": MATRIX}

    def _stack(self) -> tuple[int, ...]:
        """The leading shape that `nnx.vmap` has given its variables, as for a scan over layers."""
        suffix, axes = [*self._kernel_axes().items()][-1]
        kernel = getattr(self, f"kernel{suffix}").get_value()
        return tuple(jax.tree.leaves(kernel)[0].shape[: max(kernel.ndim - axes.ndim, 0)])

    def _fitted(self, quantizer_set: QuantizerSet | None) -> QuantizerSet | None:
        """The set as this layer needs it."""
        if any(q and q.n_groups for q in _members(require_set(quantizer_set))):
            raise ValueError("quantizer_set has n_groups, which only experts take; leave it out")
        return quantizer_set

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dot_general" and vars(self).get(name, value) is not value:
            raise AttributeError("this layer has its own dot_general; for another, use nnx.Linear")
        is_state = name in ("quantizers", "quantizers_1", "quantizers_2")
        if name == "quantizer_set" or (is_state and isinstance(value, QuantizerSet | None)):
            raise AttributeError(
                "a layer's quantizer_set cannot be assigned; change it with "
                "terj.nnx.convert(layer, quantizer_set)"
            )
        super().__setattr__(name, value)


def stored(quantizer_set: QuantizerSet | None, rngs: nnx.Rngs, position: int = 0) -> Any:
    """A set without state is static, so the layer's checkpoint is that of an unquantized one.

    `rngs` does not advance, so every recipe gets the same parameters. `position` tells a layer's
    sets apart.
    """

    def draw_key() -> Array:
        return jax.random.fold_in(nnx.clone(rngs).params(), position)

    if has_state(quantizer_set):
        return QuantizerState(own_copy(quantizer_set, draw_key))
    return jax.tree.structure(quantizer_set)


def _members(quantizers: QuantizerSet) -> tuple[Quantizer | None, ...]:
    return quantizers.x, quantizers.kernel, quantizers.dgrad


def over_stack(function: Callable[..., Any], depth: int) -> Callable[..., Any]:
    for _ in range(depth):
        function = jax.vmap(function)
    return function


def dotted(path: Path) -> str:
    return ".".join(map(str, path)) or "the model"


def loaded(attribute: Any) -> Any:
    if isinstance(attribute, QuantizerState):
        return attribute.get_value()
    return attribute.unflatten(())


def advance(model: nnx.Module, *gradients: PyTree) -> nnx.Module:
    """`update_quantizers` for a module, in place."""
    seen = [dict(nnx.to_flat_state(nnx.state(grads, QuantizerState))) for grads in gradients]
    state = nnx.state(model, QuantizerState)
    for path, variable in nnx.to_flat_state(state):
        quantizers = variable.get_value()
        cotangents = [found[path].get_value() for found in seen if path in found]
        delayed = any(q and q.amax_history is not None for q in _members(quantizers))
        if delayed and len(cotangents) < max(len(seen), 1):
            raise ValueError(
                f"the gradients hold no amax for {dotted(path)}; take them with "
                "nnx.grad(loss, argnums=nnx.DiffState(0, terj.nnx.DIFFERENTIABLE))"
            )
        variable.set_value(update_quantizers(quantizers, *cotangents))
    nnx.update(model, state)
    return model
