"""`ter.moe`."""

import ml_dtypes
import numpy as np
import pytest

import te_runtime as ter
from te_runtime.api import dispatch
from te_runtime.ops.moe.sort import Sort
from tests.ops.epilogues.support import clamped_swiglu
from tests.ops.moe.mixture import Case, assert_near, case, reference
from tests.support import codes

BF16 = ml_dtypes.bfloat16


def moe(given, device="cpu", **options):
    arrays = (ter.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in given)
    return ter.to_numpy(ter.moe(*arrays, **options))


@pytest.mark.parametrize(
    "shape",
    [
        (0, 64, 32, 4, 2),
        (1, 64, 32, 4, 2),
        (700, 136, 72, 3, 2),
        (33, 64, 16, 512, 10),
        (20, 2880, 200, 2, 4),
        (50, 21, 13, 3, 1),
        (300, 64, 1600, 2, 2),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_edges(device, shape, transposed):
    given = case(*shape, biases=transposed, dtype=BF16)
    result = moe(given.transposed() if transposed else given, device, transpose_kernels=transposed)
    assert result.dtype == BF16
    assert_near(result, reference(given), 8e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("activation", "lanes"), [(clamped_swiglu, 2), (np.tanh, 1)])
def test_dtypes_and_functions(device, dtype, activation, lanes):
    given = case(90, 64, 40, 4, 3, biases=True, lanes=lanes, dtype=dtype)
    assert_near(moe(given, device, activation=activation), reference(given, activation), 2e-3)


@pytest.mark.parametrize(
    "mode", ["delayed", "current", "rowwise", "block_1d", "block_2d", "mxfp8", "nvfp4"]
)
def test_quantized_edges(device, mode):
    given = case(300, 272, 144, 3, 2, biases=True, dtype=BF16)
    sets = ter.QuantizerSet.create(mode, n_groups=3)
    result = moe(given, device, quantizer_sets=(sets, sets))
    assert_near(result, reference(given), 0.2 if mode == "nvfp4" else 0.05)


@pytest.mark.parametrize("hidden", [192, 256])
def test_gate_and_up_take_their_own_block_scales(device, hidden):
    """With no cast after it, the activation stays in the product."""
    given = case(300, 256, hidden, 2, 2, dtype=BF16)
    factors = 2.0 ** (np.arange(2 * hidden) // 128 - 1)
    given = given._replace(kernel_1=(given.kernel_1 * factors).astype(BF16))
    sets = ter.QuantizerSet.create("block_2d"), None
    assert_near(moe(given, device, quantizer_sets=sets), reference(given), 0.1)


@pytest.mark.parametrize(("activation", "lanes"), [(clamped_swiglu, 2), (np.cos, 1)])
def test_a_promoted_products_activation_runs_in_the_cast(device, monkeypatch, activation, lanes):
    given, seen, apply = case(150, 144, 141, 3, 2, lanes=lanes, dtype=BF16), [], dispatch.apply
    monkeypatch.setattr(dispatch, "apply", lambda *call: seen.extend(call[1]) or apply(*call))
    sets = (ter.QuantizerSet.create("block_2d"),) * 2
    result = moe(given, device, activation=activation, quantizer_sets=sets)
    assert "row_factors" in seen
    assert_near(result, reference(given, activation), 0.08)


def test_kernels_that_are_quantized_already(device):
    given = case(40, 128, 128, 3, 2, dtype=BF16)
    sets = ter.QuantizerSet.create("block_2d", n_groups=3)
    arrays = [ter.asarray(x, device=device) for x in given[:5]]
    frozen = (ter.quantize(kernel, sets.kernel, usage="rhs") for kernel in arrays[3:])
    result = ter.moe(*arrays[:3], *frozen, quantizer_sets=(sets, sets))
    assert (codes(result) == codes(ter.moe(*arrays, quantizer_sets=(sets, sets)))).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100"])
@pytest.mark.parametrize("mode", ["none", "rowwise", "mxfp8"])
def test_other_gpus(arch, mode):
    given = case(40, 64, 32, 3, 2, biases=True, dtype=BF16)
    sets = None if arch == "sm_80" else ter.QuantizerSet.create(mode)
    with ter.options(arch=arch):
        assert_near(moe(given, quantizer_sets=(sets, sets)), reference(given), 0.08)


@pytest.mark.parametrize(("choices", "groups"), [(0, 3), (31, 1), (4097, 130), (70000, 4096)])
def test_the_sort_is_stable_at_its_edges(device, choices, groups):
    ids = np.random.default_rng(0).integers(0, groups + 9, (choices, 1))
    ids[:2] = [[np.iinfo(np.int64).min], [2**32 + 5]][: len(ids)] or 0
    arrays = {"experts": ids, "weights": np.ones(ids.shape, "f"), "group_offset": np.array([5])}
    rows = dispatch.apply(
        Sort(groups), {n: ter.asarray(x, device=device) for n, x in arrays.items()}
    )
    local = [token for token in range(choices) if 5 <= ids[token, 0] < 5 + groups]
    expected = sorted(local, key=lambda token: ids[token, 0])
    tokens, places = (ter.to_numpy(rows[name]).ravel() for name in ("tokens", "places"))
    assert tokens[: len(local)].tolist() == expected and sorted(tokens) == [*range(choices)]
    assert (places[expected] == range(len(local))).all() and (places >= 0).sum() == len(local)
    sizes = np.bincount(ids[local, 0] - 5, minlength=groups)
    assert (ter.to_numpy(rows["group_sizes"]) == sizes).all()


def multiples(factors, dtype):
    """Experts that multiply a positive x of one feature."""
    return np.ones((len(factors), 1, 1), dtype), np.array(factors, dtype).reshape(-1, 1, 1)


@pytest.mark.parametrize(("ids", "offset"), [([[1, -1], [-1, -1]], None), ([[5, 6], [3, 0]], 4)])
def test_an_id_of_no_local_expert_adds_nothing(device, ids, offset):
    x, *kernels = (
        ter.asarray(a, "f32", device) for a in (np.ones((2, 1)), *multiples([1, 2], "f"))
    )
    y = ter.moe(x, ids, [[0.5] * 2] * 2, *kernels, activation="relu", group_offset=offset)
    assert ter.to_numpy(y).tolist() == [[1], [0]]


def test_the_sum_is_float32(device):
    choices = np.arange(5, dtype=np.int32)[None], np.ones((1, 5), "f")
    given = np.ones((1, 1), BF16), *choices, *multiples([256, 1, 1, 1, 1], BF16)
    assert moe(given, device, activation="relu").item() == 260


def test_all_tokens_on_one_expert_and_leading_axes(device):
    given = case(600, 64, 32, 4, 2, dtype=BF16)
    given = given._replace(experts=np.full_like(given.experts, 2))
    batched = Case(*(x.reshape(3, 200, -1) for x in given[:3]), *given[3:])
    assert_near(moe(batched, device), reference(given).reshape(3, 200, 64), 5e-3)


@pytest.mark.parametrize("mode", ["none", "block_2d"])
def test_a_token_depends_on_no_other(device, mode):
    given, sets = case(400, 128, 128, 3, 2, dtype=BF16), (ter.QuantizerSet.create(mode),) * 2
    given.x[9] = np.nan
    with ter.options(batch_invariant=True):
        whole = moe(given, device, quantizer_sets=sets)
        few = moe((*(x[:7] for x in given[:3]), *given[3:]), device, quantizer_sets=sets)
    assert (codes(whole[:7]) == codes(few)).all()
    assert np.isfinite(np.delete(whole, 9, 0).astype("f")).all()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["none", "delayed"])
def test_a_graph_replays_while_the_routing_changes(mode):
    import cupy

    given, rng = case(256, 128, 64, 8, 2, dtype=BF16), np.random.default_rng(1)
    x, _, _, *kernels = (ter.asarray(array, device="cuda") for array in given[:5])
    sets = (ter.QuantizerSet.create(mode, n_groups=8),) * 2
    logits = cupy.zeros((256, 8), "f")

    def layer():
        return ter.moe(x, *ter.route(logits, 2), *kernels, quantizer_sets=sets)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        layer()
        stream.begin_capture()
        y = layer()
        graph = stream.end_capture()
        for skew in (0, 5):
            logits.set((rng.standard_normal((256, 8)) + skew * np.arange(8)).astype("f"))
            graph.launch(stream)
            assert (codes(y) == codes(layer())).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"weights": np.ones((6, 3), "f")}, {}, r"experts \(6, 2\) and weights \(6, 3\)"),
        ({"x": np.ones((5, 16), "f")}, {}, r"x has shape \(5, 16\)"),
        ({"x": np.ones((6, 16))}, {}, "x's dtype"),
        ({"experts": np.ones((6, 2), "f")}, {}, "experts has dtype float32"),
        ({"kernel_1": np.ones((16, 16), "f")}, {}, "three axes"),
        ({"kernel_1": np.ones((3, 16, 15), "f")}, {}, "there are 15"),
        ({"kernel_2": np.ones((2, 8, 16), "f")}, {}, r"kernel_2 has shape \(2, 8, 16\)"),
        ({"bias_2": np.ones(16, "f")}, {}, r"bias_2 .* must have \(3, 16\)"),
        ({}, {"transpose_kernels": True}, "transpose_kernels is True"),
        ({}, {"activation": "gelu"}, "makes 16 columns"),
        ({}, {"activation": None}, "pass one of"),
        (
            {"kernel_1": ter.quantize(np.ones((3, 16, 16), "f"), ter.Quantizer("e4m3", "current"))},
            {},
            "quantized as one matrix",
        ),
        ({}, {"group_offset": -1}, "group_offset is -1"),
        ({}, {"quantizer_sets": ter.QuantizerSet()}, "must be a pair"),
    ],
)
def test_errors(changes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe(case(6, 16, 8, 3, 2)._replace(**changes), **options)
