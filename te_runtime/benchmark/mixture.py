"""The forward pass of a whole mixture-of-experts layer, as a problem of a sweep."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from te_runtime.api import dispatch
from te_runtime.api.convert import asarray
from te_runtime.api.quantize import quantize
from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.shape import Shape
from te_runtime.benchmark.problems import Problem, element_bytes
from te_runtime.benchmark.reference import Sample, activated, spread
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, DType, HostArray, common_dtype
from te_runtime.core.options import options
from te_runtime.layers.eager import moe
from te_runtime.plans import explain
from te_runtime.plans.binding import observed
from te_runtime.plans.prepare import prepare
from te_runtime.plans.spec import Spec

_CHECKED_TOKENS = 6


@dataclass(frozen=True)
class Mixture(Problem):
    """`m` tokens of `k` features each go to `top_k` of `groups` experts with `n` hidden features.

    Its arguments are x, kernel_1, kernel_2, the chosen experts and their weights.
    """

    groups: int
    top_k: int

    def __post_init__(self) -> None:
        if self.top_k > self.groups:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.groups} groups")

    @property
    def is_quantized(self) -> bool:
        return self.dtypes[1] not in WIDE

    @property
    def out_dtype(self) -> DType:
        return common_dtype(self.dtypes[:1], DType.BF16)

    @property
    def _columns(self) -> int:
        """Of the first product."""
        return self.n * 2 // self.terms.columns(2)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        kernels = (self.groups, self.k, self._columns), (self.groups, self.n, self.k)
        return (
            Shape(self.out_shape, self.out_dtype),
            *(self._stand_in(1, shape, weights=True) for shape in kernels),
            *(Shape((self.m, self.top_k), dtype) for dtype in ("i32", "f32")),
        )

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.m, self.k

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.top_k * self.k * (self._columns + self.n)

    @property
    def elements(self) -> tuple[int, int, int]:
        return self.m * self.k, self.groups * self.k * (self._columns + self.n), self.m * self.k

    @property
    def moved_bytes(self) -> float:
        x, weights, y = self.elements
        chosen = len(np.unique(self._routing()[0])) / self.groups
        return (x + y) * self.out_dtype.size + chosen * weights * element_bytes(self.dtypes[1])

    @property
    def tolerance(self) -> float:
        """The layer casts its own activations, so their rounding counts."""
        return {DType.E4M3: 0.1, DType.E5M2: 0.2, DType.E2M1: 0.3}.get(self.dtype, 2e-2)

    def _routing(self) -> list[HostArray]:
        """Distinct experts for each token, as skewed as the sizes of grouped products."""
        rng = np.random.default_rng(0)
        priors = np.log(rng.dirichlet(np.full(self.groups, 2.0)))
        experts = np.argsort(-priors - rng.gumbel(size=(self.m, self.groups)))[:, : self.top_k]
        weights = rng.dirichlet(np.full(self.top_k, 4.0), self.m)
        return [experts.astype(np.int32), weights.astype(np.float32)]

    def inputs(self) -> list[HostArray]:
        kernel = self.dtypes[1] if self.dtypes[1] in WIDE else self.out_dtype
        kinds = (self.out_dtype, 1), (kernel, self.k), (kernel, self.n)
        arrays = [
            np.resize(dtype.round(block / math.sqrt(fan_in)), shape.shape)
            for block, (dtype, fan_in), shape in zip(
                self._blocks(3), kinds, self.shapes, strict=False
            )
        ]
        return arrays + self._routing()

    def arguments(self, inputs: list[HostArray], device: str | None = None) -> list[Array]:
        arguments = [asarray(x, device=device) for x in inputs]
        if self.is_quantized:
            quantizer = self._quantizer(1, weights=True, groups=self.groups)
            arguments[1:3] = [quantize(w, quantizer, usage="rhs") for w in arguments[1:3]]
        return arguments

    def plan(self, *arguments: Array, algorithm: int | None = None) -> "_Layer":
        recipe = None
        if self.dtype not in WIDE:
            x = self._quantizer(0, weights=False, groups=self.groups)
            kernel = self._quantizer(1, weights=True, groups=self.groups)
            recipe = QuantizerSet(x, kernel, x, fast_accum=self.fast_accum)
        layer = partial(moe, activation=self.epilogue, quantizer_sets=(recipe, recipe))
        return _Layer(layer, self.tf32, arguments)

    def run(self, plan: Any, *arguments: Array, out: Array = None) -> Array:
        """The layer makes its own result."""
        return plan(*arguments)

    def samples(self, values: list[HostArray], out: HostArray) -> list[Sample]:
        x, first, second, experts, weights = values
        columns, samples = spread(self.k), []
        for token in spread(self.m, _CHECKED_TOKENS):
            row, exact = x[token].astype(np.float64), np.zeros(len(columns))
            for expert, weight in zip(experts[token], weights[token], strict=True):
                hidden = activated(self.activation, row @ first[expert].astype(np.float64))
                exact += weight * hidden @ second[expert][:, columns].astype(np.float64)
            samples.append((out[token, columns].astype(np.float64), exact))
        return samples


class _Layer:
    """`ter.moe`, with as much of a plan as a sweep reads."""

    algorithms = ()

    def __init__(self, layer: Any, tf32: bool | None, arguments: tuple[Array, ...]) -> None:
        self._layer, self._tf32, self._arguments = layer, tf32, arguments

    def __call__(self, x: Array, first: Array, second: Array, *routing: Array) -> Array:
        with options(tf32=self._tf32):
            return self._layer(x, *routing, first, second)

    def to_dict(self) -> dict[str, Any]:
        specs: list[Spec | None] = []
        with observed(specs.append):
            self(*self._arguments)
        target = dispatch.default_target()
        parts = [explain.describe(spec, prepare(spec, target)) for spec in specs if spec]
        notes = dict.fromkeys(note for part in parts for note in part["notes"])
        steps = [step for part in parts for step in part["steps"]]
        return {"steps": steps, "notes": list(notes), "algorithm": None}
