"""Quantizing a tensor, or what a norm or an activation makes of it, in one pass."""

from dataclasses import dataclass, replace
from typing import Self

from te_runtime.core.dtypes import WIDE, DType
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.expression import ON_AXIS, Expression, lane_shape, whole_shape
from te_runtime.core.grouping import padded_rows
from te_runtime.core.layout import Layout
from te_runtime.core.scaling import RECIPES, Recipe
from te_runtime.core.storage import Labels, Storage
from te_runtime.ops.groups.sizes import MOST, check_sizes
from te_runtime.ops.groups.table import table_layout
from te_runtime.ops.quantize.norm import check_norm, statistics
from te_runtime.ops.quantize.planner import QuantizePlanner
from te_runtime.plans.spec import Layouts, Op, axis_labels, require_dtype, require_scalar
from te_runtime.steps.program import Builder

_SIDES = ("rowwise", "colwise")
_OF_GROUP = ("scale", "may_recast", "scale_inv", "amax", "finite_amax", "colwise_amax")


@dataclass(frozen=True)
class Quantize(Op, kind="quantize"):
    """The values are x, or:

    - its norm, given "gamma", "rsigma" and for LayerNorm "mu" and "beta". With `norm`, which is
      for modes that need not measure, "rsigma" and "mu" are results instead;
    - a `function` of it, or of "grad" and it if that is an activation's gradient;
    - with "group_sizes", those of its rows that "x_rows" names.

    With "group_sizes", the last two may be multiplied by a column of "row_factors".

    With no `q_dtype` they become "out" if `rowwise`. Otherwise each copy that is asked for gives
    its codes and scales. Some modes must first measure the values. A call with `measure_only`
    does just that, so that shards can combine its results and pass them in under the same names.
    Under `recast`, measuring is the cast with the delayed "scale", into "first_rowwise" and
    "first_colwise".

    With `groups`, each matrix of a stack is quantized on its own or, given "group_sizes", each
    group of rows. Those also give "table", which says where they lie.
    """

    q_dtype: DType | None = None
    rowwise: bool = True
    colwise: bool = False
    flatten_axis: int = -1
    margin: float = 0.0
    power_of_two: bool = False
    mode: str = "current"
    hadamard: bool = False
    packs: bool = True  # 4-bit codes; format 1 has one in each byte
    groups: int | None = None
    group_offset: int | None = None  # an array of that name takes its place
    seed_by_group: bool = True  # whether each group has its own random numbers
    function: Expression | None = None
    norm: str | None = None  # "layernorm" or "rmsnorm"
    epsilon: float = 0.0
    zero_centered_gamma: bool = False
    column_sums: bool = False  # also give "sums", in float32
    with_amax: bool = True  # give "amax" also where the mode does not measure it
    measure_only: bool = False
    measured: bool = False  # whether such results are among the inputs
    recast: bool = False  # where "may_recast" is absent or not zero
    measurement: str = "finite_amax"  # or "amax": what scales follow

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.mode]

    @property
    def aliases(self) -> dict[str, str]:
        return {f"first_{side}": side for side in _SIDES}

    def resolve(self, arrays: Layouts) -> Self:
        if self.norm:
            check_norm(arrays)
        require_dtype(arrays, "x", WIDE)
        require_dtype(arrays, "grad", (arrays["x"].dtype,))
        require_scalar(arrays, "seed")
        if self.groups is None:
            require_scalar(arrays, "scale")
        else:
            self._check_groups(arrays)
        ndim = len(self.shape(arrays))
        if not -ndim <= self.flatten_axis < ndim:
            raise ValueError(f"flatten_axis is {self.flatten_axis}, but x has {ndim} axes")
        measured = self.measurement in arrays
        return replace(self, flatten_axis=self.flatten_axis % ndim, measured=measured)

    def _check_groups(self, arrays: Layouts) -> None:
        shape, groups = self.shape(arrays), self.count(arrays)
        require_dtype(arrays, "scale", (DType.F32,))
        if "group_sizes" in arrays:
            check_sizes(arrays, groups, self.group_offset)
            if max(padded_rows(shape[0], groups), groups) > MOST:
                raise UnsupportedError(f"groups take up to 2^30 rows when padded; split {shape}")
        if "scale" in arrays and arrays["scale"].shape != (groups,):
            raise ValueError(
                f"the delayed quantizer has {arrays['scale'].size} scale(s), but the tensor has "
                f"{groups} groups; create it with n_groups={groups} "
                "or, where experts are sharded, shard its state as they are"
            )

    def count(self, arrays: Layouts) -> int:
        """Of the groups, which is 1 for one matrix."""
        if self.groups is None:
            return 1
        return self.groups if "group_sizes" in arrays else arrays["x"].shape[0]

    def shape(self, arrays: Layouts) -> tuple[int, ...]:
        """Of the values."""
        if "x_rows" in arrays:
            return arrays["x_rows"].size, arrays["x"].shape[1]
        if self.function is None:
            return arrays["x"].shape
        acc = arrays.get("grad") or arrays["x"]
        base = lane_shape(acc.shape, self.function.pairing("acc"))
        return whole_shape(base, self.function.results[0].pairing)

    def storages(self, arrays: Layouts) -> dict[str, Storage]:
        """Of each copy that is asked for."""
        return self.storages_of(self.shape(arrays), ragged="group_sizes" in arrays)

    def storages_of(self, shape: tuple[int, ...], *, ragged: bool = False) -> dict[str, Storage]:
        """For values of that shape, whose rows any groups divide if they are `ragged`."""
        ndim, rows = len(shape), shape[0] if ragged else None
        if self.groups is None:
            split = self.flatten_axis % ndim
            rowwise = Storage.of(self.mode, column_axes=ndim - split)
            colwise = Storage.of(self.mode, column_axes=split, rotation=-split % ndim)
        else:
            rowwise = Storage.of(self.mode, grouped=True)._replace(rows=rows)  # may be symbolic
            colwise = rowwise._replace(transposed=True)
        both = {"rowwise": rowwise, "colwise": colwise._replace(hadamard=self.hadamard)}
        if self.packs and self.q_dtype and self.q_dtype.is_4_bit:
            both = {side: storage.packing(shape) for side, storage in both.items()}
        return {side: both[side] for side in _SIDES if getattr(self, side) and self.q_dtype}

    def measurements(self, arrays: Layouts) -> dict[str, Layout]:
        """What must be known of all the values before any is cast."""
        if not self.q_dtype or ("scale" in arrays and not self.recast) or self.recipe.is_local:
            return {}
        each, results = Layout.of((self.count(arrays),), DType.F32), self._all_results(arrays)
        wanted = {self.measurement: each}
        for side in self.storages(arrays):
            if self.recipe.block == (1, 0):
                wanted[f"{side}_line_amax"] = results[f"{side}_scales"]
            elif side == "colwise" and self.hadamard:
                wanted["colwise_amax"] = each
        return wanted

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        results = self._all_results(arrays)
        if not self.measure_only:
            return results
        first = self.measurements(arrays)
        if self.recast:
            first |= {a: results[b] for a, b in self.aliases.items() if b in results}
        return first | {n: results[n] for n in ("amax", "sums")[: 1 + self.recast] if n in results}

    def _all_results(self, arrays: Layouts) -> dict[str, Layout]:
        shape, groups, results = self.shape(arrays), self.count(arrays), {}
        each = Layout.of((groups,), DType.F32)
        if self.rowwise and not self.q_dtype:
            results["out"] = Layout.of(shape, arrays["x"].dtype)
        for side, storage in self.storages(arrays).items():
            assert self.q_dtype
            stored = storage.stored_shape(shape, groups)
            results[side] = Layout.of(storage.data_shape(stored), self.q_dtype.storage)
            if storage.has_blocks:
                scales = storage.scale_shape(stored, groups)
                results[f"{side}_scales"] = Layout.of(scales, self.recipe.scale_dtype)
            if self.recipe.two_level:
                results[f"{side}_tensor_scale"] = each
        if self.q_dtype and self.recipe.block == (0, 0):
            results["scale_inv"] = each
        if self.q_dtype and self.with_amax and not self.measured:
            results["amax"] = each
        if self.column_sums:
            columns = shape[self.flatten_axis :]
            results["sums"] = Layout.of((groups,) * (self.groups is not None) + columns, DType.F32)
        if self.norm:
            results |= statistics(arrays["x"], self.norm == "layernorm")
        return results | ({"table": table_layout(groups)} if "group_sizes" in arrays else {})

    def labels(self, arrays: Layouts) -> dict[str, Labels]:
        if not self.measure_only and self.measurements(arrays) and not self.measured:
            return {}  # each shard would measure only its own part
        shape, storages = self.shape(arrays), self.storages(arrays)
        own, scales = list(axis_labels("x", len(shape))), {}
        pairing = self.function and self.function.results[0].pairing
        if "group_sizes" in arrays:
            own[0] = None
        if pairing in ON_AXIS:
            own[-2] = None
        if self.norm or (self.function and self.function.pairings - {*ON_AXIS}):
            own[-1] = None
        for side, storage in storages.items():
            stored = storage.stored_shape(shape, self.count(arrays))
            kept, scales[side] = storage.labels(stored, storage.as_stored(tuple(own)))
            own = [label if label in kept else None for label in own]
        return self._labels_of_arrays(arrays, tuple(own), scales)

    def _labels_of_arrays(
        self, arrays: Layouts, own: Labels, scales: dict[str, Labels]
    ) -> dict[str, Labels]:
        """Given those of the values."""
        labels = {"x": own, "out": own, "sums": own[self.flatten_axis :]}
        labels |= {"mu": own[:-1], "rsigma": own[:-1], "gamma": own[-1:], "beta": own[-1:]}
        for side, storage in self.storages(arrays).items():
            labels[side] = labels[f"first_{side}"] = storage.as_stored(own)
            kept = tuple(label if label in own else None for label in scales[side])
            labels[f"{side}_scales"] = labels[f"{side}_line_amax"] = kept
        if self.groups is not None:
            names = (*_OF_GROUP, *(f"{side}_tensor_scale" for side in _SIDES))
            labels |= dict.fromkeys(names, own[:1]) | {"sums": (own[0], own[-1])}
        if self.function:
            base = own[:-2] + own[-1:] if self.function.results[0].pairing in ON_AXIS else own
            for name in {"x", "grad"} & arrays.keys():
                labels[name] = (*base[:-1], *[None] * (arrays[name].ndim - len(base)), base[-1])
        return labels

    def plan(self, builder: Builder, attempt: int) -> None:
        QuantizePlanner(self, builder).plan()
