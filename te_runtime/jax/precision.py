"""What JAX's `precision` arguments ask of a product."""

from typing import Any

import jax
import numpy as np
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.xla import primitive


def algorithm_of(precision: Any) -> Any:
    """The dot algorithm that it or JAX's default names, or None for a plain `Precision`."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if isinstance(precision, str):
        precision = DotAlgorithmPreset.__members__.get(precision)
    named = isinstance(precision, DotAlgorithm | DotAlgorithmPreset)
    return precision if named and precision is not DotAlgorithmPreset.DEFAULT else None


def operand_dtypes(algorithm: Any) -> list[np.dtype[Any]]:
    """Those that an algorithm rounds its operands to. There are none if it takes any FP8 type.

    One that splits the operands into several terms imitates float32.
    """
    if algorithm is None:
        return []
    if isinstance(algorithm, DotAlgorithm):
        splits = algorithm.num_primitive_operations > 1
        types = [algorithm.lhs_precision_type, algorithm.rhs_precision_type]
    elif algorithm.name.startswith("ANY_F8"):
        return []
    else:
        splits = "_X" in algorithm.name
        types = [min(algorithm.supported_lhs_types, key=lambda it: np.dtype(it).itemsize)] * 2
    return [np.dtype(np.float32 if splits else each) for each in types]


def _level_of(algorithm: Any) -> Any:
    dtypes = operand_dtypes(algorithm)
    if np.float64 in dtypes:
        raise ValueError(f"precision is {algorithm}, but a layer multiplies in float32 at most")
    name = getattr(algorithm, "name", "")
    if name.endswith("FAST_ACCUM") or getattr(algorithm, "allow_imprecise_accumulation", False):
        return Precision.DEFAULT
    return Precision.HIGHEST if np.float32 in dtypes and name != "TF32_TF32_F32" else Precision.HIGH


def _levels(precision: Any) -> set[Any]:
    if algorithm := algorithm_of(precision):
        return {_level_of(algorithm)}
    if precision in (DotAlgorithmPreset.DEFAULT, "DEFAULT"):
        return {Precision.HIGH}  # it asks for nothing, fast accumulation included
    levels = precision if isinstance(precision, tuple | list) else (precision,)
    try:
        return set(map(Precision, levels))
    except ValueError:
        raise ValueError(
            f"precision is {precision!r}; pass a jax.lax.Precision or a jax.lax.DotAlgorithmPreset"
        ) from None


def is_highest(precision: Any) -> bool:
    if precision is None and not algorithm_of(None):
        return primitive.wants_highest_precision()
    return Precision.HIGHEST in _levels(precision)


def at_precision(quantizers: QuantizerSet, precision: Any) -> QuantizerSet:
    """A caller who names Precision.DEFAULT asks for fast accumulation, unless the set says."""
    if precision is None or quantizers.fast_accum is not None:
        return quantizers
    return quantizers._replace(fast_accum=_levels(precision) == {Precision.DEFAULT} or None)
