"""One call of cublasLtMatmul, in the library's own column-major terms."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from te_runtime.core import activations
from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.frozen import FrozenDict
from te_runtime.core.layout import row_major_strides
from te_runtime.steps.scalars import load_scalar
from te_runtime.steps.scale_layouts import expand_scales, load_operand
from te_runtime.steps.step import Memory, Step, View

DATA_TYPES = {
    DType.BF16: "R_16BF",
    DType.F16: "R_16F",
    DType.F32: "R_32F",
    DType.E4M3: "R_8F_E4M3",
    DType.E5M2: "R_8F_E5M2",
    DType.E2M1: "R_4F_E2M1",
}
SCALAR_MODE = "SCALAR_32F"
_INT32_LIMIT = 1 << 31


def epilogue_name(activation: str | None, has_bias: bool, has_aux: bool) -> str:
    """cuBLASLt's name for an epilogue, whether or not the library has it."""
    parts = [activation, "aux" if has_aux and activation == "gelu" else None, has_bias and "bias"]
    return "_".join(part.upper() for part in parts if part) or "DEFAULT"


def host_product(lhs: HostArray, rhs: HostArray, *, by_rows: bool) -> HostArray:
    """NumPy sums in an order that depends on the number of rows, unless each goes alone."""
    if by_rows:
        return np.asarray(np.ascontiguousarray(lhs)[..., None, :] @ rhs[..., None, :, :])[..., 0, :]
    return np.asarray(lhs @ rhs)


def _per_byte(matrix: View) -> int:
    return 2 if matrix.dtype is DType.E2M1 else 1


def leading_dimension(matrix: View) -> int:
    return matrix.strides[1] if matrix.shape[1] > 1 else matrix.shape[2]


def layout_refusal(matrix: View, arch: Arch, *, aligned: bool) -> str | None:
    """Why cuBLASLt cannot address a [batch, columns, rows] view as column-major matrices.

    FP8 products and aux matrices must be `aligned`: to 16 bytes in address, stride and length.
    """
    size, ld = matrix.dtype.size, leading_dimension(matrix)
    if not matrix.has_dense_rows or ld < matrix.shape[2]:
        return f"cuBLASLt cannot address strides {matrix.strides[1:]}"
    if ld * size >= _INT32_LIMIT:
        return "some cuBLASLt kernels overflow on a leading dimension of 2 GiB"
    if matrix.shape[0] > 1 and matrix.strides[0] < (0 if arch.family.broadcasts_batches else 1):
        return f"cuBLASLt on {arch.name} cannot address a batch stride of {matrix.strides[0]}"
    if aligned and (matrix.row_alignment < 16 or matrix.shape[2] * size % 16):
        return "cuBLASLt needs rows that start and end on 16 bytes here"
    return None


@dataclass(frozen=True)
class Matmul(Step):
    """D = d_scale * activation(alpha * a_scale * b_scale * op(A) op(B) + beta * C + bias).

    Matrices are [batch, columns, rows] views, that is, column-major. `alpha` and `beta` are both
    constants or both on the device. `aux` is written under "gelu" and read under "dgelu".
    An e2m1 matrix has two elements in each byte, and its view counts the bytes.
    """

    written = ("d", "amax", "aux")

    a: View
    b: View
    d: View
    transa: bool
    transb: bool
    c: View | None = None
    alpha: float | View = 1.0
    beta: float | View = 0.0
    a_scale: View | None = None
    b_scale: View | None = None
    a_mode: str = SCALAR_MODE
    b_mode: str = SCALAR_MODE
    d_scale: View | None = None
    amax: View | None = None
    bias: View | None = None
    activation: str | None = None
    aux: View | None = None
    fast_accum: bool = False
    tf32: bool = False
    sm_count: int = 0  # how many SMs to plan on, where some are left to a transfer
    batch_invariant: bool = False  # its algorithm must not depend on D's columns, the user's rows
    workspace_bytes: int | None = None  # the most that it may use, where the user has said

    def __str__(self) -> str:
        m, n, k = self.mnk
        batch = f" batch={self.d.shape[0]}" if self.d.shape[0] > 1 else ""
        terms = [
            f"cublasLtMatmul {'NT'[self.transa]}{'NT'[self.transb]} m={m} n={n} k={k}{batch}",
            *(f"{name}={view.buffer}:{view.dtype}" for name, view in self._given.items()),
            f"scales={self.a_mode},{self.b_mode}" * self._has_blocks,
            f"epilogue={self.epilogue}" if self.epilogue != "DEFAULT" else "",
            f"accumulation={'fast' if self.fast_accum else 'precise'}" * self.a.dtype.is_fp8,
            "tf32" * self.tf32,
            "batch-invariant" * self.batch_invariant,
            f"SMs={self.sm_count}" * bool(self.sm_count),
            f"workspace<={self.workspace_bytes}" * (self.workspace_bytes is not None),
        ]
        return " ".join(filter(None, terms))

    def allowed_workspace(self, arch: Arch) -> int:
        return arch.family.workspace_bytes if self.workspace_bytes is None else self.workspace_bytes

    def with_rows(self, rows: int) -> "Matmul":
        """For the heuristic only: the same product on packed matrices, with that many rows."""

        def packed(view: View, count: int = rows) -> View:
            shape = view.shape[0], count, view.shape[2]
            return replace(view, shape=shape, strides=row_major_strides(shape))

        c, aux = (view and packed(view) for view in (self.c, self.aux))
        a, b, d = packed(self.a, self.a.shape[1]), packed(self.b), packed(self.d)
        return replace(self, a=a, b=b, d=d, c=c, aux=aux)

    @property
    def mnk(self) -> tuple[int, int, int]:
        return (
            self.d.shape[2],
            self.d.shape[1],
            self.a.shape[2 if self.transa else 1] * _per_byte(self.a),
        )

    @property
    def _has_blocks(self) -> bool:
        return (self.a_mode, self.b_mode) != (SCALAR_MODE, SCALAR_MODE)

    @property
    def epilogue(self) -> str:
        return epilogue_name(self.activation, self.bias is not None, self.aux is not None)

    @property
    def _given(self) -> dict[str, View]:
        matrices = {"A": self.a, "B": self.b, "C": self.c, "D": self.d}
        return {name: view for name, view in matrices.items() if view}

    @property
    def matrices(self) -> dict[str, View]:
        """A, B, C and D. The library wants C described even when it is not read."""
        c = self.c or self.d
        if c.dtype.is_fp8:  # C is never FP8, and decides the type of bias and aux
            companion = self.bias or self.aux
            c = replace(c, dtype=companion.dtype if companion else DType.BF16)
        return {"A": self.a, "B": self.b, "C": c, "D": self.d}

    @property
    def operands(self) -> tuple[View | None, ...]:
        """What the call's A, B, C and D arguments point to."""
        return self.a, self.b, self.c or (None if self.d.dtype.is_fp8 else self.d), self.d

    @property
    def pointers(self) -> dict[str, View]:
        """The descriptor's attributes that hold an address."""
        pointers = {
            "A_SCALE_POINTER": self.a_scale,
            "B_SCALE_POINTER": self.b_scale,
            "D_SCALE_POINTER": self.d_scale,
            "AMAX_D_POINTER": self.amax,
            "BIAS_POINTER": self.bias,
            "EPILOGUE_AUX_POINTER": self.aux,
        }
        return {name: view for name, view in pointers.items() if view}

    @property
    def descriptor(self) -> FrozenDict:
        """What the library is told, by its own names less their prefixes. It is read-only.

        The keys are CUBLASLT_MATMUL_DESC attributes, and "A" to "D" for the matrix layouts.
        """
        result: dict[str, Any] = {
            "COMPUTE_TYPE": "COMPUTE_32F_FAST_TF32" if self.tf32 else "COMPUTE_32F",
            "SCALE_TYPE": "R_32F",
            "POINTER_MODE": "DEVICE" if isinstance(self.alpha, View) else "HOST",
            "TRANSA": "NT"[self.transa],
            "TRANSB": "NT"[self.transb],
            "EPILOGUE": self.epilogue,
            "FAST_ACCUM": int(self.fast_accum),
        }
        if self._has_blocks:
            result |= {"A_SCALE_MODE": self.a_mode, "B_SCALE_MODE": self.b_mode}
        if self.sm_count:
            result["SM_COUNT_TARGET"] = self.sm_count
        if self.bias:
            result["BIAS_DATA_TYPE"] = DATA_TYPES[self.bias.dtype]
        if self.aux:
            result["EPILOGUE_AUX_LD"] = leading_dimension(self.aux)
            if self.aux.shape[0] > 1:
                result["EPILOGUE_AUX_BATCH_STRIDE"] = self.aux.strides[0]
            if self.aux.dtype is not self.d.dtype:
                result["EPILOGUE_AUX_DATA_TYPE"] = DATA_TYPES[self.aux.dtype]
        result.update((name, view.buffer) for name, view in self.pointers.items())
        result.update((name, self._layout(view)) for name, view in self.matrices.items())
        return FrozenDict(result)

    def _layout(self, matrix: View) -> dict[str, Any]:
        batch, columns, rows = matrix.shape
        return {
            "TYPE": DATA_TYPES[matrix.dtype],
            "ROWS": rows * _per_byte(matrix),
            "COLS": columns,
            "LD": leading_dimension(matrix) * _per_byte(matrix),
            "BATCH_COUNT": batch,
            "STRIDED_BATCH_OFFSET": matrix.strides[0] if batch > 1 else 0,
        }

    @property
    def tuning_key(self) -> str:
        facts = self.descriptor | dict.fromkeys(self.pointers, True)
        facts |= {"batch_invariant": True} if self.batch_invariant else {}
        facts |= {} if self.workspace_bytes is None else {"workspace": self.workspace_bytes}
        alignments = [view.row_alignment for view in self.matrices.values()]
        return json.dumps({**facts, "alignments": alignments, "reads_c": bool(self.c)})

    def refusal(self, arch: Arch) -> str | None:
        a, b, c, d = self.matrices.values()
        fp8 = a.dtype.is_narrow
        reasons = [
            arch.input_refusal(b.dtype, a.dtype),
            arch.output_refusal(b.dtype, a.dtype, d.dtype),
            arch.epilogue_refusal(a.dtype, d.dtype, self.epilogue),
            *(layout_refusal(view, arch, aligned=fp8) for view in (a, b, c, d)),
        ]
        if fp8 and (self.transb or not self.transa):
            reasons.append(arch.fp8_layout_refusal())
        if self._has_blocks:
            reasons.append(arch.scale_refusal(self.b_mode, self.a_mode))
            reasons.append(arch.block_epilogue_refusal(d.dtype, self.epilogue))
        if self.aux:
            reasons.append(layout_refusal(self.aux, arch, aligned=True))
        if self.bias and self.bias.dtype is not arch.bias_dtype(a.dtype, c.dtype):
            reasons.append(f"cuBLASLt takes no {self.bias.dtype} bias beside {c.dtype}")
        if any(view.alignment < 16 for view in self.pointers.values()):
            reasons.append("cuBLASLt needs scales, bias and aux aligned to 16 bytes")
        if max(*self.mnk, d.shape[0]) >= _INT32_LIMIT:
            reasons.append("cuBLASLt takes sizes below 2^31; split the product")
        return next(filter(None, reasons), None)

    def interpret(self, memory: Memory) -> None:
        # A [columns, rows] view holds the transposed matrix, so this computes D^T = B^T A^T.
        a, b = load_operand(memory, self.a), load_operand(memory, self.b)
        a, b = a if self.transa else a.mT, b.mT if self.transb else b
        factors = [self.a_scale, self.b_scale, self.alpha]
        if self._has_blocks:
            assert self.a_scale and self.b_scale
            a = a * expand_scales(memory, self.a_scale, self.a_mode, *a.shape[1:])
            b = b * expand_scales(memory, self.b_scale, self.b_mode, *b.shape[1:])
            factors = [self.alpha]
        product = host_product(b, a.mT, by_rows=self.batch_invariant)
        product *= np.prod([load_scalar(memory, factor) for factor in factors], dtype=np.float64)
        self._finish(memory, product)

    def _finish(self, memory: Memory, values: HostArray) -> None:
        if self.c and (beta := load_scalar(memory, self.beta)):
            values += beta * memory.load(self.c)
        if self.bias:
            values += memory.load(self.bias)
        if self.aux and self.activation == "gelu":
            memory.store(self.aux, values)
        if self.activation:
            inputs = {"acc": values, "aux": memory.load(self.aux) if self.aux else values}
            values = (
                activations.named(self.activation).evaluate(lambda x: inputs[x.name])[0].lanes[0]
            )
        if self.amax:
            memory[self.amax][...] = np.abs(values).max()
        if self.d.dtype.is_fp8:  # the library saturates infinities too
            limit = self.d.dtype.max
            values = np.clip(values * load_scalar(memory, self.d_scale), -limit, limit)
        memory.store(self.d, values)


class PointerArray(NamedTuple):
    """Addresses that an earlier step wrote, and the buffers that they may point into."""

    addresses: View
    targets: tuple[View, ...]

    def entry(self, memory: Memory, matrix: View, index: int) -> View:
        """The one matrix, shaped like those of `matrix`, that an address points to."""
        address = int(memory[self.addresses][index])
        for target in self.targets:
            distance, (low, high) = address - memory.address(target), target.span
            if low <= distance < high:
                one = matrix.slice(0, 0, 1)
                return replace(one, buffer=target.buffer, offset=target.offset + distance)
        raise IndexError(f"entry {index} of {self.addresses.buffer} points outside its buffers")


@dataclass(frozen=True)
class PointerMatmul(Matmul):
    """A batch whose matrices lie anywhere: `arrays` locate them, and a, b and d give the layout."""

    arrays: tuple[PointerArray, PointerArray, PointerArray] = field(kw_only=True)

    def __str__(self) -> str:
        return f"{super().__str__()}, by pointer arrays"

    @property
    def operands(self) -> tuple[View | None, ...]:
        a, b, d = (array.addresses for array in self.arrays)
        return a, b, d, d

    def _layout(self, matrix: View) -> dict[str, Any]:
        return super()._layout(matrix) | {"BATCH_MODE": "POINTER_ARRAY"}

    def refusal(self, arch: Arch) -> str | None:
        return self._single(*(m.slice(0, 0, 1) for m in (self.a, self.b, self.d))).refusal(arch)

    def interpret(self, memory: Memory) -> None:
        pairs = list(zip(self.arrays, (self.a, self.b, self.d), strict=True))
        for index in range(self.d.shape[0]):
            self._single(*(array.entry(memory, m, index) for array, m in pairs)).interpret(memory)

    def _single(self, a: View, b: View, d: View) -> Matmul:
        return Matmul(a, b, d, self.transa, self.transb)
