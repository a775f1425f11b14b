"""Long runs: memory over changing shapes, threads and streams, graph replays, and running out."""

import contextlib
import gc
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.plans.prepare import CACHE_CAPACITY
from tests.support import codes, normal, overwrite

MIB = 1 << 20
FLAT_BYTES = 16 * MIB


class Workload:
    """Dense, FP8 and grouped calls whose rows are the first `rows` of one input."""

    def __init__(self, seed, device, most_rows):
        self.x = normal(seed, (most_rows, 128), "bf16", device)
        self.w = normal(seed + 1, (2, 128, 64), "bf16", device)
        self.sizes = ter.asarray(np.array([1, most_rows], np.int32), device=device)
        self.q = ter.Quantizer("e4m3", "current")
        self.w8 = ter.quantize(self.w[0], self.q), ter.quantize(self.w, self.q, group_sizes=[0, 0])

    def call(self, index, rows):
        x, sizes = self.x[:rows], self.sizes
        if isinstance(x, np.ndarray):  # sizes on the host are checked, not clamped
            sizes = np.array([1, rows - 1])
        if index % 4 == 0:
            return ter.gemm(x, self.w[0], activation="gelu")
        if index % 4 == 1:
            return ter.gemm(ter.quantize(x, self.q, usage="lhs"), self.w8[0])
        if index % 4 == 2:
            return ter.grouped_gemm(x, self.w, sizes)
        x8 = ter.quantize(x, self.q, usage="lhs", group_sizes=sizes)
        return ter.grouped_gemm(x8, self.w8[1], sizes)


def in_use(device):
    """This process's bytes on the host and on the GPU."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    if device == "cpu":
        return np.array([host, 0])
    import cupy

    cupy.cuda.Device().synchronize()
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
        pid, mebibytes = line.split(", ")
        if int(pid) == os.getpid():
            return np.array([host, int(mebibytes) * MIB])
    free, total = cupy.cuda.Device().mem_info  # in a container, all processes' must do
    return np.array([host, total - free])


def memory(device, count):
    """There are more shapes than the caches hold, so plans keep being made and dropped."""
    most_rows, rng = CACHE_CAPACITY, np.random.default_rng(0)
    work, marks = Workload(0, device, most_rows), []
    usual_or_any = np.where(rng.random(count) < 0.8, 32, most_rows)
    for part in np.array_split(rng.integers(0, usual_or_any) + 1, 5):
        for index, rows in enumerate(part.tolist()):
            work.call(index, rows)
        marks.append(in_use(device))
    host, gpu = (marks[-1] - marks[0]) / MIB
    text = f"{count} calls; after the first fifth the host grew by {host:.1f} MiB"
    text += f" and the GPU by {gpu:.1f} MiB" * (device == "cuda")
    assert max(host, gpu) * MIB < FLAT_BYTES, text
    return text


def own_stream(device):
    if device == "cpu":
        return contextlib.nullcontext()
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def threads(device, count, workers=8):
    """Threads on streams of their own share plans, but not data."""
    works = [Workload(10 * seed, device, 200) for seed in range(workers)]
    calls = [(index, rows) for index in range(4) for rows in (3, 64, 200)]
    expected = [[codes(work.call(*call)) for call in calls] for work in works]

    def run(work, wanted):
        with own_stream(device):
            results = [work.call(*calls[i % len(calls)]) for i in range(count // workers)]
            return sum((codes(y) != wanted[i % len(calls)]).any() for i, y in enumerate(results))

    with ThreadPoolExecutor(workers) as pool:
        differing = sum(pool.map(run, works, expected))
    assert differing == 0, f"{differing} results differ from those of one thread"
    return f"{count} calls from {workers} threads have the bits of one thread's"


def graphs(device, count):
    """One capture, replayed while its data and group sizes change."""
    import cupy

    work, rng = Workload(0, device, 300), np.random.default_rng(0)

    def calls():
        return [work.call(index, 300) for index in range(4)]

    calls()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        captured = calls()
        graph = stream.end_capture()
        for _ in range(count):
            overwrite(work.x, rng.standard_normal(work.x.shape, np.float32))
            work.sizes.set(rng.integers(0, 200, 2, np.int32), stream)
            graph.launch(stream)
            for replayed, direct in zip(captured, calls(), strict=True):
                np.testing.assert_array_equal(codes(replayed), codes(direct))
    return f"{count} replays have the bits of direct calls"


def exhaustion(device, count):
    """A result larger than the GPU, and scratch beyond the pool's limit. Work then goes on."""
    import cupy

    work, pool = Workload(0, device, 300), cupy.get_default_memory_pool()
    expected = [codes(work.call(index, 300)) for index in range(4)]
    tall = cupy.broadcast_to(work.x[0, :8], (1 << 20, 8))
    a, b = (normal(seed, (4096, 4096), "e4m3", device) for seed in (1, 2))
    out, limit = ter.gemm(a, b), pool.get_limit()
    for _ in range(count):
        with pytest.raises(MemoryError):
            ter.gemm(tall, tall.T)
        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes())
        held = []
        try:
            with contextlib.suppress(MemoryError):
                while True:
                    held.append(pool.malloc(MIB))
            with pytest.raises(MemoryError):
                ter.gemm(a, b, out=out)  # it transposes b into scratch
        finally:
            held.clear()
            pool.set_limit(limit)
        for index, wanted in enumerate(expected):
            np.testing.assert_array_equal(codes(work.call(index, 300)), wanted)
    return f"{2 * count} failed allocations raised MemoryError, and later calls were right"
