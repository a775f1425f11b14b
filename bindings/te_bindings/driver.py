"""The CUDA driver calls that te_runtime makes. Constants have their names in cuda.h."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from te_bindings.library import Library, UnsupportedError

CUDA_ERROR_NOT_READY = 600
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133
CU_EVENT_DISABLE_TIMING = 2
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_GRAPH_USER_OBJECT_MOVE = 1
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_CAPTURE_STATUS_ACTIVE = 1
CU_STREAM_NON_BLOCKING = 1
CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0
CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1
CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3
CU_TENSOR_MAP_SWIZZLE_32B = 1
CU_TENSOR_MAP_SWIZZLE_64B = 2
CU_TENSOR_MAP_SWIZZLE_128B = 3
CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("gridDim", c_uint * 3),
        ("blockDim", c_uint * 3),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", c_void_p),
        ("numAttrs", c_uint),
    )


LEGACY_STREAMS = (0, 1)  # the two handles of the default stream, which cannot be captured
PER_THREAD_STREAM = 2
_SEMAPHORE_BYTES = 128  # no C library's sem_t is larger

PDL_ATTRIBUTE = LaunchAttribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnsupportedError("no NVIDIA driver is installed (libcuda.so.1 is missing)") from error


def _describe_status(status: int) -> str:
    name = c_char_p()
    library.status("cuGetErrorName", status, byref(name))
    return (name.value or b"unknown status").decode()


_P = c_void_p
library: Library = Library(
    "NVIDIA driver",
    _load,
    {
        "cuInit": [c_uint],
        "cuGetErrorName": [c_int, _P],
        "cuDriverGetVersion": [_P],
        "cuDeviceGetCount": [_P],
        "cuDeviceGet": [_P, c_int],
        "cuDeviceGetName": [_P, c_int, c_int],
        "cuDeviceGetUuid_v2": [_P, c_int],
        "cuDeviceGetAttribute": [_P, c_int, c_int],
        "cuDevicePrimaryCtxRetain": [_P, c_int],
        "cuDevicePrimaryCtxGetState": [c_int, _P, _P],
        "cuCtxGetCurrent": [_P],
        "cuCtxSetCurrent": [_P],
        "cuCtxGetDevice": [_P],
        "cuCtxPushCurrent_v2": [_P],
        "cuCtxPopCurrent_v2": [_P],
        "cuCtxSynchronize": [],
        "cuModuleLoadData": [_P, c_char_p],
        "cuModuleGetFunction": [_P, _P, c_char_p],
        "cuFuncSetAttribute": [_P, c_int, c_int],
        "cuLaunchKernelEx": [_P] * 4,
        "cuTensorMapEncodeTiled": [_P, c_int, c_uint, *[_P] * 5, *[c_int] * 4],
        "cuMemsetD8Async": [c_uint64, ctypes.c_ubyte, c_size_t, _P],
        "cuMemAlloc_v2": [_P, c_size_t],
        "cuMemFree_v2": [c_uint64],
        "cuMemHostAlloc": [_P, c_size_t, c_uint],
        "cuStreamCreateWithPriority": [_P, c_uint, c_int],
        "cuStreamGetFlags": [_P, _P],
        "cuStreamGetId": [_P, _P],
        "cuStreamSynchronize": [_P],
        "cuStreamIsCapturing": [_P, _P],
        "cuStreamGetCaptureInfo_v2": [_P] * 6,
        "cuThreadExchangeStreamCaptureMode": [_P],
        "cuUserObjectCreate": [_P, _P, _P, c_uint, c_uint],
        "cuGraphRetainUserObject": [_P, _P, c_uint, c_uint],
        "cuStreamWaitEvent": [_P, _P, c_uint],
        "cuEventCreate": [_P, c_uint],
        "cuEventRecord": [_P, _P],
        "cuEventQuery": [_P],
        "cuEventSynchronize": [_P],
        "cuEventDestroy_v2": [_P],
    },
    _describe_status,
)


def version() -> int:
    """The newest CUDA version that the driver runs, as major * 1000 + minor * 10."""
    return library.query("cuDriverGetVersion", c_int)


def device_count() -> int:
    library.call("cuInit", 0)
    return library.query("cuDeviceGetCount", c_int)


def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    library.call("cuDeviceGetName", name, len(name), device)
    return name.value.decode()


def device_uuid(device: int) -> str:
    uuid = ctypes.create_string_buffer(16)
    library.call("cuDeviceGetUuid_v2", uuid, device)
    return uuid.raw.hex()


def device_attribute(device: int, attribute: int) -> int:
    return library.query("cuDeviceGetAttribute", c_int, attribute, device)


def primary_context_is_active(device: int) -> bool:
    flags, active = c_uint(), c_int()
    library.call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
    return bool(active.value)


def stream_id(stream: int) -> int:
    """Unlike its handle, it names one stream for the life of the process."""
    identifier = c_uint64()
    library.call("cuStreamGetId", stream, byref(identifier))
    return identifier.value


def is_blocking(stream: int) -> bool:
    """Whether the driver itself orders the stream against the legacy default stream."""
    flags = c_uint()
    library.call("cuStreamGetFlags", stream, byref(flags))
    return not flags.value & CU_STREAM_NON_BLOCKING


class Capture(NamedTuple):
    id: int  # never reused
    graph: int


def capture_of(stream: int) -> Capture | None:
    """The graph capture that `stream` is in, if any."""
    status, identifier, graph = c_int(), c_uint64(), c_void_p()
    results = byref(status), byref(identifier), byref(graph)
    library.call("cuStreamGetCaptureInfo_v2", stream, *results, None, None)
    active = status.value == CU_STREAM_CAPTURE_STATUS_ACTIVE
    return Capture(identifier.value, graph.value or 0) if active else None


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate, free and wait without spoiling a capture in any thread."""
    mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
    library.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        library.call("cuThreadExchangeStreamCaptureMode", byref(mode))


def create_event(owner: object) -> int:
    """An event without timing in the current context. It is destroyed with `owner`."""
    event = library.query("cuEventCreate", c_void_p, CU_EVENT_DISABLE_TIMING)
    weakref.finalize(owner, library.status, "cuEventDestroy_v2", event).atexit = False
    return event


class Event:
    """An event recorded on a stream of the current context."""

    def __init__(self, stream: int) -> None:
        self._handle = create_event(self)
        library.call("cuEventRecord", self._handle, stream)

    def enqueue_wait(self, stream: int) -> None:
        """Make later work on `stream` wait for the event."""
        library.call("cuStreamWaitEvent", stream, self._handle, 0)

    def is_done(self) -> bool:
        """Work that has failed is done too. Its error is for whoever reads its results."""
        return library.status("cuEventQuery", self._handle) != CUDA_ERROR_NOT_READY

    def wait(self) -> None:
        library.status("cuEventSynchronize", self._handle)


@cache
def _libc() -> ctypes.PyDLL:
    """These calls return at once, so they need not release the interpreter's lock."""
    libc = ctypes.PyDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = (c_size_t,), c_void_p
    libc.sem_init.argtypes = _P, c_int, c_uint
    libc.sem_trywait.argtypes = libc.free.argtypes = (_P,)
    return libc


class GraphLifetime:
    """Tells when a graph, its copies, its executables and their launches have all gone.

    The driver says so by calling a user object's destructor on a thread of its own, perhaps while
    Python exits. So the destructor is libc's sem_post, and the semaphore is not in Python's memory.
    """

    def __init__(self, graph: int) -> None:
        libc = _libc()
        self._semaphore = libc.malloc(_SEMAPHORE_BYTES)
        libc.sem_init(self._semaphore, 0, 0)
        post, flags = ctypes.cast(libc.sem_post, c_void_p), CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        signal = library.query("cuUserObjectCreate", c_void_p, self._semaphore, post, 1, flags)
        library.call("cuGraphRetainUserObject", graph, signal, 1, CU_GRAPH_USER_OBJECT_MOVE)

    def is_destroyed(self) -> bool:
        """For one thread at a time."""
        if self._semaphore and _libc().sem_trywait(self._semaphore) == 0:
            _libc().free(self._semaphore)
            self._semaphore = None
        return self._semaphore is None
