"""The "hopper" implementation: hopper.cu, its tile variants, and what it declines."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.layout import ceil_div, round_up
from te_runtime.ops.grouped.problem import Problem
from te_runtime.ops.grouped.schedule import add_schedule, most_tiles
from te_runtime.steps.program import Builder
from te_runtime.steps.spans import spans, table_argument
from te_runtime.steps.step import (
    Algorithm,
    Argument,
    Kernel,
    Launch,
    Memory,
    TensorMaps,
    View,
    instantiate,
)

# These mirror hopper.cu and its headers.
_THREADS = 384
BLOCK_COLUMNS = 128
_LINE_BYTES = 128
_PANEL = 64
_STRIP_ROWS = 16
_LOAD_GRAIN = 32
_FIXED_SHARED_BYTES = 2 * 2 * 64 * _LINE_BYTES + 512  # the epilogue's staging, and barriers
FREE_BYTES = 227 * 1024 - _FIXED_SHARED_BYTES


class Pipeline(NamedTuple):
    stages: int
    format: str = "Wide"
    scale_bytes: int = 0


def variant(tile_rows: int, cluster: int, band: int) -> Algorithm:
    config = {"tile_rows": tile_rows, "cluster": cluster, "band": band}
    return Algorithm(f"hopper {tile_rows}x{BLOCK_COLUMNS} cluster={cluster} band={band}", config)


# The first is the default for every shape, so that a new row count compiles nothing.
VARIANTS = (
    variant(256, 2, 8),
    variant(256, 2, 16),
    variant(256, 2, 4),
    variant(256, 1, 8),
    variant(128, 2, 16),
    variant(128, 1, 16),
)


def is_loadable(view: View) -> bool:
    """Whether TMA can read the view with its last axis innermost."""
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    forward = all(0 < stride * view.dtype.size < 1 << 40 for extent, stride in axes if extent > 1)
    return view.has_dense_rows and view.row_alignment >= 16 and forward


def _as_loaded(problem: Problem) -> tuple[View, View]:
    """The operands with the axis that the kernel needs contiguous last, and shared ones once."""
    lhs, rhs = problem.lhs.slice(0, 0, 1), problem.rhs
    if problem.ragged_depth:
        return lhs.mT, rhs.slice(0, 0, 1).mT
    return lhs, rhs if is_loadable(rhs) else rhs.mT


def refusal(problem: Problem, arch: Arch) -> str | None:
    if reason := arch.wgmma_refusal():
        return reason
    if problem.lhs.dtype is DType.F32:
        return "it multiplies bf16 and f16 only"
    for view in _as_loaded(problem):
        if not is_loadable(view):
            return f"TMA needs {view.buffer}'s rows contiguous, in order and aligned to 16 bytes"
    return None


def plan(builder: Builder, problem: Problem, offset: int) -> None:
    config = VARIANTS[0].config
    schedule = add_schedule(builder, problem, offset, config["tile_rows"])
    builder.add(HopperProduct(problem, schedule.table, schedule.counter, *config.values()))


def _with_origin_axis(view: View) -> View:
    """[1, depth, lines] as [origin, depth, lines], where `origin` is added to the depth."""
    _, depth, lines = view.shape
    stride = view.strides[1] if depth > 1 else 16
    return replace(view, shape=(depth, depth, lines), strides=(stride, stride, 1))


@dataclass(frozen=True)
class HopperProduct(Kernel):
    problem: Problem
    table: View
    counter: View
    tile_rows: int
    cluster: int
    band: int

    def __str__(self) -> str:
        return f"hopper kernel: {self.problem}"

    @property
    def variants(self) -> tuple[Algorithm, ...]:
        return VARIANTS

    def configured(self, config: Mapping[str, int]) -> Self:
        return replace(
            self, tile_rows=config["tile_rows"], cluster=config["cluster"], band=config["band"]
        )

    @property
    def tuning_key(self) -> str:
        operands = [[view.shape, view.strides[1:]] for view in self._operands]
        return json.dumps({"kernel": str(self), "operands": operands, "staged": self._staged})

    @property
    def _operands(self) -> tuple[View, View]:
        return _as_loaded(self.problem)

    @property
    def _out(self) -> View:
        out = self.problem.out
        return out if self.problem.ragged_depth else out.slice(0, 0, 1)

    @property
    def _stage_bytes(self) -> int:
        return (self.tile_rows + BLOCK_COLUMNS) * _LINE_BYTES

    @property
    def _staged(self) -> bool:
        """Whether the output can leave through shared memory."""
        p = self.problem
        packed = is_loadable(self._out) and p.columns % 8 == 0
        return packed and p.out.dtype.size == 2 and not p.c and not (p.bias and p.bias.strides[1])

    def interpret(self, memory: Memory) -> None:
        for group, ragged in spans(memory, self.table):
            self.problem.multiply(memory, group, ragged)

    def _maps(self) -> tuple[TensorMaps, TensorMaps, bool]:
        """The operands' tensor maps, and whether rhs has its depth contiguous."""
        lhs, rhs = self._operands
        panel = ((1, _PANEL, _PANEL),)
        if self.problem.ragged_depth:
            return (
                TensorMaps(_with_origin_axis(lhs), panel),
                TensorMaps(_with_origin_axis(rhs), panel),
                False,
            )
        lhs_maps, rhs_maps = self._depth_major_maps(lhs, rhs)
        depth_major = rhs is self.problem.rhs
        return lhs_maps, rhs_maps if depth_major else TensorMaps(rhs, panel), depth_major

    def _depth_major_maps(self, lhs: View, rhs: View) -> tuple[TensorMaps, TensorMaps]:
        step = _LINE_BYTES // lhs.dtype.size
        heights = range(_LOAD_GRAIN, self.tile_rows + 1, _LOAD_GRAIN)
        shares = tuple((1, height // self.cluster, step) for height in heights)
        return TensorMaps(lhs, shares), TensorMaps(rhs, ((1, BLOCK_COLUMNS, step),))

    def _pipeline(self) -> Pipeline:
        return Pipeline(FREE_BYTES // self._stage_bytes)

    def _terms(self) -> tuple[str, Argument]:
        return instantiate("Terms", *self.problem.term_dtypes), self.problem.terms_argument

    def launch(self, arch: Arch) -> Launch:
        p, pipeline = self.problem, self._pipeline()
        (lhs, rhs, rhs_depth_major), (terms_type, terms) = self._maps(), self._terms()
        config = instantiate(
            "Config",
            *(p.lhs.dtype, self.tile_rows, self.cluster, pipeline.stages),
            *(p.ragged_depth, rhs_depth_major, self._staged, pipeline.format),
        )
        shared = pipeline.stages * self._stage_bytes + pipeline.scale_bytes + _FIXED_SHARED_BYTES
        tiles = most_tiles(p, self.tile_rows) * ceil_div(p.columns, BLOCK_COLUMNS * self.cluster)
        # The kernel takes a map of the output even where it uses none.
        out = TensorMaps(self._out, ((1, _STRIP_ROWS, _PANEL),)) if self._staged else rhs
        extents = (p.rows, p.columns, p.depth, self.band)
        return Launch(
            Path(__file__).with_suffix(".cu"),
            instantiate("hopper_grouped", config, terms_type),
            blocks=min(tiles, arch.sm_count // self.cluster) * self.cluster,
            threads=_THREADS,
            arguments=(lhs, rhs, out, terms, table_argument(self.table), extents, self.counter),
            shared_bytes=round_up(shared, 1024),
            starts_early=True,
        )
