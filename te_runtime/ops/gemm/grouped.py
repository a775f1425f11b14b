"""The grouped product's options, and which arrays fit them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import HostArray
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.grouping import GROUP_PADDING
from te_runtime.core.storage import Labels
from te_runtime.ops.gemm.epilogue import EpilogueArguments, Extents
from te_runtime.ops.gemm.op import OPERANDS, Product
from te_runtime.ops.gemm.problem import OrderedOperand, Problem, Ragged
from te_runtime.ops.groups.sizes import MOST, check_sizes, typical_sizes
from te_runtime.ops.groups.table import groups_in, span_table
from te_runtime.ops.quantize.operand import Operand
from te_runtime.plans.spec import Layouts, require_shape
from te_runtime.steps.program import Builder
from te_runtime.steps.step import View

# The axes of lhs, rhs and the result, and of the bias, by the ragged dimension.
_AXES = {
    "m": ("MK", "GKN", "MN", "GN"),
    "k": ("MK", "MN", "GKN", "GN"),
    "n": ("GMK", "KN", "MN", "N"),
}
_STACKED = ("MK", "GK2N", "M2N", "G2N")  # for ragged rows, with gate and up on an axis of two
# The axes that are a Problem's M, N and K. Ragged columns are the transposed problem.
_ROLES = {"m": ("M", "N", "K"), "k": ("K", "N", "M"), "n": ("N", "M", "K")}


@dataclass(frozen=True)
class GroupedGemm(Product, kind="grouped_gemm"):
    """A product for each group, which "group_sizes" and any "group_offset" place.

    With "lhs_rows" or "rhs_rows", which only `Sort` makes, that operand is those rows of its array.
    """

    attempts: ClassVar[int] = 2

    ragged: str = "m"
    transpose_rhs: bool = False
    group_offset: int | None = None  # an array of that name takes its place
    groups: int | None = None

    def _axes(self, arrays: Layouts) -> tuple[str, ...]:
        """A row of `_AXES`, with rhs as it was given."""
        is_stacked = self.ragged == "m" and arrays["rhs"].ndim == len(_STACKED[1])
        lhs, rhs, *others = _STACKED if is_stacked else _AXES[self.ragged]
        first = int(rhs[0] == "G")
        swapped = rhs[:first] + rhs[first + 1 :] + rhs[first]
        return lhs, swapped if self.transpose_rhs else rhs, *others

    def shapes(self, arrays: Layouts) -> list[Extents]:
        indices = (arrays.get(f"{name}_rows") for name in OPERANDS)
        pairs = zip(super().shapes(arrays), indices, strict=True)
        return [(index.size, *shape[1:]) if index else shape for shape, index in pairs]

    def extents(self, arrays: Layouts) -> dict[str, int]:
        """G, M, K and N."""
        if self.ragged not in _AXES:
            raise ValueError(f'ragged is {self.ragged!r}; choose "m", "k" or "n"')
        (lhs_axes, rhs_axes, *_), (lhs, rhs) = self._axes(arrays), self.shapes(arrays)
        pairs = [*zip(lhs_axes + rhs_axes, lhs + rhs, strict=False), ("2", 2)]
        clash = any(dict(pairs)[axis] != extent for axis, extent in pairs)  # symbols have no hash
        if (len(lhs), len(rhs)) != (len(lhs_axes), len(rhs_axes)) or clash:
            raise ValueError(
                f"lhs has shape {lhs} and rhs {rhs}, but ragged={self.ragged!r} with "
                f"transpose_rhs={self.transpose_rhs} multiplies "
                f"[{', '.join(lhs_axes)}] by [{', '.join(rhs_axes)}]"
            )
        return {"G": self._groups_without_weights(arrays)} | dict(pairs)

    def _groups_without_weights(self, arrays: Layouts) -> int:
        if self.groups is not None:
            return self.groups
        offset = self.group_offset is not None or "group_offset" in arrays
        if offset and "lhs_table" in arrays:
            return groups_in(arrays["lhs_table"])
        if self.ragged == "k" and "group_offset" in arrays:
            raise ValueError('with ragged="k", a group_offset on the device needs num_groups')
        return max(arrays["group_sizes"].size - (self.group_offset or 0), 0)

    def accumulator(self, arrays: Layouts) -> tuple[Extents, int]:
        extents, axes = self.extents(arrays), self._axes(arrays)[2]
        return tuple(extents[axis] for axis in axes), 1 + ("2" in axes)

    def stack(self, arrays: Layouts) -> Extents:
        return () if self.ragged == "k" else (self.extents(arrays)["G"],)

    def ragged_extent(self, arrays: Layouts) -> int:
        """What the group sizes divide."""
        return self.extents(arrays)["N" if self.ragged == "n" else "M"]

    def count_groups(self, arrays: Layouts) -> int:
        """Given the operands and the sizes, which it checks."""
        groups = self.extents(arrays)["G"]
        if self.groups not in (None, groups) or groups < 0:
            raise ValueError(f"num_groups is {self.groups}, which does not fit these operands")
        check_sizes(arrays, groups, self.group_offset)
        self._check_groups_of_operands(arrays, groups)
        return groups

    def resolve(self, arrays: Layouts) -> Self:
        groups, extents = self.count_groups(arrays), self.extents(arrays)
        quantize, bias = self.epilogue.quantize, self._axes(arrays)[3]
        quantize = quantize and replace(quantize, groups=groups, group_offset=self.group_offset)
        op = Product.resolve(
            replace(self, epilogue=self.epilogue._replace(quantize=quantize)), arrays
        )
        for name in ("alpha", "beta"):
            if name in arrays and arrays[name].size != 1:
                require_shape(arrays, name, (groups,), "one value, or one for each group")
        shape = tuple(extents[axis] for axis in bias)
        require_shape(arrays, "bias", shape, f"the shape [{', '.join(bias)}]")
        function = op.epilogue.function
        if self.ragged == "n" and (function.pairings or function.has_reductions or quantize):
            raise ValueError(
                'with ragged="n" the groups divide the columns, so the epilogue cannot pair them, '
                'reduce or quantize; compute the transposed product, with ragged="m"'
            )
        if "2" in bias and (function.pairing("acc") != "stacked" or op.storages[1].has_blocks):
            raise ValueError(
                "an rhs with an axis of two takes no block scales, and needs a gated activation or "
                "an epilogue that indexes that axis; otherwise merge it into the columns"
            )
        return replace(op, groups=groups)

    def _check_groups_of_operands(self, arrays: Layouts, groups: int) -> None:
        divided, counts = "N" if self.ragged == "n" else "M", self.check_operands(arrays)
        for name, storage, axes, own in zip(
            OPERANDS, self.storages, self._axes(arrays), counts, strict=False
        ):
            if storage.grouped and own != groups:
                raise ValueError(
                    f"{name} was quantized in {own} groups, but the product has {groups}; "
                    "quantize it with the product's group_sizes and group_offset"
                )
            if storage.is_ragged and axes[0] != divided:
                raise ValueError(
                    f"{name} was quantized in groups of rows, but the product's groups divide "
                    "its columns; quantize its transpose, and pass transpose_rhs=True"
                )

    def problem(self, builder: Builder, **options: Any) -> Problem:
        extents, (m, n, k) = self.extents(builder.views), _ROLES[self.ragged]
        if max(extents.values()) > MOST:
            raise UnsupportedError(f"a grouped product takes sizes up to 2^30; split {extents}")
        operands, all_axes = [], self._axes(builder.views)
        for name, storage, axes in zip(OPERANDS, self.storages, all_axes, strict=False):
            order = tuple(axes.index(axis) for axis in ("G", m, "2", n, k) if axis in axes)
            operand = Operand.of(builder, name, storage)
            index = builder.get(f"{name}_rows")
            operands.append(OrderedOperand(operand, order, int("G" in axes), 1, index))
            shares = not storage.has_blocks or (0 in storage.block and storage.column_axes > 1)
            if operand.scales and shares and not (storage.grouped or index):
                builder.note(f"{name} is scaled as one matrix, so its groups share scales")
        ragged = Ragged(
            builder["group_sizes"],
            builder.get("group_offset") or self.group_offset or 0,
            in_k=self.ragged == "k",
            tables=tuple(x.operand.table for x in operands if x.operand.table),
            transposed=self.ragged == "n",
        )
        lhs, rhs = operands[::-1] if ragged.transposed else operands
        lanes = (2,) * ("2" in all_axes[1])
        epilogue = self._epilogue(builder, (extents["G"], extents[m], *lanes, extents[n]))
        shape = extents["G"], extents[m], math.prod(epilogue.shape[2:]), extents[k]
        return Problem(lhs, rhs, epilogue, shape, ragged, **options)

    def _epilogue(self, builder: Builder, shape: Extents) -> EpilogueArguments:
        """Its arrays broadcast to [groups, M, N] of the Problem."""
        function, views = self.epilogue.function, builder.views
        names = {
            "c",
            "bias",
            *(x.name for x in function.loads),
            *(x.name for x in function.results),
        }

        def placed(name: str, view: View) -> View:
            if name in ("alpha", "beta"):
                return view.reshaped((view.size, 1, 1))
            if name in names and self.ragged == "n":
                return view.reshaped((1, 1, *view.shape)[-max(view.ndim, 2) :]).mT
            return view.reshaped((view.shape[0], 1, *view.shape[1:])) if name == "bias" else view

        views = {name: placed(name, view) for name, view in views.items()}
        arguments = self.epilogue.arguments(views, shape, 1, len(shape) - 2)
        return replace(arguments, ragged=self.ragged != "k")

    def labels(self, arrays: Layouts) -> dict[str, Labels]:
        """Groups of another shard are spare rows, which are zero and so add up."""
        divided = "N" if self.ragged == "n" else "M"
        extremes = {"max", "min"} & {each.reduction for each in self.epilogue.function.results}
        splits_groups = not (extremes or {"c", "lhs_table", "rhs_table"} & arrays.keys())
        uncut = divided + "2" + "G" * (not splits_groups)
        lhs, rhs, acc, bias = (
            tuple(None if axis in uncut else axis for axis in axes) for axes in self._axes(arrays)
        )
        stack = ("G" if splits_groups else None,) * (self.ragged != "k")
        labels = self.labels_from(arrays, lhs, rhs, acc=acc, bias=bias, stack=stack)
        for name in {"alpha", "beta"} & arrays.keys():
            if labels and splits_groups and arrays[name].size != 1:
                labels[name] = ("G",)
        return labels

    def on_shard(
        self, arrays: dict[str, Array], place: Callable[[str], tuple[Array, int]]
    ) -> tuple[Self, dict[str, Array]]:
        index, shards = place("G")
        if shards == 1:
            return self, arrays
        assert self.groups is not None
        groups, last = self.groups // shards, arrays["group_sizes"].size - self.groups
        offset = arrays["group_offset"].clip(0, last) if "group_offset" in arrays else 0
        offset = offset + (self.group_offset or 0) + index * groups
        return replace(self, groups=groups, group_offset=None), arrays | {"group_offset": offset}

    def typical_values(self, name: str, arrays: Layouts) -> HostArray | None:
        layout = arrays[name]
        if name == "group_offset":
            return np.zeros(1, layout.dtype.numpy)
        if name.endswith("_rows"):
            rows = max(arrays[name.removesuffix("_rows")].shape[0], 1)
            return np.random.default_rng(0).integers(0, rows, layout.size, np.int32)
        if name not in ("group_sizes", "lhs_table", "rhs_table"):
            return None
        sizes = typical_sizes(arrays["group_sizes"].size, self.ragged_extent(arrays))
        if name != "group_sizes":
            return span_table(
                sizes, self.group_offset or 0, groups_in(layout), sizes.sum(), GROUP_PADDING
            )
        return np.repeat(sizes, max(abs(layout.strides[0]), 1)).astype(layout.dtype.numpy)
