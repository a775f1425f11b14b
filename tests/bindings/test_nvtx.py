"""NVTX ranges, as a profiler sees them. A small tool of our own stands for the profiler."""

import subprocess

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.executors import nvtx
from tests.fresh_process import run_python

# The numbers are those of nvtxTypes.h: the table of callbacks, the core module, and two calls.
TOOL = """
#include <stdio.h>
static int Push(const char* name) { return printf("push %s\\n", name), fflush(stdout), 5; }
static int Pop() { return puts("pop"), fflush(stdout), 5; }
struct Callbacks { size_t size; int (*table_of)(int, void****, unsigned*); };
extern "C" int InitializeInjectionNvtx2(const Callbacks* (*export_table)(unsigned)) {
  void*** table;
  unsigned size;
  export_table(1)->table_of(1, &table, &size);
  *table[9] = (void*)Push;
  *table[11] = (void*)Pop;
  return 1;
}
"""
PROGRAM = """
import sys
import jax
import numpy as np
import te_runtime as ter

device = sys.argv[1]
x = ter.asarray(np.ones((8, 16), np.float32), device=device)
ter.gemm(x, x, None, (1, 1))
ter.plan_gemm(x, x, None, (0, 0))(x, x)
for size, route in enumerate(["ffi", "buffer_callback"], 2):
    y = jax.device_put(np.ones((size, size), np.float32), jax.devices(device)[0])
    with ter.options(jax_route=route):
        assert (np.asarray(jax.jit(ter.gemm)(y, y)) == size).all()
"""


def test_a_profiler_sees_each_call_by_name(device, tmp_path):
    pytest.importorskip("cupy")
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tool := tmp_path / "tool.so"]
    subprocess.run(command, input=TOOL, text=True, check=True)
    environment = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
    process = run_python(PROGRAM, device, NVTX_INJECTION64_PATH=str(tool), **environment)
    lines = process.stdout.splitlines()
    ours = [line for line in lines if line.startswith("push te_runtime")]
    shapes = "8, 16", "8, 16", "2, 2", "3, 3"
    assert ours == [f"push te_runtime.gemm(lhs=f32[{it}], rhs=f32[{it}])" for it in shapes]
    if device == "cpu":  # on a GPU, other libraries have ranges too
        assert lines[1::2] == ["pop"] * 4


def test_without_a_profiler_a_call_is_the_plans_own():
    x = np.ones((8, 8), np.float32)
    plan = ter.plan_gemm(x, x)
    plan(x, x, out=x.copy())
    assert (plan._latest_plain[1]._run == plan._executable.run) != nvtx.has_tool()


def test_without_cupy_a_profiled_program_runs_and_warns():
    code = """
        import sys
        import numpy as np
        sys.modules["cupy_backends"] = None
        import te_runtime as ter
        print(ter.gemm(np.ones((2, 2), "f"), np.ones((2, 2), "f")).sum())
    """
    process = run_python(code, NVTX_INJECTION64_PATH="tool.so")
    assert process.stdout == "8.0\n" and "will not name te_runtime's calls" in process.stderr
