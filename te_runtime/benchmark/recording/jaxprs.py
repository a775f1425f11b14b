"""The products of a traced JAX function."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from te_runtime.benchmark.recording.specs import (
    Found,
    dense,
    float_dtypes,
    grouped,
    left_out,
    of_spec,
)
from te_runtime.benchmark.strides import Strides
from te_runtime.benchmark.workload import MOST_NAME
from te_runtime.core.dtypes import DType
from te_runtime.core.layout import Layout
from te_runtime.core.scaling import ScalingMode
from te_runtime.jax.precision import algorithm_of, is_highest, operand_dtypes
from te_runtime.ops.gemm.dims import Dims
from te_runtime.plans.spec import Op, Spec

Entry = tuple[Found, str, int]  # with its name, and how often it runs
_UNCOUNTED = {
    "while": "the products of a while_loop are counted for one turn",
    "cond": "the products of every branch of a cond are counted",
}


def products_of(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Entry]:
    return _walk(jax.make_jaxpr(function)(*args, **kwargs).jaxpr, "", 1)


def _walk(jaxpr: Any, scope: str, times: int) -> Iterator[Entry]:
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        here = "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))
        avals = [variable.aval for variable in equation.invars]
        request = params.get("request")
        if isinstance(op := getattr(request, "op", None), Op):
            spec = None if op.communicates else Spec.of(op, request.layouts(avals))
            other = left_out("a collective product") if "gemm" in op.kind else Found(None)
            yield of_spec(spec) if spec else other, (here or op.kind)[-MOST_NAME:], times
        elif name in ("dot_general", "ragged_dot_general"):
            found = _dot(params, avals[0], avals[1], equation.outvars[0].aval)
            yield found, (here or name)[-MOST_NAME:], times
        elif name == "pallas_call":
            yield left_out("a Pallas kernel"), "", times
        else:
            turns = params["length"] if name == "scan" else 1
            for body in jaxprs_in_params(params):
                for entry in _walk(body, here, times * turns):
                    yield entry
                    if name in _UNCOUNTED and entry[0].workload:
                        yield Found(None, (_UNCOUNTED[name],)), "", 1


def _dot(params: dict[str, Any], lhs: Any, rhs: Any, out: Any) -> Found:
    if not (lhs.size and rhs.size):
        return Found(None)
    precision = params["precision"] or jax.lax.Precision.DEFAULT
    left, right = operand_dtypes(algorithm_of(precision)) or (lhs.dtype, rhs.dtype)
    if isinstance(dtypes := float_dtypes(left, right, out.dtype), Found):
        return dtypes
    fields: dict[str, Any] = {"scaling": ScalingMode.NONE, "epilogue": "none"}
    if DType.F32 in dtypes[:2] and is_highest(precision):
        fields["tf32"] = False
    if dtypes[0].is_fp8 and dtypes[1].is_fp8:  # XLA's default is fast accumulation
        fields["fast_accum"] = not is_highest(precision)
    if numbers := params.get("ragged_dot_dimension_numbers"):
        return _ragged(numbers, lhs.shape, rhs.shape, out.shape, dtypes, fields)
    contracting, batch = ((tuple(a), tuple(b)) for a, b in params["dimension_numbers"])
    if not contracting[0]:  # XLA multiplies these elementwise
        return Found(None)
    dims = Dims.of(lhs.shape, rhs.shape, contracting, batch)
    layouts = [Layout.of(x.shape, dtype) for x, dtype in zip((lhs, rhs), dtypes, strict=False)]
    workload = dense(dims, layouts, dtypes, **fields)
    return Found(replace(workload, strides=Strides()))  # XLA places its own arrays


def _ragged(numbers: Any, lhs: Any, rhs: Any, out: Any, dtypes: Any, fields: Any) -> Found:
    contracting, batch = ((tuple(a), tuple(b)) for a, b in numbers.dot_dimension_numbers)
    if len(lhs) == 2 and tuple(numbers.lhs_ragged_dimensions) == (0,) and not batch[0]:
        (m, k), n = lhs, out[-1]
        if contracting == ((0,), (0,)) and len(rhs) == 2:
            return Found(grouped(m, n, k, out[0], "wgrad", False, dtypes, **fields))
        if contracting[0] == (1,) and len(rhs) == 3:
            groups, is_k_major = rhs[numbers.rhs_group_dimensions[0]], contracting[1] == (2,)
            return Found(grouped(m, n, k, groups, "forward", is_k_major, dtypes, **fields))
    return left_out("a ragged_dot that is no pass of an experts layer")
