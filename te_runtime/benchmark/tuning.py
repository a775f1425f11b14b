"""Tuning the products of a sweep's cases."""

from collections.abc import Iterable
from typing import Any

from te_runtime.api.plan import require_budget
from te_runtime.benchmark.grid import Case
from te_runtime.benchmark.mixture import Mixture
from te_runtime.benchmark.problems import Problem
from te_runtime.benchmark.row import reason
from te_runtime.benchmark.suite import blank_row
from te_runtime.core.errors import CudaError, UnsupportedError
from te_runtime.executors.device import gpu_refusal


def plan_of(problem: Problem) -> Any:
    """A plan from shapes alone."""
    if isinstance(problem, Mixture):
        raise UnsupportedError("a whole layer has no single plan; list its grouped products")
    return problem.plan(*problem.shapes)


def tune(cases: Iterable[Case], budget: float | None) -> list[dict[str, str]]:
    """A product that fails says why, and the others are still tuned."""
    require_budget(budget)
    if why := gpu_refusal():
        raise UnsupportedError(f"tuning times a GPU, and {why}")
    rows, outcomes = [], dict[Problem, dict[str, str]]()
    for case in cases:
        for problem in case.variants():
            outcomes[problem] = outcomes.get(problem) or _outcome(problem, budget)
            row = blank_row(case.name, problem)
            label = {"name": row.name, "size": row.size, "dtype": row.precision, "form": row.form}
            rows.append(label | outcomes[problem])
    return rows


def _outcome(problem: Problem, budget: float | None) -> dict[str, str]:
    try:
        algorithm = plan_of(problem).autotune(budget).algorithm
    except (ValueError, TypeError, MemoryError, UnsupportedError, CudaError) as error:
        return {"failure": reason(error)}
    return {"algorithm": algorithm.name if algorithm else "the only one"}
