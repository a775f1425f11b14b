"""Draw docs/performance.svg from the tables of docs/performance.md. Needs matplotlib."""

from itertools import takewhile
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table(first_header: str) -> list[list[str]]:
    """The rows of the table that starts with that header, less its mean."""
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    start = next(i for i, line in enumerate(lines) if line.startswith(f"| {first_header}"))
    rows = takewhile(lambda line: not line.startswith("| Mean"), lines[start + 2 :])
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def draw(axes: Any, title: str, labels: list[str], series: dict[str, list[float]]) -> None:
    for (name, ratios), marker in zip(series.items(), "osD^", strict=False):
        axes.plot(ratios, labels, marker, label=name, alpha=0.8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    axes.locator_params("x", nbins=6)
    axes.grid(axis="y", alpha=0.3)
    axes.set(title=title, xlabel="speed over PyTorch")
    axes.legend(fontsize="small")


def figure() -> Figure:
    picture = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = picture.subplots(1, 2)
    dense, grouped = table("M\N{MULTIPLICATION SIGN}N"), table("Shape: groups")
    columns = {"BF16": 2, "BF16, searched": 4, "FP8": 6, "FP8, searched": 8}
    series = {name: [float(row[at]) for row in dense] for name, at in columns.items()}
    draw(left, "Dense", [row[0] for row in dense], series)
    columns = {"forward": 1, "input gradient": 2, "weight gradient": 3}
    series = {
        name: [float(row[at].split(",")[1]) for row in grouped] for name, at in columns.items()
    }
    draw(right, "Grouped BF16", [row[0].partition(":")[0] for row in grouped], series)
    return picture


if __name__ == "__main__":
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "te_runtime"}):
        figure().savefig(DOCS / "performance.svg", metadata={"Date": None})
