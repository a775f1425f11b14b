"""The three products of a linear layer. Each gives one of x, the kernel and y from the other two.

x has its contracted axes last, and the kernel has them first or last.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from te_runtime.api import gemm, grouped
from te_runtime.api.product import Call, call_of, run, run_if_fused
from te_runtime.api.quantize import quantize_values
from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array
from te_runtime.core.expression import Expression
from te_runtime.ops.gemm.op import Product as ProductOp
from te_runtime.ops.quantize.op import Quantize

Role: TypeAlias = Literal["x", "kernel", "y", "bias"]
# By role, beside any "group_sizes" and "group_offset". "x_rows" or "y_rows" gathers that role's.
Tensors: TypeAlias = dict[str, Array]
_CAST = Quantize()


def routing_of(tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if name.startswith("group_")}


@dataclass(frozen=True, kw_only=True)
class Product(ABC):
    kernel_ndim: int
    kernel_k_last: bool = False

    @property
    def communicates(self) -> bool:
        return False

    def under(self, quantizers: QuantizerSet) -> Self:
        """The product of operands that those have quantized."""
        return self

    @abstractmethod
    def cast_op(self, role: Role) -> Quantize:
        """How that tensor divides into matrices, or into groups."""

    @abstractmethod
    def request(self, wanted: Role, given: Tensors, options: Call) -> tuple[ProductOp, Tensors]:
        """The operation and its arrays. `options` are `gemm`'s."""

    def fused(self, wanted: Role, given: Tensors, function: Expression, **options: Any) -> Any:
        """The function's results, or None unless the product's own kernel would make them."""
        op, arrays = self._with_function(wanted, given, function, options)
        return run_if_fused(op, arrays, options.get("out_quantizer"))

    def followed_by(
        self, wanted: Role, given: Tensors, function: Expression, **options: Any
    ) -> Any:
        """The function's results, whichever kernel makes them."""
        op, arrays = self._with_function(wanted, given, function, options)
        return run(op, arrays, options.get("out_quantizer"))

    def _with_function(
        self, wanted: Role, given: Tensors, function: Expression, options: Call
    ) -> tuple[ProductOp, Tensors]:
        op, arrays = self.request(wanted, given, options)
        op = replace(op, epilogue=op.epilogue._replace(function=function))
        return op, arrays | {name: given[name] for name in op.epilogue.argument_names}

    @abstractmethod
    def without_terms(self, y: Array, bias: Array) -> tuple[Self, Tensors]:
        """A product, with operands that hold nothing, whose y is the bias alone."""

    def contract(
        self, wanted: Role, given: Tensors, *, keep: bool = False, **options: Any
    ) -> tuple[Any, Any]:
        """The result and, under `keep`, what the kernel's gradient takes for a gathered operand."""
        if wanted != "bias":
            return run(*self.request(wanted, given, options), None), None
        op = replace(self.cast_op("y"), rowwise=False, column_sums=True)
        return quantize_values(op, {"x": given["y"], **routing_of(given)}, None, None)[1], None

    def call(self, function: Callable[..., Any], wanted: Role, given: Tensors, **own: Any) -> Call:
        lhs, rhs = self.operands(wanted, given)
        return call_of(function, "", {}, lhs=lhs, rhs=rhs, bias=given.get("bias"), **own)

    def operands(self, wanted: Role, given: Tensors) -> tuple[Any, Any]:
        lhs, rhs = self.roles(wanted)
        return given[lhs], given[rhs]

    def roles(self, wanted: Role) -> tuple[Role, Role]:
        """Of lhs and rhs."""
        if wanted != "kernel":
            return "y" if wanted == "x" else "x", "kernel"
        return ("y", "x") if self.kernel_k_last else ("x", "y")


@dataclass(frozen=True, kw_only=True)
class Dense(Product):
    k_axes: int = 1

    @property
    def n_axes(self) -> int:
        return self.kernel_ndim - self.k_axes

    def cast_op(self, role: Role) -> Quantize:
        has_k_last = role == "x" or (role == "kernel" and self.kernel_k_last)
        return _CAST.changed(flatten_axis=-(self.k_axes if has_k_last else self.n_axes))

    def contracting_dims(self, wanted: Role, given: Tensors) -> tuple[range, range]:
        if wanted == "kernel":
            tokens = range(given["x"].ndim - self.k_axes)
            return tokens, tokens
        count = self.k_axes if wanted == "y" else self.n_axes
        are_last = self.kernel_k_last == (wanted == "y")
        return range(-count, 0), range(-count, 0) if are_last else range(count)

    def request(self, wanted: Role, given: Tensors, options: Call) -> tuple[ProductOp, Tensors]:
        dims = self.contracting_dims(wanted, given)
        return gemm.request(self.call(gemm.gemm, wanted, given, contracting_dims=dims, **options))

    def without_terms(self, y: Array, bias: Array) -> tuple[Self, Tensors]:
        empty = (slice(0),) * self.n_axes
        product = replace(
            self, kernel_ndim=2 * self.n_axes, k_axes=self.n_axes, kernel_k_last=False
        )
        return product, {"x": y[..., *empty], "kernel": bias[(None,) * self.n_axes][empty]}


@dataclass(frozen=True, kw_only=True)
class Grouped(Product):
    groups: int
    group_offset: int | None = None  # an array of that name takes its place
    kernel_ndim: int = 3

    def cast_op(self, role: Role) -> Quantize:
        offset = None if role == "kernel" else self.group_offset
        return _CAST.changed(groups=self.groups, group_offset=offset)

    def request(self, wanted: Role, given: Tensors, options: Call) -> tuple[ProductOp, Tensors]:
        names = zip(("lhs_rows", "rhs_rows"), self.roles(wanted), strict=True)
        indices = {name: given[f"{role}_rows"] for name, role in names if f"{role}_rows" in given}
        call = self.call(
            grouped.grouped_gemm,
            wanted,
            given,
            group_sizes=given["group_sizes"],
            ragged="k" if wanted == "kernel" else "m",
            transpose_rhs=wanted != "kernel" and self.kernel_k_last == (wanted == "y"),
            group_offset=given.get("group_offset", self.group_offset),
            num_groups=self.groups,
            row_indices=indices,
            **options,
        )
        return grouped.request(call)[:2]

    def without_terms(self, y: Array, bias: Array) -> tuple[Self, Tensors]:
        return replace(self, kernel_k_last=False), {"x": y[:, :0], "kernel": bias[:, None][:, :0]}


def require_own_scales(kernel: Array) -> None:
    """A layer scales each expert apart, so a kernel that was quantized otherwise is a mistake."""
    if not isinstance(kernel, ScaledTensor) or kernel.amax is None:
        return
    one_matrix = not kernel._stored(prefer_colwise=True)[1].grouped
    if one_matrix and 0 in kernel.scaling_mode.recipe.block:
        raise ValueError(
            "the kernel was quantized as one matrix, so its experts share scales and a small one "
            f"may vanish; quantize it with a quantizer that has n_groups={kernel.shape[0]}"
        )
