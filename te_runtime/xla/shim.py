"""Python's side of shims/xla_shim.cc: registering its handlers, and giving it tapes."""

import atexit
import ctypes
import gc
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_uint64, c_void_p

import jax

from te_bindings import driver
from te_runtime.arrays.libraries import CPU, NUMPY
from te_runtime.arrays.lifetimes import Unpooled
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.layout import MAX_ALIGNMENT
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.executors.device import get_device
from te_runtime.executors.tape import Address, Tape, TapeBuilder
from te_runtime.plans.prepare import Executable
from te_runtime.plans.ranges import range_of
from te_runtime.xla import cpu, gpus, private
from te_runtime.xla.build import load_shim
from te_runtime.xla.site import Site

TARGET = "te_runtime"
ORDERED_TARGET = "te_runtime_ordered"  # for calls that communicate

_Prepare = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_uint64, c_void_p, c_uint64, c_int32, c_void_p, c_uint64
)
_Allocate = ctypes.CFUNCTYPE(c_uint64, c_uint64, c_int32, c_uint64)
_Interpret = ctypes.CFUNCTYPE(c_int, POINTER(c_uint64))
_DETAIL_BYTES = 1024
_EXPECTED_GPUS = -2  # in place of a device


class _Call(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("function", c_uint64),
        ("first_word", c_uint64),
        ("word_count", c_uint64),
    )


class _Patch(ctypes.Structure):
    _fields_ = (("word", c_uint64), ("slot", c_uint64), ("offset", c_uint64))


class NativeTape(ctypes.Structure):
    """A tape as the shim reads it."""

    _fields_ = (
        ("arena", c_void_p),
        ("calls", POINTER(_Call)),
        ("call_count", c_uint64),
        ("patches", POINTER(_Patch)),
        ("patch_count", c_uint64),
        ("buffer_count", c_uint64),
        ("scratch_bytes", c_uint64),
        ("alignment", c_uint64),
        ("detail", c_void_p),
        ("enqueuing", c_void_p),
        ("range_name", c_char_p),
        ("push_range", c_uint64),
        ("pop_range", c_uint64),
    )

    def __init__(self, tape: Tape, buffer_count: int, scratch_bytes: int, alignment: int) -> None:
        calls = [_Call(c.name.encode(), c.function, c.first_word, c.word_count) for c in tape.calls]
        patches = [_Patch(*patch) for patch in tape.patches]
        self._owned = tape, calls, ctypes.create_string_buffer(_DETAIL_BYTES)
        super().__init__(tape.arena, buffer_count=buffer_count, scratch_bytes=scratch_bytes)
        self.calls, self.call_count = (_Call * len(calls))(*calls), len(calls)
        self.patches, self.patch_count = (_Patch * len(patches))(*patches), len(patches)
        self.alignment, self.detail = alignment, ctypes.addressof(self._owned[2])


def _status_of(action: Callable[[], None], message: int, capacity: int, prefix: str = "") -> int:
    """Run Python on behalf of C: an exception becomes status 1 and text at `message`."""
    try:
        action()
    except BaseException as error:
        text = f"{prefix}{type(error).__name__}: {error}".encode("ascii", "backslashreplace")
        text = text[: capacity - 1] + b"\0"
        ctypes.memmove(message, text, len(text))
        return 1
    return 0


def _native_tape(executable: Executable) -> NativeTape:
    buffer_count = len(executable.program.arguments) + 1
    if isinstance(executable, CudaExecutable):
        # Descriptors and arena are the shim's own, because its lock does not exclude Python's.
        pinned = executable.algorithm.name if executable.algorithm else None
        own = CudaExecutable(executable.planned, executable.device, pinned)
        return NativeTape(own.tape, buffer_count, own.scratch_bytes, MAX_ALIGNMENT)

    def interpret(addresses: "ctypes._Pointer[c_uint64]") -> int:
        words = addresses[: buffer_count + 1]
        with cpu.keeping_subnormals():
            return _status_of(lambda: executable.run(words), detail, _DETAIL_BYTES, ": ")

    builder, callback = TapeBuilder(), _Interpret(interpret)
    builder.owned.append(callback)
    addresses = builder.store([Address(slot) for slot in range(buffer_count + 1)])
    builder.call("the interpreter", ctypes.cast(callback, c_void_p).value or 0, [addresses], str)
    native = NativeTape(Tape(builder), buffer_count, executable.scratch_bytes, 1)
    detail = native.detail
    return native


class Shim:
    def __init__(self, dll: ctypes.CDLL) -> None:
        self.dll = dll
        self._sites: dict[int, list[object]] = {}  # what each of XLA's call sites keeps alive
        self._tapes = weakref.WeakValueDictionary[Executable, NativeTape]()  # like sites share one
        self._callbacks = _Prepare(self._prepare), _Allocate(self._allocate)
        dll.te_install.argtypes = c_void_p, c_int32, POINTER(NativeTape)
        dll.te_delete_mutex.argtypes = (c_void_p,)
        dll.te_new_mutex.restype = c_void_p
        dll.te_state_type_id.restype = dll.te_state_type_info.restype = c_void_p
        # It returns at once, so it need not release the interpreter's lock.
        self._take_dropped = ctypes.PYFUNCTYPE(c_uint64)(("te_take_dropped", dll))
        dll.te_open(*self._callbacks)
        gc.callbacks.append(self._forget_dropped)
        atexit.register(dll.te_close)
        atexit.register(jax.effects_barrier)  # runs first: pending prints may need our results
        private.register_cpu_types_at_once()
        self._register("cpu", "cpu", "cpu")
        self._register("CUDA", "cuda", "nccl")

    def _register(self, platform: str, plain: str, ordered: str) -> None:
        """`plain` and `ordered` end the names of the two targets' handlers."""
        capsule, on_gpu = jax.ffi.pycapsule, c_bool(platform != "cpu")
        state = {
            "type_id": capsule(self.dll.te_state_type_id(on_gpu)),
            "type_info": capsule(self.dll.te_state_type_info(on_gpu)),
        }
        jax.ffi.register_ffi_type(f"{TARGET}_{plain}", state, platform=platform)
        for target, suffix in ((TARGET, plain), (ORDERED_TARGET, ordered)):
            stages = "instantiate", "execute"
            handlers = {stage: capsule(self.dll[f"te_{stage}_{suffix}"]) for stage in stages}
            jax.ffi.register_ffi_target(target, handlers, platform=platform)

    def _forget_dropped(self, *_: object) -> None:
        while serial := self._take_dropped():
            self._sites.pop(serial, None)

    def _prepare(
        self, handle: int, serial: int, text: int, length: int, device: int, error: int, room: int
    ) -> int:
        def install_all() -> None:
            self._forget_dropped()
            spec = ctypes.string_at(text, length).decode()
            site = Site.parse(spec)
            for ordinal in gpus.expected(spec) if device == _EXPECTED_GPUS else [device]:
                tape = self._tape(site, ordinal)
                self._sites.setdefault(serial, []).append(tape)
                self.dll.te_install(handle, ordinal, tape)

        return _status_of(install_all, error, room)

    def _allocate(self, serial: int, ordinal: int, nbytes: int) -> int:
        try:
            if ordinal == CPU:
                owner, address = NUMPY.scratch(CPU, nbytes)
            else:
                owner = Unpooled(get_device(ordinal), nbytes)  # XLA's stream is unknown to CuPy
                address = owner.address
        except Exception:  # the shim reports it
            return 0
        self._sites.setdefault(serial, []).append(owner)
        return address

    def _tape(self, site: Site, ordinal: int) -> NativeTape:
        # A GPU that was not expected asks while XLA may be capturing.
        with nullcontext() if ordinal == CPU else driver.relaxed_capture():
            executable = site.executable(None if ordinal == CPU else get_device(ordinal))
            if (tape := self._tapes.get(executable)) is None:
                tape = _native_tape(executable)
                if named := range_of(site.spec):
                    tape.range_name, tape.push_range, tape.pop_range = named
                tape.enqueuing = self.dll.te_new_mutex()
                weakref.finalize(tape, self.dll.te_delete_mutex, tape.enqueuing).atexit = False
                self._tapes[executable] = tape
        return tape


# Opened on import, which happens once, and before a stored program can ask for the target.
SHIM: Shim | None = None
REFUSAL: str | None = None  # why the "ffi" route is unavailable
try:
    SHIM = Shim(load_shim())
except UnsupportedError as error:
    REFUSAL = str(error)
