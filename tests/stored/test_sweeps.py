"""A sweep that an earlier release saved."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import te_runtime as ter
from tests.stored.support import FOLDER

SAVED = json.loads((FOLDER / "sweep.json").read_text())


@pytest.mark.parametrize("name", ["sweep.json", "sweep.csv"])
def test_it_loads_with_every_value(name):
    sweep = ter.Sweep.load(FOLDER / name)
    for key in SAVED.keys() - {"content", "format", "noise", "correct", "rows"}:
        assert getattr(sweep.run, key) == SAVED[key]
    for row, saved in zip(sweep, SAVED["rows"], strict=True):
        assert {key: getattr(row, key) for key in saved} == saved | {
            "samples": (*saved["samples"],)
        }
    assert "größer" in repr(sweep)


def test_its_rows_pair_with_those_of_a_new_sweep():
    quick = {"peers": (), "rounds": 1, "round_seconds": 1e-4, "progress": False}
    with ter.options(arch="sm_90"):
        new = ter.sweep({"up": (16, 32, 32)}, dtypes=["bf16", "e4m3"], scalings="current", **quick)
    changes = ter.Sweep.load(FOLDER / "sweep.json").compare(new).changes
    assert [it.row.dtype for it in changes if it.before and it.after] == ["bf16", "e4m3"]


def test_saving_over_it_gives_a_format_that_its_release_refuses(tmp_path):
    """That release would read a batched row as a single product."""
    path = Path(shutil.copy(FOLDER / "sweep.json", tmp_path))
    old = ter.Sweep.load(path)
    ter.Sweep(old.run, (replace(old[0], batch=4),)).save(path)
    assert json.loads(path.read_text())["format"] > SAVED["format"]
    assert ter.Sweep.load(path)[0].batch == 4
