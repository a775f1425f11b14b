import gc
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.benchmark import suite
from te_runtime.benchmark.graphs import Timed
from te_runtime.benchmark.peers import pytorch
from te_runtime.benchmark.peers.task import Entry
from te_runtime.benchmark.problems import Dense
from te_runtime.core.dtypes import DType
from tests.benchmark.support import quick_sweep

MODULES = {"xla": "jax", "torch": "torch"}


@pytest.fixture(params=MODULES)
def peer(request):
    pytest.importorskip(MODULES[request.param])
    return request.param


def notes(peer, device, **axes):
    """Why each row has no ratio. On a GPU the product is large enough to hide the dispatch."""
    shape = (64, 32, 48) if device == "cpu" else (8192, 4096, 3072)
    found = quick_sweep(shape, peers=peer, device=device, **axes)
    reasons = [getattr(row, f"{peer}_note") for row in found]
    if any("no CUDA support" in reason for reason in reasons):
        pytest.skip(reasons[0])
    assert [getattr(row, peer) is None for row in found] == list(map(bool, reasons))
    return reasons


@pytest.mark.slow
def test_a_peer_computes_the_same_dense_products(peer, device):
    assert notes(peer, device, layouts=["TN", "NT"], epilogues=["bias", "gelu"]) == [""] * 4
    assert notes(peer, device, dtypes="f32", epilogues="bias_relu") == [""]
    assert notes(peer, device, scalings=["none", "current", "rowwise"]) == [""] * 3


def test_a_peer_computes_the_same_grouped_products(peer, device):
    assert notes(peer, device, groups=2) == [""] * 3


@pytest.mark.parametrize(("rows", "groups"), [(72, 2), (64, 8)])
def test_pytorch_is_left_out_where_rounding_drops_rows_or_groups(rows, groups):
    pytest.importorskip("torch")
    (row,) = quick_sweep((rows, 32, 48), groups=groups, passes="wgrad", peers="torch")
    assert "multiples of 16" in row.torch_note


def test_pytorch_multiplies_fp8_groups_with_row_scales(device, monkeypatch):
    torch = pytest.importorskip("torch")

    def on_the_cpu(x, w, x_scale, w_scale, *, offs, out_dtype, use_fast_accum):
        assert w.stride(1) == 1 and not (offs % 16).any() and not use_fast_accum
        x, w = x.float() * x_scale[:, None], w.float() * w_scale[:, None]
        return torch._grouped_mm(x, w, offs).to(out_dtype)

    if device == "cpu":
        monkeypatch.setattr(torch, "_scaled_grouped_mm", on_the_cpu)
    assert notes("torch", device, scalings="rowwise", groups=2, passes="forward") == [""]


@pytest.mark.gpu
@pytest.mark.parametrize("sets", [1, 3, 6])
def test_graph_replay_times_one_call_however_many_sets_rotate(sets, monkeypatch):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA support")
    clock = torch.zeros((), device="cuda")  # each call adds a second; real times vary with the load

    def bench(replays):
        clock.zero_()
        replays["tick"]()
        torch.cuda.synchronize()
        timing = SimpleNamespace(name="tick", seconds=clock.item())
        return SimpleNamespace(timings=[timing], noise=0.0)

    monkeypatch.setattr(pytorch, "bench", bench)
    times, _ = pytorch.microseconds({"tick": clock.add_}, [(1,)] * sets)
    assert times == {"tick": 1e6}


def test_a_peer_has_no_stand_in(peer, device):
    assert "scales" in notes(peer, device, scalings="block_1d")[0]
    assert notes(peer, device, scalings="current", groups=2, passes="forward")[0]


def test_a_peer_keeps_no_array_of_a_finished_row(peer, monkeypatch):
    made, inputs = [], Dense.inputs

    def watched(problem):
        arrays = inputs(problem)
        made.extend(map(weakref.ref, arrays))
        return arrays

    monkeypatch.setattr(Dense, "inputs", watched)
    notes(peer, "cpu")  # the library's import may keep frames alive
    made.clear()
    gc.disable()
    try:
        assert notes(peer, "cpu", epilogues="bias") == [""]
        if jax := sys.modules.get("jax"):
            jax.numpy.zeros(1).block_until_ready()  # it lets go of host arrays at its next call
        assert made
        assert [array() for array in made] == [None] * len(made)
    finally:
        gc.enable()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "PyTorch: it is not installed" in repr(quick_sweep((8, 8, 8), peers="torch"))


@pytest.mark.parametrize(
    ("factor", "host_seconds", "note"), [(1, 0, ""), (1.1, 0, "off by"), (1, 9, "dispatch")]
)
def test_a_ratio_is_for_one_correct_product(monkeypatch, factor, host_seconds, note):
    def prepare(task):
        lhs, rhs = (x.astype(np.float32) for x in task.inputs)
        return Entry(Timed(lambda: time.sleep(0.02), 100), host_seconds), lhs @ rhs.T * factor

    monkeypatch.setitem(suite._PEERS, "xla", ("numpy", prepare))
    (row,) = quick_sweep((8, 8, 8), peers="xla")
    assert note in row.xla_note
    assert row.xla is None if note else 2e-4 <= row.xla * row.seconds < 1e-2


@pytest.mark.parametrize("fast", [False, True])
def test_a_plan_its_row_and_pytorch_accumulate_alike(fast):
    torch = pytest.importorskip("torch")
    problem = Dense(32, 32, 32, DType.E4M3, "TN", fast_accum=fast)
    mode, x = "fast" if fast else "precise", torch.zeros(32, 32, dtype=torch.float8_e4m3fn)
    with ter.options(arch="sm_90"):
        assert f"accumulation={mode}" in problem.plan(*problem.shapes).explain()
    assert suite.blank_row("", problem).accumulation == mode
    assert pytorch.product(problem, x, x).keywords["use_fast_accum"] == fast


def test_a_long_sweep_does_not_fill_the_caches_of_jax(monkeypatch):
    cleared = []
    monkeypatch.setattr(pytest.importorskip("jax"), "clear_caches", lambda: cleared.append(True))
    monkeypatch.setattr("te_runtime.benchmark.peers.xla._PROBLEMS_PER_CLEARING", 2)
    rows = quick_sweep([(8, 8, k) for k in (8, 16, 24, 32)], peers="xla")
    assert len(cleared) == 2 and all(row.xla for row in rows)
