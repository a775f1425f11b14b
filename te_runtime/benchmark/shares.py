"""The table of where a program's time goes."""

from collections.abc import Sequence

from te_runtime.benchmark import display
from te_runtime.benchmark.row import Row
from te_runtime.benchmark.table import Page

_CHANGES = {"tuning": "tuned_seconds", "FP8": "fp8_seconds"}


def pages(rows: Sequence[Row]) -> list[Page]:
    """One page with the largest share first. Rows that are no program's show only savings."""
    timed = sorted((row for row in rows if row.share), key=lambda row: -(row.share or 0))
    listed = timed or rows
    heading, columns, notes = "Savings are shares of each row's own time.", {}, []
    if timed:
        totals = [(row.seconds or 0) * (row.count or 0) for row in timed]
        heading = f"These products take {display.microseconds(sum(totals))} us in all."
        columns = {
            "count": [f"{row.count or 0:,}" for row in timed],
            "total (us)": list(map(display.microseconds, totals)),
            "share": [f"{row.share:.1%}" for row in timed],
        }
    for change, field in _CHANGES.items():
        saved = [_saved(row, getattr(row, field)) for row in listed]
        if any(it is not None for it in saved):
            columns[f"{change} saves"] = [display.shown(it, "{:.1%}") for it in saved]
            if timed:
                gain = sum(max(it or 0, 0) for it in saved)
                notes.append(f"Where it is faster, {change} would save {gain:.1%} of the total.")
    if not columns:
        return []
    if "FP8 saves" in columns:
        notes.append("FP8 is e4m3 with per-tensor scales, and leaves out the time of the casts.")
    if missing := len(rows) - len(listed):
        notes.append(f"The total leaves out {missing} row(s) with no time.")
    headers, labels = display.labels(listed)
    cells = [[*label, *rest] for label, *rest in zip(labels, *columns.values(), strict=True)]
    return [Page([heading], [*headers, *columns], cells, notes, len(headers))]


def _saved(row: Row, seconds: float | None) -> float | None:
    """As a share of the program's time, or without a program of the row's."""
    return (row.share or 1) * (1 - seconds / row.seconds) if seconds and row.seconds else None
