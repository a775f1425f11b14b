"""Standard problems: how to plan each, fill it with data, and check its result."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from te_runtime.api.convert import asarray, to_numpy
from te_runtime.api.gemm import plan_gemm
from te_runtime.api.grouped import plan_grouped_gemm
from te_runtime.api.quantize import quantize
from te_runtime.api.quantizer import Quantizer
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.api.shape import Shape
from te_runtime.benchmark.epilogues import EPILOGUES, Terms
from te_runtime.benchmark.reference import Sample, sampled_product, spread
from te_runtime.benchmark.strides import Strides, in_elements, strided
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, DType, HostArray, common_dtype
from te_runtime.core.options import current_options, options
from te_runtime.core.scaling import ScalingMode
from te_runtime.ops.groups.sizes import typical_sizes

# cuBLAS's names: the first letter is for rhs, its A, and the second for lhs, its B.
LAYOUTS = ("NN", "TN", "NT", "TT")
PASSES = ("forward", "dgrad", "wgrad")
_RANDOM_VALUES = 1_000_003  # a prime, so that rows of the repeated block differ
_DELAYED_AMAX = 6.0  # just above the largest of that many normal values


@dataclass(frozen=True)
class Problem(ABC):
    """`dtype` is lhs's. Narrow weights are an `rhs_dtype` of few bits beside a wide one."""

    m: int
    n: int
    k: int
    dtype: DType
    _: KW_ONLY
    rhs_dtype: DType | None = None  # if it differs
    result_dtype: DType | None = None  # if it is not the default
    scaling: ScalingMode = ScalingMode.NONE
    epilogue: str = "none"
    fast_accum: bool = False
    tf32: bool | None = None  # by default as `ter.options` has it

    @property
    @abstractmethod
    def shapes(self) -> tuple[Shape, ...]:
        """Of the arguments: the operands, any group sizes, and the arrays of `terms`."""

    @property
    @abstractmethod
    def out_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def plan(self, *arguments: Array, algorithm: int | None = None) -> Any: ...

    @abstractmethod
    def arguments(self, inputs: list[HostArray], device: str | None = None) -> list[Array]:
        """The inputs on the device, quantized if the problem says so."""

    @abstractmethod
    def samples(self, values: list[HostArray], out: HostArray) -> list[Sample]:
        """Pairs of computed and exact values."""

    @property
    def dtypes(self) -> tuple[DType, DType]:
        return self.dtype, self.rhs_dtype or self.dtype

    @property
    def is_quantized(self) -> bool:
        """Whether the narrow operands are ScaledTensors, made from wide ones."""
        return self.scaling is not ScalingMode.NONE

    @property
    def widens(self) -> bool:
        """Whether one operand is narrow and the other is not."""
        return sum(dtype in WIDE for dtype in self.dtypes) == 1

    @property
    def math_dtype(self) -> DType:
        """What the tensor cores multiply."""
        return common_dtype(self.dtypes, self.dtype)

    @property
    def uses_tf32(self) -> bool:
        return current_options().tf32 if self.tf32 is None else self.tf32

    @property
    def terms(self) -> Terms:
        return EPILOGUES[self.epilogue]

    @property
    def has_bias(self) -> bool:
        return self.terms.bias

    @property
    def activation(self) -> str | None:
        return self.terms.activation

    @property
    def out_dtype(self) -> DType:
        return self.result_dtype or common_dtype(self.dtypes, DType.BF16)

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k

    @property
    def elements(self) -> tuple[int, int, int]:
        """Of lhs, of rhs and of the result."""
        lhs, rhs = self.shapes[:2]
        return math.prod(lhs.shape), math.prod(rhs.shape), math.prod(self.out_shape)

    @property
    def moved_bytes(self) -> float:
        """The least traffic: each operand read once, and the result written once."""
        (*operands, out), terms = self.elements, self.terms
        out += (terms.add + terms.aux) * out * 2 // terms.columns(2) + terms.is_gradient * out
        pairs = zip((*operands, out), (*self.dtypes, self.out_dtype), strict=True)
        return sum(elements * element_bytes(dtype) for elements, dtype in pairs)

    @property
    def tolerance(self) -> float:
        """The relative error above which a result is wrong rather than rounded."""
        return 0.1 if self.out_dtype.is_fp8 else 1e-2 if self.math_dtype in WIDE else 5e-2

    def inputs(self) -> list[HostArray]:
        """Random normal arguments, before any quantization."""
        blocks, wide = self._blocks(2), common_dtype(self.dtypes, DType.BF16)
        sources = [wide if self._quantizes(side) else self.dtypes[side] for side in (0, 1)]
        inputs = [np.resize(sources[i].round(blocks[i]), self.shapes[i].shape) for i in (0, 1)]
        for name, term in self._named(self.shapes)[1].items():
            size = 1 if name == "aux" else math.sqrt(self.k)  # so that a missing term shows
            block = self._term_dtype.round(blocks[int(name == "c"), ::-1] * size)
            inputs.append(np.resize(block, term.shape))
        return inputs

    def run(self, plan: Any, *arguments: Array, out: Array = None) -> Array:
        """The first result."""
        operands, terms = self._named(arguments)
        results = plan(*operands, **terms, out=out)
        return results[0] if self.terms.aux else results

    def _blocks(self, number: int) -> HostArray:
        return np.random.default_rng(0).standard_normal((number, _RANDOM_VALUES), np.float32)

    def _named(self, arguments: Any) -> tuple[Any, dict[str, Array]]:
        """The positional arguments, and the epilogue's."""
        first = len(arguments) - len(self.terms.arrays)
        return arguments[:first], dict(zip(self.terms.arrays, arguments[first:], strict=True))

    def _planned(self, make: Any, arguments: Any, **own: Any) -> Any:
        operands, terms = self._named(arguments)
        own |= {"activation": self.activation, "return_aux": self.terms.aux}
        own |= {"beta": float(self.terms.add), "out_dtype": self.result_dtype}
        with options(tf32=self.tf32):
            return make(*operands, **terms, **own, fast_accum=self.fast_accum)

    @property
    def _term_dtype(self) -> DType:
        return self.out_dtype if self.out_dtype in WIDE else common_dtype(self.dtypes, DType.BF16)

    def _term_shapes(self, product: tuple[int, ...], bias: tuple[int, ...]) -> list[Shape]:
        shapes = {"bias": bias, "c": product, "aux": self.out_shape}
        return [Shape(shapes[name], self._term_dtype) for name in self.terms.arrays]

    def _quantizes(self, side: int) -> bool:
        return self.is_quantized and self.dtypes[side] not in WIDE

    def _mode(self, *, weights: bool) -> ScalingMode:
        """A 2-D mode is for weights, and the other operands take its 1-D form."""
        others = self.scaling.recipe.for_activations
        return ScalingMode(others) if others and not weights else self.scaling

    def _stand_in(self, side: int, shape: tuple[int, ...], *, weights: bool, **rest: Any) -> Shape:
        mode = self._mode(weights=weights)
        if mode is ScalingMode.NONE:
            mode = ScalingMode.CURRENT  # which is stored in the same way
        scaled = mode if self._quantizes(side) else ScalingMode.NONE
        return Shape(shape, self.dtypes[side], scaling_mode=scaled, **rest)

    def _quantizer(self, side: int, *, weights: bool, groups: int | None = None) -> Quantizer:
        mode, dtype = self._mode(weights=weights), self.dtypes[side]
        scale = dtype.max / _DELAYED_AMAX if mode is ScalingMode.DELAYED else None
        return Quantizer(dtype, mode, scale=scale, n_groups=groups)

    def _sample(self, lhs: HostArray, rhs: HostArray, out: HostArray, **terms: Array) -> Sample:
        computed, exact = sampled_product(lhs, rhs, out, self.activation, **terms)
        most = self.out_dtype.max if self.out_dtype.is_fp8 else math.inf  # FP8 saturates
        return computed, np.clip(exact, -most, most)


def element_bytes(dtype: DType) -> float:
    return 0.5 if dtype.is_4_bit else dtype.size


@dataclass(frozen=True)
class Dense(Problem):
    """`layout` is the operands' order in memory, also when they are quantized.

    In a backward `layer_pass`, the sizes and the layout are those of the forward product.
    """

    layout: str
    _: KW_ONLY
    layer_pass: str = ""
    batch: int = 1
    strides: Strides = Strides()  # noqa: RUF009 (it is a tuple)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of the product that runs. A weight's gradient lies as the weight does."""
        m, n, k = self.m, self.n, self.k
        wgrad = (n, k, m) if self.layout == "TN" else (k, n, m)
        return {"dgrad": (m, k, n), "wgrad": wgrad}.get(self.layer_pass, (m, n, k))

    @property
    def transposed(self) -> tuple[bool, bool]:
        """Whether lhs is [K, M], and whether rhs is [N, K]."""
        if self.layer_pass not in PASSES[1:]:
            return self.layout[1] == "T", self.layout[0] == "T"
        if self.math_dtype not in WIDE:  # layers cast a copy for each pass
            return False, True
        return (True, False) if self.layer_pass == "wgrad" else (False, self.layout == "NN")

    def oriented(self, lhs: Array, rhs: Array) -> tuple[Array, Array]:
        """Views of the operands as [M, K] and [K, N]."""
        return lhs.mT if self.transposed[0] else lhs, rhs.mT if self.transposed[1] else rhs

    @property
    def _stack(self) -> tuple[int, ...]:
        return (self.batch,) * (self.batch > 1)

    @property
    def contracting_dims(self) -> tuple[tuple[int], tuple[int]]:
        (lhs, rhs), first = self.transposed, len(self._stack)
        return (first + (not lhs),), (first + rhs,)

    @property
    def batch_dims(self) -> tuple[tuple[int, ...], ...]:
        return ((0,) * len(self._stack),) * 2

    @property
    def flops(self) -> float:
        return self.batch * super().flops

    def _is_weights(self, side: int) -> bool:
        return side == 1 and self.layer_pass != "wgrad"

    @property
    def shapes(self) -> tuple[Shape, ...]:
        (m, n, k), operands = self.sizes, []
        for side, matrix in enumerate([(m, k), (k, n)]):
            shape = self._stack + (matrix[::-1] if self.transposed[side] else matrix)
            strides, weights = in_elements(shape, self.strides[side]), self._is_weights(side)
            operands.append(self._stand_in(side, shape, weights=weights, strides=strides))
        return (*operands, *self._term_shapes((*self._stack, m, n), (n,)))

    @property
    def out_shape(self) -> tuple[int, ...]:
        m, n, _ = self.sizes
        return *self._stack, m, self.terms.columns(n)

    def plan(self, *arguments: Array, algorithm: int | None = None) -> Any:
        strides = in_elements(self.out_shape, self.strides.out)
        out = strides and Shape(self.out_shape, self.out_dtype, strides=strides)
        dims = {"contracting_dims": self.contracting_dims, "batch_dims": self.batch_dims}
        return self._planned(plan_gemm, arguments, **dims, out=out, algorithm=algorithm)

    def run(self, plan: Any, *arguments: Array, out: Array = None) -> Array:
        if out is None and self.strides.out:
            out = strided(np.zeros(self.out_shape, self.out_dtype.numpy), self.strides.out, None)
        return super().run(plan, *arguments, out=out)

    def inputs(self) -> list[HostArray]:
        """Batch entries that share memory have the same values."""
        lhs, rhs, *terms = super().inputs()
        pairs = zip((lhs, rhs), self.strides, strict=False)
        return [*(strided(x, steps, "cpu") if steps else x for x, steps in pairs), *terms]

    def arguments(self, inputs: list[HostArray], device: str | None = None) -> list[Array]:
        operands = [self.operand(side, inputs[side], device) for side in (0, 1)]
        return [*operands, *(asarray(term, device=device) for term in inputs[2:])]

    def operand(self, side: int, x: HostArray, device: str | None) -> Array:
        """lhs for side 0, or rhs for side 1."""
        steps = self.strides[side]
        if not self._quantizes(side):
            return strided(x, steps, device)
        quantizer = self._quantizer(side, weights=self._is_weights(side))
        # Scale blocks run along K, so an operand with K first is cast as its transpose.
        flips = self.transposed[side] != bool(side) and not self.scaling.is_per_tensor
        rows = asarray(np.ascontiguousarray(x.mT if flips else x), device=device)
        rows = quantize(rows, quantizer, usage="lhs")
        if not (flips or steps):
            return rows
        if self.widens and not (steps or self._stack):
            return rows.T
        data, scales = (to_numpy(it) for it in (rows.codes, rows.scale_inv))
        data, scales = (np.ascontiguousarray(it.mT if flips else it) for it in (data, scales))
        placed = {"axis": 0 if flips else -1, "tensor_scale_inv": rows.tensor_scale_inv}
        return ScaledTensor(strided(data, steps, device), scales, rows.scaling_mode, **placed)

    def samples(self, values: list[HostArray], out: HostArray) -> list[Sample]:
        (lhs, rhs), terms = self.oriented(*values[:2]), self._named(values)[1]
        samples = []
        for entry in spread(self.batch) if self._stack else [...]:
            own = {name: x if name == "bias" else x[entry] for name, x in terms.items()}
            samples.append(self._sample(lhs[entry], rhs[entry], out[entry], **own))
        return samples


@dataclass(frozen=True)
class Grouped(Problem):
    """One pass of an experts layer with `m` rows and weights of [groups, k, n]."""

    groups: int
    layer_pass: str
    implementation: str | None = None
    layout: str = ""  # "TN" makes the forward pass's weights [groups, n, k]

    @property
    def is_quantized(self) -> bool:
        """Even at scale 1: only group-quantized operands let wgrad run in FP8."""
        return any(dtype not in WIDE for dtype in self.dtypes)

    @property
    def transposes_rhs(self) -> bool:
        return self.layer_pass == "dgrad" or self.layout == "TN"

    @property
    def sizes(self) -> HostArray:
        return typical_sizes(self.groups, self.m).astype(np.int32)

    @property
    def _product_shape(self) -> tuple[int, ...]:
        results = (self.m, self.n), (self.m, self.k), (self.groups, self.k, self.n)
        return results[PASSES.index(self.layer_pass)]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        x, dy, w = (self.m, self.k), (self.m, self.n), (self.groups, self.k, self.n)
        forward = x, (self.groups, self.n, self.k) if self.layout == "TN" else w
        operands = {"forward": forward, "dgrad": (dy, w), "wgrad": (x, dy)}[self.layer_pass]
        lhs, rhs = (self._stand_in(i, it, weights=len(it) == 3) for i, it in enumerate(operands))
        terms = self._term_shapes(self._product_shape, (self.groups, self._product_shape[-1]))
        return (lhs, rhs, Shape((self.groups,), "i32"), *terms)

    @property
    def out_shape(self) -> tuple[int, ...]:
        *rows, columns = self._product_shape
        return *rows, self.terms.columns(columns)

    @property
    def moved_bytes(self) -> float:
        """The weights of an empty group need not be read."""
        empty = 0 if self.layer_pass == "wgrad" else int(np.count_nonzero(self.sizes == 0))
        return super().moved_bytes - empty * self.k * self.n * element_bytes(self.dtypes[1])

    def inputs(self) -> list[HostArray]:
        lhs, rhs, *terms = super().inputs()
        return [lhs, rhs, self.sizes, *terms]

    def plan(self, *arguments: Array, algorithm: int | None = None) -> Any:
        return self._planned(
            plan_grouped_gemm,
            arguments,
            ragged="k" if self.layer_pass == "wgrad" else "m",
            transpose_rhs=self.transposes_rhs,
            implementation=self.implementation,
            algorithm=algorithm,
        )

    def arguments(self, inputs: list[HostArray], device: str | None = None) -> list[Array]:
        arguments = [asarray(x, device=device) for x in inputs]
        lhs = "lhs_trans" if self.layer_pass == "wgrad" else "lhs"
        for side, usage in enumerate([lhs, "rhs_trans" if self.transposes_rhs else "rhs"]):
            if self._quantizes(side):
                x, sizes = arguments[side], arguments[2]
                quantizer = self._quantizer(side, weights=x.ndim == 3, groups=self.groups)
                arguments[side] = quantize(x, quantizer, usage=usage, group_sizes=sizes)
        return arguments

    def samples(self, values: list[HostArray], out: HostArray) -> list[Sample]:
        (lhs, rhs, sizes), terms = self._named(values)
        ends, samples = np.cumsum(sizes), []
        for group in np.flatnonzero(sizes)[spread(int(np.count_nonzero(sizes)))]:
            part = rows = slice(ends[group] - sizes[group], ends[group])
            if self.layer_pass == "wgrad":
                left, right, part = lhs[rows].T, rhs[rows], group
            else:
                left, right = lhs[rows], rhs[group].T if self.transposes_rhs else rhs[group]
            own = {name: x[group if name == "bias" else part] for name, x in terms.items()}
            samples.append(self._sample(left, right, out[part], **own))
        return samples
