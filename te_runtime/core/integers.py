"""Checks of the integers that users pass. A bool is never taken for one."""

from numbers import Integral
from typing import Any


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def integer_in(value: Any, name: str, *, least: int, most: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most:,}")
    return int(value)
