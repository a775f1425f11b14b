"""Measuring where a program's time goes, and what tuning or FP8 would change."""

from collections.abc import Sequence
from dataclasses import replace

from te_runtime.benchmark import suite
from te_runtime.benchmark.comparison import Change
from te_runtime.benchmark.grid import Case
from te_runtime.benchmark.problems import Dense, Problem
from te_runtime.benchmark.row import Row
from te_runtime.benchmark.strides import Strides
from te_runtime.core.dtypes import WIDE, DType
from te_runtime.core.scaling import ScalingMode


def measure(case: Case, method: suite.Method) -> list[Row]:
    """The case's rows, each with its time after tuning and its time in FP8."""
    asked = {str(it) for it in case.algorithms}
    widened = replace(case, algorithms=tuple(dict.fromkeys([*case.algorithms, "all"])))
    measured = suite.measure(widened, method)
    rows = [row for row in measured if "all" in asked or row.algorithm in asked]
    fp8 = _fp8_seconds(case, method) if any(row.correct for row in rows) else None
    return [
        replace(row, tuned_seconds=_tuned_seconds(row, measured), fp8_seconds=fp8)
        if row.correct
        else row
        for row in rows
    ]


def _tuned_seconds(row: Row, measured: Sequence[Row]) -> float | None:
    """A gain within the noise is none."""
    rivals = [it for it in measured if it.implementation == row.implementation]
    rivals = [it for it in rivals if it.chosen != row.chosen or not row.chosen]
    faster = [it.seconds for it in rivals if Change(row, it).verdict == "faster"]
    return min(filter(None, faster), default=row.seconds)


def _fp8_seconds(case: Case, method: suite.Method) -> float | None:
    """As a layer runs it: with per-tensor scales, and K contiguous in both operands."""
    wide = case.problem
    if not isinstance(wide, Problem) or not all(dtype in WIDE for dtype in wide.dtypes):
        return None
    narrow = replace(wide, dtype=DType.E4M3, rhs_dtype=None, scaling=ScalingMode.CURRENT, tf32=None)
    if isinstance(narrow, Dense):
        narrow = replace(narrow, layout="TN", strides=Strides())
    (row,) = suite.measure(Case(case.name, narrow), replace(method, peers=()))
    return row.seconds if row.correct else None


def is_one_program(cases: Sequence[Case]) -> bool:
    """Whether the rows add up: each has a count, and none is an alternative to another."""
    parts = {(case.source, getattr(case.problem, "layer_pass", "")) for case in cases}
    return len(parts) == len(cases) and all(case.count and case.most_rows == 1 for case in cases)


def with_shares(rows: Sequence[Row]) -> list[Row]:
    times = [(row.seconds or 0) * (row.count or 0) for row in rows]
    total = sum(times)
    return [replace(it, share=t / total) if t else it for it, t in zip(rows, times, strict=True)]
