"""Dense GEMM, the fused GELU and quantization, beside PyTorch. Operands are [M,K] and [N,K]."""

import time
from functools import partial

import torch

import te_runtime as ter
from peers.support import check, device_copy, normal, peer, quantizer, summary
from te_runtime.benchmark.peers.pytorch import microseconds
from te_runtime.benchmark.problems import Dense
from te_runtime.benchmark.table import render
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import DType
from te_runtime.executors.timing import copies_to_outgrow

SHAPES = (
    (8192, 16384, 4096),
    (4096, 4096, 4096),
    (8192, 6144, 4096),
    (8192, 4096, 14336),
    (2048, 7168, 2048),
    (1536, 2560, 5120),
    (5743, 3072, 1008),
    (1024, 1024, 32768),
    (512, 4096, 7168),
    (128, 4096, 7168),
    (16, 14336, 4096),
)
_FP8 = partial(Dense, dtype=DType.E4M3, layout="TN", scaling=ter.ScalingMode.CURRENT)
_KINDS = {
    "bf16": partial(Dense, dtype=DType.BF16, layout="TN"),
    "e4m3": partial(_FP8, fast_accum=True),
}
_BUDGETS = {"tuned": None, "searched": 5}


def _operands(problem: Dense) -> list[Array]:
    operands = [normal(*it.shape) for it in problem.shapes]
    if not problem.is_quantized:
        return operands
    return [ter.quantize(x, ter.Quantizer("e4m3", "current"), usage="lhs") for x in operands]


def _measured(problem: Dense) -> tuple[dict[str, float], list[str]]:
    """Each plan's speed over PyTorch, and the shape's row of the table."""
    m, n, k = problem.m, problem.n, problem.k
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    copies = copies_to_outgrow(cache_bytes, (m + n) * k * problem.dtype.size)
    sets = [_operands(problem) for _ in range(copies)]
    theirs = [peer(problem, *operands) for operands in sets]
    default = problem.plan(*sets[0])
    plans, tunings = {"untuned": default}, []
    for name, budget in _BUDGETS.items():
        start = time.perf_counter()
        plans[name] = default.autotune(budget)
        kept = ", default" if plans[name].algorithm == default.algorithm else ""
        tunings.append(f"{time.perf_counter() - start:.2f} s{kept}")
    for plan in plans.values():
        check(plan(*sets[0]), theirs[0](), 3e-2 if problem.is_quantized else 5e-3)
    calls = {name: lambda i, plan=plan: plan(*sets[i]) for name, plan in plans.items()}
    indices = [(i,) for i in range(copies)]
    us, noise = microseconds({"torch": lambda i: theirs[i]()} | calls, indices)
    ratios = {name: us["torch"] / us[name] for name in plans}
    cells = (f"{ratio:.3f}" for ratio in ratios.values())
    return ratios, [f"{m}x{n}x{k}", f"{us['torch']:.1f}", *cells, f"{noise:.1%}", *tunings]


def suite() -> None:
    print("Quantization is outside the time, and FP8 accumulation is fast on both sides.")
    for dtype, kind in _KINDS.items():
        ratios, rows = zip(*(_measured(kind(*shape)) for shape in SHAPES), strict=True)
        print(render([dtype, "torch us", *ratios[0], "noise", "tuning", "search"], rows))
        means = (summary(name, [each[name] for each in ratios]) for name in ratios[0])
        print(*means, sep="; ", end="\n\n")


def gelu() -> None:
    problem = _FP8(*SHAPES[0])
    operands = _operands(problem)
    plain, fused = problem.plan(*operands), _FP8(*SHAPES[0], epilogue="gelu").plan(*operands)

    def separate(x: Array, w: Array) -> torch.Tensor:
        return torch.nn.functional.gelu(plain(x, w), approximate="tanh")

    check(fused(*operands), separate(*operands), 1e-2)
    us, noise = microseconds({"separate": separate, "fused": fused}, [operands])
    print(
        f"FP8 {SHAPES[0]} with GELU: {us['fused']:.0f} us in {len(fused.steps)} step; then a GELU "
        f"kernel: {us['separate']:.0f} us; {us['separate'] / us['fused']:.3f}x, noise {noise:.1%}"
    )


def quantize() -> None:
    x = normal(16384, 8192)
    for mode, reads in (("current", 2), ("delayed", 1)):
        ours = partial(ter.quantize, q=quantizer(mode))
        check(ours(x).colwise.dequantize(), x, 4e-2)
        moved = (reads * 2 + 2) * x.numel()
        us, noise = microseconds({"copy": device_copy(moved), "ours": ours}, [(x,)])
        print(
            f"{mode}, both copies: {us['ours']:.0f} us; a copy moving its {moved / 1e6:.0f} MB: "
            f"{us['copy']:.0f} us; {us['ours'] / us['copy']:.3f}x the time, noise {noise:.1%}"
        )
