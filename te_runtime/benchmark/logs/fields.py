"""Reading the single values of a log."""

import csv
import re
from collections.abc import Mapping
from typing import TypeVar

from te_runtime.core.errors import UnsupportedError

T = TypeVar("T")


def known(table: Mapping[str, T], value: str, what: str) -> T:
    if value not in table:
        raise UnsupportedError(f"{what} is {value!r:.40}, which te_runtime does not run")
    return table[value]


def whole(text: str, what: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}(\.0{1,2})?", text):
        raise ValueError(f"{what} is {text!r:.40}, which is not a whole number in plain digits")
    return int(text.partition(".")[0])


def is_zero(text: str, what: str) -> bool:
    try:
        return float(text.replace(",", ".")) == 0
    except ValueError:
        raise ValueError(f"{what} is {text!r:.40}, which is not a number") from None


def cells_of(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise ValueError(f"the line is damaged ({error})") from None
    return [cell.strip() for cell in cells]
