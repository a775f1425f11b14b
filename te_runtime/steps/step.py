"""Views of a plan's buffers, and what every step provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import ClassVar, Protocol, Self, TypeAlias

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.expression import ON_AXIS, lane_shape, without_lanes
from te_runtime.core.layout import MAX_ALIGNMENT, Layout
from te_runtime.steps.algorithm import Algorithm as Algorithm


@dataclass(frozen=True)
class View(Layout):
    """Elements of a named buffer: an input, an output or a slice of the scratch memory."""

    buffer: str
    offset: int = 0  # in bytes

    @staticmethod
    def whole(buffer: str, layout: Layout) -> "View":
        return View(layout.shape, layout.dtype, layout.strides, layout.alignment, buffer)

    def __str__(self) -> str:
        return f"{self.buffer}:{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def is_packed(self) -> bool:
        """Whether each run of eight elements along the last axis is one aligned vector."""
        return self.has_dense_rows and self.row_alignment >= min(8 * self.dtype.size, MAX_ALIGNMENT)

    def slice(self, axis: int, start: int, stop: int) -> Self:
        shape = list(self.shape)
        shape[axis] = stop - start
        skipped = start * self.strides[axis] * self.dtype.size
        alignment = math.gcd(self.alignment, skipped)
        return replace(self, shape=tuple(shape), offset=self.offset + skipped, alignment=alignment)

    def corner(self, shape: tuple[int, ...]) -> Self:
        """The leading elements along each axis."""
        return replace(self, shape=shape)

    def broadcast(self, shape: tuple[int, ...]) -> Self:
        """The view repeated along new leading axes, and along its own axes of one element."""
        new = len(shape) - self.ndim
        axes = zip(self.shape, shape[new:], self.strides, strict=True)
        strides = (0,) * new + tuple(stride * (old == extent) for old, extent, stride in axes)
        return replace(self, shape=shape, strides=strides)

    def lane(self, pairing: str | None, lane: int) -> Self:
        """What an expression sees as that lane. A view that broadcasts is the same in both."""
        axis = ON_AXIS.get(pairing or "", -1)
        if not pairing or self.ndim < -axis or (pairing not in ON_AXIS and self.shape[-1] == 1):
            return self
        shape = lane_shape(self.shape, pairing)
        if pairing == "halves":
            return self.slice(-1, lane * shape[-1], (lane + 1) * shape[-1])
        lane = min(lane, max(self.shape[axis] - 1, 0))
        *outer, inner = self.strides
        strides = (
            without_lanes(self.strides, pairing) if pairing in ON_AXIS else (*outer, 2 * inner)
        )
        return replace(self.slice(axis, lane, lane + 1), shape=shape, strides=strides)


class Memory(Protocol):
    """Host memory, as the interpreter shows it to a step."""

    def __getitem__(self, view: View) -> HostArray: ...

    def address(self, view: View) -> int: ...

    def load(self, view: View) -> HostArray:
        """A float32 copy of the view."""

    def store(self, view: View, values: HostArray) -> None:
        """Round float32 values to the view's type, and write them."""


@dataclass(frozen=True)
class Step(ABC):
    # The fields whose views the step may write, for the race check of plans with two streams.
    written: ClassVar[tuple[str, ...]] = ("target",)

    why: str = field(default="", kw_only=True, compare=False)  # shown by explain()
    side: bool = field(default=False, kw_only=True)  # on the second stream, not the caller's

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def interpret(self, memory: Memory) -> None:
        """Do on host memory what the GPU does."""

    @property
    def views(self) -> list[View]:
        return list(_views_in(self))

    @property
    def writes(self) -> list[View]:
        return list(_views_in(tuple(getattr(self, name, None) for name in self.written)))

    def refusal(self, arch: Arch) -> str | None:
        """Why the device cannot run this step."""
        views = (getattr(self, item.name) for item in fields(self))
        uses_fp8 = any(isinstance(view, View) and view.dtype.is_fp8 for view in views)
        return arch.fp8_refusal() if uses_fp8 else None

    @property
    def tuning_key(self) -> str | None:
        """For a step with a choice of algorithms, all that the best choice depends on."""
        return None

    @property
    def variants(self) -> tuple[Algorithm, ...]:
        """For a kernel of our own, the configurations that it comes in, the default first."""
        return ()

    def configured(self, config: Mapping[str, int]) -> Self:
        """This step as it must be when the program's main step takes a variant's `config`."""
        return self


def _views_in(value: object) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _views_in(member)
    elif is_dataclass(value):
        yield from _views_in(tuple(getattr(value, item.name) for item in fields(value)))


@dataclass(frozen=True)
class TensorMaps:
    """An array of TMA descriptors of one view, one for each box, swizzled across a box's width."""

    view: View
    boxes: tuple[tuple[int, ...], ...]


# A kernel argument. A View passes its address and None a null pointer; an int is an i64 and a
# float a double; a tuple is a struct of those.
Argument: TypeAlias = "int | float | View | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Launch:
    """One launch of `entry`, a C++ name such as "copy<f32, bf16>", from the file `source`."""

    source: Path
    entry: str
    blocks: int
    threads: int
    arguments: tuple["Argument | TensorMaps", ...]
    shared_bytes: int = 0
    pdl: bool = False  # it may start before the kernel ahead ends, and waits for that by itself
    generated: str = ""  # C++ that follows the file's own text, and that `entry` may name

    @property
    def code(self) -> str:
        return self.source.read_text() + (self.generated and f"\n{self.generated}")


@dataclass(frozen=True)
class Kernel(Step):
    """A step that is one of our own CUDA kernels."""

    @abstractmethod
    def launch(self, arch: Arch) -> Launch: ...


def instantiate(name: str, *parameters: DType | int | bool | str) -> str:
    """The C++ name of a kernel template's instance."""
    texts = (str(item).lower() if isinstance(item, bool) else str(item) for item in parameters)
    return f"{name}<{', '.join(texts)}>"


def matrix_argument(view: View | None) -> Argument:
    """A view of two or three axes as the `Matrix` struct of common.cuh."""
    if view is None:
        return (None, 0, 0, 0, 0)
    return (view, *(0, *view.strides)[-3:], int(view.is_packed))


def scalar_argument(scalar: float | View | None) -> Argument:
    """A constant, or one float32 on the device, as the `Scalar` struct. None stands for 1."""
    if isinstance(scalar, View):
        return (scalar, 0.0)
    return (None, 1.0 if scalar is None else float(scalar))
