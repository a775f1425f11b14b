"""The products that reach PyTorch's dispatcher, in both passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from te_runtime.benchmark.epilogues import Terms
from te_runtime.benchmark.matrices import Matrix, product_of
from te_runtime.benchmark.recording.specs import Found, float_dtypes, grouped, left_out
from te_runtime.core.dtypes import DType
from te_runtime.core.scaling import ScalingMode

_ADDING = ("addmm", "addmv", "baddbmm", "_addmm_activation")
_PLAIN = ("mm", "bmm", "mv", "dot", "_scaled_mm", "_scaled_mm_v2", "_int_mm")
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_OTHERS = ("addbmm", "_weight_int4pack_mm", "_weight_int8pack_mm", "_trilinear")
_PRODUCTS = {*_ADDING, *_PLAIN, *_GROUPED, *_OTHERS}
# Whole layers, whose products the dispatcher does not show.
_FAST_PATHS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_RECURRENT = ("_cudnn_rnn", "mkldnn_rnn_layer")
_SLOW_PATH = "torch.backends.mha.set_fastpath_enabled(False)"
_HIDDEN = dict.fromkeys(_FAST_PATHS, f"a fused transformer layer, which {_SLOW_PATH} turns off,")
_HIDDEN |= dict.fromkeys(_RECURRENT, "a fused recurrent layer")


class Dispatched(TorchDispatchMode):
    """Runs each operation as it is, and shows it to `ran`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # where autograd does not take `linear` apart
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.rstrip("_") if func.namespace == "aten" else ""
        self.ran(name, args, kwargs, result)
        return result

    def ran(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError


@contextmanager
def watched(add: Callable[[Found, str], None]) -> Iterator[None]:
    """Without the stance, torch.compile gives up for good on what it meets under a mode."""
    with torch.compiler.set_stance("force_eager"), _Products(add):
        yield


class _Products(Dispatched):
    supports_higher_order_operators = True

    def __init__(self, add: Callable[[Found, str], None]) -> None:
        super().__init__()
        self._add = add

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, HigherOrderOperator):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if "attention" not in func.name():
            self._add(left_out(f"any product inside torch's {func.name()}"), "")
        return func(*args, **kwargs or {})

    def ran(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if name in _PRODUCTS:
            self._add(_found(name, args, kwargs, result), name)
        elif name in _HIDDEN:
            self._add(left_out(_HIDDEN[name]), name)


def operands_of(name: str, args: Any) -> Any:
    """lhs and rhs, or None for an operation that is no product."""
    return None if name not in _PRODUCTS else args[1:3] if name in _ADDING else args[:2]


def _found(name: str, args: Any, kwargs: dict[str, Any], out: Any) -> Found:
    lhs, rhs = operands_of(name, args)
    if name in _OTHERS or name.endswith("_v2"):
        return left_out(f"torch.{name}")
    if any(x.is_nested or x.layout is not torch.strided for x in (lhs, rhs)):
        return left_out("a sparse or nested product")
    if any(hasattr(x, "__tensor_flatten__") for x in (lhs, rhs)):
        return left_out(f"a product of a tensor subclass, such as {type(rhs).__name__},")
    if isinstance(dtypes := float_dtypes(lhs.dtype, rhs.dtype, out.dtype), Found):
        return dtypes
    if not (lhs.numel() and rhs.numel()):
        return Found(None)
    fields: dict[str, Any] = {"scaling": ScalingMode.NONE, "epilogue": "none"}
    if dtypes[0] is DType.F32:
        fields["tf32"] = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if name in _ADDING:
        fields["epilogue"] = _epilogue(name, args[0], kwargs)
    if name.startswith("_scaled"):
        if not _by_rows(name, args):
            return left_out(f"torch.{name} with block scales")
        fields |= _scaled(name, args, kwargs)
    if name in _GROUPED:
        return _grouped(lhs, rhs, out, dtypes, fields)
    lhs, rhs = lhs if lhs.ndim > 1 else lhs[None], rhs if rhs.ndim > 1 else rhs[:, None]
    result = out if out.ndim > 1 else out.reshape(-1, 1)
    if not result.is_contiguous() and fields["epilogue"].startswith("bias"):
        result = result.contiguous()  # a bias must stay on its axis
    a, b, d = map(_matrix, (lhs, rhs, result), dtypes)
    return Found(product_of(a, b, d, len(lhs) if lhs.ndim == 3 else 1, **fields))


def _matrix(x: Any, dtype: DType) -> Matrix:
    return Matrix.of(tuple(x.shape), x.stride(), dtype)


def _epilogue(name: str, added: Any, kwargs: dict[str, Any]) -> str:
    is_read, is_row = kwargs.get("beta", 1) != 0, added.ndim == 1 and name != "addmv"
    activation = "gelu" if kwargs.get("use_gelu") else "relu"
    fused = activation if name == "_addmm_activation" else None
    return str(Terms(is_read and is_row, is_read and not is_row, fused))


def _by_rows(name: str, args: Any) -> bool:
    """Whether the scales are one for a tensor, or one for each row and column."""
    (lhs, rhs), scales = args[:2], args[2:4]
    if any(scale.dtype is not torch.float32 for scale in scales):
        return False
    counts = [scale.numel() for scale in scales]
    return name in _GROUPED or counts in ([1, 1], [len(lhs), rhs.shape[1]])


def _scaled(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = ["offs"] * (name in _GROUPED) + ["bias", "scale_result", "out_dtype", "use_fast_accum"]
    given = dict(zip(names, args[4:], strict=False)) | kwargs
    is_per_tensor = args[2].numel() == args[3].numel() == 1
    return {
        "scaling": ScalingMode.CURRENT if is_per_tensor else ScalingMode.ROWWISE,
        "epilogue": "none" if given.get("bias") is None else "bias",
        "fast_accum": bool(given.get("use_fast_accum")),
    }


def _grouped(lhs: Any, rhs: Any, out: Any, dtypes: Any, fields: dict[str, Any]) -> Found:
    if (lhs.ndim, rhs.ndim) == (2, 3):
        (m, k), (groups, _, n) = lhs.shape, rhs.shape
        return Found(grouped(m, n, k, groups, "forward", rhs.stride(1) == 1, dtypes, **fields))
    if (lhs.ndim, rhs.ndim) == (2, 2):
        (k, m), n = lhs.shape, rhs.shape[1]
        return Found(grouped(m, n, k, len(out), "wgrad", False, dtypes, **fields))
    if (lhs.ndim, rhs.ndim) == (3, 3):
        a, b, d = map(_matrix, (lhs, rhs, out), dtypes)
        return Found(product_of(a, b, d, len(lhs), **fields))
    return left_out("a grouped product whose groups divide the columns")
