"""The step of kernel.cu with DecodingMainloop: 16-bit activations by narrow weights."""

import json
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from te_runtime.core.dtypes import DType, HostArray, unpack_nibbles
from te_runtime.core.layout import ceil_div, round_up
from te_runtime.ops.gemm.hopper.kernel import (
    BARRIER_BYTES,
    LINE_BYTES,
    SHARED_BYTES,
    HopperProduct,
    scales_argument,
)
from te_runtime.ops.gemm.hopper.variants import BLOCK_COLUMNS, DECODING, Variant
from te_runtime.ops.gemm.problem import Matrices
from te_runtime.ops.groups.table import Span
from te_runtime.ops.quantize.codes import DEFAULT_ZEROS, block_shift
from te_runtime.steps.matmul import host_product
from te_runtime.steps.step import Argument, Memory, View, instantiate, matrix_argument

SLICE_K = 16  # of one instruction
_MOST_BLOCK_K = 256
_MOST_SCALE_K = 128
_BATCH_K = 64
_MOST_PROMOTED_ROWS = 128
_LEAST_PROMOTED_K = 32  # for speed: with less, each instruction would be waited for alone
_MOST_STAGES = 12
_MOST_LOADS = 8  # of one row's scales and zero points, for a stage
_TABLE_BYTES = 32 * 1024
_WIDE_SCALES = DType.F16, DType.F32  # which bf16 cannot hold
SHORT = 64  # the most rows of a tile that spends longer decoding than multiplying


class WeightFormat(NamedTuple):
    code: DType
    activations: DType
    scale: DType | None  # of blocks that divide K
    scales_accumulator: bool = False  # or else the decoded weights

    @property
    def may_overflow(self) -> bool:
        """Whether the scaled codes may lie outside the activations' range."""
        return self.activations is DType.F16 and self.scale not in (None, DType.E4M3)

    def has_cheaper_accumulator(self, block: int, rows: float) -> bool:
        """Whether scaling that many rows' sums costs a lane no more than scaling a block."""
        length = math.gcd(block, _MOST_SCALE_K)
        instructions = length // 4 * (2 if self.scale in _WIDE_SCALES else 1)
        return length >= _LEAST_PROMOTED_K and rows / 2 <= instructions

    @property
    def has_wide_scales(self) -> bool:
        return self.scales_accumulator or self.scale in _WIDE_SCALES

    def scaled(self, codes: HostArray, scales: HostArray) -> HostArray:
        """As the kernel has it, in which a wide scale is the sum of two values of 16 bits."""

        def rounded(values: HostArray) -> HostArray:
            return self.activations.round(values).astype(np.float32)

        if self.scales_accumulator:
            return codes * scales
        high = rounded(scales)
        low = rounded(codes * rounded(scales - high)) if self.has_wide_scales else 0
        return rounded(codes * high + low)

    def block_k(self, variant: Variant) -> int:
        """A stage has at most a line of each row's weights, and 32 KiB of activations."""
        return min(LINE_BYTES << self.code.is_4_bit, 128 * LINE_BYTES // variant.tile_rows)

    @property
    def variants(self) -> tuple[Variant, ...]:
        most = _MOST_PROMOTED_ROWS if self.scales_accumulator else math.inf
        return tuple(variant for variant in DECODING if variant.tile_rows <= most)


def granularity(variant: Variant) -> int:
    return 16 if variant.tile_rows <= SHORT else 32


def split_k(k: int, splits: int) -> int:
    """The length of K's parts, which is whole k-blocks in every variant."""
    return round_up(ceil_div(k, splits), _MOST_BLOCK_K)


@dataclass(frozen=True, kw_only=True)
class DecodingProduct(HopperProduct):
    """`rhs` has bytes, and only the scales that change along K."""

    written = ("epilogue", "partials")

    format: WeightFormat
    zero_points: View | None
    factors: Matrices  # whose scales hold for the whole of K
    partials: View | None  # of a split K, one after another. The first is the epilogue's result
    planned_variant: Variant

    @property
    def dtypes(self) -> str:
        return f"{self.format.activations} x {self.format.code}"

    @property
    def _splits(self) -> int:
        return self.partials.shape[0] if self.partials else 1

    @property
    def _accumulation(self) -> str:
        parts = f", K split in {self._splits}" * bool(self.partials)
        sums = ", scaling each block's sum" * self.format.scales_accumulator
        return f", decoding {self.rhs.data.buffer} in registers{sums}{parts}"

    @property
    def choices(self) -> tuple[Variant, ...]:
        """Without a counter, the table of groups keeps the height that it was planned with."""
        others = self.format.variants * bool(self.counter or not self.table.view)
        return tuple(dict.fromkeys((self.planned_variant, *others)))

    @property
    def tuning_key(self) -> str:
        weights = [str(self.format.scale), self.rhs.block, bool(self.zero_points)]
        return json.dumps([super().tuning_key, weights])

    def _is_k_major(self, operand: Matrices) -> bool:
        return True

    @property
    def _granularity(self) -> int:
        return granularity(self.variant)

    @property
    def _load_granularity(self) -> int:
        return self._granularity

    @property
    def _block_k(self) -> int:
        """Less than the most, where a warp could not hold all the stage's scales in registers."""
        most = self.format.block_k(self.variant)
        loads = most // self._scale_k_in(most) // self._scale_run_in(most) << bool(self.zero_points)
        return min(most, _MOST_SCALE_K) if loads > _MOST_LOADS else most

    @property
    def _rhs_line(self) -> int:
        return self._block_k >> self.format.code.is_4_bit

    def _scale_k_in(self, block_k: int) -> int:
        """How much of the sum is sure to share a scale."""
        length = self.rhs.block[1] if self.rhs.block[1] < self.mnk[2] else 0
        return math.gcd(length, _MOST_SCALE_K, block_k)

    def _scale_run_in(self, block_k: int) -> int:
        """How many neighbouring scales, and zero points, one aligned load of a word can bring."""
        scale_k = self._scale_k_in(block_k)
        run = block_k // scale_k if self.rhs.block[1] == scale_k else 1
        for view in filter(None, (self.rhs.scales, self.zero_points)):
            aligned = min(view.row_alignment, 4) // view.dtype.size if view.has_dense_rows else 1
            run = math.gcd(run, aligned, view.shape[2])
        return run

    @property
    def _batch_k(self) -> int:
        """Only the shortest tile has registers for a second accumulator, or a longer batch."""
        is_shortest = self.variant.tile_rows == DECODING[0].tile_rows
        if self.format.scales_accumulator:
            return min(_BATCH_K, self._scale_k_in(self._block_k) * (2 if is_shortest else 1))
        return 2 * _BATCH_K if is_shortest and self.format.scale is DType.E4M3 else _BATCH_K

    @property
    def _look_ups(self) -> int:
        """Of each four pairs, how many come from the table. MXFP4's cost most to compute."""
        code, is_short = self.format.code, self.variant.tile_rows <= SHORT
        if code is DType.E2M1:
            return 3 if is_short and self.format.scale is DType.E8M0 else 2
        return 2 if code is DType.I4 and is_short and not self.zero_points else 0

    @property
    def _store(self) -> str:
        """The stores round a bias differently, so batch invariance keeps to one."""
        if self.epilogue.name or self.epilogue.out.dtype.is_fp8 or self.batch_invariant:
            return "FusedStore"
        if self.partials or self.variant.tile_rows <= SHORT:
            return "DirectStore"
        return "DeferredStore" if self._fits_tma_store else "FusedStore"

    @property
    def _mainloop(self) -> str:
        return "DecodingMainloop"

    def _types(self) -> dict[str, object]:
        code, scale = self.format.code, self.format.scale or DType.F32
        zero = DType.I8 if code is DType.I8 else DType.U8
        return {
            "Lhs": self.format.activations,
            "Rhs": "u4" if code is DType.I4 else code,
            "Scale": scale,
            "Zero": zero,
            "RhsScales": instantiate("WeightScales", scale, zero),
        }

    @property
    def _rhs_scales(self) -> Argument:
        blocks = map(matrix_argument, (self.rhs.scales, self.zero_points))
        length = min(self.rhs.block[1], round_up(self.mnk[2], _MOST_BLOCK_K))
        return (*blocks, length, scales_argument(self.factors))

    @property
    def _split_extents(self) -> tuple[int, int]:
        return split_k(self.mnk[2], self._splits), self.partials.strides[0] if self.partials else 0

    def _parameters(self) -> dict[str, int]:
        promotes, rows = self.format.scales_accumulator, self.variant.tile_rows
        return super()._parameters() | {
            "kDecodes": True,
            "kColumnScales": False,
            "kHalfScales": False,
            "kScalesAccumulator": promotes,
            "kWideScales": self.format.has_wide_scales,
            "kZeroPoints": bool(self.zero_points),
            "kLookUps": self._look_ups,
            "kHasFactors": bool(self.factors.scales),
            "kLeavesRoom": rows <= SHORT,  # for the kernel that adds up K's parts
            "kScaleK": self._scale_k_in(self._block_k),
            "kScaleRun": self._scale_run_in(self._block_k),
            "kScaleRowShift": min(block_shift(self.rhs.block[0]), 31),
            "kBatchK": min(self._batch_k, self._block_k // 2),
            "kAddsTerms": bool(self.epilogue.view("c") or self.epilogue.view("bias")),
            "kQueueSlots": 2 if self.counter else 4,
            "kProducerRegisters": 80 if rows <= SHORT else 88 if rows <= 128 else 56,
        }

    def _shared_memory(self, by_row: bool, by_column: bool) -> dict[str, int]:
        rows, count = self.variant.tile_rows, self._block_k // self._scale_k_in(self._block_k)
        staging = 16 if self._store == "DirectStore" else min(rows, 64) * 256
        kinds = bool(self.rhs.scales) + self.format.has_wide_scales + bool(self.zero_points)
        scales = kinds * BLOCK_COLUMNS * 2 * (count if count < 8 else count + 4)
        stage = 2 * rows * self._block_k + BLOCK_COLUMNS * self._rhs_line + scales
        fixed = 2 * staging + BARRIER_BYTES + _TABLE_BYTES * bool(self._look_ups)
        stages = min((SHARED_BYTES - fixed) // stage, _MOST_STAGES)
        return {
            "kStages": stages,
            "kScaleSlots": 1,
            "kStagingBytes": staging,
            "kSharedBytes": round_up(fixed + stages * stage, 1024),
        }

    def interpret(self, memory: Memory) -> None:
        if self.partials:
            memory[self.partials][...] = 0  # the first takes all
        super().interpret(memory)

    def _product(self, memory: Memory, span: Span) -> HostArray:
        def spread(view: View, block: tuple[int, int]) -> HostArray:
            return Matrices(shaped, view, block).spread(memory, span.group, *everything)

        (_, n, k), code, everything = self.mnk, self.format.code, (slice(None), slice(None))
        data, shaped = memory[self.rhs.data][span.group], replace(self.rhs.data, shape=(1, n, k))
        codes = unpack_nibbles(data)[:, :k] if code.is_4_bit else data
        weights = (codes.view(code.numpy) if code is DType.E2M1 else codes).astype(np.float32)
        if self.zero_points:
            weights -= spread(self.zero_points, self.rhs.block)
        else:
            weights -= DEFAULT_ZEROS.get(code, 0)
        if self.rhs.scales:
            weights = self.format.scaled(weights, spread(self.rhs.scales, self.rhs.block))
        lhs = self.lhs.values(memory, span.group, span.rows, slice(None))
        product = host_product(lhs, weights.T, by_rows=self.batch_invariant)
        return product * self.factors.spread(memory, span.group, slice(None), slice(1)).T
