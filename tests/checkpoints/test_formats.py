"""Each format's weights have the right values, and the products and layers take them."""

import json

import numpy as np
import pytest

import te_runtime as ter
from tests.checkpoints import support
from tests.checkpoints.support import CASES, Case, draw, write

MAIN = ["fp8-block", "ct-fp8-channel", "ct-mxfp4", "modelopt-nvfp4", "gptq-desc-act", "awq"]


def values_of(tensor):
    return ter.to_numpy(tensor).astype(float)


@pytest.mark.parametrize("name", CASES)
def test_values(name, tmp_path):
    case = CASES[name]()
    tensors = ter.load_checkpoint(write(tmp_path, case, sharded=True))
    assert list(tensors) == ["proj.weight"]
    weight = tensors["proj.weight"]
    np.testing.assert_array_equal(values_of(weight), case.values)
    assert weight.nbytes < 1.1 * sum(part.nbytes for part in case.parts.values())


@pytest.mark.parametrize("name", MAIN)
def test_a_product(name, tmp_path, device):
    case = CASES[name]()
    weight = ter.load_checkpoint(write(tmp_path, case), device=device)["proj.weight"]
    x = draw(-3, 4, 5, case.values.shape[1])
    with ter.options(strict=True):  # so the kernel decodes it
        y = ter.gemm(ter.asarray(x, "bf16", device), weight, None, (1, 1), out_dtype="f32")
    np.testing.assert_allclose(values_of(y), x @ case.values.T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_columns_that_are_sorted_by_group(bits, tmp_path, device):
    case = support.gptq(bits=bits, desc_act=True)
    weight = ter.load_checkpoint(write(tmp_path, case), device=device)["proj.weight"]
    assert weight.group_index is None and weight.positions.shape == (104,)
    np.testing.assert_array_equal(values_of(weight.T), case.values.T)
    parts = {"packed": bits == 4, "zero_points": weight.zero_points, "group_size": 32}
    parts |= {"positions": weight.positions, "dq_dtype": weight.dq_dtype}
    again = ter.ScaledTensor(weight.data, weight.scale_inv, "groupwise", **parts)
    np.testing.assert_array_equal(values_of(again), case.values)
    x, dy = draw(-3, 4, 2, 3, 104), draw(-3, 4, 5, 24)
    y = ter.gemm(ter.asarray(x, "f16", device), weight.T, out_dtype="f32")
    np.testing.assert_allclose(values_of(y), x @ case.values.T, rtol=1e-5, atol=1e-5)
    dx = ter.gemm(ter.asarray(dy, "f16", device), weight, out_dtype="f32")
    np.testing.assert_allclose(values_of(dx), dy @ case.values, rtol=1e-3, atol=1e-3)


def experts(folder, device):
    up, down = support.gpt_oss("gate_up_proj", 3, 64, 96), support.gpt_oss("down_proj", 3, 96, 32)
    bias = {"down_proj_bias": np.ones((3, 96), np.float32)}
    case = Case(up.config, up.parts | down.parts | bias, None)
    tensors = ter.load_checkpoint(write(folder, case), device=device)
    assert list(tensors) == ["proj.down_proj", "proj.down_proj_bias", "proj.gate_up_proj"]
    return (tensors["proj.gate_up_proj"], tensors["proj.down_proj"]), (up.values, down.values)


def mixture_error(y, x, up, down):
    """Token i goes to expert i % 3 alone."""
    chosen = np.arange(len(x)) % 3
    gate, linear = np.split(np.einsum("tk,tnk->tn", x, up[chosen]), 2, axis=1)
    expected = np.einsum("tk,tnk->tn", gate / (1 + np.exp(-gate)) * linear, down[chosen])
    return np.linalg.norm(values_of(y) - expected) / np.linalg.norm(expected)


ROUTES = np.int32(np.arange(6) % 3)[:, None], np.ones((6, 1), np.float32)


def test_gpt_oss_experts(tmp_path, device):
    (up, down), values = experts(tmp_path, device)
    np.testing.assert_array_equal(values_of(up), values[0])
    x = draw(-3, 4, 6, 96) / 8
    rows, sizes = ter.asarray(x, "bf16", device), ter.asarray(np.int32([2, 0, 4]), device=device)
    y = ter.grouped_gemm(rows, up, sizes, transpose_rhs=True, out_dtype="f32")
    expected = np.einsum("tk,tnk->tn", x, values[0][[0, 0, 2, 2, 2, 2]])
    np.testing.assert_allclose(values_of(y), expected, rtol=1e-5, atol=1e-5)
    y = ter.moe(rows, *(ter.asarray(it, device=device) for it in ROUTES), up.T, down.T)
    assert mixture_error(y, x, *values) < 0.02


def test_stacked_nvfp4_has_a_factor_for_each_expert(tmp_path):
    case = support.modelopt_nvfp4(3)
    weight = ter.load_checkpoint(write(tmp_path, case))["proj.weight"]
    np.testing.assert_array_equal(values_of(weight), case.values)


@pytest.mark.parametrize("name", ["fp8-block", "ct-nvfp4", "gptq-desc-act"])
@pytest.mark.parametrize("as_numpy", [False, True])
def test_jax_layers(name, as_numpy, tmp_path, device):
    jax = pytest.importorskip("jax")
    import te_runtime.jax as terj

    case, place = CASES[name](), jax.devices(device)[0]
    tensors = ter.load_checkpoint(write(tmp_path, case), device="cpu" if as_numpy else place)
    weight, x = tensors["proj.weight"], draw(-3, 4, 5, case.values.shape[1])
    assert as_numpy or all(leaf.devices() == {place} for leaf in jax.tree.leaves(weight))
    layer = jax.jit(lambda x, weight: terj.dense(x, weight, None, (1, 1)))
    y = layer(jax.device_put(ter.asarray(x, "bf16", "cpu"), place), weight)
    np.testing.assert_allclose(values_of(y), x @ case.values.T, rtol=2**-8, atol=1e-5)


def test_a_jax_mixture(tmp_path, device):
    jax = pytest.importorskip("jax")
    import te_runtime.jax as terj

    place, x = jax.devices(device)[0], draw(-3, 4, 6, 96) / 8
    (up, down), values = experts(tmp_path, place)
    rows = jax.device_put(ter.asarray(x, "bf16", "cpu"), place)
    assert mixture_error(jax.jit(terj.moe)(rows, *ROUTES, up.T, down.T), x, *values) < 0.02


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [({}, "bfloat16"), ({"torch_dtype": "float16"}, "float16"), ({"dtype": "float32"}, "float32")],
)
def test_weights_dequantize_to_the_models_dtype(stated, dtype, tmp_path):
    case = support.awq()
    config = json.dumps(stated | {"quantization_config": case.config})
    (write(tmp_path, case) / "config.json").write_text(config)
    assert ter.to_numpy(ter.load_checkpoint(tmp_path)["proj.weight"]).dtype == dtype


def test_groups_in_order_need_no_index(tmp_path):
    case = support.gptq(sym=True)
    weight = ter.load_checkpoint(write(tmp_path, case))["proj.weight"]
    assert weight.nbytes == case.parts["qweight"].nbytes + case.parts["scales"].nbytes


def test_zero_points_that_older_releases_left_unpacked(tmp_path):
    case = support.compressed_int(symmetric=False)
    zeros = support.integers(20, 96, 32, 4, False, False, float)[1]
    case.parts["weight_zero_point"] = np.int8(zeros - 8)
    weight = ter.load_checkpoint(write(tmp_path, case))["proj.weight"]
    np.testing.assert_array_equal(values_of(weight), case.values)


def test_biases_and_the_scales_of_activations_keep_their_names(tmp_path):
    case = support.modelopt_nvfp4()
    case.parts.update(bias=np.ones(24, np.float16), input_scale=np.array(2, np.float32))
    tensors = ter.load_checkpoint(write(tmp_path, case), device="cpu")
    assert list(tensors) == ["proj.bias", "proj.input_scale", "proj.weight"]
    assert tensors["proj.input_scale"] == 2


@pytest.mark.parametrize("targets", [["proj"], ["re:.*oj$"], ["Linear"]])
def test_mixed_precision(targets, tmp_path):
    case, other = support.compressed_int(), CASES["ct-fp8-channel"]()
    ours, theirs = (it.config["config_groups"]["group_0"] for it in (case, other))
    case.config["config_groups"] = {"a": theirs, "b": ours | {"targets": targets}}
    case.config["format"] = "mixed-precision"
    case.parts.update({f"inner.{part}": array for part, array in other.parts.items()})
    tensors = ter.load_checkpoint(write(tmp_path, case))
    np.testing.assert_array_equal(values_of(tensors["proj.weight"]), case.values)
    np.testing.assert_array_equal(values_of(tensors["proj.inner.weight"]), other.values)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("awq", "config.json", {"text_config": {"quantization_config": support.awq().config}}),
    ],
)
def test_other_places_for_the_settings(name, file, content, tmp_path):
    case = CASES[name]()
    write(tmp_path, case._replace(config=None))
    (tmp_path / file).write_text(json.dumps(content), encoding="utf-8-sig")
    weight = ter.load_checkpoint(tmp_path / "model.safetensors")["proj.weight"]
    np.testing.assert_array_equal(values_of(weight), case.values)


def test_the_makers_file_adds_to_the_config_but_may_not_contradict_it(tmp_path):
    case = support.gptq(version="gptq_v2")
    side = tmp_path / "quantize_config.json"
    side.write_text(json.dumps({"format": case.config.pop("checkpoint_format")}))
    weight = ter.load_checkpoint(write(tmp_path, case))["proj.weight"]
    np.testing.assert_array_equal(values_of(weight), case.values)
    side.write_text('{"bits": 8}')
    with pytest.raises(ValueError, match=r"bits is 4 and .*quantize_config.json: bits is 8"):
        ter.load_checkpoint(tmp_path)
