"""The hardware and library versions that a sweep is saved with."""

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib import metadata

import te_runtime
from te_bindings import cublaslt, driver, nccl
from te_runtime.api import dispatch
from te_runtime.benchmark.row import Run
from te_runtime.core.errors import CudaError, UnsupportedError
from te_runtime.core.options import Options, current_options
from te_runtime.executors import nvrtc
from te_runtime.executors.device import Device, gpu_refusal
from te_runtime.plans.prepare import Target


def _dotted(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


GPU_VERSIONS: dict[str, Callable[[], str]] = {
    "driver": lambda: f"CUDA {driver.version() // 1000}.{driver.version() % 1000 // 10}",
    "cuBLASLt": lambda: _dotted(cublaslt.version()),
    "NCCL": lambda: _dotted(nccl.version()),
    "NVRTC": lambda: ".".join(map(str, nvrtc.version())),
    "CuPy": lambda: str(nvrtc.import_cupy().__version__),
}


def _changed_options() -> str:
    now, usual = current_options()._asdict(), Options()._asdict()
    names = ("strict", "tf32", "batch_invariant", "sm_count", "workspace_bytes")
    return ", ".join(f"{name}={now[name]}" for name in names if now[name] != usual[name])


def describe_run(target: Target, communicates: bool) -> Run:
    finders: dict[str, Callable[[], str]] = {
        "te_runtime": lambda: te_runtime.__version__,
        "python": platform.python_version,
        "system": platform.platform,
        **{name: partial(metadata.version, name) for name in ("numpy", "jax", "jaxlib", "torch")},
    }
    if isinstance(target, Device):
        finders |= {n.lower(): f for n, f in GPU_VERSIONS.items() if communicates or n != "NCCL"}
    versions = {}
    for name, find in finders.items():
        with suppress(metadata.PackageNotFoundError, UnsupportedError, CudaError):
            versions[name] = find()
    arch, now = dispatch.arch_of(target).name, datetime.now(UTC).isoformat(timespec="seconds")
    run = Run("cpu", arch, now, versions=versions, options=_changed_options())
    if isinstance(target, Device):
        return replace(run, device=target.name)
    return replace(run, why_not_gpu=gpu_refusal() or "an arch to plan for was given")
