"""Choosing a plan's algorithm by timing."""

import math
import time
import warnings
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from te_runtime.core.errors import CudaError
from te_runtime.executors import tunings
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.executors.device import synchronize_all
from te_runtime.executors.nvrtc import cached_kernel
from te_runtime.plans.prepare import forget_choices
from te_runtime.plans.spec import Spec
from te_runtime.plans.trial import Trial
from te_runtime.steps.program import Program
from te_runtime.steps.step import Algorithm, Kernel

T = TypeVar("T", bound=Hashable)
_NEWCOMERS = 4  # how many of its finds a search sends to the semifinal
_KIND = ("ID", "TILE_ID", "CLUSTER_SHAPE_ID", "SPLITK_NUM")
_FINALISTS = 3
_SEMIFINAL_ROUNDS = 2, 2  # the least, and the most
_FINAL_ROUNDS = 4, 21
_CONTEST_SECONDS = 3.0  # of a budget, kept for the semifinal and the final
_STORING_SECONDS = 0.1
_NOISE = 0.01  # a smaller gain does not displace the default
_PRUNE_RATIO = 1.25  # no neighbour of a candidate this much slower than the best is tried


def autotune(spec: Spec, executable: CudaExecutable, budget: float | None) -> Algorithm | None:
    """Time the candidates that agree with the default, and store and return the fastest."""
    program, device = executable.planned, executable.device
    if program.main_step is None:
        return None
    _compile(program.rival or program)
    start = time.monotonic()
    candidates = [CudaExecutable(program, device, a.name) for a in executable.algorithms]
    default = candidates[0]
    with device.current():
        trial = Trial(spec, default)
        if budget is not None:
            candidates = _searched(trial, candidates, start, budget)
        sound = [c for c in candidates if c is default or _is_sound(trial, c)]
        rough = dict(zip(sound, trial.seconds(sound, *_SEMIFINAL_ROUNDS), strict=True))
        # The default always reaches the final, so that a lucky first round cannot displace it.
        leaders = sorted(rough, key=rough.__getitem__)[:_FINALISTS]
        finalists = list(dict.fromkeys([default, *leaders]))
        left = start + (budget or math.inf) - _STORING_SECONDS - time.monotonic()
        times = trial.seconds(finalists, *_FINAL_ROUNDS, left) if finalists[1:] else rough.values()
        final = dict(zip(finalists, times, strict=True))
    fastest = min(final, key=final.__getitem__)
    winner = (fastest if final[fastest] < (1 - _NOISE) * final[default] else default).algorithm
    assert winner
    seconds = {c.algorithm.name: each for c, each in (rough | final).items() if c.algorithm}
    tunings.save(device, program.main_step, winner, seconds, program.arch.sm_count)
    forget_choices()
    return winner


def _compile(program: Program) -> None:
    """Fill the kernel cache with all variants at once, since each takes seconds."""
    steps = (step for each in program.variants for step in program.configured(each).steps)
    launches = [step.launch(program.arch) for step in steps if isinstance(step, Kernel)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(cached_kernel, arch=program.arch), launches))


def _is_sound(trial: Trial, candidate: CudaExecutable) -> bool:
    try:
        return trial.agrees(candidate)
    except CudaError:  # it was offered, but cannot be launched
        synchronize_all()  # this raises if the failure has outlived the call
        return False


def _searched(
    trial: Trial, offered: list[CudaExecutable], start: float, budget: float
) -> list[CudaExecutable]:
    """The offered candidates, and the fastest others that a search from them finds."""
    default = offered[0]
    if default.space is None:
        return offered
    built = {it.algorithm: it for it in offered if it.algorithm and it.algorithm.handle}
    starts = list(built)

    def seconds(algorithm: Algorithm) -> float:
        try:
            if algorithm not in built:
                built[algorithm] = CudaExecutable(default.planned, default.device, algorithm.name)
            return trial.quick_time(built[algorithm])
        except (CudaError, ValueError):  # it passed the check, but cannot be named or launched
            synchronize_all()  # this raises if the failure has outlived the call
            return math.inf

    def has_time() -> bool:
        return time.monotonic() - start < budget - _CONTEST_SECONDS

    ranked = search(starts, default.space.neighbours, seconds, has_time)
    if len(built) == len(starts) and not has_time():
        warnings.warn(
            f"budget is {budget}, but preparing took {time.monotonic() - start:.1f} s and comparing"
            f" candidates keeps {_CONTEST_SECONDS:g} s, so nothing is searched; give more",
            stacklevel=4,
        )
    # A quick timing is too short to show power draw, in which these settings make kernels differ.
    # So it rules out none of the offered, and each kind sends only its fastest to the long rounds.
    kinds: dict[tuple[int, ...], Algorithm] = {}
    for algorithm in ranked:
        kinds.setdefault(tuple(algorithm.config[key] for key in _KIND), algorithm)
    newcomers = [built[algorithm] for algorithm in kinds.values() if algorithm not in starts]
    return [*offered, *newcomers[:_NEWCOMERS]]


def search(
    starts: Iterable[T],
    neighbours: Callable[[T], Iterable[T]],
    seconds: Callable[[T], float],
    has_time: Callable[[], bool],
) -> list[T]:
    """Best-first search until time runs out. Returns those that were timed, fastest first.

    All `starts` are, whatever the time. One of infinite `seconds` has failed, and is left out.
    """
    times = {candidate: seconds(candidate) for candidate in starts}
    expanded: set[T] = set()
    waiting: Iterable[T] = ()
    while True:
        for candidate in waiting:
            if not has_time():
                break
            if candidate not in times:
                times[candidate] = seconds(candidate)
        ranked = sorted((c for c in times if times[c] < math.inf), key=times.__getitem__)
        best = next((candidate for candidate in ranked if candidate not in expanded), None)
        if best is None or times[best] > _PRUNE_RATIO * times[ranked[0]] or not has_time():
            return ranked
        expanded.add(best)
        waiting = neighbours(best)
