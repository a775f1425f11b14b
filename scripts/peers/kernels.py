"""Each quantize, norm and activation call beside a device copy, on the bytes that it must move.

Those are each input and output once, and the inputs twice where a scale depends on all values.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

import te_runtime as ter
from peers.support import check, device_copy, normal, quantizer
from te_runtime.api import dispatch
from te_runtime.api.quantize import quantize_values
from te_runtime.benchmark.peers.pytorch import microseconds
from te_runtime.benchmark.table import render
from te_runtime.core import activations
from te_runtime.ops.quantize.norm import NormGradient
from te_runtime.ops.quantize.op import Quantize

ROWS, COLUMNS = 16384, 8192
_COPY_BYTES = 4  # for each element

Cases = dict[str, tuple[float, Callable[[], Any]]]  # bytes for each element, and the call


def _quantize(x: torch.Tensor) -> Cases:
    moved = {"delayed": 4, "current": 6, "rowwise": 6, "block_1d": 4 + 1 / 16, "block_2d": 4}
    moved |= {"mxfp8": 4 + 1 / 16, "nvfp4": 5 + 1 / 8, "nvfp4_2d": 5}
    cases = {f"quantize {m}": (n, partial(ter.quantize, x, quantizer(m))) for m, n in moved.items()}
    for name, options in (("rht", {}), ("rht, stochastic", {"stochastic_rounding": True})):
        q = quantizer("nvfp4", use_rht=True, **options)
        cases[f"quantize nvfp4, {name}"] = 5 + 1 / 8, partial(ter.quantize, x, q)
    for mode in ("current", "block_1d", "mxfp8", "nvfp4"):
        tensor = ter.quantize(x, quantizer(mode), usage="lhs")
        check(tensor.dequantize(), x, 0.12)
        cases[f"dequantize {mode}"] = 2 + tensor.data.nbytes / x.numel(), tensor.dequantize
    return cases


def _norms(x: torch.Tensor, grad: torch.Tensor) -> Cases:
    gamma, beta, cases = normal(COLUMNS), normal(COLUMNS), {}
    for name, shift in (("layernorm", beta), ("rmsnorm", None)):
        norm = partial(ter.normalize, x, gamma, shift, norm_type=name)
        _, mu, rsigma = norm()
        saved = {"x": x, "grad": grad, "gamma": gamma, "rsigma": rsigma}
        saved |= {} if mu is None else {"mu": mu}
        cases |= {
            name: (4, norm),
            f"{name} delayed, rowwise": (
                3,
                partial(norm, quantizer=quantizer("delayed"), usage="lhs"),
            ),
            f"{name} delayed": (4, partial(norm, quantizer=quantizer("delayed"))),
            f"{name} current": (6, partial(norm, quantizer=quantizer("current"))),
            f"{name} mxfp8": (4 + 1 / 16, partial(norm, quantizer=quantizer("mxfp8"))),
            f"{name} gradient": (6, partial(dispatch.apply, NormGradient(False), saved)),
        }
    check(cases["rmsnorm"][1]()[0], torch.nn.functional.rms_norm(x, (COLUMNS,), gamma, 1e-6), 5e-3)
    return cases


def _activations(x: torch.Tensor, grad: torch.Tensor) -> Cases:
    two, half = x.view(ROWS, 2, COLUMNS // 2), normal(ROWS, COLUMNS // 2)

    def fused(mode: str, activation: str | None, **arrays: Any) -> Callable[[], Any]:
        pairing = "stacked" if arrays["x"] is two else None
        function = activations.forward(activation, pairing) if activation else None
        function = activations.gradient(function) if "grad" in arrays else function
        sums = "grad" in arrays or not activation
        op = Quantize(None, flatten_axis=1, function=function, column_sums=sums)
        return partial(quantize_values, op, arrays, quantizer(mode), None)

    check(fused("current", "gelu", x=x)()[0].dequantize(), torch.nn.functional.gelu(x), 4e-2)
    return {
        "gelu delayed": (4, fused("delayed", "gelu", x=x)),
        "gelu current": (6, fused("current", "gelu", x=x)),
        "squared_relu mxfp8": (4 + 1 / 16, fused("mxfp8", "squared_relu", x=x)),
        "swiglu delayed": (3, fused("delayed", "silu", x=two)),
        "swiglu block_1d": (3 + 1 / 32, fused("block_1d", "silu", x=two)),
        "gelu gradient, bias, delayed": (6, fused("delayed", "gelu", x=x, grad=grad)),
        "swiglu gradient, bias, delayed": (5, fused("delayed", "silu", x=two, grad=half)),
        "bias gradient, delayed": (4, fused("delayed", None, x=x)),
    }


def bandwidth() -> None:
    x, grad = normal(ROWS, COLUMNS), normal(ROWS, COLUMNS)
    cases = _quantize(x) | _norms(x, grad) | _activations(x, grad)
    with ThreadPoolExecutor(8) as pool:  # compile side by side
        list(pool.map(lambda case: type(case[1]()), cases.values()))
    calls = {name: call for name, (_, call) in cases.items()}
    us, noise = microseconds({"copy": device_copy(_COPY_BYTES * x.numel()), **calls})
    rows = [
        [
            name,
            f"{moved:.2f}",
            f"{us[name]:.0f}",
            f"{us['copy'] * moved / _COPY_BYTES / us[name]:.0%}",
        ]
        for name, (moved, _) in cases.items()
    ]
    print(f"{ROWS}x{COLUMNS} bf16; both copies unless it says rowwise")
    print(render(["call", "bytes an element", "us", "of copy"], rows))
    print(f"copy: {_COPY_BYTES * x.numel() / us['copy'] / 1e6:.2f} TB/s, noise {noise:.1%}")
