"""Planning a product of 16-bit activations by narrow weights: its tiles, and any split of K."""

from dataclasses import replace
from typing import NamedTuple

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.layout import ceil_div, round_up
from te_runtime.ops.gemm.bound import bind
from te_runtime.ops.gemm.hopper.decoding import (
    SHORT,
    SLICE_K,
    DecodingProduct,
    WeightFormat,
    granularity,
    split_k,
)
from te_runtime.ops.gemm.hopper.kernel import loadable, pairing_of
from te_runtime.ops.gemm.hopper.variants import BLOCK_COLUMNS, Variant
from te_runtime.ops.gemm.problem import Matrices, OrderedOperand, Problem
from te_runtime.ops.groups.gather import GatherRows
from te_runtime.steps.program import Builder

_MOST_SPLITS = 8
_SPREAD = 1.5  # the tallest of most groups, over the mean

# An H100's rates, rounded: they only choose between right plans.
_ROW_SECONDS = 3.7e-11  # for one row of a tile, and one element of K
_DECODE_SECONDS = 2.6e-9  # for a tile's columns, and one element of K
_STAGE_SECONDS = 4e-8
_TILE_SECONDS = 1e-6
_SUM_SECONDS = 2e-6
_BYTES_PER_SECOND = 2.9e12
_DEQUANTIZED_ROWS = 4096  # from here on, wide weights multiply enough faster to pay for their copy


class Tiles(NamedTuple):
    variant: Variant
    splits: int


def applies(problem: Problem) -> bool:
    is_narrow = problem.rhs.operand.is_quantized
    return is_narrow and problem.lhs.dtype in (DType.BF16, DType.F16) and not problem.ragged_k


def refusal(problem: Problem) -> str | None:
    rhs = problem.rhs
    operand, storage, name = rhs.operand, rhs.storage, rhs.operand.data.buffer
    if storage.indexed:
        return f"an index names {name}'s blocks"
    if rhs.dtype.is_4_bit and not storage.packed:
        return f"{name}'s codes are not packed"
    if operand.zero_points and operand.zero_points.dtype is not operand.data.dtype:
        return f"{name}'s zero points do not have its data's dtype"
    if not storage.has_blocks:
        return None
    if not (rhs.block and rhs.is_one_matrix_each) or rhs.block[1] == 1:
        return f"{name}'s scales do not run along the contracted axis"
    if (storage.packed or storage.permuted) and not rhs.has_k_last:
        return f"{name} is not packed along the contracted axis"
    if rhs.block[1] % SLICE_K and rhs.block[1] < problem.shape[3]:
        return f"{name}'s blocks are no multiples of {SLICE_K}"
    return None


def epilogue_refusal(problem: Problem, arch: Arch) -> str | None:
    if problem.epilogue.quantize or problem.epilogue.function.has_reductions:
        return "beside narrow weights, the hopper kernel neither reduces nor quantizes"
    if (splits := tiles(problem, arch).splits) > 1:
        return f"it adds up the {splits} parts of K"
    return None


def is_faster(problem: Problem) -> bool:
    """Than dequantizing first, which takes f16 activations into a float32 product."""
    return _rows(problem) < _DEQUANTIZED_ROWS or problem.lhs.dtype is DType.F16


def _format(problem: Problem) -> WeightFormat:
    """Under batch invariance, where the scales are applied cannot depend on M."""
    rhs, scales = problem.rhs, problem.rhs.operand.scales
    code = DType.I4 if rhs.storage.group_size and rhs.storage.packed else rhs.dtype
    if not (scales and rhs.block and rhs.block[1]):
        return WeightFormat(code, problem.lhs.dtype, None)
    each = WeightFormat(code, problem.lhs.dtype, scales.dtype)
    pays = each.has_cheaper_accumulator(rhs.block[1], _tallest(problem))
    return each._replace(
        scales_accumulator=each.may_overflow or (pays and not problem.batch_invariant)
    )


def _matrices_used(problem: Problem) -> int:
    count, m, _, _ = problem.shape
    return max(min(count, m), 1) if problem.ragged else count


def _rows(problem: Problem) -> int:
    """That a matrix of weights can expect."""
    return ceil_div(problem.shape[1], _matrices_used(problem) if problem.ragged else 1)


def _tallest(problem: Problem) -> float:
    return min(_rows(problem) * _SPREAD, problem.shape[1])


def tiles(problem: Problem, arch: Arch) -> Tiles:
    """The fastest by a model. Under batch invariance, the order of a sum cannot depend on M."""
    (_, _, n, k), rows, weight_format = problem.shape, _rows(problem), _format(problem)
    variants, tallest = weight_format.variants, _tallest(problem)
    enough = next((each for each in variants if each.tile_rows >= tallest), variants[-1])
    shorter = [each for each in variants if SHORT <= each.tile_rows < enough.tile_rows]
    heights = [enough, *shorter * (not problem.ragged)]
    most = 1 if problem.batch_invariant else _MOST_SPLITS
    counts = {ceil_div(k, split_k(k, splits)) for splits in range(1, most + 1)}
    shape, weights = (_matrices_used(problem), rows, n), problem.rhs.operand.data

    def seconds(each: Tiles) -> float:
        variant, unit = each.variant, granularity(each.variant)
        down = ceil_div(rows, variant.tile_rows)
        if not problem.ragged:
            down = variant.row_tiles((shape[0] * each.splits, rows, n), unit, arch.sm_count)
        units = shape[0] * down * ceil_div(n, BLOCK_COLUMNS * variant.cluster) * each.splits
        waves = ceil_div(units, variant.clusters(arch.sm_count))
        per_k = round_up(ceil_div(rows, down), unit) * _ROW_SECONDS + _DECODE_SECONDS
        per_k += _STAGE_SECONDS / weight_format.block_k(variant)
        busy = waves * (split_k(k, each.splits) * per_k + _TILE_SECONDS)
        reading = weights.nbytes * shape[0] / problem.shape[0] / _BYTES_PER_SECOND
        partials = 8 * each.splits * shape[0] * rows * n / _BYTES_PER_SECOND
        return max(busy, reading) + (each.splits > 1) * (_SUM_SECONDS + partials)

    return min((Tiles(each, splits) for splits in sorted(counts) for each in heights), key=seconds)


def _weights(builder: Builder, rhs: OrderedOperand, in_blocks: bool) -> tuple[Matrices, Matrices]:
    """With the scales that change along K, and with those that do not."""
    batch, n, k = rhs.shape
    data = loadable(builder, builder.regrouped(rhs.view, rhs.storage.data_shape((batch, n, k))))
    scaled = Matrices(data, rhs.scales(builder), rhs.block or (0, 0))
    if not in_blocks:
        return Matrices(data), scaled
    if of_tensor := rhs.operand.tensor_scale:
        stride = of_tensor.strides[0] if of_tensor.size > 1 else 0
        of_tensor = replace(of_tensor, shape=(of_tensor.size, 1, 1), strides=(stride, 0, 0))
    return scaled, Matrices(data, of_tensor)


def _activations(builder: Builder, problem: Problem) -> Matrices:
    """With their columns in the order of the weights' data."""
    data, positions = problem.lhs.matrices(builder).data, problem.rhs.operand.positions
    if not positions:
        return Matrices(loadable(builder, data))
    batch, m, k = data.shape
    moved = builder.scratch(data.buffer, (batch, m, round_up(k, 8)), data.dtype).slice(2, 0, k)
    source, target = (builder.regrouped(view, (batch * m, k)).mT for view in (data, moved))
    builder.add(GatherRows(source, builder.contiguous(positions), target, scatters=True))
    return Matrices(moved)


def plan(builder: Builder, problem: Problem) -> None:
    weight_format, variant = _format(problem), tiles(problem, builder.arch).variant
    lhs, zeros = _activations(builder, problem), problem.rhs.operand.zero_points
    rhs, factors = _weights(builder, problem.rhs, bool(weight_format.scale))
    draws = problem.ragged and variant.tile_rows > SHORT  # short tiles all cost the same
    counter = builder.scratch("counter", (1,), DType.I32) if draws else None
    table, partials = problem.add_table(builder, variant.tile_rows, counter), problem.partials
    step = DecodingProduct(
        lhs,
        rhs,
        bind(builder, problem.epilogue, fused=True),
        table,
        batch_invariant=problem.batch_invariant,
        fast_accum=False,
        pairing=pairing_of(problem),
        counter=counter,
        variant=variant,
        planned_variant=variant,
        format=weight_format,
        zero_points=zeros and problem.rhs.like_scales(builder, zeros),
        factors=factors,
        partials=partials,
    )
    builder.add(replace(step, table=step.tiles(builder.arch)))
