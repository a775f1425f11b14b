"""Policies for `jax.checkpoint` that save te_runtime's products as well as JAX's own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from te_runtime.ops.gemm.op import Product
from te_runtime.xla.primitive import Request

__all__ = ["dots_saveable", "dots_with_no_batch_dims_saveable", "with_products"]

# JAX shows a policy the operations inside a jit or a loop, but not those inside these.
_OPAQUE = ("custom_vjp_call", "custom_jvp_call", "te_runtime_bilinear")


def _batched(params: Mapping[str, Any]) -> Iterator[bool]:
    """For each of our products in an operation, whether it has a batch dimension."""
    request = params.get("request")
    if isinstance(request, Request) and isinstance(request.op, Product):
        yield request.is_batch_entry or any(getattr(request.op, "batch_dims", ()))
    for jaxpr in jaxprs_in_params(params):
        for equation in jaxpr.eqns:
            yield from _batched(equation.params)


@dataclass(frozen=True)
class _WithProducts:
    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        may_hold = primitive.name in ("te_runtime", *_OPAQUE)
        if not (may_hold and (batched := list(_batched(params)))):
            return self.policy(primitive, *operands, **params)
        batch = (0,) * all(batched)
        dims = ((len(batch),),) * 2, (batch,) * 2
        others = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        return self.policy(jax.lax.dot_general_p, *operands[:2], dimension_numbers=dims, **others)


def with_products(policy: Callable[..., Any]) -> Callable[..., Any]:
    """The policy, deciding on each of te_runtime's products as it does on a `dot_general`.

    It is told only whether the product has a batch dimension. A grouped product has none.
    """
    return _WithProducts(policy)


dots_saveable = with_products(jax.checkpoint_policies.dots_saveable)
"""Saves the result of every product."""

dots_with_no_batch_dims_saveable = with_products(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable
)
"""Saves the results of the layers' products, but not attention's scores."""
