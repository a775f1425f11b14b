"""The layers as operators of torch.library.

They are composite: autograd and tracers see through them, to `te_runtime::run`.
"""

import ast
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from te_runtime.api import group_sizes
from te_runtime.api.route import route_op
from te_runtime.core.encoding import decode
from te_runtime.core.options import Options, of_thread
from te_runtime.torch.adapter import apply
from te_runtime.torch.arguments import Layer
from te_runtime.torch.rules import LinearRule, MixtureRule, RouteRule
from te_runtime.torch.tracing import LIBRARY, has_values


def options_text() -> str:
    """The `ter.options` in force. torch.compile traces this, and so guards them."""
    arch, strict, tf32, _, batch_invariant, sm_count, workspace_bytes = of_thread.fields
    return f"{arch!r}, {strict}, {tf32}, None, {batch_invariant}, {sm_count}, {workspace_bytes}"


@lru_cache(maxsize=256)
def _parsed_options(text: str) -> Options:
    return Options(*ast.literal_eval(text))


def _options(text: str, dtype: torch.dtype) -> Options:
    """As in PyTorch's own products, TF32 is off until the user turns it on."""
    settings = _parsed_options(text)
    if dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return settings._replace(tf32=False)
    return settings


@lru_cache(maxsize=256)
def _activation(text: str) -> Any:
    """Names, or an expression in JSON."""
    return decode(json.loads(text)) if text.startswith("{") else tuple(text.split(","))


def _operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, torch.compiler.disable(function), "CompositeImplicitAutograd")
        return getattr(torch.ops.te_runtime, name).default

    return register


@_operator("linear(Tensor x, Tensor[] layer, str form, ScalarType dtype, str options) -> Tensor")
def linear(x: Tensor, tensors: list[Tensor], form: str, dtype: Any, options: str) -> Tensor:
    layer = Layer(tensors, form)
    rule = LinearRule(layer.trained, dtype, x.requires_grad)
    return apply(rule, [x], [layer], _options(options, dtype))[0]


@_operator(
    "grouped_linear(Tensor x, Tensor[] layer, str form, Tensor group_sizes, int? offset, "
    "Tensor? offset_tensor, ScalarType dtype, str options) -> Tensor"
)
def grouped_linear(
    x: Tensor,
    tensors: list[Tensor],
    form: str,
    sizes: Tensor,
    offset: int | None,
    offset_tensor: Tensor | None,
    dtype: Any,
    options: str,
) -> Tensor:
    if sizes.is_cpu and has_values(x):
        group_sizes.require_within(group_sizes.host_sizes(sizes), len(x))
        sizes = sizes.int()
    if offset_tensor is not None and offset_tensor.is_cpu and has_values(x):
        offset, offset_tensor = group_sizes.split_offset(offset_tensor, {}), None
    layer = Layer(tensors, form)
    rule = LinearRule(layer.trained, dtype, x.requires_grad, offset)
    inputs = [x, sizes.to(x.device), offset_tensor]
    return apply(rule, inputs, [layer], _options(options, dtype))[0]


@_operator(
    "moe(Tensor x, Tensor experts, Tensor weights, Tensor[] layer_1, str form_1, Tensor[] layer_2, "
    "str form_2, str activation, bool transpose_kernels, int? offset, Tensor? offset_tensor, "
    "str options) -> Tensor"
)
def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    tensors_1: list[Tensor],
    form_1: str,
    tensors_2: list[Tensor],
    form_2: str,
    activation: str,
    transpose_kernels: bool,
    offset: int | None,
    offset_tensor: Tensor | None,
    options: str,
) -> Tensor:
    layers = Layer(tensors_1, form_1), Layer(tensors_2, form_2)
    trained = layers[0].trained, layers[1].trained
    rule = MixtureRule(trained, _activation(activation), transpose_kernels, offset)
    return apply(rule, [x, experts, weights, offset_tensor], layers, _options(options, x.dtype))[0]


@_operator(
    "route(Tensor logits, Tensor? selection_bias, int top_k, str score, bool normalize, "
    "int? groups, int? top_groups, float scale, str options) -> (Tensor, Tensor)"
)
def route(logits: Tensor, selection_bias: Tensor | None, *settings: Any) -> tuple[Tensor, ...]:
    """The weights, then the ids: opcheck adds the results into the first."""
    rule = RouteRule(route_op(*settings[:-1]))
    return apply(rule, [logits, selection_bias], [], _parsed_options(settings[-1]))[::-1]
