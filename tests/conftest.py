"""One suite for both executors: a test that takes `device` runs on the CPU and on a GPU."""

import os

# Both must be set before JAX starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import pytest
from hypothesis import HealthCheck, settings

from te_runtime.executors.device import gpu_refusal
from tests.order import slow_first
from tests.support import poisoned_gpu_memory

# Compiling tiny programs takes most of the JAX tests' time.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if gpu_refusal()
    else "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if workers := getattr(config, "workerinput", {}).get("workercount"):
        items[:] = slow_first(items, workers)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := gpu_refusal()):
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep the user's tunings out of the tests. Workers of one run share compiled code."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TE_RUNTIME_CACHE", str(shared / "cache"))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with poisoned_gpu_memory():
            yield "cuda"
