"""Timing candidates against each other on a card whose clock follows its power draw."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from te_runtime.executors.nvrtc import import_cupy

ROUND_SECONDS = 0.03
GRAPH_CALLS = 8
_POLISHES = 3


def _time_calls(function: Callable[[], Any], count: int, wait: Callable[[Any], None]) -> float:
    """Seconds per call. Calls are enqueued back to back, so the device stays busy."""
    start = time.perf_counter()
    for _ in range(count - 1):
        function()
    wait(function())
    return (time.perf_counter() - start) / count


def _calls_per_round(
    function: Callable[[], Any], seconds: float, wait: Callable[[Any], None]
) -> int:
    wait(function())  # compiles and loads
    count = 1
    while (each := _time_calls(function, count, wait)) * count < seconds / 4:
        count *= 4
    return math.ceil(1.1 * seconds / each)


def time_interleaved(
    functions: Sequence[Callable[[], Any]],
    wait: Callable[[Any], None],
    rounds: int,
    round_seconds: float = ROUND_SECONDS,
) -> list[list[float]]:
    """Each function's seconds per call in each round. Every round has its own shuffled order.

    `wait` is given a call's result, and returns when all work so far has finished.
    """
    counts = [_calls_per_round(function, round_seconds, wait) for function in functions]
    samples: list[list[float]] = [[] for _ in functions]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for index in shuffler.sample(range(len(functions)), len(functions)):
            samples[index].append(_time_calls(functions[index], counts[index], wait))
    return samples


def steady_medians(samples: Sequence[Sequence[float]]) -> list[float]:
    """Each function's median, after the pace that a round's samples share is divided out.

    A GPU at its power limit slows down by a fifth for some tenths of every second. Plain medians
    of a few rounds would depend on how often each function happened to meet that.
    """
    times = np.array(samples)
    medians = np.median(times, 1)
    for _ in range(_POLISHES):
        pace = np.median(times / medians[:, None], 0)
        medians = np.median(times / (pace / np.median(pace)), 1)
    return [float(median) for median in medians]


def copies_to_outgrow(cache_bytes: int, problem_bytes: int) -> int:
    """How many sets of buffers to rotate among, so that no call finds its own in the cache."""
    return min(math.ceil(2 * cache_bytes / max(problem_bytes, 1)), 32)


def as_graph(
    calls: Sequence[Callable[[], Any]], least_calls: int = GRAPH_CALLS
) -> tuple[Callable[[], Any], int]:
    """Capture calls on CuPy's stream. Returns the replay, and how many calls it makes."""
    cupy = import_cupy()
    repeated = list(calls) * math.ceil(least_calls / len(calls))
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for call in calls:
            call()
        stream.synchronize()
        stream.begin_capture()
        try:
            for call in repeated:
                call()
        finally:
            graph = stream.end_capture()

    def replay() -> object:
        graph.launch()
        return repeated  # the calls own the graph's buffers

    return replay, len(repeated)
