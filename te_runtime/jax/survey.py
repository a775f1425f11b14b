"""Finding the products of a traced function, and deciding which of them to quantize."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from te_runtime.core.dtypes import WIDE, dtype_name, find_dtype
from te_runtime.ops.gemm.dims import AxisPair

Filter: TypeAlias = Callable[[Any, Any, tuple[AxisPair, AxisPair], str], Any]

BACKWARD = "it belongs to a gradient"
# Operations whose bodies may be replaced. A custom derivative would not follow such a change.
_TRANSPARENT = ("jit", "scan", "while", "cond", "remat2", "shard_map", "closed_call", "eval_jaxpr")
_MOVES = (
    *("convert_element_type", "transpose", "reshape", "squeeze", "broadcast_in_dim", "copy"),
    *("slice", "dynamic_slice", "split", "stop_gradient", "name", "device_put"),
    *("sharding_constraint", "reshard", "pvary", "all_gather"),
)
_RAGGED = (((1,), (1,)), ((1,), (2,)))


class Origin(IntEnum):
    """Where a value comes from, if it has only been cast or moved. Higher is more like a kernel."""

    COMPUTED = 0
    ARGUMENT = 1  # an array that is an argument by itself
    PARAMETER = 2  # one in a pytree, or in a closure


class Operand(tuple[int, ...]):
    """An operand's shape. Like an array, it also has `shape`, `ndim` and `dtype`."""

    dtype: np.dtype[Any]

    @classmethod
    def of(cls, aval: Any) -> Self:
        operand = cls(aval.shape)
        operand.dtype = aval.dtype
        return operand

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self)

    @property
    def ndim(self) -> int:
        return len(self)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self)}"


class Dot(NamedTuple):
    """One `dot_general` or `ragged_dot` of a function."""

    scope: str
    operation: str
    lhs: Operand
    rhs: Operand
    dims: tuple[AxisPair, AxisPair]
    kernel: str | None  # "lhs" or "rhs", if it is taken
    reason: str | None  # why it is left

    def __str__(self) -> str:
        outcome = f"left: {self.reason}" if self.reason else f"taken, with {self.kernel} as kernel"
        place = f" in {self.scope}" if self.scope else ""
        return f"{self.operation} {self.lhs} x {self.rhs}{place}: {outcome}"


@dataclass
class Survey:
    """A function's products, as the lists `taken` and `left`. It prints a line for each."""

    # By an equation's index: its product, or a survey for each body of each of its parameters.
    found: dict[int, "Dot | dict[str, list[Survey]]"] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Dot]:
        for entry in self.found.values():
            yield from dots_in(entry)

    @property
    def taken(self) -> list[Dot]:
        return [dot for dot in self if dot.kernel]

    @property
    def left(self) -> list[Dot]:
        return [dot for dot in self if not dot.kernel]

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no dot_general and no ragged_dot"


def dots_in(entry: Dot | dict[str, list[Survey]]) -> list[Dot]:
    if isinstance(entry, Dot):
        return [entry]
    return [dot for surveys in entry.values() for each in surveys for dot in each]


def bodies_in(parameter: Any) -> list[Any]:
    values = parameter if isinstance(parameter, tuple) else (parameter,)
    return [value for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]


def survey(
    jaxpr: Any,
    inputs: Sequence[Origin],
    filter: Filter | None,
    scope: str = "",
    refusal: str | None = None,
) -> Survey:
    """`inputs` is for the last of the jaxpr's constants and arguments. Others are parameters."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    origins = dict.fromkeys(variables, Origin.PARAMETER)
    origins.update(zip(reversed(variables), reversed(inputs), strict=False))
    result = Survey()
    for index, equation in enumerate(jaxpr.eqns):
        name = equation.primitive.name
        operands = [
            Origin.PARAMETER if isinstance(x, Literal) else origins.get(x, Origin.COMPUTED)
            for x in equation.invars
        ]
        here = _joined(scope, str(equation.source_info.name_stack))
        if name in _MOVES:
            origins.update(dict.fromkeys(equation.outvars, operands[0]))
        elif name in ("dot_general", "ragged_dot_general"):
            result.found[index] = _decided(equation, operands, filter, here, refusal)
        elif bodies := {k: found for k, x in equation.params.items() if (found := bodies_in(x))}:
            inner = _joined(here, equation.params["name"] if name == "jit" else "")
            why = refusal or (None if name in _TRANSPARENT else f"it is inside a {name}")
            result.found[index] = {
                key: [survey(body, operands, filter, inner, why) for body in each]
                for key, each in bodies.items()
            }
    return result


def _joined(*scopes: str) -> str:
    return "/".join(scope for scope in scopes if scope)


def _decided(
    equation: Any, origins: list[Origin], filter: Filter | None, scope: str, refusal: str | None
) -> Dot:
    lhs, rhs = (Operand.of(x.aval) for x in equation.invars[:2])
    ragged = equation.params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"]
    contracting, batch = ((tuple(left), tuple(right)) for left, right in numbers)
    operation = "ragged_dot" if ragged else "dot_general"
    dot = Dot(scope, operation, lhs, rhs, (contracting, batch), None, None)
    if reason := refusal or _refusal(dot, equation):
        return dot._replace(reason=reason)
    choice = filter(lhs, rhs, dot.dims, scope) if filter else True
    reason = _left_by_default(dot) if filter is None else None if choice else "the filter said so"
    if not reason and "transpose(" in scope:
        reason = BACKWARD
    if reason:
        return dot._replace(reason=reason)
    if ragged:
        return dot._replace(kernel="rhs")
    return dot._replace(kernel=choice if choice in ("lhs", "rhs") else _kernel(dot, *origins))


def _refusal(dot: Dot, equation: Any) -> str | None:
    dtypes = dot.lhs.dtype, dot.rhs.dtype, equation.outvars[0].aval.dtype
    if any(find_dtype(dtype) not in WIDE for dtype in dtypes):
        return "only bf16, f16 and f32 can be quantized"
    if numbers := equation.params.get("ragged_dot_dimension_numbers"):
        axes = (*numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions)
        ranks = dot.lhs.ndim, dot.rhs.ndim, equation.invars[2].aval.ndim
        if (ranks, axes) != ((2, 3, 1), (0, 0)) or dot.dims[0] not in _RAGGED:
            return "it is not [M, K] by a stack of matrices"
    return None


def _left_by_default(dot: Dot) -> str | None:
    """An outer product, such as that of rotary positions, would lose digits and gain no speed."""
    (contracting, _), (batch, _) = dot.dims
    if batch:
        return "it has a batch dimension"
    return "it sums nothing" if math.prod(dot.lhs[axis] for axis in contracting) == 1 else None


def _kernel(dot: Dot, lhs: Origin, rhs: Origin) -> str:
    """`jnp.einsum` may swap the operands, and Equinox writes `weight @ x`.

    An input's summed axes are usually last. Where that decides nothing, origins do.
    """
    contracting, batch = dot.dims
    ends, free = [], []
    for operand, summed, shared in zip((dot.lhs, dot.rhs), contracting, batch, strict=True):
        free.append([axis for axis in range(operand.ndim) if axis not in summed + shared])
        ends.append(all(axis < each for axis in free[-1] for each in summed))
    if all(free) and ends[0] != ends[1]:
        return "rhs" if ends[0] else "lhs"
    if lhs != rhs:
        return "lhs" if lhs > rhs else "rhs"
    return "lhs" if free[0] and not free[1] else "rhs"
