"""Fused epilogues beside PyTorch's product and a compiled kernel. Weights are [N, K]."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import te_runtime as ter
from peers.dense import SHAPES
from peers.support import check, normal, report
from te_runtime.benchmark.peers.pytorch import microseconds

_SWIGLU_SHAPES = ((8192, 14336, 4096), (16384, 3072, 1024), (16384, 5632, 2048))  # M, I, K
_plan = partial(ter.plan_gemm, contracting_dims=(1, 1))


def _swiglu(acc: Any) -> Any:
    gate, up = np.split(acc, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


@torch.compile(dynamic=False)
def compiled_swiglu(h: torch.Tensor) -> torch.Tensor:
    gate, up = h.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _residual(acc: Any, skip: Any) -> Any:
    return np.tanh(acc) + skip


def _mm(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch.mm(x, w.T)


def swiglu() -> None:
    rows = {}
    for m, i, k in _SWIGLU_SHAPES:
        operands = normal(m, k), normal(2 * i, k) * k**-0.5
        calls: dict[str, Callable[..., Any]] = {
            "mm, then compiled": lambda x, w: compiled_swiglu(_mm(x, w)),
            "built-in": _plan(*operands, activation="swiglu"),
            "user's": _plan(*operands, epilogue=_swiglu),
        }
        expected, *results = (call(*operands) for call in calls.values())
        for result in results:
            check(result, expected, 1e-2)
        rows[m, i, k] = microseconds(calls | {"mm alone": _mm}, [operands])
    report("SwiGLU", rows)


def residual() -> None:
    rows, slowest = {}, 0.0
    for m, n, k in SHAPES[:5]:
        operands, skip = (normal(m, k), normal(n, k) * k**-0.5), normal(m, n)
        start = time.perf_counter()
        plan = _plan(*operands, epilogue=_residual, epilogue_args=(skip,))
        slowest = max(slowest, time.perf_counter() - start)
        fused = partial(plan, epilogue_args=(skip,))
        check(fused(*operands), _mm(*operands).float().tanh() + skip, 5e-3)
        rows[m, n, k] = microseconds({"mm alone": _mm, "fused": fused}, [operands])
    report("tanh and residual", rows)
    print(f"The slowest plan, which compiled the kernel, took {slowest:.1f} s.")
