import io
import json
import os
import signal

import pytest

import te_runtime as ter
from te_runtime.benchmark import suite
from te_runtime.cli import main

BENCH = ["bench", "--rounds=1", "--peer=none", "--arch=sm_90"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_shapes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shapes.csv").write_text("Name;M;N;K;dtype\nup;16;32;48;e4m3\ndown;16;48;32;\n")


def test_from_a_shape_file_to_a_comparison(capsys, tmp_path):
    assert main([*BENCH, "--shapes=shapes.csv", "--dtype=f16", "--save=a.csv", "--json"]) == 0
    (tmp_path / "printed.json").write_text(capsys.readouterr().out)
    saved = ter.Sweep.load("a.csv")
    assert saved == ter.Sweep.load("printed.json")
    assert [(row.name, row.dtype) for row in saved] == [("up", "e4m3"), ("down", "f16")]
    assert main(["show", "a.csv", "--save", "b.json"]) == 0
    assert capsys.readouterr().out == f"{saved}\n"
    assert main(["compare", "a.csv", "b.json"]) == 0
    assert "2 same; mean speed-up 1.000x" in capsys.readouterr().out


def test_an_ascii_terminal(monkeypatch, tmp_path):
    (tmp_path / "shapes.csv").write_text("name,m,n,k\nCafé,8,8,8", encoding="utf-8")
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main([*BENCH, "--shapes=shapes.csv"]) == 0
    assert b"---\nCaf\\xe9" in stdout.buffer.getvalue()


def test_a_model(capsys, tmp_path):
    config = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main([*BENCH, "--model=.", "--tokens=8", "--tp=2", "--json"]) == 0
    qkv = json.loads(capsys.readouterr().out)["rows"][0]
    assert (qkv["name"], qkv["m"], qkv["n"], qkv["k"]) == ("qkv", 8, 48, 32)


def test_ctrl_c_prints_and_saves(capsys, monkeypatch):
    measure = suite.measure

    def interrupted(case, method):
        if case.name == "down":
            os.kill(os.getpid(), signal.SIGINT)
        return measure(case, method)

    monkeypatch.setattr(suite, "measure", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main([*BENCH, "--shapes=shapes.csv", "--save=a.json"]) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert "16 x 32 x 48" in capsys.readouterr().out
    assert [row.name for row in ter.Sweep.load("a.json")] == ["up"]


def test_a_failed_row_sets_the_status(capsys):
    assert main([*BENCH, "8", "8", "8", "--layout=TN", "--algorithm=0", "--algorithm=9"]) == 1
    assert "2 of 4 rows failed" in capsys.readouterr().out


def test_a_failed_save_still_prints_and_sets_the_status(capsys, monkeypatch, tmp_path):
    measure = suite.measure
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(suite, "measure", lambda *given: os.mkdir("a.json") or measure(*given))
    assert main([*BENCH, "8", "8", "8", "--layout=TN", "--dtype=bf16", "--save=a.json"]) == 1
    out, err = capsys.readouterr()
    assert "8 x 8 x 8" in out
    assert "The rows are in" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench --shapes shapes.csv --save shapes.csv", "left as it is"),
        ("bench --shapes missing.csv", "missing.csv"),
        ("compare shapes.csv shapes.csv", "not a saved sweep"),
    ],
)
def test_a_bad_file_is_one_line(capsys, command, message):
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_shapes_lists_and_saves_without_timing(capsys, monkeypatch):
    monkeypatch.delattr(suite, "measure")
    assert main(["shapes", "--shapes=shapes.csv", "--json", "--save=copy.csv"]) == 0
    up, down = json.loads(capsys.readouterr().out)["rows"]
    assert up.items() >= {"name": "up", "m": 16, "n": 32, "k": 48, "dtype": "e4m3"}.items()
    assert down.items() >= {"count": 1, "batch": 1, "groups": None, "layout": "TN"}.items()
    saved = [(it.dtype, it.count) for it in ter.Calls.load("copy.csv")]
    assert saved == [("e4m3", None), ("bf16", None)]  # a count would give a sweep false shares


def test_shapes_explain_and_tune_take_a_model(capsys, monkeypatch, tmp_path):
    config = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64, "n_layer": 3}
    config |= {"num_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("te_runtime.benchmark.tuning.gpu_refusal", lambda: None)
    found = {}
    for command in ("shapes", "explain", "tune"):
        with ter.options(arch="sm_90"):
            assert main([command, "--model=.", "--tokens=8", "--ep=2", "--json"]) == 0
        found[command] = json.loads(capsys.readouterr().out)["rows"][-1]
    assert found["shapes"].items() >= {"m": 16, "k": 64, "groups": 2, "count": 3}.items()
    assert found["explain"]["spec"] and found["explain"]["name"] == "experts_down"
    assert found["tune"]["form"] == "forward, 2 groups"


def test_explain_goes_on_after_a_product_that_fails(capsys):
    assert main(["explain", "--shapes=shapes.csv", "--arch=sm_80"]) == 1
    failed, planned = capsys.readouterr().out.split("\n\ndown")
    assert "FAILED: sm_80 has no FP8" in failed and "gemm for sm_80" in planned


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"te-runtime {ter.__version__}\n"
