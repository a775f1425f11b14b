"""Passes, dtypes, batches, epilogues, narrow weights and the MoE layer in a sweep."""

import importlib.util

import pytest

import te_runtime as ter
from te_runtime.benchmark import suite
from te_runtime.benchmark.epilogues import EPILOGUES
from te_runtime.benchmark.grid import Grid
from te_runtime.benchmark.sources import workloads
from tests.benchmark.support import quick_sweep

SIZE = (32, 256, 128)
PASSES = ["forward", "dgrad", "wgrad"]
AXES = {
    "passes": {"passes": PASSES, "layouts": ["TN", "NN"]},
    "hybrid": {"passes": PASSES, "dtypes": "e4m3", "grad_dtypes": "e5m2", "scalings": "current"},
    "batch": {"batches": 3, "layouts": ["NN", "TT"], "epilogues": ["none", "bias_add"]},
    "accumulating": {"passes": "wgrad", "epilogues": "add", "out_dtypes": ["bf16", "f32"]},
    "gated": {"passes": PASSES[:2], "epilogues": ["bias_swiglu_aux", "dswiglu"]},
    "grouped": {"groups": 2, "epilogues": ["swiglu", "dgelu", "add"]},
    "weights": {"rhs_dtypes": ["int4", "e4m3"], "layouts": ["TN", "NN"]},
    "experts' weights": {"rhs_dtypes": "e2m1", "scalings": "mxfp4", "groups": 2},
    "layer": {"groups": 4, "top_k": 2, "dtypes": ["bf16", "e4m3"]},
}


def problems(**axes):
    return [case.problem for case in Grid(**axes).cases(workloads(SIZE))]


@pytest.mark.parametrize("name", AXES)
def test_every_row_is_right(device, name):
    rows = quick_sweep(SIZE, device=device, **AXES[name])
    assert [(row.label, row.failure) for row in rows if not row.correct] == []
    assert len({row.identity for row in rows}) == len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", AXES)
@pytest.mark.parametrize(("peer", "module"), [("xla", "jax"), ("torch", "torch")])
def test_each_has_its_peer(device, name, peer, module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    if (peer, device) == ("xla", "cuda") and name not in ("gated", "layer"):
        device = "cpu"  # XLA takes seconds to compile each row
    rows = quick_sweep(SIZE, device=device, peers=peer, **AXES[name])
    declined = ("dispatch takes", "out_dtype is compared on a GPU")
    notes = [getattr(row, f"{peer}_note") for row in rows if not getattr(row, peer)]
    assert [note for note in notes if not any(it in note for it in declined)] == []


@pytest.mark.slow
def test_every_activation_and_gradient_is_checked():
    names = [name for name, it in EPILOGUES.items() if not (it.bias or it.add or it.aux)]
    peers = ["torch"] * bool(importlib.util.find_spec("torch"))
    rows = quick_sweep((8, 128, 8), dtypes="f32", epilogues=names, peers=peers)
    assert [
        row.epilogue for row in rows if not (row.error < 1e-4 and (row.torch or not peers))
    ] == []


@pytest.mark.parametrize("name", ["gated", "batch", "layer", "weights"])
def test_a_wrong_result_shows(monkeypatch, name):
    monkeypatch.setattr(suite, "to_numpy", lambda out: out[..., ::-1])
    assert {row.correct for row in quick_sweep(SIZE, **AXES[name])} == {False}


def test_the_operands_of_each_pass():
    shapes = [[*(x.shape for x in it.shapes), it.out_shape] for it in problems(passes=PASSES)]
    x, w, y = (32, 128), (256, 128), (32, 256)
    assert shapes == [[x, w, y], [y, w, x], [y, x, w]]
    hybrid = problems(**AXES["hybrid"])
    assert [[*map(str, it.dtypes)] for it in hybrid] == [["e4m3"] * 2, *[["e5m2", "e4m3"]] * 2]
    assert {it.transposed for it in hybrid} == {(False, True)}


def test_the_work_of_a_batch_and_of_a_layer():
    one = 2 * 32 * 256 * 128
    assert problems(batches=3)[0].flops == 3 * one
    assert [it.flops for it in problems(groups=4, top_k=2, epilogues=["swiglu", "gelu"])] == [
        2 * 3 * one,
        2 * 2 * one,
    ]
    (narrow,) = problems(scalings="groupwise")
    assert narrow.moved_bytes == 32 * 128 * 2 + 256 * 128 / 2 + 32 * 256 * 2


def test_new_rows_are_saved_and_told_apart(tmp_path):
    rows = quick_sweep((8, 8, 8), batches=[1, 2], out_dtypes=["bf16", "f32"], passes="forward")
    rows.save(tmp_path / "a.csv")
    assert ter.Sweep.load(tmp_path / "a.csv") == rows
    changes = quick_sweep((8, 8, 8)).compare(rows).changes
    assert [bool(it.before) for it in changes] == [True, False, False, False]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"grad_dtypes": "e5m2", "dtypes": "e4m3"}, "grad_dtype e5m2 applies to no product"),
        ({"dtypes": "e4m3", "rhs_dtypes": "int4"}, "no product multiplies e4m3 by int4"),
        ({"rhs_dtypes": "int4", "passes": "wgrad"}, "pass wgrad applies to no product"),
        ({"top_k": 2}, "top_k 2 applies to no product"),
        ({"top_k": 3, "groups": 2}, "only 2 groups"),
        ({"batches": 2, "groups": 2}, "batch 2 applies to no product"),
        ({"epilogues": "gelu_bias"}, "in this order"),
    ],
)
def test_axes_that_do_not_fit(axes, message):
    with pytest.raises(ValueError, match=message):
        problems(**axes)
