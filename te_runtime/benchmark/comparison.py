"""Two sweeps, row by row, against the noise of both."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from te_runtime.benchmark import display, frames
from te_runtime.benchmark.figures import canvas, series
from te_runtime.benchmark.figures.changes import draw as draw_changes
from te_runtime.benchmark.row import IDENTITY, Row, Run
from te_runtime.benchmark.table import Page

LEAST_NOISE = 0.02  # runs differ by this much even when the rounds within each agree


def _uncertainty(row: Row) -> float:
    """From the rounds as measured, since another run does not share their swings of the clock."""
    count = len(row.samples)
    error = statistics.stdev(row.samples) / math.sqrt(count) if count > 1 else 0
    return max(row.noise or 0, 2 * error / (row.seconds or math.inf))


@dataclass(frozen=True)
class Change:
    """One configuration in both runs. Either row is None if that run lacks it."""

    before: Row | None
    after: Row | None

    @property
    def row(self) -> Row:
        row = self.after or self.before
        assert row
        return row

    @property
    def _obstacle(self) -> str | None:
        if not (self.before and self.after):
            return "only before" if self.before else "only after"
        for when, row in (("after", self.after), ("before", self.before)):
            if row.failure or not row.seconds:
                return f"failed {when}"
            if row.correct is False:
                return f"wrong {when}"
        return "shared device" if self.before.contended or self.after.contended else None

    @property
    def _rows(self) -> list[Row]:
        """Both, or none if their times cannot be compared."""
        return [row for row in (self.before, self.after) if row and not self._obstacle]

    @property
    def speedup(self) -> float | None:
        """The earlier time over the later."""
        times = [row.seconds for row in self._rows if row.seconds]
        return times[0] / times[1] if times else None

    @property
    def noise(self) -> float | None:
        """The largest change that chance explains, as a share."""
        return max(sum(map(_uncertainty, self._rows)), LEAST_NOISE) if self._rows else None

    @property
    def verdict(self) -> str:
        """Either "faster", "slower" or "same", or why there is no ratio."""
        speedup, noise = self.speedup, self.noise
        if not (speedup and noise):
            return str(self._obstacle)
        if max(speedup, 1 / speedup) <= 1 + noise:
            return "same"
        return "faster" if speedup > 1 else "slower"

    @property
    def seconds(self) -> tuple[float | None, float | None]:
        before, after = (row.seconds if row else None for row in (self.before, self.after))
        return before, after

    def _cells(self) -> list[str]:
        ratios = display.shown(self.speedup, "{:.3f}x"), display.shown(self.noise, "{:.1%}")
        return [self.verdict, *map(display.microseconds, self.seconds), *ratios]


@dataclass(frozen=True, repr=False)
class Comparison:
    """Made by `Sweep.compare`. It prints as a table."""

    before: Run
    after: Run
    changes: tuple[Change, ...]

    @property
    def speedup(self) -> float | None:
        """The geometric mean over the rows that have one."""
        ratios = [change.speedup for change in self.changes if change.speedup]
        return statistics.geometric_mean(ratios) if ratios else None

    @property
    def differences(self) -> list[str]:
        """In the hardware, the options, FP8 accumulation, and the libraries that both runs name."""
        lines = []
        old, new = map(display.hardware, (self.before, self.after))
        if old != new:
            lines.append(f"The hardware differs: {old} before, and {new} after.")
        old, new = (run.options or "the defaults" for run in (self.before, self.after))
        if old != new:
            lines.append(f"The options differ: {old} before, and {new} after.")
        pairs = [(it.before, it.after) for it in self.changes if it.before and it.after]
        if unlike := sum(first.accumulation != second.accumulation for first, second in pairs):
            lines.append(
                f"The accumulation may differ in {unlike} FP8 row(s): release 0.1.0 used fast "
                "accumulation in forward products, and later sweeps use the slower, precise one."
            )
        for name, version in self.before.versions.items():
            if (later := self.after.versions.get(name, version)) != version:
                lines.append(f"{name} was {version}, and is {later}.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        """The comparison as data that JSON can hold."""
        changes = [
            dict(zip(IDENTITY, it.row.identity, strict=True))
            | dict(zip(("before", "after"), it.seconds, strict=True))
            | {"speedup": it.speedup, "noise": it.noise, "verdict": it.verdict}
            for it in self.changes
        ]
        return {"speedup": self.speedup, "differences": self.differences, "changes": changes}

    def to_markdown(self) -> str:
        """The printed table, with its heading and notes, in GitHub's Markdown."""
        return self._page().markdown()

    def to_pandas(self) -> Any:
        """A DataFrame of the changes as `to_dict` has them. Its `attrs` hold both runs."""
        types = {name: frames.ROW_TYPES.get(name) for name in IDENTITY}
        types |= dict.fromkeys(("before", "after", "speedup", "noise"), float | None)
        runs = {"before": asdict(self.before), "after": asdict(self.after)}
        return frames.frame(self.to_dict()["changes"], types | {"verdict": str}, runs)

    def plot(self) -> Any:
        """The speed-ups as a matplotlib Figure."""
        notes = self._page().notes
        if self.speedup is None:
            raise ValueError(f"there is nothing to plot: {notes[0]}")
        common = series.common_label([change.row for change in self.changes], series.SHAPE)
        title = f"te_runtime on {display.hardware(self.after)}{common and ': '}{common}"
        when = f"before: {self.before.created}; after: {self.after.created}"
        with canvas.new_figure(title, [when, *notes]) as figure:
            draw_changes(figure, self.changes)
        return figure

    def _page(self) -> Page:
        headers, labels = display.labels([change.row for change in self.changes])
        cells = [[*label, *it._cells()] for label, it in zip(labels, self.changes, strict=True)]
        runs = {"before": self.before, "after": self.after}
        heading = [f"{when}: {run.created}, {display.hardware(run)}" for when, run in runs.items()]
        counts = Counter(change.verdict for change in self.changes)
        summary = ", ".join(f"{number} {verdict}" for verdict, number in counts.items())
        mean = display.shown(self.speedup, "; mean speed-up {:.3f}x") or "; no row has a ratio"
        added = ["verdict", "before (us)", "after (us)", "speed-up", "noise"]
        notes = [f"{summary or 'no rows'}{mean}.", *self.differences]
        return Page(heading, [*headers, *added], cells, notes, len(headers) + 1)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def paired(before: Sequence[Row], after: Sequence[Row]) -> tuple[Change, ...]:
    """Match rows by name and parameters. Repeats pair in their order."""
    old, new = _numbered(before), _numbered(after)
    return tuple(Change(old.get(key), new.get(key)) for key in old | new)


def _numbered(rows: Sequence[Row]) -> dict[tuple[Any, int], Row]:
    seen: Counter[Any] = Counter()
    numbered = {}
    for row in rows:
        seen[row.identity] += 1
        numbered[row.identity, seen[row.identity]] = row
    return numbered
