"""An MLP's activation: from what the user named or wrote, and as its products' epilogues."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from te_runtime.core import activations
from te_runtime.core.aliases import DTypeLike
from te_runtime.core.dtypes import find_dtype
from te_runtime.core.expression import LANES, Expression, Graph, Load, Result, Scalar, total
from te_runtime.core.functions import FUNCTIONS
from te_runtime.tracing.trace import activation_of

Extents = tuple[int, ...]


def kept(activation_type: Any) -> Any:
    """As a value that cannot change."""
    if callable(activation_type):
        return activation_type
    is_several = isinstance(activation_type, Iterable) and not isinstance(activation_type, str)
    return tuple(activation_type) if is_several else (activation_type,)


def activation_for(activation_type: Any, rows: Extents, columns: Extents) -> Expression:
    """For a first kernel with those column axes. A function sees them as one.

    If they are two, and the result pairs none on an axis, the kernel's must be merged too.
    """
    if isinstance(activation_type, Expression):  # an earlier result
        return activation_type
    if not callable(activation_type):
        return _named(kept(activation_type), on_axis=len(columns) == 2)
    function = activation_of(activation_type, (*rows, math.prod(columns)))
    if function.results[0].pairing not in (None, function.pairing("acc")):
        raise ValueError(
            "a layer's activation must return half as many columns as it gets, or as many, "
            "rejoined in the way that it split them"
        )
    is_gated = function.pairing("acc") == "halves" and not function.results[0].pairing
    return function.paired("halves", "stacked") if is_gated and columns[:-1] == (2,) else function


def _named(names: tuple[Any, ...], *, on_axis: bool) -> Expression:
    table, gated, given = activations.ACTIVATIONS, activations.GATED, names
    if len(names) == 1 and names[0] in gated:
        names = gated[names[0]], "linear"
    if not names or names[0] not in table or names[1:] not in ((), ("linear",)):
        raise ValueError(
            f"activation_type is {given!r}; pass one of {', '.join(table)}, alone or followed by "
            f'"linear"; one of {", ".join(gated)}; or a function'
        )
    pairings = ("unit", "stacked") if on_axis else (None, "halves")
    name = "gated " * (len(names) - 1) + names[0]
    return activations.forward(names[0], pairings[len(names) - 1], name)


def first_columns(activation_type: Any, hidden: int, *, on_axis: bool) -> Extents:
    """The column axes of a first kernel from which the activation makes `hidden` columns."""
    function = activation_for(activation_type, (1,), (2, hidden) if on_axis else (2 * hidden,))
    lanes = LANES[function.pairing("acc")] // LANES[function.results[0].pairing]
    return (lanes, hidden) if function.pairing("acc") in ("unit", "stacked") else (lanes * hidden,)


def _rounding(graph: Graph, dtype: DTypeLike) -> Callable[[Scalar], Scalar]:
    """An epilogue rounds where separate kernels would, so that fusing changes no value."""
    name = f"round_{find_dtype(dtype)}"
    return lambda x: graph.call(name, x) if name in FUNCTIONS else x


def _rounded(graph: Graph, function: Expression, dtype: DTypeLike) -> Result:
    rounded = _rounding(graph, dtype)

    def load(each: Load) -> Scalar:
        return rounded(graph.load(*each)) if each.name == "acc" else graph.load(*each)

    (out,) = graph.inline(function, load)
    return out._replace(lanes=tuple(map(rounded, out.lanes)))


@lru_cache(maxsize=256)
def forward_epilogue(activation: Expression, dtype: DTypeLike, training: bool) -> Expression:
    """The activation and, for training, its input."""
    graph = Graph()
    function = graph.finish(
        [_rounded(graph, activation, dtype)], f"rounded {activation.name}".strip()
    )
    return activations.with_input(function) if training else function


@lru_cache(maxsize=256)
def backward_epilogue(activation: Expression, dtype: DTypeLike, summed_axes: int) -> Expression:
    """The gradient of the activation's input "aux" and, given its row axes, that of the bias."""
    graph, gradient = Graph(), activations.gradient(activation)
    out = _rounded(graph, gradient, dtype)
    sums = out._replace(name="sums", reduction="sum", axes=(*range(-1 - summed_axes, -1),))
    return graph.finish([out, sums] if summed_axes else [out], f"rounded {gradient.name}".strip())


@lru_cache(maxsize=256)
def weighted_epilogue(activation: Expression, dtype: DTypeLike, training: bool) -> Expression:
    """The activation times "row_weights" and, for training, its input."""
    graph, pairing = Graph(), activation.pairing("acc")
    rounded, weight = _rounding(graph, dtype), graph.load("row_weights")
    inputs = tuple(graph.load("acc", pairing, lane) for lane in range(LANES[pairing]))
    (out,) = graph.inline(activation, lambda load: rounded(inputs[load.lane]))
    results = [
        out._replace(lanes=tuple(rounded(weight * lane) for lane in out.lanes)),
        Result("pre_activation", inputs, pairing),
    ]
    return graph.finish(results[: 1 + training], f"weighted {activation.name}".strip())


@lru_cache(maxsize=256)
def weighted_gradient_epilogue(
    activation: Expression, with_value: bool, with_sums: bool
) -> Expression:
    """From the gradient of `weighted_epilogue`'s result: that of its input "aux", and that of the
    weights. Then, as asked, that result itself and the gradient of the bias."""
    graph, gradient = Graph(), activations.gradient(activation)
    weight = graph.load("row_weights")
    (value,) = graph.inline(activation, lambda load: graph.load("aux", *load[1:]))
    (out,) = graph.inline(gradient, lambda x: graph.load(*x) * (weight if x.name == "acc" else 1))
    terms = (graph.load("acc", value.pairing, i) * lane for i, lane in enumerate(value.lanes))
    results = [out, Result("weight_sums", (total(terms),), reduction="sum", axes=(-1,))]
    if with_value:
        results.append(Result("value", tuple(weight * x for x in value.lanes), value.pairing))
    if with_sums:
        results.append(out._replace(name="sums", reduction="sum", axes=(-2,)))
    return graph.finish(results, f"weighted {gradient.name}".strip())
