"""One size of product to sweep over, and the words that describe it."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from te_runtime.benchmark.strides import Strides
from te_runtime.core.aliases import DTypeLike
from te_runtime.core.dtypes import FLOATS, DType, dtype_name, find_dtype
from te_runtime.core.integers import integer_in
from te_runtime.core.scaling import ScalingMode
from te_runtime.ops.groups.sizes import MOST

MOST_ROWS = 10_000  # of a sweep
MOST_GROUPS = 1 << 16
MOST_NAME = 200  # characters
DTYPES = (*FLOATS, DType.E2M1)
RHS_DTYPES = (*DTYPES, DType.I4, DType.I8)
_DTYPE_ALIASES = {"fp16": "f16", "half": "f16", "fp32": "f32", "fp8": "e4m3", "fp4": "e2m1"}
_DTYPE_ALIASES |= {"fp8_e4m3": "e4m3", "float8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "i4": "int4"}


@dataclass(frozen=True)
class Workload:
    """What is set here holds, whatever the sweep's axes say."""

    m: int
    n: int
    k: int
    name: str = ""
    dtype: DType | None = None
    layout: str | None = None
    groups: int | None = None
    _: KW_ONLY
    rhs_dtype: DType | None = None
    out_dtype: DType | None = None
    scaling: ScalingMode | None = None
    epilogue: str | None = None
    layer_pass: str | None = None
    top_k: int | None = None
    batch: int | None = None
    strides: Strides = Strides()  # noqa: RUF009 (it is a tuple)
    fast_accum: bool | None = None
    tf32: bool | None = None
    count: int | None = None  # how often a program runs it, if that is known

    def to_dict(self) -> dict[str, Any]:
        """As data that JSON can hold, with None for what is left to the axes."""
        values = {"name": self.name} | vars(self) | {"strides": str(self.strides) or None}
        return {name: getattr(value, "value", value) for name, value in values.items()}


def count(value: Any, argument: str, most: int = MOST) -> int:
    return integer_in(value, argument, least=1, most=most)


def duration(value: Any, argument: str, most: float = math.inf) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{argument} is {value!r}; it must be a positive number of seconds")
    if float(value) > most:
        raise ValueError(f"{argument} is {value!r}; it must be at most {most:g}")
    return float(value)


def one_of(value: Any, choices: Sequence[str], argument: str) -> str:
    """In any case."""
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise ValueError(f"{argument} is {value!r}; choose from {', '.join(choices)}")


def dtype_of(value: DTypeLike, argument: str = "dtype", among: Sequence[DType] = DTYPES) -> DType:
    name = dtype_name(value).lower().removeprefix("torch.")
    dtype = find_dtype(_DTYPE_ALIASES.get(name, name))
    if dtype is None or dtype not in among:
        raise ValueError(f"{argument} is {value!r}; choose from {', '.join(map(str, among))}")
    return dtype


def name_of(value: str) -> str:
    if len(value) > MOST_NAME:
        raise ValueError(f"the name has {len(value):,} characters, and the limit is {MOST_NAME}")
    return value
