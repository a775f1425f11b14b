"""Grouped BF16 GEMM beside torch._grouped_mm, one dense GEMM of equal work, and ragged_dot."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import te_runtime as ter
from peers.method import check, device_copy, microseconds, normal, summary
from te_runtime.benchmark.table import render
from te_runtime.ops.grouped.sizes import typical_sizes

SHAPES = {  # groups, rows, K, N
    "mixtral_up": (8, 16384, 4096, 14336),
    "deepseek_up": (32, 32768, 7168, 4096),
    "deepseek_down": (32, 32768, 2048, 7168),
    "qwen3_up": (128, 65536, 2048, 1536),
    "qwen3_down": (128, 65536, 768, 2048),
    "decode": (64, 1024, 2048, 1536),
}


class Pass(NamedTuple):
    operands: tuple[torch.Tensor, ...]
    options: dict[str, Any]
    peer: Callable[..., torch.Tensor]
    dense: Callable[..., torch.Tensor]
    peer_sizes: torch.Tensor


def passes(groups: int, rows: int, k: int, n: int) -> dict[str, Pass]:
    x, w, dy = normal(rows, k), normal(groups, k, n), normal(rows, n)
    sizes = torch.tensor(typical_sizes(groups, rows), dtype=torch.int32, device="cuda")
    ends = sizes.cumsum(0, dtype=torch.int32)
    aligned = (ends + 8) // 16 * 16  # PyTorch's weight gradient takes no other sizes
    return {
        "forward": Pass(
            (x, w, sizes),
            {},
            lambda *_: torch._grouped_mm(x, w, ends),
            lambda *_: torch.mm(x, w[0]),
            sizes,
        ),
        "dgrad": Pass(
            (dy, w, sizes),
            {"transpose_rhs": True},
            lambda *_: torch._grouped_mm(dy, w.mT, ends),
            lambda *_: torch.mm(dy, w[0].T),
            sizes,
        ),
        "wgrad": Pass(
            (x, dy, sizes),
            {"ragged": "k"},
            lambda *_: torch._grouped_mm(x.T, dy, aligned),
            lambda *_: torch.mm(x.T, dy),
            aligned.diff(prepend=aligned.new_zeros(1)),
        ),
    }


def _checked_plan(case: Pass, **options: Any) -> Any:
    plan = ter.plan_grouped_gemm(*case.operands, **case.options, **options)
    ours, theirs = plan(*case.operands[:2], case.peer_sizes), case.peer()
    if ours.ndim == 3:  # PyTorch need not write an empty group's gradient
        theirs[case.peer_sizes == 0] = 0
    check(ours, theirs, 5e-3)
    return plan


def suite() -> None:
    print("Our sizes are unpadded. PyTorch's wgrad has them rounded to multiples of 16.")
    rows, ratios, slowest_start = [], defaultdict(list), 0.0
    for name, shape in SHAPES.items():
        for label, case in passes(*shape).items():
            start = time.perf_counter()
            ter.plan_grouped_gemm(*case.operands, **case.options)
            slowest_start = max(slowest_start, time.perf_counter() - start)
            candidates = {"torch": case.peer, "ours": _checked_plan(case)}
            if name != "decode":
                candidates["dense"] = case.dense
            elif label != "wgrad":
                candidates["copy"] = device_copy(case.operands[1].nbytes)
            if label == "forward":
                candidates["cublaslt"] = _checked_plan(case, implementation="cublaslt")
            us, noise = microseconds(candidates, [case.operands])
            ratios[label].append(us["torch"] / us["ours"])
            if "cublaslt" in us:
                ratios["cublaslt forward"].append(us["torch"] / us["cublaslt"])
            shares = [
                f"{us[peer] / us['ours']:.3f}" if peer in us else ""
                for peer in ("torch", "dense", "copy")
            ]
            cublaslt = f"{us['torch'] / us['cublaslt']:.3f}" if "cublaslt" in us else ""
            rows.append([name, label, f"{us['ours']:.1f}", *shares, cublaslt, f"{noise:.1%}"])
    headers = ["shape", "pass", "us", "x torch", "of dense", "of copy", "cublaslt x torch", "noise"]
    print(render(headers, sorted(rows, key=lambda row: row[1] != "forward"), 2))
    print(*(summary(label, values) for label, values in ratios.items()), sep="\n")
    print(f"The slowest first call, compiling with an empty cache, took {slowest_start:.1f} s.")


def in_jax() -> None:
    """The forward pass under jit, on two shapes: XLA's own is too slow to time on all."""
    import jax

    import te_runtime.jax as terj

    for name in ("mixtral_up", "decode"):
        groups, rows, k, n = SHAPES[name]
        x, w = (jax.numpy.from_dlpack(normal(*shape)) for shape in ((rows, k), (groups, k, n)))
        sizes = jax.numpy.asarray(typical_sizes(groups, rows), np.int32)
        calls = {
            label: lambda f=f, arguments=(x, w, sizes): f(*arguments)
            for label, f in (
                ("XLA", jax.jit(jax.lax.ragged_dot)),
                ("ours", jax.jit(terj.ragged_dot)),
            )
        }
        check(*(torch.from_dlpack(call()) for call in calls.values()), 5e-3)
        report = ter.bench(calls)
        theirs, ours = (timing.seconds * 1e6 for timing in report.timings)
        print(f"{name}: terj.ragged_dot {ours:.0f} us, XLA {theirs:.0f} us, {theirs / ours:.1f}x")
