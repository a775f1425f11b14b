"""Settings that apply to every call inside a `with` block."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from te_runtime.core.arch import Arch
from te_runtime.core.integers import integer_in

JAX_ROUTES = ("ffi", "buffer_callback", "pure_callback")


class Options(NamedTuple):
    arch: str | None = None
    strict: bool = False
    tf32: bool = True
    jax_route: str | None = None
    batch_invariant: bool = False
    sm_count: int = 0
    workspace_bytes: int | None = None


_DEFAULTS = Options()
_current = ContextVar("te_runtime_options", default=_DEFAULTS)
current_options = _current.get


class _OfThread(threading.local):
    """The innermost `options` block again, since torch.compile cannot guard a ContextVar."""

    def __init__(self) -> None:
        self.fields: tuple[Any, ...] = tuple(_DEFAULTS)


of_thread = _OfThread()


@cache
def jit_context() -> Any:
    """The options as part of jit's cache key. Without it, a traced function would ignore them."""
    return sys.modules["jax"].make_user_context(None)


@contextmanager
def restored(saved: Options) -> Iterator[None]:
    """Bring back the options of an earlier call, as a backward pass must."""
    token = _current.set(saved)
    try:
        yield
    finally:
        _current.reset(token)


def _forget_traces() -> None:
    """JAX was imported inside a block, so what it traced there is not keyed on the options."""
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


def _count(name: str, value: Any) -> int | None:
    return None if value is None else integer_in(value, name, least=0, most=(1 << 40) - 1)


@contextmanager
def options(
    *,
    arch: str | None = None,
    strict: bool | None = None,
    tf32: bool | None = None,
    jax_route: str | None = None,
    batch_invariant: bool | None = None,
    sm_count: int | None = None,
    workspace_bytes: int | None = None,
) -> Iterator[None]:
    """Change settings for this thread inside a `with` block. None keeps the outer setting.

    Args:
        arch: plan for this GPU, such as "sm_100", and run the plans on the CPU.
        strict: raise UnsupportedError instead of taking a slow fallback.
        tf32: whether float32 products may round their inputs to TF32 on a GPU (default True).
        jax_route: "ffi", "buffer_callback" or "pure_callback". By default "ffi", or
            "buffer_callback" where there is no C++ compiler.
        batch_invariant: give each row of a product the same bits, however many rows there are.
        sm_count: plan products for at most this many SMs; 0, the default, means all.
        workspace_bytes: the most workspace that cuBLASLt may use. By default 32 MiB, or 4 MiB
            before Hopper.
    """
    if arch is not None:
        Arch.named(arch)
    if jax_route is not None and jax_route not in JAX_ROUTES:
        raise ValueError(f"jax_route is {jax_route!r}; choose from {', '.join(JAX_ROUTES)}")
    flags = {"strict": strict, "tf32": tf32, "batch_invariant": batch_invariant}
    for name, flag in flags.items():
        if flag not in (None, True, False):
            raise TypeError(f"{name} is {flag!r}; it must be True or False")
    given: dict[str, Any] = {"arch": arch, "jax_route": jax_route, **flags}
    given["sm_count"] = _count("sm_count", sm_count)
    given["workspace_bytes"] = _count("workspace_bytes", workspace_bytes)
    updated = _current.get()._replace(**{k: v for k, v in given.items() if v is not None})
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(updated))
        stack.callback(setattr, of_thread, "fields", of_thread.fields)
        of_thread.fields = tuple(updated)
        if "jax" in sys.modules:
            stack.enter_context(jit_context()(updated))
        else:
            stack.callback(_forget_traces)
        yield
