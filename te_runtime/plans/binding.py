"""Eager calls: checks are made once for each kind of arguments, and runs repeat only the rest."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from te_bindings import driver
from te_runtime.arrays import lifetimes, pytorch, streams
from te_runtime.arrays.libraries import CPU, PROBES, Signature, device_name, layout_of, memory_of
from te_runtime.arrays.lifetimes import Block
from te_runtime.arrays.tensor import bits_of
from te_runtime.core.aliases import Array, Stream
from te_runtime.core.arch import DEFAULT_ARCH, Arch
from te_runtime.core.dtypes import DType
from te_runtime.core.layout import Layout
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.executors.device import get_device
from te_runtime.plans.overlap import overlap_ranges, refuse_overlap
from te_runtime.plans.prepare import Executable, Target
from te_runtime.plans.ranges import in_range
from te_runtime.plans.spec import Spec

Arrays: TypeAlias = Mapping[str, Array]  # by name, with "out" last if it is there
Results: TypeAlias = dict[str, Array]
Key: TypeAlias = tuple[Any, ...]  # the arrays' names, then their signatures


class _PerThread(threading.local):
    def __init__(self) -> None:
        """Where the driver takes and leaves values, with references made ahead of time."""
        context, stream, status = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        self.context = context, ctypes.byref(context)
        self.capture = stream, status, ctypes.byref(status)


_thread = _PerThread()
# Each is told of every eager call, in any thread; or with None, of a call that JAX only traces.
observers: list[Callable[[Spec | None], None]] = []


@contextmanager
def observed(observer: Callable[[Spec | None], None]) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def notify(spec: Spec | None) -> None:
    for observer in tuple(observers):
        observer(spec)


def probe_all(arrays: Arrays) -> tuple[list[int], Key]:
    addresses, key = [], [*arrays]
    for array in arrays.values():
        address, signature = PROBES[type(array)](array)
        addresses.append(address)
        key.append(signature)  # type: ignore[arg-type]
    return addresses, tuple(key)


def signatures_of(key: Key) -> dict[str, Signature]:
    return dict(zip(key[: len(key) // 2], key[len(key) // 2 :], strict=True))


def layouts_of(signatures: Mapping[str, Signature]) -> dict[str, Layout]:
    return {name: layout_of(signature, name) for name, signature in signatures.items()}


def target_of(signatures: Mapping[str, Signature], arch: str | None) -> Target:
    """Where the arrays are: their GPU, or the CPU standing in for `arch`."""
    (first, device), *others = ((name, signature[1]) for name, signature in signatures.items())
    for name, other in others:
        if other != device:
            raise ValueError(
                f"{first} is on {device_name(device)} but {name} is on {device_name(other)}; "
                "move one with ter.asarray"
            )
    if device == CPU:
        return Arch.named(arch) if arch else DEFAULT_ARCH
    gpu = get_device(device)
    if arch not in (None, gpu.arch.name):
        raise ValueError(
            f"{first} is on a {gpu.arch.name} GPU, but the plan is for {arch}; "
            "such a plan runs on the CPU, so pass NumPy arrays"
        )
    return gpu


def _bytes(layout: Layout) -> Layout:
    return replace(layout, dtype=DType.U8) if layout.dtype.is_narrow else layout


class Binding:
    """An executable, ready for arrays with particular signatures."""

    def __init__(
        self,
        spec: Spec,
        executable: Executable,
        key: Key,
        *,
        eager: bool = True,
        as_bytes: bool = False,
    ) -> None:
        """With `as_bytes`, results of one-byte floats are allocated as uint8."""
        signatures = signatures_of(key)
        self._observed = spec if eager else None
        self._layouts = layouts_of(signatures)
        self._has_out = "out" in signatures
        self._overlap_ranges = overlap_ranges(self._layouts) if self._has_out else []
        self._library, self._ordinal = next(iter(signatures.values()))[:2]
        self._allocators = [
            (name, self._library.allocator(_bytes(layout) if as_bytes else layout, self._ordinal))
            for name, layout in spec.outputs.items()
            if name not in signatures
        ]
        self.outputs = tuple(spec.outputs)
        self._scratch_bytes = executable.scratch_bytes
        self._writes_only_out = self._has_out and not (self._allocators or self._scratch_bytes)
        self._run = in_range(executable.run, spec)
        self._current_stream = self._library.stream_getter(self._ordinal)
        self._device = executable.device if isinstance(executable, CudaExecutable) else None
        self._scratch: Callable[[int], Block] = partial(self._library.scratch, self._ordinal)
        libraries = {signature[0] for signature in signatures.values()}
        self._other_libraries = libraries - {self._library}
        written = signatures["out"][0] if self._has_out else None
        self._guards = [guard for it in libraries if (guard := it.guard(it is written))]
        if self._has_out and (self._ordinal == CPU or signatures["out"][-1] is not None):
            self._guards.append(lambda it: pytorch.mark_exporter_written(bits_of(it["out"])))
        self._away = any(signature[-1] for signature in signatures.values())
        # Runs whose thread has this context current can skip every precaution.
        self._plain_context = None
        if self._device and not (self._other_libraries or self._away):
            self._plain_context = self._device.context
            # It returns at once, so it need not release the interpreter's lock.
            address = driver.library.address("cuCtxGetCurrent")
            self._get_context: Callable[..., int] = ctypes.PYFUNCTYPE(ctypes.c_int)(address)
            self._get_capture_status = driver.library.symbol("cuStreamIsCapturing")

    def run(self, arrays: Arrays, addresses: list[int], stream: Stream) -> Results:
        """Enqueue the work, and return the outputs by name. `addresses` is used up."""
        if observers and self._observed:
            notify(self._observed)
        for index, low, high in self._overlap_ranges:
            if low < addresses[-1] - addresses[index] < high:
                refuse_overlap(self._layouts, index, addresses)
        for guard in self._guards:
            guard(arrays)
        if self._plain_context and stream is None:
            context, reference = _thread.context
            self._get_context(reference)
            if context.value == self._plain_context:
                if handle := self._current_stream():  # the default stream is never captured
                    asked, capturing, reference = _thread.capture
                    asked.value = handle
                    if self._get_capture_status(asked, reference) or capturing:
                        return self._run_guarded(arrays, addresses, None)
                if not self._writes_only_out:
                    return self._enqueue(arrays, addresses, handle, self._scratch)
                addresses += (0, handle)
                self._run(addresses)
                return {"out": arrays["out"]}
        if self._device is None:
            return self._run_on_cpu(arrays, addresses, stream)
        return self._run_guarded(arrays, addresses, stream)

    def finish(self, stream: Stream) -> None:
        """Wait for a run's work, unless it was only captured."""
        if self._device:
            with self._device.current():
                if not streams.capture_of(handle := self._stream(stream)):
                    driver.library.call("cuStreamSynchronize", handle)

    def _enqueue(
        self, arrays: Arrays, addresses: list[int], stream: int, scratch: Callable[[int], Block]
    ) -> Results:
        results = {"out": arrays["out"]} if self._has_out else {}
        for name, allocate in self._allocators:
            results[name], address = allocate()
            addresses.append(address)
        _owner, address = scratch(self._scratch_bytes) if self._scratch_bytes else (None, 0)
        addresses += (address, stream)
        self._run(addresses)
        return results

    def _run_on_cpu(self, arrays: Arrays, addresses: list[int], stream: Stream) -> Results:
        if stream is not None:
            raise ValueError("stream was given, but the arrays are on the CPU; leave it out")
        flags = getattr(bits_of(arrays.get("out")), "flags", None)
        if flags and not flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
        return self._enqueue(arrays, addresses, 0, self._scratch)

    def _run_guarded(self, arrays: Arrays, addresses: list[int], stream: Stream) -> Results:
        """Run from any thread, on a given stream, in a capture, or on several libraries' arrays."""
        assert self._device
        library, ordinal, handle = self._library, self._ordinal, self._stream(stream)
        others = [other.current_stream(ordinal) for other in self._other_libraries]
        on_stream = nullcontext() if stream is None else library.on_stream(handle, ordinal)
        with self._device.current():
            current = self._current_stream()
            if current != handle and streams.capture_of(current) and not streams.capture_of(handle):
                raise ValueError(  # waiting would fork it into the capture, and nothing joins it
                    "the current stream is being captured into a graph, but stream is not; leave "
                    "stream out, or fork it into the capture and join it yourself"
                )
            streams.order(current, handle)
            with streams.joined(handle, others):
                if capture := streams.capture_of(handle):
                    return self._capture(arrays, addresses, handle, capture, on_stream)
                with on_stream:
                    results = self._enqueue(arrays, addresses, handle, self._scratch)
            if stream is not None or self._away:
                lifetimes.keep(map(memory_of, arrays.values()), self._device, handle)
        return results

    def _capture(
        self,
        arrays: Arrays,
        addresses: list[int],
        stream: int,
        capture: driver.Capture,
        on_stream: AbstractContextManager[Any],
    ) -> Results:
        """Replays use the same memory, so the graph keeps it."""
        assert self._device
        managed = self._library.manages_capture(stream, self._ordinal)
        with driver.relaxed_capture(), on_stream:
            if managed:
                results = self._enqueue(arrays, addresses, stream, self._scratch)
                used = [array for array in arrays.values() if not self._library.manages(array)]
            else:
                scratch = partial(lifetimes.graph_scratch, capture, stream, self._scratch)
                results = self._enqueue(arrays, addresses, stream, scratch)
                used = [*arrays.values(), *results.values()]
        lifetimes.keep(map(memory_of, used), self._device, stream)
        return results

    def _stream(self, stream: Stream) -> int:
        return self._current_stream() if stream is None else streams.stream_handle(stream)
