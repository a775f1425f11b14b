"""An einsum of a layer's input and its kernel, as one `dot_general` that keeps their roles."""

from string import ascii_letters
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from opt_einsum.parser import parse_einsum_input  # type: ignore[import-untyped]

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array, ArrayLike, DTypeLike
from te_runtime.jax.context import as_input, as_operand
from te_runtime.jax.dot_general import dot_general
from te_runtime.layers.prequantized import Prequantized


class Equation(NamedTuple):
    """A label for each axis of the two operands and of the result."""

    x: str
    kernel: str
    out: str

    @staticmethod
    def of(subscripts: str, x: tuple[int, ...], kernel: tuple[int, ...]) -> "Equation":
        """With no ellipsis and no implicit result, for operands of those shapes."""
        if not isinstance(subscripts, str) or subscripts.count(",") != 1:
            raise ValueError(f"subscripts is {subscripts!r}; it needs two operands, x and kernel")
        try:
            inputs, out, _ = parse_einsum_input((subscripts, x, kernel), shapes=True)
        except ValueError as error:
            raise ValueError(f"subscripts is {subscripts!r}: {error}") from None
        equation = Equation._make([*inputs.split(","), out])
        for name, labels, shape in (("x", equation.x, x), ("kernel", equation.kernel, kernel)):
            if len(labels) != len(shape):
                raise ValueError(f"subscripts is {subscripts!r}, but {name} has shape {shape}")
        return equation

    def __str__(self) -> str:
        return f"{self.x},{self.kernel}->{self.out}"


def einsum(
    subscripts: str,
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    quantizer_set: QuantizerSet | None = None,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """`jnp.einsum` of two operands. `x` is quantized as the input and `kernel` as the kernel.

    The other arguments are `dot_general`'s. An axis that only one operand sums over, and a
    diagonal, are taken before that operand is quantized.
    """
    x = as_input(x)
    kernel = kernel if isinstance(kernel, Prequantized) else as_operand(kernel)
    labels = _without_broadcasts(Equation.of(subscripts, x.shape, kernel.shape), x, kernel)
    if quantizer_set is None and not isinstance(kernel, ScaledTensor):
        preferred_element_type = preferred_element_type or jnp.result_type(x, kernel.dtype)
    x, left = _reduced(x, labels.x, labels.kernel + labels.out)
    kernel, right = _reduced(kernel, labels.kernel, labels.x + labels.out)
    batch = [label for label in labels.out if label in left and label in right]
    summed = [label for label in right if label not in labels.out]
    dims = [[tuple(map(side.index, each)) for side in (left, right)] for each in (summed, batch)]
    y = dot_general(x, kernel, dims, precision, preferred_element_type, quantizer_set=quantizer_set)
    order = batch + [label for label in left + right if label not in batch + summed]
    y = y.transpose([order.index(label) for label in labels.out])
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def _without_broadcasts(equation: Equation, x: Array, kernel: Array) -> Equation:
    """An axis of 1 that meets a longer one gets a label of its own, and so is summed away."""
    left, right, out = equation
    unused = (label for label in ascii_letters if label not in left + right)
    sizes = dict(zip(right, kernel.shape, strict=True))
    for label, size in dict(zip(left, x.shape, strict=True)).items():
        if (other := sizes.get(label, size)) == size:
            continue
        if size == 1:
            left = left.replace(label, next(unused))
        elif other == 1:
            right = right.replace(label, next(unused))
        else:
            raise ValueError(
                f"in {equation}, {label!r} is {size} in x {x.shape} and {other} in the kernel "
                f"{kernel.shape}"
            )
    return Equation(left, right, out)


def _reduced(operand: Any, labels: str, needed: str) -> tuple[Any, str]:
    kept = "".join(label for label in dict.fromkeys(labels) if label in needed)
    if kept == labels:
        return operand, labels
    if isinstance(operand, ScaledTensor | Prequantized):
        raise ValueError(
            f"the equation reduces the kernel from {labels!r} to {kept!r} before the product, "
            "but it is already quantized; pass the array"
        )
    return jnp.einsum(f"{labels}->{kept}", operand), kept
