"""What follows a product: its options, and those with the arrays of one plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from te_runtime.core.activations import IDENTITY
from te_runtime.core.dtypes import FLOATS, WIDE, DType, common_dtype
from te_runtime.core.encoding import spec_value
from te_runtime.core.expression import (
    Expression,
    Result,
    lane_shape,
    whole_shape,
    with_lanes,
    without_lanes,
)
from te_runtime.core.layout import Layout
from te_runtime.core.storage import Labels
from te_runtime.ops.quantize.op import Quantize
from te_runtime.plans.spec import Layouts, require_dtype, require_float32, require_shape
from te_runtime.steps.program import Builder
from te_runtime.steps.step import View

Extents = tuple[int, ...]


@spec_value
class Epilogue(NamedTuple):
    """function(alpha * product + beta * c + bias), whose argument is the accumulator, "acc".

    Arrays called "alpha" and "beta" take the place of those numbers. The results are the
    function's, and then those that `quantize` gives beside its codes, which are "out".
    """

    alpha: float = 1.0
    beta: float = 0.0
    function: Expression = IDENTITY
    out_dtype: DType | None = None
    wide_dtype: DType = DType.BF16  # of other results, and of out when nothing else says
    quantize: Quantize | None = None
    argument_count: int = 0  # of a user's function, beside the accumulator
    numbers: tuple[tuple[str, str], ...] = ()  # those arguments that are no arrays, in hex

    @property
    def argument_names(self) -> list[str]:
        """Of the arrays that a user's function reads."""
        others = {"acc", "aux", *dict(self.numbers)}
        return sorted({load.name for load in self.function.loads} - others)

    @property
    def is_linear(self) -> bool:
        """Whether the results of the parts of a sum add up."""
        return self.function == IDENTITY and not (self.out_dtype and self.out_dtype.size == 1)

    def wide_of(self, lhs: DType, rhs: DType) -> DType:
        return common_dtype((lhs, rhs), self.wide_dtype)

    def base_shape(self, acc: Extents) -> Extents:
        return lane_shape(acc, self.function.pairing("acc"))

    def resolve(self, arrays: Layouts, acc: Extents, column_axes: int) -> "Epilogue":
        for name in ("bias", "c", "aux"):
            require_dtype(arrays, name, WIDE)
        for name in self.argument_names:
            require_dtype(arrays, name, FLOATS)
        for name in ("alpha", "beta"):
            require_dtype(arrays, name, (DType.F32,))
        require_dtype(arrays, "out", (*FLOATS, DType.U8) if self.quantize else FLOATS)
        require_float32(alpha=self.alpha, beta=self.beta)
        if (self.beta or "beta" in arrays) and "c" not in arrays:
            raise ValueError("beta is not 0, so c is needed; to accumulate into out, pass c=out")
        require_shape(arrays, "c", acc, "the product's shape")
        wide = self.wide_of(arrays["lhs"].dtype, arrays["rhs"].dtype)
        given = None if self.function.results[0].reduction else arrays.get("out")
        out = self.out_dtype or (given.dtype if given else wide)
        resolved = self._replace(
            function=self._fitted(arrays, acc, column_axes),
            out_dtype=out,
            wide_dtype=wide if out.size == 1 else out,
        )
        if not self.quantize:
            return resolved
        if self.function.results[0].reduction:
            raise ValueError("out_quantizer takes the epilogue's first result; return sums later")
        inputs = resolved._quantize_inputs(arrays, acc)
        if self.quantize.groups is not None and inputs["x"].ndim != len(acc):
            raise ValueError("out_quantizer takes a matrix from each group; reshape the result")
        quantize = self.quantize_of(len(acc) - column_axes, inputs["x"].ndim)
        quantize.resolve(inputs)
        return resolved._replace(quantize=quantize)

    def quantize_of(self, row_axes: int, ndim: int) -> Quantize:
        """The result is a matrix with the product's own rows."""
        assert self.quantize
        return replace(self.quantize, flatten_axis=min(row_axes, max(ndim - 1, 0)))

    def _quantize_inputs(self, arrays: Layouts, acc: Extents) -> Layouts:
        shape = self.quantized_shape(acc)
        kept = {n: x for n, x in arrays.items() if n != "group_sizes" or len(shape) == 2}
        return kept | {"x": Layout.of(shape, DType.F32)}

    def _fitted(self, arrays: Layouts, acc: Extents, column_axes: int) -> Expression:
        """A gated activation takes its halves from an axis of two, where the arrays have one."""
        function, aux = self.function, arrays.get("aux")
        if any(load.name == "aux" for load in function.loads) != bool(aux):
            wanted = "aux is read only by an activation's gradient, such as 'dgelu'"
            missing = f"activation={function.name!r} needs aux, the forward pre-activation"
            raise ValueError(wanted if aux else missing)
        if function.name and (aux.ndim > len(acc) if aux else column_axes > 1 and acc[-2] == 2):
            function = function.paired("halves", "stacked")
        if function.pairings and not acc:
            raise ValueError(f"activation={function.name!r} needs a result with an axis")
        if function.pairing("acc") == "halves" and acc[-1] % 2:
            raise ValueError(
                f"activation={function.name!r} splits the product's columns into gate and up, "
                f"but there are {acc[-1]}; the kernel must be [K, 2 * I] or [K, 2, I]"
            )
        expected = whole_shape(lane_shape(acc, function.pairing("acc")), function.pairing("aux"))
        require_shape(arrays, "aux", expected, "the forward product's shape")
        return function

    def results(self, arrays: Layouts, acc: Extents, stack: Extents) -> dict[str, Layout]:
        """`stack` has the number of groups if they divide the rows, which each reduces alone."""
        base, results = self.base_shape(acc), {}
        for result in self.function.results:
            shape = stack * result.reduces_rows + result.remaining(base, 1)
            results[result.name] = Layout.of(whole_shape(shape, result.pairing), self._of(result))
        if not self.quantize:
            return results
        cast = self.quantize.results(self._quantize_inputs(arrays, acc))
        codes = cast.pop("rowwise")
        is_scalar = not results["out"].ndim and self.quantize.recipe.block == (0, 0)
        return results | ({} if is_scalar else {"out": codes}) | cast

    def quantized_shape(self, acc: Extents) -> Extents:
        """Of the values that `quantize` takes."""
        return whole_shape(self.base_shape(acc), self.function.results[0].pairing) or (1,)

    def _of(self, result: Result) -> DType:
        assert self.out_dtype
        if result.reduction:
            return DType.F32
        return self.out_dtype.storage if result.name == "out" else self.wide_dtype

    def labels(
        self, arrays: Layouts, acc: Labels, stack: Labels
    ) -> tuple[Labels, dict[str, Labels]]:
        """Those of the accumulator's labels that can stay, and those of the function's arrays."""
        function, pairing = self.function, self.function.pairing("acc")
        base, labels = without_lanes(acc, pairing), {}
        base = (*base[:-1], None) if self._needs_whole_rows(arrays) else base
        for name, of_load, _ in function.loads:
            if layout := arrays.get(name):
                whole = with_lanes(base, of_load, None)
                whole = (*[None] * layout.ndim, *stack * (layout.ndim == 3), *whole)
                axes = zip(whole[len(whole) - layout.ndim :], layout.shape, strict=True)
                labels[name] = tuple(None if extent == 1 else label for label, extent in axes)
        for result in function.results:
            own = stack * result.reduces_rows + result.remaining(base, None)
            labels[result.name] = with_lanes(own, result.pairing, None)
        kept = with_lanes(base, pairing, None)
        return kept, labels | {"c": kept}

    def _needs_whole_rows(self, arrays: Layouts) -> bool:
        function = self.function
        if "halves" in function.pairings or "interleaved" not in function.pairings:
            return "halves" in function.pairings
        # Shards keep neighbours together only if an array of half the width is cut too.
        loaded = (arrays.get(load.name) for load in function.loads if load.pairing is None)
        return not (
            any(x and x.shape[-1:] > (1,) for x in loaded)
            or any(not (each.pairing or each.reduces_columns) for each in function.results)
        )

    def arguments(
        self, views: Mapping[str, View], acc: Extents, batch_axes: int, column_axes: int
    ) -> "EpilogueArguments":
        terms: dict[str, View | float] = {"alpha": self.alpha, "beta": self.beta}
        terms |= {name: float.fromhex(text) for name, text in self.numbers}
        views = {n: view for n, view in views.items() if not n.startswith(("lhs", "rhs"))}
        for name in terms.keys() & views.keys():
            terms[name] = views.pop(name)
        if not terms["beta"]:
            views.pop("c", None)
        return EpilogueArguments(
            self.function, self.quantize, views, terms, acc, batch_axes, column_axes
        )


@dataclass(frozen=True)
class EpilogueArguments:
    """An epilogue with its arrays. Each lane of one broadcasts to the base shape."""

    function: Expression
    quantize: Quantize | None
    views: Mapping[str, View]  # inputs and results, with those of `quantize`
    numbers: Mapping[
        str, View | float
    ]  # "alpha" and "beta", which may be on the device, and others
    shape: Extents  # of the accumulator: its batch axes, its rows, and its columns
    batch_axes: int
    column_axes: int
    ragged: bool = False  # the batch is of groups, which divide the rows of the results

    @property
    def is_linear(self) -> bool:
        return self.function == IDENTITY and not self.quantize

    @property
    def reduced_split(self) -> tuple[int, int] | None:
        """Where the reductions need the base shape's row axes to start, and its column axes."""
        if not self.function.has_reductions:
            return None
        ndim = len(lane_shape(self.shape, self.function.pairing("acc")))
        starts = [ndim + each.axes[0] for each in self.function.results if each.reduces_rows]
        return [*starts, min(self.batch_axes, ndim - 1)][0], ndim - 1

    @property
    def product_split(self) -> tuple[int, int]:
        return self.batch_axes, len(self.shape) - self.column_axes

    def scratch(self, builder: Builder, name: str, pairing: str | None, *stack: int) -> View:
        """Room for a result of that pairing, or a stack of them, in float32."""
        shape = whole_shape(lane_shape(self.shape, self.function.pairing("acc")), pairing)
        return builder.scratch(name, (*stack, *shape[self.ragged :]), DType.F32)

    def bare(self, out: View) -> Self:
        """alpha * product alone."""
        numbers = {"alpha": self.numbers["alpha"], "beta": 0.0}
        bare = replace(self, function=IDENTITY, quantize=None, views={"out": out}, numbers=numbers)
        if not self.ragged or self.column_axes == 1:
            return bare
        shape = (*self.shape[:2], math.prod(self.shape[2:]))
        return replace(bare, views={"out": out.reshaped(shape[1:])}, shape=shape, column_axes=1)

    def with_alpha(self, alpha: View | float) -> Self:
        return replace(self, numbers={**self.numbers, "alpha": alpha})

    def unquantized(self, out: View) -> Self:
        return replace(self, quantize=None, views={**self.views, "out": out})

    def quantize_part(self, builder: Builder, values: View) -> Builder:
        """The builder in which `quantize` is planned, from `values` into "out"."""
        views = {n: x for n, x in self.views.items() if n != "group_sizes" or self.ragged}
        views |= {"x": values.reshaped(values.shape or (1,)), "rowwise": views.pop("out")}
        return builder.part(views)
