"""Checking and timing collective products, on all ranks at once."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from te_runtime.api.convert import to_numpy
from te_runtime.api.distributed.collective import (
    CollectivePlan,
    plan_all_gather_gemm,
    plan_gemm_reduce_scatter,
)
from te_runtime.api.distributed.communicator import SHARING, Communicator, machine_of
from te_runtime.api.distributed.launch import launch
from te_runtime.api.shape import Shape
from te_runtime.benchmark.problems import Dense
from te_runtime.benchmark.reference import relative_error, sampled_product, values_of
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import DType, HostArray
from te_runtime.core.scaling import ScalingMode
from te_runtime.executors import timing
from te_runtime.executors.rounds import Rounds
from te_runtime.ops.collective import tunings
from te_runtime.ops.collective.plain import share_of

T = TypeVar("T")
DEFAULT_RANKS = 2
KINDS = ("all-gather", "reduce-scatter")
CHOICES: list[dict[str, Any]] = [{"implementation": n} for n in ("serial", "ring", "pipeline")]
TUNING_CHOICES: list[dict[str, Any]] = [
    {"implementation": "serial"},
    *({"implementation": "ring", "comm_sms": sms} for sms in (4, 8, 16)),
    *({"implementation": "pipeline", "chunks": n, "comm_sms": s} for n in (2, 4) for s in (8, 16)),
]
_TN = ((1,), (1,))


@dataclass(frozen=True)
class Collective:
    """An M x N x K product, with N shared among the ranks after an all-gather, else K."""

    kind: str
    m: int
    n: int
    k: int
    dtype: DType
    scaling: ScalingMode = ScalingMode.NONE
    epilogue: str = "none"

    @property
    def gathers(self) -> bool:
        return self.kind == "all-gather"

    def local(self, size: int) -> Dense:
        """One rank's whole product."""
        share_of(self.m, size, "M")
        n = share_of(self.n, size, "N") if self.gathers else self.n
        k = self.k if self.gathers else share_of(self.k, size, "K")
        return Dense(self.m, n, k, self.dtype, "TN", scaling=self.scaling, epilogue=self.epilogue)

    def shapes(self, size: int) -> tuple[Shape, Shape]:
        """Of one rank's operands."""
        local = self.local(size)
        lhs, rhs = (replace(local, m=self.m // size) if self.gathers else local).shapes[:2]
        return lhs, rhs

    def plan(
        self, lhs: Array, rhs: Array, comm: Communicator | int, bias: Array = None, **choice: Any
    ) -> CollectivePlan:
        make = plan_all_gather_gemm if self.gathers else plan_gemm_reduce_scatter
        activation = self.local(1).activation
        return make(lhs, rhs, comm, bias, contracting_dims=_TN, activation=activation, **choice)


def size_of(ranks: int | Communicator) -> int:
    return ranks.size if isinstance(ranks, Communicator) else ranks


def on_ranks(
    function: Callable[[Communicator], T], ranks: int | Communicator, device: str | None = None
) -> T:
    """This rank's result; or, given a number, that of the first of so many new ranks."""
    if isinstance(ranks, Communicator):
        return function(ranks)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", SHARING)  # every report says so
        result: T = launch(function, ranks, device=device)[0]
    return result


def measure(
    comm: Communicator,
    problem: Collective,
    choices: list[dict[str, Any]],
    rounds: int | None,
    round_seconds: float = timing.ROUND_SECONDS,
) -> dict[str, Any]:
    """Seconds for the product alone, the transfer alone and each choice, on the slowest rank."""
    local = problem.local(comm.size)
    inputs = local.inputs()
    whole, rhs, *bias = arguments = local.arguments(inputs, comm.device)
    values = list(map(values_of, arguments, inputs))
    alone, lhs = partial(local.plan(*arguments), *arguments), whole
    if problem.gathers:  # each rank's shard has scales of its own
        parts = np.split(inputs[0], comm.size)
        shards = [local.operand(0, part, comm.device) for part in parts]
        lhs, values[0] = shards[comm.rank], np.concatenate(list(map(values_of, shards, parts)))
        move = partial(comm.all_gather, lhs.data if local.is_quantized else lhs)
    else:
        move = partial(comm.reduce_scatter, alone())
    calls = {"GEMM alone": alone, "communication alone": move}
    facts: dict[str, dict[str, Any]] = {name: {} for name in calls}
    for choice in choices:
        plan, name = problem.plan(lhs, rhs, comm, *bias, **choice), _name(choice)
        calls[name] = partial(plan, lhs, rhs, *bias)
        own = _error(problem, values, comm, to_numpy(calls[name]()))
        error = float(np.max(comm._mesh.gather(own, "bench")))
        correct = error <= local.tolerance
        facts[name] = {"choice": plan.choice, "error": error, "correct": correct}
        facts[name]["notes"] = plan.to_dict()["notes"]
    automatic = problem.plan(lhs, rhs, comm, *bias)
    taken = _time_together(comm, [*calls.values(), alone], rounds, round_seconds)
    *seconds, again = taken.estimate().seconds
    asked = {"collective": problem.kind, "m": problem.m, "n": problem.n, "k": problem.k}
    return asked | {
        "dtype": str(problem.dtype),
        "ranks": comm.size,
        "device": comm._link.hardware,
        "meaningful": _has_own_gpus(comm),
        "shares_gpu": comm.shares_gpu,
        "automatic": automatic.choice,
        "tuning_key": automatic.tuning_key,
        "noise": abs(again / seconds[0] - 1),
        "timings": [
            {"name": name, "seconds": each, "samples": samples, **facts[name]}
            for name, each, samples in zip(calls, seconds, taken.samples, strict=False)
        ],
    }


def tune(comm: Communicator, problem: Collective, rounds: int | None) -> dict[str, Any]:
    """Store the fastest choice. All ranks have the same timings, and so the same winner."""
    if not _has_own_gpus(comm):
        return measure(comm, problem, CHOICES, rounds) | {"stored": None}
    report = measure(comm, problem, TUNING_CHOICES, rounds)
    return report | {"stored": store_fastest(comm, report)}


def store_fastest(comm: Communicator, report: dict[str, Any]) -> dict[str, Any] | None:
    sound = [it for it in report["timings"] if it.get("correct")]
    if not sound:
        return None
    choice: dict[str, Any] = min(sound, key=lambda it: it["seconds"])["choice"]
    if comm.rank == 0:  # later communicators get their choices from rank 0
        tunings.save(machine_of(comm._link), report["tuning_key"], choice)
    return choice


def _name(choice: Mapping[str, Any]) -> str:
    options = (f"{name}={value}" for name, value in choice.items() if name != "implementation")
    return " ".join([choice["implementation"], *options])


def _error(
    problem: Collective, values: list[HostArray], comm: Communicator, out: HostArray
) -> float:
    """Every rank has the same operands, so a sum over ranks is `size` times one product."""
    lhs, rhs, *bias = values
    lhs = lhs if problem.gathers else np.split(lhs, comm.size)[comm.rank]
    rhs = rhs if problem.gathers else rhs.astype(np.float32) * comm.size
    terms = {"bias": bias[0]} if bias else {}
    return relative_error([sampled_product(lhs, rhs.T, out, problem.local(1).activation, **terms)])


def _time_together(
    comm: Communicator, calls: list[Callable[[], Any]], rounds: int | None, round_seconds: float
) -> Rounds:
    """Shuffled, interleaved rounds, in which all ranks make the same number of calls."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        comm.barrier()
        own = timing.time_calls(call, count, lambda _: comm._link.drain())
        return float(max(comm._mesh.gather(own, "bench")))

    def timer(call: Callable[[], Any]) -> Callable[[], float]:
        once = min(seconds(call, 1), seconds(call, 1))
        return partial(seconds, call, math.ceil(round_seconds / once))

    def agreed(goes_on: bool) -> bool:
        return all(comm._mesh.gather(goes_on, "bench"))

    if rounds is None and not _has_own_gpus(comm):  # more rounds would not give the times a meaning
        rounds = timing.LEAST_ROUNDS
    return timing.time_interleaved(
        list(map(timer, calls)), *timing.round_limits(rounds), agreed=agreed
    )


def _has_own_gpus(comm: Communicator) -> bool:
    return comm.device == "cuda" and not comm.shares_gpu
