"""What importing loads, and what happens when a library is missing."""

import ctypes
import json
import re
from pathlib import Path

import pytest

import te_runtime as ter
from te_bindings import cublaslt
from te_bindings.library import Library, load_nvidia_library
from te_runtime.executors.device import check_cublaslt
from tests.fresh_process import run_python


def test_importing_and_a_cpu_product_load_no_cuda_library_and_no_framework():
    code = """
        import re, sys
        import numpy as np, te_runtime as ter

        x = np.ones((4, 4), np.float32)
        assert ter.gemm(ter.quantize(x, ter.Quantizer("e4m3", "current")), x).shape == (4, 4)
        print(*{"jax", "jaxlib", "cupy", "torch"} & sys.modules.keys())
        print(*set(re.findall("lib(?:cuda|cublas|nvrtc|nccl).*", open("/proc/self/maps").read())))
    """
    assert run_python(code).stdout.split() == []


def test_without_cupy_the_cpu_works_and_the_gpu_says_what_is_missing():
    code = """
        import sys
        sys.modules["cupy"] = None
        import te_runtime as ter
        from te_bindings import driver

        driver.device_count = lambda: 1
        x = ter.asarray([[1.0, 2.0], [3.0, 4.0]], "f32")
        print(type(x).__module__, ter.gemm(x, x).sum())
        try:
            ter.asarray(x, device="cuda")
        except ter.UnsupportedError as error:
            print(error)
    """
    result, refusal = run_python(code).stdout.splitlines()
    assert result == "numpy 54.0"
    assert "CuPy" in refusal
    assert "cu12 or cu13 extra" in refusal


def test_a_missing_symbol_is_named_and_spoils_no_other():
    signatures = {"abs": [ctypes.c_int], "added_later": []}
    library = Library("C library", lambda: ctypes.CDLL("libc.so.6"), signatures, str)
    with pytest.raises(ter.UnsupportedError, match="no symbol added_later; install a newer C lib"):
        library.call("added_later")
    assert library.status("abs", -3) == 3


def test_a_missing_library_names_the_extras(monkeypatch):
    from cuda import pathfinder

    def find_nothing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", find_nothing)
    with pytest.raises(ter.UnsupportedError, match=r"libcublasLt.*cu12 or cu13 extra"):
        load_nvidia_library("cublasLt")


def test_an_old_cublaslt_is_refused(monkeypatch):
    monkeypatch.setattr(cublaslt, "version", lambda: 120804)
    monkeypatch.setattr(Library, "path", "libcublasLt.so.12")
    with pytest.raises(ter.UnsupportedError, match=r"is cuBLASLt 120804.*upgrade"):
        check_cublaslt()


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["ter jax cupy", "jax cupy ter", "cupy ter jax"])
def test_one_cublaslt_whichever_library_comes_first(order):
    code = r"""
        import json, re, sys
        import numpy as np

        ones = np.ones((64, 64), np.float32)
        for name in sys.argv[1:]:
            if name == "ter":
                import te_runtime as ter
                x = ter.asarray(ones, device="cuda")
                product = ter.gemm(x, x).get()
            elif name == "jax":
                import jax
                x = jax.device_put(ones, jax.devices("cuda")[0])
                product = np.asarray(x @ x)
            else:
                import cupy
                x = cupy.asarray(ones)
                product = x.dot(x).get()
            assert (product == 64).all(), name

        from te_bindings import cublaslt
        mapped = set(re.findall(r"/\S*libcublasLt\S*", open("/proc/self/maps").read()))
        print(json.dumps([cublaslt.library.path, *mapped]))
    """
    process = run_python(code, *order.split(), XLA_FLAGS="--xla_gpu_autotune_level=0")
    ours, *mapped = (Path(path).resolve() for path in json.loads(process.stdout.splitlines()[-1]))
    assert mapped == [ours]


def test_every_public_name_loads():
    assert all(getattr(ter, name) for name in ter.__all__)
    assert set(ter.__all__) <= set(dir(ter))


def test_importing_the_jax_package_registers_every_operation_of_an_exported_program():
    pytest.importorskip("jax")
    code = "import te_runtime.jax; from te_runtime.plans.spec import Op; print(*Op.kinds)"
    sources = "".join(path.read_text() for path in Path(ter.__file__).parent.rglob("*.py"))
    assert set(run_python(code).stdout.split()) == set(re.findall(r'kind="(\w+)"\s*\):', sources))


def test_the_pytorch_adapter_names_its_extra():
    run_python(
        """
        import sys
        import pytest

        sys.modules["torch"] = None
        with pytest.raises(ModuleNotFoundError, match=r"te-runtime\\[torch\\]"):
            import te_runtime.torch
        """
    )
