"""What the device reaches on a large product and a large copy, as measured now."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from te_runtime.benchmark.graphs import Graphs, Timed
from te_runtime.benchmark.problems import Dense, Problem
from te_runtime.benchmark.report import bench
from te_runtime.benchmark.row import reason
from te_runtime.core.dtypes import DType
from te_runtime.core.scaling import ScalingMode
from te_runtime.executors.device import Device
from te_runtime.executors.nvrtc import import_cupy
from te_runtime.plans.prepare import Target

_GPU_SIZE, _CPU_SIZE = 8192, 512
_GPU_COPY_BYTES, _CPU_COPY_BYTES = 1 << 29, 1 << 25


class Roofline:
    """Each ceiling is measured once, when a row first needs it."""

    def __init__(self, target: Target, rounds: int | None, round_seconds: float) -> None:
        self._target, self._on_gpu = target, isinstance(target, Device)
        self._bench = partial(bench, rounds=rounds, round_seconds=round_seconds)
        self._rates: dict[str, float | None] = {}

    @property
    def peak_tflops(self) -> dict[str, float]:
        return {name: it / 1e12 for name, it in self._rates.items() if it and name != "copy"}

    @property
    def copy_bytes_per_second(self) -> float | None:
        return self._rates.get("copy")

    def seconds(self, problem: Problem) -> float | None:
        """The longer of the times that its arithmetic and its traffic take at those rates."""
        # The tensor cores take both FP8 types at one rate, though not e5m2 on both sides.
        dtype = DType.E4M3 if problem.math_dtype.is_fp8 else problem.math_dtype
        flops = self._rate(str(dtype), partial(self._product, dtype))
        bandwidth = self._rate("copy", self._copy)
        if not (flops and bandwidth):
            return None
        return max(problem.flops / flops, problem.moved_bytes / bandwidth)

    def _rate(self, name: str, make: Callable[[Graphs], tuple[Timed, float]]) -> float | None:
        if name not in self._rates:
            try:
                with Graphs(self._target) as graphs:
                    self._rates[name] = self._per_second(*make(graphs))
            except Exception as error:  # the rows are worth having without it
                self._rates[name] = None
                warnings.warn(f"no roofline for {name}: {reason(error)}", stacklevel=2)
        return self._rates[name]

    def _per_second(self, timed: Timed, work: float) -> float:
        return work * timed.products / self._bench({"it": timed.function})["it"].seconds

    def _product(self, dtype: DType, graphs: Graphs) -> tuple[Timed, float]:
        size = _GPU_SIZE if self._on_gpu else _CPU_SIZE
        mode = ScalingMode.NVFP4 if dtype is DType.E2M1 else ScalingMode.NONE
        problem = Dense(size, size, size, dtype, "TN", scaling=mode)
        arguments = problem.arguments(problem.inputs())
        plan = problem.plan(*arguments)
        return graphs.timed([partial(plan, *arguments, out=plan(*arguments))]), problem.flops

    def _copy(self, graphs: Graphs) -> tuple[Timed, float]:
        """Both the bytes read and the bytes written count."""
        library: Any = import_cupy() if self._on_gpu else np
        size = _GPU_COPY_BYTES if self._on_gpu else _CPU_COPY_BYTES
        block = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
        source = library.asarray(np.tile(block, size >> 20))
        return Timed(partial(library.copyto, library.empty_like(source), source), 1), 2.0 * size
