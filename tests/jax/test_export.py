"""Quantizers and scaled tensors as the arguments and the results of a serialized program."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_runtime as ter
from tests.fresh_process import run_python
from tests.jax.layers import assert_near, draw, terj

pytest.importorskip("flatbuffers")
create = ter.QuantizerSet.create


def serialized(function, *arguments):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("te_runtime")]
    return jax.export.export(jax.jit(function), disabled_checks=allowed)(*arguments).serialize()


def layer(x, kernel, quantizers):
    return terj.dense(x, kernel, quantizer_set=quantizers)


def step(x, kernel, quantizers):
    y, seen = jax.value_and_grad(lambda q: layer(x, kernel, q).sum())(quantizers)
    return y, terj.update_quantizers(quantizers, seen)


@pytest.mark.parametrize("mode", ["delayed", "block_2d", "mxfp8", "nvfp4", "groupwise"])
@pytest.mark.parametrize("kind", ["frozen", "prequantized"])
def test_kernels_and_sets(device, mode, kind):
    (x, kernel), recipe = map(jnp.asarray, draw((16, 128), (128, 32))), create(mode)
    if kind == "frozen" or mode == "groupwise":
        kernel = ter.quantize(kernel, recipe.kernel, usage="rhs")
    else:
        kernel = terj.prequantize(kernel, recipe)
    program = jax.export.deserialize(serialized(layer, x, kernel, recipe))
    assert_near(program.call(x, kernel, recipe), layer(x, kernel, recipe), 0)


def test_a_scaled_result_and_another_recipe():
    x, q = jnp.asarray(draw((16, 32))[0]), ter.Quantizer("e4m3", "delayed", scale=4.0, margin=1)
    program = jax.export.deserialize(serialized(ter.quantize, x, q))
    assert_near(program.call(x, q).dequantize(), ter.quantize(x, q).dequantize(), 0)
    with pytest.raises(ValueError, match="pytree structure"):
        program.call(x, ter.Quantizer("e5m2", "delayed", scale=4.0, margin=1))


def test_a_later_format_asks_for_an_upgrade():
    blob = serialized(layer, *draw((16, 16), (16, 16)), create("delayed"))
    later = blob.replace(b'{"format": 1, "_q_dtype"', b'{"format": 9, "_q_dtype"')
    with pytest.raises(ter.UnsupportedError, match="newer te_runtime"):
        jax.export.deserialize(later)


@pytest.mark.slow
def test_delayed_state_advances_in_another_process(tmp_path):
    arguments = np.full((16, 16), 2, np.float32), np.ones((16, 16), np.float32), create("delayed")
    (tmp_path / "step").write_bytes(pickle.dumps((serialized(step, *arguments), arguments)))
    code = """
        import pathlib, pickle, sys
        import jax, te_runtime.jax
        blob, arguments = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        y, quantizers = jax.export.deserialize(blob).call(*arguments)
        print(round(float(y)), quantizers.x.scale[0])
    """
    assert run_python(code, tmp_path / "step", JAX_PLATFORMS="cpu").stdout == "8192 224.0\n"
