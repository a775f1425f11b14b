"""The sources of sources.cuh, each with its NumPy twin."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.expression import Expression
from te_runtime.steps.step import (
    Argument,
    Memory,
    View,
    instantiate,
    matrix_argument,
)

_FUNCTION = """\
struct Function {{
  static constexpr int kInputs = {inputs}, kLanes = {lanes};
  static constexpr bool kKeepsZeros = {keeps_zeros}, kHasFactors = {has_factors};

  template <int kLane, class Input>
  __device__ __forceinline__ static float at(Input input) {{
    {body}
    return kLane == 0 ? {first} : {last};
  }}
}};
"""


@dataclass(frozen=True)
class Source(ABC):
    """A matrix of values, made as it is read."""

    x: View

    @property
    def dtype(self) -> DType:
        return self.x.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def uses_fp8(self) -> bool:
        return False

    @property
    @abstractmethod
    def cpp(self) -> tuple[str, Argument]:
        """Its C++ type and value."""

    @property
    def generated(self) -> str:
        """What that type needs beyond the headers."""
        return ""

    @abstractmethod
    def unrounded(self, memory: Memory) -> HostArray: ...

    def values(self, memory: Memory) -> HostArray:
        return self.dtype.round(self.unrounded(memory)).astype(np.float32)


@dataclass(frozen=True)
class Plain(Source):
    def __str__(self) -> str:
        return str(self.x)

    @property
    def cpp(self) -> tuple[str, Argument]:
        return instantiate("Plain", self.dtype), matrix_argument(self.x)

    def unrounded(self, memory: Memory) -> HostArray:
        return memory.load(self.x)


def _times(values: str, factors: View | None) -> str:
    return f"{values} * {factors.buffer}" if factors else values


@dataclass(frozen=True)
class Gathered(Source):
    """The rows of `x` that a column of indices names, times a column of any factors."""

    index: View
    factors: View | None

    def __str__(self) -> str:
        return _times(f"{self.x}[{self.index.buffer}]", self.factors)

    @property
    def cpp(self) -> tuple[str, Argument]:
        matrices = map(matrix_argument, (self.x, self.index, self.factors))
        return instantiate("Gathered", self.dtype), tuple(matrices)

    def unrounded(self, memory: Memory) -> HostArray:
        rows = memory[self.x][memory[self.index][:, 0]].astype(np.float32)
        return rows * memory.load(self.factors) if self.factors else rows


@dataclass(frozen=True)
class Affine:
    """A norm's learned scale and shift, each a matrix of one row."""

    gamma: View
    beta: View | None
    zero_centered: bool

    @property
    def argument(self) -> Argument:
        return (matrix_argument(self.gamma), matrix_argument(self.beta), float(self.zero_centered))

    def scale(self, memory: Memory) -> HostArray:
        return memory.load(self.gamma) + np.float32(self.zero_centered)


@dataclass(frozen=True)
class Normalized(Source):
    mu: View | None
    rsigma: View
    affine: Affine

    def __str__(self) -> str:
        return f"{'layernorm' if self.mu else 'rmsnorm'}({self.x})"

    @property
    def cpp(self) -> tuple[str, Argument]:
        fields = (matrix_argument(self.x), self.mu, self.rsigma, self.affine.argument)
        return instantiate("Normalized", self.dtype, self.affine.gamma.dtype), fields

    def standardized(self, memory: Memory) -> HostArray:
        mean = memory.load(self.mu).reshape(-1, 1) if self.mu else np.float32(0)
        values: HostArray = (memory.load(self.x) - mean) * memory.load(self.rsigma).reshape(-1, 1)
        return values

    def unrounded(self, memory: Memory) -> HostArray:
        shift = memory.load(self.affine.beta) if self.affine.beta else np.float32(0)
        return np.asarray(self.standardized(memory) * self.affine.scale(memory) + shift)


@dataclass(frozen=True)
class Mapped(Source):
    """A function of `x` and `others`, in the order of its loads, times a column of any factors.

    Its lanes lie side by side.
    """

    others: tuple[View, ...]
    function: Expression
    factors: View | None

    def __str__(self) -> str:
        inputs = ", ".join(map(str, self._inputs))
        return _times(f"{self.function.name or 'a function'}({inputs})", self.factors)

    @property
    def _inputs(self) -> tuple[View, ...]:
        return self.x, *self.others

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.x.shape[-1] * len(self.function.results[0].lanes)

    @property
    def cpp(self) -> tuple[str, Argument]:
        matrices = map(matrix_argument, (*self._inputs, self.factors))
        return instantiate("Mapped", self.dtype, "Function"), (*matrices, self.x.shape[-1])

    @property
    def generated(self) -> str:
        loads = self.function.loads
        lines, (out,) = self.function.cuda(lambda load: f"input({loads.index(load)})")
        with np.errstate(all="ignore"):
            (at_zero,) = self.function.evaluate(lambda _: np.zeros((), np.float32))
        return _FUNCTION.format(
            inputs=len(loads),
            lanes=len(out.lanes),
            keeps_zeros=str(not (np.any(at_zero.lanes) or self.factors)).lower(),
            has_factors=str(bool(self.factors)).lower(),
            body="\n    ".join(lines),
            first=out.lanes[0],
            last=out.lanes[-1],
        )

    def unrounded(self, memory: Memory) -> HostArray:
        inputs = dict(zip(self.function.loads, map(memory.load, self._inputs), strict=True))
        (out,) = self.function.evaluate(inputs.__getitem__)
        values = np.concatenate([np.broadcast_to(lane, self.x.shape) for lane in out.lanes], 1)
        return values * memory.load(self.factors) if self.factors else values
