"""A planned operation, to inspect, tune and call."""

import copy
import math
from dataclasses import replace
from numbers import Real
from typing import Any, Self

from te_runtime.api import dispatch
from te_runtime.api.shape import Shape, describe
from te_runtime.arrays.libraries import PROBES, ForeignArrayError
from te_runtime.core.aliases import Array, Stream
from te_runtime.core.cache import BoundedCache
from te_runtime.core.integers import is_integer
from te_runtime.core.layout import Layout
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.executors.device import Device
from te_runtime.plans import autotune, editing, explain
from te_runtime.plans.binding import (
    Arrays,
    Binding,
    Key,
    layouts_of,
    probe_all,
    signatures_of,
    target_of,
)
from te_runtime.plans.prepare import Pinned, prepare
from te_runtime.plans.spec import Layouts, Op, Spec
from te_runtime.steps.step import Algorithm, Kernel, Step

_BINDINGS = 16


def _pinned(algorithm: Any) -> Pinned:
    if isinstance(algorithm, Algorithm):
        return algorithm.name
    if is_integer(algorithm):
        return int(algorithm)
    if algorithm is None or isinstance(algorithm, str):
        return algorithm
    raise TypeError(f"algorithm is {algorithm!r}; pass an entry of plan.algorithms or its index")


def _require_unchanged(given: Algorithm, named: Algorithm) -> None:
    """An algorithm is found by its name, so any other config would be passed over."""
    if changed := {key for key, _ in given.config.items() ^ named.config.items()}:
        raise ValueError(
            f"algorithm's config differs from that of {named.name!r} in {sorted(changed)}, and a "
            "changed config cannot be run; use algorithm.replace(), which checks the change"
        )


def require_budget(budget: Any) -> None:
    if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) < math.inf):
        raise ValueError(f"budget is {budget!r}; it must be a positive number of seconds, or None")


class Plan:
    """An operation for arrays of fixed shapes, dtypes and strides. Every choice is made."""

    def __init__(self, op: Op, arrays: Arrays, algorithm: Any) -> None:
        real = {name: array for name, array in arrays.items() if not isinstance(array, Shape)}
        if dispatch.uses_jax(real, None):
            op = dispatch.at_jax_precision(op)
        self._asked = op  # before its defaults were settled
        self._spec = Spec.of(op, {name: describe(array, name) for name, array in arrays.items()})
        self._target = dispatch.target_for(real)
        self._pinned = _pinned(algorithm)
        self._prepare()
        if isinstance(algorithm, Algorithm) and self.algorithm:
            _require_unchanged(algorithm, self.algorithm)

    def _prepare(self) -> None:
        self._executable = prepare(self._spec, self._target, self._pinned)
        self._bindings: BoundedCache[Key, Binding] = BoundedCache(_BINDINGS)
        self._latest_plain: tuple[Any, Any] = None, None  # the signatures, and their binding

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}={layout}" for name, layout in self._spec.inputs.items())
        arch = self._executable.program.arch.name
        return f"<plan {self._spec.op.kind}({inputs}) for {arch}: {len(self.steps)} step(s)>"

    @property
    def steps(self) -> tuple[Step, ...]:
        """What a call runs, in order. A cuBLASLt step has a `descriptor`."""
        return self._executable.program.steps

    @property
    def algorithms(self) -> tuple[Algorithm, ...]:
        """The candidates for the main step, the default first."""
        return tuple(editing.editable(it, self._executable) for it in self._executable.algorithms)

    @property
    def algorithm(self) -> Algorithm | None:
        """The candidate in use. Its `replace` gives one with another tile, split-K and so on."""
        algorithm = self._executable.algorithm
        return algorithm and editing.editable(algorithm, self._executable)

    @property
    def scratch_bytes(self) -> int:
        """The temporary memory that a call takes, cuBLASLt's workspace included."""
        return self._executable.scratch_bytes

    @property
    def source(self) -> str | None:
        """The CUDA that was generated for this plan's kernels, or None if they need none."""
        program = self._executable.program
        launches = (step.launch(program.arch) for step in program.steps if isinstance(step, Kernel))
        return "\n".join(dict.fromkeys(each.code for each in launches if each.generated)) or None

    def explain(self) -> str:
        """The steps and the reason for each, as text."""
        return explain.explain(self._spec, self._executable)

    def to_dict(self) -> dict[str, Any]:
        """What `explain` says, as data that JSON can hold."""
        return explain.describe(self._spec, self._executable)

    def autotune(self, budget: float | None = None) -> Self:
        """Time the algorithms, and return a new plan with the fastest.

        The choice is stored on disk, where later plans, plain calls and JAX find it. On the CPU
        nothing is timed or stored.

        Args:
            budget: seconds, after any compiling. What the candidates leave of them goes to a search
                of cuBLASLt's tiles, stages, clusters, swizzles and split-K beyond the heuristic's.
        """
        require_budget(budget)
        winner = None
        if isinstance(self._executable, CudaExecutable):
            winner = autotune.autotune(self._spec, self._executable, budget)
        tuned = copy.copy(self)
        tuned._pinned = None
        tuned._prepare()
        if winner and tuned.algorithm != winner:  # the store could not be written
            tuned._pinned = winner.name
            tuned._prepare()
        return tuned

    def _run(self, arrays: Arrays, stream: Stream) -> dict[str, Any]:
        try:
            addresses, key = probe_all(arrays)
        except ForeignArrayError:
            pass
        else:
            return (self._bindings.get(key) or self._bind(key)).run(arrays, addresses, stream)
        if dispatch.uses_jax(arrays, stream):
            return self._run_in_jax(arrays)
        return dispatch.run_imported(
            arrays, stream, lambda k: self._bindings.get(k) or self._bind(k)
        )

    def _run_plain(self, lhs: Array, rhs: Array, out: Array) -> Any:
        """`_run` for the commonest call, spelled out because its microseconds show."""
        arrays = {"lhs": lhs, "rhs": rhs, "out": out}
        try:
            probe = PROBES[type(lhs)]
        except ForeignArrayError:
            return self._run(arrays, None)["out"]
        a, first = probe(lhs)
        b, second = probe(rhs)
        c, third = probe(out)
        signatures, binding = self._latest_plain
        if signatures != (first, second, third):  # comparing costs less than hashing them too
            key = ("lhs", "rhs", "out", first, second, third)
            binding = self._bindings.get(key) or self._bind(key)
            self._latest_plain = key[3:], binding
        binding.run(arrays, [a, b, c], None)
        return out

    def _bind(self, key: Key) -> Binding:
        signatures = signatures_of(key)
        self._check(layouts_of(signatures))
        target = target_of(signatures, self._executable.program.arch.name)
        executable = self._executable
        if target != self._target:
            pinned = self._pinned_on(gpu=isinstance(target, Device))
            executable = prepare(self._spec, target, pinned)
        return self._bindings.remember(key, Binding(self._spec, executable, key))

    def _pinned_on(self, *, gpu: bool) -> Pinned:
        """Our kernels' variants are the same everywhere. cuBLASLt's exist only on a GPU."""
        alike = gpu == isinstance(self._target, Device)
        return self._pinned if alike or self._executable.planned.variants else None

    def _run_in_jax(self, arrays: Arrays) -> dict[str, Any]:
        from te_runtime.xla import primitive

        self._check({name: describe(array, name) for name, array in arrays.items()})
        arch = self._executable.program.arch.name
        pinned = self._pinned_on(gpu=True)
        op = self._spec.op
        if primitive.wants_highest_precision():
            op = self._asked.at_highest_precision().resolve(
                {**self._spec.inputs, "out": self._spec.outputs["out"]}
            )
            pinned = pinned if op == self._spec.op else None
        return primitive.apply(op, arrays, arch, pinned)

    def _check(self, given: Layouts) -> None:
        out = self._spec.outputs["out"]
        planned = {**self._spec.inputs, "out": out}
        if "out" not in given and not out.is_row_major:
            raise ValueError(
                f"the plan was made for out = {out}, but was called without out; "
                "pass such an array, or make a plan without one"
            )
        given = {**given, "out": given.get("out") or Layout.of(out.shape, out.dtype)}
        for name in {**planned, **given}:
            want, got = planned.get(name), given.get(name)
            if want and got and got.alignment > want.alignment:
                got = replace(got, alignment=want.alignment)
            if got != want:
                raise ValueError(
                    f"the plan was made for {name} = {want}, but was called with {got}; "
                    "make a plan from these arguments"
                )
