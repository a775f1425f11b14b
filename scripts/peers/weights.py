"""Narrow weights by BF16 activations, beside BF16 `torch.mm` and, if it is installed, Humming."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import te_runtime as ter
from peers.support import check, normal, report
from te_runtime.benchmark.peers.pytorch import microseconds

SHAPES = ((1, 28672, 4096), (16, 8192, 8192), (64, 7168, 18432))
ROWS = (1, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
FORMATS = {
    "int4": ("int4", "groupwise"),
    "mxfp4": ("e2m1", "mxfp4"),
    "nvfp4": ("e2m1", "nvfp4"),
    "fp8": ("e4m3", "rowwise"),
    "block fp8": ("e4m3", "block_2d"),
}
_HUMMING = {
    "int4": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8": {"dtype": "float8e4m3"},
}
_ROTATED_BYTES = 300e6  # of 4-bit weights, so that none stays in the L2 cache
Product = Callable[[torch.Tensor], torch.Tensor]


def _ours(weight: torch.Tensor, name: str) -> Product:
    w = ter.quantize(weight, ter.Quantizer(*FORMATS[name]), usage="rhs_trans")
    return lambda x: ter.gemm(x, w, None, (1, 1))


def _humming(weight: torch.Tensor, name: str) -> Any:
    from humming.layer import HummingLayer

    layer = HummingLayer(*weight.shape, dict(_HUMMING[name]), torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def candidates(n: int, k: int, *, humming: bool) -> dict[str, list[Product]]:
    """A product for each copy of the weights."""
    weights = [normal(n, k) for _ in range(math.ceil(_ROTATED_BYTES / (n * k / 2)))]
    products: dict[str, list[Product]] = {"bf16": [lambda x, w=w: x @ w.T for w in weights]}
    products |= {name: [_ours(w, name) for w in weights] for name in FORMATS}
    peers = _HUMMING if humming else ()
    return products | {f"Humming {name}": [_humming(w, name) for w in weights] for name in peers}


def _timed(products: dict[str, list[Product]], x: torch.Tensor) -> tuple[dict[str, float], float]:
    for first, *_ in products.values():
        check(first(x), products["bf16"][0](x), 0.2)
    calls = {name: lambda i, each=each: each[i](x) for name, each in products.items()}
    return microseconds(calls, [(i,) for i in range(len(products["bf16"]))])


def few_rows() -> None:
    humming = bool(find_spec("humming"))
    rows = {
        (m, n, k): _timed(candidates(n, k, humming=humming), normal(m, k)) for m, n, k in SHAPES
    }
    report("Narrow weights", rows, digits=1)


def any_rows() -> None:
    _, n, k = SHAPES[1]
    products = candidates(n, k, humming=False)
    report("Narrow weights", {(m, n, k): _timed(products, normal(m, k)) for m in ROWS}, digits=1)


def _used_bytes() -> int:
    """The driver's count, so a copy in any allocator would show, less PyTorch's free blocks."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved() + torch.cuda.memory_allocated()


def memory(count: int = 32) -> None:
    """What `count` weights hold after a product at each number of rows."""
    _, n, k = SHAPES[1]

    def used(name: str) -> Product:
        product = _ours(normal(n, k), name)
        for m in ROWS:
            product(normal(m, k))
        return product

    for name in FORMATS:
        used(name)  # which loads the kernels
        before = _used_bytes()
        products = [used(name) for _ in range(count)]
        print(f"{name}: {(_used_bytes() - before) / (count * n * k * 2):.3f} of BF16's memory")
        products.clear()
