"""Checking a result against float64, on a grid of its elements."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from te_runtime.api.convert import to_numpy
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.activations import GATED, is_gradient
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import DType, HostArray

Sample: TypeAlias = tuple[HostArray, HostArray]  # computed elements, and their exact values
_CHECKED = 48  # rows and columns
_STEP = 1e-6  # of a central difference
_FUNCTIONS: dict[str, Callable[[HostArray], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "quick_gelu": lambda x: x / 2 * (1 + np.tanh(0.851 * x)),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


def spread(extent: int, most: int = _CHECKED) -> HostArray:
    """Evenly spaced indices, with the first and the last."""
    return np.unique(np.linspace(0, extent - 1, most).astype(int))


def values_of(argument: Array, source: HostArray) -> HostArray:
    """The values of an argument that was made from `source`, dequantized if need be."""
    if isinstance(argument, ScaledTensor):  # bf16 would round as much as the product does
        return to_numpy(argument._replace(_dq_dtype=DType.F32))
    return source


def sampled_product(
    lhs: HostArray, rhs: HostArray, out: HostArray, activation: str | None = None, **terms: Array
) -> Sample:
    """A grid of `out`, and of activation(lhs @ rhs + c + bias). `terms` may also have aux."""
    rows = spread(out.shape[0])
    narrower = min(out.shape[1], rhs.shape[1])  # a gate doubles the columns on one side

    def grid(x: HostArray, rows: Any = rows) -> HostArray:
        halves = np.arange(0, x.shape[-1], narrower)[:, None]
        return np.asarray(x[rows][..., (halves + spread(narrower)).ravel()], np.float64)

    exact = lhs[rows].astype(np.float64) @ grid(rhs, ...)
    exact += sum(grid(terms[it], at) for it, at in (("c", rows), ("bias", ...)) if it in terms)
    if activation and is_gradient(activation):
        return grid(out), _gradient(activation[1:], exact, grid(terms["aux"]))
    return grid(out), activated(activation, exact)


def activated(name: str | None, x: HostArray) -> HostArray:
    if name in GATED:
        gate, up = np.split(x, 2, axis=-1)
        return np.asarray(activated(GATED[name], gate) * up)
    return _FUNCTIONS[name](x) if name else x


def _gradient(name: str, dy: HostArray, x: HostArray) -> HostArray:
    if name in GATED:
        gate, up = np.split(x, 2, axis=-1)
        return np.hstack([_gradient(GATED[name], dy * up, gate), dy * activated(GATED[name], gate)])
    return np.asarray(dy * (activated(name, x + _STEP) - activated(name, x - _STEP)) / (2 * _STEP))


def relative_error(samples: Iterable[Sample]) -> float:
    """|computed - exact| / |exact|; infinite if the result holds a NaN."""
    computed, exact = (np.concatenate(side, axis=None) for side in zip(*samples, strict=True))
    error = float(np.linalg.norm(computed - exact) / (np.linalg.norm(exact) or 1))
    return math.inf if math.isnan(error) else error
