"""Checking and timing one case: on the default device beside its peers, or on several ranks."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from te_runtime.api.convert import to_numpy
from te_runtime.api.distributed.communicator import Communicator
from te_runtime.arrays.transfer import shared_bits
from te_runtime.benchmark import collective
from te_runtime.benchmark.collective import Collective, size_of
from te_runtime.benchmark.graphs import Graphs, Timed, require_room
from te_runtime.benchmark.grid import Case
from te_runtime.benchmark.mixture import Mixture
from te_runtime.benchmark.peers import pytorch, xla
from te_runtime.benchmark.peers.task import Entry, Task
from te_runtime.benchmark.problems import Dense, Grouped, Problem
from te_runtime.benchmark.reference import relative_error, values_of
from te_runtime.benchmark.report import Report, bench
from te_runtime.benchmark.roofline import Roofline
from te_runtime.benchmark.row import Row, checked, fallback_in, reason, timed
from te_runtime.core.aliases import Array
from te_runtime.core.errors import CudaError, UnsupportedError
from te_runtime.core.options import current_options, restored
from te_runtime.executors.device import Device
from te_runtime.plans.prepare import Target

_PEERS = {"xla": ("jax", xla.prepare), "torch": ("torch", pytorch.prepare)}
_HOST_BOUND = 0.8  # a peer whose dispatch takes this share of its time may be waiting for the host


@dataclass(frozen=True)
class Method:
    """What all cases of a sweep share."""

    target: Target
    roofline: Roofline
    peers: Sequence[str]
    rounds: int | None
    round_seconds: float
    savings: bool = False


def blank_row(
    name: str, problem: Problem | Collective, algorithm: int | str = "default", ranks: int = 1
) -> Row:
    """What was asked for, before anything is measured."""
    row = Row(name, "dense", problem.m, problem.n, problem.k, str(problem.dtype), "")
    row = replace(row, scaling=problem.scaling.value, epilogue=problem.epilogue)
    local = problem.local(1) if isinstance(problem, Collective) else problem
    accumulation = ("fast" if local.fast_accum else "precise") * local.math_dtype.is_fp8
    row = replace(row, algorithm=str(algorithm), accumulation=accumulation, tf32=local.tf32)
    if isinstance(problem, Collective):
        return replace(row, kind=problem.kind, ranks=ranks)
    rhs, out = (str(dtype or "") for dtype in (problem.rhs_dtype, problem.result_dtype))
    row = replace(row, rhs_dtype=rhs, out_dtype=out)
    if isinstance(problem, Mixture):
        return replace(row, kind="moe", groups=problem.groups, top_k=problem.top_k)
    assert isinstance(problem, Dense | Grouped)
    row = replace(row, layout=problem.layout, layer_pass=problem.layer_pass)
    if isinstance(problem, Dense):
        return replace(row, batch=problem.batch, strides=str(problem.strides))
    name = problem.implementation or ""
    return replace(row, kind="grouped", groups=problem.groups, implementation=name)


def measure(case: Case, method: Method) -> list[Row]:
    """A row for each implementation and algorithm. What goes wrong becomes a row's `failure`."""
    variants = case.variants()
    try:
        require_room(variants[0], isinstance(method.target, Device))
        least = method.roofline.seconds(variants[0])
        with Graphs(method.target) as graphs:
            rows = _Trial(case, graphs).rows(method)
        if "torch" in method.peers:
            pytorch.release()
    except Exception as error:
        failure = reason(error)
        asked = [(problem, algorithm) for problem in variants for algorithm in case.algorithms]
        return [replace(blank_row(case.name, *it), failure=failure) for it in asked]
    rows = [replace(row, moved_bytes=float(variants[0].moved_bytes)) for row in rows]
    return [replace(r, roofline=least / r.seconds) if least and r.seconds else r for r in rows]


class _Trial:
    """Owns a case's arrays, which go when it does."""

    def __init__(self, case: Case, graphs: Graphs) -> None:
        self._case, self._graphs, self._problem = case, graphs, case.variants()[0]
        self._inputs = self._problem.inputs()
        copies = graphs.copies(self._problem)
        self._sets = [self._problem.arguments(self._inputs) for _ in range(copies)]
        self._values = list(map(values_of, self._sets[0], self._inputs))
        self._outs: list[Array] = []

    def rows(self, method: Method) -> list[Row]:
        pairs = [
            self._candidate(problem, algorithm)
            for problem in self._case.variants()
            for algorithm in self._algorithms(problem)
        ]
        ours = {str(index): ready for index, (_, ready) in enumerate(pairs) if ready}
        if not ours:
            return [row for row, _ in pairs]
        peers = {name: self._peer(name) for name in method.peers}
        entries = ours | {name: it.timed for name, it in peers.items() if isinstance(it, Entry)}
        functions = {name: entry.function for name, entry in entries.items()}
        report = bench(functions, rounds=method.rounds, round_seconds=method.round_seconds)
        return [
            self._finished(row, str(index), ready, peers, report) if ready else row
            for index, (row, ready) in enumerate(pairs)
        ]

    def _algorithms(self, problem: Problem) -> list[int | str]:
        listed = [it for it in self._case.algorithms if it != "all"]
        if "all" not in self._case.algorithms:
            return listed
        try:
            offered = len(problem.plan(*self._sets[0]).algorithms)
        except (UnsupportedError, CudaError):
            offered = 1  # whose row will say why
        return list(dict.fromkeys([*listed, *range(offered)]))

    def _candidate(self, problem: Problem, algorithm: int | str) -> tuple[Row, Timed | None]:
        row = blank_row(self._case.name, problem, algorithm)
        try:
            index = algorithm if isinstance(algorithm, int) else None
            plan = problem.plan(*self._sets[0], algorithm=index)
            run = partial(problem.run, plan)
            self._outs = self._outs or [run(*arguments) for arguments in self._sets]
            # NaN, or a tile that is skipped would show an earlier candidate's result.
            shared_bits(self._outs[0])[0].view("u1").fill(0xFF)
            result = to_numpy(run(*self._sets[0], out=self._outs[0]))
            error = relative_error(problem.samples(self._values, result))
            pairs = zip(self._sets, self._outs, strict=True)
            ready = self._graphs.timed([partial(run, *it, out=out) for it, out in pairs])
        except Exception as failure:
            return replace(row, failure=reason(failure)), None
        return replace(row, **_described(plan), **checked(error, problem.tolerance)), ready

    def _peer(self, name: str) -> Entry | str:
        """The peer, or why it cannot run this case."""
        module, prepare = _PEERS[name]
        task = Task(self._problem, self._inputs, self._values, self._sets, self._graphs.device)
        try:
            if importlib.util.find_spec(module) is None:
                return "it is not installed"
            entry, out = prepare(task)
            values = list(self._values)
            values[2:3] = values[2:3] if entry.sizes is None else [entry.sizes]
            error = relative_error(self._problem.samples(values, out))
        except Exception as failure:
            return reason(failure)
        return entry if error <= self._problem.tolerance else f"its result is off by {error:.1e}"

    def _finished(
        self, row: Row, key: str, ready: Timed, peers: dict[str, Entry | str], report: Report
    ) -> Row:
        samples = [seconds / ready.products for seconds in report[key].samples]
        facts = timed(samples, self._problem.flops, report[key].seconds / ready.products)
        for name, peer in peers.items():
            if isinstance(peer, str):
                facts[f"{name}_note"] = peer
            elif peer.host_seconds > _HOST_BOUND * report[name].seconds:
                facts[f"{name}_note"] = "its dispatch takes as long as the product, and hides it"
            elif row.correct:
                facts[name] = report[name].seconds / peer.timed.products / facts["seconds"]
        return replace(row, noise=report.noise, **facts)


def _described(plan: Any) -> dict[str, Any]:
    facts = plan.to_dict()
    notes = facts["notes"]
    chosen = [note.partition(": ")[2] for note in notes if note.startswith("implementation")]
    return {
        "steps": len(facts["steps"]),
        "chosen": ": ".join(filter(None, [*chosen, facts["algorithm"]])),
        "fallback": fallback_in(notes),
    }


def measure_collective(case: Case, method: Method, ranks: int | Communicator) -> list[Row]:
    """Given a number, each case starts ranks of its own, so that a failure ends only that case."""
    problem = case.problem
    assert isinstance(problem, Collective)
    size = size_of(ranks)
    blank = blank_row(case.name, problem, ranks=size)
    try:
        local = problem.local(size)
        require_room(local, isinstance(method.target, Device))
        report = _collective_report(problem, case, method, ranks)
    except Exception as error:
        failed = replace(blank, failure=reason(error))
        return [replace(failed, implementation=name or "") for name in case.implementations]
    meaningful = report["meaningful"]
    least = method.roofline.seconds(local) if meaningful else None
    serial = next(it["seconds"] for it in report["timings"] if it["name"] == "serial")
    rows = []
    for timing in report["timings"]:
        name, seconds = timing["name"], timing["seconds"]
        multiplies = name != "communication alone"
        facts = timed(timing["samples"], local.flops if multiplies else None, seconds)
        facts |= {"noise": report["noise"], "contended": not meaningful, "implementation": name}
        facts["moved_bytes"] = float(local.moved_bytes) if multiplies else None
        facts["roofline"] = least / seconds if least and multiplies else None
        if "error" in timing:
            facts |= checked(timing["error"], local.tolerance)
            facts["overlap"] = serial / seconds if meaningful and facts["correct"] else None
            facts["fallback"] = fallback_in(timing["notes"])
            facts["chosen"] = "automatic" * (name == report["automatic"]["implementation"])
            facts |= {f"{it}_note": "it is not timed on collective products" for it in method.peers}
        rows.append(replace(blank, **facts))
    return rows


def _collective_report(
    problem: Collective, case: Case, method: Method, ranks: int | Communicator
) -> dict[str, Any]:
    choices = [it for it in collective.CHOICES if it["implementation"] in case.implementations]
    rounds, round_seconds, settings = method.rounds, method.round_seconds, current_options()

    def on_rank(comm: Communicator) -> dict[str, Any]:
        with restored(settings):
            return collective.measure(comm, problem, choices, rounds, round_seconds)

    device = "cuda" if isinstance(method.target, Device) else "cpu"
    return collective.on_ranks(on_rank, ranks, device)
