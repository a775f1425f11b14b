"""A problem as PyTorch's calls for it, fused where it can, and timing by PyTorch's CUDA graphs."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from te_runtime.api.convert import to_numpy
from te_runtime.benchmark.graphs import Timed
from te_runtime.benchmark.mixture import Mixture
from te_runtime.benchmark.peers.task import Entry, Task
from te_runtime.benchmark.problems import Dense, Grouped, Problem
from te_runtime.benchmark.report import bench
from te_runtime.core.activations import GATED
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, DType, HostArray
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.scaling import ScalingMode
from te_runtime.executors.timing import GRAPH_CALLS

_Call = Callable[[], Array]
_LEAST_CALLS = 4  # in a graph that `microseconds` times


def prepare(task: Task) -> tuple[Entry, HostArray]:
    task.require_comparable()
    if refusal := _refusal(task):
        raise UnsupportedError(refusal)
    import torch

    if task.device and not torch.cuda.is_available():
        raise UnsupportedError("this PyTorch has no CUDA support")
    problem, arrays = task.problem, task.arrays()
    sizes = group_sizes(problem) if isinstance(problem, Grouped) else None
    with _accumulating_like(task):
        make: Any = _mixture if isinstance(problem, Mixture) else product
        calls = [make(problem, **_uploaded(arrays, task)) for _ in task.sets]
        out = to_numpy(calls[0]().cpu())
        timed = _graph(calls, task.device.ordinal) if task.device else Timed(calls[0], 1)
    return Entry(timed, sizes=sizes), out


def microseconds(
    functions: Mapping[str, Callable[..., object]], sets: Sequence[Sequence[Array]] = ((),)
) -> tuple[dict[str, float], float]:
    """Each function's device time, by graph replay over sets of PyTorch operands; and the noise."""
    import torch

    def rotate(function: Callable[..., object]) -> None:
        for operands in sets:
            function(*operands)

    ordinal, repeats = torch.cuda.current_device(), math.ceil(_LEAST_CALLS / len(sets))
    graphs = {name: _graph([partial(rotate, f)], ordinal, repeats) for name, f in functions.items()}
    report = bench({name: graph.function for name, graph in graphs.items()})
    return {it.name: it.seconds / repeats / len(sets) * 1e6 for it in report.timings}, report.noise


def group_sizes(problem: Grouped) -> HostArray:
    """PyTorch's weight gradient and FP8 product take only multiples of 16, so those are rounded."""
    if problem.layer_pass != "wgrad" and not problem.math_dtype.is_fp8:
        return problem.sizes
    return np.asarray(np.diff((problem.sizes.cumsum() + 8) // 16 * 16, prepend=0), np.int32)


def release() -> None:
    """Give back the GPU memory of graphs and operands that are gone."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _refusal(task: Task) -> str | None:
    problem = task.problem
    is_plain = problem.result_dtype is None
    if isinstance(problem, Grouped):
        scaled = problem.scaling is ScalingMode.ROWWISE and problem.layer_pass == "forward"
        scaled = scaled and task.is_fp8 and not problem.layout
        if not (problem.math_dtype is DType.BF16 or scaled) or problem.has_bias or not is_plain:
            return "its grouped products are compared in bf16, or forward with row scales; no bias"
        is_rounded = scaled or problem.layer_pass == "wgrad"
        if is_rounded and (problem.m % 16 or not group_sizes(problem).all()):
            return "it needs sizes that are multiples of 16, and rounding would change the work"
    elif isinstance(problem, Mixture) and problem.out_dtype is not DType.BF16:
        return "its grouped products are compared in bf16"
    elif isinstance(problem, Dense) and problem.math_dtype not in WIDE:
        if not (problem.scaling.is_per_tensor or problem.scaling is ScalingMode.ROWWISE):
            return "_scaled_mm is compared with per-tensor and row scales only"
        if problem.transposed != (False, True) or problem.batch > 1:
            return "_scaled_mm takes only the TN layout, and no batch"
        if problem.activation:
            return "_scaled_mm fuses no activation"
    elif not (is_plain or (task.device and problem.epilogue == "none")):
        return "its out_dtype is compared on a GPU, without an epilogue"
    has_groups = isinstance(problem, Grouped | Mixture)
    if has_groups and task.device and task.device.arch.name not in ("sm_90", "sm_100"):
        return "_grouped_mm has a kernel for sm_90 and sm_100 only"
    return None


@contextmanager
def _accumulating_like(task: Task) -> Iterator[None]:
    """Float32 accumulation, and TF32 as te_runtime has it. A graph keeps these settings."""
    import torch

    name, value = {
        DType.F32: ("allow_tf32", task.problem.uses_tf32),
        DType.F16: ("allow_fp16_reduced_precision_reduction", False),
    }.get(task.problem.math_dtype, ("allow_bf16_reduced_precision_reduction", False))
    with ExitStack() as stack:
        settings = torch.backends.cuda.matmul
        if task.device and (before := getattr(settings, name)) != value:
            stack.callback(setattr, settings, name, before)
            setattr(settings, name, value)
        yield


def _uploaded(arrays: dict[str, HostArray], task: Task) -> dict[str, Array]:
    import torch

    device = f"cuda:{task.device.ordinal}" if task.device else "cpu"
    return {
        name: torch.from_numpy(np.ascontiguousarray(x).view(f"i{x.itemsize}"))
        .to(device)
        .view(getattr(torch, x.dtype.name))
        for name, x in arrays.items()
    }


def product(problem: Problem, lhs: Array, rhs: Array, bias: Array = None, **rest: Array) -> _Call:
    """`rest` has lhs_scale and rhs_scale if the operands are quantized, and any c and aux."""
    import torch

    is_fp8, c, aux = problem.math_dtype.is_fp8, rest.get("c"), rest.get("aux")
    one = torch.ones(1, dtype=torch.float32, device=lhs.device) if is_fp8 else None
    scales: list[Array] = [rest.get(name, one) for name in ("lhs_scale", "rhs_scale")]
    out_dtype = getattr(torch, problem.out_dtype.numpy.name)
    fp8 = {"out_dtype": out_dtype, "use_fast_accum": problem.fast_accum}
    finished = partial(_finished, problem.activation, aux)
    if isinstance(problem, Grouped):
        ends = torch.tensor(group_sizes(problem).cumsum(), dtype=torch.int32, device=lhs.device)
        if is_fp8:  # the quantized weights are [groups, N, K]
            scales = [scales[0].flatten(), scales[1].flatten(1)]
            call = partial(torch._scaled_grouped_mm, lhs, rhs.mT, *scales, offs=ends, **fp8)
            return finished(call, c)
        lhs = lhs.T if problem.layer_pass == "wgrad" else lhs
        rhs = rhs.mT if problem.transposes_rhs else rhs
        return finished(partial(torch._grouped_mm, lhs, rhs, ends), c)
    assert isinstance(problem, Dense)
    lhs, rhs = problem.oriented(lhs, rhs)
    if is_fp8:
        if problem.scaling is ScalingMode.ROWWISE:
            scales = [scales[0].reshape(-1, 1), scales[1].reshape(1, -1)]
        return finished(partial(torch._scaled_mm, lhs, rhs, *scales, bias=bias, **fp8), c)
    if problem.epilogue.removeprefix("bias_") in ("relu", "gelu") and problem.batch == 1:
        bias = lhs.new_zeros(rhs.shape[1]) if bias is None else bias  # it fuses only after one
        is_gelu = problem.activation == "gelu"
        return partial(torch._addmm_activation, bias, lhs, rhs, use_gelu=is_gelu)
    plain, adding = (torch.mm, torch.addmm) if problem.batch == 1 else (torch.bmm, torch.baddbmm)
    fused, later = (c, None) if bias is None else (bias, c)
    options = {"out_dtype": out_dtype} if problem.result_dtype else {}
    call = (
        partial(plain, lhs, rhs, **options) if fused is None else partial(adding, fused, lhs, rhs)
    )
    return finished(call, later)


def _finished(activation: str | None, aux: Array, call: _Call, c: Array) -> _Call:
    """What PyTorch does not fuse follows in kernels of its own, as in an eager program."""
    added = call if c is None else lambda: call().add_(c)
    if aux is not None:
        return lambda: _gradient(str(activation)[1:], added(), aux)
    return (lambda: _activated(activation, added())) if activation else added


def _activated(name: str | None, x: Array) -> Array:
    from torch.nn import functional

    if name in GATED:
        gate, up = x.chunk(2, -1)
        return _activated(GATED[name], gate) * up
    others: dict[str, Any] = {
        "gelu": partial(functional.gelu, approximate="tanh"),
        "gelu_erf": functional.gelu,
        "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
        "squared_relu": lambda x: x.relu().square(),
    }
    return (others.get(name) or getattr(functional, name))(x) if name else x


def _gradient(name: str, dy: Array, x: Array) -> Array:
    """The kernels that autograd runs. A gate's activation is computed again."""
    import torch

    if name in GATED:
        (gate, up), name = x.chunk(2, -1), GATED[name]
        return torch.cat([_gradient(name, dy * up, gate), dy * _activated(name, gate)], -1)
    aten = torch.ops.aten
    return {
        "relu": lambda: aten.threshold_backward(dy, x, 0),
        "squared_relu": lambda: 2 * dy * x.relu(),
        "gelu": lambda: aten.gelu_backward(dy, x, approximate="tanh"),
        "gelu_erf": lambda: aten.gelu_backward(dy, x),
        "quick_gelu": lambda: aten.silu_backward(dy, 1.702 * x),
        "silu": lambda: aten.silu_backward(dy, x),
    }[name]()


def _mixture(problem: Mixture, x: Array, **arrays: Array) -> _Call:
    """Sort the tokens by expert, multiply twice, and bring them back. The host never waits."""
    import torch

    ids = torch.arange(problem.groups, dtype=torch.int32, device=x.device)
    weights = arrays["weights"].to(x.dtype)[..., None]

    def call() -> Array:
        experts, order = arrays["experts"].flatten().sort()
        ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
        rows = torch._grouped_mm(x[order // problem.top_k], arrays["kernel_1"], ends)
        rows = torch._grouped_mm(_activated(problem.activation, rows), arrays["kernel_2"], ends)
        return (rows[order.argsort()].view(problem.m, problem.top_k, -1) * weights).sum(1)

    return call


@cache
def _stream(ordinal: int) -> Any:
    """One for all captures, because PyTorch keeps a cuBLAS workspace for each stream."""
    import torch

    return torch.cuda.Stream(ordinal)


def _graph(calls: list[_Call], ordinal: int, least_calls: int = GRAPH_CALLS) -> Timed:
    import torch

    graph, repeats = torch.cuda.CUDAGraph(), math.ceil(least_calls / len(calls))
    torch.cuda.synchronize(ordinal)
    with torch.cuda.stream(_stream(ordinal)):
        calls[0]()
        # In the global mode, a call by one of XLA's threads would break the capture, and XLA too.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(repeats):
                results = [call() for call in calls]  # all alive, so that results rotate too
                del results
        finally:
            graph.capture_end()
    torch.cuda.synchronize(ordinal)

    def replay() -> object:
        graph.replay()
        return calls  # they own the graph's operands

    return Timed(replay, repeats * len(calls))
