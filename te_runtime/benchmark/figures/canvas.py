"""What all plots share: the figure, its colours, its legend and its scales."""

import importlib.util
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from te_runtime.benchmark.table import printable
from te_runtime.core.errors import UnsupportedError

COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#7f7f7f",
    "#8c6d31",
    "#5e3c99",
    "#b5bd00",
)
_MARKERS = "os^Dv<>P"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are never mathtext or TeX
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
}
_CHARACTERS_PER_INCH = 13


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("plots need matplotlib; install te_runtime with its plot extra")


@contextmanager
def new_figure(title: str, notes: Sequence[str]) -> Iterator[Any]:
    """Made without pyplot, so that it needs no display. The block gives it its size."""
    require_matplotlib()
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(dpi=120, layout="constrained")
        yield figure
        width, height = figure.get_size_inches()
        wrap = int(width * _CHARACTERS_PER_INCH)
        lines = [it for text in (title, *notes) for it in textwrap.wrap(printable(text), wrap)]
        figure.suptitle("\n".join(lines), fontsize=10)
        figure.set_size_inches(width, height + 0.18 * len(lines))


def style(index: int) -> dict[str, str]:
    """Of a series. Both repeat, but in pairs that stay distinct for long."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(figure: Any, handles: Mapping[str, Any]) -> None:
    """Below the plot, which keeps its own height."""
    if not (labels := [label for label in handles if label]):
        return
    width, height = figure.get_size_inches()
    columns = max(int(width * _CHARACTERS_PER_INCH) // (max(map(len, labels)) + 7), 1)
    place = {"loc": "outside lower center", "ncols": columns, "frameon": False}
    legend = figure.legend([handles[it] for it in labels], ["."] * len(labels), **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # legend() itself would drop one that begins with an underscore
    figure.set_size_inches(width, height + 0.2 * -(-len(labels) // columns))


def number(value: float) -> str:
    """Three digits, or more before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def log_scale(axes: Any, which: str, base: int = 10, most_ticks: int = 10) -> None:
    """With plain numbers as ticks, since the default writes mathtext. Call it after plotting."""
    from matplotlib import ticker

    getattr(axes, f"set_{which}scale")("log", base=base)
    axis = getattr(axes, f"{which}axis")
    low, high = sorted(getattr(axes, f"get_{which}lim")())
    if high < 3 * low:
        locator: Any = ticker.MaxNLocator(min(most_ticks, 6), steps=(1, 2, 5, 10))
    elif base == 10 and 3 * math.log10(high / low) <= most_ticks:
        locator = ticker.LogLocator(subs=(1, 2, 5))
    else:
        locator = ticker.LogLocator(base, numticks=most_ticks + 2)
    axis.set_major_locator(locator)
    large = ticker.EngFormatter()
    axis.set_major_formatter(lambda it, _: f"{it:,.6g}" if it < 1e6 else large.format_eng(it))
    axis.set_minor_locator(ticker.NullLocator())
