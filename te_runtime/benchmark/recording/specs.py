"""te_runtime's own products, from the specs of their calls."""

from typing import Any, NamedTuple

from te_runtime.benchmark.epilogues import EPILOGUES, Terms
from te_runtime.benchmark.matrices import Matrix, product_of
from te_runtime.benchmark.workload import Workload
from te_runtime.core.activations import IDENTITY
from te_runtime.core.dtypes import FLOATS, WIDE, DType, common_dtype, dtype_name, find_dtype
from te_runtime.core.layout import Layout
from te_runtime.core.scaling import ScalingMode
from te_runtime.core.storage import Storage
from te_runtime.ops.gemm.dense import Gemm
from te_runtime.ops.gemm.dims import Dims
from te_runtime.ops.gemm.grouped import GroupedGemm
from te_runtime.ops.gemm.op import OPERANDS, Product
from te_runtime.plans.spec import Layouts, Spec


class Found(NamedTuple):
    """A product, unless it is empty or left out, and how the row differs from the call."""

    workload: Workload | None
    notes: tuple[str, ...] = ()


def left_out(what: str) -> Found:
    return Found(None, (f"{what} is left out",))


def float_dtypes(lhs: Any, rhs: Any, out: Any) -> tuple[DType, DType, DType] | Found:
    """A framework's dtypes as ours, or the note that leaves their product out."""
    known = [dtype for it in (lhs, rhs, out) if (dtype := find_dtype(it)) and dtype in FLOATS]
    if len(known) < 3:
        return left_out(f"a product of {dtype_name(lhs)} by {dtype_name(rhs)}")
    return known[0], known[1], known[2]


def of_spec(spec: Spec) -> Found:
    op, arrays = spec.op, spec.inputs
    if not isinstance(op, Product) or not all(arrays[name].size for name in OPERANDS):
        return Found(None)
    if op.communicates:
        return left_out("a collective product")
    notes: list[str] = []
    lhs, rhs = (_dtype(arrays, *pair) for pair in zip(OPERANDS, op.storages, strict=True))
    if lhs in (DType.I4, DType.I8):
        return left_out("a product with integer weights on the left")
    out = op.epilogue.wide_dtype if op.epilogue.quantize else op.epilogue.out_dtype
    assert out
    math = common_dtype((lhs, rhs), lhs)
    fields: dict[str, Any] = {
        "scaling": _scaling(op, arrays, (lhs, rhs), notes),
        "epilogue": _epilogue(op, arrays, notes),
        "fast_accum": bool(op.fast_accum) if math.is_fp8 else None,
        "tf32": None if op.tf32 or math is not DType.F32 else False,
    }
    if isinstance(op, Gemm):
        layouts = [_layout(arrays[n], s) for n, s in zip(OPERANDS, op.storages, strict=True)]
        is_bare = op.epilogue.function == IDENTITY and not op.epilogue.quantize
        given = spec.outputs["out"] if is_bare else None
        return Found(dense(op.dims(arrays), layouts, (lhs, rhs, out), given, **fields), (*notes,))
    assert isinstance(op, GroupedGemm)
    if op.ragged == "n":
        return left_out('a product with ragged="n"')
    extents = op.extents(arrays)
    if extents["G"] != arrays["group_sizes"].size:
        notes.append("a product of only some experts is listed with the rows of all")
    if {"lhs_rows", "rhs_rows"} & arrays.keys():
        notes.append("an experts layer's products are listed without gathering their rows")
    # A cast writes its copy with K contiguous, whichever way the weights lie.
    is_k_major = rhs in WIDE and op.transpose_rhs == arrays["rhs"].has_dense_rows
    m, n, k = extents["M"], extents["N"] * (arrays["rhs"].ndim // 4 + 1), extents["K"]
    kind = "wgrad" if op.ragged == "k" else "forward"
    workload = grouped(m, n, k, extents["G"], kind, is_k_major, (lhs, rhs, out), **fields)
    return Found(workload, (*notes,))


def dense(
    dims: Dims,
    layouts: list[Layout],
    dtypes: tuple[DType, DType, DType],
    out: Layout | None = None,
    **fields: Any,
) -> Workload:
    """An operand whose axes do not merge into matrices counts as a packed copy."""
    batch, m, n, k = dims.bmnk
    matrices = []
    for layout, order, free, dtype in zip(layouts, dims.orders, (m, n), dtypes, strict=False):
        merged = layout.permute(order).reshape((batch, free, k))
        if merged and min(free, k) > 1:
            matrices.append(Matrix.of(merged.shape, merged.strides, dtype))
        else:
            sums_last = layout.ndim - 1 in order[len(order) - len(dims.k) :]
            matrices.append(Matrix(free, k, dtype, sums_last or free == 1))
    result = Matrix(m, n, dtypes[2], True)
    if out and (merged := out.reshape((batch, m, n))) and min(m, n) > 1:
        result = Matrix.of(merged.shape, merged.strides, dtypes[2])
    if fields.get("epilogue", "none") not in ("none", "add") and not result.row_major:
        result = Matrix(m, n, dtypes[2], True)  # a bias must stay on its axis
    return product_of(matrices[0], matrices[1].T, result, batch, **fields)


def grouped(
    m: int,
    n: int,
    k: int,
    groups: int,
    layer_pass: str,
    is_k_major: bool,
    dtypes: tuple[DType, DType, DType],
    **fields: Any,
) -> Workload:
    """An input gradient is a forward product whose weights lie the other way."""
    layout = "TN" if is_k_major and layer_pass == "forward" else None
    fields |= {"rhs_dtype": dtypes[1], "out_dtype": dtypes[2], "layer_pass": layer_pass}
    return Workload(m, n, k, "", dtypes[0], layout, groups, **fields)


def _dtype(arrays: Layouts, name: str, storage: Storage) -> DType:
    if storage.mode == "groupwise":
        return DType.I4 if storage.packed else DType.I8
    return DType.E2M1 if storage.recipe.is_fp4 else arrays[name].dtype


def _layout(data: Layout, storage: Storage) -> Layout:
    """In the tensor's own order of axes, counting codes."""
    stored = Layout.of(storage.unpacked(data.shape), data.dtype) if storage.packed else data
    return stored.permute(storage.order(stored.ndim))


def _scaling(
    op: Product, arrays: Layouts, dtypes: tuple[DType, DType], notes: list[str]
) -> ScalingMode:
    """That of the last narrow operand, which a sweep takes for the weights'."""
    modes = [
        ScalingMode(storage.mode if f"{name}_scale" in arrays else "none")
        for name, storage, dtype in zip(OPERANDS, op.storages, dtypes, strict=True)
        if dtype not in WIDE
    ] or [ScalingMode.NONE]
    first, last = modes[0], modes[-1]
    if first.is_per_tensor and last.is_per_tensor:
        return last if first is last else ScalingMode.CURRENT
    if len(modes) == 2 and first.value != (last.recipe.for_activations or last.value):
        notes.append(f"{first.value} by {last.value} scales are listed as {last.value}")
    if op.storages[1].group_size not in (None, last.recipe.block[1]):
        notes.append(f"integer weights are listed with a group_size of {last.recipe.block[1]}")
    return last


def _epilogue(op: Product, arrays: Layouts, notes: list[str]) -> str:
    function = op.epilogue.function
    adds = "c" in arrays and bool(op.epilogue.beta or "beta" in arrays)
    terms = Terms("bias" in arrays, adds)
    named = terms._replace(activation=function.name or None, aux=len(function.results) > 1)
    if op.epilogue.quantize:
        notes.append("a product that quantizes its result is listed without that cast")
    if function == IDENTITY or (function.name and str(named) in EPILOGUES):
        return str(named)
    notes.append("a product with a function as its epilogue is listed without it")
    return str(terms)
