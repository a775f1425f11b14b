"""An epilogue as one expression over [batch, rows, columns] views, which a kernel evaluates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.expression import Expression, Graph, Load, Result, Scalar, lane_shape
from te_runtime.core.functions import REDUCTIONS
from te_runtime.ops.gemm.cast import FusedCast
from te_runtime.ops.gemm.epilogue import EpilogueArguments, Extents
from te_runtime.ops.groups.schedule import factor_argument
from te_runtime.ops.groups.table import SPARE, GroupTable, Span
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Argument, Memory, View, instantiate, matrix_argument

Split = tuple[int, int]  # where a shape's row axes start, and its column axes


@dataclass(frozen=True)
class BoundEpilogue:
    """Beside its `inputs`, the expression may load the kernel's own "product", whether a row is
    "spare", and whether any group "reads_c"."""

    shape: Extents
    expression: Expression
    inputs: tuple[tuple[Load, View | float], ...]
    outputs: tuple[tuple[View, ...], ...]  # for each result, a view for each lane
    name: str  # of its function
    cast: FusedCast | None = None  # of the first result
    partials_per_tile: int = 0  # see reductions.py

    def __str__(self) -> str:
        names = {load.name for load, _ in self.inputs}
        part = self.view("part0")
        terms = [part.buffer if part else "product"]
        terms += ["beta * c"] * ("c" in names) + ["bias"] * ("bias" in names)
        results = dict.fromkeys(lanes[0].buffer for lanes in self.outputs)
        return f"{self.name}({' + '.join(terms)}) -> {', '.join(results)}"

    def input(self, name: str) -> View | float | None:
        return next((value for load, value in self.inputs if load.name == name), None)

    def view(self, name: str) -> View | None:
        value = self.input(name)
        return value if isinstance(value, View) else None

    @property
    def out(self) -> View:
        return self.outputs[0][0]

    @property
    def linear(self) -> tuple[str, Argument]:
        """A linear one as gemm/linear.cuh has it: its C++ type and value."""
        views = self.out, self.view("c"), self.view("bias")
        alpha = self.input("alpha")
        factors = 1.0 if alpha is None else alpha, self.input("beta") or 0.0
        name = instantiate("LinearEpilogue", *((view or self.out).dtype for view in views))
        return name, (*map(matrix_argument, views), *map(factor_argument, factors))

    def apply(self, memory: Memory, span: Span, product: HostArray | None) -> list[HostArray]:
        """Evaluate some rows of one group on the host. `product` has the accumulator's columns.

        Returns the lanes of the result that is still to be cast, if any.
        """
        inputs, at = dict(self.inputs), (max(span.group, 0), span.rows)

        def load(each: Load) -> HostArray:
            value = inputs.get(each)
            if isinstance(value, View):
                reads_c = each.name == "reads_c"
                return np.array(memory[value].any() if reads_c else memory[value][at], np.float32)
            if each.name == "product" and product is not None:
                return _lane(product, each)
            return np.asarray(span.group == SPARE if each.name == "spare" else value, np.float32)

        results, to_cast = self.expression.evaluate(load), int(bool(self.cast))
        for result, views in [*zip(results, self.outputs, strict=True)][to_cast:]:
            for view, values in zip(views, result.lanes, strict=True):
                self._store(memory[view], span, result, values, view.dtype)
        return [*results[0].lanes] * to_cast

    def interpret(
        self, memory: Memory, table: GroupTable, product: Callable[[Span], HostArray | None]
    ) -> None:
        """Where the table gives every group as many tiles, each has all the rows."""
        (batch, rows, columns), is_stack = self.shape, bool(table.tiles_each)
        shape = batch if is_stack else 1, rows, len(self.outputs[0]) * bool(self.cast), columns
        to_cast = np.zeros(shape, np.float32)
        for result, views in zip(self.expression.results, self.outputs, strict=True):
            for view in views * bool(result.reduction):
                memory[view][...] = REDUCTIONS[result.reduction].identity
        for span in table.spans(memory)[:-1]:
            own, is_spare = (
                span._replace(start=0, size=rows) if is_stack else span,
                span.group == SPARE,
            )
            if own.size and not (is_stack and is_spare):
                lanes = self.apply(memory, own, None if is_spare else product(span))
                for lane, values in enumerate(lanes):
                    to_cast[span.group * is_stack, own.rows, lane] = values
        if self.cast:
            self.cast.feed(memory, to_cast.reshape(-1, shape[2] * columns))

    def _store(
        self, target: HostArray, span: Span, result: Result, values: HostArray, dtype: DType
    ) -> None:
        """Of a reduction, the first partial result takes all."""
        if not result.reduction:
            target[max(span.group, 0), span.rows] = dtype.round(values)
            return
        values = np.ascontiguousarray(np.broadcast_to(values, (span.size, self.shape[2])))
        axes = (0,) * result.reduces_rows + (1,) * result.reduces_columns
        reduced = REDUCTIONS[result.reduction].numpy.reduce(values, axes)
        if not result.reduces_rows:
            target[max(span.group, 0), span.rows, 0] = reduced
        else:
            target[0, span.first_tile * self.partials_per_tile, : reduced.size] = reduced


def _lane(product: HostArray, load: Load) -> HostArray:
    if load.pairing in ("interleaved", "pairs"):
        return product[:, load.lane :: 2]
    return np.split(product, 1 + (load.pairing in ("halves", "stacked")), 1)[load.lane]


def _whole_expression(epilogue: EpilogueArguments, parts: Sequence[str]) -> Expression:
    """The function, of the sum of the product's parts and the terms that are added to it."""
    graph, views, alpha = Graph(), epilogue.views, epilogue.numbers["alpha"]

    def load(each: Load) -> Scalar:
        if each.name != "acc":
            return graph.load(*each)
        value, *others = [graph.load(name, *each[1:]) for name in parts] or [graph.constant(0)]
        value = sum(others, value)
        if parts and alpha != 1.0:
            value = graph.load("alpha") * value
        if "c" in views:  # with a beta of 0, a NaN there stays out
            beta = graph.load("beta")
            value = value + graph.call("where", beta, beta * graph.load("c", *each[1:]), 0)
        return value + graph.load("bias", *each[1:]) if "bias" in views else value

    def outside_groups(result: Result, lane: int) -> Scalar | float:
        pairing, is_like_c = result.pairing, not (result.reduction or epilogue.quantize)
        if "c" not in views or pairing != epilogue.function.pairing("acc") or not is_like_c:
            return 0
        return graph.call("where", graph.load("reads_c"), graph.load("c", pairing, lane), 0)

    results = graph.inline(epilogue.function, load)
    for index, result in enumerate(results if epilogue.ragged else ()):
        lanes = (
            graph.call("where", graph.load("spare"), outside_groups(result, lane), value)
            for lane, value in enumerate(result.lanes)
        )
        results[index] = result._replace(lanes=tuple(lanes))
    return graph.finish(results)


def bind(
    builder: Builder, epilogue: EpilogueArguments, parts: Sequence[View] = (), *, fused: bool
) -> BoundEpilogue:
    """A `fused` kernel holds the product itself. Otherwise that is the sum of `parts`.

    The outputs of a reduction are still its own array, which `Reductions` replaces.
    """
    function, named = epilogue.function, {f"part{i}": part for i, part in enumerate(parts)}
    expression = _whole_expression(epilogue, ["product"] if fused else list(named))
    base = lane_shape(epilogue.shape, function.pairing("acc"))
    base = (max(base[0], 1), *base[1:]) if epilogue.ragged else base
    arrays: dict[str, View | float] = {**epilogue.views, **epilogue.numbers}
    arrays |= {"reads_c": arrays["beta"], **named}
    c = epilogue.views.get("c")
    if c and len(function.pairings) > 1:
        arrays["c"] = builder.stage(c, c.shape, "it may be out, whose lanes lie otherwise")

    def lane(name: str, pairing: str | None, index: int) -> View | float:
        value = arrays[name]
        if not isinstance(value, View):
            return value
        if name in ("alpha", "beta") and value.size == 1:
            value = value.reshaped(())
        is_absent = not value.size and all(base)  # one for each of no groups
        return 0.0 if is_absent else value.lane(pairing, index).broadcast(base)

    inputs = {load: lane(*load) for load in expression.loads if load.name in arrays}
    outputs = {
        r: [epilogue.views[r.name].lane(r.pairing, i) for i in range(len(r.lanes))]
        for r in expression.results
    }
    whole = (x.broadcast(base) for r, lanes in outputs.items() if not r.reduction for x in lanes)
    views = [x for x in (*inputs.values(), *whole) if isinstance(x, View)]
    split = epilogue.product_split if fused or epilogue.ragged else epilogue.reduced_split
    shape = _merged(base, split or _best_split(base, views))

    def merged(value: View | float) -> View | float:
        """Groups keep their strides. Spare rows read c as group -1, so its stride must stay 0."""
        if epilogue.ragged or not isinstance(value, View):
            return value
        return builder.regrouped(value, shape)

    def output(result: Result, view: View) -> View:
        if result.reduction:
            return view
        view = view.broadcast(base)
        return view if epilogue.ragged else builder.regrouped_result(view, shape)

    return BoundEpilogue(
        shape,
        expression,
        tuple((load, merged(value)) for load, value in inputs.items()),
        tuple(tuple(output(result, x) for x in lanes) for result, lanes in outputs.items()),
        function.name or "function" * (not epilogue.is_linear),
        FusedCast.of(builder, epilogue) if epilogue.quantize else None,
    )


def _merged(base: Extents, split: Split) -> Extents:
    return tuple(map(math.prod, (base[: split[0]], base[split[0] : split[1]], base[split[1] :])))


def _best_split(base: Extents, views: list[View]) -> Split:
    """The one that needs the fewest copies, and then has the fullest tiles."""

    def cost(split: Split) -> tuple[int, float]:
        shape = _merged(base, split)
        fill = min(shape[1], 64) * min(shape[2], 128)
        return sum(view.reshape(shape) is None for view in views), -fill

    last = max(len(base) - 1, 0)
    return min(((i, j) for i, j in combinations_with_replacement(range(last + 1), 2)), key=cost)
