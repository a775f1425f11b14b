"""Grouped FP8 beside torch._scaled_grouped_mm, one dense FP8 product, and our own BF16."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import te_runtime as ter
from peers.grouped import SHAPES
from peers.method import check, device_copy, microseconds, normal, summary
from te_runtime.benchmark.table import render
from te_runtime.ops.grouped.sizes import typical_sizes

MODES = ("delayed", "current", "rowwise", "block_1d", "block_2d")
_PEERS = {"rowwise": ("torch", "dense", "copy"), "block_2d": ("dense", "copy")}


def _product(mode: str, x: Any, w: Any, sizes: Any, ends: Any) -> tuple[Any, ...]:
    """The forward plan and its operands, checked against the BF16 product of their values."""
    recipe = ter.QuantizerSet.create(mode, n_groups=len(w))
    x8 = ter.quantize(x, recipe.x, usage="lhs", group_sizes=sizes)
    w8 = ter.quantize(w, recipe.kernel, usage="rhs")
    plan = ter.plan_grouped_gemm(x8, w8, sizes, fast_accum=True)
    check(plan(x8, w8, sizes), torch._grouped_mm(x8.dequantize(), w8.dequantize(), ends), 1e-2)
    return plan, x8, w8


def _forward_candidates(name: str) -> dict[str, Callable[..., Any]]:
    groups, rows, k, n = SHAPES[name]
    x, w = normal(rows, k), normal(groups, k, n)
    sizes = torch.tensor(typical_sizes(groups, rows), dtype=torch.int32, device="cuda")
    ends = sizes.cumsum(0, dtype=torch.int32)
    products = {mode: _product(mode, x, w, sizes, ends) for mode in _PEERS}
    candidates = {mode: partial(*product, sizes) for mode, product in products.items()}
    _, x8, w8 = products["rowwise"]
    if name == "decode":  # the weights' bytes set the pace
        return candidates | {"copy": device_copy(w8.data.nbytes)}
    scales = x8.scale_inv.flatten(), w8.scale_inv.flatten(1)
    peer = partial(
        torch._scaled_grouped_mm,
        *(x8.data, w8.data.mT, *scales),
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    aligned = (ends + 8) // 16 * 16  # PyTorch takes no other sizes
    expected = torch._grouped_mm(x8.dequantize(), w8.dequantize(), aligned)
    check(peer(offs=aligned), expected, 1e-2)
    one = torch.ones((), device="cuda")
    dense = partial(
        torch._scaled_mm,
        *(x8.data, w8.data[0].T, one, one),
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    return candidates | {"torch": partial(peer, offs=aligned), "dense": dense}


def forward() -> None:
    print("Operands are quantized beforehand. PyTorch's sizes are rounded to multiples of 16.")
    rows, ratios = [], defaultdict(list)
    for name in SHAPES:
        us, noise = microseconds(_forward_candidates(name), [()])
        for mode, peers in _PEERS.items():
            shares = {peer: us[peer] / us[mode] for peer in peers if peer in us}
            for peer, share in shares.items():
                ratios[f"{mode} over {peer}"].append(share)
            cells = (f"{shares[peer]:.3f}" if peer in shares else "" for peer in _PEERS["rowwise"])
            rows.append([name, mode, f"{us[mode]:.1f}", *cells, f"{noise:.1%}"])
    print(render(["shape", "mode", "us", "x torch", "of dense", "of copy", "noise"], rows, 2))
    print(*(summary(label, values) for label, values in ratios.items()), sep="\n")


def layer() -> None:
    """The forward pass and both gradients under jit, with all quantization in the time."""
    import jax

    import te_runtime.jax as terj

    @jax.jit
    def step(x: Any, w: Any, dy: Any, sizes: Any, quantizers: Any) -> tuple[Any, ...]:
        def product(x: Any, w: Any, quantizers: Any) -> Any:
            return terj.grouped_dense(x, w, sizes, quantizer_set=quantizers)

        y, backward = jax.vjp(product, x, w, quantizers)
        return y, *backward(dy)

    table = []
    for name, (groups, rows, k, n) in SHAPES.items():
        shapes = (rows, k), (groups, k, n), (rows, n)
        data = [jax.numpy.from_dlpack(normal(*shape)) for shape in shapes]
        data.append(jax.numpy.asarray(typical_sizes(groups, rows), np.int32))
        create = partial(ter.QuantizerSet.create, n_groups=groups)
        sets = {"bf16": None} | {mode: create(mode) for mode in MODES}
        sets |= {f"{mode}, fast": create(mode, fast_accum=True) for mode in MODES[:3]}
        calls = {label: partial(step, *data, jax.device_put(it)) for label, it in sets.items()}
        expected = calls["bf16"]()[:3]
        for call in calls.values():
            for ours, theirs in zip(call(), expected, strict=False):
                check(torch.from_dlpack(ours), torch.from_dlpack(theirs), 0.12)
        report = ter.bench(calls)
        bf16, *others = (timing.seconds for timing in report.timings)
        ratios = (f"{bf16 / seconds:.2f}" for seconds in others)
        table.append([name, f"{bf16 * 1e6:.0f}", *ratios, f"{report.noise:.1%}"])
    print("Speed over our own BF16. A fast set accumulates fast in the gradients too.")
    print(render(["shape", "bf16, us", *list(sets)[1:], "noise"], table))
