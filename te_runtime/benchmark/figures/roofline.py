"""Each row's speed against its arithmetic intensity, under the ceilings that the sweep measured."""

import math
from collections.abc import Sequence
from typing import Any

from te_runtime.benchmark.figures import canvas, series
from te_runtime.benchmark.row import Row, Run
from te_runtime.core.dtypes import DType

_MOST_NUMBERED = 12
_NEAR = 0.05  # of the plot's width


def moved_bytes(row: Row) -> float | None:
    """Release 0.1.0 did not record it. Its products had one dtype, and FP8 ones gave bf16."""
    if row.moved_bytes or row.kind not in ("dense", "grouped"):
        return row.moved_bytes
    inputs, weights, outputs = row.m * row.k, (row.groups or 1) * row.k * row.n, row.m * row.n
    result = {"dgrad": inputs, "wgrad": weights}.get(row.layer_pass, outputs)
    size = DType(row.dtype).size
    return (inputs + weights + outputs - result) * size + result * max(size, 2)


def draw(figure: Any, run: Run, rows: Sequence[Row], by: Sequence[str]) -> None:
    if not (run.peak_tflops and run.copy_bytes_per_second):
        raise ValueError("the sweep did not measure the device's ceilings, so it has no roofline")
    figure.set_size_inches(8, 5)
    axes, slope = figure.add_subplot(), run.copy_bytes_per_second / 1e12
    places = [_intensity(row) for row in rows]
    ridges = [peak / slope for peak in run.peak_tflops.values()]
    left, right = min(*places, *ridges) / 2, max(*places, *ridges) * 3
    handles = {}
    for index, (kind, members) in enumerate(
        series.grouped(rows, lambda it: series.colour_label(it, by)).items()
    ):
        points = [_intensity(row) for row in members], [row.tflops for row in members]
        look = {"linestyle": "", "markersize": 6 if len(rows) < 50 else 4, "alpha": 0.75}
        (handles[kind],) = axes.plot(*points, **look, **canvas.style(index))
    for peak in run.peak_tflops.values():
        axes.plot((left, peak / slope, right), (left * slope, peak, peak), c="0.3", lw=1, zorder=1)
    _name_ceilings(axes, run, right)
    copy = f"copy: {canvas.number(slope * 1e3)} GB/s"
    axes.text(0.02, 0.98, f"slope of a {copy}", transform=axes.transAxes, va="top", color="0.3")
    axes.set(xlim=(left, right), xlabel="arithmetic intensity (FLOPs per byte)", ylabel="TFLOP/s")
    axes.margins(y=0.08)
    canvas.log_scale(axes, "x")
    canvas.log_scale(axes, "y")
    axes.grid()
    if len(rows) <= _MOST_NUMBERED:
        _number(axes, rows, by)
    canvas.add_legend(figure, handles)


def _intensity(row: Row) -> float:
    return float(series.value_of(row, "flops") / moved_bytes(row))


def _name_ceilings(axes: Any, run: Run, right: float) -> None:
    """Beside the plot. Those too close for a line each share one."""
    lines: dict[float, list[str]] = {}
    for dtype, peak in sorted(run.peak_tflops.items(), key=lambda it: it[1]):
        height = next((it for it in lines if peak < 1.25 * it), peak)
        lines.setdefault(height, []).append(f"{series.shortened(dtype)} {canvas.number(peak)}")
    for height, texts in lines.items():
        beside = {"xytext": (3, 0), "textcoords": "offset points", "va": "center", "c": "0.3"}
        axes.annotate(", ".join(texts), (right, height), annotation_clip=False, **beside)


def _number(axes: Any, rows: Sequence[Row], by: Sequence[str]) -> None:
    """Names would overlap at the ridge, so each point gets a number, and a key the names."""
    name_of = series.row_labels(rows, by)
    names = series.grouped(rows, name_of)
    numbers = {name: str(number) for number, name in enumerate(names, 1)}
    on_plot = (axes.transScale + axes.transLimits).transform
    crowds: dict[tuple[float, float], list[str]] = {}  # share a label, from left to right
    for row in sorted(rows, key=_intensity):
        point = _intensity(row), row.tflops or 0
        near = (it for it in crowds if math.dist(on_plot(it), on_plot(point)) < _NEAR)
        crowds.setdefault(next(near, point), []).append(numbers[name_of(row)])
    for point, texts in crowds.items():
        below = {"xytext": (-3, -14), "textcoords": "offset points", "fontsize": 8}
        axes.annotate(",".join(dict.fromkeys(texts)), point, **below)
    key = "\n".join(f"{number}  {name}" for number, name in enumerate(names, 1))
    under = {"xytext": (0, -38), "textcoords": "offset points", "va": "top", "fontsize": 8}
    axes.annotate(key, (0, 0), xycoords="axes fraction", **under)
    axes.figure.set_figheight(axes.figure.get_figheight() + 0.14 * len(names))
