"""The products of a program or a file, with how often each runs."""

from collections.abc import Iterable, Iterator
from typing import Any

from te_runtime.benchmark import logs, shape_file, tuning
from te_runtime.benchmark.files import INPUT_BYTES, PathLike, as_path, lines_of, text_of
from te_runtime.benchmark.grid import Grid
from te_runtime.benchmark.table import Page
from te_runtime.benchmark.workload import Workload
from te_runtime.core.disk import write_atomically

_ALWAYS = ("m", "n", "k", "count", "dtype")  # the other columns are shown where a row needs them
_PLAIN = {"batch": 1, "epilogue": "none", "scaling": "none", "fast_accum": False}


class Call:
    """One product. Its attributes are the columns of a shape file, as numbers and text."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        unsaid = {"batch": 1, "dtype": None if workload.scaling else "bf16"}
        unsaid["layout"] = None if workload.groups else "TN"
        self._values = {k: unsaid.get(k) if v is None else v for k, v in workload.to_dict().items()}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"a call has no {name!r}")
        return self._values[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._values == other._values

    def __repr__(self) -> str:
        given = (f"{name}={it!r}" for name, it in self._values.items() if it is not None)
        return f"Call({', '.join(given)})"


class Calls:
    """What `ter.record` gives: distinct products, each with its `m`, `n`, `k` and `count`.

    Pass it, or a list of its rows, to `ter.sweep`. `notes` says what it leaves out or simplifies.
    """

    def __init__(self, workloads: Iterable[Workload] = ()) -> None:
        self._listed = list(workloads)
        self.notes: list[str] = []

    def _workloads(self) -> list[Workload]:
        return list(self._listed)

    def __len__(self) -> int:
        return len(self._workloads())

    def __iter__(self) -> Iterator[Call]:
        return map(Call, self._workloads())

    def __getitem__(self, index: int) -> Call:
        return Call(self._workloads()[index])

    def to_dict(self) -> dict[str, Any]:
        """The products as data that JSON can hold."""
        return {"rows": [call._values for call in self], "notes": list(self.notes)}

    def _page(self) -> Page:
        rows = self.to_dict()["rows"]
        for row in rows:
            row |= {it: None for it in ("rhs_dtype", "out_dtype") if row[it] == row["dtype"]}
        said = (k for row in rows for k, v in row.items() if v not in (None, "", _PLAIN.get(k)))
        wanted = {*_ALWAYS, *said}
        names = [name for name in (rows[0] if rows else _ALWAYS) if name in wanted]
        cells = [["" if row[name] is None else str(row[name]) for name in names] for row in rows]
        heading = f"{len(rows):,} product(s)"
        return Page([heading], names, cells, self.notes, int("name" in names))

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    @staticmethod
    def load(path: PathLike, *, skip_unsupported: bool = False) -> "Calls":
        """Read a CSV of shapes, a cuBLASLt log, or the output of TunableOp, CUTLASS or DeepBench.

        Args:
            skip_unsupported: warn of a log's products that te_runtime has not, and go on.
        """
        source = as_path(path, "shapes")
        with source.open("rb") as file:
            head = file.read(INPUT_BYTES + 1)
            found = logs.read(lines_of(head, file, source), source, skip_unsupported)
        return Calls(found or shape_file.from_csv(text_of(head, source, INPUT_BYTES), source))

    def save(self, path: PathLike) -> None:
        """Write a CSV of shapes, whole or not at all. It replaces only another such file."""
        target = as_path(path, "the path to save to")
        if target.suffix.lower() != ".csv":
            raise ValueError(f"cannot save to {target}: its name must end in .csv")
        if not len(self):
            raise ValueError(f"there are no products, so {target} is not written")
        if not target.resolve().parent.is_dir():
            raise FileNotFoundError(f"cannot save to {target}: there is no folder {target.parent}")
        if target.exists() and target.stat().st_size and not shape_file.holds_only_shapes(target):
            raise ValueError(f"{target} holds more than a list of shapes; save under another name")
        write_atomically(target, shape_file.to_csv(self._workloads()))

    def tune(self, budget: float | None = None) -> list[dict[str, str]]:
        """Tune each product on the GPU as `plan.autotune(budget)` does, and store the choices.

        Returns each product's `algorithm`, or its `failure`.
        """
        return tuning.tune(Grid().cases(self._workloads()), budget)
