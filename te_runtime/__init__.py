"""Transformer Engine's GEMM layer for NumPy, CuPy, PyTorch and JAX arrays.

The names in `__all__`, here and in `te_runtime.jax` and `te_runtime.torch`, are the public
interface. Importing this package loads no CUDA library and no framework, and each function loads
on first use.
"""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from te_runtime.core.errors import CudaError, UnsupportedError
from te_runtime.core.options import options
from te_runtime.core.scaling import ScalingMode, TensorUsage

if _TYPE_CHECKING:
    from te_runtime.api.convert import asarray, to_numpy
    from te_runtime.api.distributed.collective import (
        all_gather_gemm,
        gemm_reduce_scatter,
        plan_all_gather_gemm,
        plan_gemm_reduce_scatter,
    )
    from te_runtime.api.distributed.communicator import Communicator
    from te_runtime.api.distributed.launch import launch
    from te_runtime.api.gemm import gemm, plan_gemm
    from te_runtime.api.grouped import grouped_gemm, plan_grouped_gemm
    from te_runtime.api.quantize import normalize, quantize
    from te_runtime.api.quantizer import Quantizer, QuantizerSet
    from te_runtime.api.route import route
    from te_runtime.api.scaled_tensor import ScaledTensor
    from te_runtime.api.shape import Shape
    from te_runtime.arrays.tensor import Tensor
    from te_runtime.benchmark.calls import Calls
    from te_runtime.benchmark.recording import record
    from te_runtime.benchmark.report import bench
    from te_runtime.benchmark.results import Sweep
    from te_runtime.benchmark.sweeps import sweep
    from te_runtime.checkpoints.load import load_checkpoint
    from te_runtime.layers.eager import moe

__version__ = "0.1.0"

# Without it, our NCCL calls can deadlock beside XLA's or PyTorch's. NCCL reads it only once, at
# its first use by any library, which may come before our first communicator.
_os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

__all__ = [
    "Calls",
    "Communicator",
    "CudaError",
    "Quantizer",
    "QuantizerSet",
    "ScaledTensor",
    "ScalingMode",
    "Shape",
    "Sweep",
    "Tensor",
    "TensorUsage",
    "UnsupportedError",
    "all_gather_gemm",
    "asarray",
    "bench",
    "gemm",
    "gemm_reduce_scatter",
    "grouped_gemm",
    "launch",
    "load_checkpoint",
    "moe",
    "normalize",
    "options",
    "plan_all_gather_gemm",
    "plan_gemm",
    "plan_gemm_reduce_scatter",
    "plan_grouped_gemm",
    "quantize",
    "record",
    "route",
    "sweep",
    "to_numpy",
]

_ON_FIRST_USE = {
    "Calls": "benchmark.calls",
    "Communicator": "api.distributed.communicator",
    "Quantizer": "api.quantizer",
    "QuantizerSet": "api.quantizer",
    "ScaledTensor": "api.scaled_tensor",
    "Shape": "api.shape",
    "Sweep": "benchmark.results",
    "Tensor": "arrays.tensor",
    "all_gather_gemm": "api.distributed.collective",
    "asarray": "api.convert",
    "bench": "benchmark.report",
    "gemm": "api.gemm",
    "gemm_reduce_scatter": "api.distributed.collective",
    "grouped_gemm": "api.grouped",
    "launch": "api.distributed.launch",
    "load_checkpoint": "checkpoints.load",
    "moe": "layers.eager",
    "normalize": "api.quantize",
    "plan_all_gather_gemm": "api.distributed.collective",
    "plan_gemm": "api.gemm",
    "plan_gemm_reduce_scatter": "api.distributed.collective",
    "plan_grouped_gemm": "api.grouped",
    "quantize": "api.quantize",
    "record": "benchmark.recording",
    "route": "api.route",
    "sweep": "benchmark.sweeps",
    "to_numpy": "api.convert",
}

if not _TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})
