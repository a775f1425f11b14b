"""The operations of combine.cu, which undo a `Sort` and take its results by their names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import WIDE, DType, HostArray
from te_runtime.core.layout import Layout, ceil_div
from te_runtime.core.storage import Labels
from te_runtime.plans.spec import Layouts, Op, require_dtype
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

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256
_PACK = 8


@dataclass(frozen=True)
class Combine(Op, kind="combine_rows"):
    """Each token's sum of its "rows", and of any "bias" of their experts times their weights."""

    out_dtype: DType

    def resolve(self, arrays: Layouts) -> Self:
        require_dtype(arrays, "bias", WIDE)
        return self

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        shape = arrays["places"].shape[0], arrays["rows"].shape[1]
        return {"out": Layout.of(shape, self.out_dtype)}

    def labels(self, arrays: Layouts) -> dict[str, Labels]:
        return dict.fromkeys(("rows", "bias", "out"), (None, "columns"))

    def plan(self, builder: Builder, attempt: int) -> None:
        views = builder["rows"], builder["places"], _Biases.of(builder), builder.get("row_weights")
        if builder["out"].size:
            builder.add(CombineRows(*views, builder["out"]))


@dataclass(frozen=True)
class Unsort(Op, kind="unsort_rows"):
    """Each choice's entry of "values". Any "bias" of its expert adds its product with "grad"."""

    def resolve(self, arrays: Layouts) -> Self:
        return self

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        return {"out": Layout.of(arrays["places"].shape, DType.F32)}

    def plan(self, builder: Builder, attempt: int) -> None:
        views = builder["values"], builder["places"], _Biases.of(builder), builder.get("grad")
        if builder["out"].size:
            builder.add(UnsortRows(*views, builder["out"]))


@dataclass(frozen=True)
class _Biases:
    matrix: View | None
    groups: View | None

    @staticmethod
    def of(builder: Builder) -> "_Biases":
        return _Biases(builder.get("bias"), builder.get("row_groups"))

    @property
    def dtype(self) -> DType:
        return self.matrix.dtype if self.matrix else DType.F32

    @property
    def argument(self) -> Argument:
        return (matrix_argument(self.matrix), self.groups)

    def of_rows(self, memory: Memory, rows: HostArray) -> HostArray:
        assert self.matrix and self.groups
        biases: HostArray = memory.load(self.matrix)[memory[self.groups][rows]]
        return biases


@dataclass(frozen=True)
class CombineRows(Kernel):
    rows: View
    places: View
    biases: _Biases
    weights: View | None
    target: View

    def __str__(self) -> str:
        biases = " and weighted biases" * bool(self.biases.matrix)
        return f"sum each token's {self.rows}{biases} -> {self.target}"

    def interpret(self, memory: Memory) -> None:
        sums = np.zeros(self.target.shape, np.float32)
        for places in memory[self.places].T:
            rows = places[places >= 0]
            sums[places >= 0] += memory[self.rows][rows].astype(np.float32)
            if self.weights:
                sums[places >= 0] += memory[self.weights][rows] * self.biases.of_rows(memory, rows)
        memory.store(self.target, sums)

    def launch(self, arch: Arch) -> Launch:
        (tokens, columns), views = self.target.shape, (self.rows, self.target)
        packed = columns % _PACK == 0 and all(view.is_packed for view in views)
        inputs = matrix_argument(self.rows), self.places, self.biases.argument, self.weights
        return Launch(
            _SOURCE,
            instantiate("combine", self.rows.dtype, self.biases.dtype, self.target.dtype, packed),
            blocks=ceil_div(tokens * ceil_div(columns, _PACK), _THREADS),
            threads=_THREADS,
            arguments=(*inputs, matrix_argument(self.target), *self.places.shape, columns),
            pdl=True,
        )


@dataclass(frozen=True)
class UnsortRows(Kernel):
    values: View
    places: View
    biases: _Biases
    grad: View | None
    target: View

    def __str__(self) -> str:
        return f"unsort {self.values}{' + grad . bias' * bool(self.grad)} -> {self.target}"

    def interpret(self, memory: Memory) -> None:
        places, target = memory[self.places], memory[self.target]
        rows = places[places >= 0]
        values = memory[self.values][rows]
        if self.grad:
            grads = memory.load(self.grad)[np.nonzero(places >= 0)[0]]
            values = values + (grads * self.biases.of_rows(memory, rows)).sum(1)
        target[...] = 0
        target[places >= 0] = values

    def launch(self, arch: Arch) -> Launch:
        grad, (_, top_k), choices = self.grad, self.places.shape, self.places.size
        inputs = self.values, self.places, self.biases.argument, matrix_argument(grad)
        return Launch(
            _SOURCE,
            instantiate("unsort", grad.dtype if grad else DType.F32, self.biases.dtype, bool(grad)),
            blocks=ceil_div(choices * (32 if grad else 1), _THREADS),
            threads=_THREADS,
            arguments=(*inputs, self.target, choices, top_k, grad.shape[1] if grad else 0),
        )
