"""The rules of layers/ under autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils._python_dispatch import _disable_current_modes

from te_runtime.api.quantizer import Quantizer
from te_runtime.core import options
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.arch import DEFAULT_ARCH, Arch
from te_runtime.layers import linear
from te_runtime.layers.linear import Weights
from te_runtime.layers.products import Product, Role, Tensors
from te_runtime.torch import state, trees
from te_runtime.torch.arguments import Layer, Trained
from te_runtime.torch.recipes import MEMBERS
from te_runtime.torch.replay import Script, replayed
from te_runtime.torch.sharing import end_step
from te_runtime.torch.tensors import as_bits, torch_dtype
from te_runtime.torch.tracing import Traced, has_values, is_traced


@dataclass
class Like:
    dtype: DTypeLike

    def cotangent(self, gradient: Array) -> Array:
        return None if gradient is None else gradient.to(self.dtype)


@dataclass(frozen=True)
class Torch:
    """The `Framework`, on `Recorded` or `Traced` tensors."""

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
    """Hashable, and equal only to one that does the same."""

    def forward(
        self, inputs: Sequence[Array], weights: tuple[Weights, ...], training: bool
    ) -> tuple[tuple[Array, ...], Any]:
        """The results, of which the last has a derivative, and what the backward pass needs."""

    def backward(self, saved: Any, grad: Array) -> tuple[Sequence[Array], tuple[Weights, ...]]:
        """The gradients of the inputs, and of each layer's weights."""


def trimmed(saved: linear.Saved, trained: Trained) -> linear.Saved:
    """Without what only the gradients of untrained parameters need."""
    weight, bias = trained
    if not weight:
        saved = saved._replace(x=None, kernel_type=None)
    return saved if bias else saved._replace(bias_type=None)


class _Forward(NamedTuple):
    """Describes a forward pass's arrays: its results, what autograd saves, then quantizers' state.

    Autograd may check, offload or compute again what it saves. The state may change meanwhile.
    """

    results: int
    state: int  # where that starts
    saved: Any  # with slots for the arrays after the results
    dtypes: list[torch.dtype]  # of what autograd saves, which in a graph is bytes for FP8


def _forward(
    rule: Rule, inputs: Sequence[Array], weights: tuple[Weights, ...], training: bool
) -> tuple[list[Array], _Forward]:
    results, saved = rule.forward(inputs, weights, training)
    kept, held, saved = trees.taken_apart(saved)
    forward = _Forward(len(results), len(results) + len(kept), saved, [x.dtype for x in kept])
    return [*results, *kept, *held], forward


def _backward(rule: Rule, saved: Any, arrays: list[Array]) -> tuple[list[Array], int]:
    """The gradients, then an amax or None for each member of each layer; and where those start.

    `arrays` are those of the slots, then the result's gradient.
    """
    of_inputs, of_layers = rule.backward(trees.put_together(saved, arrays), arrays[-1])
    gradients = [*of_inputs, *(x for it in of_layers for x in it[:2])]
    amaxes = [getattr(it.quantizers, name) for it in of_layers for name in MEMBERS]
    return gradients + amaxes, len(gradients)


class _Call(NamedTuple):
    rule: Rule
    inputs: Sequence[torch.Tensor | None]
    layers: Sequence[Layer]
    options: options.Options

    def forward(self, training: bool) -> tuple[list[torch.Tensor], _Forward, Script | None]:
        """With the script, unless the call is traced."""
        rule, inputs, layers, settings = self
        if is_traced(inputs[0]):
            return *self._traced(training), None
        tensors, key = [*inputs], [type(rule), rule, training]
        for layer in layers:
            tensors += layer.tensors
            key.append(layer.text)

        def forward(arrays: list[Array]) -> tuple[list[Array], _Forward]:
            rest = iter(arrays[len(inputs) :])
            own = (Layer([next(rest) for _ in it.tensors], it.text) for it in layers)
            weights = tuple(layer.weights(is_traced=False) for layer in own)
            return _forward(rule, arrays[: len(inputs)], weights, training)

        tensors, script = replayed(forward, tuple(key), settings, tensors)
        return tensors, script.description, script

    def _traced(self, training: bool) -> tuple[list[torch.Tensor], _Forward]:
        inputs = [None if x is None else Traced.of(x) for x in self.inputs]
        with options.restored(self.options):
            weights = tuple(layer.weights(is_traced=True) for layer in self.layers)
            arrays, it = _forward(self.rule, inputs, weights, training)
        if has_values(self.inputs[0]):  # checkpointing may compute them again outside the mode
            with _disable_current_modes():  # opcheck's cannot compare FP8
                return [x.tensor for x in arrays], it
        results, kept = arrays[: it.results], arrays[it.results :]
        return [x.tensor for x in results] + [x.bits for x in kept], it


def apply(
    rule: Rule,
    inputs: Sequence[torch.Tensor | None],
    layers: Sequence[Layer],
    settings: options.Options,
) -> tuple[torch.Tensor, ...]:
    call, tensors = _Call(rule, inputs, layers, settings), [*inputs]
    for layer in layers:
        layer.require_state_beside(inputs[0])
        tensors += layer.weight, layer.bias
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                results: tuple[torch.Tensor, ...] = TeRuntime.apply(call, *tensors)
                return results
    arrays, forward, _ = call.forward(training=False)
    return tuple(arrays[: forward.results])


def _marks(x: torch.Tensor, arch: str | None) -> tuple[torch.Tensor, ...]:
    """An empty tensor whose shape names the GPU that the CPU stands in for, unless the default.

    Which copies are saved depends on that GPU, and their shapes may not show it. Checkpointing
    restores no options, but it refuses a recomputation that saves other shapes.
    """
    if arch is None or arch == DEFAULT_ARCH.name or not x.is_cpu:
        return ()
    return (x.new_empty(0, Arch.named(arch).capability),)


class TeRuntime(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        arrays, forward, script = call.forward(training=True)
        results, held = forward.results, forward.state
        marks = _marks(arrays[0], call.options.arch)
        states = [(layer.recipe, layer.state) for layer in call.layers]
        ctx.call = call.rule, call.options, forward, script, len(marks), arrays[held:], states
        ctx.save_for_backward(*marks, *arrays[results:held])
        # Autograd forbids changing a view in place.
        return tuple(map(torch.Tensor.detach, arrays[:results]))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "te_runtime's layers have no second derivatives in PyTorch; leave out "
                "create_graph=True, or leave these layers unconverted"
            )
        end_step()
        rule, settings, forward, script, marks, held, states = ctx.call
        tensors = [*ctx.saved_tensors[marks:], *held, grads[-1]]
        backward = partial(_backward, rule, forward.saved)
        if script:
            results, own = replayed(backward, script, settings, tensors)
            count = own.description
        else:
            kept = map(Traced, map(as_bits, tensors[:-1]), forward.dtypes)
            with options.restored(settings):
                results, count = backward([*kept, Traced.of(grads[-1])])
            results = [None if x is None else x.tensor for x in results]
        for index, (recipe, buffers) in enumerate(states):
            if not buffers:
                continue
            pairs = zip(MEMBERS, results[count + index * len(MEMBERS) :], strict=False)
            amaxes = {name: x for name, x in pairs if x is not None}
            if script:
                state.update_of(recipe, buffers).see(amaxes)
            else:
                state.report(recipe, buffers, amaxes)
        return None, *results[:count]
