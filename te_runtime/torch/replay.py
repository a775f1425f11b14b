"""Eagerly, a rule runs once for each kind of arguments. Later calls repeat only what it enqueued.

A rule cannot read values, so its operations follow from its settings and its tensors' signatures.
So do the signatures of the tensors in between, which come from PyTorch's aligned allocator.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from te_runtime.api import dispatch
from te_runtime.arrays import libraries
from te_runtime.arrays.libraries import PROBES, Signature, signature_of
from te_runtime.core import options
from te_runtime.core.aliases import Array
from te_runtime.core.cache import BoundedCache
from te_runtime.plans.binding import probe_all
from te_runtime.plans.prepare import choice_cache
from te_runtime.plans.spec import Op

Step: TypeAlias = Callable[..., Iterable[Any]]  # from tensors to tensors
# From arrays to arrays, any of which may be None, and a description that holds none of them.
Function: TypeAlias = Callable[[list[Array]], tuple[Sequence[Array], Any]]


class Script:
    """Steps over numbered values: None, then the arguments, then each step's results."""

    def __init__(self) -> None:
        self.description: Any = None
        self._steps: list[tuple[Step, list[int], list[int]]] = []  # what each reads, and drops
        self._outputs: list[int] = []
        self._count = 1

    def record(self, function: Function, tensors: Sequence[Any]) -> list[Any]:
        arrays = [self._numbered(x) for x in tensors]
        first = self._count
        results, self.description = function(arrays)
        self._outputs = [self._number_of(x) for x in results]
        needed = set(self._outputs)
        for _, reads, drops in reversed(self._steps):
            drops += {number for number in reads if number >= first} - needed
            needed.update(reads)
        return [_plain(x) for x in results]

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        values = [None, *tensors]
        value = values.__getitem__
        for step, reads, drops in self._steps:
            values += step(*map(value, reads))
            for number in drops:
                values[number] = None
        return [*map(value, self._outputs)]

    def add(self, step: Step, *arrays: Array) -> list[Any]:
        """Run it, now and in each replay. A result that is no tensor must always be the same."""
        self._steps.append((step, [self._number_of(x) for x in arrays], []))
        return [self._numbered(x) for x in step(*map(_plain, arrays))]

    def _numbered(self, value: Any) -> Any:
        self._count += 1
        return Recorded(value, self, self._count - 1) if isinstance(value, torch.Tensor) else value

    def _number_of(self, array: Array) -> int:
        if isinstance(array, torch.Tensor):  # an uploaded constant
            return self._number_of(*self.add(lambda: (array,)))
        return 0 if array is None else int(array.number)


def _method(name: str) -> Callable[..., "Recorded"]:
    def method(self: "Recorded", *arguments: Any, **keywords: Any) -> "Recorded":
        call = operator.methodcaller(name, *arguments, **keywords)
        result: Recorded = self.script.add(lambda x: (call(x),), self)[0]
        return result

    return method


class Recorded(libraries.Traced):
    """A tensor, with as much of its interface as the rules use."""

    def __init__(self, tensor: torch.Tensor, script: Script, number: int) -> None:
        self.tensor, self.script, self.number = tensor, script, number
        self.shape, self.ndim, self.dtype = tensor.shape, tensor.ndim, tensor.dtype

    reshape, view, any, float, _to = map(_method, ("reshape", "view", "any", "float", "to"))
    __getitem__, __add__, __mod__ = map(_method, ("__getitem__", "__add__", "__mod__"))

    def to(self, dtype: torch.dtype) -> "Recorded":
        return self if dtype is self.dtype else self._to(dtype)

    @property
    def signature(self) -> Signature:
        return signature_of(self.tensor, "a tensor")

    def record(self, op: Op, arrays: Mapping[str, Array]) -> dict[str, Array]:
        names, key = tuple(arrays), probe_all({name: _plain(x) for name, x in arrays.items()})[1]
        binding = dispatch.binding_for(op, key, options.current_options().arch)

        def step(*tensors: torch.Tensor) -> Iterable[torch.Tensor]:
            named = dict(zip(names, tensors, strict=False))
            return binding.run(named, [*map(_address, tensors)], None).values()

        return dict(zip(binding.outputs, self.script.add(step, *arrays.values()), strict=True))


_address = torch.Tensor.data_ptr
_scripts: BoundedCache[Hashable, Script] = choice_cache()


def _plain(array: Array) -> Any:
    return array.tensor if isinstance(array, Recorded) else array


def replayed(
    function: Function, key: Hashable, settings: options.Options, tensors: Sequence[Any]
) -> tuple[list[Any], Script]:
    """The function's results under those options. `key` stands for all else that it reads."""
    signatures = [None if x is None else PROBES[type(x)](x)[1] for x in tensors]
    if script := _scripts.get(key := (key, settings, *signatures)):
        return script.run(tensors), script
    with options.restored(settings):
        results = (script := Script()).record(function, tensors)
    # A refused tensor may serve once it is cast, but its signature does not describe it.
    if not any(signature and signature[6] for signature in signatures):
        _scripts.remember(key, script)
    return results, script
