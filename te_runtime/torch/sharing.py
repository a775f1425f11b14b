"""One cast for the layers that read the same input in turn, such as an MLP's gate and up.

It is for eager training, where autograd already relies on a tensor's version. A compiled graph
finds the common cast by itself.

Some writes change no version: a fused optimizer's, and a loader's through NumPy or `data`. So no
cast outlives its step, and only a tensor that needs a gradient is shared.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from te_runtime.core.aliases import Array
from te_runtime.core.options import current_options
from te_runtime.torch import trees
from te_runtime.torch.replay import Recorded, replayed

_last = threading.local()
_step = 0  # of all threads, since a GPU's backward pass runs on one of its own


class _Cast:
    def __init__(self, x: torch.Tensor, key: Any, result: Any) -> None:
        self.key, self.readers = key, set[int]()
        self.result = held = [result]
        self.x = weakref.ref(x, lambda _: held.clear())


def end_step() -> None:
    global _step
    _step += 1


def shared(x: Recorded, reader: Recorded, key: Hashable, cast: Callable[[Array], Any]) -> Any:
    """`cast(x)`, as one step of x's script. `key` stands for `cast`, and `reader` for the layer."""
    settings = current_options()

    def flat(arrays: list[Array]) -> tuple[list[Array], Any]:
        results, _, tree = trees.taken_apart(cast(*arrays))
        return results, tree

    def step(x: torch.Tensor, reader: torch.Tensor) -> list[Any]:
        results, script = _shared(
            x, reader.data_ptr(), (key, settings), lambda: replayed(flat, key, settings, [x])
        )
        return [*results, script.description]

    *arrays, tree = x.script.add(step, x, reader)
    return trees.put_together(tree, arrays)


def _shared(x: torch.Tensor, reader: int, settings: Any, cast: Callable[[], Any]) -> Any:
    """`cast()`, or what it gave the layer before. A reader that comes again starts a new step."""
    if not x.requires_grad or x.is_inference():
        return cast()
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return cast()  # each graph must make its own
    stream = x.is_cuda and torch._C._cuda_getCurrentRawStream(x.get_device())
    key = _step, x._version, x.data_ptr(), x.shape, x.stride(), x.dtype, stream, settings
    last = getattr(_last, "cast", None)
    if not (last and last.x() is x and last.key == key) or reader in last.readers:
        last = _last.cast = None  # its memory may serve the new one
        last = _last.cast = _Cast(x, key, cast())
    last.readers.add(reader)
    return last.result[0]
