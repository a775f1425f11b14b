"""The search beyond the heuristic. Without a GPU, a model stands for the library's answers."""

import ctypes
import json
import math
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import te_runtime as ter
from te_bindings import cublaslt as lt
from te_runtime.core.arch import DEFAULT_ARCH
from te_runtime.executors.algorithm_space import config_of
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.plans import autotune
from te_runtime.plans.autotune import search
from te_runtime.plans.prepare import forget_choices, planned
from tests.support import assert_close, exact, halves

GPU = SimpleNamespace(
    name="A model", arch=DEFAULT_ARCH, cublaslt_handle=1, current=nullcontext, function=lambda _: 1
)
TILE, SPLITS, CLUSTER = (lt.AlgoAttribute[n] for n in ("TILE_ID", "SPLITK_NUM", "CLUSTER_SHAPE_ID"))


def test_search_climbs_skips_failures_and_times_nothing_twice():
    timed = []

    def seconds(x):
        timed.append(x)
        return math.inf if x == 4 else 10 + abs(x - 9)

    ranked = search([0], lambda x: (x - 1, x + 1, x + 2), seconds, lambda: True)
    assert ranked[0] == 9
    assert 4 in timed and 4 not in ranked
    assert len(timed) == len(set(timed))


def test_search_stops_when_time_is_up():
    timed = []
    ranked = search(
        [0], lambda x: [x + 1], lambda x: timed.append(x) or 9 - x, lambda: len(timed) < 3
    )
    assert ranked == [2, 1, 0]


def result(tile):
    algo = lt.Algo()
    ctypes.c_int32.from_buffer(algo).value = 66
    assert algo.set(TILE, tile) and algo.set(SPLITS, 1) and algo.set(CLUSTER, 2)
    assert algo.set(lt.AlgoAttribute.STAGES_ID, 35) and algo.get(lt.AlgoAttribute.ID) == 66
    return lt.HeuristicResult(algo, 0, 0, 1.0)


@pytest.fixture
def library(monkeypatch, tmp_path):
    """It offers a tile that depends on the rows, and accepts tiles to 30 in clusters of two."""
    try:
        lt.version()
    except ter.UnsupportedError as error:
        pytest.skip(str(error))

    def heuristic(handle, desc, layouts, preference, count):
        return [result(20 if layouts[3].rows_of_the_user >= 256 else 15)]

    def check(handle, desc, layouts, algo):
        if algo.get(TILE) > 30 or algo.get(CLUSTER) > 3:
            return lt.HeuristicResult(algo, 0, lt.Status.NOT_SUPPORTED)
        return lt.HeuristicResult(algo, (algo.get(SPLITS) > 8) << 30, 0, 40 / algo.get(TILE))

    class Layout(lt.MatrixLayout):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.rows_of_the_user = arguments[2]

    monkeypatch.setenv("TE_RUNTIME_CACHE", str(tmp_path))
    monkeypatch.setattr(lt, "version", lambda: 130100)  # which has the split-K defect
    monkeypatch.setattr(lt, "MatrixLayout", Layout)
    monkeypatch.setattr(lt, "heuristic", heuristic)
    monkeypatch.setattr(lt, "check_algorithm", check)
    tiles = {lt.AlgoCapability.TILE_IDS: range(10, 40)}
    monkeypatch.setattr(lt.Algo, "choices", lambda self, capability: tiles.get(capability, []))
    yield
    forget_choices()


def lowered(m=512, k=512, pinned=None):
    with ter.options(arch="sm_90"):
        spec = ter.plan_gemm(ter.Shape((m, k), "bf16"), ter.Shape((k, 256), "bf16"))._spec
    return spec, CudaExecutable(planned(spec, DEFAULT_ARCH), GPU, pinned)  # with no Hopper rival


class ModelTrial:
    """A subclass's `quick_time` stands for every launch: it gives the time, or raises."""

    def __init__(self, spec, default):
        pass

    def agrees(self, candidate):
        self.quick_time(candidate)
        return True

    def seconds(self, candidates, least, most, within=math.inf):
        return [self.quick_time(candidate) for candidate in candidates]


@pytest.mark.usefixtures("library")
class TestAgainstAModel:
    def test_neighbours_fit_the_workspace_and_avoid_known_defects(self):
        default = lowered(k=3 * 64 * 4 + 2)[1]  # three or four splits leave whole stages, and more
        configs = [algorithm.config for algorithm in default.space.neighbours(default.algorithm)]
        assert {config["SPLITK_NUM"] for config in configs} == {1, 2, 8}
        assert {c["REDUCTION_SCHEME"] for c in configs if c["SPLITK_NUM"] > 1} == {2}
        assert {config["CLUSTER_SHAPE_ID"] for config in configs} == {2, 3}
        assert {config["TILE_ID"] for config in configs} == set(range(10, 31))

    def test_a_name_finds_its_algorithm_again(self):
        default = lowered()[1]
        for algorithm in default.space.neighbours(default.algorithm):
            assert config_of(algorithm.name) == algorithm.config
            assert lowered(pinned=algorithm.name)[1].algorithm.config == algorithm.config

    @pytest.mark.parametrize(
        "name",
        [
            "cuBLASLt id=66 tile_id=31 splitk_num=1 stages_id=35 cluster_shape_id=2",
            "cuBLASLt id=21 tile_id=20 splitk_num=1 stages_id=35 cluster_shape_id=2",
            "cuBLASLt id=66 tile_id=20 splitk_num=2 reduction_scheme=4 cluster_shape_id=2",
            "cuBLASLt id=66 tile_id=twenty",
            "",
        ],
    )
    def test_a_name_that_the_library_must_not_run(self, name):
        with pytest.raises(ValueError, match="not among this plan's"):
            lowered(pinned=name)

    def test_the_fastest_right_algorithm_is_stored_and_found(self, monkeypatch):
        allowed = []

        class Trial(ModelTrial):
            """Larger tiles and clusters are faster, but 30 is wrong and 29 cannot be launched."""

            def quick_time(self, candidate):
                config = candidate.algorithm.config
                if config["TILE_ID"] == 29:
                    raise ter.CudaError("cublasLtMatmul", 15, "")
                extras = config["SPLITK_NUM"] + config["CTA_SWIZZLING"]
                return 99 - 2 * config["TILE_ID"] - 3 * config["CLUSTER_SHAPE_ID"] + 9 * extras

            def agrees(self, candidate):
                return candidate.algorithm.config["TILE_ID"] != 30

            def seconds(self, candidates, least, most, within=math.inf):
                allowed.append(within)
                return super().seconds(candidates, least, most)

        monkeypatch.setattr(autotune, "Trial", Trial)
        monkeypatch.setattr(autotune, "synchronize_all", lambda: None)
        spec, default = lowered()
        with pytest.warns(UserWarning, match="budget is 3.*nothing is searched"):
            assert autotune.autotune(spec, default, 3) == default.algorithm
        winner = autotune.autotune(spec, default, 60)
        assert 0 < allowed[-1] < 60
        assert (winner.config["TILE_ID"], winner.config["CLUSTER_SHAPE_ID"]) == (28, 3)
        later = lowered()[1]
        assert (later.algorithm, later.chosen_by) == (winner, "tuned")
        assert later.algorithms == (default.algorithm, winner)
        assert lowered(pinned=1)[1].algorithm == winner
        monkeypatch.setattr(autotune, "_NEWCOMERS", 0)
        assert autotune.autotune(spec, later, 60) == winner

    @pytest.mark.parametrize(
        ("budget", "invariant", "warns"), [(4, False, True), (6, False, False), (4, True, False)]
    )
    def test_a_warning_when_more_time_would_search(
        self, monkeypatch, recwarn, budget, invariant, warns
    ):
        class Trial(ModelTrial):
            def __init__(self, spec, default):
                clock.monotonic = lambda: 2

            def quick_time(self, candidate):
                return 1

        clock = SimpleNamespace(monotonic=lambda: 0)
        monkeypatch.setattr(autotune, "time", clock)
        monkeypatch.setattr(autotune, "Trial", Trial)
        with ter.options(batch_invariant=invariant):
            autotune.autotune(*lowered(), budget)
        assert ["preparing took 2.0 s" in str(it.message) for it in recwarn] == [True] * warns

    def test_a_search_keeps_what_is_fast_only_in_long_rounds(self, monkeypatch):
        class Trial(ModelTrial):
            def quick_time(self, candidate):
                return 100 - candidate.algorithm.config["TILE_ID"]

            def seconds(self, candidates, least, most, within=math.inf):
                return [50 if it.algorithm == frugal else self.quick_time(it) for it in candidates]

        monkeypatch.setattr(lt, "heuristic", lambda *_: [result(20), result(10)])
        monkeypatch.setattr(autotune, "Trial", Trial)
        spec, default = lowered()
        frugal = default.algorithms[1]
        assert autotune.autotune(spec, default, 60) == frugal

    @pytest.mark.parametrize("budget", [None, 60])
    def test_an_offered_algorithm_that_cannot_be_launched(self, monkeypatch, budget):
        class Trial(ModelTrial):
            def quick_time(self, candidate):
                tile = candidate.algorithm.config["TILE_ID"]
                if tile == 25:
                    raise ter.CudaError("cublasLtMatmul", 15, "")
                return 1 if candidate.algorithm == fastest else 2

        def lasting_failure():
            raise ter.CudaError("cuCtxSynchronize", 700, "")

        monkeypatch.setattr(lt, "heuristic", lambda *_: [result(20), result(25), result(10)])
        monkeypatch.setattr(autotune, "Trial", Trial)
        spec, default = lowered()
        fastest = default.algorithms[2]
        monkeypatch.setattr(autotune, "synchronize_all", lambda: None)
        assert autotune.autotune(spec, default, budget) == fastest
        monkeypatch.setattr(autotune, "synchronize_all", lasting_failure)
        with pytest.raises(ter.CudaError, match="cuCtxSynchronize"):
            autotune.autotune(spec, default, budget)

    def test_batch_invariance_takes_one_algorithm_for_every_m(self):
        assert lowered(16)[1].algorithm != lowered(512)[1].algorithm
        with ter.options(batch_invariant=True):
            small, large = lowered(16)[1], lowered(512)[1]
        assert small.algorithms == large.algorithms
        assert small.space is None

    def test_batch_invariance_when_the_heuristic_offers_only_split_k(self, monkeypatch):
        split = result(20)
        assert split.algo.set(SPLITS, 4) and split.algo.set(lt.AlgoAttribute.REDUCTION_SCHEME, 2)
        answers = iter([[], [split]])
        monkeypatch.setattr(lt, "heuristic", lambda *_: next(answers))
        with ter.options(batch_invariant=True):
            config = lowered()[1].algorithm.config
        assert (config["TILE_ID"], config["SPLITK_NUM"], config["REDUCTION_SCHEME"]) == (20, 1, 0)


@pytest.mark.parametrize("budget", [0, -1, math.nan, math.inf, "5"])
def test_a_bad_budget(budget):
    x = ter.Shape((8, 8), "f32")
    with pytest.raises(ValueError, match="positive number of seconds"):
        ter.plan_gemm(x, x).autotune(budget)


@pytest.mark.gpu
def test_a_trial_frees_its_memory_without_the_collector():
    x = halves(0, (256, 256), "bf16", "cuda")
    plan = ter.plan_gemm(x, x)
    trial = autotune.Trial(plan._spec, plan._executable)
    trial.seconds([plan._executable], 1, 1)
    alive = weakref.ref(trial)
    del trial
    assert alive() is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_the_library_has_right_algorithms_beyond_its_heuristic(tmp_path, monkeypatch, dtype):
    lhs, rhs = halves(0, (768, 512), dtype, "cuda"), halves(1, (640, 512), dtype, "cuda")
    plan, expected = ter.plan_gemm(lhs, rhs, None, (1, 1)), exact(lhs) @ exact(rhs).T
    beyond = set(plan._executable.space.neighbours(plan.algorithm)) - set(plan.algorithms)
    assert beyond
    for algorithm in beyond:
        assert_close(ter.plan_gemm(lhs, rhs, None, (1, 1), algorithm=algorithm)(lhs, rhs), expected)

    monkeypatch.setenv("TE_RUNTIME_CACHE", str(tmp_path))
    tuned = plan.autotune(budget=6)
    assert_close(tuned(lhs, rhs), expected)
    (path,) = (tmp_path / "tunings").iterdir()
    assert json.loads(path.read_text())["algorithm"] == tuned.algorithm.name
    forget_choices()
