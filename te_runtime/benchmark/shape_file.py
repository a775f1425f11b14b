"""Reading a CSV of shapes, as a spreadsheet or a person saved it, and writing one."""

import csv
import difflib
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from te_runtime.benchmark.epilogues import epilogue_of
from te_runtime.benchmark.files import INPUT_BYTES, read_text
from te_runtime.benchmark.formats import cell_of
from te_runtime.benchmark.problems import LAYOUTS, PASSES
from te_runtime.benchmark.strides import Strides
from te_runtime.benchmark.workload import (
    MOST_GROUPS,
    MOST_ROWS,
    RHS_DTYPES,
    Workload,
    count,
    dtype_of,
    name_of,
    one_of,
)
from te_runtime.core.dtypes import FLOATS
from te_runtime.core.scaling import ScalingMode
from te_runtime.ops.groups.sizes import MOST

_SIZES = ("m", "n", "k")
_WORDS: dict[str, Callable[[str], Any]] = {
    "dtype": dtype_of,
    "rhs_dtype": partial(dtype_of, argument="rhs_dtype", among=RHS_DTYPES),
    "out_dtype": partial(dtype_of, argument="out_dtype", among=FLOATS),
    "layout": partial(one_of, choices=LAYOUTS, argument="layout"),
    "scaling": lambda cell: ScalingMode(cell.lower()),
    "epilogue": epilogue_of,
    "layer_pass": partial(one_of, choices=PASSES, argument="pass"),
    "strides": Strides.parse,
    "fast_accum": lambda cell: one_of(cell, ("false", "true"), "fast_accum") == "true",
    "tf32": lambda cell: one_of(cell, ("false", "true"), "tf32") == "true",
}
_NUMBERS = dict.fromkeys((*_SIZES, "batch"), MOST) | dict.fromkeys(("groups", "top_k"), MOST_GROUPS)
_NUMBERS["count"] = 10**15
_COLUMNS = ("name", *_NUMBERS, *_WORDS)
_ALIASES = {"b": "batch", "batch_count": "batch", "pass": "layer_pass"}
_MISTYPED = ("dtype", "layout", "name", "groups")  # a heading that is nearly one of these
_DELIMITERS = ",;\t| "
_HEADER_LINES = 100  # how far down the header may be
_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\u200b\u200e\u200f\u2060\ufeff\x1a")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_PLAIN = re.compile(r"\+?(0|[1-9][0-9]{0,17})(?:[.,](?:0{1,2}|0{4,})|(?<=[0-9]{4})[.,]000)?")
_GROUPED = re.compile(r"\+?([1-9][0-9]{0,2}([, _'\u2019])[0-9]{3}(?:\2[0-9]{3}){0,4})(?:\.0+)?")
_EXPONENT = re.compile(r"([1-9])[.,]([0-9]{1,17})[eE]\+?([0-9]{1,2})")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
# Not a spreadsheet's error, such as #REF!, whose row would silently go missing.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)|```")
_OPERAND = "([abcdxw]|lhs|rhs|in|input|out|output|weights?)"
_MEASUREMENT = re.compile(r"time|latency|flops|throughput|per.?batch|(\b|_)[mun]s\b")
# A pattern for the heading's letters, what such a column gives, and cells that change nothing.
_MEANINGS = (
    (r"b(s|sz|size|count)?|l|.*batch.*", "a batch; name the column batch, or remove it", ("1",)),
    (
        r"[eg]|(num|n)?(local|routed|total)?(group|expert)s?(count|per(rank|gpu|device))?",
        "groups; name the column groups",
        ("1",),
    ),
    (
        rf"([ab]|lhs|rhs)t|(op|t)[ab]|trans{_OPERAND}?|.*transpos.*|{_OPERAND}(trans|order|major).*"
        r"|ld[abcd]|.*(layout|stride).*|(layer)?pass|ranks",
        "a layout or a pass; replace it by the columns layout (NN, TN, NT or TT), strides or pass",
        (),
    ),
    (
        rf"[acd]|.*(precision|dtype).*|(data|compute|{_OPERAND})type|type[abcd]",
        "a type; replace it by the columns dtype, rhs_dtype or out_dtype",
        (),
    ),
    (r"alpha", "a factor; remove the column", ("1",)),
    (
        r"beta|(has|use|with)?bias|epilog(ue)?|(hidden)?act(ivation)?(fn|func|function|type)?"
        r"|scal(e|ing)(mode)?",
        "an epilogue or scaling; replace it by the columns epilogue or scaling",
        ("0", "false", "no", "identity"),
    ),
)


def to_csv(workloads: Sequence[Workload]) -> bytes:
    """With the columns that some row has a value for."""
    records = [it.to_dict() for it in workloads]
    names = [name for name in records[0] if any(it[name] is not None for it in records)]
    output = io.StringIO()
    csv.writer(output).writerows([names, *([cell_of(it[n]) for n in names] for it in records)])
    return output.getvalue().encode(errors="backslashreplace")


def holds_only_shapes(path: Path) -> bool:
    """Whether it has no other column, so that replacing it loses no measurement."""
    with suppress(ValueError, csv.Error):
        lines = _LINE.findall(read_text(path, INPUT_BYTES))
        start, delimiter = _find_header(lines, path)
        header = next(csv.reader(lines[start:], delimiter=delimiter))
        return set(map(_heading, header)) <= {*_COLUMNS, ""}
    return False


def from_csv(text: str, path: Path) -> list[Workload]:
    lines = _LINE.findall(text.translate(_INVISIBLE))
    start, delimiter = _find_header(lines, path)
    records = _records(lines, start, delimiter, path)
    table = _Table(path, delimiter, *next(records))
    workloads = []
    for line, cells in records:
        if table.holds_a_shape(cells):
            workloads.append(table.workload(line, cells))
        if len(workloads) > MOST_ROWS:
            raise ValueError(f"{path} has more shapes than the limit of {MOST_ROWS:,}; split it")
    if not workloads:
        raise ValueError(f"{path} has a header on line {start + 1}, but no shapes below it")
    if table.ignored:
        warnings.warn(f"{path}: ignoring the columns {table.ignored[:10]}", stacklevel=2)
    return workloads[:-1] if _ends_in_a_total(workloads) else workloads


def _ends_in_a_total(workloads: list[Workload]) -> bool:
    *others, last = workloads
    sums = [sum(getattr(it, size) for it in others) for size in _SIZES]
    return bool(_TOTAL.fullmatch(last.name)) and sums == [last.m, last.n, last.k]


def _heading(cell: str) -> str:
    name = unicodedata.normalize("NFKC", cell).strip().lstrip("#").strip().lower()
    return _ALIASES.get(name, name)


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """The index of the first line that names m, n and k, and what separates them."""
    nearest: tuple[int, set[str]] = (0, set())
    filled = [(index, line) for index, line in enumerate(lines) if line.strip()][:_HEADER_LINES]
    matches = []
    for delimiter in _DELIMITERS:
        for index, line in filled:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            found = set(map(_heading, cells)).intersection(_SIZES)
            nearest = max(nearest, (index, found), key=lambda it: len(it[1]))
            if len(found) == len(_SIZES):
                matches.append((index, delimiter))
    # A title such as "Sizes M N K" or "Layers: name, m, n, k" is not followed by numbers.
    for index, delimiter in sorted(matches, key=lambda match: (match[1] == " ", match[0])):
        below = next((i for i, line in filled if i > index and re.search(r"\w", line)), None)
        if all(below != other for other, _ in matches):
            return index, delimiter
    if nearest[1]:
        missing = " or ".join(name for name in _SIZES if name not in nearest[1])
        raise ValueError(f"{path}, line {nearest[0] + 1}: the header has no column {missing}")
    raise ValueError(f"{path}, line 1: there is no header; add one such as m,n,k,dtype,layout,name")


def _records(
    lines: list[str], start: int, delimiter: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line, counted from 1, and its cells without their padding."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    first = start
    try:
        for cells in reader:
            end = start + reader.line_num
            if any("\n" in cell or "\r" in cell for cell in cells):
                _require_closed_quotes(lines[first:end], cells, delimiter, path, first + 1)
            yield first + 1, [cell.strip() for cell in cells]
            first = end
    except csv.Error as error:
        raise ValueError(f"{path}, line {first + 1}: {error}; is a quote left open?") from None


def _require_closed_quotes(
    lines: list[str], cells: list[str], delimiter: str, path: Path, line: int
) -> None:
    """An open quote would swallow the lines below it."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        column = next(i for i, cell in enumerate(cells, 1) if "\n" in cell or "\r" in cell)
        raise ValueError(f"{path}, line {line}, column {column}: a quote is not closed") from None


class _Table:
    def __init__(self, path: Path, delimiter: str, line: int, header: list[str]) -> None:
        self._path, self._delimiter = path, delimiter
        self._header = list(map(_heading, header))
        while not self._header[-1]:
            self._header.pop()
        for index, name in enumerate(self._header):
            if name in _COLUMNS and name in self._header[:index]:
                raise self._error(line, index, f"{name} is in the header twice; keep one")
            absent = [column for column in _MISTYPED if column not in self._header]
            like = difflib.get_close_matches(name[:50], absent, 1, 0.79)
            if like and name not in _COLUMNS:
                problem = f"{header[index]!r} is no column; name it {like[0]}, or remove it"
                raise self._error(line, index, problem)
        self._given = header
        self.ignored = [name for name in self._header if name and name not in _COLUMNS]

    def _error(self, line: int, index: int, problem: object) -> ValueError:
        return ValueError(f"{self._path}, line {line}, column {index + 1}: {problem}")

    def holds_a_shape(self, cells: list[str]) -> bool:
        """Not if the record is blank, a comment, or the header again."""
        if not any(cells) or list(map(_heading, cells[: len(self._header)])) == self._header:
            return False
        is_label = self._header[0] == "name" or self._header[0] not in _COLUMNS
        is_name = is_label and any(cells[1:]) and not cells[0].startswith("# ")
        return is_name or not _COMMENT.match(cells[0])

    def workload(self, line: int, cells: list[str]) -> Workload:
        for index in range(len(self._header), len(cells)):
            if cells[index]:
                problem = f"{cells[index][:40]!r} is beyond the header's last column"
                raise self._error(line, index, f'{problem}; write 4,096 as 4096 or "4,096"')
        fields = {}
        for index, name in enumerate(self._header):
            cell = cells[index] if index < len(cells) else ""
            if name in _SIZES or (cell and name in _COLUMNS):
                try:
                    fields[name] = self._value(name, cell)
                except ValueError as error:
                    raise self._error(line, index, error) from None
            elif name not in _COLUMNS and (why := _refusal(self._given[index], cell, self._header)):
                raise self._error(line, index, why)
        if clash := _clash(fields):
            raise self._error(line, self._header.index(clash[0]), clash[1])
        return Workload(**fields)

    def _value(self, name: str, cell: str) -> Any:
        if name == "name":
            guarded = cell_of(cell[1:]) == cell  # against a spreadsheet, by `to_csv`
            return name_of(cell[1:] if guarded else cell)
        cell = unicodedata.normalize("NFKC", cell[:100])
        if name in _WORDS:
            return _WORDS[name](cell)
        return count(self._integer(name, cell[:40]), name, _NUMBERS[name])

    def _integer(self, name: str, cell: str) -> int:
        if not cell:
            raise ValueError(f"{name} is empty")
        # Semicolons go with decimal commas, and there 4,000 may be 4.
        unsure = self._delimiter == ";" and re.fullmatch(r"[0-9]{1,3},000", cell)
        if (match := _PLAIN.fullmatch(cell) or _GROUPED.fullmatch(cell)) and not unsure:
            return int(re.sub(r"\D", "", match[1]))
        if match := _EXPONENT.fullmatch(cell):
            digits, length = match[1] + match[2], int(match[3]) + 1
            if len(digits) >= length and not digits[length:].strip("0"):
                return int(digits[:length])
            why = "which is rounded, or has a fraction"
        elif unsure or re.fullmatch(r"[0-9]{1,3}(\.[0-9]{3})+(,0+)?", cell):
            why = "which may have thousands or decimals"
        elif re.fullmatch(r"0[0-9]+", cell):
            why = "which looks like the end of a number that a comma has split"
        else:
            why = "which is not a positive whole number"
        raise ValueError(f"{name} is {cell!r}, {why}; write plain digits, such as 4096")


def _clash(fields: dict[str, Any]) -> tuple[str, str] | None:
    """A column whose cell does not go with the row's others, and why."""
    groups, is_forward = fields.get("groups"), fields.get("layer_pass") == "forward"
    if groups and "layout" in fields and not (is_forward and fields["layout"] in LAYOUTS[:2]):
        return "layout", "a grouped product has no layout, except TN or NN with the pass forward"
    if groups and (fields.get("batch", 1) > 1 or "strides" in fields):
        return "groups", "a grouped product has no batch and no strides"
    if "top_k" in fields and (not groups or {"layout", "layer_pass", "out_dtype"} & fields.keys()):
        return "top_k", "top_k makes a whole layer: it needs groups, and no pass or out_dtype"
    return None


def _refusal(heading: str, cell: str, header: Container[str]) -> str | None:
    """Why a cell of another column cannot be ignored: it changes the product."""
    if cell.lower() in ("", "none"):
        return None
    meaning = _by_heading(heading.lower(), cell.lower()) or _by_value(cell, header)
    given = f"{heading or 'a cell'} is {cell[:40]!r}"
    return meaning and f"{given}, which cannot be ignored: it gives {meaning}"


def _by_heading(heading: str, cell: str) -> str | None:
    for pattern, meaning, neutral in () if _MEASUREMENT.search(heading) else _MEANINGS:
        if re.fullmatch(pattern, re.sub(r"[^a-z]", "", heading)[:50]):
            return None if re.sub(r"[.,]00?$", "", cell) in neutral else meaning
    return None


def _by_value(cell: str, header: Container[str]) -> str | None:
    if "layout" not in header and cell.upper() in LAYOUTS:
        return "a layout; name the column layout"
    with suppress(ValueError):
        if "dtype" not in header and dtype_of(cell[:40]):
            return "a dtype; name the column dtype"
    return None
