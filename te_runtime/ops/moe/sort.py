"""Sorting the tokens' choices by expert, and the steps of sort.cu."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import WIDE, DType, HostArray
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.layout import Layout, ceil_div, round_up
from te_runtime.ops.groups.schedule import integers_argument
from te_runtime.ops.groups.sizes import MOST
from te_runtime.ops.groups.table import SPARE
from te_runtime.plans.spec import Layouts, Op, require_dtype, require_shape
from te_runtime.steps.program import Builder
from te_runtime.steps.step import (
    Argument,
    Kernel,
    Launch,
    Memory,
    View,
    instantiate,
    matrix_argument,
)

MOST_GROUPS = 4096

_SOURCE = Path(__file__).with_suffix(".cu")
_SHARED_WORDS = 16 * 1024
_MOST_WARPS = 32
_MOST_BLOCKS = 64  # each reads the counts of all
_FOR_ONE_BLOCK = 4096  # so few choices are not worth a second launch


@dataclass(frozen=True)
class Sort(Op, kind="sort_choices"):
    """Gives each choice of "experts" a row, in order of expert and then of token.

    The `groups` experts from `group_offset` on are local. Choices of any other id come last.
    "places" has each choice's row, or -1 for those. "tokens", "row_groups" and "row_weights" say
    what each row is.
    """

    groups: int
    group_offset: int | None = None  # an array of that name takes its place

    def resolve(self, arrays: Layouts) -> Self:
        for name in ("experts", "group_offset"):
            require_dtype(arrays, name, (DType.I32, DType.I64))
        require_dtype(arrays, "weights", WIDE)
        require_shape(arrays, "weights", arrays["experts"].shape, "the shape of experts")
        if "group_offset" in arrays and arrays["group_offset"].size != 1:
            raise ValueError(f"group_offset is {arrays['group_offset']}; it must hold one value")
        if not 0 <= (self.group_offset or 0) <= MOST:
            raise ValueError(f"group_offset is {self.group_offset}; it must be an expert's id")
        if self.groups > MOST_GROUPS or arrays["experts"].size > MOST:
            raise UnsupportedError(
                f"a device takes up to {MOST_GROUPS} experts and 2^30 choices, not {self.groups} "
                f"and {arrays['experts'].size}; divide them among devices or calls"
            )
        return self

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        experts = arrays["experts"]
        rows = Layout.of((experts.size,), DType.I32)
        return {
            "group_sizes": Layout.of((self.groups,), DType.I32),
            "places": Layout.of(experts.shape, DType.I32),
            "tokens": rows,
            "row_groups": rows,
            "row_weights": Layout.of((experts.size, 1), DType.F32),
        }

    def plan(self, builder: Builder, attempt: int) -> None:
        offset = builder.get("group_offset") or self.group_offset or 0
        choices, counts = _Choices(builder["experts"], self.groups, offset), None
        if choices.blocks > 1:
            counts = builder.scratch("counts", (choices.blocks, self.groups + 1), DType.I32)
            builder.add(CountChoices(choices, counts))
        results = tuple(builder[name] for name in self.results(builder.views))
        builder.add(PlaceChoices(choices, counts, builder["weights"], results))


@dataclass(frozen=True)
class _Choices:
    experts: View
    groups: int
    offset: int | View

    @property
    def warps(self) -> int:
        """Shared memory holds a row of buckets for each, and two more."""
        return min(_SHARED_WORDS // (self.groups + 1) - 2, _MOST_WARPS)

    @property
    def blocks(self) -> int:
        count = self.experts.size
        return 1 if count <= _FOR_ONE_BLOCK else min(ceil_div(count, 32 * self.warps), _MOST_BLOCKS)

    @property
    def per_warp(self) -> int:
        return round_up(ceil_div(self.experts.size, self.blocks * self.warps), 32)

    def buckets(self, memory: Memory) -> HostArray:
        offset = memory[self.offset].item() if isinstance(self.offset, View) else self.offset
        ids = memory[self.experts].astype(np.int64).ravel()
        is_local = (ids >= max(offset, 0)) & (ids < offset + self.groups)
        return np.where(is_local, ids - offset, self.groups)

    def launch(self, entry: str, *arguments: Argument) -> Launch:
        experts, on_device = self.experts, self.offset if isinstance(self.offset, View) else None
        offset = integers_argument(on_device), 0 if on_device else self.offset
        sizes = experts.size, experts.shape[1], self.groups
        choices = (matrix_argument(experts), *sizes, *offset, self.per_warp)
        threads, shared_bytes = 32 * self.warps, 4 * _SHARED_WORDS
        return Launch(
            _SOURCE, entry, self.blocks, threads, (choices, *arguments), shared_bytes, pdl=True
        )


@dataclass(frozen=True)
class CountChoices(Kernel):
    choices: _Choices
    target: View

    def __str__(self) -> str:
        return f"count {self.choices.experts} by block -> {self.target}"

    def interpret(self, memory: Memory) -> None:
        buckets, counts = self.choices.buckets(memory), memory[self.target]
        counts[...] = 0
        blocks = np.arange(buckets.size) // (self.choices.per_warp * self.choices.warps)
        np.add.at(counts, (blocks, buckets), 1)

    def launch(self, arch: Arch) -> Launch:
        entry = instantiate("count_choices", self.choices.experts.dtype)
        return self.choices.launch(entry, self.target)


@dataclass(frozen=True)
class PlaceChoices(Kernel):
    choices: _Choices
    counts: View | None
    weights: View
    target: tuple[View, ...]  # the results of `Sort`

    def __str__(self) -> str:
        return f"sort {self.choices.experts} into {self.choices.groups} groups"

    def interpret(self, memory: Memory) -> None:
        sizes, places, tokens, groups, weights = (memory[view] for view in self.target)
        buckets, count = self.choices.buckets(memory), self.choices.groups
        order, is_local = np.argsort(buckets, kind="stable"), buckets < count
        sizes[...] = np.bincount(buckets, minlength=count)[:count]
        places[...] = np.where(is_local, np.argsort(order), -1).reshape(places.shape)
        tokens[...] = order // max(places.shape[1], 1)
        groups[...] = np.where(is_local, buckets, SPARE)[order]
        weights[:, 0] = np.where(is_local, memory.load(self.weights).ravel(), 0)[order]

    def launch(self, arch: Arch) -> Launch:
        entry = instantiate("place_choices", self.choices.experts.dtype, self.weights.dtype)
        return self.choices.launch(entry, self.counts, matrix_argument(self.weights), self.target)
