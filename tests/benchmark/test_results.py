import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import te_runtime as ter
from tests.benchmark.support import results, row

NAMES = ["=1+1", "+1", "-1", "@A1", "\t=1", "'q", "[bold]b[/x]", "<b>&", r"$\frac{$", "a\x1b[2J\nb"]
NAMED = results(*map(row, NAMES), row("é", failure="=no", seconds=None, tflops=None))
each_format = pytest.mark.parametrize("name", ["run.json", "run.csv"])


@each_format
def test_a_saved_sweep_loads_back_equal(tmp_path, name):
    results(row()).save(tmp_path / name)
    NAMED.save(tmp_path / name)
    assert ter.Sweep.load(tmp_path / name) == NAMED
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_no_csv_cell_is_a_formula(tmp_path):
    NAMED.save(tmp_path / "run.csv")
    with (tmp_path / "run.csv").open(newline="", encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    assert not any(cell.strip().startswith(tuple("=+-@")) for r in records for cell in r.values())
    assert {(r["device"], r["versions"]) for r in records} == {("Card", '{"cublaslt": "13.1.0"}')}


def test_names_stay_text_in_tables():
    for shown in (NAMED, NAMED.compare(NAMED)):
        assert "[bold]b[/x]" in repr(shown)
        assert r"a\x1b[2J\nb" in repr(shown)
        page = ElementTree.fromstring(shown._repr_html_())
        assert ["".join(tr[0].itertext()) for tr in page.iter("tr")][7:10] == NAMES[6:9]
        assert not list(page.iter("b"))


def test_plots(tmp_path):
    pytest.importorskip("matplotlib")
    NAMED.save(tmp_path / "run.svg")
    assert r"$\frac{$" in (tmp_path / "run.svg").read_text(encoding="utf-8")
    axes = results(row(xla=0.5), row(correct=False)).plot().axes[0]
    (bar,) = axes.patches
    assert bar.get_width() == pytest.approx(2 * 64**3 / 1e-5 / 1e12)
    assert axes.collections[-1].get_offsets()[0, 0] == pytest.approx(2 * bar.get_width())
    results(*(row(m=m) for m in range(1, 100))).save(tmp_path / "many.png")
    assert (tmp_path / "many.png").read_bytes().startswith(b"\x89PNG")


@each_format
def test_every_truncation_is_noticed(tmp_path, name):
    path = tmp_path / name
    results(row(), row()).save(path)
    whole = path.read_bytes().rstrip()
    for length in [*range(0, len(whole), 7), len(whole) - 1, whole.rindex(b"\n") + 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=name):
            ter.Sweep.load(path)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("run.json", '"format": 2', '"format": 3', "format 3.*upgrade"),
        ("run.csv", "sweep,2,", "sweep,3,", "format 3.*upgrade"),
        ("run.json", '"seconds": 1e-05', '"seconds": NaN', "row 1, seconds is nan"),
        ("run.json", '"m": 64', '"m": "64"', r"row 1, Expected `int`, got `str` - at `\$.m`"),
        ("run.json", '"device"', '"devise"', "missing required field `device`"),
        ("run.json", '"failure"', '"failed"', "row 1, failure is missing"),
        ("run.json", '"batch"', '"bunch"', "row 1, batch is missing"),
        ("run.csv", "rhs_dtype", "weights", "row 1, rhs_dtype is missing"),
        ("run.json", "700.5", "-1", "peak_tflops is"),
        ("run.csv", "dense,64", "dense,x", "line 2.*m is 'x'"),
        ("run.csv", "content", "notes", "not a saved sweep"),
        pytest.param("run.json", "{", "[" * 100_000, "nests too deeply", id="deep"),
    ],
)
def test_an_unreadable_file_is_refused_and_left_alone(tmp_path, name, old, new, message):
    path = tmp_path / name
    results(row()).save(path)
    path.write_text(path.read_text().replace(old, new, 1))
    before = path.read_bytes()
    for act in (ter.Sweep.load, NAMED.save):
        with pytest.raises(ValueError, match=message):
            act(path)
    assert path.read_bytes() == before


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("{")
        raise OSError("No space left on device")

    NAMED.save(tmp_path / "run.json")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        results(row()).save(tmp_path / "run.json")
    assert ter.Sweep.load(tmp_path / "run.json") == NAMED


def test_changes_are_judged_against_the_noise():
    pairs = {
        "faster": ({}, {"samples": (9e-6, 9e-6)}),
        "slower": ({}, {"samples": (1.1e-5, 1.1e-5)}),
        "same within the floor": ({}, {"samples": (1.01e-5, 1.01e-5)}),
        "same within the noise": ({"noise": 0.2}, {"samples": (9e-6, 9e-6)}),
        "same within the spread": ({}, {"samples": (7e-6, 9e-6, 1.1e-5)}),
        "faster over many rounds": ({}, {"samples": (7e-6, 9e-6, 1.1e-5) * 14}),
        "failed": ({}, {"failure": "no"}),
        "wrong": ({"correct": False}, {}),
        "shared": ({}, {"contended": True}),
    }
    old, new = ([row(name, **pair[i]) for name, pair in pairs.items()] for i in (0, 1))
    after = results(*new[::-1], row("only", m=8), device="Other", versions={"cublaslt": "14"})
    comparison = results(*old, row("only")).compare(after)
    assert [it.verdict.split()[0] for it in comparison.changes] == [
        *(name.split()[0] for name in pairs),
        *("only", "only"),
    ]
    assert comparison.changes[0].speedup == pytest.approx(1 / 0.9)
    assert [it.speedup for it in comparison.changes[6:]] == [None] * 5
    assert "hardware differs" in repr(comparison)
    assert "cublaslt was 13.1.0, and is 14" in json.dumps(comparison.to_dict())


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_csv_that_a_spreadsheet_saved_again(tmp_path, delimiter):
    NAMED.save(path := tmp_path / "run.csv")
    with path.open(newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [[name.title() for name in header], [""] * len(header), *lines, [" "]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert ter.Sweep.load(path) == NAMED


def test_fast_accumulation_is_a_parameter_of_a_row():
    fast, precise = row(accumulation="fast"), row(samples=(2e-5, 2e-5), accumulation="precise")
    assert (fast.form, precise.form) == ("TN, fast accumulation", "TN")
    comparison = results(fast, precise).compare(results(precise, fast))
    assert [it.speedup for it in comparison.changes] == [1, 1]
    assert comparison.differences == []
