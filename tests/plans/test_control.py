"""Changed algorithms, and limits on the SMs and the workspace."""

import copy
import pickle
from contextlib import suppress

import numpy as np
import pytest

import te_runtime as ter
from te_bindings import cublaslt as lt
from te_runtime.core.arch import DEFAULT_ARCH
from te_runtime.executors import tunings
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.plans import autotune
from te_runtime.plans.editing import editable
from te_runtime.plans.prepare import planned
from tests.plans.test_search import GPU, ModelTrial, library, lowered, result  # noqa: F401
from tests.support import assert_close, exact, halves, matmul_of

X, W = ter.Shape((2048, 256), "bf16"), ter.Shape((256, 2048), "bf16")


def default(**problem):
    executable = lowered(**problem)[1]
    return editable(executable.algorithm, executable)


@pytest.mark.usefixtures("library")
class TestAgainstAModel:
    @pytest.mark.parametrize(
        ("changes", "config"),
        [
            ({"tile": (128, 256)}, {"TILE_ID": 23}),
            ({"tile": "256x128", "cluster": (2, 1)}, {"TILE_ID": 24, "CLUSTER_SHAPE_ID": 3}),
            ({"cluster": 2}, {"CLUSTER_SHAPE_ID": 3}),
            ({"stages": 4}, {"STAGES_ID": 16}),
            ({"stages": (128, "auto")}, {"STAGES_ID": 36}),
            ({"split_k": np.int64(4)}, {"SPLITK_NUM": 4, "REDUCTION_SCHEME": 2}),
            ({"CTA_SWIZZLING": 1}, {"CTA_SWIZZLING": 1}),
        ],
    )
    def test_only_what_was_asked_changes_and_it_can_be_pinned(self, changes, config):
        first = default()
        changed = first.replace(**changes)
        assert changed.config == first.config | config
        pinned = lowered(pinned=changed.name)[1].algorithm
        assert {it.name: pinned.handle.get(it) for it in lt.AlgoAttribute} == changed.config
        settings = {name: getattr(first, name) for name in ("tile", "stages", "split_k", "cluster")}
        assert list(settings.values()) == [(128, 128), (64, "auto"), 1, (1, 1, 1)]
        assert changed.replace(**settings, CTA_SWIZZLING=0) == first

    @pytest.mark.parametrize(
        ("changes", "error", "message"),
        [
            ({"tile": (192, 128)}, ValueError, "STATUS_NOT_SUPPORTED. It would run with tile 8x8"),
            ({"cluster": (4, 1)}, ValueError, "run with cluster 1x1x1, 2x1x1$"),
            ({"split_k": 16}, ValueError, "needs 1,073,741,824 bytes.*may use 33,554,432"),
            ({"split_k": 3}, ValueError, "algorithm 66 is wrong"),
            ({"split_k": 1000}, ValueError, "K is 770"),
            ({"split_k": 2, "REDUCTION_SCHEME": 4}, ValueError, "round the partial sums"),
            ({"ID": 21}, ValueError, r"offers only ID \[66\]"),
            ({"tile": (100, 100)}, ValueError, r"has no tile=\(100, 100\)"),
            ({"tile": 128}, ValueError, r"tile is 128; pass one like \(128, 256\)"),
            ({"split_k": 0}, ValueError, "split_k is 0"),
            ({"split_k": 2.0}, TypeError, "must be an integer"),
            ({"tiles": 1}, TypeError, "tiles is no setting.*tile, stages"),
        ],
    )
    def test_a_refusal_gives_its_reason(self, changes, error, message):
        with pytest.raises(error, match=message):
            default(k=3 * 64 * 4 + 2).replace(**changes)

    def test_batch_invariance_fixes_the_algorithm(self):
        with ter.options(batch_invariant=True), pytest.raises(ValueError, match="batch_invariant"):
            default().replace(split_k=2)

    def test_the_library_is_told_the_limits(self, monkeypatch):
        def heuristic(handle, desc, layouts, preference, count):
            workspace = preference.get(lt.PreferenceAttribute.MAX_WORKSPACE_BYTES)
            told.append((desc.get(lt.DescAttribute.SM_COUNT_TARGET), workspace))
            return [result(20)]

        told = []
        monkeypatch.setattr(lt, "heuristic", heuristic)
        lowered()
        with ter.options(sm_count=64, workspace_bytes=0):
            lowered()
        assert told == [(0, 32 << 20), (64, 0)]

    def test_more_workspace_admits_more_splits(self):
        with ter.options(workspace_bytes=1 << 30):
            name = default().replace(split_k=16).name
            executable = lowered(pinned=name)[1]
        assert executable.scratch_bytes == executable.planned.most_workspace_bytes == 1 << 30
        with pytest.raises(ValueError, match="workspace_bytes"):
            lowered(pinned=name)

    @pytest.mark.parametrize("limit", [{"sm_count": 64}, {"workspace_bytes": 0}])
    def test_a_tuning_serves_only_its_own_limits(self, monkeypatch, limit):
        class Trial(ModelTrial):
            def quick_time(self, candidate):
                return candidate.algorithm.config["TILE_ID"]

        monkeypatch.setattr(lt, "heuristic", lambda *_: [result(20), result(10)])
        monkeypatch.setattr(autotune, "Trial", Trial)
        with ter.options(**limit):
            autotune.autotune(*lowered(), None)
            assert lowered()[1].chosen_by == "tuned"
        assert lowered()[1].chosen_by == "default"

    def test_so_does_a_tuning_of_our_own_kernel(self, monkeypatch):
        def executable(sm_count):
            plan = hopper_plan(sm_count=sm_count)
            return CudaExecutable(planned(plan._spec, DEFAULT_ARCH), GPU, None)

        monkeypatch.setattr(CudaExecutable, "_lower_steps", lambda _: None)
        few = executable(64)
        tunings.save(GPU, few.planned.main_step, few.algorithms[1], {}, 64)
        assert (executable(64).chosen_by, executable(0).chosen_by) == ("tuned", "default")


def hopper_plan(algorithm=None, **limits):
    with ter.options(arch="sm_90", **limits):
        return ter.plan_gemm(X, W, implementation="hopper", algorithm=algorithm)


def test_our_own_kernel_changes_among_its_variants():
    plan = hopper_plan()
    for other in plan.algorithms:
        changed = plan.algorithm.replace(tile=other.tile, cluster=other.cluster)
        assert (changed.tile, changed.cluster) == (other.tile, other.cluster)
        assert hopper_plan(changed).algorithm == changed
        assert plan.algorithm.replace(**other.config) == other
    assert plan.algorithm.replace() == plan.algorithm
    with pytest.raises(ValueError, match="no variant with split_k=2; it has hopper"):
        plan.algorithm.replace(split_k=2)


def test_algorithms_that_nothing_can_check():
    with ter.options(arch="sm_90"), pytest.raises(ter.UnsupportedError, match="need a GPU"):
        ter.plan_gemm(X, W).algorithm.replace(split_k=2)
    algorithm = hopper_plan().algorithm
    for other in (copy.deepcopy(algorithm), pickle.loads(pickle.dumps(algorithm))):
        assert hopper_plan(other).algorithm.replace() == algorithm
        with pytest.raises(ValueError, match="is a copy"):
            other.replace()


def test_our_own_kernel_launches_on_no_more_sms_than_it_may():
    def blocks(sm_count):
        return hopper_plan(sm_count=sm_count).steps[0].launch(DEFAULT_ARCH).blocks

    assert blocks(20) <= 20 < blocks(0) == blocks(1000)
    assert hopper_plan(sm_count=1000).explain() == hopper_plan().explain()


def test_scratch_is_planned_for_the_tiles_that_run():
    """Column sums take a row of scratch for each tile, and the tiles follow the SMs."""
    x, counts = ter.Shape((1100, 256), "bf16"), set()
    for sm_count in (0, 20, 50, 100):
        with ter.options(arch="sm_90", sm_count=sm_count):
            plan = ter.plan_gemm(x, W, epilogue=lambda y: (y, y.sum(0)), implementation="hopper")
        step = plan.steps[0]
        assert step.tiles(DEFAULT_ARCH) == step.table
        counts.add(step.table.tiles_each)
    assert len(counts) > 1


def test_explain_names_the_limits_and_the_steps_that_are_free_of_them():
    with ter.options(arch="sm_90", sm_count=64, workspace_bytes=1024):
        plan = ter.plan_gemm(X, W, activation="silu", implementation="cublaslt")
        with ter.options(sm_count=0):
            assert "SM_COUNT_TARGET" not in matmul_of(ter.plan_gemm(X, W)).descriptor
    assert "SMs=64 workspace<=1024" in plan.explain()
    assert "SMs: 64 of 132; the limit does not apply to step 2" in plan.explain()


def test_a_collective_leaves_its_transfer_some_of_the_limit():
    with ter.options(arch="sm_90", sm_count=64):
        plan = ter.plan_all_gather_gemm(X, W, 2, implementation="ring", comm_sms=8)
    counts = {step.sm_count for step in plan.steps if hasattr(step, "sm_count")}
    assert 56 in counts and counts <= {56, 64}


def test_limits_reach_a_traced_function():
    jax = pytest.importorskip("jax")
    function, x = jax.jit(ter.gemm), np.ones((8, 8), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        before = function.lower(x, x).as_text()
        with ter.options(workspace_bytes=123456):
            assert "123456" in function.lower(x, x).as_text() and "123456" not in before
            assert (function(x, x) == 8).all()


@pytest.mark.parametrize("implementation", ["cublaslt", "hopper"])
def test_results_under_limits(device, implementation):
    lhs, rhs = halves(0, (1100, 128), "bf16", device), halves(1, (128, 512), "bf16", device)
    expected = exact(lhs) @ exact(rhs)
    with ter.options(sm_count=10, workspace_bytes=0):
        plan = ter.plan_gemm(lhs, rhs, implementation=implementation)
        _, sums = ter.gemm(
            lhs, rhs, epilogue=lambda y: (y, y.sum(0)), implementation=implementation
        )
    assert plan.to_dict()["workspace_bytes"] == 0
    assert_close(plan(lhs, rhs), expected)
    np.testing.assert_allclose(ter.to_numpy(sums), expected.sum(0), rtol=1e-4, atol=1e-2)


@pytest.mark.gpu
def test_the_library_runs_what_it_accepts():
    lhs, rhs = halves(0, (768, 1024), "bf16", "cuda"), halves(1, (1024, 640), "bf16", "cuda")
    first, expected, ran = ter.plan_gemm(lhs, rhs).algorithm, exact(lhs) @ exact(rhs), set()
    changes = [{"tile": it, "cluster": (2, 1)} for it in ((128, 128), (128, 256), (256, 128))]
    changes += [{"cluster": (1, 1)}, {"cluster": (1, 2)}, {"split_k": 2}, {"split_k": 4}]
    for change in changes:
        changed = None
        with suppress(ValueError):
            changed = first.replace(**change)
        if changed:
            plan = ter.plan_gemm(lhs, rhs, algorithm=changed)
            assert plan.algorithm == changed
            assert_close(plan(lhs, rhs), expected)
            ran.add(changed)
    assert len(ran - {first}) >= 2
    with pytest.raises(ValueError, match="cublasLtMatmulAlgoCheck answers CUBLAS_STATUS"):
        first.replace(tile=(512, 1024))
