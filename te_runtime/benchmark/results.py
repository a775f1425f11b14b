"""What a sweep returns: rows that print, save, load, plot and compare."""

import itertools
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from te_runtime.benchmark import display, formats, frames, plot, shares
from te_runtime.benchmark.comparison import Comparison, paired
from te_runtime.benchmark.figures.canvas import require_matplotlib
from te_runtime.benchmark.files import PathLike, as_path
from te_runtime.benchmark.row import Row, Run
from te_runtime.benchmark.table import Page
from te_runtime.core.disk import write_atomically

DATA = (".json", ".csv")
IMAGES = (".png", ".svg")


@dataclass(frozen=True, repr=False)
class Sweep:
    """The rows that `ter.sweep` measured, with the hardware and versions in `run`."""

    run: Run
    rows: tuple[Row, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __repr__(self) -> str:
        return "\n\n".join(page.text() for page in self._pages())

    def _repr_html_(self) -> str:
        return "".join(page.html() for page in self._pages())

    def _pages(self) -> list[Page]:
        return [display.page(self.run, self.rows), *shares.pages(self.rows)]

    def to_dict(self) -> dict[str, Any]:
        """The sweep as data that JSON can hold."""
        return formats.to_dict(self.run, self.rows)

    def to_markdown(self) -> str:
        """The printed table, with its heading and notes, in GitHub's Markdown."""
        return "\n\n".join(page.markdown() for page in self._pages())

    def to_pandas(self) -> Any:
        """A DataFrame with a column for each field of a row. Its `attrs` hold those of `run`."""
        return frames.frame([asdict(row) for row in self.rows], frames.ROW_TYPES, asdict(self.run))

    @staticmethod
    def load(path: PathLike) -> "Sweep":
        """Read a saved JSON or CSV file. One that is damaged or newer raises ValueError."""
        return Sweep(*formats.read(as_path(path, "path")))

    def save(self, path: PathLike) -> None:
        """Write a .json or .csv file, or a .png or .svg plot, whole or not at all.

        An existing .json or .csv file is replaced only if it is a sweep that can be read.
        """
        target = destination(path)
        suffix = target.suffix.lower()
        if not self.rows:
            raise ValueError(f"the sweep has no rows, so {target} is not written")
        if suffix in IMAGES:
            content = plot.image(self.plot(), suffix)
        else:
            encode = formats.to_json if suffix == ".json" else formats.to_csv
            content = encode(self.run, self.rows)
        write_atomically(target, content)

    def plot(
        self,
        kind: str | None = None,
        *,
        x: str | None = None,
        y: str = "tflops",
        by: str | Sequence[str] | None = None,
    ) -> Any:
        """The rows as a matplotlib Figure.

        Args:
            kind: "bars", "lines" or "roofline". By default lines if there is an `x` or there are
                over 60 rows, and otherwise bars.
            x: for lines, one of a row's parameters, such as "m" or "dtype"; by default "flops".
            y: "tflops", "seconds" or "roofline".
            by: the parameters that colours stand for. By default, those in which the rows of one
                shape differ.
        """
        return plot.draw(self.run, self.rows, kind, x, y, by)

    def compare(self, after: "Sweep | PathLike") -> Comparison:
        """How a later run, or the file that holds one, differs from this one."""
        later = after if isinstance(after, Sweep) else Sweep.load(after)
        return Comparison(self.run, later.run, paired(self.rows, later.rows))


def destination(value: PathLike) -> Path:
    """The path, once it is known that writing there can work and destroys no other data."""
    path = as_path(value, "the path to save to")
    suffix = path.suffix.lower()
    if suffix not in DATA + IMAGES:
        raise ValueError(f"cannot save to {path}: its name must end in {', '.join(DATA + IMAGES)}")
    if suffix in IMAGES:
        require_matplotlib()
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot save to {path}: it is a folder or a device")
    folder = path.resolve().parent
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside:
            Path(aside, path.name).touch()
        if path.exists():
            path.open("ab").close()
    except OSError as error:
        why = error.strerror if folder.is_dir() else f"there is no folder {folder}"
        raise type(error)(f"cannot save to {path}: {why}") from None
    if suffix in DATA and _holds_data(path):
        try:
            formats.read(path)
        except ValueError as error:
            raise ValueError(f"{error}. It is left as it is; save under another name") from None
    return path


def _holds_data(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def beside_earlier(path: Path) -> Path:
    """For a sweep that was cut short or measured nothing, which must not replace another."""
    if not _holds_data(path):
        return path
    stems = (f"{path.stem}.partial{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    other = next(it for it in map(path.with_stem, stems) if not _holds_data(it))
    warnings.warn(f"the sweep is incomplete, so {path} is kept and {other} written", stacklevel=3)
    return other
