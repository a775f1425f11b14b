"""Lowering a program to a tape of cuBLASLt, NCCL and driver calls for one GPU."""

import ctypes
from collections.abc import Iterator
from functools import partial

from te_bindings import cublaslt, driver, nccl
from te_bindings.library import Library
from te_runtime.core.errors import UnsupportedError
from te_runtime.executors import tunings
from te_runtime.executors.algorithm_space import AlgorithmSpace
from te_runtime.executors.device import Device
from te_runtime.executors.host import Pinned, pick
from te_runtime.executors.matmul import Descriptors
from te_runtime.executors.nccl_link import link_on
from te_runtime.executors.tape import Address, ArenaPointer, Tape, TapeBuilder, Word, words_of
from te_runtime.steps.communication import (
    AllGather,
    AllReduce,
    Exchange,
    Nccl,
    NcclCollective,
    Record,
    Wait,
)
from te_runtime.steps.copy import Fill
from te_runtime.steps.matmul import Matmul
from te_runtime.steps.program import Program
from te_runtime.steps.step import Algorithm, Argument, Kernel, Launch, Step, TensorMaps, View

_MAX_BLOCKS = (1 << 31) - 1
_NCCL_BYTES = nccl.DataType.Uint8  # whatever is only moved, FP8 included
_TENSOR_MAP_WORDS = 16
_TENSOR_MAP_TYPES = {
    1: driver.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CU_TENSOR_MAP_DATA_TYPE_UINT16,
}


class NoAlgorithmError(UnsupportedError):
    """cuBLASLt declined a step, so the planner's next program should be tried."""


class _Events(dict[int, int]):
    """A tape's own events by number, made when first named and destroyed with the tape."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __missing__(self, number: int) -> int:
        with self._device.current():
            return self.setdefault(number, driver.create_event(self))


class CudaExecutable:
    """A program made ready for one GPU: running it compiles nothing and asks nothing."""

    def __init__(self, program: Program, device: Device, pinned: Pinned) -> None:
        self.planned = self.program = program  # the algorithm may configure or replace the second
        self.device = device
        self.algorithms: tuple[Algorithm, ...] = ()
        self.algorithm: Algorithm | None = None
        self.space: AlgorithmSpace | None = None  # where a search can find more algorithms
        self.chosen_by = "default"
        self._pinned = pinned
        self._builder = TapeBuilder()
        self._scratch_slot = len(program.arguments)
        self._stream: Word = Address(self._scratch_slot + 1)
        self._events = _Events(device)
        self._builder.owned.append(self._events)
        if isinstance(program.main_step, Matmul):
            self._choose_for_library(program.main_step, program.rival)
        elif program.main_step:
            self.program = program.configured(self._choose(program.main_step, program.variants))
        self.scratch_bytes = self.program.scratch_bytes
        self.tape = self._lower_all()
        # Takes the arguments' addresses, then the scratch's, then the stream.
        self.run = self.tape.replay

    def _lower_all(self) -> Tape:
        group = next((step.group for step in self.program.steps if isinstance(step, Nccl)), None)
        if group is None:
            self._lower_steps()
            return Tape(self._builder)
        link = link_on(self.device, group.link)
        opening, closing = link.watchdog.beats(group.operation)
        self._lower_launch(opening)
        self._lower_steps()
        self._lower_launch(closing)
        link.adopt(tape := Tape(self._builder))
        return tape

    def _lower_steps(self) -> None:
        callers = self._stream
        for step in self.program.steps:
            self._stream = self.device.side_stream if step.side else callers
            self._lower(step)
        self._stream = callers

    def _lower(self, step: Step) -> None:
        if isinstance(step, Matmul):
            self._lower_matmul(step)
        elif isinstance(step, Nccl):
            self._lower_nccl(step)
        elif isinstance(step, Record):
            self._call(driver.library, "cuEventRecord", self._events[step.event], self._stream)
        elif isinstance(step, Wait):
            event = self._events[step.event]
            self._call(driver.library, "cuStreamWaitEvent", self._stream, event, 0)
        elif isinstance(step, Fill) and step.target.is_row_major:
            words = (self._address(step.target), 0, step.target.nbytes, self._stream)
            self._call(driver.library, "cuMemsetD8Async", *words)
        else:
            assert isinstance(step, Kernel), step
            self._lower_launch(step.launch(self.device.arch))

    def _choose(self, step: Step, algorithms: tuple[Algorithm, ...]) -> Algorithm:
        """The pinned algorithm, else the stored one, else the first."""
        self.algorithms, self.algorithm = algorithms, algorithms[0]
        if not isinstance(wanted := self._pinned, str):
            wanted = tunings.lookup(self.device, step, self.planned.arch.sm_count)
        names = [algorithm.name for algorithm in algorithms]
        if self.space and wanted and wanted not in names:
            found = self.space.named(wanted, pinned=wanted == self._pinned)
            self.algorithms += tuple(filter(None, [found]))
        if self._pinned is not None:
            self.algorithm, self.chosen_by = pick(self.algorithms, self._pinned), "pinned"
        elif stored := next((a for a in self.algorithms if a.name == wanted), None):
            self.algorithm, self.chosen_by = stored, "tuned"
        return self.algorithm

    def _offered(self, step: Matmul) -> tuple[Descriptors, tuple[Algorithm, ...]]:
        objects = Descriptors(step)
        if algorithms := objects.algorithms(self.device):
            return objects, algorithms
        message = f"cuBLASLt {cublaslt.version()} has no algorithm for {step}"
        raise NoAlgorithmError(": ".join(filter(None, [message, objects.defect])))

    def _choose_for_library(self, step: Matmul, rival: Program | None) -> None:
        self._main_objects, offered = self._offered(step)
        if not step.batch_invariant:
            self.space = AlgorithmSpace(self._main_objects, self.device, offered)
        variants = rival.variants if rival else ()
        if (chosen := self._choose(step, offered + variants)) in variants and rival:
            self.program = rival.configured(chosen)

    def _lower_matmul(self, step: Matmul) -> None:
        if step is self.program.main_step and self.algorithm:
            objects, algorithm = self._main_objects, self.algorithm
        else:
            objects, (algorithm, *_) = self._offered(step)
        workspace_bytes = algorithm.workspace_bytes
        self.scratch_bytes = max(self.scratch_bytes, self.program.scratch_bytes + workspace_bytes)
        self._builder.owned += [objects, algorithm]
        for name, view in step.pointers.items():
            cell = self._builder.store([self._address(view)])
            words = (objects.desc.handle, cublaslt.DescAttribute[name], cell, 8)
            self._call(cublaslt.library, "cublasLtMatmulDescSetAttribute", *words)
        layouts = (layout.handle for layout in objects.layouts)
        a, b, c, d = zip(map(self._address, step.operands), layouts, strict=True)
        workspace = Address(self._scratch_slot, self.program.scratch_bytes)
        self._call(
            cublaslt.library,
            "cublasLtMatmul",
            self.device.cublaslt_handle,
            objects.desc.handle,
            self._scalar(step.alpha),
            *a,
            *b,
            self._scalar(step.beta),
            *c,
            *d,
            ctypes.addressof(algorithm.handle),
            workspace if workspace_bytes else 0,
            workspace_bytes,
            self._stream,
        )

    def _lower_nccl(self, step: Nccl) -> None:
        handle = link_on(self.device, step.group.link).handle(step.group.sms)
        call, address, stream = partial(self._call, nccl.library), self._address, self._stream
        # This fails on a communicator that has ended or failed, before a group could be left open.
        call("ncclCommCount", handle, self._builder.store([0]))
        if isinstance(step, Exchange):
            call("ncclGroupStart")
            for name, transfers in (("ncclSend", step.sends), ("ncclRecv", step.receives)):
                for view, peer in transfers:
                    call(name, address(view), view.nbytes, _NCCL_BYTES, peer, handle, stream)
            call("ncclGroupEnd")
            return
        assert isinstance(step, NcclCollective), step
        buffers = address(step.source), address(step.target)
        if isinstance(step, AllGather):
            call(step.function, *buffers, step.source.nbytes, _NCCL_BYTES, handle, stream)
            return
        dtype = nccl.DataType[step.target.dtype.numpy.name.capitalize()]
        op = nccl.RedOp[step.reduction.capitalize() if isinstance(step, AllReduce) else "Sum"]
        call(step.function, *buffers, step.target.size, dtype, op, handle, stream)

    def _lower_launch(self, launch: Launch) -> None:
        if launch.blocks > _MAX_BLOCKS:
            raise UnsupportedError(f"{launch.entry} would need {launch.blocks} blocks; split it")
        store = self._builder.store
        cells = [
            self._tensor_maps(item) if isinstance(item, TensorMaps) else store([*self._words(item)])
            for item in launch.arguments
        ]
        pdl = launch.pdl and self.program.arch.capability >= 90
        attributes = store(words_of(driver.PDL_ATTRIBUTE)) if pdl else 0
        config = driver.LaunchConfig(
            (launch.blocks, 1, 1), (launch.threads, 1, 1), launch.shared_bytes
        )
        config.numAttrs = int(pdl)
        words = words_of(config, hStream=self._stream, attrs=attributes)
        function = self.device.function(launch)
        self._call(driver.library, "cuLaunchKernelEx", store(words), function, store(cells), 0)

    def _tensor_maps(self, maps: TensorMaps) -> ArenaPointer:
        """Room for the descriptors, which each run encodes with its own address."""
        store, view, size = self._builder.store, maps.view, maps.view.dtype.size
        first = store([0] * (_TENSOR_MAP_WORDS * len(maps.boxes)), alignment=128)
        # The innermost axis comes first. An axis of one element needs a legal stride too.
        strides = [s * size if n > 1 else 16 for n, s in zip(view.shape, view.strides, strict=True)]
        vector = ctypes.c_uint32 * view.ndim
        for index, box in enumerate(maps.boxes):
            self._call(
                driver.library,
                "cuTensorMapEncodeTiled",
                ArenaPointer(first.word + index * _TENSOR_MAP_WORDS),
                _TENSOR_MAP_TYPES[size],
                view.ndim,
                self._address(view),
                store(view.shape[::-1]),
                store(strides[-2::-1]),
                store(words_of(vector(*box[::-1]))),
                store(words_of(vector(*[1] * view.ndim))),  # element strides
                0,  # no interleaving
                getattr(driver, f"CU_TENSOR_MAP_SWIZZLE_{box[-1] * size}B"),
                driver.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                0,  # zeros beyond the edges
            )
        return first

    def _words(self, argument: Argument) -> Iterator[Word]:
        if isinstance(argument, tuple):
            for member in argument:
                yield from self._words(member)
        elif isinstance(argument, float):
            yield from words_of(ctypes.c_double(argument))
        elif isinstance(argument, int):
            yield argument
        else:
            yield self._address(argument)

    def _address(self, view: View | None) -> Word:
        return 0 if view is None else Address(*self.program.locate(view))

    def _scalar(self, scalar: float | View) -> Word:
        """A pointer to the float, on the device or in the arena."""
        if isinstance(scalar, View):
            return self._address(scalar)
        return self._builder.store(words_of(ctypes.c_float(scalar)))

    def _call(self, library: Library, name: str, *words: Word) -> None:
        assert len(words) == len(library.signatures[name]), name
        self._builder.call(name, library.address(name), words, library.describe_status)
