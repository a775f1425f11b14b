"""Which rule of layers/ each operator runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, as_dtype
from te_runtime.layers import block, moe, route
from te_runtime.layers.linear import Linear, Weights
from te_runtime.layers.products import Dense, Grouped, Product, require_own_scales
from te_runtime.ops.moe.route import Route
from te_runtime.torch.adapter import Like, Torch, trimmed
from te_runtime.torch.arguments import Trained
from te_runtime.torch.replay import Recorded
from te_runtime.torch.sharing import shared

_TORCH, _WITHOUT_DX = Torch(), Torch(skipped="x")
_DENSE = Dense(kernel_ndim=2, kernel_k_last=True)
Results = tuple[tuple[Array, ...], Any]
Gradients = tuple[Sequence[Array], tuple[Weights, ...]]


class LinearRule(NamedTuple):
    """Of x, and of any group sizes and offset."""

    trained: Trained
    dtype: torch.dtype
    needs_dx: bool
    group_offset: int | None = None

    def forward(
        self, inputs: Sequence[Array], weights: tuple[Weights, ...], training: bool
    ) -> Results:
        (x, *groups), (own,) = inputs, weights
        pairs = zip(("group_sizes", "group_offset"), groups, strict=False)
        routing = {name: array for name, array in pairs if array is not None}
        product = self._product(x, own, is_grouped=bool(groups))
        rule, q, usage = Linear(_TORCH, product, routing), own.quantizers.x, own.x_usage(training)

        def cast(x: Array) -> Any:
            return rule.operand("x", {"x": x.to(self.dtype)}, q, usage)[0]

        may_share = training and not groups and isinstance(x, Recorded)
        if may_share and q and q.scale is None and q.seed is None:
            reader = own.kernel._first.data if own.is_frozen else own.kernel
            operand = shared(x, reader, (*q._fields().values(), *usage, self.dtype), cast)
        else:
            operand = cast(x)
        (y, _), saved = rule.forward(operand, own, training, self.dtype)
        if saved is None:
            return (y,), None
        layers = (trimmed(saved, self.trained),)
        return (y,), (product, block.Saved(Like(self.dtype), None, layers, None, routing))

    def backward(self, saved: Any, grad: Array) -> Gradients:
        product, of_block = saved
        fw = _TORCH if self.needs_dx else _WITHOUT_DX
        inputs, weights = block.Block((product,), self.dtype).backward(fw, of_block, grad)
        return (inputs.x, None, None)[: 3 if of_block.routing else 1], weights

    def _product(self, x: Array, weights: Weights, *, is_grouped: bool) -> Product:
        if self.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            as_dtype(self.dtype, "x's dtype", WIDE)
        shape, bias = tuple(weights.kernel.shape), weights.bias
        if len(shape) != 2 + is_grouped or shape[-1] != x.shape[-1] or (is_grouped and x.ndim != 2):
            wanted = "[M, in] and [G, out, in]" if is_grouped else "[..., in] and [out, in]"
            raise ValueError(
                f"x has shape {tuple(x.shape)} and the weight {shape}; they must be {wanted}"
            )
        if bias is not None and tuple(bias.shape) != shape[:-1]:
            raise ValueError(f"the bias has shape {tuple(bias.shape)}; it must have {shape[:-1]}")
        if not is_grouped:
            return _DENSE
        require_own_scales(weights.kernel)
        return Grouped(groups=int(shape[0]), group_offset=self.group_offset, kernel_k_last=True)


class MixtureRule(NamedTuple):
    """Of a `moe.Tokens`."""

    trained: tuple[Trained, Trained]
    activation: Any
    transpose_kernels: bool
    group_offset: int | None

    def forward(
        self, inputs: Sequence[Array], weights: tuple[Weights, ...], training: bool
    ) -> Results:
        tokens, settings = moe.Tokens(*inputs), (self.transpose_kernels, self.group_offset)
        mixture = moe.Mixture.of(tokens, weights, self.activation, *settings)
        y, saved = mixture.forward(_TORCH, tokens, weights, training)
        if saved is None:
            return (y,), None
        first, second = map(trimmed, saved.layers, self.trained)
        # The router's gradient needs the second bias, trained or not.
        second = second._replace(bias_type=saved.layers[1].bias_type)
        return (y,), (mixture, saved._replace(layers=(first, second)))

    def backward(self, saved: Any, grad: Array) -> Gradients:
        mixture, of_mixture = saved
        gradients: Gradients = mixture.backward(_TORCH, of_mixture, grad)
        return gradients


class RouteRule(NamedTuple):
    """Of the logits and any selection bias."""

    op: Route

    def forward(
        self, inputs: Sequence[Array], weights: tuple[Weights, ...], training: bool
    ) -> Results:
        return route.forward(_TORCH, self.op, *inputs)

    def backward(self, saved: route.Saved, grad: Array) -> Gradients:
        return (route.backward(self.op, saved, grad), None), ()
