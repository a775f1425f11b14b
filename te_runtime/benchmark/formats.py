"""A sweep as JSON or CSV, and back. Nothing that is read is trusted before it is checked."""

import csv
import io
import json
from collections.abc import Container, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from te_runtime.benchmark.files import delimiter_of, parse_json, read_text
from te_runtime.benchmark.row import Row, Run

T = TypeVar("T", Row, Run)
FORMAT_VERSION = 2  # readers pass over unknown fields, so a new parameter of a row raises it
RESULT_BYTES = 128 << 20
_CONTENT = "te_runtime sweep"
_FORMULA = ("=", "+", "-", "@", "'", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_LARGEST = 1e300
# The fields that format 1 lacks.
_ADDED = {"accumulation", "rhs_dtype", "out_dtype", "batch", "top_k", "strides", "tf32", "count"}
_ADDED |= {"moved_bytes", "share", "tuned_seconds", "fp8_seconds"}


def to_dict(run: Run, rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "content": _CONTENT,
        "format": FORMAT_VERSION,
        **asdict(run),
        "noise": max((row.noise or 0.0 for row in rows), default=0.0),
        "correct": not any(row.failure or row.correct is False for row in rows),
        "rows": [asdict(row) | {"samples": list(row.samples), "form": row.form} for row in rows],
    }


def to_json(run: Run, rows: Sequence[Row]) -> bytes:
    return (json.dumps(to_dict(run, rows), indent=1, allow_nan=False) + "\n").encode()


def to_csv(run: Run, rows: Sequence[Row]) -> bytes:
    """One rectangle: each line repeats the run's facts, and ends with the number of lines."""
    shared = {**asdict(run), "content": _CONTENT, "format": FORMAT_VERSION, "rows": len(rows)}
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow([*(it.name for it in fields(Row)), *shared])
    writer.writerows(map(cell_of, [*asdict(row).values(), *shared.values()]) for row in rows)
    return output.getvalue().encode(errors="backslashreplace")


def cell_of(value: Any) -> str:
    """A quote in front keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str):
        risky = value.startswith(_FORMULA) or value[:1].isspace() or not value[:1].isprintable()
        return "'" * risky + value
    return "" if value is None else json.dumps(value)


def read(path: Path) -> tuple[Run, tuple[Row, ...]]:
    text = read_text(path, RESULT_BYTES)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    data = parse_json(text, path) if is_json else _from_csv(text, path)
    _require_ours(data, path)
    rows = data.get("rows")
    if not isinstance(rows, list):
        raise ValueError(f"{path} is damaged: it has no list of rows")
    numbered, optional = enumerate(rows, 1), _ADDED if data["format"] == 1 else ()
    built = tuple(
        _built(Row, it, f"{path} is damaged: in row {n},", optional) for n, it in numbered
    )
    return _built(Run, data, f"{path} is damaged:"), built


def _require_ours(data: Any, path: Path) -> None:
    if not isinstance(data, dict) or data.get("content") != _CONTENT:
        raise ValueError(f"{path} is not a saved sweep, or its beginning is damaged")
    version = data.get("format")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, and this te_runtime reads {FORMAT_VERSION}; upgrade it"
        )
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"{path} is damaged: its format is {version!r:.40}")


def _from_csv(text: str, path: Path) -> dict[str, Any]:
    delimiter = delimiter_of(text.lstrip().partition("\n")[0])
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    filled = (cells for cells in reader if "".join(cells).strip())
    kinds = {it.name: it.type for it in (*fields(Row), *fields(Run))} | {"content": str}
    records: list[dict[str, Any]] = []
    try:
        header = [name.strip().lower() for name in next(filled, [])]
        for cells in filled if "content" in header else ():
            if len(cells) != len(header):
                raise ValueError(f"it has {len(cells)} cells under {len(header)} columns")
            pairs = zip(header, cells, strict=True)
            records.append({name: _uncell(name, cell, kinds.get(name)) for name, cell in pairs})
    except (csv.Error, ValueError) as error:
        where = f"{path}, line {reader.line_num}"
        raise ValueError(f"{where}: the file is damaged or cut short ({error})") from None
    if "content" in header and not records:
        raise ValueError(f"{path} is cut short: it has a header and no rows")
    _require_ours(records[0] if records else None, path)
    if any(record.get("rows") != len(records) for record in records):
        saved = records[0].get("rows")
        raise ValueError(f"{path} is cut short or edited: it has {len(records)} of {saved} rows")
    return records[0] | {"rows": records}


def _uncell(name: str, cell: str, kind: Any) -> Any:
    if kind is str:
        return cell.removeprefix("'")
    try:
        return json.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell or "null")
    except (ValueError, RecursionError):
        if kind is None:  # perhaps a newer format's column
            return cell
        raise ValueError(f"{name} is {cell[:40]!r}") from None


def _built(kind: type[T], data: Any, where: str, optional: Container[str] = ()) -> T:
    """No other field may be missing, and no measure negative or infinite."""
    import msgspec

    try:
        built = msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{where} {error}") from None
    for name, value in asdict(built).items():
        if name not in data and name not in optional:
            raise ValueError(f"{where} {name} is missing")
        items = value.values() if type(value) is dict else value if name == "samples" else [value]
        numbers = (it for it in items if isinstance(it, int | float))
        if not all(0 <= it < _LARGEST for it in numbers) or (name == "seconds" and value == 0):
            raise ValueError(f"{where} {name} is {value!r:.40}")
    return built
