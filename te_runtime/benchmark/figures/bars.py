"""A group of bars for each shape, with their values. Many rows go on in further columns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from te_runtime.benchmark.figures import canvas, series
from te_runtime.benchmark.figures.series import Metric
from te_runtime.benchmark.row import IDENTITY, PEERS, Row

MOST_BARS = 400
_BARS_PER_COLUMN = 50
_MOST_COLUMNS = 3
_GAP = 0.6  # between groups, in bars
_LOG_RANGE = 200  # beyond this ratio, the short times would not show
_PEER_MARKERS = {"xla": "D", "torch": "o"}


def draw(figure: Any, rows: Sequence[Row], metric: Metric, by: Sequence[str]) -> None:
    if len(rows) > MOST_BARS:
        raise ValueError(
            f"{len(rows)} bars would not be legible; plot at most {MOST_BARS} rows, or pass x="
        )
    groups = series.by_fields(rows, [field for field in IDENTITY if field not in by])
    name_of = series.row_labels(rows, by)
    kinds = series.grouped(rows, lambda row: series.colour_label(row, by))
    colours = {kind: canvas.style(index)["color"] for index, kind in enumerate(kinds)}
    gap = _GAP * (len(groups) < len(rows))
    columns = _in_columns(groups, min(-(-len(rows) // _BARS_PER_COLUMN), _MOST_COLUMNS))
    length = max(sum(len(group) + gap for group in column) for column in columns)
    values = (canvas.number(metric.of(row)) for row in rows if series.is_sound(row))
    value_points = 10 + 5.6 * max(map(len, values))  # between the labels and the bars
    label_inches = value_points / 72 + 0.07 * max(len(name_of(row)) for row in rows)
    bar_inches, pitch = (6.0, 0.26) if len(rows) <= 25 else (6.0 / len(columns) ** 0.7, 0.15)
    figure.set_size_inches(len(columns) * (label_inches + bar_inches), 0.9 + pitch * length)

    handles: dict[str, Any] = dict.fromkeys(kinds)
    panels = figure.subplots(1, len(columns), sharex=True, squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        position, ticks = 0.0, []
        for group in column:
            ticks.append(position + (len(group) - 1) / 2)
            for row in group:
                kind = series.colour_label(row, by)
                handles |= _bar(axes, position, row, metric, kind, colours[kind])
                position += 1
            position += gap
        axes.set_yticks(ticks, [name_of(group[0]) for group in column])
        axes.set(ylim=(length - gap - 0.3, -0.7), xlabel=metric.title)
        axes.tick_params(axis="y", length=0, pad=value_points)
        axes.grid(axis="x")
    _scale(panels[0], [it for row in rows for it in _marks(row, metric)], metric)
    canvas.add_legend(figure, {kind: handle for kind, handle in handles.items() if handle})


def _in_columns(groups: list[list[Row]], count: int) -> list[list[list[Row]]]:
    columns: list[list[list[Row]]] = [[] for _ in range(count)]
    total, before = sum(map(len, groups)), 0
    for group in groups:
        columns[before * count // total].append(group)
        before += len(group)
    return [column for column in columns if column]


def _rounds(row: Row, metric: Metric) -> list[float]:
    """The row's value, and then that of each round."""
    slowdowns = (it / row.seconds for it in row.samples if it and row.seconds)
    return [metric.of(row, it) for it in (1.0, *slowdowns)]


def _peers(row: Row, metric: Metric) -> dict[str, float]:
    return {peer: metric.of(row, ratio) for peer in PEERS if (ratio := getattr(row, peer))}


def _marks(row: Row, metric: Metric) -> list[float]:
    """All that is drawn along a row's bar."""
    return [*_rounds(row, metric), *_peers(row, metric).values()] if series.is_sound(row) else []


def _bar(
    axes: Any, position: float, row: Row, metric: Metric, kind: str, colour: str
) -> dict[str, Any]:
    """Returns what the legend shows of it."""
    write = partial(axes.annotate, xy=(0, position), xycoords=axes.get_yaxis_transform())
    write = partial(write, textcoords="offset points", va="center", fontsize=8)
    if not series.is_sound(row):
        text = " ".join(filter(None, ["failed:" if row.failure else "wrong:", kind])).rstrip(":")
        write(text, xytext=(4, 0), color="red")
        return {}
    rounds = _rounds(row, metric)
    handles = {kind: axes.barh(position, rounds[0], 0.85, color=colour)}
    if min(rounds) < max(rounds):
        (line,) = axes.plot((min(rounds), max(rounds)), (position,) * 2, color="0.2", linewidth=1)
        handles["slowest to fastest round"] = line
    for peer, value in _peers(row, metric).items():
        style = {"facecolors": "white", "edgecolors": "black", "s": 20, "zorder": 3}
        marker = _PEER_MARKERS.get(peer, "s")
        handles[PEERS[peer]] = axes.scatter(value, position, marker=marker, **style)
    # At the bar's end, a value would seem to be that of a peer's mark.
    write(canvas.number(rounds[0]), xytext=(-4, 0), ha="right", weight="bold")
    return handles


def _scale(axes: Any, marks: list[float], metric: Metric) -> None:
    low, high = min(marks), max(marks)
    if metric.is_time and high > _LOG_RANGE * low:
        axes.set_xlim(low / 2, high * 1.3)
        canvas.log_scale(axes, "x", most_ticks=5)
    else:
        axes.set_xlim(0, 1.04 * high)
