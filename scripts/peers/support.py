"""What the sections share beside te_runtime.benchmark: operands made on the GPU, and a check."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

import te_runtime as ter
from te_runtime.benchmark.peers import pytorch
from te_runtime.benchmark.problems import Problem
from te_runtime.benchmark.table import render


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def quantizer(mode: str, **options: Any) -> ter.Quantizer:
    if mode == "delayed":  # a fresh scale is far off, so every call would cast twice
        options["recast"] = False
    return ter.Quantizer("e2m1" if "fp4" in mode else "e4m3", mode, **options)


def peer(
    problem: Problem, lhs: torch.Tensor | ter.ScaledTensor, rhs: torch.Tensor | ter.ScaledTensor
) -> Callable[[], torch.Tensor]:
    """The call that `ter.sweep` times as PyTorch's, on te_runtime's own operands."""
    if not problem.is_quantized:
        return pytorch.product(problem, lhs, rhs)
    scales = {"lhs_scale": lhs.scale_inv, "rhs_scale": rhs.scale_inv}
    return pytorch.product(problem, lhs.data, rhs.data, **scales)


def check(result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    if not error <= tolerance:
        raise AssertionError(f"the results differ by {error:.2e}")


def device_copy(moved_bytes: int) -> Callable[..., torch.Tensor]:
    """A copy that reads and writes that many bytes in all."""
    source = normal(moved_bytes // 4)
    target = torch.empty_like(source)
    return lambda *_: target.copy_(source)


def summary(name: str, ratios: Sequence[float]) -> str:
    return f"{name}: mean {statistics.geometric_mean(ratios):.3f}x, least {min(ratios):.3f}x"


def report(
    title: str, rows: dict[tuple[int, ...], tuple[dict[str, float], float]], digits: int = 0
) -> None:
    """The first candidate is the peer."""
    peer, *names = next(iter(rows.values()))[0]
    cells = [
        ["x".join(map(str, shape)), *(f"{it:.{digits}f}" for it in us.values()), f"{noise:.1%}"]
        for shape, (us, noise) in rows.items()
    ]
    print(render([f"{title}, us", peer, *names, "noise"], cells))
    means = (summary(name, [us[peer] / us[name] for us, _ in rows.values()]) for name in names)
    print(*means, sep="; ", end="\n\n")
