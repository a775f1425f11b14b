"""The rules of layers/ under autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from te_runtime.api.quantizer import Quantizer
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core import options
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.layers import linear
from te_runtime.layers.linear import Weights
from te_runtime.layers.products import Product, Role, Tensors
from te_runtime.torch import recipes, state
from te_runtime.torch.arguments import Layer
from te_runtime.torch.tensors import from_bits, torch_dtype
from te_runtime.torch.tracing import Traced, is_traced


@dataclass
class Like:
    dtype: DTypeLike

    def cotangent(self, gradient: Array) -> Array:
        return None if gradient is None else gradient.to(self.dtype)


@dataclass(frozen=True)
class Torch:
    """The `Framework`, on tensors or on `Traced` ones."""

    skipped: Role | None = None  # a gradient that nothing needs

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        return x.to(torch_dtype(dtype))

    def type_of(self, x: Array, *others: Array) -> Like:
        return Like(x.dtype)

    def contract(
        self, product: Product, wanted: Role, given: Tensors, **options: Any
    ) -> tuple[Any, Any]:
        if wanted == self.skipped:
            return None, None
        return product.contract(wanted, given, **options)

    def hidden(self, x: Any) -> Any:
        return x

    def reported(self, quantizer: Quantizer | None, amax: Array) -> Array:
        return amax


class Rule(Protocol):
    def forward(
        self, inputs: Sequence[Array], weights: tuple[Weights, ...], training: bool
    ) -> tuple[tuple[Array, ...], Any]:
        """The results, of which the last has a derivative, and what the backward pass needs."""

    def backward(self, saved: Any, grad: Array) -> tuple[Sequence[Array], tuple[Weights, ...]]:
        """The gradients of the inputs, and of each layer's weights."""


def trimmed(saved: linear.Saved, layer: Layer) -> linear.Saved:
    """Without what only the gradients of untrained parameters need."""
    if layer.weight is not None and not layer.weight.requires_grad:
        saved = saved._replace(x=None, kernel_type=None)
    if layer.bias is not None and not layer.bias.requires_grad:
        saved = saved._replace(bias_type=None)
    return saved


class _Call(NamedTuple):
    rule: Rule
    inputs: Sequence[torch.Tensor | None]
    layers: Sequence[Layer]
    options: options.Options
    is_traced: bool

    def forward(self, training: bool) -> tuple[tuple[torch.Tensor, ...], Any]:
        inputs = self.inputs
        if self.is_traced:
            inputs = [None if x is None else Traced.of(x) for x in inputs]
        with options.restored(self.options):
            weights = tuple(layer.weights(self.is_traced) for layer in self.layers)
            results, saved = self.rule.forward(inputs, weights, training)
        return tuple(map(_tensor, results)), saved


def apply(
    rule: Rule,
    inputs: Sequence[torch.Tensor | None],
    layers: Sequence[Layer],
    settings: options.Options,
) -> tuple[torch.Tensor, ...]:
    for layer in layers:
        layer.require_state_beside(inputs[0])
    call = _Call(rule, inputs, layers, settings, is_traced(inputs[0]))
    tensors = [*inputs, *(x for layer in layers for x in (layer.weight, layer.bias))]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        results: tuple[torch.Tensor, ...] = TeRuntime.apply(call, *tensors)
        return results
    return call.forward(training=False)[0]


class TeRuntime(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        ctx.rule, ctx.options, ctx.is_traced = call.rule, call.options, call.is_traced
        ctx.states = [(layer.recipe, layer.state) for layer in call.layers]
        results, saved = call.forward(training=True)
        kept: list[torch.Tensor] = []

        def keep(array: Array) -> _Slot:
            kept.append(array.bits if isinstance(array, Traced) else array)
            return _Slot(len(kept) - 1, array.dtype)

        ctx.saved = _mapped(keep, (torch.Tensor, Traced), saved)
        ctx.save_for_backward(*kept)
        return tuple(x.detach() for x in results)  # autograd forbids changing a view in place

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "te_runtime's layers have no second derivatives in PyTorch; leave out "
                "create_graph=True, or leave these layers unconverted"
            )
        kept, grad = ctx.saved_tensors, Traced.of(grads[-1]) if ctx.is_traced else grads[-1]
        wrap: Any = Traced if ctx.is_traced else from_bits
        saved = _mapped(lambda slot: wrap(kept[slot.index], slot.dtype), _Slot, ctx.saved)
        with options.restored(ctx.options):
            of_inputs, of_layers = ctx.rule.backward(saved, grad)
        for (recipe, tensors), gradients in zip(ctx.states, of_layers, strict=True):
            if not tensors:
                continue
            amaxes = {name: _tensor(x) for name, x in recipes.members_of(gradients.quantizers)}
            if ctx.is_traced:
                state.report(recipe, tensors, amaxes)
            else:
                state.update_of(recipe, tensors).see(amaxes)
        return None, *map(_tensor, (*of_inputs, *(x for it in of_layers for x in it[:2])))


@dataclass
class _Slot:
    """Stands for a saved tensor, which autograd may check, offload or compute again."""

    index: int
    dtype: torch.dtype


def _tensor(array: Array) -> Any:
    return array.tensor if isinstance(array, Traced) else array


def _mapped(function: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    """Of what a rule saves. Quantizers stay as they are."""
    if isinstance(tree, tuple):  # most of whose members are None
        members = [it if it is None else _mapped(function, kind, it) for it in tree]
        return tuple.__new__(type(tree), members)
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: _mapped(function, kind, it) for name, it in tree.items()}
    if isinstance(tree, ScaledTensor):
        leaves = {name: _mapped(function, kind, getattr(tree, name)) for name in tree._leaves}
        return tree._replace(**leaves)
    return tree
