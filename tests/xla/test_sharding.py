"""Right results on every kind of mesh, over four CPU devices."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib.xla_client import HloSharding, OpSharding

import te_runtime as ter
from te_runtime.xla.sharding import _spec_on
from tests.xla.support import assert_equal, integers, lossless_quantizer, permutation, wide

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
MESHES = {"auto": AUTO, "explicit": EXPLICIT, "mixed": (AxisType.Explicit, AxisType.Auto)}


def make_mesh(axis_types):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=jax.devices("cpu")[:4])


@pytest.fixture(params=MESHES)
def mesh(request):
    return make_mesh(MESHES[request.param])


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def test_sharded_operands(mesh, route):
    x, w, bias = integers(0, (4, 8)), integers(1, (8, 6)), integers(2, (6,))
    arrays = put(mesh, x, "a", "b"), put(mesh, w, "b"), put(mesh, bias, "a")
    expected = wide(x) @ wide(w) + wide(bias)
    assert_equal(ter.gemm(*arrays), expected)
    with jax.set_mesh(mesh):
        assert_equal(jax.jit(lambda *arrays: ter.gemm(*arrays) + 1)(*arrays), expected + 1)


def test_bias_is_added_once_when_k_is_split_four_ways(mesh):
    x, w = put(mesh, jnp.zeros((4, 8)), None, ("a", "b")), put(mesh, jnp.ones((8, 6)), ("a", "b"))
    assert_equal(jax.jit(ter.gemm)(x, w, np.ones(6, np.float32)), np.ones((4, 6)))


def test_amax_covers_every_shard(mesh):
    x = integers(0, (4, 8)).at[3, 7].set(64)
    t = jax.jit(ter.quantize)(put(mesh, x, "a", "b"), lossless_quantizer())
    assert t.amax.item() == 64
    assert_equal(t.dequantize(), wide(x))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, 0)], ids=str)
def test_vmap_over_a_sharded_axis(mesh, axes):
    arrays = integers(0, (2, 4, 8)), integers(1, (2, 8, 6)), integers(2, (2, 6))
    arrays = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    x, w, bias = map(wide, arrays)
    arrays = [x if a is None else put(mesh, x, "a") for x, a in zip(arrays, axes, strict=True)]
    products, expected = jax.jit(jax.vmap(ter.gemm, axes)), x @ w + bias[..., None, :]
    assert_equal(products(*arrays), expected)
    with jax.set_mesh(mesh):
        assert_equal(products(*arrays), expected)


def test_shard_map_with_a_scan_carry(device, route):
    devices = jax.devices(device)[:4]
    mesh = jax.make_mesh((len(devices),), ("a",), devices=devices)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), check_vma=True)
    def cube(x, w):
        return jax.lax.scan(lambda x, _: (ter.gemm(x, w), None), x, length=3)[0]

    x, w = integers(0, (12, 8)), permutation(1, 8)
    result = cube(put(mesh, x, "a"), put(mesh, w))
    assert_equal(result, wide(x) @ np.linalg.matrix_power(wide(w), 3))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_share_one_amax_only_where_shard_map_tracks_them(route, check_vma):
    mesh = make_mesh(EXPLICIT)
    specs = {"in_specs": (P("a", "b"), P("b")), "out_specs": (P("a"), P("a", "b"))}

    @jax.jit
    @jax.shard_map(mesh=mesh, check_vma=check_vma, **specs)
    def product(x, w):
        x, w = (ter.quantize(array, lossless_quantizer()) for array in (x, w))
        return jax.lax.psum(ter.gemm(x, w), "b"), x.amax.reshape(1, 1)

    x, w = integers(0, (4, 8)).at[3, 7].set(64), integers(1, (8, 6))
    y, amax = product(put(mesh, x, "a", "b"), put(mesh, w, "b"))
    assert_equal(y, wide(x) @ wide(w))
    assert amax.tolist() == ([[64, 64], [64, 64]] if check_vma else [[2, 2], [2, 64]])


def test_a_varying_product_cannot_pass_for_a_replicated_one():
    mesh = make_mesh(EXPLICIT)
    product = jax.shard_map(ter.gemm, mesh=mesh, in_specs=(P(), P(None, "a")), out_specs=P())
    with pytest.raises(ValueError, match="out_specs"):
        product(put(mesh, integers(0, (4, 8))), put(mesh, integers(1, (8, 6)), None, "a"))


@pytest.mark.parametrize("axis_types", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_partly_manual_shard_map(axis_types):
    mesh = make_mesh(axis_types)
    specs = {"in_specs": (P("a"), P()), "out_specs": P("a"), "axis_names": {"a"}}
    x, w = integers(0, (4, 8)), integers(1, (8, 6))
    product = jax.jit(jax.shard_map(ter.gemm, mesh=mesh, **specs))
    assert_equal(product(put(mesh, x, "a", "b"), put(mesh, w, "b")), wide(x) @ wide(w))


@pytest.mark.parametrize(
    ("order", "spec"), [((1, 2, 0), P("b")), ((0, 1, 2), P()), ((0, 2, 1), P()), ((1, 0, 2), P())]
)
def test_an_operand_on_part_of_a_mesh_axis_is_gathered(order, spec):
    chosen = HloSharding.iota_tile((4, 1, 2), (2, 2, 2), order, [OpSharding.Type.REPLICATED])
    sharding = SimpleNamespace(_to_xla_hlo_sharding=lambda _: chosen)
    argument = SimpleNamespace(sharding=sharding, ndim=2)
    assert _spec_on(AbstractMesh((2, 4), ("a", "b")), argument) == spec
