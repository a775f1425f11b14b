"""Rows as plots need them: their values, and labels made of the fields that tell them apart."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from te_runtime.benchmark.figures.canvas import COLOURS
from te_runtime.benchmark.row import IDENTITY, Row
from te_runtime.benchmark.table import printable

K = TypeVar("K", bound=Hashable)
SIZES = ("m", "n", "k")
SHAPE = ("name", *SIZES)
_PRECISION = [field for field in IDENTITY if field.endswith(("dtype", "scaling"))]
_SELF_EVIDENT = (
    "name",
    "kind",
    "dtype",
    "scaling",
    "layout",
    "layer_pass",
    "epilogue",
    "implementation",
)
# Beside the fields' defaults. A layout or a number of groups shows these kinds.
_UNSAID: dict[str, list[Any]] = {
    "scaling": ["none"],
    "kind": ["dense", "grouped"],
    "fast_accum": [False],
}
_NAME_CHARACTERS = 48


class Metric(NamedTuple):
    title: str
    field: str
    factor: float = 1.0

    @property
    def is_time(self) -> bool:
        return self.field == "seconds"

    def of(self, row: Row, slowdown: float = 1.0) -> float:
        """The row's value, had it taken that many times as long."""
        value: float = getattr(row, self.field) * self.factor
        return value * slowdown if self.is_time else value / slowdown


METRICS = {
    "tflops": Metric("TFLOP/s", "tflops"),
    "seconds": Metric("time (µs)", "seconds", 1e6),
    "roofline": Metric("% of the roofline", "roofline", 100),
}


def is_sound(row: Row) -> bool:
    return bool(row.seconds) and row.correct is not False and not row.failure


def value_of(row: Row, field: str) -> Any:
    if field == "flops":
        return row.tflops and row.seconds and float(f"{row.tflops * row.seconds * 1e12:.9g}")
    return getattr(row, field)


def grouped(rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    groups: dict[K, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def by_fields(rows: Iterable[Row], fields: Sequence[str]) -> list[list[Row]]:
    return list(grouped(rows, lambda row: tuple(getattr(row, it) for it in fields)).values())


def varying(rows: Sequence[Row], fields: Iterable[str] = IDENTITY) -> list[str]:
    return [field for field in fields if len({getattr(row, field) for row in rows}) > 1]


def colour_fields(rows: Sequence[Row], x: str | None = None) -> list[str]:
    """What differs among the rows of one shape; or the precision, if that has too many values."""
    others = [field for field in IDENTITY if field not in (*SHAPE, x)]
    within = {field for group in by_fields(rows, SHAPE) for field in varying(group, others)}
    precision = [field for field in _PRECISION if field != x]
    fields = [field for field in others if field in within or field in precision]
    return fields if len(by_fields(rows, fields)) <= len(COLOURS) else precision


def shortened(text: str) -> str:
    """From the middle, since layers' paths differ at both ends."""
    text, half = printable(text), _NAME_CHARACTERS // 2
    return text if len(text) <= _NAME_CHARACTERS else f"{text[: half - 1]}…{text[-half:]}"


def label(row: Row, fields: Sequence[str]) -> str:
    has_size, parts = set(SIZES) <= set(fields), []
    for field in (it for it in IDENTITY if it in fields):
        value = getattr(row, field)
        if has_size and field in SIZES:
            parts += [f"{row.m}x{row.n}x{row.k}"] * (field == "m")
        elif value not in (None, "", getattr(Row, field, None), *_UNSAID.get(field, ())):
            text = shortened(str(value))
            parts.append(text if field in _SELF_EVIDENT else f"{field}={text}")
    return " ".join(parts)


def colour_label(row: Row, by: Sequence[str]) -> str:
    """Never empty if there are colours, so that the legend has each."""
    return label(row, by) or " ".join(f"{it}={getattr(row, it) or 'none'}" for it in by)


def row_labels(rows: Sequence[Row], without: Sequence[str] = ()) -> Callable[[Row], str]:
    """The shape, and whatever else differs among the rows."""
    fields = [it for it in (*SHAPE, *varying(rows)) if it not in without]
    return lambda row: label(row, fields)


def common_label(rows: Sequence[Row], without: Sequence[str]) -> str:
    """What all rows share, for a heading."""
    return label(rows[0], [it for it in IDENTITY if it not in (*varying(rows), *without)])
