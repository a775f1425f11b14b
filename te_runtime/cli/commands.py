"""te-runtime shapes, explain, bench, show, compare and tune."""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

from te_runtime.api import dispatch
from te_runtime.api.distributed.communicator import SHARING, Communicator
from te_runtime.api.tuning_store import export_tunings, import_tunings
from te_runtime.benchmark import collective, tuning
from te_runtime.benchmark.calls import Calls
from te_runtime.benchmark.collective import DEFAULT_RANKS, Collective
from te_runtime.benchmark.grid import Case
from te_runtime.benchmark.report import FORMAT_VERSION
from te_runtime.benchmark.results import Sweep, destination
from te_runtime.benchmark.row import IDENTITY, PEERS, reason
from te_runtime.benchmark.suite import blank_row
from te_runtime.benchmark.sweeps import SaveWarning, sweep
from te_runtime.benchmark.table import printable, render
from te_runtime.cli import arguments
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.options import options
from te_runtime.executors.device import Device
from te_runtime.ranks.environment import find_launcher

Output: TypeAlias = tuple[dict[str, Any], str]  # what --json prints, and the text
_TUNED = ("name", "size", "dtype", "form", "algorithm", "failure")
_GPU_SHAPE, _CPU_SHAPE = (4096, 4096, 4096), (128, 128, 128)


def shapes(given: argparse.Namespace) -> Output:
    listed = arguments.listed(given)
    if given.save:
        Calls(listed).save(given.save)
    calls = Calls(listed if given.model else (replace(it, count=it.count or 1) for it in listed))
    return calls.to_dict(), repr(calls)


def _plan(given: argparse.Namespace, case: Case) -> Any:
    if isinstance(problem := case.problem, Collective):
        size, name = given.ranks or DEFAULT_RANKS, given.implementation
        bias = problem.local(size).shapes[2:]
        return problem.plan(*problem.shapes(size), size, *bias, implementation=name)
    (variant,) = case.variants()
    return tuning.plan_of(variant)


def explain(given: argparse.Namespace) -> Output:
    cases = arguments.cases(given)
    with options(arch=given.arch):
        if not arguments.has_file(given):
            plan = _plan(given, cases[0])
            return plan.to_dict(), plan.explain()
        rows, texts = [], []
        for case in cases:
            row = blank_row(case.name, case.problem, ranks=given.ranks or DEFAULT_RANKS)
            rows.append(dict(zip(IDENTITY, row.identity, strict=True)) | {"count": case.count})
            try:
                plan = _plan(given, case)
            except (ValueError, TypeError, UnsupportedError) as error:
                rows[-1]["failure"] = reason(error)
                texts.append(f"{row.label}\nFAILED: {printable(reason(error))}")
            else:
                rows[-1] |= plan.to_dict()
                texts.append(f"{row.label}\n{plan.explain()}")
    return {"rows": rows, "correct": not any("failure" in it for it in rows)}, "\n\n".join(texts)


def _problems(given: argparse.Namespace) -> dict[str, Any]:
    """`sweep`'s arguments that say what to measure."""
    axes = arguments.axes(given) | {"algorithms": given.algorithm, "top_k": given.top_k}
    axes["savings"] = given.savings
    if arguments.has_file(given):
        return axes | arguments.source(given)
    target = dispatch.default_target()
    plain = not (given.dtype or given.scaling or given.groups or given.collective)
    plain = plain and not (given.rhs_dtype or given.grad_dtype)
    if plain and dispatch.arch_of(target).family.fp8:
        axes["dtypes"] = ["bf16", "e4m3"]
    default = _GPU_SHAPE if isinstance(target, Device) else _CPU_SHAPE
    return axes | {"shapes": arguments.sizes(given) or [list(default)]}


@contextmanager
def _ranks(given: argparse.Namespace) -> Iterator[int | Communicator | None]:
    """--ranks; or without it, for a collective product, the ranks that a launcher has started."""
    joins = given.collective and not given.ranks and find_launcher()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", SHARING)  # the report says so
        with Communicator.create() if joins else nullcontext(given.ranks) as ranks:
            yield ranks


def _is_silent(ranks: int | Communicator | None) -> bool:
    return isinstance(ranks, Communicator) and ranks.rank > 0


def bench(given: argparse.Namespace) -> Output:
    peers = [name for name in given.peer or PEERS if name != "none"]
    unsaved = []
    with options(arch=given.arch), _ranks(given) as ranks, warnings.catch_warnings():
        warnings.simplefilter("always", SaveWarning)
        show = warnings.showwarning

        def notice(message: Any, category: type[Warning], *where: Any, **named: Any) -> None:
            unsaved.append(category is SaveWarning)
            show(message, category, *where, **named)

        warnings.showwarning = notice
        results = sweep(
            **_problems(given), ranks=ranks, peers=peers, rounds=given.rounds, save=given.save
        )
    data = results.to_dict()
    status = 130 if results.run.interrupted else int(any(unsaved) or not data["correct"])
    return data | {"silent": _is_silent(ranks), "status": status}, repr(results)


def show(given: argparse.Namespace) -> Output:
    results = Sweep.load(given.file)
    for path in [destination(path) for path in given.save or ()]:
        results.save(path)
    return results.to_dict() | {"status": 0}, repr(results)


def compare(given: argparse.Namespace) -> Output:
    comparison = Sweep.load(given.before).compare(given.after)
    return comparison.to_dict(), repr(comparison)


def _tune_collectives(given: argparse.Namespace, problems: list[Collective]) -> Output:
    rounds = given.rounds

    def on_rank(comm: Communicator) -> list[dict[str, Any]]:
        return [collective.tune(comm, problem, rounds) for problem in problems]

    with _ranks(given) as ranks:
        rows = collective.on_ranks(on_rank, ranks or DEFAULT_RANKS)
    correct = all(timing.get("correct", True) for row in rows for timing in row["timings"])
    data = {"rows": rows, "correct": correct, "silent": _is_silent(ranks)}
    return data, "\n\n".join(map(_tuning_text, rows))


def _tuning_text(row: dict[str, Any]) -> str:
    heading = "{collective}, {m} x {n} x {k} in {dtype}, {ranks} ranks on {device}".format(**row)
    serial = next(timing["seconds"] for timing in row["timings"] if timing["name"] == "serial")
    headers = ["", "time (us)", "error", *["speed-up over serial"] * row["meaningful"]]
    cells = [_tuning_cells(timing, serial)[: len(headers)] for timing in row["timings"]]
    lines = [heading, render(headers, cells), f"automatic: {row['automatic']['implementation']}"]
    if not row["meaningful"]:
        why = "The ranks share a GPU" if row["shares_gpu"] else "The ranks run on the CPU"
        lines.append(f"{why}, so these times say nothing about overlap.")
    lines.append(f"stored: {row['stored'] or 'nothing'}")
    return "\n".join(lines)


def _tuning_cells(timing: dict[str, Any], serial: float) -> list[str]:
    name, time = timing["name"], f"{timing['seconds'] * 1e6:,.1f}"
    if "error" not in timing:
        return [name, time, "", ""]
    error = f"{timing['error']:.1e}" + ("" if timing["correct"] else " WRONG")
    label = name if name == "serial" else f"overlapped: {name}"
    return [label, time, error, f"{serial / timing['seconds']:.3f}x"]


def _tune(given: argparse.Namespace) -> Output:
    cases = arguments.cases(given)
    if shared := [case.problem for case in cases if isinstance(case.problem, Collective)]:
        return _tune_collectives(given, shared)
    rows = tuning.tune(cases, given.budget)
    cells = [[row.get(name, "") for name in _TUNED] for row in rows]
    kept = [i for i in range(len(_TUNED)) if any(row[i] for row in cells)]
    text = render([_TUNED[i] for i in kept], [[row[i] for i in kept] for row in cells], len(kept))
    return {"rows": rows, "correct": not any("failure" in row for row in rows)}, text


def tune(given: argparse.Namespace) -> Output:
    data: dict[str, Any] = {"format": FORMAT_VERSION, "rows": []}
    lines = []
    if given.source:
        data["imported"] = import_tunings(given.source)
        lines.append(f"imported {data['imported']} tuning(s)")
    if arguments.has_products(given):
        tuned, text = _tune(given)
        data |= tuned
        lines.append(text)
    if given.export and not data.get("silent"):
        data["exported"] = export_tunings(given.export)
        lines.append(f"exported {data['exported']} tuning(s)")
    return data, "\n".join(lines)
