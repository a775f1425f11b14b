"""Rows as a pandas DataFrame."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from te_runtime.benchmark.row import Row
from te_runtime.core.errors import UnsupportedError

# pandas would make floats of integers with gaps, and objects of a column that has only gaps.
_DTYPES: dict[Any, str] = {int | None: "Int64", float | None: "float64", bool | None: "boolean"}
ROW_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Row)}


def frame(
    records: Sequence[Mapping[str, Any]], types: Mapping[str, Any], attrs: dict[str, Any]
) -> Any:
    """A column for each of `types`."""
    try:
        import pandas
    except ImportError:
        raise UnsupportedError("to_pandas needs pandas; pip install pandas") from None
    table = pandas.DataFrame(list(records), columns=list(types))
    table = table.astype({name: _DTYPES[kind] for name, kind in types.items() if kind in _DTYPES})
    table.attrs = attrs
    return table
