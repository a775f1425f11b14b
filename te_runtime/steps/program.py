"""A list of steps over named buffers, and the builder that planners fill."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.layout import Layout, round_up
from te_runtime.steps.copy import Copy, Fill
from te_runtime.steps.matmul import Matmul
from te_runtime.steps.step import Algorithm, Step, View

SCRATCH_ALIGNMENT = 256  # what cuBLASLt asks of its workspace


@dataclass(frozen=True)
class Program:
    """A run is given one address for each of `arguments`, in order, and last the scratch's."""

    arch: Arch
    arguments: Mapping[str, Layout]  # inputs, then outputs
    slices: Mapping[str, tuple[int, int]]  # offset and length of each buffer within the scratch
    scratch_bytes: int
    steps: tuple[Step, ...]
    notes: tuple[str, ...]
    rival: "Program | None" = (
        None  # does the same, and its variants join the main step's algorithms
    )

    @property
    def most_scratch_bytes(self) -> int:
        """Whichever algorithm is chosen."""
        return max(self.scratch_bytes, self.rival.scratch_bytes if self.rival else 0)

    @property
    def most_workspace_bytes(self) -> int:
        """Of cuBLASLt's, whichever algorithm is chosen."""
        matmuls = (step for step in self.steps if isinstance(step, Matmul))
        return max((step.allowed_workspace(self.arch) for step in matmuls), default=0)

    def locate(self, view: View) -> tuple[int, int]:
        """Which of a run's addresses the view starts from, and how many bytes further on."""
        if view.buffer in self.slices:
            return len(self.arguments), self.slices[view.buffer][0] + view.offset
        return list(self.arguments).index(view.buffer), view.offset

    def span(self, buffer: str) -> tuple[int, int]:
        """The bytes that belong to a buffer, relative to its address."""
        if buffer in self.slices:
            return 0, self.slices[buffer][1]
        return self.arguments[buffer].span

    @property
    def main_step(self) -> Step | None:
        """The step whose algorithm can be chosen."""
        return next((step for step in self.steps if step.tuning_key), None)

    @property
    def variants(self) -> tuple[Algorithm, ...]:
        return self.main_step.variants if self.main_step else ()

    def configured(self, variant: Algorithm) -> "Program":
        return replace(self, steps=tuple(step.configured(variant.config) for step in self.steps))


class Builder:
    def __init__(self, arguments: Mapping[str, Layout], arch: Arch, strict: bool) -> None:
        self.arch = arch
        self._arguments = arguments
        self._views = {name: View.whole(name, layout) for name, layout in arguments.items()}
        self._strict = strict
        self._slices: dict[str, tuple[int, int]] = {}
        self._steps: list[Step] = []
        self._last_steps: list[Step] = []
        self._notes: list[str] = []

    def __getitem__(self, name: str) -> View:
        return self._views[name]

    def get(self, name: str) -> View | None:
        return self._views.get(name)

    @property
    def views(self) -> dict[str, View]:
        """All the arguments."""
        return dict(self._views)

    def part(self, views: Mapping[str, View]) -> Self:
        """A builder of the same program, which shows another planner these as its arguments."""
        part = copy.copy(self)
        part._views = dict(views)
        return part

    @property
    def _scratch_bytes(self) -> int:
        offset, length = next(reversed(self._slices.values()), (0, 0))
        return offset + round_up(length, SCRATCH_ALIGNMENT)

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def fall_back(self, reason: str, remedy: str) -> None:
        """Declare a path that is much slower than the one asked for. Strict mode refuses it."""
        if self._strict:
            raise UnsupportedError(f"{reason}, and strict=True forbids the fallback ({remedy})")
        self.note(f"fallback: {reason}, so {remedy}")

    def scratch(self, name: str, shape: Sequence[int], dtype: DType) -> View:
        """A new row-major buffer of unset memory."""
        if name in self._slices or name in self._arguments:
            name += "'"
        if name in self._slices:
            name += str(len(self._slices))
        layout = Layout.of(shape, dtype)
        self._slices[name] = (self._scratch_bytes, layout.nbytes)
        return View.whole(name, layout)

    def stage(
        self,
        source: View,
        shape: tuple[int, ...],
        why: str,
        *,
        padded: tuple[int, ...] | None = None,
        dtype: DType | None = None,
    ) -> View:
        """A row-major copy of `source` regrouped as `shape`, then zero-padded to `padded`."""
        staged = self.scratch(source.buffer, padded or shape, dtype or source.dtype)
        if source.size:
            self.add(Copy(source, staged.corner(shape).reshaped(source.shape), why=why))
        filled = staged
        for axis, (extent, total) in enumerate(zip(shape, staged.shape, strict=True)):
            margin = filled.slice(axis, extent, total)
            if margin.size:
                self.add(Fill(margin, why="padding"))
            filled = filled.slice(axis, 0, extent)
        return staged

    def stage_result(
        self,
        target: View,
        shape: tuple[int, ...],
        why: str,
        *,
        padded: tuple[int, ...] | None = None,
    ) -> View:
        """The reverse of `stage`: scratch that `copy_back` or `finish` copies to `target`."""
        staged = self.scratch(target.buffer, padded or shape, target.dtype)
        self._last_steps.append(Copy(staged.corner(shape).reshaped(target.shape), target, why=why))
        return staged

    def copy_back(self) -> None:
        """Deliver the staged results now, for steps that read them."""
        self._steps += self._last_steps
        self._last_steps.clear()

    def regrouped(self, source: View, shape: tuple[int, ...]) -> View:
        """`source` as `shape`, through a copy only if its strides do not allow that."""
        return source.reshape(shape) or self.stage(source, shape, "its axes cannot be merged")

    def contiguous(self, source: View) -> View:
        return source if source.is_row_major else self.stage(source, source.shape, "it has gaps")

    def regrouped_result(self, target: View, shape: tuple[int, ...]) -> View:
        why = "its axes cannot be merged"
        return target.reshape(shape) or self.stage_result(target, shape, why)

    def finish(self) -> Program:
        self.copy_back()
        steps = tuple(self._steps)
        for step in steps:
            if reason := step.refusal(self.arch):
                raise UnsupportedError(reason)
        return Program(
            self.arch, self._arguments, self._slices, self._scratch_bytes, steps, tuple(self._notes)
        )
