"""`record`: the products that a program runs, or that a JAX function would."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from te_runtime.benchmark.calls import Calls
from te_runtime.benchmark.recording.specs import Found, of_spec
from te_runtime.benchmark.workload import Workload
from te_runtime.plans.binding import observed
from te_runtime.plans.spec import Spec

_TRACED = "JAX traced products, which are left out; ter.record(function, *args) finds them"
_LATE = "PyTorch was imported inside the block, so its products are left out; import it first"


class Recording(Calls):
    """Entering it again adds to its counts."""

    def __init__(self) -> None:
        super().__init__()
        self._lock, self._open = threading.Lock(), list[tuple[ExitStack, bool]]()
        self._counts, self._names = Counter[Workload](), dict[Workload, str]()
        self._found: dict[Spec, Found] = {}

    def _workloads(self) -> list[Workload]:
        with self._lock:
            return [replace(it, name=self._names[it], count=n) for it, n in self._counts.items()]

    def _add(self, found: Found, name: str, times: int = 1) -> None:
        """Equal products share a row, under the first one's name."""
        with self._lock:
            if found.workload and times:
                self._counts[found.workload] += times
                self._names.setdefault(found.workload, name)
            self.notes += [note for note in found.notes if note not in self.notes]

    def _observe(self, spec: Spec | None) -> None:
        if spec is None:
            return self._add(Found(None, (_TRACED,)), "")
        if spec not in self._found:
            self._found[spec] = of_spec(spec)
        return self._add(self._found[spec], spec.op.kind)

    def __enter__(self) -> Self:
        if self._open:
            raise ValueError("this recording is in progress; call ter.record() for another")
        with ExitStack() as stack:
            stack.enter_context(observed(self._observe))
            if has_torch := bool(sys.modules.get("torch")):
                from te_runtime.benchmark.recording.pytorch import watched

                stack.enter_context(watched(self._add))
            self._open.append((stack.pop_all(), has_torch))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        stack, has_torch = self._open.pop()
        stack.close()
        if sys.modules.get("torch") and not has_torch:
            self._add(Found(None, (_LATE,)), "")
        if failure is None:
            self._warn()

    def _warn(self) -> None:
        hint = "no product ran; for a jitted function, use ter.record(function, *args)"
        if notes := self.notes or ([] if self._counts or not sys.modules.get("jax") else [hint]):
            warnings.warn(f"ter.record: {'. '.join(notes)}", stacklevel=3)


def record(function: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> Recording:
    """The distinct matrix products of a program, with their layouts, dtypes and counts.

    `with ter.record() as calls:` notes those that te_runtime and PyTorch run inside the block.
    `ter.record(function, *args)` traces a JAX function without running it, and finds
    te_runtime's products, `dot_general` and `ragged_dot`. The result is a `Calls`.

    Args:
        args: arrays, jax.ShapeDtypeStructs, or pytrees of those; and so are keyword arguments.
    """
    recording = Recording()
    if function is None and not (args or kwargs):
        return recording
    if not callable(function):
        raise TypeError(f"function is {function!r:.60}; pass a JAX function, or use `with`")
    torch = sys.modules.get("torch")
    if torch and any(isinstance(it, torch.Tensor | torch.nn.Module) for it in (function, *args)):
        raise TypeError("only JAX is traced; run PyTorch inside `with ter.record() as calls:`")
    from te_runtime.benchmark.recording.jaxprs import products_of

    for found, name, times in products_of(function, args, kwargs):
        recording._add(found, name, times)
    if recording.notes:
        recording._warn()
    return recording
