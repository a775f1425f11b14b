import jax
import pytest

import te_runtime as ter
from te_runtime.core.options import JAX_ROUTES


@pytest.fixture(autouse=True)
def jax_device(request):
    """JAX's default device: the one that a test's `device` or `gpu` mark names, else the CPU."""
    chosen = jax.devices("cuda" if request.node.get_closest_marker("gpu") else "cpu")[0]
    with jax.default_device(chosen):
        yield chosen


@pytest.fixture(params=JAX_ROUTES)
def route(request):
    with ter.options(jax_route=request.param):
        yield request.param


@pytest.fixture
def shim():
    from te_runtime.xla import shim

    assert shim.SHIM, shim.REFUSAL
    return shim
