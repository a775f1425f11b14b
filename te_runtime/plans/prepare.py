"""From a spec to something that runs, through a bounded cache."""

import logging
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from te_runtime.core.arch import Arch
from te_runtime.core.cache import BoundedCache
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.limits import NO_LIMITS
from te_runtime.executors.cuda import CudaExecutable, NoAlgorithmError
from te_runtime.executors.device import Device
from te_runtime.executors.host import HostExecutable
from te_runtime.executors.host import Pinned as Pinned
from te_runtime.plans.spec import Spec
from te_runtime.steps.matmul import Matmul
from te_runtime.steps.program import Builder, Program

CACHE_CAPACITY = 1024
_log = logging.getLogger(__name__)

Target: TypeAlias = Device | Arch  # a GPU, or the CPU standing in for an architecture
Executable: TypeAlias = CudaExecutable | HostExecutable

_caches: "weakref.WeakValueDictionary[int, BoundedCache[Any, Any]]" = weakref.WeakValueDictionary()


def choice_cache() -> BoundedCache[Any, Any]:
    """A cache of things that hold a choice of algorithm, which `forget_choices` empties."""
    cache: BoundedCache[Any, Any] = BoundedCache(CACHE_CAPACITY)
    _caches[id(cache)] = cache
    return cache


def forget_choices() -> None:
    """Make later calls read the tuning store again. Existing plans keep their algorithm."""
    for cache in list(_caches.values()):
        cache.forget_all()


_executables: BoundedCache[tuple[Spec, Target, Pinned], Executable] = choice_cache()


def planned(spec: Spec, arch: Arch, attempt: int = 0) -> Program:
    limits = getattr(spec.op, "limits", NO_LIMITS)  # only products have them
    builder = Builder(spec.inputs | spec.outputs, limits.narrowed(arch), spec.op.strict)
    spec.op.plan(builder, attempt)
    program = builder.finish()
    if program.arch != arch:
        program = _on_fewer_sms(program, arch)
    if limits.workspace_bytes is not None:
        program = _with_workspace(program, limits.workspace_bytes)
    return program


def _on_fewer_sms(program: Program, device: Arch) -> Program:
    """Steps launch for the whole device unless told. A collective has told its own already."""
    count = program.arch.sm_count
    steps = tuple(
        replace(step, sm_count=count) if getattr(step, "sm_count", None) == 0 else step  # type: ignore[call-arg]
        for step in program.steps
    )
    free = [str(number) for number, it in enumerate(steps, 1) if not hasattr(it, "sm_count")]
    note = f"SMs: {count} of {device.sm_count}"
    note += f"; the limit does not apply to step {', '.join(free)}" * bool(free)
    return replace(program, steps=steps, notes=(*program.notes, note))


def _with_workspace(program: Program, size: int) -> Program:
    steps = (
        replace(s, workspace_bytes=size) if isinstance(s, Matmul) else s for s in program.steps
    )
    return replace(program, steps=tuple(steps))


def _rival(spec: Spec, program: Program, arch: Arch) -> Program | None:
    """One that takes more steps, such as copies, has no chance."""
    if (op := spec.op.rival) and program.main_step and not program.variants:
        with suppress(UnsupportedError):
            rival = planned(replace(spec, op=op), arch)
            return rival if len(rival.steps) <= len(program.steps) else None
    return None


def build_program(spec: Spec, arch: Arch, attempt: int = 0) -> Program:
    program = planned(spec, arch, attempt)
    program = replace(program, rival=_rival(spec, program, arch))
    if _log.isEnabledFor(logging.INFO):
        lines = "".join(f"\n  {line}" for line in (*program.steps, *program.notes))
        _log.info("planned %s for %s:%s", spec.op.kind, arch.name, lines)
    return program


def prepare(spec: Spec, target: Target, pinned: Pinned = None) -> Executable:
    key = (spec, target, pinned)
    return _executables.get(key) or _executables.remember(key, _prepare(*key))


def _prepare(spec: Spec, target: Target, pinned: Pinned) -> Executable:
    if isinstance(target, Arch):
        return HostExecutable(build_program(spec, target), pinned)
    for attempt in range(spec.op.attempts - 1):
        try:
            return CudaExecutable(build_program(spec, target.arch, attempt), target, pinned)
        except NoAlgorithmError:
            continue
    return CudaExecutable(build_program(spec, target.arch, spec.op.attempts - 1), target, pinned)
