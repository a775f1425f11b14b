import gc
import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.benchmark import collective, suite
from te_runtime.benchmark.grid import Grid
from te_runtime.benchmark.problems import Dense
from te_runtime.benchmark.sources import workloads
from te_runtime.benchmark.sweeps import SaveWarning
from tests.benchmark.support import quick_sweep
from tests.fresh_process import run_python
from tests.stored.support import FOLDER

MODES = [mode.value for mode in ter.ScalingMode if mode.value != "groupwise"]


def assert_sound(rows, count):
    assert [row.failure for row in rows] == [""] * count
    assert all(row.correct and 0 < row.error < 1e-2 for row in rows)


def test_every_combination_has_a_row(device):
    axes = {"layouts": ["nn", "TT"], "epilogues": ["none", "bias_gelu", "relu"]}
    found = quick_sweep(
        {"up": (48, 32, 64)}, dtypes=["f16", "e4m3"], scalings="current", device=device, **axes
    )
    assert_sound(found, 12)
    assert [(row.precision, row.layout, row.epilogue) for row in found] == list(
        itertools.product(["f16", "e4m3 current"], ["NN", "TT"], axes["epilogues"])
    )
    row, run = found[0], found.run
    assert row.tflops == pytest.approx(2 * 48 * 32 * 64 / row.seconds / 1e12)
    traffic = 2 * (48 * 64 + 64 * 32 + 48 * 32) / run.copy_bytes_per_second
    assert row.roofline == pytest.approx(
        max(row.tflops / run.peak_tflops["f16"], traffic / row.seconds)
    )
    assert run.versions["numpy"] == np.__version__
    assert ("cublaslt" in run.versions) == (device == "cuda")


def test_a_rows_time_comes_from_its_rounds_and_ignores_a_stall(monkeypatch):
    def timer(*_):  # the row and its repeat share it
        stalls = itertools.chain([9.0, 9.0], itertools.repeat(1.1))
        return lambda: next(stalls)

    monkeypatch.setattr("te_runtime.benchmark.report.timer", timer)
    (row,) = quick_sweep((48, 32, 64), dtypes="f16", layouts="NN", rounds=7)
    assert sorted(row.samples) == [*[1.1] * 6, 9.0]
    assert row.seconds == pytest.approx(1.1)
    assert row.tflops == pytest.approx(2 * 48 * 32 * 64 / 1.1 / 1e12, abs=0)


def test_every_scaling_mode(device):
    assert_sound(
        quick_sweep((48, 144, 160), scalings=MODES, layouts=["TN", "NT"], device=device), 20
    )


def test_grouped_fp8_runs_in_fp8_in_every_pass(device):
    modes = ["none", "delayed", "rowwise", "block_2d"]
    options = {"groups": 3, "epilogues": "bias", "device": device}
    found = quick_sweep((100, 48, 144), scalings=modes, **options)
    assert_sound(found, 12)
    assert not any(row.fallback for row in found)
    assert [row.epilogue for row in found][:3] == ["bias", "none", "none"]
    widened = quick_sweep((100, 48, 144), dtypes="e4m3", implementations="cublaslt", **options)
    assert ["bf16" in row.fallback for row in widened] == [True, True]


@pytest.mark.parametrize("axes", [{"layouts": ["TN", "NT"]}, {"groups": 3}])
def test_explain_and_tune_plan_what_is_measured(axes):
    for case in Grid(scalings=MODES[1:], **axes).cases(workloads((48, 144, 160))):
        problem = case.problem
        with ter.options(arch="sm_90"):
            real, planned = (
                problem.plan(*problem.arguments(problem.inputs())),
                problem.plan(*problem.shapes),
            )
        assert list(map(str, real.steps)) == list(map(str, planned.steps)), problem


def test_algorithms_and_a_failing_one(device):
    found = quick_sweep(
        (64, 32, 32), groups=2, passes="forward", algorithms=["all", 99], device=device
    )
    failed, *rows = found
    assert "algorithm is 99" in failed.failure
    assert len({row.chosen for row in rows}) == len(rows) > 1
    assert_sound(rows, len(rows))


@pytest.mark.parametrize("epilogue", ["bias", "relu"])
def test_a_dropped_epilogue_is_wrong(monkeypatch, epilogue):
    plan = Dense.plan

    def without_epilogue(problem, lhs, rhs, *bias, **options):
        bare = plan(replace(problem, epilogue="none"), lhs, rhs)
        monkeypatch.setattr(suite, "to_numpy", lambda _: bare(lhs, rhs))
        return plan(problem, lhs, rhs, *bias, **options)

    monkeypatch.setattr(Dense, "plan", without_epilogue)
    (row,) = quick_sweep((32, 32, 512), scalings="current", epilogues=epilogue)
    assert row.correct is False


def test_a_nan_result_is_wrong_and_still_saves(monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "to_numpy", lambda out: out * np.nan)
    found = quick_sweep((8, 8, 8), save=tmp_path / "run.json")
    assert (found[0].correct, found[0].error) == (False, None)
    assert ter.Sweep.load(tmp_path / "run.json") == found


def test_a_failing_row_is_reported_and_the_sweep_goes_on(capsys):
    huge, small = quick_sweep([(2**30, 2**30, 8), (8, 8, 8)], progress=True)
    assert "GiB of host memory" in huge.failure
    assert small.correct
    out, err = capsys.readouterr()
    assert out == ""
    assert "[2/2] 8 x 8 x 8" in err
    assert huge.failure in err


def test_a_terminal_gets_one_line_that_is_redrawn(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    quick_sweep({"[/x]": (8, 8, 8), "a\x07": (2**30, 2**30, 8)}, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "[/x], 8 x 8 x 8" in err.partition("\n")[0]
    assert r"failed: a\x07" in err and "\x07" not in err


def test_ctrl_c_keeps_what_was_measured(monkeypatch, tmp_path):
    inputs = Dense.inputs

    def interrupted(problem):
        if problem.m == 24:
            raise KeyboardInterrupt
        return inputs(problem)

    monkeypatch.setattr(Dense, "inputs", interrupted)
    found = quick_sweep([(m, 8, 8) for m in (8, 16, 24, 32)], save=tmp_path / "run.csv")
    assert [row.m for row in found] == [8, 16]
    assert "Interrupted" in repr(found)
    assert len(quick_sweep((24, 8, 8), save=tmp_path / "run.csv")) == 0
    assert ter.Sweep.load(tmp_path / "run.csv") == found


def test_a_folder_that_goes_away_loses_nothing(monkeypatch, tmp_path):
    (folder := tmp_path / "out").mkdir()
    measure = suite.measure
    monkeypatch.setattr(suite, "measure", lambda *given: folder.rmdir() or measure(*given))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.warns(SaveWarning, match="no folder") as caught:
        found = quick_sweep((8, 8, 8), save=folder / "run.json")
    assert ter.Sweep.load(str(caught[0].message).split()[-1]) == found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save": "no/such/folder/run.json"}, "there is no folder"),
        ({"save": "run.txt"}, "must end in"),
        ({"shapes": [(8, 8)]}, r"each shape is \(M, N, K\)"),
        ({"shapes": (8, 8, 8.5)}, "K is 8.5"),
        ({"shapes": []}, "empty"),
        ({"shapes": ((m, 8, 8) for m in itertools.count(1))}, "limit of 10,000"),
        ({"groups": range(1, 5000)}, "limit of 10,000"),
        ({"model": "config.json"}, "either shapes or model"),
        ({"dtypes": "int8"}, "'int8'; choose from"),
        ({"dtypes": "bf16", "scalings": "mxfp8"}, "scaling mxfp8 applies to no product"),
        (
            {"groups": 2, "passes": "wgrad", "epilogues": "gelu"},
            "epilogue gelu applies to no product",
        ),
        ({"passes": "wgrad", "layouts": "TT"}, "pass wgrad applies to no product"),
        ({"ranks": 2}, "needs collectives"),
        ({"peers": "cutlass"}, "choose from xla, torch"),
        ({"rounds": 0}, "rounds is 0"),
        ({"round_seconds": 0}, "round_seconds is 0; it must be a positive"),
        ({"round_seconds": 61}, "round_seconds is 61; it must be at most 60"),
    ],
)
def test_bad_arguments_are_refused_before_measuring(monkeypatch, options, message):
    monkeypatch.setattr(suite, "measure", lambda *_: pytest.fail("it measured"))
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        quick_sweep(**{"shapes": (8, 8, 8)} | options)


def test_host_memory_does_not_grow_with_the_rows(monkeypatch):
    held, measure = [], suite.measure

    def watched(*given):
        held.append(tracemalloc.get_traced_memory()[0])
        return measure(*given)

    monkeypatch.setattr(suite, "measure", watched)
    gc.disable()  # arrays must not wait for a collection
    tracemalloc.start()
    try:
        quick_sweep([(8, 512, 1024 + k) for k in range(8)], dtypes="f32")
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held[-1] - held[1] < 512 * 1024 * 4  # one row's rhs


@pytest.mark.gpu
def test_device_memory_does_not_grow_with_the_rows():
    import cupy

    def held_after(count):
        shapes = [(1024, 1024, 1024 + 16 * k) for k in range(count)]
        assert_sound(quick_sweep(shapes, dtypes="e4m3", layouts="NT", device="cuda"), count)
        return cupy.get_default_memory_pool().total_bytes()

    gc.collect()
    assert held_after(1) + (1 << 20) > held_after(8)


@pytest.mark.slow
def test_collective_rows(device):
    options = {"collectives": "all-gather", "scalings": "current", "epilogues": "bias_relu"}
    shapes = [(63, 64, 64), (64, 64, 64)]
    found = quick_sweep(shapes, implementations="ring", device=device, **options)
    assert all("cannot share evenly" in row.failure for row in found.rows[:2])
    names = ["GEMM alone", "communication alone", "serial", "ring"]
    assert [row.implementation for row in found.rows[2:]] == names
    assert_sound(found.rows[4:], 2)
    assert found[-1].contended or device == "cuda"
    assert (found[-1].overlap is None) == found[-1].contended == ("speed-up" not in repr(found))


@pytest.mark.parametrize("apart", [False, True])
def test_an_overlap_ratio_needs_a_gpu_for_each_rank(monkeypatch, apart):
    sound = {"error": 0.001, "notes": []}
    timings = [
        {"name": n, "seconds": t, "samples": [t], **sound}
        for n, t in [("serial", 3.0), ("ring", 2.0)]
    ]
    report = {"meaningful": apart, "noise": 0.0, "timings": timings}
    report["automatic"] = {"implementation": "ring"}
    monkeypatch.setattr(collective, "launch", lambda *_, **__: [report])
    ring = quick_sweep((8, 8, 8), collectives="reduce-scatter")[-1]
    assert ring.overlap == (1.5 if apart else None)
    assert (ring.roofline is not None) == apart


@pytest.mark.slow
def test_importing_the_package_leaves_the_workbench_unloaded():
    code = """
        import sys, te_runtime as ter
        print(*{"te_runtime.benchmark", "rich", "matplotlib"} & sys.modules.keys())
        assert all(name in dir(ter) and getattr(ter, name) for name in ter.__all__)
        print(*{"rich", "matplotlib", "jax", "torch"} & sys.modules.keys())
        print(*{"msgspec", "filelock", "charset_normalizer"} & sys.modules.keys())
    """
    assert run_python(code).stdout.split() == []


def test_a_sweep_that_measured_nothing_keeps_the_saved_one(tmp_path):
    good = quick_sweep((16, 16, 16), save=tmp_path / "run.json")
    with pytest.warns(UserWarning, match="incomplete"):
        failed = quick_sweep((16, 16, 16), algorithms=60, save=tmp_path / "run.json")
    assert ter.Sweep.load(tmp_path / "run.json") == good
    assert ter.Sweep.load(tmp_path / "run.partial.json") == failed


def test_a_comparison_names_other_options(tmp_path):
    with ter.options(batch_invariant=True):
        quick_sweep((16, 16, 16), save=tmp_path / "run.csv")
    comparison = quick_sweep((16, 16, 16)).compare(tmp_path / "run.csv")
    assert "the defaults before, and batch_invariant=True after" in str(comparison)


def test_xla_is_left_out_where_it_would_exhaust_memory(monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr("te_runtime.benchmark.peers.xla.host_bytes", lambda: 1024)
    (row,) = quick_sweep((64, 16, 16), groups=4, passes="forward", peers="xla")
    assert row.correct and "temporary memory" in row.xla_note


def test_a_name_may_start_with_a_hash_but_a_comment_is_skipped(tmp_path):
    (tmp_path / "shapes.csv").write_text("name,m,n,k\n# old,32,32,32\n#1,8,8,8\n")
    assert [row.name for row in quick_sweep(tmp_path / "shapes.csv")] == ["#1"]


def test_a_comparison_with_the_release_names_the_other_accumulation():
    new = quick_sweep({"up": (16, 32, 32)}, dtypes=["bf16", "e4m3"], scalings="current")
    assert [row.accumulation for row in new] == ["", "precise"]
    assert "FP8 accumulation: precise" in repr(new)
    old = ter.Sweep.load(FOLDER / "sweep.json")
    assert "accumulation may differ in 1 FP8 row" in repr(old.compare(new))
    assert "accumulation" not in repr(old.compare(old)) + repr(new.compare(new))
