"""The "hopper" backend: what the project's own wgmma kernel declines, and what it costs."""

from dataclasses import replace

from te_runtime.core import activations
from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.expression import ON_AXIS
from te_runtime.core.layout import ceil_div
from te_runtime.ops.gemm import cast
from te_runtime.ops.gemm.bound import bind
from te_runtime.ops.gemm.hopper import weight_only
from te_runtime.ops.gemm.hopper.kernel import (
    CHUNK,
    LINE_BYTES,
    HopperProduct,
    is_loadable,
    loadable,
    pairing_of,
)
from te_runtime.ops.gemm.hopper.variants import COOPERATIVE, PING_PONG
from te_runtime.ops.gemm.problem import Matrices, OrderedOperand, Problem
from te_runtime.ops.gemm.reductions import Reductions
from te_runtime.ops.groups.sizes import MOST
from te_runtime.steps.program import Builder

_MOST_CACHED_STRIDE = 16  # between the scales of rows
# A product with fewer columns, or fewer rows in a group, would not win back a copy of its scales.
_MANY_COLUMNS, _MANY_ROWS = 1024, 128

# Each tile gathers its rows anew. Beside a wider operand, that costs more than a copy.
MOST_GATHERED_WIDTH = 1024

# An H100's rates, rounded: they only choose between two right plans.
_ROW_SECONDS = 3.1e-9  # for one row of a tile, in one k-block
_PROMOTION_FACTOR = 1.12
_EXPOSED_SECONDS = 1.4e-12  # for each element, of an epilogue that nothing hides
_BYTES_PER_SECOND = 2.7e12
_LEAST_GAIN_SECONDS = 3e-6  # a smaller one is not worth some seconds of compiling


def refusal(problem: Problem, arch: Arch) -> str | None:
    lhs, rhs = problem.lhs.dtype, problem.rhs.dtype
    if reason := arch.wgmma_refusal():
        return reason
    if max(problem.shape) > MOST:
        return "it takes sizes up to 2^30"
    if weight_only.applies(problem):
        return weight_only.refusal(problem)
    if lhs.size == 1 or rhs.size == 1:
        return _fp8_refusal(problem, arch)
    if lhs is not rhs or lhs is DType.F32:
        return "it multiplies bf16 and f16 only"
    for operand in problem.operands if problem.ragged else ():  # a dense product's are copied
        if not _is_readable(problem, operand):
            name = operand.view.buffer
            return f"TMA needs {name}'s rows contiguous, in order and aligned to 16 bytes"
    return None


def _fp8_refusal(problem: Problem, arch: Arch) -> str | None:
    for operand in problem.operands:
        name, scale_dtype = operand.view.buffer, operand.storage.recipe.scale_dtype
        if scale_dtype is not DType.F32:
            return f"{arch.name} has no instructions for {scale_dtype} scales"
        if not operand.dtype.is_fp8:
            return f"{name} is {operand.dtype}, not FP8"
        if operand.block is None:
            return "blocks straddle the matrices of a stack; quantize it with n_groups"
        if operand.block[1] not in (0, LINE_BYTES):
            return f"{name}'s scales do not run along the contracted axis"
    padded = [operand.storage.is_padded for operand in problem.operands]
    if problem.ragged_k and not all(padded):
        return 'ragged="k" needs the colwise copies that quantize(group_sizes=...) makes'
    if any(padded) and not problem.ragged_k:
        return "it needs the rowwise copy of the operand whose rows the groups divide"
    return None


def _is_readable(problem: Problem, operand: OrderedOperand) -> bool:
    """Whether TMA and wgmma can take it as it lies. Only its outer axes can be ragged."""
    view = operand.view.reshape(operand.shape)
    if view is None or view.dtype.is_fp8:
        return bool(view and is_loadable(view))
    has_ragged_rows = problem.epilogue.ragged and operand is problem.lhs
    has_odd_halves = (
        operand is problem.rhs and pairing_of(problem) == "kHalves" and view.shape[1] % 16
    )
    as_k_major = is_loadable(view) and not problem.ragged_k
    return as_k_major or (is_loadable(view.mT) and not (has_ragged_rows or has_odd_halves))


def epilogue_refusal(problem: Problem, arch: Arch) -> str | None:
    epilogue = problem.epilogue
    if weight_only.applies(problem) and (reason := weight_only.epilogue_refusal(problem, arch)):
        return reason
    if epilogue.quantize and (reason := cast.refusal(epilogue)):
        return reason
    on_own_axis = epilogue.function.pairing("acc") in ON_AXIS
    if epilogue.function.pairings and epilogue.column_axes != 1 + on_own_axis:
        return "the hopper kernel pairs only the columns of a single axis"
    if epilogue.reduced_split not in (None, epilogue.product_split):
        return "the hopper kernel reduces only over all of a matrix's rows or columns"
    return None


def gathers(problem: Problem, operand: OrderedOperand) -> bool:
    """Whether the kernel, which takes the problem, should read this operand through its index."""
    data, (groups, m, n, _) = operand.operand.data, problem.shape
    (rows, width), stride = data.shape, data.strides[0]
    if problem.rhs.dtype.size == 1 or not is_loadable(data) or width % CHUNK:
        return False
    is_plain = problem.epilogue.function == activations.IDENTITY
    if rows * stride + width >= CHUNK << 31 or (problem.ragged_k and not is_plain):
        return False
    if operand is problem.rhs:
        is_alone = pairing_of(problem) == "kNone" and not problem.lhs.row_index
        return is_alone and m <= MOST_GATHERED_WIDTH
    return n <= MOST_GATHERED_WIDTH or (m < _MANY_ROWS * groups and not problem.ragged_k)


def is_faster(problem: Problem, arch: Arch) -> bool:
    """Than cuBLASLt and a separate epilogue, on a dense problem whose epilogue it can fuse."""
    (batch, m, n, k), size = problem.shape, problem.lhs.dtype.size
    if size == 2 and not all(_is_readable(problem, operand) for operand in problem.operands):
        return False
    promotes = size == 1 and (not problem.fast_accum or 128 in problem.lhs.storage.block)
    variant = COOPERATIVE[0] if promotes else PING_PONG[0]
    row_tiles = variant.row_tiles((batch, m, n), 128 if promotes else 32, arch.sm_count)
    rows = variant.rows_per_cluster((batch, m, n), row_tiles, arch.sm_count)
    row_seconds = ceil_div(k * size, LINE_BYTES) * _ROW_SECONDS
    reading = batch * (m + n) * k * size / _BYTES_PER_SECOND
    fused = max(rows * row_seconds * (_PROMOTION_FACTOR if promotes else 1), reading)
    fused += promotes * batch * m * n * _EXPOSED_SECONDS
    library = max(1.1 * batch * m * n / 128 / arch.sm_count * row_seconds, reading)
    return fused + _LEAST_GAIN_SECONDS < library + 8 * batch * m * n / _BYTES_PER_SECOND


def _matrices(builder: Builder, problem: Problem, operand: OrderedOperand) -> Matrices:
    matrices = operand.matrices(builder)
    if _is_readable(problem, operand):
        return matrices
    return matrices._replace(data=loadable(builder, matrices.data))


def _with_scales_transposed(builder: Builder, problem: Problem, lhs: Matrices) -> Matrices:
    """Each k-block reads a scale of every row. From long rows, those overflow the L1 cache."""
    groups, m, n, _ = problem.shape
    if not (lhs.scales and lhs.block == (1, LINE_BYTES)) or problem.ragged_k:
        return lhs
    if n < _MANY_COLUMNS or m < _MANY_ROWS * groups or lhs.scales.strides[1] <= _MOST_CACHED_STRIDE:
        return lhs
    scales = lhs.scales.mT
    copy = builder.stage(scales, scales.shape, "each k-block then reads its scales in one run").mT
    return lhs._replace(scales=replace(copy, strides=(lhs.scales.strides[0], *copy.strides[1:])))


def plan(builder: Builder, problem: Problem) -> None:
    if weight_only.applies(problem):
        weight_only.plan(builder, problem)
        return
    lhs, rhs = (_matrices(builder, problem, operand) for operand in problem.operands)
    lhs = _with_scales_transposed(builder, problem, lhs)
    counter = problem.ragged and builder.scratch("counter", (1,), DType.I32)
    table = problem.add_table(builder, COOPERATIVE[0].tile_rows, counter)
    epilogue = bind(builder, problem.checked_epilogue(builder, table), fused=True)
    step = HopperProduct(
        lhs,
        rhs,
        epilogue,
        table,
        batch_invariant=problem.batch_invariant,
        fast_accum=problem.fast_accum,
        pairing=pairing_of(problem),
        counter=counter,
    )
    step = replace(step, variant=step.choices[0])
    table, warps = step.tiles(builder.arch), 8 if step.promotes else 4
    reductions = Reductions(builder, table, step.variant.tile_rows, warps, problem.epilogue.ragged)
    step = replace(step, table=table, epilogue=reductions.attached(epilogue))
    builder.add(step)
    quantize, views = problem.epilogue.quantize, problem.epilogue.views
    if epilogue.cast and quantize and quantize.recast and "scale" in views:
        again = replace(step.epilogue, cast=epilogue.cast.again(views.get("may_recast")))
        builder.add(replace(step, epilogue=again, counter=None, is_second_run=True))
    for finish in reductions.steps:
        builder.add(finish)
