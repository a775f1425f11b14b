"""A sweep as a figure: which kind, of which rows, and what its heading must say."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

from te_runtime.benchmark.display import hardware
from te_runtime.benchmark.figures import bars, canvas, lines, roofline, series
from te_runtime.benchmark.figures.series import METRICS, SHAPE, is_sound, value_of
from te_runtime.benchmark.row import IDENTITY, Row, Run

KINDS = ("bars", "lines", "roofline")
_MOST_DEFAULT_BARS = 60
_MOST_CATEGORIES = 30
_LONGEST_CATEGORY = 24
_MOST_SERIES = 40  # whose colours and markers differ


def draw(
    run: Run,
    rows: Sequence[Row],
    kind: str | None,
    x: str | None,
    y: str,
    by: str | Sequence[str] | None,
) -> Any:
    _require("y", y, METRICS)
    if x is not None:
        _require("x", x, (*IDENTITY, "flops"))
    if kind is None:
        kind = "lines" if x or len(rows) > _MOST_DEFAULT_BARS else "bars"
    _require("kind", kind, KINDS)
    if (x and kind != "lines") or (kind == "roofline" and y != "tflops"):
        raise ValueError(f"a plot of kind {kind!r} takes no {'x' if x else 'y'}; leave it out")
    x = (x or "flops") if kind == "lines" else None
    names = {it for row in rows if x and isinstance(it := value_of(row, x), str)}
    if len(names) > _MOST_CATEGORIES or any(len(it) > _LONGEST_CATEGORY for it in names):
        kind, x = "bars", None  # whose labels have room

    gaps = [_gap(row, kind, x, y) for row in rows]
    shown = [row for row, gap in zip(rows, gaps, strict=True) if not gap]
    counts = ", ".join(f"{n} {gap}" for gap, n in Counter(filter(None, gaps)).items())
    if not any(map(is_sound, shown)):
        raise ValueError(
            f"there is nothing to plot: {counts or 'no row has a correct, timed result'}"
        )
    fields = _colour_fields(shown, by, x, len(canvas.COLOURS) if kind == "bars" else _MOST_SERIES)
    shared = ", with ranks sharing it" * any(row.contended for row in shown)
    common = series.common_label(shown, fields if kind == "lines" else [*fields, *SHAPE])
    notes = ["; ".join(filter(None, [common, run.options, counts and f"rows left out: {counts}"]))]
    with canvas.new_figure(f"te_runtime on {hardware(run)}{shared}", notes) as figure:
        if kind == "roofline":
            roofline.draw(figure, run, shown, fields)
        elif x:
            lines.draw(figure, shown, METRICS[y], fields, x)
        else:
            bars.draw(figure, shown, METRICS[y], fields)
    return figure


def image(figure: Any, suffix: str) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format=suffix.lower().lstrip("."))
    return output.getvalue()


def _require(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(choices)}")


def _gap(row: Row, kind: str, x: str | None, y: str) -> str | None:
    """Why the row is left out. Bars keep a place for one that failed."""
    if not is_sound(row):
        return None if kind == "bars" else "wrong" if row.correct is False else "failed"
    if not getattr(row, y):
        return f"without {y}"
    if x and value_of(row, x) is None:
        return f"without {x}"
    return (
        "without a count of bytes" if kind == "roofline" and not roofline.moved_bytes(row) else None
    )


def _colour_fields(rows: Sequence[Row], by: Any, x: str | None, most: int) -> list[str]:
    if by is None:
        fields = series.colour_fields(rows, x)
        return fields if len(series.by_fields(rows, fields)) <= most else []
    fields = list(by) if isinstance(by, list | tuple) else [by]
    for field in fields:
        _require("by", field, [it for it in IDENTITY if it != x])
    if (count := len(series.by_fields(rows, fields))) > most:
        raise ValueError(f"by={by!r} gives {count} colours, and this plot can tell {most} apart")
    return fields
