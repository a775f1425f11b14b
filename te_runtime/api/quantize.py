"""`quantize` and `normalize`, and the fused forms that the JAX layers are made of."""

import operator
import sys
from dataclasses import replace
from numbers import Real
from typing import Any

from te_runtime.api import dispatch
from te_runtime.api.grouped_quantize import grouped_request
from te_runtime.api.groupwise import quantize_groupwise
from te_runtime.api.quantizer import Quantizer, require_quantizer
from te_runtime.api.scaled_tensor import Copy, ScaledTensor
from te_runtime.api.shape import describe
from te_runtime.arrays.libraries import adopt, is_jax
from te_runtime.core.aliases import Array, ArrayLike
from te_runtime.core.dtypes import DType, as_dtype
from te_runtime.core.scaling import ScalingMode
from te_runtime.ops.quantize.norm import Normalize
from te_runtime.ops.quantize.op import Quantize

_AMAXES = ("amax", "finite_amax")


def quantize(
    x: Array,
    q: Quantizer,
    *,
    usage: Any = None,
    flatten_axis: int = -1,
    group_sizes: ArrayLike = None,
    group_offset: ArrayLike = None,
) -> ScaledTensor:
    """Quantize a bf16, f16 or f32 array. Finite values saturate, and the others become NaN.

    Args:
        x: an array of any library.
        q: the quantizer. For delayed scaling, go on with `q.update(result.amax)`.
        usage: a TensorUsage or several; only the copies that they need on this device are made.
            None stands for all four.
        flatten_axis: x counts as a matrix whose columns are the axes from this one on.
        group_sizes, group_offset: as in `grouped_gemm`. Each group of the rows of an [M, K] x, or
            each matrix of a [G, K, N] x, is quantized on its own. For the latter, a quantizer with
            `n_groups` is enough.
    """
    require_quantizer(q, "q")
    x = x if is_jax(x) else adopt(x, "x")
    op, edges = Quantize(flatten_axis=operator.index(flatten_axis)), None
    routing: dict[str, Array] = {}
    if group_sizes is None and group_offset is not None:
        raise ValueError("group_offset needs group_sizes")
    if group_sizes is not None or q.n_groups is not None:
        if op.flatten_axis not in (-1, x.ndim - 1):
            raise ValueError(
                f"flatten_axis is {flatten_axis}, but a group's columns are the last axis"
            )
        op, routing, edges = grouped_request(x, q, group_sizes, group_offset)
    tensor = _cast(op, {"x": x, **routing}, q, usage)[0]
    return tensor._replace(_edges=edges) if edges else tensor


def normalize(
    x: Array,
    gamma: Array,
    beta: Array = None,
    *,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    quantizer: Quantizer | None = None,
    usage: Any = None,
) -> tuple[Any, Any, Any]:
    """LayerNorm or RMSNorm along the last axis, in float32. Returns (out, mu or None, rsigma).

    Args:
        x, gamma, beta: bf16, f16 or f32 arrays. RMSNorm has no beta.
        norm_type: "layernorm" or "rmsnorm".
        zero_centered_gamma: scale by 1 + gamma.
        epsilon: added to the variance.
        quantizer, usage: make `out` what `quantize` would make of it, without storing it first.
    """
    op = norm_op(norm_type, zero_centered_gamma, epsilon, beta)
    arrays = {"x": x, "gamma": gamma} | ({} if beta is None else {"beta": beta})
    if quantizer is None:
        results = dispatch.apply(op, arrays)
        return results["out"], results.get("mu"), results["rsigma"]
    q = require_quantizer(quantizer, "quantizer")
    cast = Quantize(zero_centered_gamma=op.zero_centered_gamma)
    if state := q._state_beside(x, "x") if q.seed is None else None:
        out, results = _norm_at_given_scale(op, cast, arrays, state, q, usage)
    elif q.scaling_mode.recipe.is_local:
        cast = replace(cast, norm="layernorm" if op.centred else "rmsnorm", epsilon=op.epsilon)
        out, results = _cast(cast, arrays, q, usage)
    else:  # the scales follow from a measurement, after which a pass makes the values again
        op = replace(op, gives=_AMAXES * (q.scaling_mode is ScalingMode.CURRENT))
        results = _across_shards(dispatch.apply(op, arrays))
        out = _cast(cast, arrays, q, usage, results)[0]
    return out, results.get("mu"), results["rsigma"]


def _norm_at_given_scale(
    op: Normalize,
    cast: Quantize,
    arrays: dict[str, Array],
    state: dict[str, Array],
    q: Quantizer,
    usage: Any,
) -> tuple[ScaledTensor, dict[str, Any]]:
    x, recast = arrays["x"], q.recast is not False
    in_two_calls, copies = recast and is_jax(x) and may_be_sharded(), q._copies(usage, x)
    op = replace(
        op,
        gives=(*copies, *_AMAXES[: 1 + in_two_calls]),
        q_dtype=q._q_dtype,
        recast=recast and not in_two_calls,
        margin=q.margin,
        power_of_two=q.power_of_two,
    )
    results = _across_shards(dispatch.apply(op, arrays | state), state["scale"])
    if not in_two_calls:
        cast, dtype = replace(cast, **q._settings(copies)), as_dtype(x.dtype, "x")
        return scaled_tensor(results, cast, q.scaling_mode, dtype, x.shape), results
    names = {side: first for first, side in cast.aliases.items()}
    first = {names.get(name, name): x for name, x in results.items() if name != "scale_inv"}
    return _cast(cast, arrays, q, usage, first)[0], results


def norm_op(norm_type: Any, zero_centered_gamma: Any, epsilon: Any, beta: Array) -> Normalize:
    name = str(norm_type).lower().replace("-", "").replace("_", "")
    if name not in ("layernorm", "rmsnorm"):
        raise ValueError(f'norm_type is {norm_type!r}; choose "layernorm" or "rmsnorm"')
    if name == "rmsnorm" and beta is not None:
        raise ValueError("rmsnorm has no beta; pass None")
    if not (isinstance(epsilon, Real) and float(epsilon) >= 0):
        raise ValueError(f"epsilon is {epsilon!r}; it must be a number, 0 or more")
    return Normalize(name == "layernorm", bool(zero_centered_gamma), float(epsilon), ("out",))


def quantize_values(
    op: Quantize, arrays: dict[str, Array], q: Quantizer | None, usage: Any
) -> tuple[Any, Any]:
    """What `op` makes of the arrays, quantized if there is a `q`, and any column sums."""
    if q is None:
        results = dispatch.apply(op, arrays)
        return results.get("out"), results.get("sums")
    tensor, results = _cast(op, arrays, q, usage)
    return tensor, results.get("sums")


def _cast(
    op: Quantize,
    arrays: dict[str, Array],
    q: Quantizer,
    usage: Any,
    known: dict[str, Array] | None = None,
) -> tuple[ScaledTensor, dict[str, Any]]:
    """The quantized values and all results. `known` holds those of an earlier call."""
    if q.group_size:
        return quantize_groupwise(op, arrays, q, usage), {}
    x, known = arrays["x"], dict(known or {})
    op = op.changed(**q._settings(q._copies(usage, x)))
    state = q._state_beside(x, "x", op.groups)

    def across_shards(results: dict[str, Array]) -> dict[str, Array]:
        """Inside shard_map, each shard's groups are its own, but delayed state may be shared."""
        is_shared = op.groups is None or (q.scale is not None and "finite_amax" not in results)
        return _across_shards(results, state.get("scale")) if is_shared else results

    final = {name: known.pop(name) for name in ("amax",) if name in known}
    if is_jax(x) and op.measurement not in known and may_be_sharded(op.groups is not None):
        known |= across_shards(_measured(op, arrays | known, state))
        final = {name: known.pop(name) for name in ("amax", "sums") if name in known}
    op = replace(op, column_sums=False) if "sums" in final else op
    results = across_shards(dispatch.apply(op, arrays | known | state)) | final
    shape = tuple(x.shape)
    if op.function or "x_rows" in arrays:
        shape = op.shape({name: describe(array, name) for name, array in arrays.items()})
    return scaled_tensor(results, op, q.scaling_mode, as_dtype(x.dtype, "x"), shape), results


def may_be_sharded(by_the_compiler: bool = False) -> bool:
    """Whether a traced JAX array may be one of several shards; or not one of a shard_map's."""
    jax = sys.modules["jax"]
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return bool(jax.device_count() > 1)
    return not (by_the_compiler and mesh.are_all_axes_manual)


def _measured(op: Quantize, arrays: dict[str, Array], state: dict[str, Array]) -> dict[str, Any]:
    """Measuring as a call of its own, so that all shards of a tensor can get one scale."""
    arrays = arrays | {name: state[name] for name in ("scale",) if name in state}
    layouts = {name: describe(array, name) for name, array in arrays.items()}
    if not op.resolve(layouts).measurements(layouts):
        return {}
    return dispatch.apply(replace(op, measure_only=True), arrays)


def _across_shards(results: dict[str, Array], scale: Array = None) -> dict[str, Any]:
    names = [name for name in (*_AMAXES, "colwise_amax") if is_jax(results.get(name))]
    if not names:
        return results
    from te_runtime.xla import sharding

    return results | {
        name: sharding.largest_over_manual_axes(results[name], scale) for name in names
    }


def scaled_tensor(
    results: dict[str, Array],
    op: Quantize,
    mode: ScalingMode,
    dq_dtype: DType,
    shape: tuple[int, ...],
) -> ScaledTensor:
    """From the results of an operation that has quantized values of that shape as `op` does."""
    table, copies = results.get("table"), {}
    for side, storage in op.storages_of(tuple(shape), ragged=table is not None).items():
        scales = results[f"{side}_scales" if storage.has_blocks else "scale_inv"]
        copy = Copy(results[side], scales, results.get(f"{side}_tensor_scale"), table)
        copies[side] = copy, storage
    return ScaledTensor._of(copies, results.get("amax"), mode, dq_dtype)
