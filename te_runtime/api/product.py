"""What the public products share: from arguments to an operation, and back from its results."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from te_runtime.api import dispatch, epilogue
from te_runtime.api.operands import Operand, unpack, wide_dtype
from te_runtime.api.plan import Plan
from te_runtime.api.quantize import may_be_sharded, quantize_values, scaled_tensor
from te_runtime.api.quantizer import Quantizer, check_fast_accum, require_quantizer
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.api.shape import Shape, describe
from te_runtime.core import activations
from te_runtime.core.aliases import Array, DTypeLike, Stream
from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType, as_dtype
from te_runtime.core.limits import Limits
from te_runtime.core.options import Options, current_options
from te_runtime.core.storage import PLAIN, Storage
from te_runtime.ops.gemm.dims import AxisPair
from te_runtime.ops.gemm.epilogue import Epilogue
from te_runtime.ops.gemm.op import Product, both_quantized
from te_runtime.ops.gemm.select import hides_epilogue
from te_runtime.ops.quantize.op import Quantize
from te_runtime.plans.prepare import planned
from te_runtime.plans.spec import Spec

P = TypeVar("P", bound=Product)
Arrays = dict[str, Array]
Storages = tuple[Storage, Storage]
Call = dict[str, Any]  # a product's arguments by name; a layer may add its own "cast"

_PLAIN = PLAIN, PLAIN
_STATE = ("scale", "may_recast", "seed")
_settings_of = operator.itemgetter(
    "activation", "return_aux", "out_dtype", "fast_accum", "implementation"
)


def call_of(function: Callable[..., Any], caller: str, options: Call, **positional: Any) -> Call:
    """The call with those options, which may be any of the function's keywords but `stream`."""
    defaults = function.__kwdefaults__ or {}
    if unknown := options.keys() - (defaults.keys() - {"stream"}):
        raise TypeError(f"{min(unknown)} is not an option of {caller}")
    return defaults | options | positional


def axis_pair(value: Any, argument: str) -> AxisPair:
    try:
        left, right = [
            tuple(map(operator.index, axes if hasattr(axes, "__iter__") else (axes,)))
            for axes in value
        ]
    except (TypeError, ValueError):
        raise TypeError(
            f"{argument} is {value!r}; it must be (lhs axes, rhs axes), such as ((1,), (0,))"
        ) from None
    return left, right


def operands(
    lhs: Operand, rhs: Operand, colwise: tuple[bool, bool], grouped: bool = False
) -> tuple[Arrays, Storages]:
    """Their arrays, and how the copies that were taken lie."""
    arrays = {"lhs": lhs, "rhs": rhs}
    if not (isinstance(lhs, ScaledTensor) or isinstance(rhs, ScaledTensor)):
        return arrays, _PLAIN
    return arrays, (
        unpack(arrays, "lhs", colwise[0], grouped),
        unpack(arrays, "rhs", colwise[1], grouped),
    )


def add_terms(arrays: Arrays, op: Product, quantizer: Quantizer | None, call: Call) -> None:
    """Add the epilogue's arrays that were given, always in one order."""
    for name in ("bias", "c", "aux"):
        if call[name] is not None:
            arrays[name] = call[name]
    if quantizer is not None:
        groups = getattr(op, "groups", None)
        arrays |= quantizer._state_beside(arrays["lhs"], "lhs", groups)
    if call["out"] is not None:
        arrays["out"] = call["out"]


def _factor(value: Any, name: str, arrays: Arrays) -> float:
    """A number as it is. An array goes into `arrays`, and the operation gets a placeholder."""
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, np.generic) or not hasattr(value, "shape"):
        raise TypeError(f"{name} is {value!r}; it must be a real number or a float32 array")
    arrays[name] = value
    return 1.0


def product_op(
    kind: type[P], own: tuple[Any, ...], arrays: Arrays, storages: Storages, wide: DType, call: Call
) -> P:
    """`own` holds the kind's own fields. Factors that are arrays join `arrays`."""
    alpha, beta, quantize = call["alpha"], call["beta"], call["out_quantizer"]
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _factor(alpha, "alpha", arrays), _factor(beta, "beta", arrays)
    if quantize is not None:
        quantize = call.get("cast") or require_quantizer(quantize, "out_quantizer")._rowwise_op
    if callable(call["activation"]):  # which is traced once the shapes are known
        call = call | {"activation": None, "return_aux": False}
    settings = (
        kind,
        own,
        storages,
        _settings_of(call),
        (alpha, beta, wide, quantize),
        current_options(),
    )
    try:
        op: P = _op(*settings)  # type: ignore[assignment]
    except TypeError:  # perhaps the cache's complaint about an unhashable value, which names none
        op = _op.__wrapped__(*settings)  # type: ignore[assignment]
    return op


@lru_cache(maxsize=1024)
def _op(
    kind: type[Product],
    own: tuple[Any, ...],
    storages: Storages,
    settings: tuple[Any, ...],
    epilogue: tuple[Any, ...],
    options: Options,
) -> Product:
    activation, return_aux, out_dtype, fast_accum, implementation = settings
    check_fast_accum(fast_accum)
    if not isinstance(implementation, str | None):
        raise TypeError(f"implementation is {implementation!r}; pass its name, such as 'hopper'")
    return kind(
        *own,
        storages=storages,
        epilogue=_epilogue(activation, return_aux, out_dtype, *epilogue),
        backend=implementation,
        fast_accum=None if fast_accum is None else bool(fast_accum),
        tf32=options.tf32,
        strict=options.strict,
        batch_invariant=options.batch_invariant,
        limits=Limits(options.sm_count, options.workspace_bytes),
    )


def _epilogue(
    activation: str | None,
    return_aux: bool,
    out_dtype: DTypeLike,
    alpha: float,
    beta: float,
    wide: DType,
    quantize: Quantize | None,
) -> Epilogue:
    if not isinstance(activation, str | None):
        raise TypeError(f"activation is {activation!r}; pass a function, or a name such as 'gelu'")
    function = activations.IDENTITY if activation is None else activations.named(activation)
    if return_aux and (activation is None or activations.is_gradient(activation)):
        raise ValueError(
            f"return_aux needs a forward activation, and activation is {activation!r}; "
            "an epilogue can return its accumulator as one of its results"
        )
    function = activations.with_input(function) if return_aux else function
    out = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    if quantize and out not in (None, quantize.q_dtype):
        raise ValueError(f"out_dtype is {out}, but out_quantizer gives {quantize.q_dtype}")
    return Epilogue(alpha, beta, function, quantize.q_dtype if quantize else out, wide, quantize)


def layouts_of(arrays: Arrays) -> dict[str, Any]:
    return {name: describe(array, name) for name, array in arrays.items()}


def run(op: Product, arrays: Arrays, quantizer: Quantizer | None, stream: Stream = None) -> Any:
    if quantizer is not None and dispatch.uses_jax(arrays, stream) and may_be_sharded():
        resolved = op.resolve(layouts := layouts_of(arrays))
        if not resolved.labels(layouts) and resolved.results(layouts)["out"].ndim:
            return _quantized_afterwards(resolved, arrays, quantizer)
    results = dispatch.apply(op, arrays, stream)
    return results["out"] if len(results) == 1 else answer(results, op, arrays, quantizer)


def run_if_fused(op: Product, arrays: Arrays, quantizer: Quantizer | None) -> Any:
    """`run`, or None unless the product's kernel hides the whole epilogue."""
    if quantizer is not None and dispatch.uses_jax(arrays, None) and may_be_sharded():
        return None  # the scales may depend on other shards
    arch = dispatch.arch_of(dispatch.target_for(arrays))
    is_fused = _is_fused(Spec.of(replace(op, strict=False), layouts_of(arrays)), arch)
    return run(op, arrays, quantizer) if is_fused else None


@lru_cache(maxsize=1024)
def _is_fused(spec: Spec, arch: Arch) -> bool:
    return hides_epilogue(planned(spec, arch))


def _quantized_afterwards(op: Product, arrays: Arrays, quantizer: Quantizer) -> Any:
    """As calls of their own, the product and its cast can both stay sharded."""
    epilogue, wide = op.epilogue, op.epilogue.wide_dtype
    assert epilogue.quantize
    unquantized = replace(op, epilogue=epilogue._replace(quantize=None, out_dtype=DType.F32))
    results = dispatch.apply(unquantized, {n: x for n, x in arrays.items() if n not in _STATE})
    values = {"x": results.pop("out")}
    values |= {n: x for n, x in arrays.items() if n.startswith("group_") and values["x"].ndim == 2}
    out = quantize_values(epilogue.quantize, values, quantizer, "lhs")[0]._replace(_dq_dtype=wide)
    layouts = op.results(layouts_of(arrays))
    others = {name: x.astype(layouts[name].dtype.numpy) for name, x in results.items()}
    return _in_order(others | {"out": out}, op)


def answer(results: Arrays, op: Product, arrays: Arrays, quantizer: Quantizer | None) -> Any:
    if quantizer is not None:
        assert op.epilogue.quantize
        dtypes = (describe(arrays[name], name).dtype for name in ("lhs", "rhs"))
        wide = op.epilogue.wide_of(*dtypes)
        codes, mode = results["out"], quantizer.scaling_mode
        acc, column_axes = op.accumulator(layouts_of(arrays))
        quantize = op.epilogue.quantize_of(len(acc) - column_axes, codes.ndim)
        quantize = replace(quantize, groups=getattr(op, "groups", None))
        shape = op.epilogue.quantized_shape(acc)
        out = scaled_tensor(results | {"rowwise": codes}, quantize, mode, wide, shape)
        results = results | {"out": out}
    return _in_order(results, op)


def _in_order(results: Arrays, op: Product) -> Any:
    values = tuple(results[result.name] for result in op.epilogue.function.results)
    return values if len(values) > 1 else values[0]


class ProductPlan(Plan):
    """Call it with arrays like those it was planned for."""

    def __init__(
        self, op: Product, arrays: Arrays, algorithm: Any, quantizer: Quantizer | None
    ) -> None:
        super().__init__(op, arrays, algorithm)
        self._op, self._quantizer, inputs = op, quantizer, self._spec.inputs
        quantized = both_quantized(inputs)
        self._follows_dq_dtype = quantized and not op.epilogue.out_dtype and "out" not in arrays

    def _run_with(self, arguments: Any, arrays: Arrays, stream: Stream) -> Arrays:
        """`_run` with a function's arguments. Numbers other than the plan's need no new kernel."""
        op = epilogue.with_arguments(self._op, arrays, arguments)
        if op is self._op:
            return self._run(arrays, stream)
        self._check(layouts_of(arrays))
        return dispatch.apply(op, arrays, stream)

    def _check_dq_dtype(self, lhs: Operand, rhs: Operand) -> None:
        planned, given = self._op.epilogue.wide_dtype, wide_dtype(lhs, rhs)
        if self._follows_dq_dtype and given is not planned:
            raise ValueError(
                f"the plan gives {planned}, but the operand's dq_dtype is {given}; "
                "plan with out_dtype, or from these arguments"
            )

    def _successor(self, given: Quantizer | None) -> Quantizer | None:
        """A later state of the quantizer that the plan was made with, or that one itself."""
        planned = self._quantizer
        if given is None:
            return planned
        for name in require_quantizer(given, "out_quantizer")._statics:
            if planned is None or getattr(planned, name) != getattr(given, name):
                raise ValueError(
                    f"the plan was made for out_quantizer={planned}, not {given} with "
                    f"{name.lstrip('_')}={getattr(given, name)}"
                )
        return given


def require_no_shapes(**kept: Array) -> None:
    if any(isinstance(value, Shape) for value in kept.values()):
        *others, last = kept
        raise TypeError(
            f"a plan keeps {', '.join(others)} and {last}, so they cannot be Shapes; pass arrays"
        )
