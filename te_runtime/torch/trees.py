"""What a rule saves or shares, with slots in place of its arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.arrays.libraries import Traced
from te_runtime.core.aliases import Array
from te_runtime.core.pytrees import Pytree
from te_runtime.torch.replay import Recorded


@dataclass
class _Slot:
    index: int


def taken_apart(tree: Any) -> tuple[list[Array], list[Array], Any]:
    """Its arrays, its quantizers' recorded state, and what is left. The slots count both lists."""
    arrays: list[Array] = []

    def take(array: Array) -> _Slot:
        arrays.append(array)
        return _Slot(len(arrays) - 1)

    tree = _mapped(take, (torch.Tensor, Traced), ScaledTensor, tree)
    count = len(arrays)
    tree = _mapped(take, Recorded, Pytree, tree)
    return arrays[:count], arrays[count:], tree


def put_together(tree: Any, arrays: Sequence[Array]) -> Any:
    return _mapped(lambda slot: arrays[slot.index], _Slot, Pytree, tree)


def _mapped(function: Callable[[Any], Any], kind: Any, inside: type[Pytree], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_mapped(function, kind, inside, it) for it in tree])
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: _mapped(function, kind, inside, it) for name, it in tree.items()}
    if isinstance(tree, inside):
        leaves = {name: getattr(tree, name) for name in tree._leaves}
        new = _mapped(function, kind, inside, leaves)
        if any(new[name] is not it for name, it in leaves.items()):  # or it keeps its uploads
            return tree._replace(**new)
    return tree
