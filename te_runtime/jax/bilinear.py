"""Forward-mode derivatives for a product whose own rule is a `jax.custom_vjp`.

A function that is linear in each of two operands is its own tangent. Its transposes, which its
reverse rule gives, are bilinear too, and so is its `vmap`. So one primitive serves every order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from te_runtime.core.aliases import Array


def bilinear(function: Callable[[Array, Array], Array], lhs: Array, rhs: Array) -> Array:
    """`function(lhs, rhs)`. It must close over no tracer."""
    if not any(isinstance(x, jax.core.Tracer) for x in (lhs, rhs)):
        return function(lhs, rhs)
    traced = jax.make_jaxpr(function)(lhs, rhs)
    # A transpose would otherwise keep the forward product and the other operand's gradient.
    used = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)[0]
    return _primitive.bind(lhs, rhs, jaxpr=ClosedJaxpr(used, traced.consts))


def _call(lhs: Array, rhs: Array, *, jaxpr: Any) -> Array:
    return jaxpr_as_fun(jaxpr)(lhs, rhs)[0]


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *, jaxpr: Any) -> tuple[Any, Any]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    side = int(ad.is_undefined_primal(rhs))

    def transposed(cotangent: Array, known: Array) -> Array:
        def linear(x: Array) -> Array:
            return _call(*((known, x) if side else (x, known)), jaxpr=jaxpr)

        zeros = ad.instantiate_zeros(ad.Zero(jaxpr.in_avals[side]))
        return jax.vjp(linear, zeros)[1](cotangent)[0]

    result = bilinear(transposed, cotangent, lhs if side else rhs)
    return (None, result) if side else (result, None)


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _primitive.bind(*operands, jaxpr=jaxpr), None
    mapped = jax.vmap(lambda lhs, rhs: _call(lhs, rhs, jaxpr=jaxpr), tuple(axes))
    return bilinear(mapped, *operands), 0


_primitive = Primitive("te_runtime_bilinear")
_primitive.def_impl(_call)
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals[0])
ad.defjvp(
    _primitive,
    lambda tangent, _, rhs, jaxpr: _primitive.bind(tangent, rhs, jaxpr=jaxpr),
    lambda tangent, lhs, _, jaxpr: _primitive.bind(lhs, tangent, jaxpr=jaxpr),
)
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_call, multiple_results=False))
