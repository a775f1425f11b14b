"""Two sweeps' speed-ups as bars. Of many, all are points and the largest are bars."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_runtime.benchmark.figures import canvas, series

if TYPE_CHECKING:
    from te_runtime.benchmark.comparison import Change

_MOST_BARS = 40
_EXTREMES = 10  # at each end
_COLOURS = {"faster": "#0072b2", "same": "0.65", "slower": "#d55e00"}
_TITLE = "speed-up (time before / time after)"


def draw(figure: Any, changes: Sequence["Change"]) -> None:
    name_of = series.row_labels([change.row for change in changes])
    ranked = sorted((it for it in changes if it.speedup), key=lambda it: -(it.speedup or 0))
    label_inches = 0.07 * max(len(name_of(it.row)) for it in changes)
    if len(changes) <= _MOST_BARS:
        shown, axes = changes, figure.add_subplot()
        figure.set_size_inches(6 + label_inches, 1 + 0.26 * len(shown))
    else:
        shown = ranked if len(ranked) <= 2 * _EXTREMES else ranked[:_EXTREMES] + ranked[-_EXTREMES:]
        figure.set_size_inches(10 + label_inches, 5.2)
        overview, axes = figure.subplots(1, 2, width_ratios=(5, 4))
        _points(overview, ranked)
        axes.set_title("the largest and the smallest")
    _bars(axes, shown)
    axes.set_yticks(range(len(shown)), [name_of(change.row) for change in shown])

    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    handles: dict[str, Any] = {verdict: Patch(color=it) for verdict, it in _COLOURS.items()}
    canvas.add_legend(figure, handles | {"noise": Line2D([], [], color="0.2", linewidth=1)})


def _bars(axes: Any, changes: Sequence["Change"]) -> None:
    """From 1, on a scale where twice and half the speed are equally long."""
    reach = 1.05
    for position, change in enumerate(changes):
        text, end, speedup = change.verdict, 1.0, change.speedup
        if speedup and change.noise:
            noise = 1 + change.noise
            axes.barh(position, speedup - 1, 0.8, left=1, color=_COLOURS[change.verdict])
            axes.plot((1 / noise, noise), (position, position), color="0.2", linewidth=1)
            end = max(speedup, noise) if speedup >= 1 else min(speedup, 1 / noise)
            text, reach = f"{speedup:.2f}x", max(reach, end, 1 / end)
        side = {"xytext": (4, 0), "ha": "left"} if end >= 1 else {"xytext": (-4, 0), "ha": "right"}
        where = {"textcoords": "offset points", "va": "center", **side}
        axes.annotate(text, (end, position), fontsize=8, **where)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(reach**-1.35, reach**1.35), ylim=(len(changes) - 0.4, -0.6), xlabel=_TITLE)
    canvas.log_scale(axes, "x", most_ticks=7)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _points(axes: Any, changes: Sequence["Change"]) -> None:
    times = [(change.seconds[0] or 0) * 1e6 for change in changes]
    colours = [_COLOURS[change.verdict] for change in changes]
    axes.scatter(times, [change.speedup for change in changes], s=16, c=colours, alpha=0.8, lw=0)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="time before (µs)", ylabel=_TITLE, title=f"all {len(changes)} with a ratio")
    canvas.log_scale(axes, "x")
    canvas.log_scale(axes, "y")
    axes.grid()
