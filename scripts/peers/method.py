"""What every comparison shares: inputs, the check, and timing by graph replay."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import te_runtime as ter
from te_runtime.executors.timing import copies_to_outgrow

Operands = Sequence[Any]
Candidates = Mapping[str, Callable[..., Any]]
_LEAST_GRAPH_CALLS = 4


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def rotation(make: Callable[[], Operands], nbytes: int) -> list[Operands]:
    """Enough sets of operands that none is still in the L2 cache when its turn comes."""
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    return [make() for _ in range(copies_to_outgrow(cache_bytes, nbytes))]


def check(result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    if not error <= tolerance:
        raise AssertionError(f"the results differ by {error:.2e}")


def _graph(function: Callable[..., Any], sets: Sequence[Operands]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_STREAM):
        function(*sets[0])
        graph.capture_begin()
        for operands in sets:
            function(*operands)
        graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


_STREAM = torch.cuda.Stream()


def microseconds(
    candidates: Candidates, sets: Sequence[Operands]
) -> tuple[dict[str, float], float]:
    """Each candidate's time on the device, and the noise of the first timed twice."""
    sets = list(sets) * math.ceil(_LEAST_GRAPH_CALLS / len(sets))
    report = ter.bench({name: _graph(f, sets) for name, f in candidates.items()})
    return {t.name: t.seconds / len(sets) * 1e6 for t in report.timings}, report.noise


def device_copy(moved_bytes: int) -> Callable[..., Any]:
    """A copy that reads and writes that many bytes in all."""
    source = normal(moved_bytes // 4)
    target = torch.empty_like(source)
    return lambda *_: target.copy_(source)


def summary(name: str, ratios: Sequence[float]) -> str:
    mean = math.prod(ratios) ** (1 / len(ratios))
    return f"{name}: mean {mean:.3f}x, least {min(ratios):.3f}x"
