"""Quantizing the products of any JAX function, by tracing it and running it again."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Literal

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.core.aliases import Array, PyTree
from te_runtime.core.scaling import ScalingMode
from te_runtime.jax.checkpoint_policies import with_products
from te_runtime.jax.context import has_state
from te_runtime.jax.dot_general import dot_general
from te_runtime.jax.grouped import grouped_dense
from te_runtime.jax.precision import is_highest
from te_runtime.jax.survey import BACKWARD, Dot, Filter, Origin, Survey, bodies_in, dots_in, survey

_log = logging.getLogger(__name__)


def quantized(
    function: Callable[..., Any],
    quantizer_set: QuantizerSet | None,
    *,
    filter: Filter | None = None,
) -> Any:
    """The function with its `dot_general` and `ragged_dot` calls quantized, in both passes.

    Apply `jax.grad` and `jax.jit` to the result. Its `explain(*args, **kwargs)` runs nothing, and
    tells which products are taken and which are left. A call that takes none is an error.

    Args:
        function: any pure JAX function. It is followed through `jit`, `scan`, `while_loop`, `cond`,
            `checkpoint` and `shard_map`, but not into a custom derivative.
        quantizer_set: a recipe without state, for all the products.
        filter: `filter(lhs, rhs, dims, scope)` says whether to take a product, given its operands'
            shapes, its dimension numbers and its named scope. It may answer "lhs" or "rhs" to
            name the kernel. By default `ragged_dot` is taken, and every product that has a sum
            and no batch dimension.
    """
    if has_state(quantizer_set):
        modes = (mode.value for mode in ScalingMode if not has_state(QuantizerSet.create(mode)))
        raise ValueError(
            f"{quantizer_set} has state, which a plain function cannot keep; choose from "
            f"{', '.join(map(repr, modes))}, or NVFP4 with stochastic_rounding=False. "
            "terj.nnx.convert and terj.linen.dot_general_cls take every recipe"
        )

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        jaxpr, found, rebuild = _traced(function, filter, args, kwargs)
        _report(found)
        return rebuild(_evaluate(quantizer_set, jaxpr, found))

    def explain(*args: Any, **kwargs: Any) -> Survey:
        leaves, structure = jax.tree.flatten((args, kwargs))
        shapes = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
        if not shapes:  # rebuilding the arguments would sort their dictionaries
            return _traced(function, filter, args, kwargs)[1]
        found = []

        def look(arrays: dict[int, Array]) -> None:
            given = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
            found.append(_traced(function, filter, *given)[1])

        jax.eval_shape(look, shapes)
        return found[0]

    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; pass something callable")
    vars(update_wrapper(wrapper, function, updated=())).update(explain=explain)
    return wrapper


def _traced(
    function: Callable[..., Any], filter: Filter | None, args: Any, kwargs: Any
) -> tuple[Any, Survey, Callable[[Sequence[Array]], PyTree]]:
    """The arguments become constants of the trace, so those that are no arrays stay as they are."""
    args, kwargs = [*map(_in_jax, args)], {name: _in_jax(x) for name, x in kwargs.items()}
    results: list[Any] = []

    def arrays() -> list[Array]:
        results[:] = jax.tree.flatten(function(*args, **kwargs))
        return [leaf for leaf in results[0] if isinstance(leaf, jax.Array)]

    def rebuild(values: Sequence[Array]) -> PyTree:
        (leaves, structure), rest = results, iter(values)
        return structure.unflatten(next(rest) if isinstance(x, jax.Array) else x for x in leaves)

    jaxpr = jax.make_jaxpr(arrays)()
    bare = {id(x) for x in (*args, *kwargs.values())}
    origins = [Origin.ARGUMENT if id(x) in bare else Origin.PARAMETER for x in jaxpr.consts]
    return jaxpr, survey(jaxpr, origins, filter), rebuild


def _in_jax(x: Any) -> Any:
    """NumPy would multiply two of its own arrays outside the trace."""
    is_float = isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.asarray(x) if is_float else x


def _report(found: Survey) -> None:
    _log.info("terj.quantized found:\n%s", found)
    if not found.taken:
        raise ValueError(f"terj.quantized took no product of this function. It found:\n{found}")
    if any(dot.reason == BACKWARD for dot in found):
        warnings.warn(
            "this function takes a gradient, whose products stay unquantized; apply "
            "terj.quantized to the loss, and jax.grad to the result",
            stacklevel=3,
        )


def _evaluate(quantizers: QuantizerSet | None, jaxpr: Any, found: Survey, *args: Array) -> Any:
    values = dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Array]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for index, equation in enumerate(jaxpr.eqns):
        source, entry = equation.source_info, found.found.get(index, {})
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            equation.ctx.manager,
        ):
            operands = read(equation.invars)
            if not any(dot.kernel for dot in dots_in(entry)):
                results = _bind(equation, equation.params, operands)
            elif isinstance(entry, Dot):
                results = [_product(quantizers, entry, equation, *operands)]
            else:
                results = _with_new_bodies(quantizers, entry, equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _bind(equation: Any, params: dict[str, Any], operands: Sequence[Array]) -> Any:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _with_new_bodies(
    quantizers: QuantizerSet | None,
    surveys: dict[str, list[Survey]],
    equation: Any,
    operands: list[Array],
) -> Any:
    params, name = dict(equation.params), equation.primitive.name
    if name in ("shard_map", "remat2"):
        body = partial(_evaluate, quantizers, params["jaxpr"], *surveys["jaxpr"])
        if name == "remat2":
            policy = params["policy"] and with_products(params["policy"])
            return jax.checkpoint(body, policy=policy, prevent_cse=params["prevent_cse"])(*operands)
        options = {key: params[key] for key in ("mesh", "in_specs", "check_vma")}
        options |= {"out_specs": [*params["out_specs"]], "axis_names": params["newly_manual_axes"]}
        return jax.shard_map(body, **options)(*operands)
    for key, each in surveys.items():
        new = tuple(map(partial(_retraced, quantizers), bodies_in(params[key]), each))
        params[key] = new if isinstance(params[key], tuple) else new[0]
    return _bind(equation, params, operands)


def _retraced(quantizers: QuantizerSet | None, jaxpr: Any, found: Survey) -> ClosedJaxpr:
    if not found.taken:
        return jaxpr
    return jax.make_jaxpr(partial(_evaluate, quantizers, jaxpr, found))(*jaxpr.in_avals)


def _product(
    quantizers: QuantizerSet | None, dot: Dot, equation: Any, lhs: Array, rhs: Array, *sizes: Array
) -> Array:
    """A model that names Precision.DEFAULT has not asked for FP8's fast accumulation."""
    like, (contracting, batch) = equation.outvars[0].aval, dot.dims
    options: dict[str, Any] = {
        "precision": "highest" if is_highest(equation.params["precision"] or "high") else "high",
        "preferred_element_type": like.dtype,
        "quantizer_set": quantizers,
    }
    if sizes:
        offset = equation.params["group_offset"]
        y = grouped_dense(lhs, rhs, sizes[0], contracting, group_offset=offset, **options)
    elif dot.kernel == "rhs":
        y = dot_general(lhs, rhs, dot.dims, **options)
    else:
        y = dot_general(rhs, lhs, (contracting[::-1], batch[::-1]), **options)
        first, rows = len(batch[0]), dot.lhs.ndim - len(batch[0] + contracting[0])
        y = jnp.moveaxis(y, range(y.ndim - rows, y.ndim), range(first, first + rows))
    placed = jax.typeof(y).sharding.spec == like.sharding.spec
    return y if placed else jax.sharding.reshard(y, like.sharding)
