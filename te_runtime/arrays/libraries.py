"""What te_runtime needs of NumPy, CuPy and PyTorch: addresses, allocation and streams.

A library is only touched once one of its arrays has been seen. The `probe` methods are the hot
path of every eager call, so they return raw values and leave their meaning to `layout_of`.
"""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from te_runtime.arrays import pytorch
from te_runtime.arrays.lifetimes import HOME_STREAMS, Block, Memory
from te_runtime.arrays.tensor import Tensor, bits_of, borrow_bits, with_dtype
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.dtypes import DType, HostArray, dtype_name, find_dtype
from te_runtime.core.layout import MAX_ALIGNMENT, Layout, round_up
from te_runtime.executors.device import get_device
from te_runtime.executors.nvrtc import import_cupy
from te_runtime.steps.program import SCRATCH_ALIGNMENT

CPU = -1  # in place of a GPU's ordinal

# (library, device, shape, strides, dtype, address % 16, why it cannot be used if so,
#  for CuPy memory that came by DLPack, whether it is used off the importing stream; else None)
Signature: TypeAlias = tuple["Library", int, Any, Any, Any, int, str, bool | None]
Probe: TypeAlias = Callable[[Array], tuple[int, Signature]]
Guard: TypeAlias = Callable[[Mapping[str, Array]], None]


class Library(ABC):
    strides_in_bytes = True

    @abstractmethod
    def probe(self, array: Array) -> tuple[int, Signature]: ...

    @abstractmethod
    def allocator(self, layout: Layout, device: int) -> Callable[[], Block]:
        """A function that makes unset row-major arrays. Call it with the device current."""

    @abstractmethod
    def upload(self, array: HostArray, device: int) -> Array: ...

    def scratch(self, device: int, nbytes: int) -> Block:
        """Memory that may be dropped as soon as the work that uses it is enqueued."""
        block = np.empty(nbytes + SCRATCH_ALIGNMENT, np.uint8)
        return block, round_up(block.ctypes.data, SCRATCH_ALIGNMENT)

    def empty(self, layout: Layout, device: int) -> Array:
        with nullcontext() if device == CPU else get_device(device).current():
            return self.allocator(layout, device)()[0]

    def memory(self, array: Array) -> Memory:
        """What to hold so that the array's memory is not reused."""
        return Memory(array, array.nbytes)

    def guard(self, writes_out: bool) -> Guard | None:
        """What must see a call's arrays before each run."""
        return None

    def manages_capture(self, stream: int, device: int) -> bool:
        """Whether the library itself keeps what is allocated during this stream's capture."""
        return False

    def manages(self, array: Array) -> bool:
        """Whether, in such a capture, the array's life is left to the library's own rules."""
        return False

    def current_stream(self, device: int) -> int:
        return 0

    def stream_getter(self, device: int) -> Callable[[], int]:
        return partial(self.current_stream, device)

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[Any]:
        return nullcontext()


class _NumPy(Library):
    def probe(self, array: Array) -> tuple[int, Signature]:
        address = array.ctypes.data
        return address, (self, CPU, array.shape, array.strides, array.dtype, address & 15, "", None)

    def allocator(self, layout: Layout, device: int) -> Callable[[], Block]:
        def allocate() -> Block:
            array = np.empty(layout.shape, layout.dtype.numpy)
            return array, array.ctypes.data

        return allocate

    def upload(self, array: HostArray, device: int) -> Array:
        return array


class _StreamHandle:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


class _CuPy(Library):
    def __init__(self) -> None:
        self._cupy = import_cupy()
        self._current_stream = self._cupy.cuda.get_current_stream

    def probe(self, array: Array) -> tuple[int, Signature]:
        data = array.data
        address, device, home = data.ptr, data.device_id, HOME_STREAMS.get(data.mem)
        away = None if home is None else home is not self._current_stream(device)
        return address, (
            self, device, array.shape, array.strides, array.dtype, address & 15, "", away,
        )  # fmt: skip

    def allocator(self, layout: Layout, device: int) -> Callable[[], Block]:
        dtype = layout.dtype
        narrow = dtype.is_narrow
        empty = partial(self._cupy.ndarray, layout.shape, np.uint8 if narrow else dtype.numpy)

        def allocate() -> Block:
            array = empty()
            return Tensor(array, dtype) if narrow else array, array.data.ptr

        return allocate

    def upload(self, array: HostArray, device: int) -> Array:
        dtype = find_dtype(array.dtype)
        with get_device(device).current():
            bits = array.view(f"u{dtype.size}") if dtype else array
            return with_dtype(self._cupy.asarray(bits, order="C", blocking=True), dtype)

    def scratch(self, device: int, nbytes: int) -> Block:
        block = self._cupy.cuda.alloc(nbytes)
        return block, block.ptr

    def memory(self, array: Array) -> Memory:
        return Memory(array.data.mem, array.nbytes)

    def current_stream(self, device: int) -> int:
        return self._current_stream(device).ptr  # type: ignore[no-any-return]

    @contextmanager
    def on_stream(self, stream: int, device: int) -> Iterator[None]:
        with self._cupy.cuda.Stream.from_external(_StreamHandle(stream)):
            yield


class _Torch(Library):
    strides_in_bytes = False

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._grad_enabled = self._torch.is_grad_enabled
        self._is_cuda_build = bool(self._torch.version.cuda)  # so it has no other kind of GPU
        self._uploads = weakref.WeakValueDictionary[int, Array]()

    def probe(self, array: Array) -> tuple[int, Signature]:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError:
            if not pytorch.refusal(array):
                raise
            return self.probe_refused(array)
        device = array.get_device()
        doubtful = (
            (array.requires_grad and self._grad_enabled())
            or array.is_neg()
            or not (address and (array.is_cpu if device == CPU else self._is_cuda_build))
        )
        return address, (
            self, device, array.shape, strides, array.dtype, address & 15,
            pytorch.refusal(array) if doubtful else "", None,
        )  # fmt: skip

    def probe_refused(self, array: Array) -> tuple[int, Signature]:
        device = array.device.index if array.is_cuda else CPU
        return 0, (self, device, (), (), array.dtype, 0, pytorch.refusal(array), None)

    def _device(self, device: int) -> Any:
        return self._torch.device("cpu" if device == CPU else f"cuda:{device}")

    def allocator(self, layout: Layout, device: int) -> Callable[[], Block]:
        dtype = getattr(self._torch, layout.dtype.numpy.name)
        extents = layout.shape or [()]  # PyTorch parses them much faster one by one
        empty = partial(self._torch.empty, *extents, dtype=dtype, device=self._device(device))

        def allocate() -> Block:
            array = empty()
            return array, array.data_ptr()

        return allocate

    def upload(self, array: HostArray, device: int) -> Array:
        bits = self._torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
        tensor = bits.view(getattr(self._torch, array.dtype.name)).to(self._device(device))
        self._uploads[id(tensor)] = tensor
        return tensor

    def scratch(self, device: int, nbytes: int) -> Block:
        if device == CPU:
            return super().scratch(device, nbytes)
        block = self._torch.empty(nbytes, dtype=self._torch.uint8, device=device)
        return block, block.data_ptr()

    def memory(self, array: Array) -> Memory:
        return Memory(array.untyped_storage(), array.nbytes)

    def guard(self, writes_out: bool) -> Guard:
        return pytorch.guard(writes_out)

    def manages_capture(self, stream: int, device: int) -> bool:
        """torch.cuda.graph has a pool, but on CuPy's stream the capture may be CuPy's."""
        return stream == self.current_stream(device) and not (
            "cupy" in sys.modules and stream == cupy_library().current_stream(device)
        )

    def manages(self, array: Array) -> bool:
        """Holding a tensor would keep the pool from reusing it, but no caller sees our uploads."""
        return pytorch.is_tensor(array) and id(array) not in self._uploads

    def current_stream(self, device: int) -> int:
        return 0 if device == CPU else int(self._torch.cuda.current_stream(device).cuda_stream)

    def stream_getter(self, device: int) -> Callable[[], int]:
        raw = getattr(self._torch._C, "_cuda_getCurrentRawStream", None)  # microseconds faster
        return partial(raw, device) if raw and device != CPU else super().stream_getter(device)

    @contextmanager
    def on_stream(self, stream: int, device: int) -> Iterator[None]:
        cuda = self._torch.cuda
        wrapped = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        with cuda.stream(wrapped):
            yield


NUMPY = _NumPy()
cupy_library = cache(_CuPy)
_torch_library = cache(_Torch)


def _probe_tensor(tensor: Tensor) -> tuple[int, Signature]:
    bits = tensor._bits
    address, (library, device, shape, strides, _, low, _, away) = PROBES[type(bits)](bits)
    return address, (library, device, shape, strides, tensor._dtype, low, "", away)


def memory_of(array: Array) -> Memory:
    bits = bits_of(array)
    return PROBES[type(bits)](bits)[1][0].memory(bits)


def _is_subclass(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


class Traced:
    """An array of a framework's tracer, which records the operations on it."""

    @property
    def signature(self) -> Signature:
        raise NotImplementedError

    def record(self, op: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The results of an operation, whose arrays are all of this kind."""
        raise NotImplementedError


class ForeignArrayError(Exception):
    """The value is not an array of a library in this module."""


class _Probes(dict[type, Probe]):
    def __missing__(self, kind: type) -> Probe:
        if issubclass(kind, Tensor):
            self[kind] = _probe_tensor
        elif issubclass(kind, np.ndarray) and not _is_subclass(kind, "numpy.ma", "MaskedArray"):
            self[kind] = NUMPY.probe
        elif _is_subclass(kind, "cupy", "ndarray"):
            self[kind] = cupy_library().probe
        elif _is_subclass(kind, "torch", "Tensor"):
            library = _torch_library()
            self[kind] = library.probe_refused if pytorch.is_wrapper(kind) else library.probe
        else:
            raise ForeignArrayError(kind)
        return self[kind]


PROBES = _Probes()


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array | jax.core.Tracer)


def adopt(value: Array, name: str) -> Array:
    """The value if it can be probed, else an array that shares its memory through DLPack."""
    try:
        PROBES[type(value)]
        return value
    except ForeignArrayError:
        pass
    if isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
    if not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{name} is a {type(value).__name__}; it must be a NumPy, CuPy, JAX or PyTorch array "
            "(ter.asarray makes one)"
        )
    return with_dtype(*borrow_bits(value))


def signature_of(value: Array, name: str) -> Signature:
    if isinstance(value, Traced):
        return value.signature
    array = adopt(value, name)
    return PROBES[type(array)](array)[1]


def known_dtype(dtype: DTypeLike, name: str) -> DType:
    found = find_dtype(dtype)
    if found is None:
        raise TypeError(
            f"{name} has dtype {dtype_name(dtype)}, which te_runtime does not compute with; "
            f'convert it with {name}.astype("float32") in JAX, or ter.asarray({name}, "f32")'
        )
    return found


def layout_of(signature: Signature, name: str) -> Layout:
    library, _, shape, strides, raw_dtype, low_bits, refusal, _ = signature
    if refusal:
        raise ValueError(f"{name} {refusal}")
    if guard := library.guard(writes_out=False):  # under a tracer even the shape may be traced
        guard({})
    dtype = known_dtype(raw_dtype, name)
    unit = dtype.size if library.strides_in_bytes else 1
    if low_bits % dtype.size or any(stride % unit for stride in strides):
        raise ValueError(f"{name}'s elements are not aligned to their size; copy it first")
    alignment = low_bits & -low_bits or MAX_ALIGNMENT
    return Layout.of(tuple(shape), dtype, [stride // unit for stride in strides], alignment)


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"cuda:{device}"
