"""The step of kernel.cu: its policies, parameters, tensor maps and shared memory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from te_runtime.core.arch import Arch
from te_runtime.core.encoding import encode
from te_runtime.core.layout import ceil_div, round_up
from te_runtime.ops.gemm.generate import generate
from te_runtime.ops.gemm.hopper.variants import (
    BLOCK_COLUMNS,
    COOPERATIVE,
    ONE_BLOCK,
    PING_PONG,
    Variant,
)
from te_runtime.ops.gemm.kernel import ProductKernel
from te_runtime.ops.gemm.problem import Matrices, Problem
from te_runtime.ops.groups.table import GroupTable
from te_runtime.ops.quantize.codes import block_shift
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Algorithm, Argument, Launch, TensorMaps, View, matrix_argument

LINE_BYTES = 128  # of one row in one k-block
CHUNK = 8  # the elements that a lane gathers at once
_THREADS = 384
_PANEL = 64
_WARP_SUBTILE_ROWS = 16
SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 512
_MAILBOX_BYTES = 256
_MOST_SCALE_SLOTS = 8
_SCALE_ROWS_AHEAD = 512  # the slots must hold this many rows' work, to cover a load's latency
_PAIRINGS = {
    "halves": "kHalves",
    "stacked": "kHalves",
    "interleaved": "kInterleaved",
    "pairs": "kInterleaved",
}


def pairing_of(problem: Problem) -> str:
    """A member of sm90/scales.cuh's `Pairing`."""
    return _PAIRINGS.get(problem.epilogue.function.pairing("acc") or "", "kNone")


def is_loadable(view: View) -> bool:
    """Whether TMA can read the view with its last axis innermost."""
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    forward = all(0 < stride * view.dtype.size < 1 << 40 for extent, stride in axes if extent > 1)
    return view.has_dense_rows and view.row_alignment >= 16 and forward


def loadable(builder: Builder, data: View) -> View:
    """[batch, rows, K] as it is, or else a copy."""
    if is_loadable(data):
        return data
    why = f"{'FP8' if data.dtype.is_fp8 else 'TMA'} needs K contiguous, in rows aligned to 16 bytes"
    padded = (*data.shape[:2], round_up(data.shape[2], 16))
    return builder.stage(data, data.shape, why, padded=padded).slice(2, 0, data.shape[2])


def _with_origin_axis(view: View) -> View:
    """[1, K, lines] as [origin, K, lines], where `origin` is added to k."""
    _, k, lines = view.shape
    stride = view.strides[1] if k > 1 else 16
    return replace(view, shape=(k, k, lines), strides=(stride, stride, 1))


def scales_argument(operand: Matrices) -> Argument:
    return (matrix_argument(operand.scales), min(block_shift(operand.block[0]), 31))


@dataclass(frozen=True)
class HopperProduct(ProductKernel):
    fast_accum: bool
    pairing: str
    counter: View | None = None
    variant: Variant = COOPERATIVE[0]
    sm_count: int = 0  # how many SMs to use, where some are left to a transfer
    is_second_run: bool = False

    def __str__(self) -> str:
        again = "if the delayed scale is badly off, again, " * self.is_second_run
        return f"{again}hopper kernel: {self.summary}{self._accumulation}"

    @property
    def _accumulation(self) -> str:
        if not self.lhs.data.dtype.is_fp8:
            return ""
        promoted = f", {'scaled and ' * self._block_scales}promoted to float32 every {LINE_BYTES}"
        return promoted if self.promotes else ", fast accumulation"

    @property
    def _block_scales(self) -> bool:
        return bool(self.lhs.block[1] or self.rhs.block[1])

    @property
    def promotes(self) -> bool:
        return self.lhs.data.dtype.is_fp8 and (self._block_scales or not self.fast_accum)

    @property
    def _out(self) -> View:
        out = self.epilogue.out
        return out if self.table.tiles_each else out.slice(0, 0, 1)

    @property
    def _fits_tma_store(self) -> bool:
        epilogue, bias = self.epilogue, self.epilogue.view("bias")
        if epilogue.name or epilogue.view("c") or (bias and bias.strides[1]):
            return False
        return is_loadable(self._out) and self.mnk[1] % 8 == 0 and self._out.dtype.size == 2

    @property
    def _exchanges(self) -> bool:
        """Whether a block of the result's scales spans the cluster."""
        return (
            bool(self.epilogue.cast and self.epilogue.cast.has_blocks) and self.pairing != "kNone"
        )

    @property
    def _measures_tiles(self) -> bool:
        return bool(self.epilogue.cast and self.epilogue.cast.is_tall)

    @property
    def _store(self) -> str:
        if self.variant.ping_pong or not self._fits_tma_store:
            return "FusedStore"
        return "ImmediateStore" if self.promotes else "DeferredStore"

    @property
    def _stores_by_tma(self) -> bool:
        return self._store in ("ImmediateStore", "DeferredStore")

    @property
    def _mainloop(self) -> str:
        return f"{'Promoting' * self.promotes}Mainloop"

    @property
    def choices(self) -> tuple[Variant, ...]:
        """The default first. Only ping-pong hides a store that does not go by TMA."""
        if self._measures_tiles:
            return (ONE_BLOCK._replace(ping_pong=int(not self.promotes)),)
        if any(result.reduces_rows for result in self.epilogue.expression.results):
            return (COOPERATIVE if self.promotes else PING_PONG)[:1]  # tiles fix their order
        if self.promotes:
            return tuple(each for each in COOPERATIVE if each.cluster > self._exchanges)
        if self.lhs.row_index:  # two blocks share its panels, or its rows: at most 24 for a lane
            paired = tuple(each for each in COOPERATIVE if each.cluster == 2)
            if self.ragged_k:
                return paired
            return PING_PONG[::-1] if self.epilogue.view("aux") else PING_PONG  # or it would spill
        if self._fits_tma_store:
            return COOPERATIVE + PING_PONG[:1]
        return PING_PONG + (() if self.epilogue.name else COOPERATIVE)

    @property
    def variants(self) -> tuple[Algorithm, ...]:
        return tuple(variant.algorithm for variant in self.choices)

    def configured(self, config: Mapping[str, int]) -> Self:
        variant = Variant(**config)
        return replace(self, variant=variant) if variant in self.choices else self

    @property
    def tuning_key(self) -> str:
        """Stored tunings hold this text, so it never changes for a problem."""
        (m, n, k), epilogue = self.mnk, self.epilogue
        axis = "depth" if self.ragged_k else "rows" if self.table.view else "batch"
        terms = "".join(f" + {name}" for name in ("c", "bias") if epilogue.view(name))
        problem = f"{self.table.count} groups of {axis}, rows={m} columns={n} depth={k}"
        kernel = f"hopper kernel: {problem}, {self.dtypes} -> {epilogue.out.dtype}{terms}"
        key = {
            "kernel": kernel + self._accumulation,
            "operands": [[view.shape, view.strides[1:]] for view in self._loaded],
            "staged": self._fits_tma_store,
        }
        key |= {"gathers": self._gathered_name} if self._gathered_name else {}
        results = [str(views[0].dtype) for views in epilogue.outputs]
        key |= {"epilogue": [encode(epilogue.expression), results]} if epilogue.name else {}
        return json.dumps(key)

    @property
    def _gathered_name(self) -> str | None:
        return "lhs" if self.lhs.row_index else "rhs" if self.rhs.row_index else None

    @property
    def _gathered_rows(self) -> Argument:
        """As sm90/gatherer.cuh has them."""
        for operand, view in zip((self.lhs, self.rhs), self._loaded, strict=True):
            if operand.row_index:
                stride = view.strides[1] * (view.shape[1] > 1)
                return (view, view.shape[2] // CHUNK, stride // CHUNK, operand.row_index)
        return (None, 0, 0, None)

    def _is_k_major(self, operand: Matrices) -> bool:
        return operand.data.dtype.is_fp8 or (is_loadable(operand.data) and not self.ragged_k)

    @property
    def _loaded(self) -> list[View]:
        """The operands with their contiguous axis last."""
        return [x.data if self._is_k_major(x) else x.data.mT for x in (self.lhs, self.rhs)]

    @property
    def _granularity(self) -> int:
        """Of a tile's rows."""
        if self.promotes:
            return 64 if self._stores_by_tma else 128
        if self._measures_tiles or not self._is_k_major(self.lhs):
            return self.variant.tile_rows
        return 32 if self.variant.ping_pong else 16

    @property
    def _load_granularity(self) -> int:
        return 32

    @property
    def _block_k(self) -> int:
        return LINE_BYTES // self.lhs.data.dtype.size

    @property
    def _rhs_line(self) -> int:
        """How many elements of rhs's data a k-block takes from a row."""
        return self._block_k

    @property
    def _rhs_scales(self) -> Argument:
        return scales_argument(self.rhs)

    @property
    def _splits(self) -> int:
        return 1

    @property
    def _split_extents(self) -> tuple[int, int]:
        """The length of K's parts, and the stride of their partial sums."""
        return self.mnk[2], 0

    def tiles(self, arch: Arch) -> GroupTable:
        """The table for this variant."""
        (m, n, _), table = self.mnk, self.table
        if table.view:
            return replace(table, tiles_each=ceil_div(m, self.variant.tile_rows) * self.ragged_k)
        shape, sm_count = (table.count * self._splits, m, n), self.sm_count or arch.sm_count
        return replace(table, tiles_each=self.variant.row_tiles(shape, self._granularity, sm_count))

    def _maps(self) -> list[TensorMaps]:
        """Of lhs, rhs and out. The kernel takes the last even where it has no use for it."""
        k, tile_rows = LINE_BYTES // self.lhs.data.dtype.size, self.variant.tile_rows
        heights = range(self._load_granularity, tile_rows + 1, self._load_granularity)
        lhs_boxes = tuple((1, height // self.variant.cluster, k) for height in heights)
        rhs_boxes = ((1, _PANEL if self.pairing == "kHalves" else BLOCK_COLUMNS, self._rhs_line),)
        maps = [
            TensorMaps(view, boxes)
            if self._is_k_major(operand)
            else TensorMaps(
                _with_origin_axis(view) if self.ragged_k else view, ((1, _PANEL, _PANEL),)
            )
            for operand, view, boxes in zip(
                (self.lhs, self.rhs), self._loaded, (lhs_boxes, rhs_boxes), strict=True
            )
        ]
        out = TensorMaps(self._out, ((1, _WARP_SUBTILE_ROWS, _PANEL),))
        return [*maps, out if self._stores_by_tma else maps[1]]

    def _types(self) -> dict[str, object]:
        lhs, rhs = self.lhs.data.dtype, self.rhs.data.dtype
        return {"Lhs": lhs, "Rhs": rhs, "RhsScales": "OperandScales"}

    def _parameters(self) -> dict[str, int]:
        variant, columns = self.variant, self.rhs.block[0]
        by_row = bool(self.lhs.block[0])
        halves = bool(columns) and self.pairing == "kHalves"
        by_column = columns == 1 or (halves and self.mnk[1] % BLOCK_COLUMNS > 0)
        return {
            "kTileRows": variant.tile_rows,
            "kGranularity": self._granularity,
            "kLoadGranularity": self._load_granularity,
            "kBlockK": self._block_k,
            "kRhsLineBytes": self._rhs_line * self.rhs.data.dtype.size,
            "kQueueSlots": 2,
            "kLeavesRoom": False,
            "kProducerRegisters": 56 if self._gathered_name and variant.ping_pong else 40,
            "kDecodes": False,
            # Beside an epilogue that reads a matrix, gathered rows would otherwise come too late.
            "kPrefetchesRows": bool(self.epilogue.view("aux")),
            "kClusterSize": variant.cluster,
            "kPingPong": bool(variant.ping_pong),
            "kSwapAb": not self.promotes,
            "kRaggedK": self.ragged_k,
            "kBatched": not self.table.view and self.table.count > 1,
            "kLhsKMajor": self._is_k_major(self.lhs),
            "kRhsKMajor": self._is_k_major(self.rhs),
            "kGathersLhs": bool(self.lhs.row_index),
            "kGathersRhs": bool(self.rhs.row_index),
            "kBlockScales": self._block_scales,  # they change along K
            "kRowScales": by_row,  # they differ among a tile's rows
            "kColumnScales": by_column,
            "kHalfScales": halves and not by_column,  # each half of a tile's columns has one
            "kCasts": bool(self.epilogue.cast),
            "kMeasuresTiles": self._measures_tiles,
            "kExchanges": self._exchanges,
        } | self._shared_memory(by_row, by_column)

    def _shared_memory(self, by_row: bool, by_column: bool) -> dict[str, int]:
        """Stages take all that the stores and the least number of scale slots leave."""
        rows, staging = self.variant.tile_rows, (32 if self.variant.ping_pong else 16) * 1024
        stage, fixed = (rows + BLOCK_COLUMNS) * LINE_BYTES, 2 * staging + BARRIER_BYTES
        fixed += _MAILBOX_BYTES * self._exchanges
        slot = 4 * ((rows if by_row else 4) + (BLOCK_COLUMNS if by_column else 4))
        slots = _SCALE_ROWS_AHEAD // rows if self._block_scales else 1 + self.variant.ping_pong
        stages, spare = divmod(SHARED_BYTES - fixed - slots * slot, stage)
        if self._block_scales:  # two warps fill them in turn
            slots = min((slots + spare // slot) // 2 * 2, _MOST_SCALE_SLOTS)
        return {
            "kStages": stages,
            "kScaleSlots": slots,
            "kStagingBytes": staging,
            "kSharedBytes": round_up(fixed + stages * stage + slots * slot, 1024),
        }

    def launch(self, arch: Arch) -> Launch:
        if self._store == "FusedStore":
            (code, epilogue), epilogue_type = generate(self.epilogue), "Generated"
        else:
            code, (epilogue_type, epilogue) = "", self.epilogue.linear
        parameters, table, cluster = self._parameters(), self.tiles(arch), self.variant.cluster
        lines = [
            *(f"using {name} = {meaning};" for name, meaning in self._types().items()),
            f"using Epilogue = {epilogue_type};",
            f"static constexpr Pairing kPairing = Pairing::{self.pairing};",
            *(
                f"static constexpr {type(value).__name__} {name} = {json.dumps(value)};"
                for name, value in parameters.items()
            ),
        ]
        across = ceil_div(self.mnk[1], BLOCK_COLUMNS * cluster) * self._splits
        clusters = self.variant.clusters(self.sm_count or arch.sm_count)
        return Launch(
            Path(__file__).with_suffix(".cu"),
            f"hopper_gemm<Config<Parameters>, {self._mainloop}, {self._store}>",
            blocks=min(table.most_tiles(self.variant.tile_rows) * across, clusters) * cluster,
            threads=_THREADS,
            arguments=(
                *self._maps(),
                epilogue,
                scales_argument(self.lhs),
                self._rhs_scales,
                table.argument,
                (*self.mnk, self.variant.band, self._splits, *self._split_extents),
                self.counter,
                self._gathered_rows,
            ),
            shared_bytes=parameters["kSharedBytes"],
            pdl=True,
            generated=code + "\nstruct Parameters {\n  " + "\n  ".join(lines) + "\n};\n",
        )
