"""All that is static about one operation: frozen, hashable, and convertible to JSON."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self, TypeAlias

from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.encoding import decode, encode, spec_value
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.layout import Layout
from te_runtime.core.storage import Labels
from te_runtime.plans import format1
from te_runtime.steps.program import Builder

FORMAT_VERSION = 2  # exported JAX programs hold a spec's text

Layouts: TypeAlias = Mapping[str, Layout]
SCALAR = Layout.of((1,), DType.F32)

_replace: Any = lru_cache(maxsize=1024, typed=True)(replace)


@dataclass(frozen=True)
class Op(ABC):
    """An operation's options, without any shape, so that one value serves every shard and batch.

    Its arrays go by name. One called "out" is the caller's memory for the first result, and may
    be the very array called "c".
    """

    kinds: ClassVar[dict[str, type["Op"]]] = {}
    kind: ClassVar[str]
    attempts: ClassVar[int] = 1  # how many programs `plan` can offer, best first
    communicates: ClassVar[bool] = False

    strict: bool = field(default=False, kw_only=True)

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        cls.__hash__ = Op.__hash__  # type: ignore[method-assign]  # or dataclass would replace it
        Op.kinds[kind] = spec_value(cls)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every eager call looks its operation up."""
        return hash(tuple(self.__getstate__().values()))

    def changed(self, **fields: Any) -> Self:
        """`replace` for eager calls, which then get the same object, with its hash, each time."""
        op: Self = _replace(self, **fields)
        return op

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @abstractmethod
    def resolve(self, arrays: Layouts) -> Self:
        """Refuse arrays that do not fit, and settle the options that depend on them."""

    @abstractmethod
    def results(self, arrays: Layouts) -> dict[str, Layout]:
        """The outputs, in order."""

    @abstractmethod
    def plan(self, builder: Builder, attempt: int) -> None:
        """Add the steps. A later attempt is made when cuBLASLt declines the one before."""

    @property
    def aliases(self) -> dict[str, str]:
        """Inputs with the result that may take their memory. The plan is right either way."""
        return {}

    @property
    def rival(self) -> Self | None:
        """The operation in a kernel of our own, which autotune() times beside cuBLASLt."""
        return None

    def at_highest_precision(self) -> Self:
        """The operation with the defaults that JAX's highest precision implies."""
        return self

    def labels(self, arrays: Layouts) -> dict[str, Labels]:
        """Names for the axes of inputs and results, along which shards can work alone.

        Arrays that are left out are never sharded.
        """
        return {}

    def across_shards(self, name: str) -> str | None:
        """How the shards' results are joined along a label that the result lacks.

        That is their "sum", their "max" or their "amax". None means that all have the same.
        """
        if "scale" in name or name == "table":
            return None
        return "amax" if name.endswith("amax") else "sum"

    def on_shard(
        self, arrays: dict[str, Array], place: Callable[[str], tuple[Array, int]]
    ) -> tuple[Self, dict[str, Array]]:
        """What one shard runs. `place` gives its index along a label, and the number of shards."""
        return self, arrays

    def with_batch_axis(self, arrays: Layouts, mapped: set[str]) -> "Batching | None":
        """How one call can serve a whole vmap. None makes it a loop."""
        return None

    def typical_values(self, name: str, arrays: Layouts) -> HostArray | None:
        """Contents for an input that must not be random while the operation is timed."""
        return None


@dataclass(frozen=True)
class Batching:
    op: Op
    input_axes: Mapping[str, int]  # the inputs that get the new axis, and where
    output_axis: int


@dataclass(frozen=True)
class Spec:
    op: Op
    arrays: tuple[tuple[str, Layout], ...]  # the inputs, then "out" unless it is plain row-major

    @staticmethod
    def of(op: Op, arrays: Layouts) -> "Spec":
        """Check the arrays against the operation, and build their spec."""
        op = op.resolve(arrays)
        kept = dict(arrays)
        if out := arrays.get("out"):
            expected = op.results(arrays)["out"]
            _check_out(out, expected)
            if out == expected:
                del kept["out"]
        return Spec(op, tuple(kept.items()))

    @cached_property
    def inputs(self) -> dict[str, Layout]:
        return {name: layout for name, layout in self.arrays if name != "out"}

    @cached_property
    def outputs(self) -> dict[str, Layout]:
        given = {name: layout for name, layout in self.arrays if name == "out"}
        return self.op.results(self.inputs) | given

    @property
    def aliases(self) -> dict[int, int]:
        """`Op.aliases`, by position."""
        inputs, outputs = list(self.inputs), list(self.outputs)
        pairs = self.op.aliases.items()
        return {inputs.index(a): outputs.index(b) for a, b in pairs if a in inputs}

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "op": self.op.kind,
            "options": {name: encode(value) for name, value in self.op.__getstate__().items()},
            "arrays": {
                name: [layout.dtype.value, layout.shape, layout.strides, layout.alignment]
                for name, layout in self.arrays
            },
        }

    @staticmethod
    def from_dict(record: Mapping[str, Any]) -> "Spec":
        if record["format"] == 1:
            record = format1.upgraded(record)
        if record["format"] != FORMAT_VERSION or record["op"] not in Op.kinds:
            raise UnsupportedError(
                f"the program holds a {record['op']} of format {record['format']}, "
                "from a newer te_runtime; upgrade it"
            )
        options = {name: decode(value, name) for name, value in record["options"].items()}
        arrays = tuple(
            (name, Layout.of(shape, DType(dtype), strides, alignment))
            for name, (dtype, shape, strides, alignment) in record["arrays"].items()
        )
        return Spec(Op.kinds[record["op"]](**options), arrays)

    def __str__(self) -> str:
        return json.dumps(self.to_dict())


def _check_out(out: Layout, expected: Layout) -> None:
    if out.shape != expected.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {expected.shape}")
    if out.dtype is not expected.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {expected.dtype}")
    if out.may_repeat_elements:
        raise ValueError(f"out has strides {out.strides}, so its elements may overlap; copy it")


def axis_labels(prefix: str, count: int) -> Labels:
    return tuple(f"{prefix}{axis}" for axis in range(count))


def require_dtype(arrays: Layouts, name: str, allowed: tuple[DType, ...]) -> None:
    if name in arrays and arrays[name].dtype not in allowed:
        choices = ", ".join(map(str, allowed))
        raise TypeError(
            f"{name} has dtype {arrays[name].dtype.numpy}; convert it to one of {choices}, "
            "for example with ter.asarray"
        )


def require_shape(arrays: Layouts, name: str, shape: tuple[int, ...], meaning: str) -> None:
    if name in arrays and arrays[name].shape != shape:
        raise ValueError(f"{name} has shape {arrays[name].shape}; it must have {meaning}, {shape}")


def require_float32(**factors: float) -> None:
    for name, factor in factors.items():
        if DType.F32.max < abs(factor) < math.inf:
            raise ValueError(f"{name} is {factor}; it must lie within float32's range")


def require_scalar(arrays: Layouts, name: str) -> None:
    require_dtype(arrays, name, (DType.F32,))
    if name in arrays and arrays[name].size != 1:
        raise ValueError(f"{name} has shape {arrays[name].shape}; it must hold one value")
