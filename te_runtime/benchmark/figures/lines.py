"""A measure against one of the rows' fields, in a panel for each shape if need be."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from te_runtime.benchmark.figures import canvas, series
from te_runtime.benchmark.figures.series import SHAPE, SIZES, Metric, value_of
from te_runtime.benchmark.row import IDENTITY, PEERS, Row

_MOST_LINES = 8  # in a single panel
_MOST_PANELS = 24
_TITLE_CHARACTERS = 42
_PEER_LINES = {"xla": ":", "torch": "--"}
_TITLES = {"m": "M", "n": "N", "k": "K", "flops": "FLOPs of one product"}


def draw(figure: Any, rows: Sequence[Row], metric: Metric, by: Sequence[str], x: str) -> None:
    apart = _apart(rows, by, x)
    panels = series.by_fields(rows, apart)
    if len(series.by_fields(rows, [*by, *apart])) <= _MOST_LINES:
        panels, by = [list(rows)], [*by, *apart]
    elif len(panels) > min(_MOST_PANELS, len(rows) / 2):
        panels = [list(rows)]
    across = min(len(panels), 4 if len(panels) > 9 else 2 if len(panels) == 4 else 3)
    down = -(-len(panels) // across)
    figure.set_size_inches((8, 4.6) if len(panels) == 1 else (3.6 * across, 0.3 + 2.4 * down))

    kinds = list(series.grouped(rows, lambda row: series.colour_label(row, by)))
    handles: dict[str, Any] = dict.fromkeys(kinds)
    for number, members in enumerate(panels):
        first = None if metric.is_time or not number else figure.axes[0]
        axes = figure.add_subplot(down, across, number + 1, sharey=first)
        place_of = _places(axes, members, x)
        for kind, line in series.grouped(members, lambda row: series.colour_label(row, by)).items():
            handles |= _line(axes, line, metric, x, place_of, kind, canvas.style(kinds.index(kind)))
        if len(panels) > 1:
            fixed = [field for field in SHAPE if not series.varying(members, [field])]
            title = series.label(members[0], [*apart, *fixed])
            axes.set_title(textwrap.fill(title, _TITLE_CHARACTERS))
        _x_axis(axes, [value_of(row, x) for row in members], 10 if len(panels) == 1 else 5)
        axes.set_xlabel(_TITLES.get(x, x) * (number + across >= len(panels)))
        axes.set_ylabel(metric.title * (number % across == 0))
        axes.grid()
        if metric.is_time:
            canvas.log_scale(axes, "y")
    if not metric.is_time:
        figure.axes[0].set_ylim(bottom=0)
    canvas.add_legend(figure, handles)


def _apart(rows: Sequence[Row], by: Sequence[str], x: str) -> list[str]:
    """The fields besides `by` that separate lines. Sizes may grow along one, as a cube's do."""
    fields = [it for it in series.varying(rows) if it not in (*by, *SHAPE, x)]
    for more in ([], ["name"], [it for it in SIZES if it != x], [it for it in SHAPE if it != x]):
        if all(_is_line(it, x) for it in series.by_fields(rows, [*by, *fields, *more])):
            break
    return [it for it in series.varying(rows, [*more, *fields]) if it not in (*by, x)]


def _is_line(rows: Sequence[Row], x: str) -> bool:
    """Whether each x comes once, and nothing but the shape changes along it, without shrinking."""
    if set(series.varying(rows, IDENTITY)) - {*SHAPE, x}:
        return False
    return all(
        value_of(a, x) < value_of(b, x) and all(getattr(a, it) <= getattr(b, it) for it in SIZES)
        for a, b in pairwise(sorted(rows, key=partial(value_of, field=x)))
    )


def _line(
    axes: Any,
    rows: list[Row],
    metric: Metric,
    x: str,
    place_of: Callable[[Row], float],
    kind: str,
    style: dict[str, str],
) -> dict[str, Any]:
    """Returns what the legend shows of it."""
    from matplotlib.lines import Line2D

    is_category = isinstance(value_of(rows[0], x), str)
    joined = not is_category and len(rows) > 1 and _is_line(rows, x)
    rows = sorted(rows, key=place_of)
    places = list(map(place_of, rows))
    look = {"linestyle": "-" if joined else "", "markersize": 4.5, "alpha": 1 if joined else 0.75}
    handles = {kind: axes.plot(places, [metric.of(row) for row in rows], **look, **style)[0]}
    for peer, name in PEERS.items():
        ratios = [getattr(row, peer) for row in rows]
        if joined and any(ratios):
            values = [it and metric.of(row, it) for row, it in zip(rows, ratios, strict=True)]
            thin: Any = {"linestyle": _PEER_LINES.get(peer, "-."), "linewidth": 1, "marker": "."}
            axes.plot(places, values, color=style["color"], markersize=3, **thin)
            handles[name] = Line2D([], [], color="0.3", markersize=3, **thin)
    return handles


def _places(axes: Any, rows: Sequence[Row], x: str) -> Callable[[Row], float]:
    """Along the axis. A category's rows stand side by side, so that none hides another."""
    if not isinstance(value_of(rows[0], x), str):
        return partial(value_of, field=x)
    categories = series.grouped(rows, partial(value_of, field=x))
    names = [series.shortened(name) or "-" for name in categories]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, len(names) - 0.5)
    places = {
        id(row): number + 0.6 * ((index + 0.5) / len(members) - 0.5)
        for number, members in enumerate(categories.values())
        for index, row in enumerate(members)
    }
    return lambda row: places[id(row)]


def _x_axis(axes: Any, values: list[Any], most_ticks: int) -> None:
    if isinstance(values[0], str):
        return
    distinct, is_count = sorted(set(values)), isinstance(values[0], int)
    if distinct[0] > 0 and distinct[-1] >= 8 * distinct[0]:
        canvas.log_scale(axes, "x", 2 if is_count else 10, most_ticks)
    elif is_count:
        axes.locator_params("x", integer=True, nbins=most_ticks, steps=(1, 2, 5, 10))
