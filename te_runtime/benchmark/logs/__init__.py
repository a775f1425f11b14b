"""Other programs' lists of products. Each is read in one pass, and only distinct ones are kept."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from te_runtime.benchmark.logs import cublaslt, cutlass, deepbench, tunableop
from te_runtime.benchmark.workload import Workload
from te_runtime.core.errors import UnsupportedError

# Each has a pattern `START` for its first line, `COUNTS` if its lines are calls, a hint `EMPTY`,
# and `reader(first_line)`, which gives the function from a line to its products.
_FORMATS: tuple[Any, ...] = (cublaslt, tunableop, cutlass, deepbench)
_SHOWN = 5  # causes, in a warning


def read(lines: Iterator[str], path: Path, skip_unsupported: bool) -> list[Workload] | None:
    """None if the lines are in none of the formats."""
    numbered = enumerate(lines, 1)
    for first in numbered:
        for kind in _FORMATS if first[1] else ():
            if kind.START.search(first[1]):
                rest = itertools.chain([first], numbered)
                found = _counted(kind.reader(first[1]), rest, path, skip_unsupported)
                if not found:
                    raise ValueError(f"{path} lists no product that can be run; {kind.EMPTY}")
                return [replace(it, count=n) if kind.COUNTS else it for it, n in found.items()]
    return None


def _counted(
    products: Callable[[str], list[Workload]],
    lines: Iterator[tuple[int, str]],
    path: Path,
    skip_unsupported: bool,
) -> Counter[Workload]:
    found, skipped = Counter[Workload](), Counter[str]()
    for number, line in lines:
        try:
            for product in products(line):
                found[product] += 1
        except UnsupportedError as error:
            if not skip_unsupported:
                way_out = "remove such lines, or pass --skip-unsupported"
                raise ValueError(f"{path}, line {number}: {error}; {way_out}") from None
            skipped[str(error)] += 1
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if skipped:
        causes = "; ".join(f"{n:,} where {why}" for why, n in skipped.most_common(_SHOWN))
        warnings.warn(f"{path}: skipping {skipped.total():,} line(s): {causes}", stacklevel=4)
    return found
