"""NVTX ranges around calls. Without a profiler a call is left as it is, so they cost nothing."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

from te_runtime.core.errors import UnsupportedError
from te_runtime.executors import nvtx
from te_runtime.plans.spec import Spec

Run: TypeAlias = Callable[[list[int]], None]
_MAIN_ARRAYS = ("lhs", "rhs")


class Range(NamedTuple):
    """With the addresses of NVTX's functions, as the shim takes it."""

    name: bytes
    push: int
    pop: int


@cache
def _functions() -> tuple[int, int] | None:
    if not nvtx.has_tool():
        return None
    try:
        return nvtx.library.address("nvtxRangePushA"), nvtx.library.address("nvtxRangePop")
    except UnsupportedError as error:
        warnings.warn(f"the profile will not name te_runtime's calls: {error}", stacklevel=1)
        return None


def range_of(spec: Spec) -> Range | None:
    """None unless a profiler listens."""
    if not (functions := _functions()):
        return None
    names = [name for name in _MAIN_ARRAYS if name in spec.inputs] or list(spec.inputs)[:1]
    arrays = ", ".join(f"{name}={spec.inputs[name]}" for name in names)
    return Range(f"te_runtime.{spec.op.kind}({arrays})".encode(), *functions)


def in_range(run: Run, spec: Spec) -> Run:
    if not (named := range_of(spec)):
        return run

    def run_in_range(addresses: list[int]) -> None:
        nvtx.library.status("nvtxRangePushA", named.name)
        try:
            run(addresses)
        finally:
            nvtx.library.status("nvtxRangePop")

    return run_in_range
