"""Under a tracer, each operation of a rule becomes one call of `te_runtime::run`.

So a compiled graph runs none of the rules' Python, drops what nothing reads, and makes a cast that
several layers share only once.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_map_only

from te_runtime.api import dispatch
from te_runtime.api.shape import describe
from te_runtime.arrays import libraries
from te_runtime.arrays.libraries import CPU, PROBES, Library, Signature
from te_runtime.arrays.pytorch import is_wrapper
from te_runtime.core import options
from te_runtime.core.aliases import Array
from te_runtime.core.cache import BoundedCache
from te_runtime.core.dtypes import HostArray, dtype_name
from te_runtime.core.encoding import decode, encode
from te_runtime.core.layout import Layout, row_major_strides
from te_runtime.ops.quantize.op import Quantize
from te_runtime.plans.binding import Binding, probe_all
from te_runtime.plans.prepare import choice_cache
from te_runtime.plans.spec import Op
from te_runtime.torch.tensors import as_bits, bits_dtype, from_bits, torch_dtype

LIBRARY = torch.library.Library("te_runtime", "DEF")
_SIZE = "<size>"  # stands in an operation's text for a symbolic number


def is_traced(x: torch.Tensor) -> bool:
    """Whether operations on it must go through the dispatcher."""
    return bool(is_in_torch_dispatch_mode() or x.is_meta or isinstance(x, FakeTensor))


def has_values(x: torch.Tensor) -> bool:
    """Whether the call is eager, if perhaps under a mode that watches it, as `ter.record` does."""
    if not is_traced(x):
        return True
    return not (x.is_meta or is_wrapper(type(x)) or get_proxy_mode() or active_fake_mode())


class _Tracer(Library):
    strides_in_bytes = False

    def probe(self, array: Array) -> tuple[int, Signature]:
        """A run plans for the strides that it finds."""
        shape, device = array.shape, array.bits.device
        ordinal = device.index if device.type == "cuda" else CPU
        return 0, (self, ordinal, shape, row_major_strides(shape), array.dtype, 0, "", None)

    def allocator(self, layout: Layout, device: int) -> NoReturn:
        raise TypeError("a traced operation allocates nothing")

    def upload(self, array: HostArray, device: int) -> Array:
        place = torch.device("cpu" if device == CPU else f"cuda:{device}")
        return Traced.of(torch.tensor(array.tolist(), dtype=torch_dtype(array.dtype), device=place))


_TRACER = _Tracer()


class Traced(libraries.Traced):
    """A tensor, with as much of an array's interface as the rules use."""

    def __init__(self, bits: torch.Tensor, dtype: torch.dtype, is_weight: bool = False) -> None:
        self.bits, self.dtype, self.is_weight = bits, dtype, is_weight
        self.shape = tuple(map(int, bits.shape) if is_weight else bits.shape)  # never symbolic
        self.ndim = bits.ndim

    @staticmethod
    def of(tensor: torch.Tensor) -> "Traced":
        return Traced(as_bits(tensor.detach()), tensor.dtype)

    @staticmethod
    def of_weight(bits: torch.Tensor, dtype: torch.dtype) -> "Traced":
        return Traced(bits.detach(), dtype, is_weight=True)

    @property
    def tensor(self) -> torch.Tensor:
        return from_bits(self.bits, self.dtype)

    def reshape(self, *shape: Any) -> "Traced":
        return Traced(self.bits.reshape(*shape), self.dtype)

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(self.bits[index], self.dtype)

    def to(self, dtype: torch.dtype) -> "Traced":
        return self if dtype is self.dtype else Traced.of(self.tensor.to(dtype))

    @property
    def signature(self) -> Signature:
        return _TRACER.probe(self)[1]

    def record(self, op: Op, arrays: Mapping[str, Array]) -> dict[str, Array]:
        arrays = {**arrays, **_measured(op, arrays)}
        layouts, sizes = _results(op, arrays), list[torch.SymInt]()

        def placeholder(size: torch.SymInt) -> str:
            sizes.append(size)
            return _SIZE

        dtypes = {name: dtype_name(x.dtype) for name, x in arrays.items()}
        call = {"op": encode(op), "arrays": dtypes, "arch": options.current_options().arch}
        text = json.dumps(call, default=placeholder)
        results = torch.ops.te_runtime.run([x.bits for x in arrays.values()], sizes, text)
        pairs = zip(layouts.items(), results, strict=True)
        return {name: Traced(bits, torch_dtype(it.dtype)) for (name, it), bits in pairs}


def _measured(op: Op, arrays: Mapping[str, Traced]) -> dict[str, Traced]:
    """Current scaling's amax in PyTorch's operators. Inductor fuses it into the kernel that makes
    the values, which saves the cast its first pass over them."""
    if not isinstance(op, Quantize) or op.mode != "current" or set(arrays) != {"x"}:
        return {}
    x = arrays["x"]
    if op.function or op.groups or op.with_amax or op.column_sums or x.is_weight or 0 in x.shape:
        return {}
    of_rows = x.bits.abs().nan_to_num(0, 0).amax(-1)  # by rows, as the producer's loops run
    return {op.measurement: Traced.of(of_rows.amax().float().reshape(1))}


def _results(op: Op, arrays: Mapping[str, Traced]) -> dict[str, Layout]:
    layouts = {name: describe(x, name) for name, x in arrays.items()}
    return op.resolve(layouts).results(layouts)


def _parse(text: str, sizes: Sequence[Any]) -> tuple[Op, dict[str, torch.dtype], str | None]:
    call, remaining = json.loads(text), iter(sizes)
    fields = tree_map_only(str, lambda it: next(remaining) if it == _SIZE else it, call["op"])
    dtypes = {name: torch_dtype(dtype) for name, dtype in call["arrays"].items()}
    return decode(fields), dtypes, call["arch"]


_bindings: BoundedCache[tuple[Any, ...], tuple[Binding, tuple[str, ...]]] = choice_cache()


def _run(tensors: list[torch.Tensor], sizes: list[int], text: str) -> list[torch.Tensor]:
    if torch.is_grad_enabled():  # a compiled graph may pass a parameter for its detached alias
        with torch.no_grad():
            return _run(tensors, sizes, text)
    addresses, key = [], list[Any]((text, *sizes))
    for tensor in tensors:
        address, signature = PROBES[type(tensor)](tensor)
        addresses.append(address)
        key.append(signature)
    binding, names = _bindings.get(entry := tuple(key)) or _bindings.remember(
        entry, _bound(tensors, sizes, text)
    )
    return [*binding.run(dict(zip(names, tensors, strict=True)), addresses, None).values()]


def _bound(
    tensors: list[torch.Tensor], sizes: list[int], text: str
) -> tuple[Binding, tuple[str, ...]]:
    """With its arrays' names. It is planned for FP8, but takes and gives the bytes."""
    op, dtypes, arch = _parse(text, sizes)
    arrays = dict(zip(dtypes, map(from_bits, tensors, dtypes.values()), strict=True))
    return dispatch.bind(op, probe_all(arrays)[1], arch, as_bytes=True), tuple(arrays)


def _run_fake(tensors: list[torch.Tensor], sizes: list[Any], text: str) -> list[torch.Tensor]:
    op, dtypes, _ = _parse(text, sizes)
    arrays = dict(zip(dtypes, map(Traced, tensors, dtypes.values()), strict=True))
    layouts = _results(op, arrays).values()
    return [
        tensors[0].new_empty(it.shape, dtype=bits_dtype(torch_dtype(it.dtype))) for it in layouts
    ]


LIBRARY.define(
    "run(Tensor[] arrays, SymInt[] sizes, str operation) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("te_runtime::run", _run_fake, lib=LIBRARY)
