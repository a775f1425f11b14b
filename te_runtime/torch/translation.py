"""A model's elementwise PyTorch code as the NumPy code that an epilogue is traced from."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from te_runtime.core.activations import ACTIVATIONS


def _columns(x: Any, dim: int) -> None:
    if dim % x.ndim != x.ndim - 1:
        raise ValueError("it splits the tokens, and not the columns")


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    _columns(x, dim)
    return x[..., start:end:step]


def _split(x: Any, size: int, dim: int = 0) -> list[Any]:
    return [_slice(x, dim, start, start + size) for start in range(0, x.shape[-1], size)]


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return ACTIVATIONS["gelu"](x)
    return x * (0.5 + 0.5 * x.trace.call("erf", x * 0.5**0.5))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "slice": _slice,
    "split": _split,
    "_to_copy": lambda x, **_: x,  # an epilogue computes in float32
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "tanh": np.tanh,
    "sigmoid": lambda x: x.trace.call("expit", x),
    "relu": ACTIVATIONS["relu"],
    "silu": ACTIVATIONS["silu"],
    "gelu": _gelu,
}


class _InNumPy(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = target.__name__.partition(".")[0]
        if name not in _FUNCTIONS:
            raise ValueError(f"it calls {name}, which is not among {', '.join(_FUNCTIONS)}")
        return _FUNCTIONS[name](*args, **kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        raise ValueError("it reads a tensor of its own")


def in_numpy(function: Callable[[torch.Tensor], torch.Tensor], columns: int) -> Callable[..., Any]:
    """Of a function of one matrix with that many columns."""
    with _disable_current_modes(), torch.no_grad():
        graph = make_fx(lambda x: function(x))(torch.zeros(2, columns, device="cpu"))
    interpreter = _InNumPy(graph)
    interpreter.extra_traceback = False
    return lambda x: interpreter.run(x)
