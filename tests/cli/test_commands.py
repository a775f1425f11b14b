import json

import pytest

from te_runtime.benchmark import suite
from te_runtime.cli import main
from te_runtime.core.disk import cache_directory
from te_runtime.ops.collective import tunings


def as_json(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_info_names_what_is_missing_and_why(capsys):
    data = as_json(capsys, "info")
    assert (data["device"] == "cpu") == bool(data["why_not_gpu"])
    assert all(bool(it["path"]) != bool(it["missing"]) for it in data["libraries"].values())
    assert "bf16" in data["support"]["e5m2 x e5m2"]["reason"]
    assert main(["info"]) == 0
    assert "cuBLASLt" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layout", "arch", "transposes"),
    [("TN", "sm_90", 0), ("nn", "sm_90", 1), ("NT", "sm_120", 2), ("NT", "sm_100", 0)],
)
def test_explain_shows_each_transpose(capsys, layout, arch, transposes):
    data = as_json(capsys, f"explain 64 128 256 --dtype e4m3 --layout {layout} --arch {arch}")
    assert sum(step["text"].startswith("transpose") for step in data["steps"]) == transposes
    assert data["tested"] == (arch == "sm_90")


@pytest.mark.parametrize("layout", ["NN", "TN", "NT", "TT"])
def test_layouts_have_the_names_that_cublas_uses(capsys, layout):
    (step,) = as_json(capsys, f"explain 64 128 256 --layout {layout}")["steps"]
    assert step["descriptor"]["TRANSA"] + step["descriptor"]["TRANSB"] == layout


def test_explain_takes_grouped_problems(capsys):
    assert main(["explain", "512", "64", "64", "--groups=4", "--pass=wgrad", "--arch=sm_89"]) == 0
    assert "hopper declines" in capsys.readouterr().out


@pytest.mark.parametrize("scaling", ["", "--scaling none", "--scaling block_2d"])
def test_grouped_fp8_wgrad_is_planned_in_fp8(capsys, scaling):
    command = f"explain 512 128 128 --groups 4 --pass wgrad --dtype e4m3 --arch sm_90 {scaling}"
    assert as_json(capsys, command)["notes"] == ["implementation: hopper"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--scaling block_2d", "BLK128x128_32F"),
        ("--scaling nvfp4 --arch sm_100", "VEC16_UE4M3"),
        ("--epilogue bias_gelu --dtype f16", "GELU_BIAS"),
        ("--collective all-gather --scaling rowwise --epilogue bias", "OUTER_VEC_32F"),
    ],
)
def test_explain_takes_scaling_modes_and_epilogues(capsys, options, expected):
    steps = as_json(capsys, f"explain 256 256 512 --arch sm_90 {options}")["steps"]
    assert any(expected in str(step.get("descriptor")) for step in steps)


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["--layout TN", "--groups 4 --pass wgrad"])
def test_tune_takes_a_scaling_mode(capsys, monkeypatch, tmp_path, options):
    (kernels := cache_directory() / "kernels").mkdir(exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)  # other tests compile the same variants
    monkeypatch.setenv("TE_RUNTIME_CACHE", str(tmp_path))
    (row,) = as_json(capsys, f"tune 512 512 512 --scaling rowwise {options}")["rows"]
    assert row["dtype"] == "e4m3 rowwise"
    assert any((tmp_path / "tunings").iterdir())


@pytest.mark.parametrize(("options", "count"), [("", 8), ("--groups 3", 3)])
def test_bench_checks_and_times(capsys, device, options, count):
    where = "--arch sm_90" if device == "cpu" else ""
    data = as_json(capsys, f"bench 100 72 40 --rounds 1 --peer none {options} {where}")
    assert (data["device"] == "cpu") == (device == "cpu")
    assert len(data["rows"]) == count
    assert all(0 < row["error"] < 1e-2 and row["seconds"] > 0 for row in data["rows"])


def test_bench_reports_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(suite, "to_numpy", lambda out: out * 1.1)
    assert main(["bench", "--layout=TN", "--rounds=1", "--arch=sm_90", "--peer=none"]) == 1
    text = capsys.readouterr().out
    assert "WRONG" in text
    assert "On the CPU" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench 1 2", "M, N and K"),
        ("explain 1 2 0", "positive integer"),
        ("explain 1 2 3 --implementation hopper", "need --groups"),
        ("explain 1 2 3 4 5 6", "give one of"),
        ("shapes", "--shapes or --model"),
        ("tune --model c.json", "needs --tokens"),
        ("bench --groups 2 --layout TN", "--pass"),
        ("bench 1 2 3 --shapes s.csv", "only one of"),
        ("bench --model config.json", "needs --tokens"),
        ("bench --tokens 8", "need --model"),
        ("bench --algorithm best", "not an index"),
    ],
)
def test_bad_usage(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err


def test_a_refusal_is_one_line(capsys):
    assert main(["explain", "16", "16", "16", "--dtype=e4m3", "--arch=sm_80"]) == 1
    assert capsys.readouterr().err == "te-runtime: sm_80 has no FP8; it needs sm_89 or newer\n"


def test_tune_carries_the_store_to_another_cache(capsys, monkeypatch, tmp_path):
    choice = {"implementation": "ring", "chunks": 1, "comm_sms": 8}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TE_RUNTIME_CACHE", "here")
    tunings.save("machine", "problem", choice)
    assert as_json(capsys, "tune --export all.json")["exported"] == 1
    monkeypatch.setenv("TE_RUNTIME_CACHE", "there")
    assert as_json(capsys, "tune --import all.json")["imported"] == 1
    assert tunings.load("machine") == {"problem": choice}
    assert main(["tune", "--import", "absent.json"]) == 1
    assert "absent.json" in capsys.readouterr().err
