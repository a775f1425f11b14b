"""`ter.record`, and where its products go."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.benchmark import suite, tuning
from te_runtime.benchmark.grid import Grid
from te_runtime.benchmark.sources import workloads
from te_runtime.executors.device import gpu_refusal
from te_runtime.plans import binding
from tests.benchmark.support import quick_sweep, results, row


def sizes(calls, *more):
    return [(it.m, it.n, it.k, it.count, *(getattr(it, name) for name in more)) for it in calls]


def ones(*shape, dtype="bf16", device="cpu"):
    return ter.asarray(np.ones(shape, np.float32), dtype, device=device)


def program(device="cpu"):
    """Plans, each with its arguments."""
    x, w, stack = (ones(*it, device=device) for it in [(32, 128), (256, 128), (2, 256, 128)])
    blocks = [ter.quantize(x, ter.Quantizer("e4m3", "block_1d"))]
    blocks += [ter.quantize(w, ter.Quantizer("e4m3", "block_2d"))]
    narrow = ter.quantize(w, ter.Quantizer("int4", "groupwise"), usage="rhs_trans")
    dense = [
        ((x, w.T, ones(256, device=device)), {"activation": "gelu"}),
        ((x[:, :64], w[:, :64].T), {"out_dtype": "f32"}),
        ((stack, stack), {"contracting_dims": (1, 1), "batch_dims": (0, 0)}),
        (blocks, {"contracting_dims": (1, 1), "fast_accum": True}),
        ((x, narrow), {"contracting_dims": (1, 1)}),
    ]
    plans = [(ter.plan_gemm(*arrays, **options), arrays) for arrays, options in dense]
    grouped = x, stack, [20, 12]
    return [*plans, (ter.plan_grouped_gemm(*grouped, transpose_rhs=True), grouped)]


def test_calls_are_counted_in_any_thread_and_only_inside():
    x, w = ones(2, 4, 8), ones(8, 16)
    plan, out = ter.plan_gemm(x, w), ter.gemm(x, w)
    with ter.record() as outer:
        ter.gemm(x, w)
        with ter.record() as inner:
            plan(x, w, out=out)
            thread = threading.Thread(target=plan, args=(x, w))
            thread.start()
            thread.join()
        ter.gemm(w, w, None, (0, 0))
        ter.gemm(x[:0], w)
    ter.gemm(x, w)
    assert sizes(outer, "layout", "dtype") == [
        (8, 16, 8, 3, "NN", "bf16"),
        (16, 16, 8, 1, "NT", "bf16"),
    ]
    assert sizes(inner) == [(8, 16, 8, 2)]


def test_an_error_ends_the_recording():
    with pytest.raises(KeyError), ter.record():
        raise KeyError
    assert binding.observers == []


def test_a_saved_row_makes_the_call_that_was_recorded(device, tmp_path):
    """So that tuning the row tunes the program."""
    plans = program(device)
    with ter.record() as calls:
        for plan, arrays in plans:
            plan(*arrays)
    calls.save(tmp_path / "shapes.csv")
    assert list(ter.Calls.load(tmp_path / "shapes.csv")) == list(calls)
    with ter.options(arch="sm_90" if device == "cpu" else None):
        made = [tuning.plan_of(it.problem) for it in Grid().cases(workloads(calls))]

    def key(plan):
        return plan._executable.planned.main_step.tuning_key

    assert [*map(key, made)] == [key(plan) for plan, _ in plans]
    assert all(row.correct for row in quick_sweep(tmp_path / "shapes.csv", device=device))


def test_what_a_row_cannot_say_is_noted():
    x = ones(8, 8)
    with pytest.warns(UserWarning, match="function as its epilogue"), ter.record() as calls:
        ter.gemm(x, x, epilogue=np.tanh)
    assert sizes(calls, "epilogue") == [(8, 8, 8, 1, "none")]
    assert "function as its epilogue" in repr(calls)


def test_saving_keeps_text_as_text_and_other_data_whole(tmp_path):
    (source := tmp_path / "in.csv").write_text("name,m,n,k\n=1+1,8,8,8\n'a,8,8,9\n")
    ter.Calls.load(source).save(saved := tmp_path / "out.csv")
    assert "\n'=1+1," in saved.read_text()
    assert [it.name for it in ter.Calls.load(saved)] == ["=1+1", "'a"]
    ter.Calls.load(source).save(saved)
    saved.write_text("m,n,k,time\n8,8,8,3\n")
    with pytest.raises(ValueError, match="more than a list of shapes"):
        ter.Calls.load(source).save(saved)


def test_the_report_gives_shares_and_savings(monkeypatch, tmp_path):
    def measure(case, method):
        """The larger product has a faster algorithm, and only it gains from FP8."""
        m, fp8 = case.problem.m, case.problem.dtype.is_fp8
        times = {"default": 1.0 + fp8, "0": 0.99} if m == 8 else {"default": 6 - 3 * fp8, "0": 4.0}
        asked = list(times)[: len(case.algorithms)]
        return [replace(row("", [times[it]] * 2, m), algorithm=it, chosen=it) for it in asked]

    monkeypatch.setattr(suite, "measure", measure)
    with ter.record() as calls:
        for m in (8, 8, 16):
            ter.gemm(ones(m, 8), ones(8, 8))
    rows = quick_sweep(calls, save=tmp_path / "a.json")
    found = [(it.count, it.share, it.tuned_seconds, it.fp8_seconds) for it in rows]
    assert found == [(2, 0.25, 1, 2), (1, 0.75, 4, 3)]
    assert "tuning would save 25.0%" in repr(ter.Sweep.load(tmp_path / "a.json"))
    assert "FP8 would save 37.5%" in rows._repr_html_()
    assert "FP8 saves" in rows.to_markdown()


def test_rows_without_counts_show_their_own_savings():
    text = repr(results(row(tuned_seconds=9e-6, fp8_seconds=6e-6), row(m=32)))
    assert all(it in text for it in ("each row's own time", "10.0%", "40.0%"))
    assert "saves" not in repr(results(row()))


def test_savings_are_measured(device):
    with ter.record() as calls:
        ter.gemm(ones(64, 128, device=device), ones(128, 128, device=device))
    (only,) = quick_sweep(calls, device=device)
    assert only.share == 1 and 0 < only.tuned_seconds <= only.seconds and only.fp8_seconds > 0
    assert quick_sweep(list(calls), device=device)[0].fp8_seconds is None


def test_alternatives_have_no_shares(tmp_path):
    (tmp_path / "a.csv").write_text("m,n,k,count\n8,8,8,2\n")
    assert {it.share for it in quick_sweep(tmp_path / "a.csv", dtypes=["bf16", "f16"])} == {None}
    step = quick_sweep(tmp_path / "a.csv", passes=["forward", "dgrad", "wgrad"])
    assert sum(it.share for it in step) == pytest.approx(1)


def test_a_recording_is_tuned(device, monkeypatch, tmp_path):
    with ter.record() as calls:
        ter.gemm(
            ones(64, 128, dtype="f32", device=device), ones(128, 72, dtype="f32", device=device)
        )
    monkeypatch.setenv("TE_RUNTIME_CACHE", str(tmp_path))
    if gpu_refusal():
        with pytest.raises(ter.UnsupportedError, match="tuning times a GPU"):
            calls.tune()
        monkeypatch.setattr(tuning, "gpu_refusal", lambda: None)
    (tuned,) = calls.tune()
    assert tuned["size"] == "64 x 72 x 128" and tuned["algorithm"]
    assert gpu_refusal() or any((tmp_path / "tunings").iterdir())


@pytest.mark.slow
def test_both_passes_of_pytorch(device):
    torch = pytest.importorskip("torch")
    import te_runtime.torch as tert

    place = {"device": device, "dtype": torch.bfloat16}
    layer, x = torch.nn.Linear(16, 32, **place), torch.ones(2, 4, 16, **place, requires_grad=True)
    with ter.record() as calls:
        layer(x).square().sum().backward()
        with torch.inference_mode():
            layer(x)
            x @ x.mT
    assert sizes(calls, "layout", "epilogue", "batch") == [
        (8, 32, 16, 2, "TN", "bias", 1),
        (8, 16, 32, 1, "NN", "none", 1),
        (32, 16, 8, 1, "NT", "none", 1),
        (4, 4, 16, 1, "TN", "none", 2),
    ]
    with ter.record() as ours:
        tert.linear(x, layer.weight, layer.bias).square().sum().backward()
        with torch.inference_mode():
            tert.linear(x, layer.weight, layer.bias)
    assert sorted(sizes(ours, "layout")) == sorted(sizes(calls, "layout")[:3])


@pytest.mark.slow
def test_the_other_products_of_pytorch():
    torch = pytest.importorskip("torch")
    x, w = torch.ones(32, 16, dtype=torch.bfloat16), torch.ones(2, 48, 16, dtype=torch.bfloat16)
    e4m3, one = x.to(torch.float8_e4m3fn), torch.ones(1)
    with pytest.warns(UserWarning, match="float64 by float64"), ter.record() as calls:
        torch._grouped_mm(x, w.mT, torch.tensor([16, 32], dtype=torch.int32))
        torch._scaled_mm(e4m3, e4m3.T, one, one, out_dtype=torch.bfloat16)
        x.float() @ x[0].float()
        x.double() @ x.double().T
    assert sizes(calls, "groups", "scaling", "tf32") == [
        (32, 48, 16, 1, 2, "none", None),
        (32, 32, 16, 1, None, "current", None),
        (32, 1, 16, 1, None, "none", False),
    ]
    assert all(it.correct for it in quick_sweep(calls, savings=False))
    with pytest.raises(TypeError, match="only JAX is traced"):
        ter.record(torch.mm, x, x.T)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_is_recorded_and_compiles_afterwards(fullgraph):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    graphs, x = [], torch.ones(4, 8)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    function = torch.compile(lambda x: x @ x.T, backend=backend, fullgraph=fullgraph)
    for compiled in (0, 1):
        with ter.record() as calls:
            function(x)
        assert sizes(calls) == [(4, 4, 8, 1)] and len(graphs) == compiled
        function(x)
        assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_higher_order_operators_run_inside_a_recording():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.ones(1, 1, 4, 16)
    with pytest.warns(UserWarning, match="inside torch's cond"), ter.record() as calls:
        y = flex_attention(x, x, x)[0, 0] @ torch.ones(16, 8)
        z = torch.cond(y.sum() > 0, lambda y: y @ y.T, lambda y: -y @ y.T, (y,))
    assert sizes(calls) == [(4, 8, 16, 1)] and len(calls.notes) == 1
    assert (z == 8 * 16 * 16).all()


@pytest.mark.slow
def test_a_layer_that_hides_its_products_is_noted(monkeypatch):
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.ones(1, 4, 8)
    with pytest.warns(UserWarning, match="set_fastpath_enabled"), torch.no_grad(), ter.record():
        layer.eval()(x)
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    with torch.no_grad(), ter.record() as calls:
        layer(x)
    assert [it.n for it in calls] == [24, 8, 16, 8]


def test_a_jax_function_is_traced_and_not_run():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def model(x, layers, experts):
        jax.debug.callback(pytest.fail, "it ran")
        x = jax.lax.scan(jax.checkpoint(lambda x, w: (x @ w, None)), x, layers)[0]
        with jax.named_scope("scores"):
            heads = x.reshape(4, 2, 1 << 19)
            scores = jnp.einsum("qhd,khd->hqk", heads, heads, preferred_element_type="float32")
        routed = jax.lax.ragged_dot(x, experts, jnp.array([1, 1, 2]))
        return scores, jax.jit(ter.gemm, static_argnums=3)(routed, routed, None, (0, 0))

    shapes = (4, 1 << 20), (5, 1 << 20, 1 << 20), (3, 1 << 20, 8)
    calls = ter.record(model, *(jax.ShapeDtypeStruct(it, jnp.bfloat16) for it in shapes))
    assert sizes(calls, "layout", "batch", "groups", "out_dtype") == [
        (4, 1 << 20, 1 << 20, 5, "NN", 1, None, "bf16"),
        (4, 4, 1 << 19, 1, "TN", 2, None, "f32"),
        (4, 8, 1 << 20, 1, None, 1, 3, "bf16"),
        (8, 8, 4, 1, "NT", 1, None, "bf16"),
    ]
    assert calls[1].name.startswith("scores")


def test_what_a_trace_cannot_count_is_noted():
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones((4, 4))
    with pytest.warns(UserWarning, match="while_loop are counted for one turn"):
        ter.record(lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x), x)
    with pytest.warns(UserWarning, match=r"ter.record\(function"), ter.record() as calls:
        jax.eval_shape(ter.gemm, x, x)
        with ter.options(jax_route="pure_callback"):
            ter.gemm(x, x).block_until_ready()
    assert sizes(calls) == [(4, 4, 4, 1)]


def test_a_dot_is_listed_as_xla_runs_it():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def function(x):
        precisions = "BF16_BF16_F32", "TF32_TF32_F32", "highest"
        return [jnp.dot(x, x, precision=it) for it in precisions], jnp.einsum("ij,i->ij", x, x[0])

    assert sizes(ter.record(function, jnp.ones((8, 8))), "dtype", "out_dtype", "tf32") == [
        (8, 8, 8, 1, "bf16", "f32", None),
        (8, 8, 8, 1, "f32", "f32", None),
        (8, 8, 8, 1, "f32", "f32", False),
    ]
