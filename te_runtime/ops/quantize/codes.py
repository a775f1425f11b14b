"""The sources of sources.cuh that dequantize, each with its NumPy twin."""

from dataclasses import dataclass

import numpy as np

from te_runtime.core.dtypes import DType, HostArray, unpack_nibbles
from te_runtime.ops.quantize.rules import hadamard
from te_runtime.ops.quantize.sources import Source
from te_runtime.steps.scalars import load_scalar
from te_runtime.steps.step import (
    Argument,
    Memory,
    View,
    instantiate,
    matrix_argument,
    scalar_argument,
)

_WHOLE_AXIS_SHIFT = 62
DEFAULT_ZEROS = {DType.I4: 8, DType.U8: 128}  # of integers without zero points


def block_shift(side: int) -> int:
    """How far to shift an index right for its block's. A side of 0 is the whole axis."""
    return side.bit_length() - 1 if side else _WHOLE_AXIS_SHIFT


@dataclass(frozen=True)
class Codes(Source):
    """x holds codes, and `scales` one scale for each block. A block side of 0 is the whole axis."""

    scales: View
    block: tuple[int, int]
    packed: bool  # this and the next as in Storage
    odd: bool
    result_dtype: DType

    def __str__(self) -> str:
        return f"{self.x} * {self.scales.buffer}"

    @property
    def dtype(self) -> DType:
        return self.result_dtype

    @property
    def uses_fp8(self) -> bool:
        return self.x.dtype.is_fp8 or self.scales.dtype.is_fp8

    def _codes(self, memory: Memory) -> HostArray:
        data = memory[self.x]
        return unpack_nibbles(data)[:, : 2 * data.shape[1] - self.odd] if self.packed else data


@dataclass(frozen=True)
class Dequantized(Codes):
    q_dtype: DType
    tensor_scale: View | None
    hadamard: bool

    @property
    def _shifts(self) -> list[int]:
        return [block_shift(side) for side in self.block]

    @property
    def cpp(self) -> tuple[str, Argument]:
        types = self.dtype, self.q_dtype, self.scales.dtype
        name = instantiate("Dequantized", *types, self.hadamard, self.packed)
        matrices = map(matrix_argument, (self.x, self.scales))
        return name, (*matrices, *self._shifts, scalar_argument(self.tensor_scale))

    def unrounded(self, memory: Memory) -> HostArray:
        codes = self._codes(memory) & 15 if self.q_dtype.is_4_bit else self._codes(memory)
        codes = codes.view(self.q_dtype.numpy).astype(np.float32)
        rows, columns = (np.arange(n) >> s for n, s in zip(codes.shape, self._shifts, strict=True))
        values = codes * memory.load(self.scales)[np.ix_(rows, columns)]
        values *= load_scalar(memory, self.tensor_scale)
        return hadamard(values, inverse=True) if self.hadamard else values


@dataclass(frozen=True)
class Groupwise(Codes):
    zero_points: View | None
    group_index: View | None
    positions: View | None

    @property
    def _default_zero(self) -> int:
        return DEFAULT_ZEROS.get(DType.I4 if self.packed else self.x.dtype, 0)

    @property
    def cpp(self) -> tuple[str, Argument]:
        types = self.dtype, self.x.dtype, self.scales.dtype, (self.zero_points or self.x).dtype
        size, blocks = self.block[1], self.scales.shape[-1]
        by_element = bool(self.group_index or self.positions or (size % 8 and blocks > 1))
        matrices = map(matrix_argument, (self.x, self.scales, self.zero_points))
        positions = self.positions, self.positions.size if self.positions else 0
        fields = (*matrices, self.group_index, *positions, size, blocks, self._default_zero)
        return instantiate("Groupwise", *types, self.packed, by_element), fields

    def unrounded(self, memory: Memory) -> HostArray:
        codes, scales = self._codes(memory).astype(np.float32), memory.load(self.scales)
        blocks = np.arange(codes.shape[1]) // self.block[1]
        blocks = memory[self.group_index] if self.group_index else blocks
        exists = (blocks >= 0) & (blocks < scales.shape[1])
        blocks = np.where(exists, blocks, 0)
        zeros = memory.load(self.zero_points)[:, blocks] if self.zero_points else self._default_zero
        values = np.where(exists, (codes - zeros) * scales[:, blocks], np.float32(np.nan))
        return values.take(memory[self.positions], 1) if self.positions else values
