"""Running a plan's candidates on buffers made for the purpose."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from te_runtime.core.dtypes import HostArray
from te_runtime.core.layout import MAX_ALIGNMENT, Layout, round_up
from te_runtime.executors import timing
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.executors.device import synchronize_all
from te_runtime.executors.nvrtc import import_cupy
from te_runtime.plans.spec import Spec

_SAMPLE = 1 << 18  # elements of random data that repeat, and of output that are compared
_QUICK_SECONDS = 0.002


class _Buffer:
    """Device memory with a layout's span and alignment."""

    def __init__(self, layout: Layout, values: HostArray) -> None:
        low, high = layout.span
        start = round_up(-low, MAX_ALIGNMENT) + layout.alignment % MAX_ALIGNMENT
        filled = np.resize(values, (start + high) // layout.dtype.size + 1)
        self._dtype = layout.dtype
        self.bits = import_cupy().asarray(filled.view(np.uint8), blocking=True)
        self.address: int = self.bits.data.ptr + start

    def sample(self) -> HostArray:
        """Elements from both ends, where the edge tiles lie, and from all over."""
        elements = self.bits.view(f"u{self._dtype.size}")
        parts = elements[:_SAMPLE], elements[-_SAMPLE:], elements[:: elements.size // _SAMPLE | 1]
        sample: HostArray = np.concatenate([part.get() for part in parts])
        return sample.view(self._dtype.numpy).astype(np.float32)


def _buffers(spec: Spec, rng: np.random.Generator) -> list[_Buffer]:
    buffers = []
    for name, layout in spec.inputs.items():
        values = spec.op.typical_values(name, spec.inputs)
        if values is None:
            ones = layout.size == 1  # a scale
            drawn = np.ones(1, np.float32) if ones else rng.standard_normal(_SAMPLE + 1, np.float32)
            # Power draw, and so speed, depends on the bits: FP8 data fills its range.
            scale = layout.dtype.max / 6 if layout.dtype.is_fp8 else 1
            values = layout.dtype.round(drawn * scale)
        buffers.append(_Buffer(layout, values))
    outputs = spec.outputs.values()
    return buffers + [_Buffer(out, np.zeros(_SAMPLE, out.dtype.numpy)) for out in outputs]


def _run(candidate: CudaExecutable, buffers: list[_Buffer], scratch: Any) -> None:
    """No method: the timers hold it, and a cycle would keep the memory after the trial."""
    stream = import_cupy().cuda.get_current_stream().ptr
    candidate.run([*(buffer.address for buffer in buffers), scratch.ptr, stream])


class Trial:
    def __init__(self, spec: Spec, default: CudaExecutable) -> None:
        rng = np.random.default_rng(0)
        nbytes = sum(layout.nbytes for layout in spec.inputs.values())
        copies = timing.copies_to_outgrow(default.device.l2_bytes, nbytes)
        self._sets = [_buffers(spec, rng) for _ in range(copies)]
        self._out = self._sets[0][len(spec.inputs)]
        workspace = default.planned.most_workspace_bytes
        self._scratch = import_cupy().cuda.alloc(default.planned.most_scratch_bytes + workspace)
        # Far above what the order of summation changes, and far below a wrong result.
        layouts = (spec.inputs | spec.outputs).values()
        self._tolerance = 0.05 if any(layout.dtype.is_fp8 for layout in layouts) else 0.01
        self._reference = self._output(default)
        self._timers: dict[CudaExecutable, Callable[[], float]] = {}

    def _output(self, candidate: CudaExecutable) -> HostArray:
        self._out.bits.data.memset_async(0, self._out.bits.nbytes)
        _run(candidate, self._sets[0], self._scratch)
        return self._out.sample()

    def agrees(self, candidate: CudaExecutable) -> bool:
        """With the default's result."""
        finite = np.isfinite(self._reference)
        result, expected = (
            x[finite].astype(np.float64) for x in (self._output(candidate), self._reference)
        )
        return bool(np.linalg.norm(result - expected) <= self._tolerance * np.linalg.norm(expected))

    def seconds(
        self, candidates: list[CudaExecutable], least: int, most: int, within: float = math.inf
    ) -> list[float]:
        """From `least` rounds, or up to `most` while they are imprecise and `within` lasts."""
        for candidate in candidates:
            if candidate not in self._timers:
                self._timers[candidate] = self._timer(candidate, timing.GRAPH_CALLS)
        timers = [self._timers[candidate] for candidate in candidates]
        return timing.time_interleaved(timers, least, most, within).estimate().seconds

    def quick_time(self, candidate: CudaExecutable) -> float:
        """Seconds per call, from one short timing."""
        return self._timer(candidate, 1, _QUICK_SECONDS)()

    def _timer(
        self, candidate: CudaExecutable, least_calls: int, seconds: float = timing.ROUND_SECONDS
    ) -> Callable[[], float]:
        calls = [partial(_run, candidate, buffers, self._scratch) for buffers in self._sets]
        replay, count = timing.as_graph(calls, least_calls)
        timer = timing.timer(replay, lambda _: synchronize_all(), seconds)
        return lambda: timer() / count
